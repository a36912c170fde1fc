"""broadcast, for which only the root needs to know the length.

notes   every rank to every rank: its dtype and shape, if it has an array
data    3 ← 4 ← root → 1 → 2

Rank r's note ends in buffer SIZED + r, and the data in SIZED + size, or in an output that it fits.
"""

from nuvec.plans import patterns
from nuvec.plans.moves import INPUT, NOTE, OUTPUT, SIZED, WHOLE, At, Place, Plan


def broadcast(place: Place, root: int, output: int = WHOLE) -> Plan:
    """`output` is the length of this rank's output, if it has one. Ranks may differ in that."""
    plan = Plan()
    patterns.exchange(plan, place, At(NOTE), lambda rank: At(SIZED + rank), WHOLE)
    result = At(SIZED + place.size)
    if place.rank == root:
        plan.local(At(INPUT), result if output == WHOLE else At(OUTPUT), output)
        nearest = [place.around(way) for way, hops in patterns.reaches(place) if hops]
        for peer in place.others() if place.mesh else nearest:
            plan.send(peer, At(INPUT), WHOLE)
    elif place.mesh:
        plan.receive(root, result, WHOLE, expected=output)
    else:
        for direction, hops in patterns.reaches(place):
            distance = (place.rank - root) * direction % place.size
            if distance <= hops:
                arrived = plan.receive(place.around(-direction), result, WHOLE, expected=output)
                if distance < hops:
                    plan.send(place.around(direction), result, WHOLE, follows=arrived)
    return plan
