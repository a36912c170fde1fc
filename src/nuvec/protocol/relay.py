"""Notices to the other ranks of one communicator.

1. One rank's notices to all arrive in the order in which it sent them. Those of two ranks may not,
   so no rule may count on that.
2. The engines pass such notices on over every link, but only the job's ring is sure to carry them
   all. That is cut where a rank has left, and a split group outlives the ranks that are not in it.
   So its notices go round its own ring as well, and each is taken once.
"""

from nuvec.protocol.actions import EVERYONE, Outbox, Tell
from nuvec.wire import notices
from nuvec.wire.frames import ProtocolError
from nuvec.wire.notices import Notice, Relayed


class Relay:
    def __init__(self, outbox: Outbox, context: bytes, members: tuple[int, ...], rank: int) -> None:
        """`members` has each rank's number in the job. The job's own context is empty."""
        self.context, self.members, self.rank, self.size = context, members, rank, len(members)
        self.rank_of = {member: each for each, member in enumerate(members)}
        self._outbox = outbox
        self._latest = [0] * self.size  # per origin, the number of the last notice taken

    def linked(self) -> tuple[int, ...]:
        """The ranks that this one has a link to."""
        return tuple(sorted(self.rank_of[p] for p in self._outbox.linked if p in self.rank_of))

    def neighbours(self) -> set[int]:
        """The job's numbers of the ranks on either side of this one."""
        around = {(self.rank + way) % self.size for way in (-1, 1)} - {self.rank}
        return {self.members[rank] for rank in around}

    def tell(self, rank: int, notice: Notice) -> None:
        self._outbox.add(Tell(self.members[rank], notice))

    def tell_all(self, notice: Notice) -> None:
        if self.size == 1:
            return
        if self.context:
            number = self._latest[self.rank] + 1
            notice = Relayed(self.context, self.rank, number, notices.encode(notice))
            self._pass_on(notice)
        self._outbox.add(Tell(EVERYONE, notice))

    def on_relayed(self, relayed: Relayed) -> Notice | None:
        """The notice inside, if it is its origin's next. Raises `ProtocolError`."""
        if not 0 <= relayed.origin < self.size:
            raise ProtocolError("a notice from no rank")
        # One that has overtaken another, over a new link, comes again by the other way.
        if relayed.number != self._latest[relayed.origin] + 1:
            return None
        notice = notices.decode(relayed.notice)
        if isinstance(notice, Relayed):
            raise ProtocolError("a notice that is relayed twice")
        self._pass_on(relayed)
        return notice

    def _pass_on(self, relayed: Relayed) -> None:
        self._latest[relayed.origin] = relayed.number
        for peer in sorted(self.neighbours() & self._outbox.linked):
            if peer != self.members[relayed.origin]:
                self._outbox.add(Tell(peer, relayed))
