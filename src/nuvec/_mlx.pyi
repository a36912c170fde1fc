"""nuvec inside MLX: `src/native/mlx`. It does not check the types of MLX's objects."""

from collections.abc import Callable
from typing import Any

_Function = Callable[..., Any]

def bind(file: bytes, /) -> str | None:
    """Find MLX's C++ functions through its module's file. Gives the name of one that is missing."""

def finds_array(array: Any, object_bytes: int, /) -> bool:
    """Whether it can find the C++ array inside that object, as all that take one must."""

def is_computed(array: Any, /) -> bool:
    """Whether it can be read with no wait. Raises the `RuntimeError` of its evaluation, once."""

def knows_layout(a: Any, b: Any, total: Any, /) -> bool:
    """As `has_known_layout` in `abi.h`."""

def element(array: Any, /) -> int:
    """The index of its dtype in `dtypes.ELEMENTS`."""

def attach(group: Any, number: int, caller: int, compares_threads: bool, /) -> None:
    """Put a group of MLX's on an `nv_caller`, or with 0, make it a group of one."""

def number_of(group: Any, /) -> int | None:
    """`None` for a group of another backend."""

def next_released() -> int | None:
    """The number of a group that MLX no longer refers to, even by a queued call."""

def forget_traces() -> None:
    """Have this thread trace each function from `mx.compile` anew."""

def intercept(function: _Function, wrap: Callable[[_Function], _Function], /) -> None:
    """From now on, a call of `function` is one of `wrap(what it was)`."""

def intercept_buffer(
    array_type: type, holder: object, holder_bytes: int, before: Callable[[Any], None], /
) -> bool:
    """Call `before(array)` ahead of the type's getbuffer function, wherever `holder` has that.

    Gives whether the type itself now does so.
    """

def watch(array_type: type, describe_thread: Callable[[], tuple[bytes, bool]], /) -> None:
    """`describe_thread` gives an `nv_threads` and whether this is a daemon, before each wait."""

def evaluate(function: _Function, tree: object, waits: bool, /) -> None:
    """Call `function(tree)`, which is MLX's own `eval`, or `async_eval` unless it `waits`.

    Raises `RuntimeError` if an array of the tree rests on anything that is known to have failed.
    """

def check(tree: object, waits: bool, /) -> None:
    """Raise as `evaluate`, but evaluate nothing. If it `waits`, that is for the queued calls."""

def synchronize(stream: Any, /) -> None:
    """As MLX's, without the GIL. Raises the error of one of this thread's queued calls, once."""

def finish_own() -> None:
    """Wait for this thread's queued calls, whose errors `synchronize` then does not raise."""

def has_unfinished() -> bool:
    """Whether any thread has queued a call that has not ended."""

def finish_all() -> None:
    """Wait for the queued calls of all threads but daemons."""
