"""Holding back an error until it is certain that no lost rank or link is its real cause.

A dial and a flush give up at about the group's timeout, which is also when a silence is noticed.
Whichever came first would decide whom the error names.

1. The ranks in question are asked whether they are alive, and the error waits for their answers.
2. If one is lost, the group fails meanwhile, and that error is raised instead.
3. A rank whose Python cannot run is not lost, and does not answer. So the wait has an end.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from nuvec.protocol.actions import Outbox
from nuvec.protocol.relay import Relay
from nuvec.wire.notices import Base, Query

VERDICT_SECONDS = 1.0  # the most that a loss takes to be named, after the timeout


class _Held(NamedTuple):
    missing: set[int]
    earliest: float
    latest: float
    release: Callable[[], None]


class RollCall:
    def __init__(self, outbox: Outbox, relay: Relay, timeout: float) -> None:
        self._outbox, self._relay, self._timeout = outbox, relay, timeout
        self._held: dict[int, _Held] = {}  # by the serial of its query
        self._serial = 0

    def hold(
        self, release: Callable[[], None], ranks: Iterable[int], now: float, at_least: float = 0
    ) -> None:
        self._serial -= 1
        missing, latest = set(ranks) - {self._relay.rank}, now + self._timeout + VERDICT_SECONDS
        self._held[self._serial] = _Held(missing, now + at_least, latest, release)
        self._relay.tell_all(Query(self._relay.context, self._serial, b"", Base(0, 0, 0), 0))
        self._outbox.tick_by(-math.inf)

    def on_answer(self, rank: int, serial: int) -> None:
        if held := self._held.get(serial):
            held.missing.discard(rank)
            self._outbox.tick_by(-math.inf)

    def tick(self, now: float, gone: Iterable[int]) -> None:
        """`gone` has the ranks that have left, which owe no answer."""
        for serial, held in list(self._held.items()):
            due = held.latest if held.missing.difference(gone) else held.earliest
            if now < due:
                self._outbox.tick_by(due)
            else:
                del self._held[serial]
                held.release()
