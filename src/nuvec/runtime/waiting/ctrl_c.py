"""Ctrl-C at any instruction of a call is a cancel.

Python runs a signal's handler between any two instructions of the main thread. So:

1. Every public call enters through `protected`, which puts a guard in front of SIGINT's handler.
2. As in trio, the guard looks at the stack. Inside protected code, it puts the handler off.
3. The handler then runs when the call sleeps, or else as it returns. If it raises there, what the
   call has done is undone, as for a cancel.
4. The guard is removed again, since `asyncio.run` and trio look for Python's own handler. It stays
   only from a call's start to its wait, and through a `tagged` block, because no function can
   protect its own first instruction.
5. If no call is left to run the handler, as after a finalizer, the loop does, or else a thread
   sends the signal again.

The loops' own handlers need no guard: asyncio's cancels a task, and trio is told what to protect.
"""

import _signal  # type: ignore[import-not-found]  # `signal`'s wrappers take a fifth of a small sum
import _thread
import contextlib
import functools
import os
import sys
import threading
import time
import weakref
from asyncio import _get_running_loop
from collections.abc import Callable, Generator
from functools import partial
from operator import methodcaller
from signal import default_int_handler, pthread_kill
from types import CodeType, FrameType, coroutine
from typing import Any, TypeVar, cast

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
Undo = list[tuple[Callable[[Any], object], Any]]  # steps, each with its argument
Handler = Callable[[int, FrameType | None], object]

# A further Ctrl-C gets through after this, so that nothing can make a process deaf to it.
_LONGEST_DELAY_SECONDS = 5.0
# A signal that comes just before a system call, or to another thread, does not end that call.
_LONGEST_SLEEP_SECONDS = 0.25
_RESEND_SECONDS = 0.02
# Their handlers only take note, or in trio's case ask what is protected.
_WITH_HARMLESS_HANDLERS = ("asyncio", "trio", "uvicorn", "uvloop")

_SIGINT = _signal.SIGINT
_close = methodcaller("close")
_is_protected: dict[CodeType, bool] = {}  # The innermost frame that is in here decides.
_unknown_to_trio: list[Callable[..., Any]] = []


class _State:
    """Owned by the main thread, the only one in which Python runs a signal's handler."""

    def __init__(self) -> None:
        self.thread = threading.main_thread().ident or 0
        self.undo: Undo | None = None  # while protected code runs
        self.pending: tuple[Handler, float] | None = None  # what has been put off, and since when
        self.holders: set[int] = set()  # the ids of whatever keeps the guard in place
        self.harmless: Callable[[], object] = object  # gives a handler that needs no guard


state = _State()


class _Guard:
    __slots__ = ("handler",)

    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        is_overdue = state.pending and time.monotonic() - state.pending[1] >= _LONGEST_DELAY_SECONDS
        if _is_in_protected_code(frame) and not is_overdue:
            put_off(self.handler)
        else:
            state.pending = None
            self.handler(number, frame)

    def __eq__(self, other: object) -> bool:
        """So trio still puts its own handler in the place of Python's."""
        return other is self or other == self.handler


class _AsyncioGuard(_Guard):
    """`asyncio.run`'s handler cancels the main task the first time, and raises after that."""

    has_come = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.has_come:
            super().__call__(number, frame)
        else:
            self.has_come, state.harmless = True, object
            self.handler(number, frame)


def _is_in_protected_code(frame: FrameType | None) -> bool:
    while frame and frame.f_code not in _is_protected:
        frame = frame.f_back
    return frame is not None and _is_protected[frame.f_code]


def put_off(handler: Handler) -> None:
    """Have SIGINT's handler run as soon as it may."""
    if not state.pending:
        state.pending = pending = handler, time.monotonic()
        if loop := _get_running_loop():
            loop.call_soon_threadsafe(_leave, True)
        with contextlib.suppress(RuntimeError):  # as while the interpreter exits
            _thread.start_new_thread(_send_again, (pending,))  # `threading` would take locks.


