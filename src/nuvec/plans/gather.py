"""gather, for which each rank knows only its own length.

note, then data   3 → 4 → root ← 1 ← 2

On the root, rank r's note ends in buffer SIZED + r, and its data in SIZED + size + r.
"""

from nuvec.plans import patterns
from nuvec.plans.moves import INPUT, NOTE, SIZED, WHOLE, At, Place, Plan


def gather(place: Place, root: int) -> Plan:
    plan = Plan()
    patterns.synchronize(plan, place)
    for rank in range(place.size):
        path = patterns.shortest_way(place, rank, root)
        patterns.relay(plan, place, path, At(NOTE), At(SIZED + rank), WHOLE)
        patterns.relay(plan, place, path, At(INPUT), At(SIZED + place.size + rank), WHOLE)
    if place.rank == root:
        plan.local(At(INPUT), At(SIZED + place.size + root), WHOLE)
    return plan
