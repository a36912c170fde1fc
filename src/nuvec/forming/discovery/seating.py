"""Which process is which rank, as one of them sees it from the profiles of those that are alive.

1. Nobody decides until each waiting process has tried to reach every other, and been tried by it.
   So any two that could decide have seen each other.
2. The first of the chosen then makes a roster, and the others take any roster that names them.
3. A claim is kept, then a process's last rank, then its machine's rank in a running job.
4. The rest are placed so that the ring takes the fastest links. Ties go by the machines' names.
5. Only a job that heals fills a seat that has become empty.
"""

import itertools
import math
from collections.abc import Callable, Collection, Sequence

from nuvec.protocol.membership.quorum import is_quorum
from nuvec.wire.discovery import Profile, Reach, Seat

Roster = tuple[Seat | None, ...]

# Rates within this factor count as equal, so that noise in timing them changes no rank.
_SLOWER = 4
_MOST_STEPS = 20_000  # enough to try every ring of 8


class Seating:
    def __init__(self, own: Profile, live: Collection[Profile]) -> None:
        """A launcher counts everyone. Others wait for the process that it starts."""
        self._own = own
        self.fellows = sorted(
            (
                each
                for each in live
                if (each.size, each.heals) == (own.size, own.heals)
                and not each.is_ending
                and own.is_launcher >= each.is_launcher
            ),
            key=lambda each: (each.name, each.machine, each.port, each.instance),
        )
        self._rosters = [each.roster for each in self.fellows if each.roster]
        by_instance = {each.instance: each for each in self.fellows}
        self.holders = {
            rank: by_instance[seat.instance]
            for roster in self._rosters
            for rank, seat in enumerate(roster)
            if seat and seat.instance in by_instance
        }
        self.holders |= {each.rank: each for each in self.fellows if each.rank is not None}
        held = {each.instance for each in self.holders.values()}
        self.waiting = [e for e in self.fellows if not e.roster and e.instance not in held]

    @property
    def is_running(self) -> bool:
        return bool(self._rosters)

    @property
    def is_settled(self) -> bool:
        return all(
            _have_tried(one, other)
            for one in self.waiting
            for other in self.fellows
            if other is not one
        )

    @property
    def is_one_too_many(self) -> bool:
        """Those in its way have answered since it came, so none is its own earlier process."""
        own, holders = self._own, self.holders
        in_the_way = range(own.size) if own.claim is None else [own.claim]
        return all(
            rank in holders and _have_tried(own, holders[rank]) for rank in in_the_way
        ) and all(each.instance != own.instance for each in holders.values())

    def roster(self, min_size: int | None = None) -> Roster:
        """One that names this process, or `()` for now. With `min_size`, seats may stay empty."""
        own = self._own
        for each in self.fellows:
            if each.is_launcher == own.is_launcher and _seat(own) in each.roster:
                return each.roster
        if not self.is_settled or (self.is_running and not own.heals):
            return ()
        fixed, loose = self._choose()
        free = [rank for rank in range(own.size) if rank not in fixed and rank not in self.holders]
        ranks = sorted([*fixed, *free[: len(loose)]])
        chosen = [*fixed.values(), *loose]
        deciders = (e for e in self.waiting if e in chosen and e.is_launcher == own.is_launcher)
        if next(deciders, None) is not own:
            return ()
        if self.is_running:
            placed = self.holders | fixed | dict(zip(free, loose, strict=False))
        else:
            # Any process could take rank 0, so half of the job is a quorum only with a claim to it.
            claimed = [rank if rank or _claims_0(fixed) else own.size for rank in ranks]
            if len(ranks) < (min_size or own.size) or not is_quorum(claimed, own.size):
                return ()
            if not (ring := best_ring([fixed.get(rank) for rank in ranks], loose)):
                return ()
            placed = dict(zip(ranks, ring, strict=True))
        return tuple(
            _seat(placed[rank]) if rank in placed else self._last_seat(rank)
            for rank in range(own.size)
        )

    def _choose(self) -> tuple[dict[int, Profile], list[Profile]]:
        """Those with a rank of their own, and as many others as there is room for."""
        rules: list[Callable[[Profile, int], bool]] = [
            lambda each, rank: each.claim == rank,
            lambda each, rank: each.claim is None and each.last_rank == rank,
            lambda each, rank: (
                each.claim is None
                and (seat := self._last_seat(rank)) is not None
                and seat.machine == each.machine
            ),
        ]
        fixed: dict[int, Profile] = {}
        left = list(self.waiting)
        for fits, rank in itertools.product(rules, range(self._own.size)):
            is_free = rank not in fixed and rank not in self.holders
            if is_free and (found := next((each for each in left if fits(each, rank)), None)):
                fixed[rank] = found
                left.remove(found)
        room = self._own.size - len(fixed) - len(self.holders)
        return fixed, [each for each in left if each.claim is None][:room]

    def _last_seat(self, rank: int) -> Seat | None:
        return next(filter(None, (roster[rank] for roster in self._rosters)), None)


def _seat(profile: Profile) -> Seat:
    return Seat(profile.instance, profile.machine)


def _have_tried(one: Profile, other: Profile) -> bool:
    return other.instance in one.tried and one.instance in other.tried


def _claims_0(fixed: dict[int, Profile]) -> bool:
    return 0 in fixed and fixed[0].claim == 0


def reach(one: Profile, other: Profile) -> Reach:
    return one.tried.get(other.instance, Reach(0))


def best_ring(seats: Sequence[Profile | None], loose: Sequence[Profile]) -> list[Profile]:
    """`seats`, filled from `loose` so that each can dial the next; empty if they cannot."""
    everyone = [*filter(None, seats), *loose]
    if len(everyone) == 1:
        return everyone
    costs = _costs(everyone)
    cheapest = min(map(min, costs))
    fixed = [seat and everyone.index(seat) for seat in seats]
    best: list[int] = []
    lowest, steps = math.inf, itertools.count()

    def extend(path: list[int], cost: float) -> None:
        nonlocal best, lowest
        if cost + cheapest * (len(seats) - len(path) + 1) >= lowest or next(steps) > _MOST_STEPS:
            return
        if len(path) == len(seats):
            if (total := cost + costs[path[-1]][path[0]]) < lowest:
                best, lowest = path, total
            return
        for each in sorted(choices(path), key=costs[path[-1]].__getitem__):
            extend([*path, each], cost + costs[path[-1]][each])

    def choices(path: list[int]) -> list[int]:
        if isinstance(own := fixed[len(path)], int):
            return [own]
        return [e for e in range(len(everyone) - len(loose), len(everyone)) if e not in path]

    # With no seat fixed, every ring can be turned so that it starts at the first.
    for first in choices([]) if any(seats) else [0]:
        extend([first], 0)
    return [everyone[each] for each in best]


def _costs(profiles: Sequence[Profile]) -> list[list[float]]:
    """One slower link outweighs all faster ones. Among equals, more wires are better."""
    fastest = max(reach(one, other).rate for one in profiles for other in profiles)

    def cost(one: Profile, other: Profile) -> float:
        if not (wires := reach(one, other).wires):
            return math.inf
        rate = max(reach(one, other).rate, reach(other, one).rate)
        level = int(math.log(fastest / rate, _SLOWER)) if rate else 0
        return int((8 * len(profiles)) ** (level + 1)) - min(wires, 4)

    return [[cost(one, other) for other in profiles] for one in profiles]
