"""What both kinds of service offer. How it is done is in the modules beside this one."""

import asyncio
import contextlib
import numbers
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self, cast

from nuvec import Health
from nuvec.api import backends
from nuvec.api.internal import Call, Pending, is_blocking, may_block, running_loop
from nuvec.serving.admission import Admission, Ending, Ticket
from nuvec.serving.errors import UnavailableError, down, stalled
from nuvec.serving.leader import Leader
from nuvec.serving.member import Connect, Workload
from nuvec.serving.packed import Packed
from nuvec.serving.worker import Worker

_NOT_RUNNING = (
    "the service is not running. On rank 0, enter `async with service:` or give the ASGI app "
    "lifespan=service.lifespan; on the other ranks, await service.work()."
)


@dataclass(frozen=True)
class ServiceHealth(Health):
    """True while the service can answer. The counts are this rank's requests."""

    running: int = 0
    waiting: int = 0
    draining: bool = False  # on rank 0: the service is ending or has ended, as after a `drain()`
    # In the latest group. With `min_size`, that may be fewer than the job has.
    ranks: int = field(default=0, compare=False)
    epoch: int = field(default=0, compare=False)  # rises with each forming, and so each `load`

    def as_dict(self) -> dict[str, Any]:
        """Plain data for a health route: `healthy`, and the fields, with `error` as text."""
        error = None if self.error is None else str(self.error)
        return {"healthy": bool(self), **vars(self), "error": error}


class _Run(NamedTuple):
    """One `async with` or `work()`. Any thread may read it."""

    side: Leader | Worker
    loop: asyncio.AbstractEventLoop
    ended: Future[None]


