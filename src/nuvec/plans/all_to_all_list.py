"""all_to_all_list, for which each rank knows only the lengths that it sends.

On a ring each part takes the shortest way, behind its note:

    0 → 1          part 1 of rank 0
    0 → 1 → 2      part 2 of rank 0

The note from rank r ends in buffer SIZED + r, and the data in SIZED + size + r. This rank's own
part ends in the output.
"""

import itertools
from collections.abc import Sequence

from nuvec.plans import patterns
from nuvec.plans.moves import INPUT, NOTE, OUTPUT, SIZED, WHOLE, At, Place, Plan, Span


def all_to_all_list(place: Place, notes: Sequence[Span], parts: Sequence[Span]) -> Plan:
    plan = Plan()
    plan.local(At(INPUT, parts[place.rank].start), At(OUTPUT), parts[place.rank].length)
    spare = itertools.count(SIZED + 2 * place.size)
    for buffer, spans, home in ((NOTE, notes, SIZED), (INPUT, parts, SIZED + place.size)):
        if place.mesh:
            for peer in place.others():
                plan.send(peer, At(buffer, spans[peer].start), spans[peer].length)
                plan.receive(peer, At(home + peer), WHOLE)
            continue
        for direction, hops in patterns.reaches(place):
            ahead, behind = place.around(direction), place.around(-direction)
            for distance in range(1, hops + 1):
                start, length = spans[place.around(direction * distance)]
                plan.send(ahead, At(buffer, start), length)
                for _ in range(1, distance):
                    passing = At(next(spare))
                    plan.send(ahead, passing, WHOLE, follows=plan.receive(behind, passing, WHOLE))
                plan.receive(behind, At(home + place.around(-direction * distance)), WHOLE)
    return plan
