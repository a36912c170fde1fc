"""A communicator's health, and how it ends.

    OPEN ──close──▶ CLOSING ──flushed──▶ (goodbye) ──▶ ENDED
      └────fail───▶ FAILED ───grace over────────────▶ ENDED

1. Once it is not open, it refuses new calls, and ends the receives that have no message.
2. Closing ends the collectives and blocked sends that somebody waits for, and all behind them. The
   rest is flushed, for at most the group's timeout.
3. Failing ends the sends, and the untagged collectives from the culprit on. Other collectives get a
   short grace, since other ranks may have finished them.
4. A rank that has left makes it unhealthy, but leaves it open.
"""

import enum
import logging
import math
from collections import deque
from collections.abc import Callable

from nuvec.errors import NuvecError
from nuvec.protocol.actions import Alarm, Log, Outbox, Unhealthy
from nuvec.protocol.calls.request_table import RequestTable
from nuvec.protocol.calls.requests import ALL, Request, Signature, Tag, describe
from nuvec.protocol.calls.tags import TagTable
from nuvec.protocol.failure import causes
from nuvec.protocol.failure.departures import Departures
from nuvec.protocol.relay import Relay
from nuvec.wire.notices import Cause, Failed

_REMEMBERED_CALLS = 4
_GRACE = 0.1
_GRACE_BEFORE_CULPRIT = 1.0


class Phase(enum.Enum):
    OPEN = enum.auto()
    CLOSING = enum.auto()
    FAILED = enum.auto()
    ENDED = enum.auto()


class Lifecycle:
    __slots__ = "__dict__", "error"  # The native queue reads slots.

    def __init__(
        self,
        outbox: Outbox,
        relay: Relay,
        tags: TagTable,
        requests: RequestTable,
        departures: Departures,
    ) -> None:
        self.phase = Phase.OPEN
        self.stopped: Cause | None = None  # why it is not open
        self.error: NuvecError | None = None  # that, or that a rank has left
        self.deadline = math.inf  # once it is stopped: for what is in flight, and for the peers
        self.mispaired_from = math.inf  # no untagged collective from here on may return
        self._dropped: dict[bytes, int] = {}  # per tag, the first collective that it gave up then
        self.dropped_tags: set[bytes] = set()  # those of everything that it gave up then
        # What `describe` takes, for the last few collectives and sends.
        self.recent: deque[tuple[Signature, Tag | None, int, int, int]] = deque(
            maxlen=_REMEMBERED_CALLS
        )
        self._outbox, self._relay, self._tags = outbox, relay, tags
        self._requests, self._departures = requests, departures
        self._grace_until = math.inf
        self._culprit = -1
        self._is_overdue = False

    @property
    def is_listening(self) -> bool:
        """Whether what the other ranks say still matters."""
        return self.phase in (Phase.OPEN, Phase.CLOSING)

    def to_error(self, cause: Cause, during: str = "") -> NuvecError:
        recent = () if cause is causes.CLOSED else [describe(*call) for call in self.recent]
        return causes.to_error(cause, during, recent)

    def mark_unhealthy(self, cause: Cause) -> None:
        self.error = self.to_error(cause)
        self._outbox.add(Unhealthy(self._relay.context, cause))

    def close(self, deadline: float) -> None:
        self._departures.begin_leaving()
        self._stop(Phase.CLOSING, causes.CLOSED, deadline)
        window = self._requests.window
        self._give_up(lambda r: not r.abandoned and (r.peer == ALL or window.is_blocked(r)))
        if self._requests.transfers:
            self._departures.say_goodbye(self._tags, self._dropped, final=False)

    def fail(self, cause: Cause, position: int, announce: bool, now: float) -> None:
        """If `position` is not -1, the untagged collective there is the culprit."""
        if announce:
            self._outbox.add(Alarm(Failed(self._relay.context, cause, position)))
        self._stop(Phase.FAILED, cause, now + _GRACE_BEFORE_CULPRIT)
        text = f"the group has failed on rank {self._relay.rank}: {self.error}"
        self._outbox.add(Log(logging.ERROR, text))
        self._grace_until, self._culprit = now + _GRACE, position
        if cause.error == "ConcurrencyError":
            self.mispaired_from = position
        self._give_up(lambda r: r.peer != ALL or (r.tag is None and 0 <= position <= r.position))

    def halt(self, cause: Cause) -> None:
        """End every call at once, and say nothing."""
        if not self.stopped:
            self._stop(Phase.FAILED, cause, -math.inf)
        self.give_up_all()
        self.phase = Phase.ENDED

    def end_grace(self, now: float) -> None:
        if now >= self._grace_until:
            self._grace_until = math.inf
            self._give_up(lambda request: request.tag is not None or self._culprit < 0)

    def give_up_all(self) -> None:
        self._give_up(lambda request: True)

    def give_up_flush(self, now: float) -> None:
        """Its time is up, or the group has failed meanwhile."""
        self._is_overdue, self.deadline = True, now
        self.give_up_all()

    def end(self) -> None:
        self.give_up_all()
        if self.phase is Phase.CLOSING:
            self._departures.say_goodbye(self._tags, self._dropped, True, self._is_overdue)
        else:
            self.deadline = -math.inf
        self.phase = Phase.ENDED

    def _stop(self, phase: Phase, cause: Cause, deadline: float) -> None:
        self.phase, self.stopped, self.deadline = phase, cause, deadline
        self.mark_unhealthy(cause)
        for mailbox in [box for tag in self._tags.busy.values() for box in tag.mailboxes.values()]:
            mailbox.close(cause, stopped=True)
            if mailbox.is_own:
                self._requests.on_starved(mailbox)

    def _give_up(self, is_lost: Callable[[Request], bool]) -> None:
        """End those collectives and sends, and all that are queued behind them."""
        assert self.stopped is not None
        topics, lost = set(), []
        for request in self._requests.transfers.values():
            if request.topic in topics or is_lost(request):
                topics.add(request.topic)
                lost.append(request)
        for request in reversed(lost):
            if state := self._requests.state_of(request):
                self.dropped_tags.add(state.id)
                if request.peer == ALL:
                    self._dropped[state.id] = request.position - state.origin
        self._requests.end(lost, self.stopped)
