"""Float sums and means of three ranks or more that add in rank order, for `Options.invariant`.

small   everyone gets every array, and adds them
        a ring of four swaps twice: 0 ↔ 1, 2 ↔ 3; then x0 + x1 for x2 and x3: 1 ↔ 2, 0 ↔ 3
ring    sums      0 → 1 → 2 → 3        pipelined, so each link is busy both ways
        results   1 ← 2 ← 3 → 0
mesh    1, 2, 3 → 0, which adds part 0 once it has them

With an `Accumulator`, values are widened before they are added, and narrowed once at the end.
"""

from collections.abc import Sequence
from functools import partial

from nuvec.arrays.dtypes import Accumulator
from nuvec.plans import direct, patterns
from nuvec.plans.moves import INPUT, NOTHING, OUTPUT, TRANSFERS, At, Place, Plan, Span, cut
from nuvec.plans.reduce import on_mesh


def all_reduce(place: Place, length: int, itemsize: int, wide: Accumulator | None) -> Plan:
    plan = Plan()
    is_small = direct.is_small(place.size, length)
    if is_small and place.size == 4 and not (place.mesh or place.direct) and wide is None:
        _swap_twice(plan, place, length)
    elif is_small:
        chunks = patterns.collect(plan, place, length)
        _add_chunks(plan, place, [(chunk, TRANSFERS) for chunk in chunks], At(OUTPUT), length, wide)
    elif place.mesh:
        parts = cut(Span(0, length), place.size, itemsize)
        total = At(OUTPUT, parts[place.rank].start)
        _send_parts(plan, place, parts)
        summed = _add_part(plan, place, parts[place.rank], total, wide)
        for peer in place.others():
            plan.send(peer, total, parts[place.rank].length, follows=summed)
            plan.receive(peer, At(OUTPUT, parts[peer].start), parts[peer].length)
    else:
        patterns.greet(plan, place)
        summed = _add_along_ring(plan, place, Span(0, length), At(OUTPUT), wide)
        for farthest in (0, 1):
            path = _way_back(place, farthest)
            patterns.relay(plan, place, path, At(OUTPUT), At(OUTPUT), length, summed)
    return plan


def reduce(place: Place, length: int, itemsize: int, root: int, wide: Accumulator | None) -> Plan:
    plan = Plan()
    if place.mesh:
        on_mesh(plan, place, length, itemsize, root, partial(_add_part, wide=wide))
    else:
        patterns.synchronize(plan, place)
        _add_for(plan, place, Span(0, length), root, wide)
    return plan


def reduce_scatter(place: Place, shares: Sequence[Span], wide: Accumulator | None) -> Plan:
    plan = Plan()
    if place.mesh:
        _send_parts(plan, place, shares)
        _add_part(plan, place, shares[place.rank], At(OUTPUT), wide)
    else:
        patterns.greet(plan, place)
        for owner, share in enumerate(shares):
            _add_for(plan, place, share, owner, wide)
    return plan


def _swap_twice(plan: Plan, place: Place, length: int) -> None:
    """Two writes for each rank, as in the usual plan, where an exchange takes three."""
    near, far = place.rank ^ 1, place.rank ^ 3
    first_two, third, fourth = (plan.reserve(length) for _ in range(3))
    plan.send(near, At(INPUT), length)
    if place.rank < 2:
        summed = plan.receive(near, first_two, length, At(INPUT))
        plan.send(far, first_two, length, follows=summed)
        plan.receive(far, third, length)
        plan.receive(far, fourth, length)
    else:
        arrived = plan.receive(near, fourth if near == 3 else third, length)
        third, fourth = (At(INPUT), fourth) if near == 3 else (third, At(INPUT))
        plan.send(far, third, length, follows=arrived)
        plan.send(far, fourth, length, follows=arrived)
        plan.receive(far, first_two, length)
    plan.local(third, first_two, length, first_two, TRANSFERS)
    plan.local(fourth, At(OUTPUT), length, first_two)


def _way_back(place: Place, owner: int) -> Sequence[int]:
    """From the last rank, over links that the sums do not use."""
    last = place.size - 1
    return range(last, owner - 1, -1) if owner else (last, 0)


def _add_for(plan: Plan, place: Place, span: Span, owner: int, wide: Accumulator | None) -> None:
    """Leave the sum of `span` in the output of `owner` alone."""
    total = At(OUTPUT) if place.rank == owner else plan.reserve(span.length)
    summed = _add_along_ring(plan, place, span, total, wide)
    patterns.relay(plan, place, _way_back(place, owner), total, total, span.length, summed)


def _add_along_ring(
    plan: Plan, place: Place, span: Span, total: At, wide: Accumulator | None
) -> int:
    """Returns the move that completes `total` on the last rank. The others may scribble on it."""
    own, path = At(INPUT, span.start), range(place.size)
    if wide is None:
        return patterns.reduce_along(plan, place, path, own, total, span.length)
    length = span.length * wide.growth
    sums = plan.reserve(length)
    widened = plan.convert(wide.widen, own, sums, length, wide.divisor)
    summed = patterns.reduce_along(plan, place, path, sums, sums, length, widened)
    if place.rank != path[-1]:
        return summed
    return plan.convert(wide.narrow, sums, total, span.length, wide.divisor, summed)


def _send_parts(plan: Plan, place: Place, parts: Sequence[Span]) -> None:
    for peer in place.others():
        plan.send(peer, At(INPUT, parts[peer].start), parts[peer].length)


def _add_part(plan: Plan, place: Place, part: Span, total: At, wide: Accumulator | None) -> int:
    """Receive every other rank's copy of `part`, and add them all."""
    chunks = [(At(INPUT, part.start), NOTHING)] * place.size
    for peer in place.others():
        chunk = plan.reserve(part.length)
        chunks[peer] = chunk, plan.receive(peer, chunk, part.length)
    return _add_chunks(plan, place, chunks, total, part.length, wide)


def _add_chunks(
    plan: Plan,
    place: Place,
    chunks: Sequence[tuple[At, int]],
    total: At,
    length: int,
    wide: Accumulator | None,
) -> int:
    """Each chunk comes with the move that fills it."""
    if wide is None:
        return patterns.reduce_chunks(plan, place, chunks, total, length)
    wide_length = length * wide.growth
    sums, addend = plan.reserve(wide_length), plan.reserve(wide_length)
    for rank, (chunk, arrived) in enumerate(chunks):
        plan.convert(
            wide.widen, chunk, addend if rank else sums, wide_length, wide.divisor, arrived
        )
        if rank:
            plan.local(addend, sums, wide_length, sums)
    return plan.convert(wide.narrow, sums, total, length, wide.divisor)
