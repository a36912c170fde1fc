"""The rounds in which the ranks agree on which of a tag's positions are aborted.

1. Each rank tells all the spans that it knows of, and does so again whenever they grow.
2. A rank's first vote in a round says so. Votes from one rank arrive in order, so those that
   belong to the next round can be told apart, and wait.
3. A vote also goes straight over each of the voter's links, behind the frames that it voids.
4. The round is over once every rank's latest vote has the same spans, and those copies are in.
   Nothing can grow after that, since each rank voted with all of its own blocks counted.
5. No frame comes over a link that is given up, so no copy is awaited there.
"""

from collections import Counter, deque

from nuvec.protocol.aborts import spans
from nuvec.wire.notices import Aborted, Span


class Rounds:
    """The other ranks' votes, in this rank's positions."""

    __slots__ = ("_copies", "_owed", "_rank", "_size", "queued", "votes")

    def __init__(self, rank: int, size: int) -> None:
        self.votes: dict[int, Aborted] = {}  # each rank's latest in this round
        self.queued: dict[int, deque[Aborted]] = {}  # per rank, those not looked at yet
        self._rank, self._size = rank, size
        self._owed: Counter[int] = Counter()  # per rank, votes less their direct copies
        self._copies: dict[int, Aborted] = {}  # per rank, the latest direct copy

    @property
    def is_idle(self) -> bool:
        return not (self.votes or self.queued or any(self._owed.values()))

    def hear(self, rank: int, vote: Aborted) -> None:
        if vote.direct:
            self._owed[rank] -= 1
            self._copies[rank] = vote
        else:
            self.queued.setdefault(rank, deque()).append(vote)

    def take(self) -> list[Span]:
        """Count the votes that belong to this round, and return their spans."""
        heard = []
        for rank, queue in list(self.queued.items()):
            while queue and not (queue[0].opens and rank in self.votes):
                vote = self.votes[rank] = queue.popleft()
                self._owed[rank] += self._rank in vote.linked
                heard += vote.spans
            if not queue:
                del self.queued[rank]
        return heard

    def take_all(self) -> list[Span]:
        """Forget every vote and every early copy, and return their spans."""
        votes = [vote for queue in self.queued.values() for vote in queue]
        votes += [self._copies[rank] for rank, owed in self._owed.items() if owed < 0]
        self.queued.clear()
        self._owed.clear()
        return [span for vote in votes for span in vote.spans]

    def end(self) -> None:
        """Keep only what has come for later rounds, since a settled abort may be kept for long."""
        self.votes, self.queued = {}, dict(self.queued.items())
        self._owed = Counter({rank: owed for rank, owed in self._owed.items() if owed})
        self._copies = {rank: vote for rank, vote in self._copies.items() if rank in self._owed}

    def agrees(self, rank: int, ours: list[Span]) -> bool:
        return rank in self.votes and spans.bounds(self.votes[rank].spans) == spans.bounds(ours)

    def is_over(self, ours: list[Span]) -> bool:
        return len(self.votes) == self._size - 1 and all(
            self.agrees(rank, ours) and self._owed[rank] <= 0 for rank in self.votes
        )
