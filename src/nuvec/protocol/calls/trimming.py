"""Forgetting the counts of idle tags, on all ranks alike.

A rank cannot forget a tag's count by itself: the next abort or goodbye would then name different
collectives on different ranks. So the ranks forget together.

1. When rank 0 has many idle tags, it sends their counts and indices to all in a `Trim`.
2. Each rank takes those off the positions and indices that it puts on the wire, and says `Trimmed`.
   A tag with both at 0 needs no state.
3. A rank applies the next trim only when all have said so of the last. Two ranks are therefore at
   most one *epoch* apart, and the last trim is all that it takes to translate between them.
4. Trimming ends when a rank leaves, since no tag can have another collective then.
"""

from itertools import chain, islice

from nuvec.protocol.aborts import spans
from nuvec.protocol.calls.tags import TagState, TagTable
from nuvec.protocol.relay import Relay
from nuvec.wire.notices import MAX_TAGS, Base, Span, Trim, Trimmed

IDLE_TAGS = 512


class Trimmer:
    def __init__(self, tags: TagTable, relay: Relay) -> None:
        self.stopped = False
        self.last: dict[bytes, tuple[int, int]] = {}  # the counts and indices in the last trim
        self._tags, self._relay = tags, relay
        self._epoch = 0
        self._epochs = [0] * relay.size  # per rank, the latest that it is known to have begun
        self._behind = 0  # how many ranks are not known to have begun this rank's epoch
        self._next: Trim | None = None

    def base(self, tag_id: bytes) -> Base:
        """To send along with the tag's positions, each less its `origin`."""
        return Base(self._epoch, *self.last.get(tag_id, (0, 0)))

    def shift(self, tag_id: bytes, theirs: Base) -> int:
        """What turns a position from another rank into the one that this rank would send."""
        if theirs.epoch > self._epoch:
            return theirs.trimmed
        return -self.base(tag_id).trimmed if theirs.epoch < self._epoch else 0

    def to_wire(self, state: TagState, span: Span) -> Span:
        return spans.moved(span, -state.origin, -state.index_origins.get(span.start, 0))

    def from_wire(self, state: TagState, span: Span, theirs: Base) -> Span:
        """Another rank's span, in this rank's positions and indices."""
        shift, index = self.shift(state.id, theirs), 0
        if theirs.epoch > self._epoch and span.start == 0:
            index = theirs.index
        elif theirs.epoch < self._epoch and span.start + shift == 0:
            index = -self.base(state.id).index
        shift += state.origin
        return spans.moved(span, shift, index + state.index_origins.get(span.start + shift, 0))

    def has_made(self, tag_id: bytes, theirs: Base, position: int) -> bool:
        """Whether this rank has made the collective that another has at `position`."""
        state = self._tags.find(tag_id)
        return position + self.shift(tag_id, theirs) < (_on_wire(state) if state else 0)

    def review(self) -> None:
        """Call when a tag may have become idle."""
        if self._behind or self.stopped:
            return
        tags = self._tags
        if self._next:
            trim, self._next = self._next, None
            self._apply(trim)
            self._relay.tell_all(Trimmed(self._relay.context, self._epoch))
        elif self._relay.rank == 0 and len(tags.idle) + tags.indices.size >= IDLE_TAGS:
            idle = chain(
                (
                    (state.id, (_on_wire(state), state.index_on_wire))
                    for state in tags.idle.values()
                ),
                ((tag_id, (0, index)) for tag_id, index in tags.indices.items()),
            )
            trim = Trim(self._relay.context, self._epoch + 1, dict(islice(idle, MAX_TAGS)))
            self._apply(trim)
            self._relay.tell_all(trim)

    def on_trim(self, trim: Trim) -> None:
        self._next = trim
        self.on_trimmed(0, trim.epoch)

    def on_trimmed(self, rank: int, epoch: int) -> None:
        self._behind -= self._epochs[rank] < self._epoch <= epoch
        self._epochs[rank] = epoch
        self.review()

    def _apply(self, trim: Trim) -> None:
        self._epoch = self._epochs[self._relay.rank] = trim.epoch
        self._behind = sum(epoch < trim.epoch for epoch in self._epochs)
        self.last = trim.counts
        for tag_id, (count, index) in trim.counts.items():
            self._tags.trim(tag_id, count, index)


def _on_wire(state: TagState) -> int:
    return state.count - state.origin
