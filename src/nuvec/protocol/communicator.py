"""One group's calls: their order, and what follows when one goes wrong.

1. A call takes its place when it is made. One that is refused for its arguments still uses up a
   number, so that a refusal on only some ranks shows as a mismatch.
2. A mismatch or a timeout of a collective or a send aborts its block, or with no tag, fails the
   group. On a receive it ends only that receive.
3. Giving up a wait ends a receive. A collective or a send goes on, with no timeout.
4. A group that was split from this one closes and fails with it.

Ranks are numbered as in this communicator; `members` has the job's number for each.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass

from nuvec.arrays.outlines import tell_apart
from nuvec.config import thresholds
from nuvec.errors import NuvecError
from nuvec.protocol.aborts.tagging import Tagging
from nuvec.protocol.actions import Outbox
from nuvec.protocol.calls.matching import ANYTHING, Mailbox, Receive
from nuvec.protocol.calls.request_table import RequestTable
from nuvec.protocol.calls.requests import ALL, Block, Request, Tag, label
from nuvec.protocol.calls.tags import TagState, TagTable
from nuvec.protocol.calls.task_guard import TaskGuard
from nuvec.protocol.calls.trimming import Trimmer
from nuvec.protocol.failure import causes
from nuvec.protocol.failure.absences import Absences
from nuvec.protocol.failure.departures import Departures
from nuvec.protocol.failure.lifecycle import Lifecycle, Phase
from nuvec.protocol.relay import Relay
from nuvec.wire import calls, frames
from nuvec.wire.notices import Cause

REMEMBERED_ARRIVALS = 256


@dataclass(frozen=True)
class Job:
    """What a rank knows of its job from the start."""

    rank: int
    addresses: tuple[str, ...]  # one per rank, for messages; "" if unknown
    timeout: float
    cancels_of: Callable[[object], int]  # see `TaskGuard`


@dataclass(slots=True)
class Totals:
    count: int = 0
    bytes: int = 0
    wait_seconds: float = 0.0


class Communicator:
    eager_limit = thresholds.EAGER_BYTES  # of a collective
    has_headers = True  # so a message shows when it begins to arrive

    def __init__(self, outbox: Outbox, job: Job, context: bytes, members: tuple[int, ...]) -> None:
        self.context, self.members = context, members
        self.rank, self.size = members.index(job.rank), len(members)
        self.children: dict[bytes, Communicator] = {}
        self.relay = Relay(outbox, context, members, self.rank)
        self.tags = TagTable(context)
        self.trimmer = Trimmer(self.tags, self.relay)
        self.requests = RequestTable(outbox, self.relay, self.tags)
        self.departures = Departures(self.relay, self.trimmer, job.addresses)
        self.guard = TaskGuard(job.cancels_of)
        self.life = Lifecycle(outbox, self.relay, self.tags, self.requests, self.departures)
        self.tagging = Tagging(
            outbox, self.relay, self.tags, self.requests, self.trimmer, self.departures
        )
        self.absences = Absences(
            outbox,
            self.relay,
            self.tags,
            self.requests,
            self.departures,
            self.life,
            self.tagging,
            job.timeout,
        )
        self.totals: dict[str, Totals] = defaultdict(Totals)  # per kind of call that succeeded
        self.uncounted: set[Tag] = set()  # the tags whose calls are left out of those
        # The topic, position, start and end of the latest collectives among those.
        self.arrivals: deque[tuple[bytes, int, float, float]] = deque(maxlen=REMEMBERED_ARRIVALS)
        self.late: set[Request] = set()  # see `postpone`
        # Per tag, a call of many parts that is using its disk: its name, its text, and since when.
        self.disk_waits: dict[Tag, tuple[str, str, float]] = {}
        self._outbox, self._job = outbox, job

    def name(self, rank: int) -> str:
        return causes.name([self._job.addresses[member] for member in self.members], rank)

    # Starting. `view` is the block whose view the call came through. A call that cannot start
    # has a `cause` afterwards.

    def start_collective(
        self, request: Request, tag: Tag | None, view: Block | None, task: object, now: float
    ) -> None:
        """With no `task`, it is a further part of the last collective, and has the same number."""
        state = self._begin(request, tag, view, now)
        request.topic, request.number = state.topic, state.number
        if task is None and tag is None:  # The call's first part has used up the number.
            request.number -= 1
        if self.life.error and not request.cause:
            request.cause = self._obstacle(state, now)
        is_guarded = tag is None and task and not request.cause
        if is_guarded and (first := self.guard.admit(request, task)):
            request.cause = causes.overlap(self.rank, first.describe(), request.describe())
            self.fail(request.cause, now, first.position)
        if not request.cause:
            state.number = 0 if tag is not None else request.number + 1
            self._launch(state, request)

    def start_send(self, send: Request, tag: Tag | None, view: Block | None, now: float) -> bool:
        """Returns whether it fits the window. If not, it must wait for an `Allow`."""
        state = self._begin(send, tag, view, now)
        send.topic = self.topic_to(state, send.peer)
        send.cause = send.cause or self.departures.causes.get(send.peer)
        if not send.cause:
            self._launch(state, send)
        return not send.cause and self.admit_send(send)

    def start_send_to_self(
        self, send: Request, tag: Tag | None, view: Block | None, now: float
    ) -> None:
        state = self._begin(send, tag, view, now)
        send.topic = self.topic_to(state, self.rank)
        if send.block and not send.cause:
            self.tagging.add(state, send.block, send)

    def deliver_to_self(self, send: Request, data: object, now: float) -> NuvecError | None:
        """`data` is its copy, or `None` if none could be made. Gives the error to raise, if any."""
        send.cause = self.life.stopped or (send.block.cause if send.block else None)
        if data is not None and not send.cause:
            mailbox = self._mailbox(self.tags.open(send.tag), send)
            mailbox.on_message(send.serial, send.signature.call.decode(), send.size, data)
            self.count(send, now)
            if send.block:
                send.block.balance += 1
                self.requests.window.charge(send)  # Its block is kept until it is received.
        else:
            self.requests.forget(send)
        return self.error_for(send) if send.cause else None

    def topic_to(self, state: TagState, peer: int) -> bytes:
        return frames.message_topic(state.id, self._job.rank, self.members[peer])

    def admit_send(self, send: Request) -> bool:
        self._outbox.need_link(self.members[send.peer])
        if send.block:
            send.block.balance += 1
        return self.requests.window.admit(send)

    def start_receive(
        self, receive: Receive, tag: Tag | None, view: Block | None, now: float
    ) -> None:
        state, sender = self._begin(receive, tag, view, now), receive.peer
        receive.topic = frames.message_topic(state.id, self.members[sender], self._job.rank)
        if receive.block and not receive.cause:
            self.tagging.add(state, receive.block, receive)
        if receive.cause:
            return
        mailbox = receive.mailbox = self._mailbox(state, receive)
        if sender in self.departures.drained:
            mailbox.end = self.departures.causes.get(sender)
        elif sender != self.rank and (
            receive.expected != ANYTHING or self.departures.have_cut_the_ring
        ):
            self._outbox.need_link(self.members[sender])
        mailbox.add(receive)
        if receive.timeout < math.inf:
            self.requests.deadlines.set(receive, now + receive.timeout)

    def skip(self, tag: Tag | None, view: Block | None) -> None:
        """A collective was refused for its arguments."""
        if not (self.life.stopped or (view and view.cause)):
            state = self.tags.open(tag)
            if tag is not None:
                self.tagging.block_for_call(state)
            state.number += 1
            self.tagging.review(state)

    def postpone(self, request: Request, seconds: float) -> None:
        """Treat a call as one that is made only then. Remove it from `late` at that time."""
        self.late.add(request)
        request.started += seconds
        if request.timeout < math.inf:
            self.requests.deadlines.set(request, request.started + request.timeout)

    def enter(self, tag: Tag) -> Block:
        if self.life.stopped:
            return Block(False, 1, 0)
        return self.tagging.enter(self.tags.open(tag))

    def exit(self, tag: Tag, block: Block, error: str | None) -> None:
        if not self.life.stopped:
            self.tagging.exit(self.tags.open(tag), block, tag, error)

    def _begin(self, request: Request, tag: Tag | None, view: Block | None, now: float) -> TagState:
        request.tag, request.block, request.started, request.number = tag, None, now, 0
        request.cause = self.life.stopped
        state = self.tags.untagged if tag is None else self.tags.open(tag)
        if tag is not None and not request.cause:
            block = view if view and view.cause else self.tagging.block_for_call(state)
            request.block = block
            if block.cause:
                request.cause = block.cause_at(block.end) if request.peer == ALL else block.cause
        request.position = state.count
        request.serial = self._outbox.serial = self._outbox.serial + 1
        return state

    def _launch(self, state: TagState, request: Request) -> None:
        self.requests.transfers[request.serial] = request
        if request.timeout < math.inf:
            self.requests.deadlines.set(request, request.started + request.timeout)
        if request.block:
            self.tagging.add(state, request.block, request)
        elif request.peer == ALL:
            state.count += 1
        if not (request.is_further_part or request.tag in self.uncounted):
            self.life.recent.append(
                (request.signature, request.tag, request.number, request.position, request.peer)
            )

    def _mailbox(self, state: TagState, receive: Request) -> Mailbox:
        mailbox = state.mailboxes.get(receive.peer)
        if mailbox is None:
            mailbox = Mailbox(self._outbox, receive.topic, state.paused, receive.peer == self.rank)
            state.mailboxes[receive.peer] = mailbox
        return mailbox

    def _obstacle(self, state: TagState, now: float) -> Cause | None:
        return self.departures.obstacle(state, state.count)

    # Ending

    def on_returned(self, request: Request, complete: bool) -> NuvecError | None:
        """The wait for a collective or a send is over. Gives the error to raise, if any."""
        self.requests.on_finished(request)
        if request.tag is not None:
            self.trimmer.review()
        elif request.peer == ALL:
            self.guard.awaited.pop(request, None)
            complete = complete and request.position < self.life.mispaired_from
        return None if complete else self.error_for(request)

    def count(self, request: Request, now: float) -> None:
        if tracer := self._outbox.tracer:
            tracer.on_returned(self.context, request, now)
        if request.tag in self.uncounted:
            return
        totals = self.totals[request.signature.name]
        totals.count += 1
        totals.bytes += request.size
        totals.wait_seconds += now - request.started
        if request.peer == ALL:
            self.arrivals.append((request.topic, request.position, request.started, now))

    def on_abandoned(self, request: Request, flush: bool = True) -> None:
        """Nobody waits for it any more. With `flush`, closing the group waits for it."""
        if (tracer := self._outbox.tracer) and not request.cause:
            tracer.on_ended(self.context, request, "cancelled")
        request.abandoned, request.timeout = flush, math.inf
        self.guard.awaited.pop(request, None)
        self.requests.deadlines.clear(request)
        if isinstance(request, Receive):
            self.requests.withdraw(request)
            self._unclaim(request)

    def claim(self, receive: Receive) -> bool:
        """Give a receive its message, if it is in. Returns whether the receive has ended."""
        if receive.cause is not None or receive.message is not None:
            return True
        mailbox = receive.mailbox
        if (message := mailbox.claim(receive)) is None:
            while wrong := mailbox.match(receive):
                self.requests.end(wrong[:1], self._wrong_kind(wrong[0], wrong[1].description))
            message = mailbox.claim(receive)
        if message is not None:
            receive.message, receive.size = message, message.size
            if receive.block:
                receive.block.balance -= 1
            if receive.peer == self.rank:
                self.requests.on_credit(self.rank, [message.serial])
            elif not self.life.stopped:
                self._acknowledge(receive.peer, message.serial, message.size)
            if receive.block or receive.timeout < math.inf:
                self.requests.forget(receive)
        return message is not None or receive.cause is not None

    def _unclaim(self, receive: Receive) -> None:
        """If a cancelled receive had already claimed its message, that is the next one's."""
        block, message, receive.message = receive.block, receive.message, None
        if message and not (self.life.stopped or (block and block.cause)):
            self._mailbox(self.tags.open(receive.tag), receive).put_back(message)
            if block:
                block.balance += 1

    def error_for(self, request: Request) -> NuvecError:
        """The error that a call is about to raise."""
        if self.tagging.failure and not self.life.stopped:
            self.fail(self.tagging.failure, request.started)
        if state := self.requests.state_of(request):
            if request.block and request.block.cause and not self.life.stopped:
                self.tagging.on_error_raised(state, request.block, request)
            self.tags.tidy(state)
        cause = request.cause or self.life.stopped or causes.CLOSED
        if tracer := self._outbox.tracer:
            tracer.on_ended(self.context, request, cause.error)
        return self.life.to_error(cause, request.describe())

    def _wrong_kind(self, receive: Receive, sent: str) -> Cause:
        name = receive.signature.name
        return causes.wrong_kind(receive.peer, sent, self.rank, name, receive.expected)

    def _acknowledge(self, sender: int, serial: int, size: int) -> None:
        self.requests.window.on_received(sender, serial, size)

    # Trouble

    def on_mismatch(self, request: Request, peer: int, their_call: bytes, now: float) -> None:
        number, theirs = calls.unpack(their_call)
        (ours, theirs), advice = tell_apart(request.signature.call.decode(), theirs), ""
        if number != request.number:
            word = "as its call #{}" if request.tag is None else "after {} refused calls"
            ours += f", {word.format(request.number)}"
            theirs += f", {word.format(number)}"
            advice = "A call that is refused for its arguments still uses up its number."
        sides = request.explain_mismatch() or {self.rank: ours, peer: theirs}
        self.disagree(request, sides, now, advice)

    def disagree(
        self, request: Request, sides: dict[int, str], now: float, advice: str = ""
    ) -> None:
        """The ranks made different calls. `sides` has some of them, by rank."""
        operation = f"operation #{request.number}"
        if request.tag is not None:
            operation = f"operation #{request.position} of tag {label(request.tag)}"
        self.give_up(request, causes.mismatch(operation, sides, advice), now, shared=True)

    def give_up(self, request: Request, cause: Cause, now: float, shared: bool = False) -> None:
        """A collective or a send cannot go on, so neither can its block, or with none, the group.

        If `shared`, the same tagged call raises `cause` on the other ranks too.
        """
        block = request.block
        if self.life.stopped:
            self.life.give_up_all()
        elif block is None:
            self.fail(cause, now, request.position if request.peer == ALL else -1)
        elif not block.cause or self.requests.is_live(request):
            state = self.tags.open(request.tag)
            culprit = (request.position, cause) if shared else None
            self.tagging.abort(state, block, request.tag, " ".join(cause.what.split()), culprit)
        request.cause = cause

    def fail(self, cause: Cause, now: float, position: int = -1, announce: bool = True) -> None:
        """Fail on every rank; if `position` is given, from that untagged collective on."""
        if self.life.phase is Phase.OPEN:
            self.life.fail(cause, position, announce, now)
            self._outbox.tick_by(now)
        elif self.life.stopped is causes.CLOSED:
            self.life.give_up_flush(now)
        for child in self.children.values():
            child.fail(cause if self.context else causes.inherited(cause), now, announce=False)

    def retire_tags(self) -> None:
        if self.tags.in_use and not self.life.stopped:
            self.tags.retire()
            self.trimmer.review()

    def tick(self, now: float) -> None:
        if self.tagging.failure and not self.life.stopped:
            self.fail(self.tagging.failure, now)
        self.absences.tick(now)

    def close(self, now: float, crashed: bool = False) -> None:
        for child in self.children.values():
            child.departures.follow(self.departures)
            child.close(now, crashed)
        if self.life.phase is Phase.OPEN:
            if crashed:
                self.departures.crashed.add(self.rank)
            self.life.close(now + self._job.timeout)