def _send_again(pending: tuple[Handler, float]) -> None:
    while state.pending is pending:
        time.sleep(_RESEND_SECONDS)
        is_exposed = not _is_in_protected_code(sys._current_frames().get(state.thread))
        if is_exposed and state.pending is pending:  # No thread runs between this and the next.
            state.pending = None
            pthread_kill(state.thread, _SIGINT)


def _mark(is_protected: bool, function: F) -> F:
    if function.__code__ not in _is_protected:
        _is_protected[function.__code__] = is_protected
        _unknown_to_trio.append(function)
        state.harmless = object
    return function


def leads_in(function: F) -> F:
    """Mark a function that goes straight on to a protected one, which will see to Ctrl-C."""
    return _mark(True, function)


def _lets_through(function: F) -> F:
    return _mark(False, function)


def handler() -> object:
    """The program's handler for SIGINT, whether or not the guard is in front of it."""
    found = _signal.getsignal(_SIGINT)
    return found.handler if type(found) is _Guard else found


def can_come() -> bool:
    """Whether SIGINT's handler might raise here, with nothing to put it off."""
    if state.undo is not None or (found := _signal.getsignal(_SIGINT)) is state.harmless():
        return False
    if threading.get_ident() != state.thread:
        return False
    return found is default_int_handler or type(found) is _Guard or _may_raise(found)


def _may_raise(found: Any) -> bool:
    """Any handler may that is not known to be harmless. The last such one is remembered."""
    if not callable(found):
        return False
    if type(found) is partial:
        if "main_task" in found.keywords:
            # In place, since `asyncio.run` removes its handler only if it is the same object.
            guard = _AsyncioGuard(partial(found.func, *found.args, **found.keywords))
            cast(Any, found).__setstate__((guard, (), {}, None))
        harmless = weakref.ref(found)
        if type(found.func) is not _AsyncioGuard or found.func.has_come:
            return True
        state.harmless = harmless
        return False
    package = str(getattr(found, "__module__", "")).partition(".")[0]
    if package not in _WITH_HARMLESS_HANDLERS:
        return True
    while package == "trio" and _unknown_to_trio:
        lowlevel, function = sys.modules["trio.lowlevel"], _unknown_to_trio[-1]
        is_on = _is_protected[function.__code__]
        (lowlevel.enable_ki_protection if is_on else lowlevel.disable_ki_protection)(function)
        _unknown_to_trio.remove(function)
    state.harmless = weakref.ref(found)
    return False


def protected(function: F, give_up: Callable[[Any], object] | None = None) -> F:
    """Put Ctrl-C off while it runs.

    With `give_up`, the result is something that has been started, and that its caller will wait
    for. An interrupted caller never gets it, so it is passed to `give_up` instead.
    """

    @leads_in
    @functools.wraps(function)
    def boundary(*arguments: Any, **keywords: Any) -> Any:
        if can_come():
            return _run(function, give_up, arguments, keywords)
        return function(*arguments, **keywords)

    return cast(F, boundary)


@leads_in
def _run(
    function: Callable[..., T],
    give_up: Callable[[T], object] | None,
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
) -> T:
    found = _signal.getsignal(_SIGINT)
    if found is default_int_handler or (type(found) is not _Guard and _lacks_guard(found)):
        _signal.signal(_SIGINT, _Guard(found))
    undo: Undo = []
    try:
        try:
            state.undo = undo
            result = function(*arguments, **keywords)
        finally:
            state.undo = None
        if give_up:
            undo.append((give_up, result))
        _leave(give_up is not None)
        return result
    except BaseException:
        try:
            _undo(undo)
        finally:
            if undo:  # The guard had gone, and a second Ctrl-C came before it was back.
                _undo(undo)
        raise


def _lacks_guard(found: object) -> bool:
    return callable(found) and type(getattr(found, "func", None)) is not _AsyncioGuard


