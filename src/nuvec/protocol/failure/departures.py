"""The ranks that have left, and what can still finish without them.

1. A rank that leaves says, per tag, below which position it takes part in collectives. Those still
   finish everywhere, and a later one raises at once.
2. Its messages can be received until the last of them has been. Sends to it raise.
3. If it left after another rank, errors blame that one, which is the likelier cause. A split group
   that closes with its parent takes that rank over from there.
4. A goodbye is *overdue* if the flush before it did not end. A lost rank may be what held it up, so
   it counts only after a roll call.
"""

from collections.abc import Sequence
from functools import partial
from itertools import islice

from nuvec.protocol.calls.tags import TagState, TagTable
from nuvec.protocol.calls.trimming import Trimmer
from nuvec.protocol.failure import causes
from nuvec.protocol.relay import Relay
from nuvec.wire.frames import ProtocolError
from nuvec.wire.notices import MAX_TAGS, Cause, Counts, Drained, Goodbye, Left, Overdue


class Departures:
    def __init__(self, relay: Relay, trimmer: Trimmer, addresses: Sequence[str]) -> None:
        """`addresses` has one for each rank of the job."""
        self.causes: dict[int, Cause] = {}  # per rank that has left, in the order of the news
        self.final: set[int] = set()  # those that will send no more notices
        self.drained: set[int] = set()  # those of which all that will ever come has arrived
        self.crashed: set[int] = set()  # those that left by an exception, this one included
        self._relay, self._trimmer, self._addresses = relay, trimmer, addresses
        self._counts: dict[int, dict[bytes, int]] = {}  # per rank and tag, as on the wire
        # The rank that left first, and the same when this one began to; numbered as in the job.
        self._leader: int | None = None
        self._follows: int | None = None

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
        self.causes[rank] = self._cause(rank, notice.after)
        if self._leader is None and self.causes[rank] is not causes.CLOSED:
            self._leader = self._relay.members[rank] if notice.after is None else notice.after
        if notice.crashed:
            self.crashed.add(rank)
        if notice.linked is not None:
            self.final.add(rank)
            if self._relay.rank not in notice.linked:
                self.drained.add(rank)

    def _cause(self, rank: int, after: int | None) -> Cause:
        relay, in_job = self._relay, partial(causes.name, self._addresses)
        here = partial(causes.name, [self._addresses[member] for member in relay.members])
        if after is None:
            return causes.left(rank, here)
        if after == relay.members[relay.rank]:
            return causes.CLOSED
        if after in relay.rank_of:
            return causes.followed(rank, relay.rank_of[after], here)
        if 0 <= after < len(self._addresses):
            return causes.inherited(causes.followed(relay.members[rank], after, in_job))
        raise ProtocolError("a goodbye that names no rank")

    def follow(self, parent: "Departures") -> None:
        """This group is about to be closed because of its parent."""
        if parent._leader is not None:
            self._leader = parent._leader

    def begin_leaving(self) -> None:
        self._trimmer.stopped = True
        self._follows = self._leader

    def say_goodbye(
        self, tags: TagTable, dropped: dict[bytes, int], final: bool, is_overdue: bool = False
    ) -> None:
        """`dropped` has, per tag, the position of the first collective that this rank gave up."""
        relay, trimmer = self._relay, self._trimmer
        # A rank that is an epoch behind still counts the tags of the last trim.
        counts = dict.fromkeys(trimmer.last, 0) | dropped
        for state in tags:
            counts[state.id] = dropped.get(state.id, state.count - state.origin)
        entries = ((tag_id, (trimmer.base(tag_id), count)) for tag_id, count in counts.items())
        goodbye: list[Goodbye] = [Overdue(relay.context)] if is_overdue else []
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
