"""The calls of `Group` at module level, on `group=` or else the default group.

A call is any method that takes `tag=` and `timeout=`. No annotation can add a keyword to another
function's signature, so type checkers read `shortcuts.pyi`, which `make stubs` writes.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from nuvec.api.backends import resolve
from nuvec.api.group import Group
from nuvec.errors import NuvecError
from nuvec.runtime.waiting.call import Call, Refusal, is_call, starts_call

_GROUP = inspect.Parameter(
    "group", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Group | None
)


def _shortcut(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    unprotected = inspect.unwrap(method)

    @functools.wraps(method, assigned=("__name__", "__doc__", "__annotations__"))
    def call(*arguments: Any, group: Group | None = None, **keywords: Any) -> Any:
        try:
            ranks = resolve(group)
        except NuvecError as error:
            return Call(Refusal(error))
        return unprotected(ranks, *arguments, **keywords)

    signature = inspect.signature(method)
    _, *parameters = signature.parameters.values()
    parameters.insert([each.name for each in parameters].index("tag"), _GROUP)
    call.__qualname__ = name
    vars(call)["__signature__"] = signature.replace(parameters=parameters)
    return starts_call(call)


_CALLS = {
    name: _shortcut(name, method)
    for name, method in inspect.getmembers(Group, inspect.isfunction)
    if not name.startswith("_") and is_call(method)
}
globals().update(_CALLS)
__all__ = list(_CALLS)
