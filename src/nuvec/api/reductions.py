"""The collectives that combine the ranks' arrays element by element."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, Literal, TypeAlias, cast

from numpy import ndarray

from nuvec import arrays
from nuvec.api import arguments, numbers, trees
from nuvec.api.collectives import (
    ArrayT,
    Started,
    begin,
    equal_share,
    prepare_same_shaped,
    prepared,
    same_shaped,
    source_of,
)
from nuvec.api.plan_cache import Collective, Describe, Shape, checked_size
from nuvec.api.scope import Scope, Scoped
from nuvec.arrays import dtypes
from nuvec.arrays.dtypes import DType, Reduction
from nuvec.arrays.trees import CONTAINERS
from nuvec.plans import direct, invariant, mlx
from nuvec.plans.all_reduce import all_reduce
from nuvec.plans.moves import Place, Plan, end_to_end
from nuvec.plans.reduce import reduce
from nuvec.plans.reduce_scatter import reduce_scatter
from nuvec.protocol.calls.requests import Tag
from nuvec.runtime.operations import Transfer
from nuvec.runtime.parts import Parts
from nuvec.runtime.waiting.call import Call, Waitable

Op: TypeAlias = Literal["sum", "mean", "product", "max", "min", "and", "or", "xor"]

_SHOWN_COUNTS = 200  # characters, so that a call of any number of ranks fits in a frame


class Reductions(Scoped):
    def all_sum(
        self, x: ArrayT, out: Any = None, *, tag: Tag | None = None, timeout: float | None = None
    ) -> Started[ArrayT]:
        """The elementwise sum over all ranks; for bools, OR. `out=x` works in place.

        Here and in the other reductions but the scattering ones, `x` may be a tree: dicts, lists
        and tuples of arrays. It is one call, and the result and `out` have the same structure. It
        may also be a Python `bool`, `int`, `float` or `complex`, and then so is the result. An
        `int` has 64 bits with its sign, and raises `OverflowError` where an array would wrap.
        """
        start = same_shaped if type(x) is ndarray else _start_any
        return Call(start(self._scope, tag, timeout, _ALL_SUM, x, out))

    def all_max(
        self, x: ArrayT, out: Any = None, *, tag: Tag | None = None, timeout: float | None = None
    ) -> Started[ArrayT]:
        """The elementwise maximum over all ranks. A NaN wins; complex numbers order as NumPy's."""
        start = same_shaped if type(x) is ndarray else _start_any
        return Call(start(self._scope, tag, timeout, _ALL_MAX, x, out))

    def all_min(
        self, x: ArrayT, out: Any = None, *, tag: Tag | None = None, timeout: float | None = None
    ) -> Started[ArrayT]:
        """The elementwise minimum over all ranks. A NaN wins; complex numbers order as NumPy's."""
        start = same_shaped if type(x) is ndarray else _start_any
        return Call(start(self._scope, tag, timeout, _ALL_MIN, x, out))

    def all_reduce(
        self,
        x: ArrayT,
        op: Op = "sum",
        out: Any = None,
        *,
        tag: Tag | None = None,
        timeout: float | None = None,
    ) -> Started[ArrayT]:
        """Combine every rank's array elementwise. `out=x` works in place.

        `op` is "sum", "product", "max" or "min"; for floats and complex numbers also "mean", which
        does not overflow where the mean itself fits; for bools and integers "and", "or" or "xor".
        """
        scope, start = self._scope, same_shaped if type(x) is ndarray else _start_any
        if not (type(op) is str and op in _ALL_REDUCE):
            op = prepared(scope, tag, lambda _: checked_op(op))
        return Call(start(scope, tag, timeout, _ALL_REDUCE[op], x, out))

    def reduce(
        self,
        x: ArrayT,
        op: Op = "sum",
        root: int = 0,
        out: Any = None,
        *,
        tag: Tag | None = None,
        timeout: float | None = None,
    ) -> Started[ArrayT | None]:
        """As `all_reduce` on the root. The other ranks get `None`, and their `out` is ignored."""
        return Call(trees.begin(self._scope, tag, timeout, _prepare_reduce, x, op, root, out))

    def sum_scatter(
        self, x: ArrayT, out: Any = None, *, tag: Tag | None = None, timeout: float | None = None
    ) -> Started[ArrayT]:
        """This rank's equal share of axis 0 of the sum."""
        return Call(same_shaped(self._scope, tag, timeout, _SUM_SCATTER, x, out))

    def reduce_scatter(
        self,
        x: ArrayT,
        op: Op = "sum",
        out: Any = None,
        *,
        counts: Iterable[int] | None = None,
        tag: Tag | None = None,
        timeout: float | None = None,
    ) -> Started[ArrayT]:
        """This rank's share of axis 0 of what `all_reduce` gives.

        The shares are equal, or have `counts[rank]` rows, which every rank must pass alike.
        """
        return Call(begin(self._scope, tag, timeout, _prepare_reduce_scatter, x, op, out, counts))


