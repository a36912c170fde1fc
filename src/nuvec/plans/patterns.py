"""The ways of moving data that several collectives share."""

from collections.abc import Callable, Iterator, Sequence

from nuvec.config import thresholds
from nuvec.plans import direct
from nuvec.plans.moves import INPUT, NOTHING, OUTPUT, SCRATCH, At, Place, Plan, Span, cut


def reaches(place: Place) -> list[tuple[int, int]]:
    """Each direction round the ring, with the number of ranks that are nearest that way."""
    return [(+1, place.size // 2), (-1, (place.size - 1) // 2)]


def exchange(plan: Plan, place: Place, own: At, chunk: Callable[[int], At], length: int) -> None:
    """Send `own` to every rank by the shortest way, and put rank r's in `chunk(r)`.

    3 ← 4 ← 0 → 1 → 2
    """
    if place.mesh or (place.direct and place.size <= thresholds.ONE_ROUND_RANKS):
        for peer in place.others():
            plan.send(peer, own, length)
            plan.receive(peer, chunk(peer), length)
        return
    if place.direct:
        greet(plan, place)  # A rank that disagrees may be listening only to its neighbours.
        direct.exchange_in_rounds(plan, place, own, chunk, length)
        return
    for direction, hops in reaches(place):
        source, arrived = own, NOTHING
        for hop in range(1, hops + 1):
            plan.send(place.around(direction), source, length, follows=arrived)
            source = chunk(place.around(-direction * hop))
            arrived = plan.receive(place.around(-direction), source, length)


def collect(plan: Plan, place: Place, length: int) -> list[At]:
    """Exchange the inputs. Returns where each rank's is, once the transfers are done."""
    chunks = [At(INPUT) if r == place.rank else plan.reserve(length) for r in range(place.size)]
    exchange(plan, place, At(INPUT), chunks.__getitem__, length)
    return chunks


def synchronize(plan: Plan, place: Place) -> None:
    """Exchange nothing, which keeps both rules of `moves.py` whatever else the plan does."""
    exchange(plan, place, At(SCRATCH), lambda rank: At(SCRATCH), 0)


def greet(plan: Plan, place: Place) -> None:
    """Swap nothing with both neighbours, which keeps the first rule of `moves.py`."""
    for direction in (+1, -1):
        plan.send(place.around(direction), At(SCRATCH), 0)
        plan.receive(place.around(direction), At(SCRATCH), 0)


def shortest_way(place: Place, origin: int, destination: int) -> list[int]:
    """The ranks from one to the other, both included."""
    if place.mesh and origin != destination:
        return [origin, destination]
    ahead = (destination - origin) % place.size
    direction, hops = (+1, ahead) if ahead <= place.size // 2 else (-1, place.size - ahead)
    return [(origin + direction * hop) % place.size for hop in range(hops + 1)]


def relay(
    plan: Plan,
    place: Place,
    path: Sequence[int],
    source: At,
    target: At,
    length: int,
    ready: int = NOTHING,
) -> None:
    """Pass the first rank's `source`, as it becomes `ready`, to each other one's `target`."""
    if place.rank not in path:
        return
    position = path.index(place.rank)
    if position:
        source, ready = target, plan.receive(path[position - 1], target, length)
    if position + 1 < len(path):
        plan.send(path[position + 1], source, length, follows=ready)


def reduce_along(
    plan: Plan,
    place: Place,
    path: Sequence[int],
    own: At,
    total: At,
    length: int,
    ready: int = NOTHING,
) -> int:
    """Pass a partial result through all ranks, each of which adds its `own` into its `total`.

    Returns the move that completes this rank's `total`.
    """
    position = path.index(place.rank)
    if position:
        weights = place.weights(1, position)
        own, ready = total, plan.receive(path[position - 1], total, length, own, ready, weights)
    if position + 1 < len(path):
        plan.send(path[position + 1], own, length, follows=ready)
    return ready


def reduce_chunks(
    plan: Plan, place: Place, chunks: Sequence[tuple[At, int]], total: At, length: int
) -> int:
    """Combine a chunk of each rank, in rank order. Each comes with the move that fills it."""
    # Partial results stay out of `total`, which may be the input that is still to be added.
    partial = chunks[1 if place.rank == 0 else 0][0]
    so_far, move = chunks[0]
    if move >= 0:  # A move can follow only one other, and the next follows chunk 1.
        plan.local(so_far, so_far, length, follows=move)
    for rank in range(1, place.size):
        chunk, arrived = chunks[rank]
        target = total if rank == place.size - 1 else partial
        move = plan.local(chunk, target, length, so_far, arrived, place.weights(rank, 1))
        so_far = target
    return move


def lanes(place: Place, parts: Sequence[Span], itemsize: int) -> Iterator[tuple[int, list[Span]]]:
    """Give half of each part to each direction, so that every link is full both ways."""
    directions = (+1, -1) if place.size > 2 else (+1,)
    halves = [cut(part, len(directions), itemsize) for part in parts]
    for lane, direction in enumerate(directions):
        yield direction, [half[lane] for half in halves]


def reduce_round(
    plan: Plan, place: Place, direction: int, parts: Sequence[Span], sums: Callable[[int], At]
) -> int:
    """Pass each part round the ring, adding to it, so that part r ends at rank r in `sums(r)`.

        part 0:  1 → 2 → 3 → 0

    Returns the move that completes this rank's part.
    """
    index = place.around(-direction)
    source, arrived = At(INPUT, parts[index].start), NOTHING
    for hop in range(2, place.size + 1):
        plan.send(place.around(direction), source, parts[index].length, follows=arrived)
        index = place.around(-direction * hop)
        source, mine = sums(index), At(INPUT, parts[index].start)
        behind, weights = place.around(-direction), place.weights(1, hop - 1)
        arrived = plan.receive(behind, source, parts[index].length, mine, weights=weights)
    return arrived


def gather_round(
    plan: Plan, place: Place, direction: int, parts: Sequence[Span], own: At, arrived: int
) -> None:
    """Pass each rank's part round the ring into the output, starting from `own` as it arrives.

    part 0:  0 → 1 → 2 → 3
    """
    source, part = own, parts[place.rank]
    for hop in range(1, place.size):
        plan.send(place.around(direction), source, part.length, follows=arrived)
        part = parts[place.around(-direction * hop)]
        source = At(OUTPUT, part.start)
        arrived = plan.receive(place.around(-direction), source, part.length)


def reduce_directly(plan: Plan, place: Place, part: Span, total: At) -> int:
    """Add every other rank's copy of `part` to this rank's, always in the same order."""
    operand, arrived = At(INPUT, part.start), NOTHING
    for held, peer in enumerate(place.others(), start=1):
        arrived = plan.receive(peer, total, part.length, operand, arrived, place.weights(held, 1))
        operand = total
    return arrived