class BaseService:
    def __init__(
        self,
        make_workload: Callable[[], Workload],
        limit: tuple[str, int],
        max_waiting: int,
        drain_timeout: float,
        connect: Connect,
    ) -> None:
        """`limit` is the name and the value of the setting for how many requests run at once."""
        check_callable("connect", connect, "an async function")
        check_number(*limit, "an integer", least=1)
        check_number("max_waiting", max_waiting, "an integer")
        check_number("drain_timeout", drain_timeout, "a number of seconds")
        self._make_workload, self._connect = make_workload, connect
        self._limits = *limit, max_waiting
        self._drain_timeout = drain_timeout
        self._run: _Run | None = None

    # Rank 0

    async def __aenter__(self) -> Self:
        """Wait until every worker is ready. Raises what forming the group does, or its error."""
        self._check_unused()
        ended: Future[None] = Future()
        on_ended = partial(ended.set_result, None)
        workload, admission = self._make_workload(), Admission(*self._limits)
        leader = Leader(self._connect, workload, admission, self._drain_timeout, on_ended)
        self._run = _Run(leader, asyncio.get_running_loop(), ended)
        try:
            await leader.open()
        except BaseException:
            self._run = None
            on_ended()
            raise
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Refuse new requests, let the others finish, tell the workers to exit, close the group.

        Under a cancel, or past `drain_timeout`, unfinished requests raise `UnavailableError`.
        """
        try:
            await self._leader().aclose(kind is not None and not issubclass(kind, Exception))
        finally:
            self._run = None

    @contextlib.asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """`async with service:`, in the form that Starlette and FastAPI take as `lifespan=`."""
        async with self:
            yield

    async def _call(self, arguments: Packed, cost: float = 0) -> Any:
        ticket = self._admit(False, arguments, cost)
        try:
            return (await ticket.next()).result
        finally:
            ticket.end(Ending())

    async def _stream(self, arguments: Packed, cost: float = 0) -> AsyncGenerator[Any, None]:
        ticket = self._admit(True, arguments, cost)
        try:
            while not isinstance(item := await ticket.next(), Ending):
                yield item
        finally:
            ticket.end(Ending())  # This must not wait, since the caller may be under a cancel.

    def _admit(self, streams: bool, arguments: Packed, cost: float) -> Ticket:
        leader = self._leader()
        if error := leader.obstacle():
            raise error
        return leader.admission.admit(streams, arguments, cost)

    def _leader(self) -> Leader:
        side = self._run and self._run.side
        if isinstance(side, Worker):
            raise RuntimeError("only rank 0 takes requests, and this rank is a worker")
        if not (side and side.is_open):
            raise UnavailableError(_NOT_RUNNING)
        return side

    # The other ranks

    async def work(self) -> None:
        """Take part in rank 0's requests, and return once the service has been shut down.

        It waits for any missing rank, rank 0 too, until that is back or rank 0 ends the service.
        Raises `ConfigError` or `AuthenticationError` if the first forming does. Cancelling stops
        this rank's work and leaves the group, so the others wait for this rank to come back.
        """
        self._check_unused()
        worker = Worker(self._connect, self._make_workload(), self._drain_timeout)
        run = self._run = _Run(worker, asyncio.get_running_loop(), Future())
        try:
            await worker.run()
        finally:
            self._run = None
            run.ended.set_result(None)

    @may_block
    async def leave(self) -> None:
        """End this worker's part in a job with `min_size`. No request fails, and the rest go on.

        Without `resume`, it waits for the requests that have begun, however long they take. It
        returns, and can be cancelled, as `drain` does. Raises `RuntimeError` on rank 0, and in a
        job with no `min_size`.
        """
        if run := self._run:
            if not isinstance(run.side, Worker):
                raise RuntimeError("only a worker can leave. Rank 0 ends the service with drain().")
            run.side.check_can_leave()
            await _end(run, run.side.leave)

    # Any rank

    def health(self) -> ServiceHealth:
        """Truthy while every rank is there and none hangs, even if the service is full."""
        side = self._run and self._run.side
        if isinstance(side, Leader) and side.is_open:
            counts = len(side.admission.running), side.admission.waiting
            return ServiceHealth(side.trouble(), *counts, side.is_draining, side.ranks, side.epoch)
        if isinstance(side, Worker) and side.member:
            group, stall = side.member.group, side.member.stall
            error = group.health().error or (stalled(stall.text) if stall else None)
            error = down(side.loss) if side.loss else error
            running, epoch = side.workload.running, side.member.epoch
            return ServiceHealth(error, running, ranks=group.size, epoch=epoch)
        return ServiceHealth(UnavailableError(_NOT_RUNNING))

    @may_block
    async def drain(self) -> None:
        """Refuse new requests, give the others `drain_timeout` to finish, and end on every rank.

        Any rank may call it, from any thread. It returns once this rank's service has ended, and
        cancelling only stops that wait. Inside a handler or a step, which the end has to wait for,
        it returns at once. While there is no group, it ends the service on this rank alone.
        """
        if run := self._run:
            await _end(run, run.side.drain)

    def _check_unused(self) -> None:
        if self._run:
            raise RuntimeError("this service is running already; each rank needs one of its own")


@may_block
async def _end(run: _Run, begin: Callable[[], None]) -> None:
    is_inside = backends.request_view.get() is not None
    if running_loop() is not run.loop:
        run.loop.call_soon_threadsafe(begin)
    elif is_blocking() and not is_inside:
        raise RuntimeError("nuvec.wait would block the loop that has to drain. Use await here.")
    else:
        begin()
    if not is_inside:
        await Call(Pending(run.ended))


def check_callable(name: str, function: object, wanted: str) -> None:
    if not callable(function):
        raise TypeError(f"{name} must be {wanted}, not {type(function).__name__}")


def check_number(name: str, value: Any, wanted: str = "a number", least: int = 0) -> float:
    kind: Any = numbers.Integral if wanted == "an integer" else numbers.Real
    if isinstance(value, bool) or not isinstance(value, kind):
        raise TypeError(f"{name} must be {wanted}, not {type(value).__name__}")
    if not value >= least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return cast(float, value)
