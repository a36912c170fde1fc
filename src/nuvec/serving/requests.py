"""How a `Service` runs its requests: each in a task on every rank, under a tag of its own.

A request that goes well takes one order and one closing call, which shows that every handler has
returned. Any other end goes through rank 0:

order   ("start", number, streams, data, libraries)
report  ("failed", number, failure)   a handler has raised. Rank 0 then says to stop
order   ("stop", number)              cancel the handler, wherever it waits
report  ("ended", number, strays)     the sender and all after it have let go. Their failures came
                                      first, so rank 0 now knows the real cause
order   ("settle", strays)            the handlers' own tags, which the stop did not abort
order   ("free", number)              end the calls that a stopped handler's threads are stuck in
"""

import asyncio
import contextlib
import inspect
import logging
import traceback
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from nuvec import Group
from nuvec.api import backends
from nuvec.api.internal import (
    current_activity,
    is_askew,
    start_closing,
    tagger_of,
)
from nuvec.serving import failures, threads
from nuvec.serving.activities import Look, State, Stopped, Watched, settle
from nuvec.serving.admission import Admission, Ending, Ticket
from nuvec.serving.awaits import waiter_of
from nuvec.serving.chain import TAG, Chain
from nuvec.serving.errors import down
from nuvec.serving.failures import CAUSE_SECONDS, Failure
from nuvec.serving.loading import Loader
from nuvec.serving.packed import Packed, unpack
from nuvec.serving.watch import LOAD

logger = logging.getLogger("nuvec")

Handler = Callable[..., Any]
Emit = Callable[[Any], Awaitable[None]]
Tasks = dict[asyncio.Task[None], threads.Request]


@dataclass(eq=False, slots=True)
class _Part:
    """This rank's part in one request."""

    number: int
    activity: threads.Request
    ticket: Ticket | None  # on rank 0
    awaited: object = None  # what the handler was waiting for at the last look
    is_stopped: bool = False
    is_last_to_end: bool = False  # the ranks after this one have let go
    failures: list[Failure] = field(default_factory=list)  # on rank 0
    strays: list[Any] = field(default_factory=list)  # of the ranks after this one
    error: BaseException | None = None  # of rank 0's handler

    @property
    def task(self) -> asyncio.Task[None] | None:
        return self.activity.task


class Handlers:
    """A `Workload`."""

    resumes = False

    def __init__(self, handler: Handler, load: Callable[[Group], object] | None) -> None:
        self._handler, self._loader = handler, Loader(load)
        self._tasks: Tasks = {}  # which may outlast their group
        threads.keep_requests_in_executors(asyncio.get_running_loop())

    @property
    def running(self) -> int:
        return len(self._tasks)

    def runner_for(self, chain: Chain, admission: Admission | None) -> "Requests":
        return Requests(self._handler, chain, admission, self._tasks, self._loader)

    async def aclose(self, seconds: float) -> None:
        try:
            if self._tasks:
                await asyncio.wait(self._tasks, timeout=seconds)
        finally:
            for task, request in self._tasks.items():
                logger.error("the service has ended, but the handler of %s not", task.get_name())
                for thread in list(request.threads):
                    thread.cancel()
            await self._loader.aclose(seconds)


