"""all_gather_list, for which each rank knows only its own length.

notes, then data   3 ← 4 ← 0 → 1 → 2

Rank r's note ends in buffer SIZED + r, and its data in SIZED + size + r.
"""

from nuvec.plans import patterns
from nuvec.plans.moves import INPUT, NOTE, SIZED, WHOLE, At, Place, Plan


def all_gather_list(place: Place) -> Plan:
    plan = Plan()
    patterns.exchange(plan, place, At(NOTE), lambda rank: At(SIZED + rank), WHOLE)
    data = SIZED + place.size
    plan.local(At(INPUT), At(data + place.rank), WHOLE)
    patterns.exchange(plan, place, At(INPUT), lambda rank: At(data + rank), WHOLE)
    return plan
