"""reduce: only the root ends with the result. Its input and output may be the same memory.

ring   1 → 2 → 3 → root     (half of a large array goes the other way)
mesh   1, 2, 3 → root       (of a large array, each rank reduces a part and sends the root that)
"""

from collections.abc import Callable

from nuvec.config import thresholds
from nuvec.plans import patterns
from nuvec.plans.moves import INPUT, OUTPUT, At, Place, Plan, Span, cut


def reduce(place: Place, length: int, itemsize: int, root: int) -> Plan:
    plan = Plan()
    if place.size == 1:
        plan.local(At(INPUT), At(OUTPUT), length)
    elif place.mesh:
        on_mesh(plan, place, length, itemsize, root, patterns.reduce_directly)
    else:
        patterns.synchronize(plan, place)
        directions = (+1, -1) if _is_worth_cutting(place, length) else (+1,)
        halves = cut(Span(0, length), len(directions), itemsize)
        for direction, half in zip(directions, halves, strict=True):
            path = [(root + direction * hop) % place.size for hop in range(1, place.size + 1)]
            own = At(INPUT, half.start)
            if place.rank == root:
                total = At(OUTPUT, half.start)
            else:
                total = own if place.rank == path[0] else plan.reserve(half.length)
            patterns.reduce_along(plan, place, path, own, total, half.length)
    return plan


def on_mesh(
    plan: Plan,
    place: Place,
    length: int,
    itemsize: int,
    root: int,
    reduce_part: Callable[[Plan, Place, Span, At], int],
) -> None:
    if _is_worth_cutting(place, length):
        parts = cut(Span(0, length), place.size, itemsize)
    else:
        parts = [Span(0, length if rank == root else 0) for rank in range(place.size)]
    for peer in place.others():
        plan.send(peer, At(INPUT, parts[peer].start), parts[peer].length)
    own = parts[place.rank]
    total = At(OUTPUT, own.start) if place.rank == root else plan.reserve(own.length)
    reduced = reduce_part(plan, place, own, total)
    if place.rank == root:
        for peer in place.others():
            if parts[peer].length:
                plan.receive(peer, At(OUTPUT, parts[peer].start), parts[peer].length)
    elif own.length:
        plan.send(root, total, own.length, follows=reduced)


def _is_worth_cutting(place: Place, length: int) -> bool:
    return place.size > 2 and length > thresholds.EXCHANGE_BYTES
