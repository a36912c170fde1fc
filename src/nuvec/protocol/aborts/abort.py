"""Giving up a block of one tag on every rank, and nothing but that block.

1. An abort names the *span* of the block's positions. On each rank it ends the block that has
   those positions, or the next to come to them. Blocks before and after it go on.
2. A rank that begins or hears of an abort pauses the tag, and votes in a round (`abort_round.py`).
   The ranks may have made different numbers of collectives in the block, so the span grows to the
   longest. Each vote also lists the serials of the voter's frames that are now void.
3. When the round is over, each rank discards those frames, counts on from the span's end, and lets
   the tag run again. The programs need do nothing for this.
4. Blocks and calls that come during a round get their positions after it, in order. An abort that
   begins during a round waits for the next.
5. Calls that are made in no block cannot show where their run ends. Once aborted, they are refused
   until every rank has *released* the tag: has come to the span, and left its block or been given
   the error. If they were paired with a block, so are the other ranks' new blocks.
6. A message in no block may stand for the aborted block, or come just before it. It raises either
   way, and if a block is entered next, that is taken for the aborted one after all.
7. A round cannot end once a rank has left without voting. The tag is then *cut off*: everything
   after the span is refused for good.
"""

from bisect import insort
from collections import OrderedDict
from collections.abc import Callable
from itertools import takewhile

from msgspec.structs import replace

from nuvec.protocol.aborts import spans
from nuvec.protocol.aborts.abort_round import Rounds
from nuvec.protocol.actions import LAST_SERIAL, Discard, Outbox, Pause
from nuvec.protocol.calls.matching import Receive
from nuvec.protocol.calls.request_table import RequestTable
from nuvec.protocol.calls.requests import ALL, Block, Request
from nuvec.protocol.calls.tags import TagState
from nuvec.protocol.calls.trimming import Trimmer
from nuvec.protocol.failure.departures import Departures
from nuvec.protocol.relay import Relay
from nuvec.wire.notices import Aborted, Cause, Released, Span


