# Written by `make stubs` from the methods of Group. Do not edit.

from collections.abc import Iterable
from collections.abc import Sequence
from nuvec.api.collectives import ArrayT
from nuvec.api.collectives import Started
from nuvec.api.collectives import T
from nuvec.api.group import Group
from nuvec.api.reductions import Op
from nuvec.arrays.dtypes import NDArray
from nuvec.protocol.calls.requests import Tag
from typing import Any
from typing import overload

__all__ = [
    "all_gather",
    "all_gather_list",
    "all_gather_object",
    "all_max",
    "all_min",
    "all_reduce",
    "all_sum",
    "all_to_all",
    "all_to_all_list",
    "barrier",
    "broadcast",
    "broadcast_object",
    "gather",
    "gather_object",
    "recv",
    "recv_any",
    "recv_array",
    "recv_into",
    "recv_like",
    "recv_object",
    "reduce",
    "reduce_scatter",
    "scatter",
    "scatter_object",
    "send",
    "send_object",
    "split",
    "sum_scatter",
]

def all_gather(
    x: ArrayT,
    out: Any = None,
    *,
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[ArrayT]:
    """Every rank's array, joined along axis 0 in rank order; 0-d ones give shape `(size,)`."""

def all_gather_list(
    x: ArrayT,
    *,
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[list[ArrayT]]:
    """One array per rank. Their shapes may differ, but not their dtype."""

@overload
def all_gather_object(
    obj: Any,
    *,
    type: type[T],
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[list[T]]:
    """Every rank's object, in rank order. `type=` is that of each; see `broadcast_object`."""

@overload
def all_gather_object(
    obj: Any,
    *,
    type: Any = Any,
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[list[Any]]:
    """Every rank's object, in rank order. `type=` is that of each; see `broadcast_object`."""

def all_max(
    x: ArrayT,
    out: Any = None,
    *,
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[ArrayT]:
    """The elementwise maximum over all ranks. A NaN wins; complex numbers order as NumPy's."""

def all_min(
    x: ArrayT,
    out: Any = None,
    *,
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[ArrayT]:
    """The elementwise minimum over all ranks. A NaN wins; complex numbers order as NumPy's."""

def all_reduce(
    x: ArrayT,
    op: Op = 'sum',
    out: Any = None,
    *,
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[ArrayT]:
    """Combine every rank's array elementwise. `out=x` works in place.

    `op` is "sum", "product", "max" or "min"; for floats and complex numbers also "mean", which
    does not overflow where the mean itself fits; for bools and integers "and", "or" or "xor".
    """

def all_sum(
    x: ArrayT,
    out: Any = None,
    *,
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[ArrayT]:
    """The elementwise sum over all ranks; for bools, OR. `out=x` works in place.

    Here and in the other reductions but the scattering ones, `x` may be a tree: dicts, lists
    and tuples of arrays. It is one call, and the result and `out` have the same structure. It
    may also be a Python `bool`, `int`, `float` or `complex`, and then so is the result. An
    `int` has 64 bits with its sign, and raises `OverflowError` where an array would wrap.
    """

def all_to_all(
    x: ArrayT,
    *,
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[ArrayT]:
    """Cut axis 0 into `size` equal parts, send part j to rank j, and join those that come."""

def all_to_all_list(
    parts: Sequence[ArrayT],
    *,
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[list[ArrayT]]:
    """Send `parts[j]` to rank j, and give what came, by rank.

    Shapes may differ, and be empty, but dtypes may not.
    """

def barrier(
    *,
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[None]:
    """Return once every rank has called it."""

@overload
def broadcast(
    x: None,
    root: int = 0,
    *,
    out: None = None,
    like: None = None,
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[Any]:
    """The root's array or tree. The other ranks pass `None`, or one like it.

    With `out=x`, a contiguous array is neither copied nor allocated. A rank that passes `None`
    and no `out` gets a NumPy array, or the same kind of array as `like`.
    """

@overload
def broadcast(
    x: ArrayT | None,
    root: int = 0,
    *,
    out: ArrayT | None = None,
    like: ArrayT | None = None,
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[ArrayT]:
    """The root's array or tree. The other ranks pass `None`, or one like it.

    With `out=x`, a contiguous array is neither copied nor allocated. A rank that passes `None`
    and no `out` gets a NumPy array, or the same kind of array as `like`.
    """

@overload
def broadcast_object(
    obj: Any,
    root: int = 0,
    *,
    type: type[T],
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[T]:
    """A copy of the root's object, on the root too: plain data and arrays, nested in any way.

    With `type=`, msgspec converts it to that. If it does not fit, this rank alone raises
    `MismatchError`, and the group stays healthy. If the root's object cannot be sent, the
    other ranks raise the root's `TypeError` or `ValueError` too, at their await.
    """

@overload
def broadcast_object(
    obj: Any,
    root: int = 0,
    *,
    type: Any = Any,
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[Any]:
    """A copy of the root's object, on the root too: plain data and arrays, nested in any way.

    With `type=`, msgspec converts it to that. If it does not fit, this rank alone raises
    `MismatchError`, and the group stays healthy. If the root's object cannot be sent, the
    other ranks raise the root's `TypeError` or `ValueError` too, at their await.
    """

def gather(
    x: ArrayT,
    root: int = 0,
    *,
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[list[ArrayT] | None]:
    """On the root, one array per rank; elsewhere `None`. Shapes may differ, dtypes may not."""

@overload
def gather_object(
    obj: Any,
    root: int = 0,
    *,
    type: type[T],
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[list[T] | None]:
    """As `all_gather_object` on the root. The other ranks get `None`."""

@overload
def gather_object(
    obj: Any,
    root: int = 0,
    *,
    type: Any = Any,
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[list[Any] | None]:
    """As `all_gather_object` on the root. The other ranks get `None`."""

def recv(
    shape: int | Iterable[int],
    dtype: Any,
    src: int,
    *,
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[NDArray]:
    """The next message from `src`. If it is another kind, `MismatchError` leaves it there."""

def recv_any(
    *,
    like: Any = None,
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[tuple[int, Any]]:
    """`(src, value)`: the next message from any rank, an object or an array as `like` is.

    No sender starves. With no message to give, it raises `PeerLostError` once a rank has left
    by an exception, or all have left.
    """

@overload
def recv_array(
    src: int,
    *,
    like: None = None,
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[NDArray]:
    """The next message from `src`, an array of any dtype and shape, from `like`'s library."""

@overload
def recv_array(
    src: int,
    *,
    like: ArrayT,
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[ArrayT]:
    """The next message from `src`, an array of any dtype and shape, from `like`'s library."""

def recv_into(
    out: ArrayT,
    src: int,
    *,
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[ArrayT]:
    """`out`, filled with the next message from `src`. Otherwise as `recv_like`."""

def recv_like(
    x: ArrayT,
    src: int,
    *,
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[ArrayT]:
    """As `recv`, for a new array with the dtype, shape and library of `x`."""

@overload
def recv_object(
    src: int,
    *,
    type: type[T],
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[T]:
    """The next message from `src`, which must have come from `send_object`.

    With `type=`, msgspec converts it to that. If it does not fit, `MismatchError` leaves it
    there.
    """

@overload
def recv_object(
    src: int,
    *,
    type: Any = Any,
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[Any]:
    """The next message from `src`, which must have come from `send_object`.

    With `type=`, msgspec converts it to that. If it does not fit, `MismatchError` leaves it
    there.
    """

def reduce(
    x: ArrayT,
    op: Op = 'sum',
    root: int = 0,
    out: Any = None,
    *,
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[ArrayT | None]:
    """As `all_reduce` on the root. The other ranks get `None`, and their `out` is ignored."""

def reduce_scatter(
    x: ArrayT,
    op: Op = 'sum',
    out: Any = None,
    *,
    counts: Iterable[int] | None = None,
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[ArrayT]:
    """This rank's share of axis 0 of what `all_reduce` gives.

    The shares are equal, or have `counts[rank]` rows, which every rank must pass alike.
    """

@overload
def scatter(
    parts: Sequence[Any] | None,
    root: int = 0,
    *,
    like: None = None,
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[NDArray]:
    """`parts[rank]` of the root's list, whose shapes may differ. The others pass `None`.

    It comes as a NumPy array, or as the same kind of array as `like`.
    """

@overload
def scatter(
    parts: Sequence[Any] | None,
    root: int = 0,
    *,
    like: ArrayT,
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[ArrayT]:
    """`parts[rank]` of the root's list, whose shapes may differ. The others pass `None`.

    It comes as a NumPy array, or as the same kind of array as `like`.
    """

@overload
def scatter_object(
    objs: Sequence[Any] | None,
    root: int = 0,
    *,
    type: type[T],
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[T]:
    """A copy of `objs[rank]` of the root's list. The other ranks' `objs` is ignored.

    `type=`, and a list that the root refuses, are as in `broadcast_object`.
    """

@overload
def scatter_object(
    objs: Sequence[Any] | None,
    root: int = 0,
    *,
    type: Any = Any,
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[Any]:
    """A copy of `objs[rank]` of the root's list. The other ranks' `objs` is ignored.

    `type=`, and a list that the root refuses, are as in `broadcast_object`.
    """

def send(
    x: Any,
    dst: int,
    *,
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[None]:
    """Send an array. This waits for its receive only past 64 MiB that `dst` has not claimed.

    Raises `NoRouteError` if `dst` is no neighbour and cannot be dialled.
    """

def send_object(
    obj: Any,
    dst: int,
    *,
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[None]:
    """Send plain data and arrays, nested in any way, in order with the arrays sent to `dst`."""

def split(
    color: int,
    key: int = -1,
    *,
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[Group]:
    """A group of the ranks with the same colour, ordered by key, then rank.

    A negative key stands for this rank. Raises `NoRouteError` if the new group's neighbours
    cannot reach each other. If this is cancelled, the others see this rank leave the new group.
    """

def sum_scatter(
    x: ArrayT,
    out: Any = None,
    *,
    group: Group | None = None,
    tag: Tag | None = None,
    timeout: float | None = None,
) -> Started[ArrayT]:
    """This rank's equal share of axis 0 of the sum."""
