"""Which block each tagged call belongs to, and the aborts that are at work on them.

1. A call belongs to the block of its tag that is open on this rank, whether or not it came through
   that block's view. With none open, it belongs to a plain one.
2. Leaving a block by an exception aborts it. An aborted block refuses calls for ever.
3. A plain block that is aborted stays in force until the program has been given the error. A block
   that is entered before then is the one that the other ranks gave up.
4. A program may never come to a block that another rank gave up, so only so many aborts are kept.
   The tag of an older one is *forgotten*.
5. A rank that comes to a forgotten tag cannot tell the others' block, so the group fails.
"""

import math
from collections import OrderedDict
from itertools import islice

from nuvec.protocol.aborts.abort import Abort
from nuvec.protocol.actions import Outbox, Pause
from nuvec.protocol.calls.request_table import RequestTable
from nuvec.protocol.calls.requests import ALL, Block, Request, Tag, label
from nuvec.protocol.calls.tag_map import TagMap
from nuvec.protocol.calls.tags import TagState, TagTable
from nuvec.protocol.calls.trimming import Trimmer
from nuvec.protocol.failure import causes
from nuvec.protocol.failure.departures import Departures
from nuvec.protocol.relay import Relay
from nuvec.wire.notices import Aborted, Cause

REMEMBERED = 32768  # aborts that this rank has yet to come to


class Tagging:
    def __init__(
        self,
        outbox: Outbox,
        relay: Relay,
        table: TagTable,
        requests: RequestTable,
        trimmer: Trimmer,
        departures: Departures,
    ) -> None:
        self.aborts: OrderedDict[bytes, Abort] = OrderedDict()  # by tag id, the oldest first
        self.forgotten = TagMap()
        self.failure: Cause | None = None  # what the group has to fail with, by rule 5
        self._weight = 0  # of all those aborts
        self._parts = outbox, relay, requests, trimmer, departures
        self._outbox, self._rank, self._tags, self._trimmer = outbox, relay.rank, table, trimmer
        self.in_round: set[bytes] = set()

    @property
    def is_voting(self) -> bool:
        return bool(self.in_round)

    def enter(self, state: TagState) -> Block:
        block = state.block
        if block is None or not block.depth or (block.plain and not block.cause):
            return self._begin(state, plain=False)
        if block.plain:
            block.plain = False
            if abort := self.aborts.get(state.id):
                abort.on_plain_block_entered()
        else:
            block.depth += 1
        return block

    def exit(self, state: TagState, block: Block, tag: Tag, error: str | None) -> None:
        block.depth -= 1
        if error is not None and not block.cause:
            self.abort(state, block, tag, f"its block ended with {error}")
        self.review(state)

    def block_for_call(self, state: TagState) -> Block:
        block = state.block
        if block and (block.depth or (block.plain and block.cause)):
            return block
        return self._begin(state, plain=True)

    def add(self, state: TagState, block: Block, request: Request) -> None:
        """Give a call its position. It has a `cause` afterwards if an abort was waiting there."""
        block.requests[request] = None
        block.last_serial = request.serial
        if state.aborting:
            self.aborts[state.id].place(request)
        elif request.peer == ALL:
            block.end = state.count = request.position + 1

    def abort(
        self,
        state: TagState,
        block: Block,
        tag: Tag | None,
        why: str,
        culprit: tuple[int, Cause] | None = None,
    ) -> None:
        self._abort_of(state).begin(block, causes.aborted(self._rank, label(tag), why), culprit)
        self.review(state)

    def on_error_raised(self, state: TagState, block: Block, request: Request) -> None:
        """The program is being given the error of an aborted block."""
        if block.culprit and request.peer == ALL and request.cause is block.culprit[1]:
            block.culprit = None
        if block.plain and block.depth:
            block.depth = 0
            self.review(state)

    def on_vote(self, rank: int, vote: Aborted) -> None:
        state = self._tags.open_id(vote.tag)
        if state is not self._tags.untagged:
            self._abort_of(state).on_vote(rank, vote)
            self.review(state)

    def on_released(self, rank: int, tag_id: bytes) -> None:
        if abort := self.aborts.get(tag_id):
            abort.on_released(rank)
            self.review(abort.state)

    def review_all(self) -> None:
        """Call when a rank has left."""
        for abort in list(self.aborts.values()):
            self.review(abort.state)

    def review(self, state: TagState) -> None:
        """Call when anything about a tag has changed."""
        if state.aborting:
            abort = self.aborts[state.id]
            self._weight -= abort.weight
            abort.advance()
            self._weight += abort.weight
            (self.in_round.add if state.paused else self.in_round.discard)(state.id)
            if abort.is_over:
                state.aborting = False
                del self.aborts[state.id]
            if self._weight > REMEMBERED:
                self._forget_oldest()
        self._tags.tidy(state)
        self._trimmer.review()

    def end(self) -> None:
        """Forget every abort, once nothing is in flight and nothing more may be said."""
        for abort in self.aborts.values():
            abort.state.aborting = False
            if abort.state.paused:
                self._outbox.add(Pause(abort.state.id, False))
        self.aborts.clear()
        self.in_round.clear()

    def _begin(self, state: TagState, plain: bool) -> Block:
        block = state.begin_block(plain, self._outbox.serial)
        if state.aborting or state.id in self.forgotten:
            self._abort_of(state).place(block)
        else:
            state.place_block(block)
        return block

    def _abort_of(self, state: TagState) -> Abort:
        if not state.aborting:
            state.aborting = True
            abort = self.aborts[state.id] = Abort(state, *self._parts)
            if state.id in self.forgotten:
                abort.refusal = self._refusal
        return self.aborts[state.id]

    def _forget_oldest(self) -> None:
        # Two tries each time get past those that are still in use.
        for tag_id, abort in list(islice(self.aborts.items(), 2)):
            if not abort.can_be_forgotten:
                self.aborts.move_to_end(tag_id)
            elif self._weight > REMEMBERED:
                self._weight -= abort.weight
                if tag_id not in self.forgotten:
                    self.forgotten.add(tag_id)
                abort.forget()
                abort.state.aborting = False
                del self.aborts[tag_id]
                self._tags.tidy(abort.state)

    def _refusal(self) -> Cause:
        self.failure = self.failure or causes.forgotten(self._rank, REMEMBERED)
        self._outbox.tick_by(-math.inf)
        return self.failure