def start_sum_of_shares(
    scope: Scope, x: object, counts: tuple[int, ...], tag: object
) -> Waitable[Any]:
    return same_shaped(scope, tag, None, _sum_of_shares(counts), x, None)


def _start_any(
    scope: Scope, tag: object, timeout: object, describe: partial[Collective], x: Any, out: Any
) -> Waitable[Any]:
    """`describe` is `_all_reduce`, with its name and operation."""
    if isinstance(x, CONTAINERS):
        prepare = partial(prepare_same_shaped, scope, describe)
        return trees.begin(scope, tag, timeout, trees.prepare_reduction, prepare, x, out)
    if type(x) in numbers.DTYPES:
        prepare = partial(prepare_same_shaped, scope, describe)
        return begin(scope, tag, timeout, numbers.prepare, prepare, describe.args[1], x, out)
    return same_shaped(scope, tag, timeout, describe, x, out)


def _prepare_reduce(
    scope: Scope, x: object, op: object, root: object, out: object
) -> Transfer | Parts:
    details = checked_op(op), arguments.rank(scope, "root", root)
    is_root = details[1] == scope.communicator.rank

    def prepare(array: object, array_out: object) -> Transfer:
        if is_root:
            return prepare_same_shaped(scope, _reduce, array, array_out, details)
        given = arrays.take(array)
        plan = scope.plans.for_array(_reduce, given.dtype, given.shape, details)
        return Transfer(plan, source_of(given), None, plan.size)

    if isinstance(x, CONTAINERS):
        return trees.prepare_reduction(scope, prepare, x, out, is_root)
    if type(x) in numbers.DTYPES:
        return numbers.prepare(scope, prepare, details[0], x, out if is_root else None)
    return prepare(x, out)


def _prepare_reduce_scatter(
    scope: Scope, x: object, op: object, out: object, counts: object
) -> Transfer:
    rows = None if counts is None else _checked_counts(counts, scope.communicator.size)
    return prepare_same_shaped(scope, _REDUCE_SCATTER, x, out, (checked_op(op), rows))


def checked_op(op: object) -> Op:
    if not isinstance(op, str):
        hint = " Pass out= by keyword." if hasattr(op, "shape") else ""
        raise TypeError(f'op must be a str such as "sum", not {type(op).__name__}.{hint}')
    name = str.__str__(op)
    if name not in dtypes.REDUCTIONS:
        raise ValueError(f"op must be one of {', '.join(dtypes.REDUCTIONS)}, not {name!r}")
    return cast(Op, name)


def _checked_counts(counts: Any, size: int) -> tuple[int, ...]:
    listed = counts.tolist() if hasattr(counts, "tolist") else counts
    if not isinstance(listed, Iterable) or isinstance(listed, str | bytes | dict | set):
        raise TypeError(f"counts must be a list of integers, not {type(counts).__name__}")
    rows = tuple(arguments.integer("each of counts", count) for count in listed)
    if len(rows) != size:
        raise ValueError(f"counts has {len(rows)} entries, but the group has {size} ranks")
    if min(rows) < 0:
        raise ValueError(f"counts has a negative entry, {min(rows)}")
    return rows


# Each call as the plan cache wants it described. These run once for each dtype and shape.


