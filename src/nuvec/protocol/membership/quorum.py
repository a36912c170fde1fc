"""Which ranks can be a group, as one rank sees it from the records that it holds.

1. A group has more than half of the job's ranks, or half with rank 0. Any two then share a rank.
2. A link counts only while both of its ends say that it exists.
3. In a ring, each member has dialled the next. In a mesh, each has dialled the first, and no cable
   between two of them has failed.
4. The largest such group is chosen, and of those the one with the lowest ranks.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from nuvec.wire.membership import Record

Ranks = tuple[int, ...]


def is_quorum(ranks: Sequence[int], size: int) -> bool:
    return 2 * len(ranks) > size or (2 * len(ranks) == size and 0 in ranks)


class Graph:
    """`records` holds the ranks that `rank` can reach, over any number of links."""

    def __init__(self, known: Mapping[int, Record], rank: int, *, mesh: bool) -> None:
        self._mesh = mesh
        self.records = {rank: known[rank]}
        unreached = [record for record in known.values() if record.rank != rank]
        frontier = [known[rank]]
        while frontier and unreached:
            near = frontier.pop()
            for far in unreached:
                if _has_dialled(near, far) or _has_dialled(far, near):
                    self.records[far.rank] = far
                    frontier.append(far)
            unreached = [record for record in unreached if record.rank not in self.records]

    def missing_link(self, members: Ranks) -> tuple[int, int] | None:
        """A link that these ranks lack for being a group."""
        if self._mesh:
            for low, high in itertools.combinations(members, 2):
                one, other = self.records[low], self.records[high]
                has_failed = one.instance in other.no_cable or other.instance in one.no_cable
                if has_failed or (low == members[0] and not self._links(high, low)):
                    return high, low
            return None
        pairs = zip(members, members[1:] + members[:1], strict=True)
        return next((pair for pair in pairs if not self._links(*pair)), None)

    def best_group(self, candidates: Iterable[int]) -> Ranks:
        ranks = tuple(sorted(candidates))
        if not self.missing_link(ranks):
            return ranks
        if self._mesh:  # of at most eight
            sizes = range(len(ranks) - 1, 0, -1)
            groups = (each for size in sizes for each in itertools.combinations(ranks, size))
            return next(each for each in groups if not self.missing_link(each))
        best: Ranks = ()
        for start in range(len(ranks)):
            if len(ranks) - start > len(best):
                best = max(best, self._longest_ring(ranks[start:]), key=len)
        return best

    def _longest_ring(self, ranks: Ranks) -> Ranks:
        """Of those that begin at `ranks[0]`."""
        ways_back: list[Ranks] = []  # from each later rank that has one, lowest rank first
        for rank in reversed(ranks):
            onward = [way for way in ways_back if self._links(rank, way[0])]
            if onward or self._links(rank, ranks[0]):
                ways_back.insert(0, (rank, *max(onward, key=len, default=())))
        return ways_back[0]

    def _links(self, dialler: int, listener: int) -> bool:
        return dialler == listener or _has_dialled(self.records[dialler], self.records[listener])


def _has_dialled(dialler: Record, listener: Record) -> bool:
    return listener.instance in dialler.dialled and dialler.instance in listener.accepted
