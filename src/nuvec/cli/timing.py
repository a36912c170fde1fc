"""Times a workload on every rank of a group, and checks each result."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nuvec import Group
from nuvec.arrays.dtypes import NDArray
from nuvec.cli.workloads import Result, Workload

# Small calls run back to back and are checked afterwards, so no rank waits for another's check.
_BATCH_CALLS = 32
_BATCH_BYTES = 1 << 20
# Unless told otherwise, a size gets about this many bytes, within these numbers of calls.
_TOTAL_BYTES = 256 << 20
_FEWEST_CALLS, _MOST_CALLS = 5, 1000


@dataclass(frozen=True)
class Row:
    """One line of the table. Each call's time is that of its slowest rank."""

    size_bytes: int
    count: int
    iterations: int
    time_us: float  # the median
    p99_us: float
    algbw_gb_s: float
    busbw_gb_s: float
    wrong: int  # elements, over all calls and ranks


async def measure(
    group: Group, workload: Workload, iterations: int | None, progress: Callable[[float], None]
) -> Row:
    """Every rank must call it, and gets the same row. `progress` is told the fraction done."""
    size = workload.count * workload.expected.itemsize
    iterations = iterations or min(max(_TOTAL_BYTES // size, _FEWEST_CALLS), _MOST_CALLS)
    batch = min(max(_BATCH_BYTES // size, 1), _BATCH_CALLS)
    outs = [np.empty_like(workload.expected) for _ in range(batch)]

    _, wrong = await _run_batch(group, workload, outs)  # warms up
    seconds: list[float] = []
    while len(seconds) < iterations:
        progress(len(seconds) / iterations)
        times, errors = await _run_batch(group, workload, outs[: iterations - len(seconds)])
        seconds += times
        wrong += errors

    median, p99 = np.percentile(await group.all_max(np.array(seconds)), [50, 99]).tolist()
    wrong = int(await group.all_sum(np.array(wrong)))
    algbw = size / median / 1e9
    busbw = algbw * workload.bus_factor
    return Row(size, workload.count, iterations, median * 1e6, p99 * 1e6, algbw, busbw, wrong)


async def barrier(group: Group) -> None:
    """A barrier that MLX's wire can carry too."""
    await group.all_sum(np.zeros(1, np.int32))


async def _run_batch(
    group: Group, workload: Workload, outs: list[NDArray]
) -> tuple[list[float], int]:
    expected = workload.expected
    for out in outs:
        # Start with every element wrong, so that a call which writes nothing cannot pass.
        np.invert(expected.view(np.uint8), out=out.view(np.uint8))
    await barrier(group)
    seconds, results = [], []
    for out in outs:
        start = time.perf_counter()
        result = await workload.call(out)
        seconds.append(time.perf_counter() - start)
        results.append(result)
    await barrier(group)  # Checking must not take a core from a rank that is still being timed.
    return seconds, sum(count_wrong(_joined(result), expected) for result in results)


def _joined(result: Result) -> NDArray:
    if result is None:
        return np.empty(0)
    return np.concatenate(result) if isinstance(result, list) else result


def count_wrong(result: NDArray, expected: NDArray) -> int:
    """How many elements differ in any bit."""
    if (result.shape, result.dtype) != (expected.shape, expected.dtype):
        return expected.size
    words = f"u{min(expected.itemsize, 8)}"
    differs = result.view(words) != expected.view(words)
    return int(differs.reshape(expected.size, -1).any(axis=1).sum()) if differs.any() else 0
