"""One rank of a job: its communicators, its links, and the events that concern them all.

1. A lost rank or link fails the job's communicator, and with it all that were split from it.
2. A communicator ends when nothing of it is in flight and its children have ended, or at its
   deadline. The job's own takes no more links before it says goodbye, since the far end of a
   later one would miss that.
3. The links outlive a split communicator. So each rank lists the tags that it has used when it is
   done with one, and its peers discard what they hold of those once they are done too.
"""

import math
from collections.abc import Iterator, Sequence

from nuvec.protocol.actions import (
    LAST_SERIAL,
    Discard,
    Forget,
    Outbox,
    Release,
    Seal,
    Tell,
)
from nuvec.protocol.calls.requests import Request
from nuvec.protocol.calls.timeouts import Timeouts
from nuvec.protocol.communicator import Communicator, Job
from nuvec.protocol.dispatch import dispatch
from nuvec.protocol.failure import causes
from nuvec.protocol.failure.failure_detector import FailureDetector, Report
from nuvec.protocol.failure.lifecycle import Phase
from nuvec.protocol.split import Split
from nuvec.wire import notices
from nuvec.wire.control import Reason
from nuvec.wire.frames import TAG_BYTES, ProtocolError
from nuvec.wire.notices import MAX_TAGS, Cause

# While a communicator ends, what is in flight is looked at this often: at first, and at the least.
_FIRST_POLL, _LONGEST_POLL = 0.001, 0.02


