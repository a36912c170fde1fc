"""What one rank holds of a model, and how whole units are dealt out by weight."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx


@dataclass(frozen=True)
class Cut:
    """These ranges of one axis of a tensor as it is stored, joined in order."""

    axis: int
    ranges: tuple[range, ...]

    def shape(self, whole: Sequence[int]) -> tuple[int, ...]:
        return (*whole[: self.axis], sum(map(len, self.ranges)), *whole[self.axis + 1 :])

    def take(self, whole: Any) -> Any:
        before = (slice(None),) * self.axis
        pieces = [whole[(*before, slice(part.start, part.stop))] for part in self.ranges]
        return mx.contiguous(mx.concatenate(pieces, self.axis))


@dataclass(frozen=True)
class Share:
    """`tensors` has each parameter that a rank holds, with `None` for all of it.

    `cache` is the rank's part of the whole model's key-value cache.
    """

    tensors: Mapping[str, Cut | None]
    layers: range
    cache: float
    summary: str


def deal(
    costs: Sequence[float],
    weights: Sequence[float],
    allows: Callable[[range], bool] = lambda run: True,
) -> list[range] | None:
    """A run of units for each rank, in order and none empty, or `None` if there are no such runs.

    The greatest cost for a rank's weight is as low as it can be, and then the next greatest.
    """
    totals = [0, *itertools.accumulate(costs)]
    # For each number of units dealt so far: the ranks' loads, greatest first, and their runs.
    best: dict[int, tuple[list[float], list[range]]] = {0: ([], [])}
    for rank, weight in enumerate(weights):
        before, best = best, {}
        for start, (loads, runs) in before.items():
            first = len(costs) if rank == len(weights) - 1 else 0
            for stop in range(max(first, start + 1), len(costs) + 1):
                load = (totals[stop] - totals[start]) / weight
                if stop in best and load > best[stop][0][0]:
                    continue
                ranked = sorted([*loads, load], reverse=True)
                if (stop not in best or ranked <= best[stop][0]) and allows(range(start, stop)):
                    best[stop] = ranked, [*runs, range(start, stop)]
    return best[len(costs)][1] if len(costs) in best else None