class Requests:
    """A `Runner`."""

    kind = "the handler"
    needs_new_group = _is_halted = False

    def __init__(
        self,
        handler: Handler,
        chain: Chain,
        admission: Admission | None,
        tasks: Tasks,
        loader: Loader,
    ) -> None:
        self._handler, self._chain, self._group = handler, chain, chain.group
        self._admission, self._tasks = admission, tasks
        self._loader, self._loading = loader, Watched(chain.group)
        self._outside = tagger_of(chain.group).outside
        self._parts: dict[int, _Part] = {}
        self._settling: set[asyncio.Task[None]] = set()
        self.places = admission.max_running if admission else 0

    async def load(self) -> None:
        await self._loader.load(self._group, self._loading)

    def begin(self) -> None: ...

    def start(self, ticket: Ticket) -> None:
        arguments = ticket.arguments
        order = "start", ticket.number, ticket.streams, arguments.data, arguments.libraries
        self._chain.down(order)
        ticket.on_end = lambda ticket: self._order_stop(ticket.number)
        ticket.context.run(self._take_part, ticket.number, ticket.streams, arguments, ticket)

    def on_message(self, message: list[Any]) -> None:
        match message:
            case ["start", number, streams, data, libraries]:
                self._take_part(number, streams, Packed(data, libraries), None)
            case ["failed", number, failure]:
                self._report(number, Failure(*failure))
            case ["stop", number]:
                self._stop(number)
            case ["ended", number, strays]:
                self._end(number, strays)
            case ["settle", strays]:
                for context, tag in strays:
                    task = asyncio.create_task(settle(self._group, context, tag), name=TAG)
                    task.add_done_callback(self._settling.discard)
                    self._settling.add(task)
            case ["free", number] if part := self._parts.get(number):
                part.activity.end_awaited_calls()

    def numbers(self) -> Collection[int]:
        return self._parts.keys()

    def look(self, number: int) -> Look:
        if number == LOAD:
            return self._loading.look()
        if not ((part := self._parts.get(number)) and part.task):
            return Look(State.FAILED)
        threads.make_room(part.activity, self._tasks.values())
        look = part.activity.look(with_native=len(self._tasks) == 1)
        # A handler that has woken is not blocked, though a task of its waits in a call.
        before, part.awaited = part.awaited, waiter_of(part.task)
        if look.state == State.BLOCKED and before is not part.awaited:
            return Look(State.BUSY, look.progress)
        return look

    def give_up(self, number: int, failure: Failure, is_stuck: bool) -> None:
        if part := self._parts.get(number):
            if is_stuck and part.is_stopped:
                self._chain.down(order := ["free", number])
                self.on_message(order)
            # Another rank's timeout says less than who is late. Any other error says more.
            part.failures = [f for f in part.failures if not (f.is_timeout or f.is_consequence)]
            part.failures = part.failures or [failure]
            self._answer(number)

    def form_again(self) -> None:
        assert self._admission is not None
        logger.warning("a handler has failed in a way that needs the group to be formed again")
        self._admission.start_with(None)
        self.needs_new_group = True
        start_closing(self._group)

    def halt(self) -> None:
        self._is_halted = True
        for task in self._settling:
            task.cancel()
        for number in list(self._parts):
            self._stop(number)
            self._answer(number)
            self._end(number)
            # It holds no place in the next group, however long its code takes to end.
            if (part := self._parts.pop(number, None)) and part.ticket and self._admission:
                self._admission.release(part.ticket)

    def _take_part(
        self, number: int, streams: bool, arguments: Packed, ticket: Ticket | None
    ) -> None:
        tag = f"{TAG}/{number}"
        part = self._parts[number] = _Part(number, threads.Request(self._group, tag), ticket)
        work = self._run(part, streams, arguments)
        task = part.activity.task = asyncio.create_task(work, name=tag)
        task.add_done_callback(partial(self._on_done, part))
        self._tasks[task] = part.activity

    async def _run(self, part: _Part, streams: bool, arguments: Packed) -> None:
        view = part.activity.view
        backends.request_view.set(view)
        current_activity.set(part.activity)
        try:
            try:
                if self._settling:
                    await asyncio.wait(self._settling)
                args, kwargs = await unpack(arguments, view)
                started = self._handler(view, *args, **kwargs)
                del args, kwargs
                result = await _result_of(started, streams, partial(_emit, part))
                if part.activity.threads:
                    await asyncio.wait(part.activity.threads)
                await part.activity.close()
            except asyncio.CancelledError as error:
                if part.task and part.task.cancelling():
                    raise
                raise RuntimeError("something that the handler awaited was cancelled") from error
        except Exception as error:
            self._on_error(part, error)
        else:
            if not part.is_stopped:  # Not left to `_on_done`, which comes a turn of the loop later.
                self._forget(part, Ending(result))
        finally:
            part.activity.state = State.BUSY
            if part.activity.threads:
                await threads.outlast(part.activity.threads)

    def _on_error(self, part: _Part, error: BaseException) -> None:
        rank = self._group.rank
        failure = failures.describe(error, rank)
        if not failure.is_consequence and self._group.health():
            when = " while it was being stopped" if part.is_stopped else ""
            logger.error("request %d failed on rank %d%s", part.number, rank, when, exc_info=error)
        traceback.clear_frames(error.__traceback__)  # It may be kept; the handler's state not.
        part.activity.leave(error)
        if not part.is_stopped:
            part.error = error if part.ticket else None
            self._report(part.number, failure)

    def _on_done(self, part: _Part, task: asyncio.Task[None]) -> None:
        self._tasks.pop(task, None)
        part.activity.task = part.awaited = None
        if task.cancelled() and not part.is_stopped:  # The handler has cancelled its own task.
            self._on_error(part, RuntimeError("the handler's task was cancelled"))
        elif not task.cancelled() and (error := task.exception()):  # It is no `Exception`.
            self._on_error(part, error)
        if part.is_last_to_end and part.number in self._parts:
            self._end(part.number, part.strays)

    def _report(self, number: int, failure: Failure) -> None:
        if self._admission is None:
            self._chain.up("failed", number, failure)
        elif part := self._parts.get(number):
            part.failures.append(failure)
            self._order_stop(number)
            asyncio.get_running_loop().call_later(CAUSE_SECONDS, self._answer, number)

    def _answer(self, number: int) -> None:
        """End the caller's wait, although the handler has yet to end on some rank."""
        if (part := self._parts.get(number)) and part.ticket:
            part.ticket.end(Ending(error=self._error_of(part)))

    def _order_stop(self, number: int) -> None:
        if (part := self._parts.get(number)) and not part.is_stopped:
            self._chain.down(("stop", number))
            self._stop(number)

    def _stop(self, number: int) -> None:
        if (part := self._parts.get(number)) and not part.is_stopped:
            part.is_stopped = True
            part.activity.leave(Stopped())
            if part.task:
                part.task.cancel()
        if self._chain.is_last:
            self._end(number)

    def _end(self, number: int, strays: Collection[Any] = ()) -> None:
        """The ranks after this one have let go. `strays` has each one's contexts, tags and ways."""
        part = self._parts.get(number)
        if part and part.task:
            part.is_last_to_end, part.strays = True, list(strays)
            return
        ways = dict(part.activity.strays) if part else {}
        outside = [(*key, used) for key, used in list(self._outside.items())]
        for context, tag, used in (*strays, *outside):
            ways[context, tag] = used | ways.get((context, tag), 0)
        if self._admission is None:
            self._parts.pop(number, None)
            self._chain.up("ended", number, [(*key, used) for key, used in ways.items()])
        elif part:
            askew = {key for key, used in ways.items() if is_askew(used)}
            in_use = [each.activity.strays for each in self._parts.values() if each is not part]
            if (askew := askew.difference(*in_use)) and not self._is_halted:
                self._chain.down(order := ["settle", list(askew)])
                self.on_message(order)
            self._forget(part, Ending(error=self._error_of(part)))

    def _error_of(self, part: _Part) -> Exception | None:
        if loss := self._group.health().error:
            return down(loss)
        error, part.error = part.error, None  # In a cycle, it would last until the next collection.
        return failures.to_error("the handler", part.failures, error) if part.failures else None

    def _forget(self, part: _Part, ending: Ending) -> None:
        del self._parts[part.number]
        if part.task:
            self._tasks.pop(part.task, None)
        if self._admission and part.ticket:
            part.ticket.end(ending)
            self._admission.release(part.ticket)


async def _result_of(started: Any, streams: bool, emit: Emit) -> Any:
    if streams and inspect.isasyncgen(started):
        async with contextlib.aclosing(started):
            async for item in started:
                await emit(item)
        return None
    if not streams and inspect.isawaitable(started):
        return await started
    if inspect.iscoroutine(started):
        started.close()
    raise TypeError(
        "call() needs an async handler that returns, and stream() one that yields, but "
        f"{'stream' if streams else 'call'}() got a {type(started).__name__}"
    )


async def _emit(part: _Part, item: Any) -> None:
    """Hand an item over, and wait until the caller asks for the next, as a generator does."""
    part.activity.made += 1
    if (ticket := part.ticket) is None:
        return await asyncio.sleep(0)  # A handler that never waits must still be open to a cancel.
    wanted = asyncio.Event()
    ticket.on_read = lambda: None if ticket.unread else wanted.set()
    ticket.put(item)
    part.activity.state = State.PAUSED
    try:
        await wanted.wait()
    finally:
        part.activity.state = State.BUSY
