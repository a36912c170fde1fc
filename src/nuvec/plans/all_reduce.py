"""all_reduce, all_sum, all_max and all_min. Input and output may be the same memory.

small   two ranks swap and add: 0 ↔ 1. A ring of four does so twice: 0 ↔ 1, 2 ↔ 3; 1 ↔ 2, 3 ↔ 0
        otherwise everyone gets every array, and adds them in rank order
        so do four on the direct route, but they add as their ring would: (0 + 1) + (2 + 3)
large   reduce                    then gather
        ring  1 → 2 → 3 → 0       0 → 1 → 2 → 3     (part 0; half of it goes the other way)
        mesh  1, 2, 3 → 0         0 → 1, 2, 3
"""

from nuvec.config import thresholds
from nuvec.plans import direct, patterns
from nuvec.plans.moves import INPUT, NOTHING, OUTPUT, TRANSFERS, At, Place, Plan, Span, cut


def all_reduce(place: Place, length: int, itemsize: int) -> Plan:
    plan = Plan()
    if place.size == 1:
        plan.local(At(INPUT), At(OUTPUT), length)
    elif place.size == 2 and length <= thresholds.PAIR_EXCHANGE_BYTES:
        _swap_and_add(plan, place, [place.rank ^ 1], length)
    elif place.size == 4 and place.direct:
        _exchange_then_add_pairs(plan, place, length)
    elif place.size == 4 and not place.mesh and length <= thresholds.SQUARE_EXCHANGE_BYTES:
        _swap_and_add(plan, place, [place.rank ^ 1, place.rank ^ 3], length)
    elif direct.is_small(place.size, length):
        _exchange_then_add(plan, place, length)
    elif place.mesh:
        _mesh(plan, place, cut(Span(0, length), place.size, itemsize))
    else:
        for direction, parts in patterns.lanes(
            place, cut(Span(0, length), place.size, itemsize), itemsize
        ):
            sums = [At(OUTPUT, part.start) for part in parts]
            summed = patterns.reduce_round(plan, place, direction, parts, sums.__getitem__)
            patterns.gather_round(plan, place, direction, parts, sums[place.rank], summed)
    return plan


def _swap_and_add(plan: Plan, place: Place, partners: list[int], length: int) -> None:
    # Two operands give the same bits in either order, so they are added as they arrive.
    total, summed = At(INPUT), NOTHING
    for swaps, partner in enumerate(partners):
        sent = plan.send(partner, total, length, follows=summed)
        weights = place.weights(1 << swaps, 1 << swaps)
        summed = plan.receive(partner, At(OUTPUT), length, total, sent, weights)
        total = At(OUTPUT)


def _exchange_then_add_pairs(plan: Plan, place: Place, length: int) -> None:
    chunks, near, far = patterns.collect(plan, place, length), place.rank ^ 1, place.rank ^ 3
    for peer in (near, far):
        pair = chunks[peer], chunks[peer], length, chunks[peer ^ 1]
        plan.local(*pair, TRANSFERS, place.weights(1, 1))
    plan.local(chunks[far], At(OUTPUT), length, chunks[near], weights=place.weights(2, 2))


def _exchange_then_add(plan: Plan, place: Place, length: int) -> None:
    chunks = patterns.collect(plan, place, length)
    patterns.reduce_chunks(plan, place, [(each, TRANSFERS) for each in chunks], At(OUTPUT), length)


def _mesh(plan: Plan, place: Place, parts: list[Span]) -> None:
    own = parts[place.rank]
    summed = patterns.reduce_directly(plan, place, own, At(OUTPUT, own.start))
    for peer in place.others():
        start, length = parts[peer]
        returned = plan.receive(peer, At(OUTPUT, start), length)
        # The window bounds what the peer has to hold while it waits for a slower rank's turn.
        plan.send(peer, At(INPUT, start), length, returned, lead=thresholds.MESH_WINDOW_BYTES)
        plan.send(peer, At(OUTPUT, own.start), own.length, follows=summed)
