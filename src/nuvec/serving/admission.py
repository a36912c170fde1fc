"""Which requests rank 0 takes, and when each gets its turn. Owned by the service's loop."""

import asyncio
import contextvars
import heapq
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from nuvec.serving.errors import OverBudgetError, OverloadedError
from nuvec.serving.packed import Packed

MOST_FAILURES = 3


class Ending(NamedTuple):
    result: Any = None
    error: Exception | None = None


class Ticket:
    """What a caller shares with whatever runs its request. A thread may read the attributes."""

    def __init__(self, number: int, streams: bool, arguments: Packed, cost: float) -> None:
        self.number, self.streams, self.arguments, self.cost = number, streams, arguments, cost
        self.failures = 0  # of the group, while this was running
        self.context = contextvars.copy_context()
        self.has_ended = False
        self.items_read = 0
        self.on_end: Callable[[Ticket], None] | None = None  # set once it has been started
        self.on_read: Callable[[], object] | None = None  # the caller has asked for an item
        self._news: asyncio.Queue[Any] = asyncio.Queue()  # items, then the Ending
        # Owned by the thread of a `BatchService`
        self.items: list[Any] = []  # of a call, which gets them all at its end
        self.items_sent = 0  # of a stream
        self.emitted: list[Packed] = []  # with `resume`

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
    """A request that has been started keeps its place until it is released or paused.

    It keeps its share of the budget until it is released, since a paused one still has its state.
    """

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
        self._budget, self._spent = math.inf, 0.0  # by those that have been started
        self.idle = asyncio.Event()
        self.idle.set()

    @property
    def waiting(self) -> int:
        return len(self.tickets) - len(self.running)

    def start_with(self, start: Callable[[Ticket], None] | None) -> None:
        """With `None`, requests only queue."""
        self._start, self._holds = start, False
        self._start_queued()

    def set_budget(self, budget: float) -> None:
        self._budget = budget
        for ticket in [each for each in self.tickets if each.cost > budget]:
            ticket.end(Ending(error=self._over_budget(ticket.cost)))

    def start_over(self) -> None:
        """The group has ended, and with it all state. What is left queues for the next."""
        started, self.started, self._spent, self._start = self.started, set(), 0.0, None
        for ticket in started:
            ticket.on_end = ticket.on_read = None
            self.queue(ticket)

    def count_failure(self, make_error: Callable[[], Exception]) -> None:
        """A request that has been in too many may be their cause, so it ends."""
        self._start = None
        for ticket in list(self.started):
            ticket.failures += 1
            if ticket.failures >= MOST_FAILURES:
                ticket.end(Ending(error=make_error()))

    def hold(self, holds: bool) -> None:
        """While it holds, only requests that have been started before get a turn."""
        self._holds = holds
        self._start_queued()

    def admit(self, streams: bool, arguments: Packed, cost: float) -> Ticket:
        if cost > self._budget:
            raise self._over_budget(cost)
        if len(self.tickets) >= self._capacity:
            raise OverloadedError(
                f"the service is full, with {len(self.running)} running and {self.waiting} "
                f"waiting. Try again later, or raise {self._limit_name} or max_waiting."
            )
        ticket = Ticket(next(self._numbers), streams, arguments, cost)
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
        if ticket in self.started:
            self.started.remove(ticket)
            self._spent = self._spent - ticket.cost if self.started else 0.0  # No rounding stays.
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

    def _over_budget(self, cost: float) -> OverBudgetError:
        return OverBudgetError(
            f"this request costs {cost:,}, and the service's whole budget is {self._budget:,}"
        )

    def _start_queued(self) -> None:
        while self._start and self._queued and len(self.running) < self.max_running:
            ticket = self._queued.get(self._turns[0])
            if ticket and ticket not in self.started:
                if self._holds or self._spent + ticket.cost > self._budget:
                    return
                self._spent += ticket.cost
            self._queued.pop(heapq.heappop(self._turns), None)
            if ticket:
                self.running.add(ticket)
                self.started.add(ticket)
                self._start(ticket)
