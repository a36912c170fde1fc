"""scatter, for which only the root knows the lengths.

note, then data   3 ← 4 ← root → 1 → 2

Rank r's note ends in its buffer SIZED + r, and its data in SIZED + size + r. The root's own part
ends in its output.
"""

from collections.abc import Sequence

from nuvec.plans import patterns
from nuvec.plans.moves import INPUT, NOTE, OUTPUT, SIZED, WHOLE, At, Place, Plan, Span


def scatter(place: Place, root: int, notes: Sequence[Span], parts: Sequence[Span]) -> Plan:
    """`notes` and `parts` say where each rank's lie on the root. Elsewhere they are empty."""
    plan = Plan()
    patterns.synchronize(plan, place)
    for rank in range(place.size):
        path = patterns.shortest_way(place, root, rank)
        for buffer, spans, target in ((NOTE, notes, SIZED), (INPUT, parts, SIZED + place.size)):
            start, length = spans[rank] if spans else (0, WHOLE)
            patterns.relay(plan, place, path, At(buffer, start), At(target + rank), length)
    if place.rank == root:
        plan.local(At(INPUT, parts[root].start), At(OUTPUT), parts[root].length)
    return plan