class _Kernel:
    """How an operation combines a dtype in one group."""

    def __init__(self, place: Place, dtype: DType, shape: Shape, op: str) -> None:
        self.reduction = dtypes.REDUCTIONS[op]
        self.element = dtypes.element_of(dtype, self.reduction)
        self.length = checked_size(dtype, shape)
        # Two values give the same bits in either order, so the usual plans do for them.
        self.in_order = place.invariant and place.size > 2 and dtypes.rounds(dtype, self.reduction)
        self.wide = None
        if self.in_order:
            self.wide = dtypes.accumulator_for(self.element, self.reduction, place.size)
        if self.wide:
            self.reduction, self.element = Reduction.SUM, self.wide.element
            checked_size(dtype, shape, self.wide.growth)
        self._is_alone = place.size == 1

    def collective(self, name: str, detail: str, plan: Plan, **rest: Any) -> Collective:
        reduction = self.reduction
        if self._is_alone:
            # max(x, x) is a copy that makes NaNs and bools canonical, as a larger group would.
            plan.moves = [move._replace(operand=move.source) for move in plan.moves]
            reduction = Reduction.MAX
        return Collective(name, detail, plan, reduction=reduction, element=self.element, **rest)


def describe_all_reduce(op: str, place: Place, dtype: DType, count: int) -> Collective:
    return _all_reduce("all_reduce", op, place, dtype, (count,))


def _all_reduce(name: str, op: str, place: Place, dtype: DType, shape: Shape) -> Collective:
    kernel = _Kernel(place, dtype, shape, op)
    if kernel.in_order:
        plan = invariant.all_reduce(place, kernel.length, dtype.itemsize, kernel.wide)
    else:
        plan = all_reduce(place, kernel.length, dtype.itemsize)
    on_mlx = None
    if op in ("sum", "max", "min"):
        on_mlx = partial(mlx.all_reduce, length=kernel.length, itemsize=dtype.itemsize)
    detail = f"op={op}" if name == "all_reduce" else ""
    is_small = direct.is_small(place.size, kernel.length)
    return kernel.collective(name, detail, plan, in_place=True, on_mlx=on_mlx, is_small=is_small)


@lru_cache  # Plans are found by the function's identity.
def _sum_of_shares(counts: tuple[int, ...]) -> Describe:
    detail = _shown(counts).lstrip()
    return lambda *array: replace(_ALL_SUM(*array), detail=detail)


def _reduce(place: Place, dtype: DType, shape: Shape, op: str, root: int) -> Collective:
    kernel = _Kernel(place, dtype, shape, op)
    if kernel.in_order:
        plan = invariant.reduce(place, kernel.length, dtype.itemsize, root, kernel.wide)
    else:
        plan = reduce(place, kernel.length, dtype.itemsize, root)
    return kernel.collective("reduce", f"op={op} root={root}", plan, in_place=True)


def _reduce_scatter(
    name: str,
    place: Place,
    dtype: DType,
    shape: Shape,
    op: str = "sum",
    counts: tuple[int, ...] | None = None,
) -> Collective:
    kernel = _Kernel(place, dtype, shape, op)
    rank = place.rank

    def share(shape: Shape) -> Shape:
        rows = equal_share(name, shape, place.size) if counts is None or not shape else counts[rank]
        return rows, *shape[1:]

    if counts is not None and shape and sum(counts) != shape[0]:
        raise ValueError(f"counts adds up to {sum(counts)}, but axis 0 has length {shape[0]}")
    rows = (share(shape)[0],) * place.size if counts is None or not shape else counts
    row = math.prod(shape[1:]) * dtype.itemsize
    shares = end_to_end(count * row for count in rows)
    if kernel.in_order:
        plan = invariant.reduce_scatter(place, shares, kernel.wide)
    else:
        plan = reduce_scatter(place, shares, dtype.itemsize)
    detail = f"op={op}{_shown(rows)}" if name == "reduce_scatter" else ""
    return kernel.collective(name, detail, plan, reshape=share, scales=counts is None)


def _shown(counts: tuple[int, ...]) -> str:
    if len(set(counts)) == 1:
        return ""
    text = str(list(counts))
    if len(text) > _SHOWN_COUNTS:
        digest = hashlib.blake2s(text.encode(), digest_size=16).hexdigest()
        text = f"{text[:_SHOWN_COUNTS]}... {digest}]"
    return f" counts={text}"


_ALL_SUM = partial(_all_reduce, "all_sum", "sum")
_ALL_MAX = partial(_all_reduce, "all_max", "max")
_ALL_MIN = partial(_all_reduce, "all_min", "min")
_ALL_REDUCE = {op: partial(_all_reduce, "all_reduce", op) for op in dtypes.REDUCTIONS}
_SUM_SCATTER = partial(_reduce_scatter, "sum_scatter")
_REDUCE_SCATTER = partial(_reduce_scatter, "reduce_scatter")
