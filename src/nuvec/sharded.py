"""Linear layers whose weights are split over the ranks, named as in MLX.

An `AllToShardedLinear` followed by a `ShardedToAllLinear` costs one `all_sum`.
"""

import contextlib
import itertools
import math
import numbers
import sys
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from typing import Any, Self

import anyio.lowlevel
import anyio.to_thread
import numpy as np

from nuvec import arrays
from nuvec.api import backends
from nuvec.api.group import Group
from nuvec.api.internal import (
    ArrayT,
    Call,
    Refusal,
    Started,
    Tag,
    checked_tag,
    integer,
    is_blocking,
    may_block,
    starts_call,
    sum_of_shares,
    tagged_like,
)
from nuvec.arrays import NUMPY, Input, Kind
from nuvec.arrays.dtypes import DType
from nuvec.errors import NuvecError

__all__ = ["AllToShardedLinear", "ShardedToAllLinear", "shard", "shares"]

# A product of up to this many multiplications takes about a millisecond, and stays on the loop.
_INLINE_WITH_BLAS = 1 << 22
_INLINE_WITHOUT_BLAS = 1 << 17


def shares(
    length: int, size: int, *, unit: int = 1, weights: Sequence[float] | None = None
) -> list[range]:
    """Each of `size` ranks' part of `range(length)`: whole `unit`s, in proportion to `weights`.

    The units left over go to the largest remainders, and on a tie to the lower rank. Raises
    `ValueError` if `length` is no multiple of `unit`, or if a share would be empty.
    """
    length = _at_least(0, "length", length)
    size, unit = _at_least(1, "size", size), _at_least(1, "unit", unit)
    proportions = [Fraction(1)] * size if weights is None else _proportions(weights, size)
    units, left_over = divmod(length, unit)
    if left_over:
        raise ValueError(f"a length of {length} is not a multiple of unit={unit}")
    total = sum(proportions)
    quotas = [units * proportion / total for proportion in proportions]
    counts = [math.floor(quota) for quota in quotas]
    by_remainder = sorted(range(size), key=lambda rank: counts[rank] - quotas[rank])
    for rank in by_remainder[: units - sum(counts)]:
        counts[rank] += 1
    if 0 in counts:
        advice = "Use fewer ranks" if units < size else "Give it more weight, or leave it out"
        raise ValueError(
            f"rank {counts.index(0)} of {size} would get an empty share of {units} units of "
            f"{unit}. {advice}."
        )
    edges = itertools.accumulate((count * unit for count in counts), initial=0)
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]


def shard(
    x: ArrayT,
    axis: int = 0,
    *,
    group: Group | None = None,
    segments: int = 1,
    unit: int | None = None,
    weights: Sequence[float] | None = None,
) -> ArrayT:
    """A copy of this rank's share of `axis`. The rest of `x` is not read.

    With `segments`, the axis is that many equal parts joined, as Q, K and V are in one weight, and
    the result joins this rank's share of each. With `unit` or `weights`, which must be the same on
    every rank, the shares are those of `shares`. With neither they are equal. Raises `ValueError`
    if the axis cannot be split so.
    """
    return _share(x, "an array", axis, backends.resolve(group), segments, unit, weights)  # type: ignore[no-any-return]


class _Linear:
    """`weight`, shaped (out, in), and `bias` are what this rank holds."""

    def __init__(self, weight: Any, bias: Any, group: Group | None) -> None:
        """Not for users: call `from_full`."""
        self.weight, self.bias = weight, bias
        self._group = group
        self._place = _place_of(backends.resolve(group))
        self._members = backends.resolve(group).members
        self._dtype, _, self._kind = arrays.like(weight)

    def _group_for_call(self) -> Group:
        view = backends.request_view.get()
        group = backends.resolve(self._group)
        # A service's group is replaced when a rank restarts, and its layers live on.
        if view and not group.health() and view.members == self._members:
            group = view
        if _place_of(group) != self._place:
            raise ValueError(
                f"this layer holds the share of rank {self._place[0]} of {self._place[1]}, but the "
                f"default group is now rank {group.rank} of {group.size}. Make the layer again, "
                "or make it with group=."
            )
        return tagged_like(view, group) if view else group

    def _result_of(self, x: object) -> tuple[DType, tuple[int, ...]]:
        """Checks `x`, and returns the dtype and shape of its product with the weight."""
        dtype, shape, kind = arrays.like(x)
        outputs, inputs = self.weight.shape
        if kind is not self._kind:
            raise TypeError(f"x is from {kind.name}, but the weight is from {self._kind.name}")
        if shape[-1:] != (inputs,):
            raise ValueError(
                f"x has shape {shape}, but its last axis must be {inputs} long, to fit this rank's "
                f"weight of shape {(outputs, inputs)}"
            )
        if dtype != self._dtype and kind.name == "torch":
            raise TypeError(f"x has dtype {dtype}, but the weight has dtype {self._dtype}")
        if dtype != self._dtype and kind is NUMPY:
            dtype = np.result_type(dtype, self._dtype)
        return dtype, (*shape[:-1], outputs)

    def _is_small(self, dtype: DType, shape: tuple[int, ...]) -> bool:
        limit = _INLINE_WITH_BLAS if dtype.char in "fd" else _INLINE_WITHOUT_BLAS
        return bool(math.prod(shape) * self.weight.shape[1] <= limit)

    def _product(self, x: Any, bias: Any, dtype: DType) -> Any:
        if self._kind.name == "torch":
            # `out=` keeps autocast off, which would hold on the caller's thread and on no other.
            y = sys.modules["torch"].matmul(x, self.weight.T, out=x.new_empty(0))
        else:
            y = x @ self.weight.T
        if self._kind is NUMPY:  # It multiplies bfloat16 into float32.
            y = y.astype(dtype, copy=False)
        if bias is not None:  # MLX would widen the result, on the one rank that adds it.
            y += bias.astype(y.dtype) if self._kind.name == "mlx" else bias
        return y


