"""The ranks that have left, and what can still finish without them.

1. A rank that leaves says, per tag, below which position it takes part in collectives. Those still
   finish everywhere, and a later one raises at once.
2. Its messages can be received until the last of them has been. Sends to it raise.
3. If it left after another rank, errors blame that one, which is the likelier cause.
"""

from collections.abc import Callable
from itertools import islice

from nuvec.protocol import causes
from nuvec.protocol.relay import Relay
from nuvec.protocol.tags import TagState, TagTable
from nuvec.protocol.trimming import Trimmer
from nuvec.wire.frames import ProtocolError
from nuvec.wire.notices import MAX_TAGS, Cause, Counts, Drained, Left, Notice


class Departures:
    def __init__(self, relay: Relay, trimmer: Trimmer, name: Callable[[int], str]) -> None:
        self.causes: dict[int, Cause] = {}  # per rank that has left, in the order of the news
        self.final: set[int] = set()  # those that will send no more notices
        self.drained: set[int] = set()  # those of which all that will ever come has arrived
        self.crashed: set[int] = set()  # those that left by an exception, this one included
        self._relay, self._trimmer, self._name = relay, trimmer, name
        self._counts: dict[int, dict[bytes, int]] = {}  # per rank and tag, as on the wire
        self._follows: int | None = None  # the rank that had left first when this one began to

    @property
    def first(self) -> Cause | None:
        return next(iter(self.causes.values()), None)

    @property
    def have_cut_the_ring(self) -> bool:
        return len(self.causes) > 1

    def obstacle(self, state: TagState, position: int) -> Cause | None:
        """Why a tag's collective at `position` can never finish."""
        for rank, cause in self.causes.items():
            if position - state.origin >= self._counts.get(rank, {}).get(state.id, 0):
                return cause
        return None

    def on_counts(self, rank: int, notice: Counts) -> None:
        self._trimmer.stopped = True
        counts = self._counts.setdefault(rank, {})
        for tag_id, (base, theirs) in notice.counts.items():
            count = theirs + self._trimmer.shift(tag_id, base)
            counts[tag_id] = min(count, counts.get(tag_id, count))

    def on_left(self, rank: int, notice: Left) -> None:
        if notice.after is None or notice.after == self._relay.rank:
            self.causes[rank] = causes.left(rank, self._name)
        elif 0 <= notice.after < self._relay.size:
            self.causes[rank] = causes.followed(rank, notice.after, self._name)
        else:
            raise ProtocolError("a goodbye that names no rank")
        if notice.crashed:
            self.crashed.add(rank)
        if notice.linked is not None:
            self.final.add(rank)
            if self._relay.rank not in notice.linked or self._relay.has_lost(rank):
                self.drained.add(rank)

    def begin_leaving(self) -> None:
        self._trimmer.stopped = True
        self._follows = self.first.ranks[0] if self.first else None

    def say_goodbye(self, tags: TagTable, dropped: dict[bytes, int], final: bool) -> None:
        """`dropped` has, per tag, the position of the first collective that this rank gave up."""
        relay, trimmer = self._relay, self._trimmer
        # A rank that is an epoch behind still counts the tags of the last trim.
        counts = dict.fromkeys(trimmer.last, 0) | dropped
        for state in tags:
            counts[state.id] = dropped.get(state.id, state.count - state.origin)
        entries = ((tag_id, (trimmer.base(tag_id), count)) for tag_id, count in counts.items())
        goodbye: list[Notice] = []
        while part := dict(islice(entries, MAX_TAGS)):
            goodbye.append(Counts(relay.context, part))
        linked = relay.linked() if final else None
        goodbye.append(Left(relay.context, linked, self._follows, relay.rank in self.crashed))
        for notice in goodbye:
            relay.tell_all(notice)
        for rank in linked or ():
            # The copy that goes round may come later than the end of a direct link, or never.
            for notice in (*goodbye, Drained(relay.context)):
                relay.tell(rank, notice)