@protected
def _undo(steps: Undo) -> None:
    while steps:
        step, argument = steps.pop()
        step(argument)


@_lets_through
def _leave(keeps_guard: bool) -> None:
    # In a generator's finalizer, Python would ignore what the handler raises.
    may_run = state.pending and (keeps_guard or type(sys.exception()) is not GeneratorExit)
    if may_run and (pending := state.pending):
        state.pending = None
        pending[0](_SIGINT, sys._getframe())
    if not (keeps_guard or state.holders) and type(found := _signal.getsignal(_SIGINT)) is _Guard:
        _signal.signal(_SIGINT, found.handler)


def _is_inside() -> bool:
    return state.undo is not None and threading.get_ident() == state.thread


def undo_with(step: Callable[[T], object], argument: T) -> None:
    """Have `step(argument)` called if the protected call that this is part of does not return."""
    if state.undo is not None and threading.get_ident() == state.thread:
        state.undo.append((step, argument))


def hold(holder: object) -> None:
    """Keep the guard in place until `release`, if there is one."""
    if _is_inside():
        state.holders.add(id(holder))


def release(holder: object) -> None:
    state.holders.discard(id(holder))


def interruptible(function: Callable[..., T], *arguments: Any) -> T:
    """Let Ctrl-C into a wait, or into the program's own code, in the middle of protected code."""
    if not _is_inside():
        return _exposed(function, arguments)
    undo = state.undo
    hold(undo)
    try:
        state.undo = None
        return _exposed(function, arguments)
    finally:
        state.undo = undo
        release(undo)


def sleep(wait: Callable[[float], object], deadline: float) -> bool:
    """Call `wait(seconds)` until it gives something true. Returns whether that came in time."""
    while (left := deadline - time.monotonic()) > 0:
        if interruptible(wait, min(left, _LONGEST_SLEEP_SECONDS)):
            return True
    return False


@_lets_through
def _exposed(function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    if state.pending and threading.get_ident() == state.thread:
        _leave(keeps_guard=True)
    return function(*arguments)


@_lets_through
@coroutine
def in_protected_steps(steps: Any) -> Generator[Any, Any, Any]:
    """Await a coroutine, protected but for while it is suspended. Ctrl-C closes it."""
    move: Callable[[Any], Any] = steps.send
    value: Any = None
    undo: Undo | None = None
    try:
        while True:
            undo, value = _step(move, value)
            if state.pending:  # It came as the step returned.
                _leave(keeps_guard=True)
            if undo is not None:
                return value
            try:
                move, value = steps.send, (yield value)
            except BaseException as error:
                move, value = steps.throw, error
    except BaseException:
        value = None  # It may be the exception, whose traceback has this frame.
        undo = undo or [(_close, steps)]
        try:
            _undo(undo)
        finally:
            if undo:
                _undo(undo)
        raise


@protected
def _step(move: Callable[[Any], Any], value: Any) -> tuple[Undo | None, Any]:
    """What the coroutine yields; or how to undo its end, and what it returns."""
    try:
        return None, move(value)
    except StopIteration as stop:
        return state.undo if _is_inside() else [], stop.value


def protected_async(function: F) -> F:
    """`protected`, for an async function."""

    @coroutine  # Unlike a native one, it gives no warning if Ctrl-C comes before it has begun.
    def steps(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Generator[Any, Any, Any]:
        return (yield from function(*arguments, **keywords))

    @leads_in
    @functools.wraps(function)
    async def boundary(*arguments: Any, **keywords: Any) -> Any:
        if can_come():
            return await in_protected_steps(steps(arguments, keywords))
        return await function(*arguments, **keywords)

    return cast(F, boundary)


def _after_fork() -> None:
    if state.thread != threading.get_ident():
        state.thread, state.undo = threading.get_ident(), None
    state.pending = None


os.register_at_fork(after_in_child=_after_fork)
