"""Which calls a handler's task cannot get past, as opposed to those that a task beside it is in.

asyncio has no public way to ask. If one of its private names goes, less is known, and `watch.py`
only waits longer.
"""

import asyncio
import gc
from collections.abc import Container, Iterator
from types import MethodType
from typing import Any

_SUSPENDED = ("coroutine", "async_generator", "async_generator_asend", "async_generator_athrow")


def waiter_of(task: asyncio.Task[Any]) -> Any:
    return getattr(task, "_fut_waiter", None)


def ends_of(future: Any, calls: Container[object], depth: int = 32) -> Iterator[object]:
    """Those of the `calls`' futures that `future` needs, and `None` for each wait with a timer."""
    if future in calls:
        yield future
        return
    children = getattr(future, "_children", ())  # of `gather`
    if isinstance(future, asyncio.Task):
        children = [waiter := waiter_of(future)]
        for each in _held_by(future.get_coro()):
            if _deadline_of(each) > future.get_loop().time():
                yield None
                return
            if type(each) is asyncio.TaskGroup and getattr(each, "_on_completed_fut", 0) is waiter:
                children = getattr(each, "_tasks", ())
    for child in children if depth else ():
        if child is not None and not child.done():
            yield from ends_of(child, calls, depth - 1)


def _held_by(coroutine: object) -> Iterator[object]:
    """What its frames refer to. No attribute gives a `with` block's object, or a generator."""
    todo, seen = [coroutine], set()
    while todo:
        for each in gc.get_referents(todo.pop()):
            if type(each).__name__ not in _SUSPENDED:
                yield each.__self__ if type(each) is MethodType else each
            elif each not in seen:
                seen.add(each)
                todo.append(each)


def _deadline_of(each: Any) -> float:
    is_timer = type(each).__name__ == "TimerHandle" and not each.cancelled()  # or uvloop's
    return (each.when() or 0.0) if is_timer or type(each) is asyncio.Timeout else 0.0
