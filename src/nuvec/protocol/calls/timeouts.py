"""What becomes of a call whose time is up, or that has waited for long.

1. A receive that has no message, and none arriving, ends. The group stays healthy.
2. A collective or a send is given up, with the names of the ranks that it was waiting for.
3. One that has waited for the group's timeout logs those names, once, and goes on waiting.
4. A send that has waited a second behind messages that nobody receives logs that.
"""

import logging
import math
from collections import Counter

from nuvec.protocol.actions import Log, Outbox
from nuvec.protocol.calls.flow_control import WINDOW
from nuvec.protocol.calls.matching import Receive
from nuvec.protocol.calls.requests import ALL, Request, label
from nuvec.protocol.communicator import Communicator
from nuvec.protocol.failure import causes
from nuvec.wire.notices import Query

# An overdue receive whose message is there is looked at this often, since an abort may void it.
_RECHECK_SECONDS = 1.0
_JAM_SECONDS = 1.0


class Timeouts:
    def __init__(self, outbox: Outbox, patience: float) -> None:
        self._outbox, self._patience = outbox, patience
        self._checked_at = -math.inf  # calls that were slow by then have been logged

    def find_slow(self, communicators: list[Communicator], now: float) -> None:
        for communicator in communicators:
            for send, used in communicator.requests.window.take_jams(now - _JAM_SECONDS):
                self._outbox.add(Log(logging.WARNING, _jam(communicator, send, used)))
            for request in list(communicator.requests.transfers.values()):
                is_new = self._checked_at < request.started + self._patience <= now
                is_new = is_new and not request.is_further_part
                if is_new and not communicator.requests.deadlines.is_surveyed(request):
                    self.on_due(communicator, request, False, now)
        self._checked_at = now

    def on_due(
        self, communicator: Communicator, request: Request, is_arriving: bool, now: float
    ) -> None:
        """`is_arriving` says that the next message for a receive's mailbox is on its way in."""
        requests, deadlines = communicator.requests, communicator.requests.deadlines
        if communicator.life.stopped or not requests.is_live(request):
            deadlines.clear(request)
        elif isinstance(request, Receive):
            _expire(communicator, request, is_arriving and communicator.has_headers, now)
        elif request.peer != ALL:
            self._conclude(communicator, request, [request.peer], now)
        elif deadlines.is_surveyed(request):
            self._conclude(communicator, request, deadlines.end_survey(request), now)
        elif state := requests.state_of(request):
            base, position = communicator.trimmer.base(state.id), request.position - state.origin
            query = Query(communicator.context, request.serial, state.id, base, position)
            communicator.relay.tell_all(query)
            deadlines.begin_survey(request, communicator.rank, now)

    def _conclude(
        self, communicator: Communicator, request: Request, missing: list[int], now: float
    ) -> None:
        rank, name, waited = communicator.rank, communicator.name, now - request.started
        if now >= request.started + request.timeout:
            seconds = min(request.timeout, round(waited, 1))
            cause = causes.late(rank, request.describe(), seconds, missing, name)
            communicator.give_up(request, cause, now)
            return
        whom = f"Not arrived: {causes.list_ranks(missing, name)}."
        why = whom if missing else "Every rank has arrived, so a link may be slow."
        text = f"rank {rank} has waited {waited:.3g} s in {request.describe()}. {why}"
        self._outbox.add(Log(logging.WARNING, text))
        if request.timeout < math.inf:
            communicator.requests.deadlines.set(request, request.started + request.timeout)


def _jam(communicator: Communicator, send: Request, used: int) -> str:
    sizes: Counter[str] = Counter()
    for each in communicator.requests.window.unclaimed.values():
        if each.peer == send.peer:
            sizes["no tag" if each.tag is None else f"tag {label(each.tag)}"] += each.size
    tags = ", ".join(tag for tag, _ in sizes.most_common(3)) + " and more" * (len(sizes) > 3)
    return (
        f"rank {communicator.rank} waits in {send.describe()}, since "
        f"{communicator.name(send.peer)} has not received {used / (1 << 20):.1f} MiB of its "
        f"earlier messages, with {tags}. At most {WINDOW >> 20} MiB are sent ahead: receive "
        "them, or send them in a tagged block and abort that."
    )


def _expire(communicator: Communicator, receive: Receive, is_arriving: bool, now: float) -> None:
    mailbox = receive.mailbox
    if receive not in mailbox.waiting or (is_arriving and next(iter(mailbox.waiting)) is receive):
        communicator.requests.deadlines.set(receive, now + _RECHECK_SECONDS)
    else:
        cause = causes.no_message([receive.peer], communicator.name, receive.timeout)
        communicator.requests.end([receive], cause)
