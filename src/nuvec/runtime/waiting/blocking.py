"""Which async functions `wait` may run with no loop, and whether it is running one."""

import threading
from collections.abc import Callable, Coroutine
from types import CodeType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Coroutine[Any, Any, Any]])

_marked: set[CodeType] = set()  # written only while modules are imported


class _Thread(threading.local):
    blocks = False  # it is inside `nuvec.wait`, so sleeping must not yield to a loop


this_thread = _Thread()


def may_block(function: F) -> F:
    """Let `wait` take this async function's coroutines. It may await only what `wait` takes."""
    _marked.add(function.__code__)
    return function


def is_marked(code: CodeType) -> bool:
    return code in _marked
