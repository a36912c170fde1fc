"""The slow rank: who came last to each of the latest collectives, and by how much.

Totals of waiting cannot tell: a service's worker also waits for requests, and a rank whose loop is
blocked sees its finished calls late. So the times of the calls are compared, on one clock.

1. Each snapshot was taken between the question and its answer.
2. No collective ends on one rank before it is made on another, which narrows that down.
3. A call counts only if its last rank came later than the clocks' uncertainty can explain.
"""

from collections import defaultdict
from collections.abc import Iterator

import msgspec

from nuvec.wire.status import Reply

_LEAST_DELAY = 0.001
# Clocks drift by some millionths, so older calls cannot be compared to a millisecond.
_LONGEST_AGE = 60.0

_Ages = dict[int, tuple[float, float]]  # per rank, those of one call and of its end


class Lateness(msgspec.Struct):
    calls: int = 0  # to which it came last
    seconds: float = 0.0  # after the first rank, over those calls


def compare(replies: dict[int, Reply]) -> tuple[int, dict[int, Lateness]]:
    """How many collectives could be compared, and each rank's lateness in them."""
    calls = [ages for ages in _shared(replies) if _can_be_one_call(ages, replies)]
    taken, doubt = _align(calls, replies)
    lateness: dict[int, Lateness] = defaultdict(Lateness)
    for ages in calls:
        times = sorted((taken[rank] - made, rank) for rank, (made, _) in ages.items())
        (start, first), (end, last) = times[0], times[-1]
        if end - start > max(_LEAST_DELAY, doubt[first] + doubt[last]):
            lateness[last].calls += 1
            lateness[last].seconds += end - start
    return len(calls), lateness


def _shared(replies: dict[int, Reply]) -> Iterator[_Ages]:
    """The collectives that all of their ranks remember."""
    calls: dict[tuple[bytes, int], _Ages] = defaultdict(dict)
    for rank, reply in replies.items():
        for part in reply.snapshot.parts.values():
            for key, made, ended in part.arrivals:
                if ended < _LONGEST_AGE:
                    calls[key, len(part.members)][rank] = made, ended
    return (ages for (_, size), ages in calls.items() if len(ages) == size > 1)


def _can_be_one_call(ages: _Ages, replies: dict[int, Reply]) -> bool:
    """A tag that is used again may have been forgotten in between on only some ranks."""
    last_made = max(replies[rank].earliest - made for rank, (made, _) in ages.items())
    first_end = min(replies[rank].latest - ended for rank, (_, ended) in ages.items())
    return last_made <= first_end + _LEAST_DELAY


def _align(
    calls: list[_Ages], replies: dict[int, Reply]
) -> tuple[dict[int, float], dict[int, float]]:
    """When each snapshot was taken on the asker's clock, and by how much that may be wrong."""
    earliest = {rank: reply.earliest for rank, reply in replies.items()}
    latest = {rank: reply.latest for rank, reply in replies.items()}
    for ages in calls:
        last_made = max(earliest[rank] - made for rank, (made, _) in ages.items())
        first_end = min(latest[rank] - ended for rank, (_, ended) in ages.items())
        for rank, (made, ended) in ages.items():
            earliest[rank] = max(earliest[rank], last_made + ended)
            latest[rank] = min(latest[rank], first_end + made)
    taken = {rank: (earliest[rank] + latest[rank]) / 2 for rank in replies}
    return taken, {rank: abs(latest[rank] - earliest[rank]) / 2 for rank in replies}
