"""The direct route, on which a small collective leaves the ring for extra links.

up to 8 ranks   one round: each sends its array to every other
above           Bruck's rounds: each sends all that it has to the rank 1 behind it, then 2, 4, ...

Either way every rank gets every array, and adds them in the order that it would on the ring.
"""

from collections.abc import Callable, Sequence

from nuvec.config import thresholds
from nuvec.plans.moves import NOTHING, At, Place, Plan

LEAST_RANKS = 4  # In a smaller ring all are neighbours.


def is_small(size: int, length: int) -> bool:
    """Whether a collective may simply give every rank every array."""
    return length * (size - 1) <= thresholds.EXCHANGE_BYTES


def serves(members: Sequence[int], parent: Sequence[int]) -> bool:
    """Whether the partners in a group of `members` are all partners in its `parent` too."""
    place_of = {member: Place(rank, len(parent)) for rank, member in enumerate(parent)}
    return len(members) >= LEAST_RANKS and all(
        place_of[members[partner]].rank in place_of[member].partners()
        for rank, member in enumerate(members)
        for partner in Place(rank, len(members)).partners()
    )


def exchange_in_rounds(
    plan: Plan, place: Place, own: At, chunk: Callable[[int], At], length: int
) -> None:
    """Send `own` to every rank, and put rank r's in `chunk(r)`."""
    held = [(own, NOTHING)]  # from this rank on round the ring, each with the move that fills it
    for distance in place.strides():
        for source, arrived in held[: place.size - distance]:
            plan.send(place.around(-distance), source, length, follows=arrived)
            target = chunk(place.around(len(held)))
            held.append((target, plan.receive(place.around(distance), target, length)))
