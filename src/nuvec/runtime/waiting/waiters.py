"""Sleeping until another thread wakes the sleeper: on asyncio, on trio, or in a blocked thread.

Each asyncio loop gets one pipe whose reader stays registered, the cheapest way for a thread to
wake it, and one that C can use without the GIL. A blocked thread reads a pipe of its own.
"""

import asyncio
import contextlib
import contextvars
import itertools
import math
import os
import select
import sys
import threading
import time
import weakref
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, NamedTuple

from nuvec.config import descriptors
from nuvec.engines.base import TOKEN, wake
from nuvec.net import service
from nuvec.runtime.waiting import ctrl_c
from nuvec.runtime.waiting.blocking import this_thread

running_loop = asyncio._get_running_loop  # unlike the public one, returns None if there is none

# The smallest that a pipe can be. If this much was in it, it may have been full and lost a token.
_PIPE_BYTES = 512
# Every sleeper is then woken to look for itself, but only after this long for each of them, so
# that thousands of sleepers are not all woken for every few that are done.
_RECHECK_SECONDS = 100e-6


class Pipe:
    """Carries tokens to one loop or thread. It closes when nothing refers to it any more."""

    def __init__(self) -> None:
        with descriptors.limit_named("wait for a call"):
            self.read_end, self.write_end = os.pipe()
        for descriptor in (self.read_end, self.write_end):
            weakref.finalize(self, os.close, descriptor).atexit = False
        os.set_blocking(self.write_end, False)
        self.sleepers: dict[int, Callable[[], object]] = {}  # by token
        self._tokens = itertools.count()

    def waker(self, callback: Callable[[], object]) -> "Waker":
        token = next(self._tokens)
        self.sleepers[token] = callback
        return Waker(self.write_end, token, self)


class Waker(NamedTuple):
    """Wakes one sleeper once, from any thread. Holding it keeps its descriptor open."""

    descriptor: int
    token: int
    pipe: Pipe

    def wake(self) -> None:
        wake(self.descriptor, self.token)

    def cancel(self) -> None:
        self.pipe.sleepers.pop(self.token, None)


class _LoopPipe(Pipe):
    """The loop holds it through its reader, so it closes once the loop has."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        os.set_blocking(self.read_end, False)
        self._loop = loop  # so that no other loop can take its id meanwhile
        self._will_recheck = False

    def register(self) -> None:
        contextvars.Context().run(self._loop.add_reader, self.read_end, self._on_readable)

    @ctrl_c.protected
    def _on_readable(self) -> None:
        try:
            data = os.read(self.read_end, 1 << 16)
        except BlockingIOError:
            return
        self._wake([token for (token,) in TOKEN.iter_unpack(data)])
        if len(data) >= _PIPE_BYTES and self.sleepers and not self._will_recheck:
            self._will_recheck = True
            self._loop.call_later(_RECHECK_SECONDS * len(self.sleepers), self._recheck)

    @ctrl_c.protected
    def _recheck(self) -> None:
        self._will_recheck = False
        self._wake(list(self.sleepers))

    def _wake(self, tokens: list[int]) -> None:
        for token in tokens:
            if callback := self.sleepers.pop(token, None):
                callback()


class _ThreadPipe(Pipe):
    def __init__(self) -> None:
        super().__init__()
        self.thread = threading.get_ident()
        self._readable = select.poll()
        self._readable.register(self.read_end, select.POLLIN)

    def read(self, seconds: float) -> bytes:
        """Waits for tokens, without the GIL."""
        return os.read(self.read_end, 1 << 16) if self._readable.poll(1000 * seconds) else b""


class _Thread(threading.local):
    pipe: _ThreadPipe | None = None


_own = _Thread()
_pipes: weakref.WeakValueDictionary[int, _LoopPipe] = weakref.WeakValueDictionary()  # by loop


def sleep(arm: Callable[[Waker], bool]) -> Generator[Any, Any, None]:
    """Sleep until `arm` returns true. Whenever it does not, it must see that the waker is used."""
    if this_thread.blocks:
        block_for(arm, math.inf)
        return
    loop = running_loop()
    while True:
        if loop:
            future = loop.create_future()
            waker = _pipe_of(loop).waker(partial(_resolve, future))
        else:
            event, token = _trio().Event(), _trio().lowlevel.current_trio_token()
            # trio has no reader that stays registered, so the service loop reads for it.
            waker = on_service_loop(partial(_set_from_thread, token, event))
        try:
            if arm(waker):
                return
            yield from (future if loop else event.wait()).__await__()
        finally:
            waker.cancel()


def block_for(arm: Callable[[Waker], bool], seconds: float) -> bool:
    """As `sleep` in a blocked thread, but for a limited time. Returns whether that was enough."""
    # A signal's handler may make a call meanwhile, which must not read this one's token.
    pipe, _own.pipe = _own.pipe or _ThreadPipe(), None
    deadline = time.monotonic() + seconds
    try:
        while not arm(Waker(pipe.write_end, 0, pipe)):
            if not ctrl_c.sleep(pipe.read, deadline):
                return False
        return True
    finally:
        _own.pipe = pipe


def checkpoint() -> Generator[Any, Any, None]:
    """Let the loop run its other tasks once."""
    if this_thread.blocks:
        return
    if running_loop():
        yield
    elif _trio_task():
        yield from _trio().lowlevel.checkpoint().__await__()


def on_service_loop(callback: Callable[[], object]) -> Waker:
    return _pipe_of(None).waker(callback)


def sleeper_of(waker: Waker) -> object:
    """A blocked thread's id, the future that an asyncio task awaits, or else the waker."""
    if isinstance(waker.pipe, _ThreadPipe):
        return waker.pipe.thread
    wake = waker.pipe.sleepers.get(waker.token)
    return wake.args[0] if isinstance(wake, partial) and wake.func is _resolve else waker


def current_task() -> object:
    """The running task, or the thread outside of any."""
    if loop := running_loop():
        return asyncio.current_task(loop) or threading.current_thread()
    return ("trio" in sys.modules and _trio_task()) or threading.current_thread()


def can_suspend() -> bool:
    """Whether this is a task that `sleep` would hand back to its loop."""
    return not (this_thread.blocks or isinstance(current_task(), threading.Thread))


def cancels_of(task: object) -> int:
    """How often it has been asked to cancel. One that was caught may still count."""
    return task.cancelling() if isinstance(task, asyncio.Task) else 0


def _pipe_of(loop: asyncio.AbstractEventLoop | None) -> Pipe:
    home = loop or service.loop()
    pipe = _pipes.get(id(home))
    if pipe is None:
        pipe = _pipes[id(home)] = _LoopPipe(home)
        if loop:
            pipe.register()
        else:
            service.call_soon(pipe.register)
    return pipe


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


def _trio() -> Any:
    if not _trio_task():
        raise RuntimeError("await nuvec's calls under asyncio or trio, or pass them to nuvec.wait")
    return sys.modules["trio"]


def _trio_task() -> object:
    with contextlib.suppress(KeyError, RuntimeError, AttributeError):
        return sys.modules["trio"].lowlevel.current_task()
    return None


def _set_from_thread(token: Any, event: Any) -> None:
    with contextlib.suppress(sys.modules["trio"].RunFinishedError):
        token.run_sync_soon(event.set)


def _forget_parent() -> None:
    _pipes.clear()
    _own.pipe = None


os.register_at_fork(after_in_child=_forget_parent)
