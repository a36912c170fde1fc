"""What a session needs of the world, besides an engine."""

import math
import time
from collections.abc import Callable
from typing import Protocol

from nuvec.runtime.waiting import waiters
from nuvec.runtime.waiting.waiters import Waker
from nuvec.wire.notices import Cause

Callback = Callable[[], None]


class Host(Protocol):
    """No method blocks, and each callback comes later, from another thread, unless it says not."""

    patience: float  # the longest that closing may take, whatever the group's timeout

    def now(self) -> float: ...

    def set_timer(self, at: float, callback: Callback) -> None:
        """There is one timer, so this replaces the last."""

    def call_later(self, seconds: float, callback: Callback) -> None: ...

    def waker(self, callback: Callback) -> Waker: ...

    def dial(self, peer: int, callback: Callable[[Cause | None], None]) -> None:
        """Make a link. The callback gets the reason if there is none."""

    def stop_waiting_for_forming(self) -> None:
        """A peer that forms from now on is forming its next group, so no dial waits for it."""

    def is_unacknowledged(self) -> bool:
        """Whether the peers' kernels have yet to confirm what was sent to them."""

    def seal(self, wait: bool, callback: Callback) -> None:
        """Begin no more links; with `wait`, let those under way end. The callback may be direct."""

    def release(self, deadline: Callable[[], float] | None, callback: Callback) -> None:
        """Free everything. With a `deadline`, first end the links in order, and wait until then
        for the peers to confirm. Doing it twice is fine. The callback may be direct.
        """


class LoneHost:
    """For a group of one, which has nobody to wait for, and never needs the service loop."""

    patience = -math.inf
    now = staticmethod(time.monotonic)

    def set_timer(self, at: float, callback: Callback) -> None: ...

    def call_later(self, seconds: float, callback: Callback) -> None:
        callback()

    def waker(self, callback: Callback) -> Waker:
        return waiters.on_service_loop(callback)

    def dial(self, peer: int, callback: Callable[[Cause | None], None]) -> None:
        raise ValueError("a group of one has no peers")

    def stop_waiting_for_forming(self) -> None: ...

    def is_unacknowledged(self) -> bool:
        return False

    def seal(self, wait: bool, callback: Callback) -> None:
        callback()

    def release(self, deadline: Callable[[], float] | None, callback: Callback) -> None:
        callback()