class Abort:
    """All that is unsettled about one tag. Follow each event with `advance`."""

    # A rank that is far behind holds many of these.
    __slots__ = (
        "_ahead", "_cut_at", "_cutoff", "_departures", "_hit", "_holdouts", "_in_doubt",
        "_mixed", "_outbox", "_proposals", "_relay", "_requests", "_rounds", "_spans",
        "_trimmer", "_unplaced", "_vote", "refusal", "state", "weight",
    )  # fmt: skip

    def __init__(
        self,
        state: TagState,
        outbox: Outbox,
        relay: Relay,
        requests: RequestTable,
        trimmer: Trimmer,
        departures: Departures,
    ) -> None:
        self.state = state
        # If the tag is forgotten, this gives the error for a block that no abort ends.
        self.refusal: Callable[[], Cause] | None = None
        self.weight = 0  # how many aborts it stood for, after the last `advance`
        self._outbox, self._relay, self._requests = outbox, relay, requests
        self._trimmer, self._departures = trimmer, departures
        self._rounds = Rounds(relay.rank, relay.size)
        self._spans: list[Span] = []  # of the round that is going on
        self._hit: dict[Block, None] = {}  # the blocks in them
        self._vote: Aborted | None = None  # this rank's latest
        self._proposals: list[Block] = []  # aborted here, and waiting for a round
        self._unplaced: OrderedDict[Block | Request, None] = OrderedDict()
        self._ahead: list[Span] = []  # settled, and still to come here, in order
        self._holdouts: set[int] = set()  # the ranks that have not released the tag
        self._mixed: Cause | None = None  # what new blocks raise until then, by rule 5
        self._in_doubt: Cause | None = None  # what the next block raises, by rule 6
        self._cutoff: Span | None = None
        self._cut_at = LAST_SERIAL  # the start of the span that led to it

    @property
    def refuses_plain_calls(self) -> bool:
        block = self.state.block
        return bool(block and block.plain and block.cause)

    @property
    def is_voting(self) -> bool:
        return self.state.paused or not self._rounds.is_idle

    @property
    def is_over(self) -> bool:
        waits = self._relay.rank in self._holdouts or self.refuses_plain_calls or self._mixed
        return not (self.is_voting or waits or self._in_doubt or self._cutoff)

    @property
    def can_be_forgotten(self) -> bool:
        """Not while a block is open, or other ranks wait in a collective before a span."""
        block, count = self.state.block, self.state.count
        if self.is_voting or (block and block.depth and not block.plain):
            return False
        for span in self._ahead:
            if span.start > count:
                return False
            count = max(count, span.end)
        return True

    # Events

    def begin(self, block: Block, cause: Cause, culprit: tuple[int, Cause] | None) -> None:
        """This rank gives up a block."""
        self._pause()
        block.met_abort = block.plain
        if block.placed and not block.unsettled:
            self._proposals.append(block)
        block.unsettled = True
        self._end_block(block, cause, culprit, list(block.requests))

    def on_vote(self, rank: int, vote: Aborted) -> None:
        theirs = [self._trimmer.from_wire(self.state, span, vote.base) for span in vote.spans]
        self._rounds.hear(rank, replace(vote, spans=theirs))
        if not vote.direct:
            self._mixed = self._mixed or (vote.spans[0].cause if vote.mixed else None)
            (self._holdouts.discard if vote.released else self._holdouts.add)(rank)

    def on_released(self, rank: int) -> None:
        self._holdouts.discard(rank)

    def on_plain_block_entered(self) -> None:
        """The aborted plain block has become a real one, before the program was given its error."""
        self._in_doubt = None

    def on_link(self, rank: int) -> None:
        """Where leavers have cut the ring, this link may be the only way that a rank can hear."""
        if self._cutoff and self._vote:
            self._relay.tell(rank, replace(self._vote, direct=True))

    def place(self, entry: Block | Request) -> None:
        """Give a new block or call its position: now, or after the round."""
        if self.state.paused:
            self._unplaced[entry] = None
        else:
            self._place(entry)

    def advance(self) -> None:
        while self._take_part():
            self._settle()
        if self.state.paused and not self._spans:
            self._resume()
        if self._relay.rank in self._holdouts and self._has_released():
            self._holdouts.discard(self._relay.rank)
            self._relay.tell_all(Released(self._relay.context, self.state.id))
        if not self._holdouts:
            self._mixed = None
        block = self.state.block
        if block and self.refuses_plain_calls and not (block.depth or self._holdouts):
            self.state.block, self.state.number = None, 0
        self.weight = len(self._ahead) or int(not (self.state.paused or self.is_over))

    # A round

    def _take_part(self) -> bool:
        """Vote if there is anything new to say. Returns whether a round has just ended."""
        rounds, opens = self._rounds, not self._spans
        heard = [spans.span_of(self._proposals.pop(0))] if opens and self._proposals else []
        is_quiet = False
        if opens and self._departures.final:
            # Two ranks that forget a cut-off tag would otherwise answer each other for ever.
            is_quiet = bool(self.refusal and not heard)
            heard += [span for span in rounds.take_all() if span.start < self._cut_at]
        else:
            heard += rounds.take()
        if opens:
            if not heard:
                return False
            self._pause()
            self._holdouts.update(set(range(self._relay.size)) - rounds.votes.keys())
        merged = spans.merged([*self._spans, *heard])
        if spans.bounds(merged) != spans.bounds(self._spans):
            self._spans = list(map(self._up_to_here, spans.widened(merged, self._placed_blocks())))
            for span in self._spans:
                self._strike(span)
            if not is_quiet:
                self._send_vote(opens)
        if gone := [r for r in self._departures.final if not rounds.agrees(r, self._spans)]:
            self._cut_off(self._departures.causes[min(gone)])
            return True
        return rounds.is_over(self._spans)

    def _placed_blocks(self) -> list[Block]:
        return list(takewhile(lambda block: block.placed, self.state.blocks))

    def _up_to_here(self, span: Span) -> Span:
        """The span with the blocks that this rank has ended at its position, and keeps no more."""
        last = self.state.index - 1
        return (
            replace(span, index=max(span.index, last)) if span.start == self.state.count else span
        )

    def _strike(self, span: Span) -> None:
        """End the blocks in a span."""
        for block in reversed(self._placed_blocks()):
            if spans.covers(span, block):
                self._hit[block] = None
                block.unsettled = True
                if block.plain and block.depth and not block.cause:
                    # A send is no evidence: the aborter may have received it before its block.
                    receives = (call for call in block.requests if isinstance(call, Receive))
                    is_waiting = any(spans.stands_for(span, receive) for receive in receives)
                    is_sure = span.plain or block.end > span.start
                    self._meet(block, span, is_sure or is_waiting, is_sure)
                self._end_block(block, span.cause, span.culprit, list(block.requests))

    def _meet(self, plain: Block, span: Span, stands_for_it: bool, is_sure: bool) -> None:
        """If a plain block does not stand for the span, the call after it is judged afresh."""
        plain.met_abort = stands_for_it
        self._in_doubt = span.cause if stands_for_it and not is_sure else None
        if not stands_for_it and plain is self.state.block:
            plain.depth, self.state.block = 0, None

    def _send_vote(self, opens: bool) -> None:
        relay, state = self._relay, self.state
        released = self._has_released()
        (self._holdouts.discard if released else self._holdouts.add)(relay.rank)
        is_mixed = any(block.met_abort for block in self._hit)
        self._vote = Aborted(
            relay.context,
            state.id,
            self._trimmer.base(state.id),
            [self._trimmer.to_wire(state, span) for span in self._spans],
            [self._void_serials(span) for span in self._spans],
            opens,
            is_mixed and not (self._in_doubt or self._spans[0].plain),
            released,
            relay.linked(),
            direct=False,
        )
        relay.tell_all(self._vote)
        for rank in self._vote.linked:
            relay.tell(rank, replace(self._vote, direct=True))

    def _void_serials(self, span: Span) -> tuple[int, int]:
        """All between the blocks on either side, since one in the span may be forgotten here."""
        first = 0
        for block in self.state.blocks:
            if block in self._hit:
                continue
            if not block.placed or block.start >= span.end:
                return first, block.first_serial - 1
            first = block.last_serial + 1
        return first, self._outbox.serial

    def _cut_off(self, cause: Cause) -> None:
        if self._spans[0].start < self._cut_at:
            self._cut_at = self._spans[0].start
            self._cutoff = Span(self._spans[0].end, LAST_SERIAL, cause)
            self._strike(self._cutoff)
        for rank in self._relay.linked():
            self.on_link(rank)

    def _settle(self) -> None:
        state = self.state
        voids = {rank: vote.void for rank, vote in self._rounds.votes.items()}
        voids[self._relay.rank] = list(map(self._void_serials, self._spans))  # sent to itself
        for rank, void in voids.items():
            for first, last in void:
                if rank != self._relay.rank:
                    self._outbox.add(Discard(state.id, self._relay.members[rank], first, last))
                if mailbox := state.mailboxes.get(rank):
                    mailbox.discard(first, last)
                    if mailbox.is_empty:
                        del state.mailboxes[rank]
        self._rounds.end()
        for span, is_here in [(span, self._has_come_to(span)) for span in self._spans]:
            if is_here:
                state.count = max(state.count, span.end)
            else:
                insort(self._ahead, span, key=lambda span: span.start)
        for block in self._hit:
            block.unsettled = False
            state.prune(block)
        self._spans, self._hit = [], {}
        self._vote = self._vote if self._cutoff else None
        self._proposals = [block for block in self._proposals if block.unsettled]
        while self._unplaced and not self._proposals:
            self._place(self._unplaced.popitem(last=False)[0])

    def _has_come_to(self, span: Span) -> bool:
        """Whether this rank is in the span or past it. If not, a later call will meet it."""
        state, hit = self.state, [block for block in self._hit if spans.covers(span, block)]
        if any(block.met_abort for block in hit):
            return True
        if span.plain:  # A block that has ended does not hide it from a later call.
            is_past = state.count >= span.end and bool(state.placed and not state.placed.plain)
            return is_past or any(block.was_open and not block.plain for block in hit)
        is_past = (state.count, state.index) > (span.start, span.index)
        return is_past or any(not block.plain and block.index >= span.index for block in hit)

    def _has_released(self) -> bool:
        """Whether the program has come to every span, and knows of each abort that it is in."""
        block = self.state.block
        if self._ahead or self._proposals or (block and block.cause and block.depth):
            return False
        return all(map(self._has_come_to, self._spans))

    # Blocks and calls

    def _place(self, entry: Block | Request) -> None:
        state = self.state
        if isinstance(entry, Block):
            state.place_block(entry)
            if not entry.plain and self._meets_abort(entry, None):
                entry.unsettled = False
                state.prune(entry)
            elif entry.cause:
                self._proposals.append(entry)
        elif (block := entry.block) and entry in block.requests:
            entry.position = state.count
            # A message after a block's last collective is still that block's.
            if (entry.peer == ALL or block.plain) and self._meets_abort(block, entry):
                return
            if entry.peer == ALL:
                block.end = state.count = entry.position + 1
                self._in_doubt = None
                if cause := self._departures.obstacle(state, entry.position):
                    self._requests.end([entry], cause)

    def _meets_abort(self, block: Block, call: Request | None) -> bool:
        """End a new block, or the block of a new call, if it has come to a settled span."""
        state, ahead = self.state, self._ahead
        while ahead and call is None and ahead[0].end <= state.count:
            ahead.pop(0)  # It was one of plain calls, which this rank had all finished.
        if self._in_doubt and call is None:
            span, self._in_doubt, block.index = Span(0, 0, self._in_doubt), None, -1
        elif ahead and ahead[0].start <= state.count:
            span = ahead[0]
            is_last = spans.stands_for(span, call) if call else block.index >= span.index
            if is_last:
                state.count = max(state.count, ahead.pop(0).end)
            if call and block.plain:
                self._meet(block, span, is_last, span.plain or call.peer == ALL)
        elif self._cutoff and self._cutoff.start <= state.count:
            span = self._cutoff
        elif self._mixed and self._holdouts and (call is None or block.plain):
            span = Span(state.count, state.count, self._mixed)
        elif self.refusal and (call is None or block.plain):
            span = Span(state.count, state.count, self.refusal())
        else:
            return False
        # What it had sent before the span pairs with calls that the other ranks have kept.
        serial = call.serial if call else 0
        unsent = [r for r in block.requests if isinstance(r, Receive) or r.serial >= serial]
        self._end_block(block, span.cause, span.culprit, unsent)
        return True

    def forget(self) -> None:
        """Count on as the other ranks do. The program must not use the tag again."""
        for span in self._ahead:
            self.state.count = max(self.state.count, span.end)
        self._ahead.clear()
        if self._relay.rank in self._holdouts and not self._cutoff:
            self._relay.tell_all(Released(self._relay.context, self.state.id))
        self.state.block = None
        self.state.blocks = {block: None for block in self.state.blocks if block.requests}

    def _end_block(
        self,
        block: Block,
        cause: Cause,
        culprit: tuple[int, Cause] | None,
        requests: list[Request],
    ) -> None:
        if block.cause is None:
            block.trailing, block.was_open = spans.is_trailing(block), block.depth > 0
            block.cause, block.culprit = cause, culprit
        self._requests.end(requests, block.cause)
        for request in requests:
            if request.peer == ALL and request.cause is block.cause:
                request.cause = block.cause_at(request.position)
        self.state.prune(block)

    def _pause(self) -> None:
        if not self.state.paused:
            self.state.paused = True
            self._outbox.add(Pause(self.state.id, True))
            for mailbox in self.state.mailboxes.values():
                mailbox.paused = True

    def _resume(self) -> None:
        self.state.paused = False
        self._outbox.add(Pause(self.state.id, False))
        for mailbox in self.state.mailboxes.values():
            mailbox.resume()