class Rank:
    """Ranks are numbered as in the job here."""

    communicator_type = Communicator

    def __init__(self, job: Job, linked: set[int], in_a_ring: bool) -> None:
        size = len(job.addresses)
        self.job = job
        self.job_ranks = tuple(range(size))  # with `min_size`, what the launcher calls each rank
        self.outbox = Outbox(linked)
        self.root = self.communicator_type(self.outbox, job, b"", tuple(range(size)))
        self.communicators = {b"": self.root}
        self.detector = FailureDetector(job.rank, size, in_a_ring)
        self.timeouts = Timeouts(self.outbox, job.timeout)
        self.gathering: dict[Split, None] = {}  # the splits in their first part
        self.splits: dict[Split, None] = {}  # between their two parts
        self.give_up_at = math.inf  # closing waits no longer than this, whatever the timeout
        self._parents: dict[bytes, Communicator] = {}  # by the child's context
        self._retired: dict[bytes, list[Discard]] = {}  # per context, for when it has ended here
        self._sealing = self._sealed = False
        self._period = min(job.timeout / 4, 1.0)
        self._sweep_at = -math.inf
        self._poll = 0.0  # the present pause between ticks, while a communicator ends

    def in_job(self, ranks: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.job_ranks[rank] for rank in ranks if 0 <= rank < len(self.job_ranks))

    # From the engine. These raise `ProtocolError`.

    def on_notice(self, sender: int, notice: notices.Notice, now: float) -> None:
        communicator = self.communicators.get(notice.context)
        if isinstance(notice, notices.Retired):
            self._on_retired(sender, notice)
        elif isinstance(notice, notices.Clock) and self.outbox.tracer:
            self.outbox.tracer.on_clock(sender, notice)
        elif isinstance(notice, notices.Pull):
            for each, send in self._find(notice.serial):
                each.requests.window.on_pull(send)
        elif communicator and sender in communicator.relay.rank_of:
            dispatch(communicator, communicator.relay.rank_of[sender], notice, now)
        elif not communicator:
            for split in self.gathering:
                split.on_early_notice(sender, notice)

    def on_report(self, witness: int, suspect: int, data: bytes, now: float) -> None:
        if not Reason.CLOSED <= data[0] <= Reason.ACCUSED:
            raise ProtocolError("a report with no reason")
        detail = data[1:].decode(errors="replace")
        self.detector.on_report(Report(witness, suspect, data[0], detail), now)

    def on_mismatch(self, peer: int, serial: int, their_call: bytes, now: float) -> None:
        for communicator, request in self._find(serial):
            communicator.on_mismatch(request, communicator.relay.rank_of[peer], their_call, now)

    def on_asked(self, peer: int, serial: int) -> None:
        self.outbox.add(Tell(peer, notices.Pull(b"", serial)))

    def on_ended(self, link: int) -> None:
        """Nothing more will come over a link. Its peer has said why, or will be reported."""

    def on_garbled(self, sender: int, error: ProtocolError, now: float) -> None:
        """One of the above has raised."""
        self.root.fail(causes.garbled(sender, self.root.name, error), now)

    def detect(self, now: float, unacknowledged: bool = False) -> None:
        """Call before a tick, and after a batch of events: another rank's decision goes first."""
        if loss := self.detector.decide(now, unacknowledged):
            self.root.fail(causes.lost(loss, self.root.name, self.job.timeout), now)
        elif not self.detector.stopped:
            self.outbox.tick_by(self.detector.decide_at)

    # Links

    def on_link(self, peer: int) -> None:
        self.outbox.linked.add(peer)
        for communicator in self._sharing(peer):
            for abort in communicator.tagging.aborts.values():
                abort.on_link(communicator.relay.rank_of[peer])

    def on_dialled(self, peer: int, problem: Cause | None, now: float) -> None:
        self.outbox.dialling.discard(peer)
        problem = None if peer in self.outbox.linked else problem
        for split in self.splits:
            split.on_dialled(self.outbox, peer, problem)
        for communicator in self._sharing(peer) if problem else ():
            assert problem is not None
            communicator.absences.on_no_route(communicator.relay.rank_of[peer], problem, now)

    @property
    def takes_links(self) -> bool:
        return not self._sealed

    def on_sealed(self) -> None:
        self._sealed = True

    # Splitting

    def on_split(self, split: Split) -> None:
        self.gathering[split] = None

    def on_gathered(self, split: Split, rows: Sequence[Sequence[int]] | None, now: float) -> None:
        """Its first part is over; with no `rows`, unfinished."""
        del self.gathering[split]
        if rows and not (split.confirm.cause or split.parent.life.stopped):
            child = split.on_gathered(self.outbox, self.job, rows)
            self.communicators[child.context] = child
            self._parents[child.context] = split.parent
            self.splits[split] = None
            for sender, notice in split.early:
                if notice.context == child.context:
                    self._on_early_notice(sender, notice, now)
        split.early.clear()

    def _on_early_notice(self, sender: int, notice: notices.Notice, now: float) -> None:
        try:
            self.on_notice(sender, notice, now)
        except ProtocolError as error:
            self.on_garbled(sender, error, now)

    def on_confirmed(self, split: Split, problems: Sequence[str] | None) -> None:
        """Its second part is over; with no `problems`, unfinished."""
        self.splits.pop(split, None)
        if problems is not None:
            split.on_confirmed(problems)
        elif split.child:
            split.child.departures.follow(split.parent.departures)

    # Time

    def needs_sweep(self, now: float) -> bool:
        """Whether the next tick has to know of every transfer that has finished."""
        return now >= self._sweep_at or self._poll > 0

    def take_due(self, now: float) -> list[tuple[Communicator, Request]]:
        """The calls to report on, through `timeouts.on_due`, before the next tick."""
        return [
            (communicator, request)
            for communicator in self.communicators.values()
            for request in communicator.requests.deadlines.take_due(now)
        ]

    def tick(self, now: float) -> None:
        self.outbox.tick_at = math.inf
        if not self.detector.stopped:
            self.outbox.tick_by(self.detector.decide_at)
        if now >= self._sweep_at:
            self._sweep_at = now + self._period
            self.timeouts.find_slow(list(self.communicators.values()), now)
            for communicator in self.communicators.values():
                communicator.retire_tags()
        for communicator in self.communicators.values():
            communicator.tick(now)
        is_ending = self._wind_down(self.root, now)
        self._poll = min(max(self._poll * 1.5, _FIRST_POLL), _LONGEST_POLL) if is_ending else 0
        if self.root.life.phase is not Phase.ENDED:
            deadlines = [each.requests.deadlines.next for each in self.communicators.values()]
            self.outbox.tick_by(min(now + self._poll if is_ending else self._sweep_at, *deadlines))

    # The end

    def close(self, communicator: Communicator, now: float, crashed: bool = False) -> None:
        communicator.close(now, crashed)
        if self._wind_down(communicator, now):
            self._poll = _FIRST_POLL
            self.outbox.tick_by(now + _FIRST_POLL)

    def halt(self, cause: Cause) -> None:
        """End every call with `cause`, and say nothing to anyone."""
        self.detector.stopped = self._sealed = True
        for communicator in self.communicators.values():
            communicator.life.halt(cause)
            communicator.tagging.end()

    def _wind_down(self, communicator: Communicator, now: float) -> bool:
        """End it and its children if their time has come. Returns whether any is still ending."""
        life, children = communicator.life, communicator.children
        is_ending = False
        for child in list(children.values()):
            is_ending |= self._wind_down(child, now)
        if life.phase in (Phase.OPEN, Phase.ENDED):
            return is_ending
        life.end_grace(now)
        is_failed = life.phase is Phase.FAILED
        is_busy = communicator.requests.transfers or (
            communicator.tagging.is_voting and not is_failed
        )
        is_flushed = not children and (not is_busy or now >= min(life.deadline, self.give_up_at))
        if communicator is self.root and not self._sealing and (is_failed or is_flushed):
            self._sealing = True
            self.outbox.add(Seal(wait=not is_failed))
        if not is_flushed or (communicator is self.root and not self._sealed):
            return True
        if is_busy and now >= life.deadline and not is_failed:
            life.give_up_flush(now)
        life.end()
        unsettled = sorted(communicator.tagging.in_round)
        communicator.tagging.end()
        if communicator is self.root:
            self.outbox.add(Release())
        else:
            self._retire(communicator, unsettled)
        return False

    def _retire(self, communicator: Communicator, unsettled: list[bytes]) -> None:
        """A peer may have settled those tags' aborts, and so no longer list their void frames."""
        context = communicator.context
        del self.communicators[context], self._parents.pop(context).children[context]
        for discard in self._retired.pop(context, ()):
            self.outbox.add(discard)
        known = {state.id for state in communicator.tags}
        tags = sorted(known.union(communicator.trimmer.last, communicator.life.dropped_tags))
        for rank in communicator.relay.linked():
            for tag in unsettled:
                self.outbox.add(Discard(tag, communicator.members[rank], 0, LAST_SERIAL))
            for start in range(0, len(tags), MAX_TAGS):
                retired = notices.Retired(context, tags[start : start + MAX_TAGS])
                communicator.relay.tell(rank, retired)
        self.outbox.add(Forget(context))

    def _on_retired(self, sender: int, notice: notices.Retired) -> None:
        if any(len(tag) != TAG_BYTES for tag in notice.tags):
            raise ProtocolError("a tag of the wrong length")
        discards = [Discard(tag, sender, 0, LAST_SERIAL) for tag in notice.tags]
        if notice.context in self.communicators:  # where the messages can still be received
            self._retired.setdefault(notice.context, []).extend(discards)
        else:
            self.outbox.actions += discards

    def _find(self, serial: int) -> Iterator[tuple[Communicator, Request]]:
        for communicator in list(self.communicators.values()):
            if request := communicator.requests.transfers.get(serial):
                yield communicator, request

    def _sharing(self, peer: int) -> list[Communicator]:
        return [each for each in self.communicators.values() if peer in each.relay.rank_of]
