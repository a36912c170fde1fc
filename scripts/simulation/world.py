"""The clock, and the links between ranks."""

import heapq
import itertools
import random
from collections.abc import Callable
from typing import Any

_MOST_EVENTS = 200_000  # The longest runs have some 10,000.


class Violation(Exception):
    """A promise was broken."""


class World:
    def __init__(self, seed: int) -> None:
        self.now = 0.0
        self.rng = random.Random(seed)
        self.trace: list[str] | None = None
        self.wakers: dict[int, Waker] = {}
        self._events: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._numbers = itertools.count()

    def at(self, time: float, event: Callable[..., object], *arguments: object) -> None:
        heapq.heappush(self._events, (time, next(self._numbers), event, arguments))

    def after(self, seconds: float, event: Callable[..., object], *arguments: object) -> None:
        self.at(self.now + seconds, event, *arguments)

    def run(self, until: float, is_done: Callable[[], bool] = lambda: False) -> None:
        events = self._events
        while events and events[0][0] <= until and not is_done():
            time, number, event, arguments = heapq.heappop(events)
            if number > _MOST_EVENTS:
                raise Violation("the ranks never fall quiet")
            self.now = max(self.now, time)
            event(*arguments)
        if not is_done():
            self.now = until

    def pace(self) -> float:
        """The longest delay of a link or a thread. A few are far slower than the rest."""
        return self.rng.choice([1e-4, 1e-4, 1e-4, 1e-3, 0.02])

    def waker(self, callback: Callable[[], object], pace: float) -> "Waker":
        waker = Waker(self, next(self._numbers), callback, pace)
        self.wakers[waker.token] = waker
        return waker

    def note(self, rank: int, text: str) -> None:
        if self.trace is not None:
            self.trace.append(f"{self.now * 1000:10.3f} ms  rank {rank}: {text}")


class Waker:
    descriptor = 0

    def __init__(self, world: World, token: int, callback: Callable[[], object], pace: float):
        self.token = token
        self._world, self._callback, self._pace = world, callback, pace

    def wake(self) -> None:
        self._world.after(self._pace * self._world.rng.random(), self._fire)

    def cancel(self) -> None:
        self._world.wakers.pop(self.token, None)

    def _fire(self) -> None:
        if self._world.wakers.pop(self.token, None):
            self._callback()


class Wire:
    """One direction of a connection: late, but in order."""

    def __init__(self, world: World, pace: float) -> None:
        self.is_cut = False
        self._world, self._pace, self._free_at = world, pace, 0.0

    def send(self, deliver: Callable[..., object], *arguments: object) -> None:
        if not self.is_cut:
            world = self._world
            self._free_at = max(self._free_at, world.now + self._pace * world.rng.random())
            world.at(self._free_at, deliver, *arguments)
