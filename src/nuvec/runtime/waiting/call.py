"""What a group's methods return: a coroutine for something that has already been started.

An ordinary coroutine never sees a cancel that comes before its first step, so it could not take
the caller's arrays back from the engine. This one does, and on `close` and when it is collected.
"""

import asyncio
import concurrent.futures
import inspect
import warnings
from collections.abc import Callable, Coroutine, Generator
from operator import attrgetter
from signal import default_int_handler
from types import CoroutineType, FrameType
from typing import Any, Generic, Protocol, TypeVar

import anyio

from nuvec.config import launch_report
from nuvec.errors import PeerLostError
from nuvec.net import service
from nuvec.runtime.waiting import collector, ctrl_c, waiters
from nuvec.runtime.waiting.blocking import is_marked, this_thread
from nuvec.runtime.waiting.waiters import Waker

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
T_co = TypeVar("T_co", covariant=True)

Afterwards = Callable[[Any], Generator[Any, Any, Any]]


class Waitable(Protocol[T_co]):
    must_yield: bool  # even if the result is ready, so that the loop's other tasks get a turn
    then: Afterwards | None  # more to do with the result, in turns of the loop
    fills_out: bool  # it has an `out=`, which only an await is sure to fill

    def poll(self) -> bool:
        """Whether it is ready, perhaps after working for a moment."""

    def arm(self, waker: Waker) -> bool:
        """Whether it is ready. If not, the waker is used when it may be."""

    def result(self) -> T_co:
        """Called once, when it is ready."""

    def abandon(self) -> Callable[[], None] | None:
        """Called when the wait is given up, after `result` too. May return slow work to follow."""


class _Closed(GeneratorExit):
    """Tells `close` from being collected."""


@ctrl_c.leads_in
def _waiting(box: list[Waitable[Any]]) -> Generator[Any, Any, Any]:
    waitable, is_awaited, inner = box[0], False, None
    try:
        yield  # Call runs this far at once, so that whatever ends it lands inside the `try`.
        box.clear()  # A task that has ended keeps its `Call`, and must not keep the arrays.
        is_awaited = True
        if ctrl_c.can_come():
            inner = Call(waitable)
            return (yield from ctrl_c.in_protected_steps(inner))
        if waitable.must_yield:
            yield from waiters.checkpoint()
        if not waitable.poll():
            yield from waiters.sleep(waitable.arm)
    except BaseException as error:
        try:
            box.clear()
            if inner:
                inner.close()
            elif isinstance(error, GeneratorExit | KeyboardInterrupt) or not waiters.can_suspend():
                give_up(waitable)
            elif rest := waitable.abandon():
                yield from _off_the_loop(rest)
            if waitable.fills_out and not is_awaited and type(error) is GeneratorExit:
                text = "a nuvec call with out= was never awaited, so out has not been filled"
                warnings.warn(text, RuntimeWarning, stacklevel=2)
        except KeyboardInterrupt:  # There may have been no guard yet.
            give_up(waitable)
            if type(error) is not GeneratorExit:
                raise
            ctrl_c.put_off(default_int_handler)  # Python ignores what a finalizer raises.
        raise
    try:
        result = waitable.result()
        if waitable.then:
            result = yield from waitable.then(result)
        if ctrl_c.state.undo is not None:  # Asking first saves an await a call.
            ctrl_c.undo_with(give_up, waitable)
        return result
    except PeerLostError as error:
        launch_report.record_delivery(error)
        raise
    except BaseException as error:
        if not isinstance(error, Exception):  # A cancel has come during `then`.
            give_up(waitable)
        raise


@ctrl_c.protected
def give_up(waitable: Waitable[Any]) -> None:
    """Abandon it, slow work and all, on this thread."""
    if not collector.postpones(give_up, waitable) and (rest := waitable.abandon()):
        rest()


def _off_the_loop(work: Callable[[], None]) -> Generator[Any, Any, None]:
    """Wait for a thread to do it, whatever further cancels come. The last of those is raised."""
    future, cancel = service.in_own_thread(work, "nuvec-copy"), None
    try:
        with anyio.CancelScope(shield=True):
            while not future.done():
                try:
                    yield from waiters.sleep(Pending(future).arm)
                except asyncio.CancelledError as error:
                    cancel = error
    finally:
        if future.exception():  # It blocks only if something worse than a cancel has come.
            work()  # The thread could not be started.
    if cancel:
        raise cancel


def run_to_its_end(work: Callable[[], None]) -> Generator[Any, Any, None]:
    """For a `then`: work that blocks, and that no cancel may leave running."""
    errors: list[Exception] = []

    def once() -> None:
        try:
            work()
        except Exception as error:
            errors.append(error)

    if waiters.can_suspend():
        yield from _off_the_loop(once)
    else:
        once()
    if errors:
        raise errors.pop()


