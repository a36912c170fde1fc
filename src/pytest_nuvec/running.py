"""Running one test on all its ranks."""

import asyncio
import contextlib
import functools
import inspect
import types
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import anyio
import pytest

from nuvec import Group
from nuvec.testing.body import current_body
from nuvec.testing.job import Job
from nuvec.testing.outcomes import DeadlockError
from nuvec.testing.runner import run_job
from pytest_nuvec import examples, serialization, sharing
from pytest_nuvec.marks import Ranks
from pytest_nuvec.per_rank import PerRank, RankValues

# Once the test has failed, teardown gets this long, since it may wait for a rank that has ended.
_TIME_TO_TEAR_DOWN = 1.0


@dataclass
class RankTest:
    """What each rank does."""

    test: PerRank
    fixtures: dict[str, PerRank]  # all per-rank fixtures, including autouse ones

    async def __call__(self, group: Group) -> None:
        __tracebackhide__ = True
        body = current_body.get()
        call = _directly if inspect.iscoroutinefunction(self.test.function) else body.in_thread
        with anyio.CancelScope() as scope:
            async with contextlib.AsyncExitStack() as stack:
                try:
                    values = RankValues(group, stack, call)
                    await values.of(self.fixtures)
                    arguments = await values.of(self.test.arguments)
                    result = await call(
                        functools.partial(values.own(self.test.function), **arguments)
                    )
                    if inspect.isawaitable(result):  # also from a plain wrapper of an async test
                        await result
                except BaseException as error:
                    if not isinstance(error, anyio.get_cancelled_exc_class()):
                        body.raised(error)
                    scope.shield, scope.deadline = True, anyio.current_time() + _TIME_TO_TEAR_DOWN
                    raise


async def _directly(function: Callable[[], Any]) -> Any:
    __tracebackhide__ = True
    return function()


def on_every_rank(item: pytest.Function, size: int, ranks: Ranks) -> Callable[..., object]:
    """A function for pytest to call in place of the test. It is async if the test is."""
    test = body = examples.body_of(item.obj)
    takes_self = examples.handle_of(item.obj) and inspect.ismethod(item.obj)
    if takes_self:
        test = types.MethodType(body, item.instance)
    fixtures = {name: each for name, each in item.funcargs.items() if isinstance(each, PerRank)}
    shares = size > 1 and not ranks.processes

    @functools.wraps(body)
    async def run(*_self: object, **arguments: Any) -> None:
        __tracebackhide__ = True
        if takes_self and not _self:
            del arguments[next(iter(inspect.signature(body).parameters))]
        function = RankTest(PerRank(test, arguments), fixtures)
        if ranks.processes:
            function = RankTest(*serialization.picklable(function.test, fixtures))
        try:
            with (
                sharing.guarded([function.test, *fixtures.values()])
                if shares
                else contextlib.nullcontext(),
                Job.checked(size, ranks.backend, ranks.options, ranks.wires) as job,
            ):
                await run_job(job, function, ranks.processes, ranks.timeout)
        except DeadlockError as deadlock:
            advice = "If they only need longer, give the mark a larger timeout=."
            raise pytest.fail.Exception(f"Deadlock: {deadlock}\n{advice}", pytrace=False) from None

    return run if inspect.iscoroutinefunction(test) else on_asyncio(run)


def on_asyncio(run: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    @functools.wraps(run)
    def run_blocking(*_self: object, **arguments: Any) -> None:
        __tracebackhide__ = True
        # With a factory, the runner leaves this thread's current loop to the plugin that set it.
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            error = runner.run(_error_of(run(*_self, **arguments)))
        if error is not None:
            raise error

    return run_blocking


async def _error_of(test: Awaitable[None]) -> BaseException | None:
    """Returned and not raised, to keep asyncio's frames out of the report."""
    __tracebackhide__ = True
    try:
        await test
    except asyncio.CancelledError:  # Ctrl-C, which the runner raises again
        raise
    except BaseException as error:
        return error
    return None