class AllToShardedLinear(_Linear):
    """Takes the whole input on every rank, and gives each its share of the outputs."""

    @classmethod
    def from_full(
        cls,
        weight: Any,
        bias: Any = None,
        *,
        group: Group | None = None,
        segments: int = 1,
        unit: int | None = None,
        weights: Sequence[float] | None = None,
    ) -> Self:
        """Keep this rank's rows of a `weight` shaped (out, in), and of `bias`. See `shard`."""
        _check_parameters(weight, bias)
        split = backends.resolve(group), segments, unit, weights
        weight = _share(weight, "the weight", 0, *split)
        bias = None if bias is None else _share(bias, "the bias", 0, *split)
        return cls(weight, bias, group)

    def __call__(self, x: ArrayT, tag: Tag | None = None) -> Started[ArrayT]:
        """This rank's share of `x @ weight.T + bias`. Nothing is sent, so `tag` has no effect.

        Raises `TypeError` or `ValueError` at the call if `x` does not fit. With no group to use,
        the await raises as a module-level call does. Cancelling discards the product.
        """
        if tag is not None:
            checked_tag(tag)
        try:
            self._group_for_call()
        except NuvecError as error:
            return Call(Refusal(error))
        return self._run(x, *self._result_of(x))

    @may_block
    async def _run(self, x: Any, dtype: DType, shape: tuple[int, ...]) -> Any:
        product = partial(self._product, x, self.bias, dtype)
        if self._kind.name == "mlx":
            lazy = product()
            await _in_thread(arrays.take(lazy).produce)
            return lazy
        if self._is_small(dtype, shape) and not is_blocking():
            await anyio.lowlevel.checkpoint()
            return product()
        return await _in_thread(product)


class ShardedToAllLinear(_Linear):
    """Takes each rank's share of the input, and gives every rank the whole output."""

    _counts: tuple[int, ...] = ()  # of every rank's columns in a segment, if they may be uneven

    @classmethod
    def from_full(
        cls,
        weight: Any,
        bias: Any = None,
        *,
        group: Group | None = None,
        segments: int = 1,
        unit: int | None = None,
        weights: Sequence[float] | None = None,
    ) -> Self:
        """Keep this rank's columns of a `weight` shaped (out, in), and all of `bias`."""
        _check_parameters(weight, bias)
        resolved = backends.resolve(group)
        own = _share(weight, "the weight", 1, resolved, segments, unit, weights)
        layer = cls(own, None if bias is None else _copy(bias, arrays.like(bias)[2]), group)
        if unit is not None or weights is not None:
            length = weight.shape[1] // segments
            ranges = shares(length, resolved.size, unit=unit or 1, weights=weights)
            layer._counts = tuple(map(len, ranges))
        return layer

    @starts_call
    def __call__(self, x: ArrayT, tag: Tag | None = None) -> Started[ArrayT]:
        """The sum over all ranks of `x @ weight.T`, plus the bias once.

        This is one `Group.all_sum`: it takes its place in the order at the call, raises the same
        errors, and after a cancel still completes for the other ranks. Ranks that have split
        the weight differently get `MismatchError`.
        """
        try:
            group = self._group_for_call()
        except NuvecError as error:
            return Call(Refusal(error))
        try:
            part = self._part(x, self.bias if group.rank == 0 else None)
        except Exception:
            # A refused collective uses up its number, so that ranks that go ahead see a mismatch.
            with contextlib.suppress(TypeError):
                group.all_sum(None, tag=tag).close()
            raise
        if self._counts:
            return sum_of_shares(group, part, self._counts, tag)
        return group.all_sum(part, tag=tag)

    def _part(self, x: Any, bias: Any) -> Any:
        dtype, shape = self._result_of(x)
        if self._kind.name == "mlx" or self._is_small(dtype, shape):
            return self._product(x, bias, dtype)
        # After a cancel the product is still needed, and `x` is the caller's again.
        own = _copy(x, self._kind)

        def produce() -> Any:
            return arrays.take(self._product(own, bias, dtype)).produce()

        return Input(dtype, shape, self._kind, None, produce, borrows=False)


