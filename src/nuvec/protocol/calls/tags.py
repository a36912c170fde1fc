"""Where each call stands among those of its tag.

1. A tag's collectives pair in call order, so the n-th has position n on every rank.
2. A block is known by the positions of its collectives. That needs no agreement and no message,
   and it is the same on every rank if they all enter the same blocks. Blocks with no collective
   share a position, and are told apart by their *index* there.
3. A block is remembered while it is the tag's latest, or while anything of it is in flight.
4. A tag with nothing in flight is *idle*. It is forgotten once its count and index have been
   trimmed away, as `trimming.py` explains.
5. No trim removes an index that differs from rank 0's, or a count of refused calls. Those take a
   few bytes each, up to the bound in `tag_map.py`.
6. The tags that were named last are *in use*. They stay busy until `retire`, so that a call need
   not look one up by its hash, nor tidy it away afterwards.
"""

from collections.abc import Iterator

from nuvec.protocol.calls.matching import Mailbox
from nuvec.protocol.calls.requests import ALL, Block, Tag
from nuvec.protocol.calls.tag_map import TagMap
from nuvec.wire import frames

MOST_IN_USE = 128


class TagState:
    __slots__ = (
        "aborting", "block", "blocks", "count", "id", "index_origins", "is_in_use",
        "mailboxes", "number",
        "origin", "paused", "placed", "topic",
    )  # fmt: skip

    def __init__(self, tag_id: bytes) -> None:
        self.id = tag_id
        self.topic = frames.collective_topic(tag_id)
        self.count = 0  # the position of the next collective
        self.origin = 0  # the position that is 0 on the wire
        self.index_origins: dict[int, int] = {}  # per position, the index that is 0 on the wire
        # Goes into the next collective's header. Untagged, it counts every call. With a tag it
        # counts the calls that were refused for their arguments since the last one that started.
        self.number = 0
        self.block: Block | None = None  # the latest
        self.placed: Block | None = None  # the latest whose positions are known
        self.blocks: dict[Block, None] = {}  # those that are remembered, in order
        self.mailboxes: dict[int, Mailbox] = {}  # by sender
        self.aborting = False  # an `Abort` is at work on it
        self.paused = False
        self.is_in_use = False

    @property
    def index(self) -> int:
        """That of the next block."""
        last = self.placed
        return last.index + (not last.plain) if last and last.start == self.count else 0

    @property
    def index_on_wire(self) -> int:
        return self.index - self.index_origins.get(self.count, 0)

    def begin_block(self, plain: bool, serial: int) -> Block:
        last, block = self.block, Block(plain, serial + 1, serial)
        self.block = block
        self.blocks[block] = None
        if last:
            last.depth = 0
            if last.cause:
                self.number = 0
            self.prune(last)
        return block

    def place_block(self, block: Block) -> None:
        if last := self.placed:
            block.index = self.index
        self.placed = block
        block.placed = True
        block.start = block.end = self.count
        if last and last.plain and last.requests and not block.plain:
            block.follows_plain = next(reversed(last.requests)).peer != ALL

    def prune(self, block: Block) -> None:
        if not (block.requests or block.unsettled) and (block is not self.block or block.cause):
            self.blocks.pop(block, None)


class TagTable:
    def __init__(self, context: bytes) -> None:
        self._context = context
        self.untagged = TagState(frames.tag_id(context, None))
        self.busy = {self.untagged.id: self.untagged}
        self.in_use: dict[Tag, TagState] = {}
        self.idle: dict[bytes, TagState] = {}  # with a count that is still to be trimmed
        self.indices = TagMap()  # of the tags with only that left
        self._refusals = TagMap()

    def __iter__(self) -> Iterator[TagState]:
        return iter([*self.busy.values(), *self.idle.values()])

    def find(self, tag_id: bytes) -> TagState | None:
        return self.busy.get(tag_id) or self.idle.get(tag_id)

    def open(self, tag: Tag | None) -> TagState:
        if tag is None:
            return self.untagged
        state = self.in_use.get(tag)
        if state is None:
            if len(self.in_use) >= MOST_IN_USE:
                self.retire()
            state = self.in_use[tag] = self.open_id(frames.tag_id(self._context, tag))
            state.is_in_use = True
        return state

    def retire(self) -> None:
        """No tag is in use any more."""
        for state in self.in_use.values():
            state.is_in_use = False
            self.tidy(state)
        self.in_use.clear()

    def open_id(self, tag_id: bytes) -> TagState:
        """Follow with `tidy`, unless something is left in flight under the tag."""
        state = self.busy.get(tag_id)
        if state is None:
            state = self.idle.pop(tag_id, None)
            if state is None:
                state = TagState(tag_id)
                if self.indices.size and (index := self.indices.pop(tag_id)):
                    state.index_origins[0] = -index
                if self._refusals.size:
                    state.number = self._refusals.pop(tag_id)
            self.busy[tag_id] = state
        return state

    def tidy(self, state: TagState) -> None:
        block = state.block
        if state.is_in_use or state.aborting or state.mailboxes or state is self.untagged:
            return
        if block and (block.requests or (block.depth and not block.plain)):
            return
        if len(state.blocks) > (block in state.blocks) or self.busy.get(state.id) is not state:
            return
        del self.busy[state.id]
        if state.count != state.origin:
            self.idle[state.id] = state
            return
        if index := state.index_on_wire:
            self.indices.add(state.id, index)
        if state.number and not (block and block.cause):
            self._refusals.add(state.id, state.number)

    def trim(self, tag_id: bytes, count: int, index: int) -> None:
        state = self.open_id(tag_id)
        state.origin += count
        origins = state.index_origins
        if origins and not state.aborting:
            oldest = next(iter(state.blocks)).start if state.blocks else state.count
            origins = state.index_origins = {at: n for at, n in origins.items() if at >= oldest}
        if index:
            origins[state.origin] = origins.get(state.origin, 0) + index
        self.tidy(state)
