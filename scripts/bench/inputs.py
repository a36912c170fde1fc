"""Each rank's input and the exact result, both kept as one period of a repeating pattern.

So filling and checking need no memory that could hide what a library uses.
"""

from dataclasses import dataclass

import numpy as np

from nuvec.arrays import dtypes
from nuvec.arrays.dtypes import NDArray
from nuvec.cli.timing import count_wrong
from nuvec.cli.workloads import PERIOD, rank_input, reduced_inputs
from scripts.bench.case import Case

_PERIODS_PER_BLOCK = 8


@dataclass(frozen=True)
class Pattern:
    period: NDArray
    count: int

    def fill(self, array: NDArray) -> None:
        block = np.tile(self.period, _PERIODS_PER_BLOCK)
        for start in range(0, self.count, len(block)):
            array[start : start + len(block)] = block[: self.count - start]

    def count_wrong(self, array: NDArray) -> int:
        block = np.tile(self.period, _PERIODS_PER_BLOCK)
        return sum(
            count_wrong(array[start : start + len(block)], block[: self.count - start])
            for start in range(0, self.count, len(block))
        )


class Inputs:
    def __init__(self, case: Case, rank: int, size: int) -> None:
        self.dtype = dtypes.named(case.dtype)
        count = case.size // self.dtype.itemsize
        share = count // size
        periods = [rank_input(r, size, PERIOD, self.dtype) for r in range(size)]
        total = reduced_inputs(np.add, size, PERIOD, self.dtype)
        gathers = case.operation in ("all_gather", "gather")
        self.given = Pattern(periods[rank], share if gathers else count)
        nothing = [Pattern(total, 0)]
        self._expected = {
            "all_sum": [Pattern(total, count)],
            "all_gather": [Pattern(period, share) for period in periods],
            "sum_scatter": [Pattern(np.roll(total, -rank * share), share)],
            "broadcast": [Pattern(periods[0], count)],
            "round_trip": [Pattern(periods[0], count)],
            "reduce": nothing if rank else [Pattern(total, count)],
            "gather": nothing if rank else [Pattern(period, share) for period in periods],
            "scatter": [Pattern(np.roll(periods[0], -rank * share), share)],
            "all_to_all": [Pattern(np.roll(period, -rank * share), share) for period in periods],
        }[case.operation]
        self.result_count = sum(part.count for part in self._expected)

    def count_wrong(self, result: NDArray) -> int:
        if result.size != self.result_count:
            return self.result_count
        parts = np.split(result.reshape(-1), len(self._expected))
        return sum(p.count_wrong(part) for p, part in zip(self._expected, parts, strict=True))