def _place_of(group: Group) -> tuple[int, int]:
    return group.rank, group.size


def _check_parameters(weight: object, bias: object) -> None:
    _check_on_host("the weight", weight)
    dtype, shape, kind = arrays.like(weight)
    if len(shape) != 2:
        raise ValueError(f"the weight must be shaped (out, in), not {shape}")
    if bias is None:
        return
    bias_dtype, bias_shape, bias_kind = arrays.like(bias)
    if bias_shape != shape[:1]:
        raise ValueError(
            f"the bias has shape {bias_shape}, but a weight shaped (out, in) = {shape} needs "
            f"{shape[:1]}. If the weight is stored as (in, out), pass weight.T."
        )
    if bias_kind is not kind or not np.can_cast(bias_dtype, dtype, "same_kind"):
        raise TypeError(
            f"the bias is {bias_kind.name} {bias_dtype}, but the weight is {kind.name} {dtype}"
        )


def _check_on_host(name: str, x: object) -> None:
    if arrays.is_on_device(x):
        raise TypeError(f"{name} is on a device, but sharding takes only arrays on the host")


def _at_least(least: int, name: str, value: object) -> int:
    if (checked := integer(name, value)) < least:
        raise ValueError(f"{name} must be at least {least}, not {checked}")
    return checked


def _proportions(weights: Any, size: int) -> list[Fraction]:
    listed = weights.tolist() if hasattr(weights, "tolist") else weights
    if not isinstance(listed, Sequence):
        raise TypeError(f"weights must be a list of numbers, not {type(listed).__name__}")
    if len(listed) != size:
        raise ValueError(f"weights needs one number for each of {size} ranks, not {len(listed)}")
    for rank, weight in enumerate(listed):
        if isinstance(weight, bool) or not isinstance(weight, numbers.Real):
            raise TypeError(f"weights[{rank}] must be a number, not {type(weight).__name__}")
        if not 0 < float(weight) < math.inf:
            raise ValueError(f"weights[{rank}] must be positive and finite, not {weight}")
    # Taken as written, so that 0.3 to 0.1 has the same ties as 3 to 1.
    return [Fraction(str(weight)) for weight in listed]


def _share(
    x: Any,
    name: str,
    axis: int,
    group: Group,
    segments: int,
    unit: int | None,
    weights: Sequence[float] | None,
) -> Any:
    _check_on_host(name, x)
    _, shape, kind = arrays.like(x)
    axis, segments = integer("axis", axis), _at_least(1, "segments", segments)
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"{name} of shape {shape} has no axis {axis}")
    axis %= len(shape)
    subject = f"axis {axis} of {name} of shape {shape} has size {shape[axis]}"
    length = shape[axis] // segments
    if unit is None and weights is None:
        own = _equal_share(shape[axis], segments, group, subject)
    elif shape[axis] % segments:
        raise ValueError(f"{subject}, which does not divide by {segments} segments")
    else:
        unit = 1 if unit is None else unit
        try:
            own = shares(length, group.size, unit=unit, weights=weights)[group.rank]
        except ValueError as error:
            parts = f", in {segments} segments" if segments > 1 else ""
            raise ValueError(f"{subject}{parts}: {error}") from None
    cuts = (slice(n * length + own.start, n * length + own.stop) for n in range(segments))
    return _joined([x[(*(slice(None),) * axis, cut)] for cut in cuts], axis, kind)


def _equal_share(whole: int, segments: int, group: Group, subject: str) -> range:
    """This rank's part of each segment."""
    length, left_over = divmod(whole, segments * group.size)
    if left_over:
        by = f"{group.size} ranks"
        if segments > 1:
            by = f"{segments * group.size} ({segments} segments times {by})"
        raise ValueError(
            f"{subject}, which does not divide by {by}. Pad it, or use another number of ranks. "
            "For uneven shares, pass unit=."
        )
    return range(group.rank * length, (group.rank + 1) * length)


def _joined(parts: list[Any], axis: int, kind: Kind) -> Any:
    """In memory of its own, so that the whole can be freed."""
    if kind is NUMPY:
        return np.concatenate([np.asarray(part) for part in parts], axis)
    if kind.name == "torch":
        return sys.modules["torch"].cat(parts, axis)
    mx = sys.modules["mlx.core"]
    joined = mx.contiguous(mx.concatenate(parts, axis))
    mx.eval(joined)
    return joined


def _copy(x: Any, kind: Kind) -> Any:
    return _joined([x], 0, kind)


async def _in_thread(function: Callable[[], Any]) -> Any:
    if is_blocking():
        return function()
    return await anyio.to_thread.run_sync(function, abandon_on_cancel=True)
