"""Puts every process's clock on the timeline of the lowest rank.

Linked ranks measure their clocks' offset as NTP does, twice a second. Measurements that were held
up are dropped, and the rest are joined by straight lines, which follows drift. A rank with no link
to the lowest is reached through those between.
"""

import heapq
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from nuvec.arrays.dtypes import NDArray
from nuvec.observe.recordings import Recording

_DRIFT = 2e-4  # the most that two quartz clocks' rates are taken to differ by
_SAME_EXCHANGE = 0.25  # seconds; both ends measure, and a line between the two would be all noise


@dataclass(frozen=True)
class Timeline:
    """How one clock's readings become seconds since the trace's origin."""

    reference: bytes  # the clock that it is aligned with
    readings: NDArray
    shifts: NDArray  # what to add at each of those
    doubt: float  # how far off that typically may be

    def convert(self, readings: Sequence[float] | NDArray) -> NDArray:
        return np.add(readings, np.interp(readings, self.readings, self.shifts))


@dataclass(frozen=True)
class _Moment:
    """What two clocks showed at once."""

    ours: float
    theirs: float
    doubt: float


def align(recordings: Sequence[Recording]) -> dict[bytes, Timeline]:
    """By clock. One that nothing joins to the first recording's is placed by the time of day."""
    epochs = {each.header.clock: each.header.epoch for each in recordings}
    links = _links(recordings, epochs)
    origin = recordings[0].header.epoch
    timelines: dict[bytes, Timeline] = {}
    for reference, epoch in epochs.items():
        paths = [(0.0, reference, reference)]  # the least doubtful comes first
        while paths:
            doubt, clock, known = heapq.heappop(paths)
            if clock in timelines:
                continue
            if clock == reference:
                readings, shifts = np.zeros(1), np.array([epoch - origin])
            else:
                moments = links[known][clock]
                readings = np.array([each.theirs for each in moments])
                shifts = timelines[known].convert([each.ours for each in moments]) - readings
            timelines[clock] = Timeline(reference, readings, shifts, doubt)
            for other, moments in links[clock].items():
                more = statistics.median(each.doubt for each in moments)
                heapq.heappush(paths, (doubt + more, other, clock))
    return timelines


def _links(
    recordings: Sequence[Recording], epochs: dict[bytes, float]
) -> dict[bytes, dict[bytes, list[_Moment]]]:
    pairs: dict[tuple[bytes, bytes], list[_Moment]] = defaultdict(list)
    for recording in recordings:
        ours = recording.header.clock
        for theirs, at, least, most in recording.offsets:
            if theirs != ours and theirs in epochs:
                # Monotonic clocks count from boot, so two that agree this well are one machine's.
                is_shared = least <= 0 <= most
                ahead, doubt = (0.0, 0.0) if is_shared else ((least + most) / 2, (most - least) / 2)
                pairs[ours, theirs].append(_Moment(at, at + ahead, abs(doubt)))
                pairs[theirs, ours].append(_Moment(at + ahead, at, abs(doubt)))
    links: dict[bytes, dict[bytes, list[_Moment]]] = defaultdict(dict)
    for (ours, theirs), moments in pairs.items():
        links[ours][theirs] = _best(moments)
    return links


def _best(moments: Iterable[_Moment]) -> list[_Moment]:
    """In order, without those that an earlier or a later one beats even after the worst drift."""
    best: list[_Moment] = []
    for moment in sorted(moments, key=lambda each: each.theirs):
        while best and _beats(moment, best[-1]):
            best.pop()
        if not (best and _beats(best[-1], moment)):
            best.append(moment)
    return best


def _beats(one: _Moment, other: _Moment) -> bool:
    apart = abs(one.theirs - other.theirs)
    return one.doubt + (_DRIFT * apart if apart > _SAME_EXCHANGE else 0) <= other.doubt