class Call(Coroutine[Any, Any, T]):
    __slots__ = ("_box", "_taken", "_waiting")

    def __init__(self, waitable: Waitable[T]) -> None:
        self._box = [waitable]
        self._waiting: Any = _waiting(self._box)
        self._taken = False
        next(self._waiting)

    @ctrl_c.leads_in
    def __await__(self) -> Generator[Any, Any, T]:
        waiting = self._waiting
        if self._taken or waiting.gi_yieldfrom or not waiting.gi_suspended:
            raise RuntimeError("this call has been awaited already")
        self._taken = True
        return waiting  # type: ignore[no-any-return]

    # The generator's own methods, since Ctrl-C could stop one of ours before it had passed it on.
    send: Any = property(attrgetter("_waiting.send"))
    throw: Any = property(attrgetter("_waiting.throw"))

    @ctrl_c.protected
    def close(self) -> None:
        try:
            self._waiting.throw(_Closed)
        except GeneratorExit:
            self._waiting.close()

    # anyio and trio look at these, as at a native coroutine's.

    @property
    def cr_frame(self) -> FrameType | None:
        return self._waiting.gi_frame  # type: ignore[no-any-return]

    @property
    def cr_running(self) -> bool:
        return bool(self._waiting.gi_running)

    @property
    def cr_suspended(self) -> bool:
        return bool(self._waiting.gi_suspended)


def starts_call(function: F) -> F:
    """For a public function that returns a `Call`."""
    return ctrl_c.protected(function, Call.close)


def is_call(method: Callable[..., Any]) -> bool:
    """Whether a method of a group sends or receives."""
    return {"tag", "timeout"} <= {*inspect.signature(method).parameters}


def waitable_of(call: Coroutine[Any, Any, T]) -> Waitable[T]:
    """What a `Call` that nobody has awaited yet waits for. Watching that does not end the call."""
    assert isinstance(call, Call)
    return call._box[0]


@ctrl_c.protected
def wait(call: Coroutine[Any, Any, T]) -> T:
    """Block this thread, without the GIL, until a call ends, and give its result.

    It takes whatever can be awaited on a group, at module level or on a sharded layer, and
    `init_backend` and both `init_with`; anything else is a `TypeError`. It raises what the await
    would, and Ctrl-C counts as a cancel. On a thread whose loop is running, it blocks that loop.
    """
    waiting: Any = call
    if type(call) is Call:
        waiting = call.__await__()
    elif not (isinstance(call, CoroutineType) and is_marked(call.cr_code)):
        raise TypeError(_not_a_call(call))
    elif call.cr_suspended:
        raise RuntimeError("this call has been awaited already")
    blocked, this_thread.blocks = this_thread.blocks, True
    try:
        waiting.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    finally:
        this_thread.blocks = blocked
    raise AssertionError("a call tried to yield to a loop, although its thread blocks")


def _not_a_call(given: object) -> str:
    if isinstance(given, CoroutineType):
        what, hint = f"the coroutine {given.__qualname__}()", " For that, use asyncio.run."
    else:
        what, hint = type(given).__name__, " Call it first." if callable(given) else ""
    return f"nuvec.wait takes a call of nuvec's, such as group.all_sum(x), not {what}.{hint}"


class Defaults:
    """The defaults of a `Waitable` that holds no arrays."""

    must_yield = False
    then: Afterwards | None = None
    fills_out = False


class Refusal(Defaults):
    """A call that cannot start. It raises when it is awaited, as one that fails later does."""

    must_yield = True

    def __init__(self, error: Exception) -> None:
        self._error = error

    def poll(self) -> bool:
        return True

    def arm(self, waker: Waker) -> bool:
        return True

    def result(self) -> Any:
        raise self._error

    def abandon(self) -> None: ...


class Pending(Defaults, Generic[T]):
    """A future that another thread completes."""

    def __init__(
        self, future: concurrent.futures.Future[T], on_abandon: Callable[[], object] | None = None
    ) -> None:
        self._future, self._on_abandon = future, on_abandon
        self._waker: Waker | None = None
        future.add_done_callback(self._wake)

    def poll(self) -> bool:
        return self._future.done()

    def arm(self, waker: Waker) -> bool:
        self._waker = waker
        return self._future.done()

    def result(self) -> T:
        self._waker = None
        return self._future.result()

    def abandon(self) -> None:
        self._waker = None
        if self._on_abandon:
            self._on_abandon()

    def _wake(self, future: object) -> None:
        if waker := self._waker:
            waker.wake()
