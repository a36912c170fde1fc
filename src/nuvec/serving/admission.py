"""Which requests rank 0 takes, and when each gets its turn. Owned by the service's loop."""

import asyncio
import contextvars
import heapq
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from nuvec.serving.arguments import Arguments
from nuvec.serving.errors import OverloadedError


class Ending(NamedTuple):
    result: Any = None
    error: Exception | None = None


class Ticket:
    """What a caller shares with whatever runs its request. A thread may read the attributes."""

    def __init__(self, number: int, streams: bool, arguments: Arguments) -> None:
        self.number, self.streams, self.arguments = number, streams, arguments
        self.context = contextvars.copy_context()
        self.has_ended = False
        self.items_read = 0
        self.on_end: Callable[[Ticket], None] | None = None  # set once it has been started
        self.on_read: Callable[[], object] | None = None  # the caller has asked for an item
        self._news: asyncio.Queue[Any] = asyncio.Queue()  # items, then the Ending

    @property
    def unread(self) -> int:
        return self._news.qsize()

    def put(self, item: Any) -> None:
        if not self.has_ended:
            self._news.put_nowait(item)

    async def next(self) -> Any:
        """An item, or the `Ending`."""
        if self.on_read:
            self.on_read()
        news = await self._news.get()
        self.items_read += 1
        if isinstance(news, Ending) and news.error:
            raise news.error
        return news

    def end(self, ending: Ending) -> None:
        self.put(ending)
        on_end, self.on_end, self.on_read, self.has_ended = self.on_end, None, None, True
        if on_end:
            on_end(self)


class Admission:
    """A request that has been started keeps its place until it is released or paused."""

    def __init__(self, limit_name: str, max_running: int, max_waiting: int) -> None:
        self._limit_name, self.max_running = limit_name, max_running
        self._capacity = max_running + max_waiting
        self._numbers = itertools.count()
        self._start: Callable[[Ticket], None] | None = None
        self._queued: dict[int, Ticket] = {}
        self._turns: list[int] = []  # a heap of their numbers, and of some that are gone
        self.tickets: set[Ticket] = set()  # running, queued or paused
        self.running: set[Ticket] = set()
        self.started: set[Ticket] = set()  # running, paused, or queued after a pause
        self._holds = False
        self.idle = asyncio.Event()
        self.idle.set()

    @property
    def waiting(self) -> int:
        return len(self.tickets) - len(self.running)

    def start_with(self, start: Callable[[Ticket], None] | None) -> None:
        """With `None`, requests only queue."""
        self._start, self._holds = start, False
        self._start_queued()

    def hold(self, holds: bool) -> None:
        """While it holds, only requests that have been started before get a turn."""
        self._holds = holds
        self._start_queued()

    def admit(self, streams: bool, arguments: Arguments) -> Ticket:
        if len(self.tickets) >= self._capacity:
            raise OverloadedError(
                f"the service is full, with {len(self.running)} running and {self.waiting} "
                f"waiting. Try again later, or raise {self._limit_name} or max_waiting."
            )
        ticket = Ticket(next(self._numbers), streams, arguments)
        self.tickets.add(ticket)
        self.idle.clear()
        self.queue(ticket)
        return ticket

    def queue(self, ticket: Ticket) -> None:
        """The oldest request goes first, so one that was paused does not start from the back."""
        if len(self._turns) > 2 * len(self._queued):
            self._turns = sorted(self._queued)
        ticket.on_end = ticket.on_end or self.release
        self._queued[ticket.number] = ticket
        heapq.heappush(self._turns, ticket.number)
        self.pause(ticket)

    def pause(self, ticket: Ticket) -> None:
        self.running.discard(ticket)
        self._start_queued()

    def release(self, ticket: Ticket) -> None:
        self.tickets.discard(ticket)
        self.started.discard(ticket)
        self._queued.pop(ticket.number, None)
        if not self.tickets:
            self.idle.set()
        self.pause(ticket)

    def fail_all(self, make_error: Callable[[], Exception]) -> None:
        """And start no more."""
        self._start = None
        self.end_all(make_error)

    def end_all(self, make_error: Callable[[], Exception]) -> None:
        # The newest go first, so that none is started in the place of another.
        for ticket in sorted(self.tickets, key=lambda ticket: -ticket.number):
            if not ticket.has_ended:
                ticket.end(Ending(error=make_error()))

    def _start_queued(self) -> None:
        while self._start and self._queued and len(self.running) < self.max_running:
            ticket = self._queued.get(self._turns[0])
            if ticket and self._holds and ticket not in self.started:
                return
            self._queued.pop(heapq.heappop(self._turns), None)
            if ticket:
                self.running.add(ticket)
                self.started.add(ticket)
                self._start(ticket)
