"""When each call's time is up, and the survey that finds the ranks which it is waiting for.

1. A collective that is overdue, or has waited for the group's timeout, first asks every rank
   whether it has made that call.
2. A rank that does not answer within a quarter of a second counts as not having arrived.
"""

import heapq
import math

from nuvec.protocol.actions import Outbox
from nuvec.protocol.calls.requests import Request

_SURVEY_SECONDS = 0.25


class Deadlines:
    def __init__(self, outbox: Outbox, size: int) -> None:
        self.watched: dict[int, tuple[float, Request]] = {}  # by serial
        self._outbox, self._size = outbox, size
        self._heap: list[tuple[float, int]] = []  # entries that `watched` does not have are stale
        self.surveys: dict[int, dict[int, bool]] = {}  # by serial: whether each rank has arrived

    @property
    def next(self) -> float:
        return self._heap[0][0] if self._heap else math.inf

    def set(self, request: Request, at: float) -> None:
        self.watched[request.serial] = at, request
        if len(self._heap) > 2 * len(self.watched) + 16:
            self._heap = sorted((at, serial) for serial, (at, _) in self.watched.items())
        else:
            heapq.heappush(self._heap, (at, request.serial))
        self._outbox.tick_by(at)

    def clear(self, request: Request) -> None:
        self.watched.pop(request.serial, None)
        self.surveys.pop(request.serial, None)

    def take_due(self, now: float) -> list[Request]:
        due = []
        while self._heap and self._heap[0][0] <= now:
            at, serial = heapq.heappop(self._heap)
            if serial in self.watched and self.watched[serial][0] == at:
                due.append(self.watched.pop(serial)[1])
        return due

    def is_surveyed(self, request: Request) -> bool:
        return request.serial in self.surveys

    def begin_survey(self, request: Request, rank: int, now: float) -> None:
        """The request is due again when it is over."""
        self.surveys[request.serial] = {}
        self.set(request, now + _SURVEY_SECONDS)
        self.on_answer(request.serial, rank, True, now)

    def on_answer(self, serial: int, rank: int, arrived: bool, now: float) -> None:
        if serial in self.surveys and serial in self.watched:
            self.surveys[serial][rank] = arrived
            if len(self.surveys[serial]) == self._size:
                self.set(self.watched[serial][1], now)

    def end_survey(self, request: Request) -> list[int]:
        """The ranks that have not arrived."""
        arrived = self.surveys.pop(request.serial)
        return [rank for rank in range(self._size) if not arrived.get(rank)]
