"""Which calls a handler's task cannot get past, as opposed to those that a task beside it is in.

Neither asyncio nor anyio has a public way to ask, so this reads private names, which tests cover.
"""

import asyncio
import gc
from collections.abc import Container, Iterator
from types import CoroutineType, MethodType
from typing import Any

_SUSPENDED = ("coroutine", "async_generator", "async_generator_asend", "async_generator_athrow")
# By the name of their class, where asyncio's and anyio's timeouts keep their timer.
_TIMERS = {"Timeout": "_timeout_handler", "CancelScope": "_timeout_handle"}


def waiter_of(task: asyncio.Task[Any]) -> Any:
    return getattr(task, "_fut_waiter", None)


def ends_of(future: Any, calls: Container[object], depth: int = 32) -> list[object]:
    """Those of the `calls`' futures that `future` needs, and `None` for each wait with a timer."""
    if future is None or future.done() or not depth:
        return []
    if future in calls:
        return [future]
    children, needs_all = getattr(future, "_children", ()), True  # of `gather`
    if isinstance(future, asyncio.Task) and (waiter := waiter_of(future)):
        children = [waiter]
        for each in _held_by(future.get_coro()):
            kind = type(each).__name__
            timer = getattr(each, _TIMERS[kind], None) if kind in _TIMERS else each
            if _is_pending(timer, future.get_loop()):
                return [None]
            if kind == "TaskGroup" and getattr(each, "_on_completed_fut", None) is waiter:
                children = getattr(each, "_tasks", ())
            elif (names := _locals_of_wait(each)).get("waiter") is waiter:
                children = names.get("fs", ())
                needs_all = names.get("return_when") != asyncio.FIRST_COMPLETED
    ends = [ends_of(child, calls, depth - 1) for child in children]
    if not needs_all and not all(any(each) for each in ends):
        return [None] if [None] in ends else []
    return [end for each in ends for end in each]


def _held_by(coroutine: object) -> Iterator[Any]:
    """What its frames refer to. No attribute gives a `with` block's object, or a generator."""
    todo, seen = [coroutine], set()
    each: Any
    while todo:
        for each in gc.get_referents(todo.pop()):
            each = each.__self__ if type(each) is MethodType else each
            if type(each).__name__ == "_GeneratorContextManager":  # such as `anyio.fail_after`
                todo.append(each.gen)
            elif type(each).__name__ in _SUSPENDED and each not in seen:
                seen.add(each)
                todo.append(each)
            yield each


def _is_pending(timer: Any, loop: asyncio.AbstractEventLoop) -> bool:
    is_timer = type(timer).__name__ == "TimerHandle"  # asyncio's or uvloop's
    return is_timer and not timer.cancelled() and timer.when() > loop.time()


def _locals_of_wait(each: object) -> dict[str, Any]:
    frame = each.cr_frame if type(each) is CoroutineType else None
    is_wait = frame and frame.f_code.co_name == "_wait" and frame.f_globals is vars(asyncio.tasks)
    return frame.f_locals if frame and is_wait else {}
