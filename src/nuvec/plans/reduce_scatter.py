"""reduce_scatter and sum_scatter: rank r ends with share r of the result.

ring   1 → 2 → 3 → 0     (share 0; half of it goes the other way)
mesh   1, 2, 3 → 0
"""

from collections.abc import Sequence

from nuvec.plans import patterns
from nuvec.plans.moves import INPUT, OUTPUT, At, Place, Plan, Span


def reduce_scatter(place: Place, shares: Sequence[Span], itemsize: int) -> Plan:
    plan = Plan()
    own = shares[place.rank]
    if place.size == 1:
        plan.local(At(INPUT), At(OUTPUT), own.length)
    elif place.mesh:
        for peer in place.others():
            plan.send(peer, At(INPUT, shares[peer].start), shares[peer].length)
        patterns.reduce_directly(plan, place, own, At(OUTPUT))
    else:
        for direction, parts in patterns.lanes(place, shares, itemsize):
            sums = {place.rank: At(OUTPUT, parts[place.rank].start - own.start)}
            for hop in range(2, place.size):
                passing = place.around(-direction * hop)
                sums[passing] = plan.reserve(parts[passing].length)
            patterns.reduce_round(plan, place, direction, parts, sums.__getitem__)
    return plan
