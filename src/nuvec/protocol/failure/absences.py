"""Ending the calls that need a rank that has left, or that cannot be linked.

1. A goodbye ends the sends to that rank, and the collectives that it will take no part in. The
   receives from it end once all that it sent has arrived.
2. A link that cannot be made ends the messages to and from that rank. The group stays healthy.
3. A lost rank may be behind a failed dial or an overdue goodbye, so both wait for a roll call.
"""

import logging
from functools import partial

from nuvec.protocol.aborts.tagging import Tagging
from nuvec.protocol.actions import Log, Outbox
from nuvec.protocol.calls.matching import ANYTHING, Mailbox
from nuvec.protocol.calls.request_table import RequestTable
from nuvec.protocol.calls.requests import ALL
from nuvec.protocol.calls.tags import TagTable
from nuvec.protocol.failure.departures import Departures
from nuvec.protocol.failure.lifecycle import Lifecycle
from nuvec.protocol.failure.roll_call import VERDICT_SECONDS, RollCall
from nuvec.protocol.relay import Relay
from nuvec.wire.notices import Cause, Counts, Goodbye, Left


class Absences:
    def __init__(
        self,
        outbox: Outbox,
        relay: Relay,
        tags: TagTable,
        requests: RequestTable,
        departures: Departures,
        life: Lifecycle,
        tagging: Tagging,
        timeout: float,
    ) -> None:
        self.roll_call = RollCall(outbox, relay, timeout)
        self._rank = relay.rank
        self._outbox, self._members, self._tags = outbox, relay.members, tags
        self._requests, self._departures = requests, departures
        self._life, self._tagging = life, tagging
        self._overdue: dict[int, list[Goodbye]] = {}  # per rank, what does not count yet

    def tick(self, now: float) -> None:
        if self._life.is_listening:
            self.roll_call.tick(now, self._departures.causes.keys() | self._overdue)

    # Ranks that leave

    def on_overdue(self, rank: int, now: float) -> None:
        def release() -> None:
            for notice in self._overdue.pop(rank):
                self.on_goodbye(rank, notice)

        if rank not in self._overdue and rank not in self._departures.final:
            self._overdue[rank] = []
            # Answers go round a silent link, so that gets its time to be noticed in any case.
            self.roll_call.hold(release, range(len(self._members)), now, VERDICT_SECONDS)

    def on_goodbye(self, rank: int, notice: Goodbye) -> None:
        if rank in self._overdue:
            self._overdue[rank].append(notice)
        elif isinstance(notice, Counts):
            self._departures.on_counts(rank, notice)
        elif isinstance(notice, Left):
            self._departures.on_left(rank, notice)
            self._on_departure(rank)
        else:
            self.on_drained(rank)

    def on_drained(self, rank: int) -> None:
        """All that will ever come from a rank has arrived."""
        self._departures.drained.add(rank)
        self._on_departure(rank)

    def _on_departure(self, rank: int) -> None:
        departures, requests = self._departures, self._requests
        if (gone := departures.causes.get(rank)) is None:
            return
        if self._life.error is None:
            self._life.mark_unhealthy(gone)
        self._tagging.review_all()
        for request in reversed(list(requests.transfers.values())):
            cause = gone if request.peer == rank else None
            if request.peer == ALL and (state := requests.state_of(request)):
                cause = departures.obstacle(state, request.position)
            if cause:
                requests.end([request], cause)
        for mailbox in self._mailboxes_of(rank) if rank in departures.drained else ():
            if not mailbox.stopped:
                mailbox.close(gone, stopped=False)
        for state in self._tags.busy.values() if departures.have_cut_the_ring else ():
            for sender, mailbox in state.mailboxes.items():
                if mailbox.waiting and sender not in (*departures.causes, self._rank):
                    self._outbox.need_link(self._members[sender])

    # Ranks that cannot be linked

    def on_no_route(self, peer: int, cause: Cause, now: float) -> None:
        if self._departures.causes:
            self._end_messages(peer, cause)
        elif self._life.is_listening:
            self.roll_call.hold(partial(self._end_messages, peer, cause), [peer], now)

    def _end_messages(self, peer: int, cause: Cause) -> None:
        departures, requests = self._departures, self._requests
        if self._members[peer] in self._outbox.linked:
            return
        # Two ranks that have left cut the ring, so the peer's own goodbye may never have come.
        cause = departures.causes.get(peer) or departures.first or cause
        sends = [request for request in requests.transfers.values() if request.peer == peer]
        for send in sends:
            if send.abandoned:
                text = f"a cancelled {send.describe()} is lost: {cause.what}"
                self._outbox.add(Log(logging.WARNING, text))
        requests.end(sends, cause)
        is_cut = departures.have_cut_the_ring
        for mailbox in self._mailboxes_of(peer):
            lost = [each for each in mailbox.waiting if is_cut or each.expected != ANYTHING]
            requests.end(lost, cause)

    def _mailboxes_of(self, sender: int) -> list[Mailbox]:
        states = self._tags.busy.values()
        return [state.mailboxes[sender] for state in states if sender in state.mailboxes]
