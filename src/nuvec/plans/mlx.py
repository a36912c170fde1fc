"""The plans of MLX's ring, which must match its byte order on every socket.

Here a move's peer is a socket: wire w's left one is 2w, and its right one 2w + 1. The array is cut
into lanes. Lane i runs on wire i // 2, to the left if i is even:

    lane 0   0 ← 1 ← 2 ← 0
    lane 1   0 → 1 → 2 → 0

There are no frames, so nothing is sent for an empty part.
"""

from nuvec.plans.moves import INPUT, NOTE, NOTHING, OUTPUT, TRANSFERS, At, Place, Plan, Span

_LANE_BYTES = 256 * 1024
_MESSAGE_PART_BYTES = 1024


def all_reduce(place: Place, wires: int, length: int, itemsize: int) -> Plan:
    plan = Plan()
    if length < place.size * itemsize:
        padded = place.size * itemsize
        work, plan.note = plan.reserve(padded), bytes(padded)
        mine = [At(INPUT if at < length else NOTE, at) for at in range(0, padded, itemsize)]
        _reduce_lane(plan, place, 1, _cut(Span(0, padded), place.size, itemsize), mine, work)
        plan.local(work, At(OUTPUT), length, follows=TRANSFERS)
        return plan
    count = max(1, min(2 * wires, length // (place.size * _LANE_BYTES)))
    for lane, span in enumerate(_cut(Span(0, length), count, itemsize)):
        parts = _cut(span, place.size, itemsize)
        mine = [At(INPUT, part.start) for part in parts]
        _reduce_lane(plan, place, lane, parts, mine, At(OUTPUT))
    return plan


def all_gather(place: Place, wires: int, length: int) -> Plan:
    plan = Plan()
    plan.local(At(INPUT), At(OUTPUT, place.rank * length), length)
    count = max(1, min(2 * wires, length // _LANE_BYTES))
    for lane, span in enumerate(_cut(Span(0, length), count, 1)):
        source, arrived = At(INPUT, span.start), NOTHING
        for hop in range(1, place.size if span.length else 0):
            plan.send(lane, source, span.length, follows=arrived)
            source = At(OUTPUT, place.around(_direction(lane) * hop) * length + span.start)
            arrived = plan.receive(lane ^ 1, source, span.length)
    return plan


def send(rightwards: bool, wires: int, length: int) -> Plan:
    plan = Plan()
    for wire, part in enumerate(_message_parts(wires, length)):
        plan.send(2 * wire + rightwards, At(INPUT, part.start), part.length)
    return plan


def receive(from_right: bool, wires: int, length: int) -> Plan:
    plan = Plan()
    for wire, part in enumerate(_message_parts(wires, length)):
        plan.receive(2 * wire + from_right, At(OUTPUT, part.start), part.length)
    return plan


def _reduce_lane(
    plan: Plan, place: Place, lane: int, parts: list[Span], mine: list[At], sums: At
) -> None:
    index = place.rank
    source, arrived = mine[index], NOTHING
    for move in range(2 * (place.size - 1)):
        if parts[index].length:
            plan.send(lane, source, parts[index].length, follows=arrived)
        index = place.around(_direction(lane) * (move + 1))
        source = sums.plus(parts[index].start)
        if parts[index].length:
            operand = mine[index] if move < place.size - 1 else None
            arrived = plan.receive(lane ^ 1, source, parts[index].length, operand)


def _direction(lane: int) -> int:
    return -1 if lane % 2 else +1


def _cut(span: Span, parts: int, itemsize: int) -> list[Span]:
    """MLX rounds every part up, so the last ones may be short or empty."""
    each = -(-span.length // itemsize // parts) * itemsize
    edges = [min(part * each, span.length) for part in range(parts + 1)]
    return [Span(span.start + edges[i], edges[i + 1] - edges[i]) for i in range(parts)]


def _message_parts(wires: int, length: int) -> list[Span]:
    each = max(_MESSAGE_PART_BYTES, -(-length // wires))
    return [Span(start, min(each, length - start)) for start in range(0, length, each)]
