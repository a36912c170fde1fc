"""all_gather: every rank's chunk, joined in rank order.

small, or mesh   3 ← 4 ← 0 → 1 → 2
large            0 → 1 → 2 → 3 → 4     (half of the chunk goes the other way)
"""

from nuvec.plans import direct, patterns
from nuvec.plans.moves import INPUT, NOTHING, OUTPUT, At, Place, Plan, Span


def all_gather(place: Place, length: int) -> Plan:
    plan = Plan()
    own = place.rank * length
    plan.local(At(INPUT), At(OUTPUT, own), length)
    # With an odd size, the shortest way already loads both directions evenly.
    if place.mesh or place.size % 2 or direct.is_small(place.size, length):
        patterns.exchange(plan, place, At(INPUT), lambda rank: At(OUTPUT, rank * length), length)
        return plan
    chunks = [Span(rank * length, length) for rank in range(place.size)]
    for direction, parts in patterns.lanes(place, chunks, 1):
        source = At(INPUT, parts[place.rank].start - own)
        patterns.gather_round(plan, place, direction, parts, source, NOTHING)
    return plan
