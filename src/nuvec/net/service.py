"""nuvec's own event loop, in one daemon thread per process.

The caller's loop may be busy, or gone, so all of nuvec's anyio code runs here.
"""

import _thread
import asyncio
import concurrent.futures
import contextvars
import os
import sys
import threading
import types
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from nuvec.config import descriptors
from nuvec.errors import ConfigError
from nuvec.net import scheduling

T = TypeVar("T")

# libuv opens up to 7, and aborts the process if some of those fail. The rest is a margin.
_LOOP_DESCRIPTORS = 10

_lock = threading.Lock()  # owns _loop
_loop: asyncio.AbstractEventLoop | None = None
# Loops from before a fork. They are kept alive, since freeing one in the child would unregister
# descriptors from the epoll instance that it shares with the parent.
_inherited: list[asyncio.AbstractEventLoop] = []
_tasks: set[asyncio.Task[Any]] = set()  # owned by the service thread


def loop() -> asyncio.AbstractEventLoop:
    """The service loop, started on first use. Raises `ConfigError` if descriptors are short."""
    global _loop
    if _loop is None:
        with _lock:
            if _loop is None:
                _loop = _start_loop()
    return _loop


def _start_loop() -> asyncio.AbstractEventLoop:
    # Both libraries replace this function. Their threads are greenlets, and a loop in one would
    # never let another run.
    if not isinstance(_thread.get_ident, types.BuiltinFunctionType):
        raise ConfigError(
            "nuvec needs real threads, but gevent or eventlet has patched this process. Run the "
            "rank in a process that is not patched."
        )
    with descriptors.limit_named("start nuvec's event loop"):
        import uvloop  # A process that runs alone never needs it.

        require_gil()
        descriptors.require(_LOOP_DESCRIPTORS)
        started = uvloop.new_event_loop()
    started.call_soon(scheduling.prefer_performance_cores, context=contextvars.Context())
    try:
        threading.Thread(target=started.run_forever, name="nuvec", daemon=True).start()
    except RuntimeError:
        started.close()
        raise
    return started


def require_gil() -> None:
    """Raises `ConfigError`. Both the C and the state that threads share rely on it."""
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        raise ConfigError(
            "nuvec needs the GIL, but this free-threaded Python runs without it. Set PYTHON_GIL=1, "
            "and pass no -X gil=0."
        )


def call_soon(callback: Callable[..., object], *args: object) -> None:
    """Run `callback` on the service loop. Safe from any thread."""
    # A fresh context: the caller's may say that trio is running.
    loop().call_soon_threadsafe(callback, *args, context=contextvars.Context())


def spawn(coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    """Run `coroutine` as a task of the service loop. Safe from any thread.

    Cancelling the future cancels the task.
    """
    try:
        running = loop()
    except BaseException:
        coroutine.close()
        raise
    return contextvars.Context().run(asyncio.run_coroutine_threadsafe, _held(coroutine), running)


async def _held(coroutine: Coroutine[Any, Any, T]) -> T:
    # The loop holds its tasks only weakly.
    task = asyncio.current_task()
    assert task is not None
    _tasks.add(task)
    try:
        return await coroutine
    finally:
        _tasks.discard(task)


def first_cause(error: Exception) -> Exception:
    """`error`, without the exception groups that task groups have wrapped it in."""
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return error


def _forget_parent() -> None:
    global _lock, _loop
    if _loop is not None:
        _inherited.append(_loop)
    _lock, _loop = threading.Lock(), None


os.register_at_fork(after_in_child=_forget_parent)


def in_own_thread(function: Callable[[], T], name: str) -> concurrent.futures.Future[T]:
    """Run `function` in a new daemon thread, which cannot delay the process's exit.

    If the thread cannot start, the future holds that error.
    """
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

    try:
        threading.Thread(target=run, name=name, daemon=True).start()
    except RuntimeError as error:
        future.set_exception(error)
    return future
