"""Forming a test's ranks, and running a function on each."""

import contextlib
import inspect
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, TypeVar, overload

import anyio

from nuvec import Group
from nuvec.config.options import Backend, Options
from nuvec.testing.body import Body, Function
from nuvec.testing.job import Job
from nuvec.testing.outcomes import Outcomes
from nuvec.testing.processes import run_in_processes

T = TypeVar("T")


@contextlib.asynccontextmanager
async def local_groups(
    size: int, *, backend: Backend | str = "ring", options: Options | None = None, wires: int = 1
) -> AsyncIterator[list[Group]]:
    """`size` real groups on loopback, one per rank, all in this process.

    No variable is read, and none of them becomes the default group. `backend="jaccl"` uses the
    emulated device. Raises `ConfigError` for options that do not fit. Leaving the block in any
    way, or cancelling the forming, closes everything without flushing.

    With several `wires`, each link is over so many TCP connections, for `cut` to cut one by one.
    """
    with Job.checked(size, backend, options, wires) as job:
        yield await job.form()


@overload
async def run(
    fn: Callable[[Group], Awaitable[T]],
    size: int,
    *,
    backend: Backend | str = ...,
    options: Options | None = ...,
    wires: int = ...,
    processes: bool = ...,
    blocking: bool | None = ...,
) -> list[T]: ...
@overload
async def run(
    fn: Callable[[Group], T],
    size: int,
    *,
    backend: Backend | str = ...,
    options: Options | None = ...,
    wires: int = ...,
    processes: bool = ...,
    blocking: bool | None = ...,
) -> list[T]: ...
async def run(
    fn: Function,
    size: int,
    *,
    backend: Backend | str = "ring",
    options: Options | None = None,
    wires: int = 1,
    processes: bool = False,
    blocking: bool | None = None,
) -> list[Any]:
    """Call `fn(group)` on each of `size` ranks at once, and return the results in rank order.

    An `async def` runs on this loop, and any other function in a thread for each rank, unless
    `blocking=False`. An awaitable that it returns is awaited on the loop. From blocking code, write
    `asyncio.run(run(fn, size))`.

    In `fn` and the tasks that it starts, `init_backend()`, `default_group()` and the module-level
    calls give that rank's group. The groups stay open until every rank has returned.

    The first rank to fail cancels the others, and its error is raised with a note of its number.
    A killed or frozen rank is not waited for, and its result is `None` unless it has returned one.
    With `processes=True` each rank has a process, so `fn` and its results must be picklable.
    Cancelling cancels every rank, and leaves no socket or process. A thread cannot be cancelled, so
    its nuvec calls raise `GroupClosedError`; if it still runs a second later, it is left behind.
    """
    __tracebackhide__ = True
    if not callable(fn):
        raise TypeError(f"fn must be a plain or async function that takes a group, not {fn!r}")
    if blocking is None:
        blocking = not inspect.iscoroutinefunction(fn)
    with Job.checked(size, backend, options, wires) as job:
        return await run_job(job, fn, processes, blocking=blocking)


async def run_job(
    job: Job,
    function: Function,
    processes: bool = False,
    timeout: float = math.inf,
    blocking: bool = False,
) -> list[Any]:
    """Raises `DeadlockError` if the ranks are still running `timeout` seconds after forming."""
    __tracebackhide__ = True
    run_ranks = run_in_processes if processes else _run_here
    outcome = await run_ranks(job, function, blocking, timeout)
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


async def _run_here(
    job: Job, function: Function, blocking: bool, timeout: float
) -> list[Any] | BaseException:
    await job.form()
    outcomes = Outcomes(job.size, lambda rank: job.ranks[rank].is_down)
    bodies = [
        Body(function, blocking, rank, partial(outcomes.returned, n), partial(outcomes.raised, n))
        for n, rank in enumerate(job.ranks)
    ]
    outcome: list[Any] | BaseException
    async with anyio.create_task_group() as tasks:
        for rank, body in enumerate(bodies):
            tasks.start_soon(body.run, name=f"rank {rank}")
        try:
            if await outcomes.wait(timeout):
                outcome = outcomes.result()
            else:
                stacks = {rank: bodies[rank].where() for rank in outcomes.running()}
                outcome = outcomes.deadlock(timeout, stacks)
        finally:
            tasks.cancel_scope.cancel()
            if any(body.thread for body in bodies):
                job.close_groups()  # the only way to interrupt a thread
    return outcome
