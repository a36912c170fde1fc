"""Ctrl-C at any instruction of a call is a cancel.

Python runs a signal's handler between any two instructions of the main thread. So:

1. Every public call enters through `protected`, which puts a guard in front of SIGINT's handler.
2. As in trio, the guard looks at the stack. Inside protected code, it puts the handler off.
3. The handler then runs when the call sleeps, or else as it returns. If it raises there, what the
   call has done is undone, as for a cancel.
4. The guard is removed again, since `asyncio.run` and trio look for Python's own handler. It stays
   only from a call's start to its wait, and through a `tagged` block, because no function can
   protect its own first instruction.

The loops' own handlers need no guard: asyncio's cancels a task, and trio is told what to protect.
"""

import _signal  # type: ignore[import-not-found]  # `signal`'s wrappers take a fifth of a small sum
import functools
import os
import sys
import threading
import time
from asyncio import _get_running_loop
from collections.abc import Callable, Coroutine, Generator
from functools import partial
from signal import default_int_handler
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

_SIGINT = _signal.SIGINT
_is_protected: dict[CodeType, bool] = {}  # The innermost frame that is in here decides.
_unknown_to_trio: list[Callable[..., Any]] = []


class _State:
    """Owned by the main thread, the only one in which Python runs a signal's handler."""

    def __init__(self) -> None:
        self.thread = threading.main_thread().ident
        self.undo: Undo | None = None  # while protected code runs
        self.pending: tuple[Handler, float] | None = None  # what has been put off, and since when
        self.holders: set[int] = set()  # the ids of whatever keeps the guard in place


state = _State()


class _Guard:
    __slots__ = ("handler",)

    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        deciding, now = frame, time.monotonic()
        while deciding and deciding.f_code not in _is_protected:
            deciding = deciding.f_back
        since = state.pending[1] if state.pending else now
        if deciding and _is_protected[deciding.f_code] and now - since < _LONGEST_DELAY_SECONDS:
            state.pending = self.handler, since
        else:
            state.pending = None
            self.handler(number, frame)


def _mark(is_protected: bool, function: F) -> F:
    if function.__code__ not in _is_protected:
        _is_protected[function.__code__] = is_protected
        _unknown_to_trio.append(function)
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
    found = _signal.getsignal(_SIGINT)
    if type(found) is partial and "main_task" in found.keywords:
        if not found.keywords["main_task"].cancelling():  # asyncio.run's raises the second time.
            return False
    elif not (found is default_int_handler or type(found) is _Guard or _may_raise(found)):
        return False
    return state.undo is None and threading.get_ident() == state.thread


def _may_raise(own_handler: object) -> bool:
    """Under a loop it does not, since that would break the loop. trio's asks what is protected."""
    if _get_running_loop() or not callable(own_handler):
        return False
    lowlevel = sys.modules.get("trio.lowlevel")
    if not (lowlevel and lowlevel.in_trio_run()):
        return True
    while _unknown_to_trio and threading.get_ident() == state.thread:
        function = _unknown_to_trio.pop()
        is_on = _is_protected[function.__code__]
        (lowlevel.enable_ki_protection if is_on else lowlevel.disable_ki_protection)(function)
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
    if type(found := _signal.getsignal(_SIGINT)) is not _Guard and callable(found):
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
        _undo(undo)
        raise


@protected
def _undo(steps: Undo) -> None:
    while steps:
        step, argument = steps.pop()
        step(argument)


@_lets_through
def _leave(keeps_guard: bool) -> None:
    if pending := state.pending:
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
def in_protected_steps(steps: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
    """Await a coroutine, protected but for while it is suspended. Ctrl-C closes it."""
    move: Callable[[Any], Any] = steps.send
    value: Any = None
    undo: Undo | None = None
    try:
        while True:
            undo, value = _step(move, value)
            if undo is not None:
                return value  # type: ignore[no-any-return]
            try:
                move, value = steps.send, (yield value)
            except BaseException as error:
                move, value = steps.throw, error
    except BaseException:
        value = None  # It may be the exception, whose traceback has this frame.
        _undo(undo or [(type(steps).close, steps)])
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

    @leads_in
    @functools.wraps(function)
    async def boundary(*arguments: Any, **keywords: Any) -> Any:
        steps = function(*arguments, **keywords)
        return await (in_protected_steps(steps) if can_come() else steps)

    return cast(F, boundary)


def _after_fork() -> None:
    if state.thread != threading.get_ident():
        state.thread, state.undo = threading.get_ident(), None
    state.pending = None


os.register_at_fork(after_in_child=_after_fork)
