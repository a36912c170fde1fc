"""What `nuvec bench` times: for each operation, a call and the exact result that it must give."""

import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from nuvec import Group
from nuvec.arrays.dtypes import DType, NDArray

# Inputs repeat after a prime number of elements, so a block in the wrong place shows.
PERIOD = 8191

_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "mean": np.add,
    "product": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_DOUBLING_RANKS = 8  # in a product, which float16 must hold

Result: TypeAlias = NDArray | list[NDArray] | None


@dataclass(frozen=True)
class Workload:
    call: Callable[[NDArray], Awaitable[Result]]  # passes its argument as `out=`, if there is one
    expected: NDArray  # a list's arrays joined, and empty for `None`
    # As in nccl-tests: the elements in the larger of input and result, and the share of them that
    # must cross each rank's link.
    count: int
    bus_factor: float


def rank_input(rank: int, size: int, count: int, dtype: DType) -> NDArray:
    """Whole numbers whose sum over all ranks is exact in any order, in bfloat16 too."""
    largest = max(1, min(100, 256 // size))
    period = np.random.default_rng(rank).integers(0, largest + 1, min(count, PERIOD))
    if dtype == np.bool_:
        period = period == 0
    return np.resize(period.astype(dtype), count)


def reduced_inputs(ufunc: np.ufunc, size: int, count: int, dtype: DType) -> NDArray:
    periods = (rank_input(rank, size, min(count, PERIOD), dtype) for rank in range(size))
    return np.resize(functools.reduce(ufunc, periods), count)


def _all_reduce(name: str, ufunc: np.ufunc, group: Group, count: int, dtype: DType) -> Workload:
    x = rank_input(group.rank, group.size, count, dtype)
    expected = reduced_inputs(ufunc, group.size, count, dtype)
    method = getattr(group, name)
    return Workload(lambda out: method(x, out=out), expected, count, 2 * _remote_fraction(group))


def _reduction(group: Group, count: int, dtype: DType, op: str) -> tuple[NDArray, NDArray]:
    """This rank's input, and the exact result."""
    periods = [rank_input(r, group.size, min(count, PERIOD), dtype) for r in range(group.size)]
    if op == "product" and dtype != np.bool_:
        periods = [
            (1 + (period.real > 1) * (rank < _DOUBLING_RANKS)).astype(dtype)
            for rank, period in enumerate(periods)
        ]
    result = functools.reduce(_UFUNCS[op], periods)
    if op == "mean":
        parts = result.view(result.real.dtype)
        result = (parts.astype(np.float64) / group.size).astype(parts.dtype).view(dtype)
    return np.resize(periods[group.rank], count), np.resize(result, count)


def _all_reduce_by(group: Group, count: int, dtype: DType, op: Any = "sum") -> Workload:
    x, expected = _reduction(group, count, dtype, op)
    factor = 2 * _remote_fraction(group)
    return Workload(lambda out: group.all_reduce(x, op, out), expected, count, factor)


def _reduce(group: Group, count: int, dtype: DType, op: Any = "sum") -> Workload:
    x, expected = _reduction(group, count, dtype, op)
    return Workload(lambda out: group.reduce(x, op, 0, out), _on_root(group, expected), count, 1)


def _reduce_scatter(group: Group, count: int, dtype: DType, op: Any = "sum") -> Workload:
    count = _share(group, count) * group.size
    x, whole = _reduction(group, count, dtype, op)
    expected, factor = _own_part(group, whole), _remote_fraction(group)
    return Workload(lambda out: group.reduce_scatter(x, op, out), expected, count, factor)


def _gather(group: Group, count: int, dtype: DType) -> Workload:
    inputs = [rank_input(r, group.size, _share(group, count), dtype) for r in range(group.size)]
    x, joined, factor = inputs[group.rank], np.concatenate(inputs), _remote_fraction(group)
    return Workload(lambda _: group.gather(x), _on_root(group, joined), len(joined), factor)


def _scatter(group: Group, count: int, dtype: DType) -> Workload:
    count = _share(group, count) * group.size
    whole = rank_input(0, group.size, count, dtype)
    parts = None if group.rank else np.split(whole, group.size)
    expected = _own_part(group, whole)
    return Workload(lambda _: group.scatter(parts), expected, count, _remote_fraction(group))


def _all_gather(group: Group, count: int, dtype: DType) -> Workload:
    share = _share(group, count)
    inputs = [rank_input(rank, group.size, share, dtype) for rank in range(group.size)]
    x, expected = inputs[group.rank], np.concatenate(inputs)
    return Workload(
        lambda out: group.all_gather(x, out=out), expected, len(expected), _remote_fraction(group)
    )


def _sum_scatter(group: Group, count: int, dtype: DType) -> Workload:
    count = _share(group, count) * group.size
    x = rank_input(group.rank, group.size, count, dtype)
    expected = _own_part(group, reduced_inputs(np.add, group.size, count, dtype))
    return Workload(
        lambda out: group.sum_scatter(x, out=out), expected, count, _remote_fraction(group)
    )


def _broadcast(group: Group, count: int, dtype: DType) -> Workload:
    x = rank_input(group.rank, group.size, count, dtype)
    return Workload(lambda _: group.broadcast(x), rank_input(0, group.size, count, dtype), count, 1)


def _broadcast_in_place(group: Group, count: int, dtype: DType) -> Workload:
    x = rank_input(0, group.size, count, dtype)

    def call(out: NDArray) -> Awaitable[NDArray]:
        own = out if group.rank else x
        return group.broadcast(own, out=own)

    return Workload(call, x.copy(), count, 1)


def _all_to_all(group: Group, count: int, dtype: DType, as_list: bool = False) -> Workload:
    count = _share(group, count) * group.size
    x = rank_input(group.rank, group.size, count, dtype)
    inputs = (rank_input(rank, group.size, count, dtype) for rank in range(group.size))
    expected = np.concatenate([_own_part(group, theirs) for theirs in inputs])
    parts, factor = np.split(x, group.size), _remote_fraction(group)
    if as_list:
        return Workload(lambda _: group.all_to_all_list(parts), expected, count, factor)
    return Workload(lambda _: group.all_to_all(x), expected, count, factor)


def _send_recv(group: Group, count: int, dtype: DType) -> Workload:
    """Every rank sends to the next one while it receives from the one before."""
    after, before = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    x = rank_input(group.rank, group.size, count, dtype)

    async def shift(_: NDArray) -> NDArray:
        receiving = group.recv_like(x, before)  # posted first, so that no send waits for room
        await group.send(x, after)
        received: NDArray = await receiving
        return received

    return Workload(shift, rank_input(before, group.size, count, dtype), count, 1)


def _share(group: Group, count: int) -> int:
    return max(1, count // group.size)


def _remote_fraction(group: Group) -> float:
    """The part of an evenly divided array that belongs to the other ranks."""
    return (group.size - 1) / group.size


def _own_part(group: Group, whole: NDArray) -> NDArray:
    return np.split(whole, group.size)[group.rank].copy()


def _on_root(group: Group, result: NDArray) -> NDArray:
    return result[:0] if group.rank else result


# Each takes a group, a count and a dtype, and these also `op=`.
WITH_OP = ("all_reduce", "reduce", "reduce_scatter")
WORKLOADS: dict[str, Callable[..., Workload]] = {
    "all_sum": functools.partial(_all_reduce, "all_sum", np.add),
    "all_max": functools.partial(_all_reduce, "all_max", np.maximum),
    "all_min": functools.partial(_all_reduce, "all_min", np.minimum),
    "all_reduce": _all_reduce_by,
    "reduce": _reduce,
    "reduce_scatter": _reduce_scatter,
    "all_gather": _all_gather,
    "gather": _gather,
    "scatter": _scatter,
    "sum_scatter": _sum_scatter,
    "broadcast": _broadcast,
    "broadcast_in_place": _broadcast_in_place,
    "all_to_all": _all_to_all,
    "all_to_all_list": functools.partial(_all_to_all, as_list=True),
    "send_recv": _send_recv,
}
