"""all_to_all: part j of rank i becomes part i of rank j.

On a ring each part takes the shortest way, through scratch on the ranks in between:

    0 → 1          part 1 of rank 0
    0 → 1 → 2      part 2 of rank 0
"""

from nuvec.plans import patterns
from nuvec.plans.moves import INPUT, NOTHING, OUTPUT, At, Place, Plan


def all_to_all(place: Place, length: int) -> Plan:
    plan = Plan()
    part = length // place.size
    plan.local(At(INPUT, place.rank * part), At(OUTPUT, place.rank * part), part)
    if place.mesh:
        for peer in place.others():
            plan.send(peer, At(INPUT, peer * part), part)
            plan.receive(peer, At(OUTPUT, peer * part), part)
        return plan
    for direction, hops in patterns.reaches(place):
        for distance in range(1, hops + 1):
            source, arrived = At(INPUT, place.around(direction * distance) * part), NOTHING
            home = At(OUTPUT, place.around(-direction * distance) * part)
            for hop in range(1, distance + 1):
                plan.send(place.around(direction), source, part, follows=arrived)
                source = home if hop == distance else plan.reserve(part)
                arrived = plan.receive(place.around(-direction), source, part)
    return plan
