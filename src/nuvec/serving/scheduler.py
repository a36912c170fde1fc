"""Rank 0's choice of each step's batch, and the way back from a step to the callers.

The loop and the model's thread meet here. The loop puts a ticket in the inbox when its turn has
come or it has ended. The thread reads the inbox between steps, and answers with callbacks.
"""

import asyncio
import queue
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

from nuvec.serving.admission import Admission, Ending, Ticket
from nuvec.serving.errors import UnavailableError
from nuvec.serving.packed import Packed
from nuvec.serving.sequence import Sequence, count_emitted, is_finished, take_emitted

MAX_UNREAD = 1024
# A paused stream goes on only from here, so that it does not leave and join at every step.
_RESUME_AT = MAX_UNREAD // 2


class Lineup(NamedTuple):
    """All the sequences that exist, by id. Whatever is in neither list has left."""

    batch: list[int]
    paused: list[int]
    joining: dict[int, list[Packed]]  # the arguments, then the items emitted so far


class Scheduler:
    def __init__(self, admission: Admission, resumes: bool) -> None:
        self._resumes = resumes
        self._admission, self._loop = admission, asyncio.get_running_loop()
        self._inbox: queue.SimpleQueue[Ticket | None] = queue.SimpleQueue()
        self._is_halted = False  # owned by the loop
        # Owned by the thread. The loop reads them only while a step is stuck.
        self._batch: dict[int, Ticket] = {}
        self._paused: dict[int, Ticket] = {}
        self._pausing: set[int] = set()  # after this step
        self._has_changed = False

    # On the loop

    def start(self, ticket: Ticket) -> None:
        ticket.on_end = self._on_end
        self._inbox.put(ticket)

    def halt(self) -> None:
        self._is_halted = True
        self._inbox.put(None)

    def fail(self, numbers: Collection[int], make_error: Callable[[], Exception]) -> None:
        """Those of a step that is still running."""
        self._fail([each for each in self._admission.running if each.number in numbers], make_error)

    def fail_stuck_step(self, make_error: Callable[[], Exception]) -> None:
        """The group is about to be formed again, which no request's state outlives."""
        self._admission.start_with(None)
        self._fail(list(self._batch.values()), make_error)
        lost = "the model was loaded again after a step had failed, so this request's state is gone"
        if not self._resumes:
            self._fail(list(self._paused.values()), partial(UnavailableError, lost))

    def _on_end(self, ticket: Ticket) -> None:
        # The thread reads the inbox in order, so the next request cannot overfill the batch.
        self._inbox.put(ticket)
        self._admission.release(ticket)

    def _fail(self, tickets: list[Ticket], make_error: Callable[[], Exception]) -> None:
        for ticket in tickets:
            ticket.end(Ending(error=make_error()))

    def _deliver(self, news: list[tuple[Ticket, list[Any], Ending | None, bool]]) -> None:
        for ticket, items, ending, pauses in news:
            for item in items:
                ticket.put(item)
            if ending:
                ticket.on_end = ticket.on_end and self._admission.release
                ticket.end(ending)
            elif pauses and not (ticket.has_ended or self._is_halted):
                ticket.on_read = partial(self._resume_if_read, ticket)
                self._admission.pause(ticket)
                self._resume_if_read(ticket)

    def _resume_if_read(self, ticket: Ticket) -> None:
        if ticket.unread <= _RESUME_AT:
            ticket.on_read = None
            self._admission.queue(ticket)

    # In the thread

    def next_lineup(self) -> Lineup | None:
        """Waits until there is a change. `None` means that the group has ended."""
        joining: dict[int, list[Packed]] = {}
        while not (self._inbox.empty() and (self._has_changed or self._batch)):
            if (ticket := self._inbox.get()) is None:
                return None
            number, self._has_changed = ticket.number, True
            was_paused = self._paused.pop(number, None)
            if ticket.has_ended:
                self._batch.pop(number, None)
                joining.pop(number, None)
            else:
                self._batch[number] = ticket
                if not was_paused:
                    joining[number] = [ticket.arguments, *ticket.emitted]
        self._has_changed = False
        return Lineup(sorted(self._batch), list(self._paused), joining)

    def will_change(self, batch: list[Sequence]) -> bool:
        """Whether a line-up follows this step. It also decides which sequences pause."""
        self._pausing = {each.id for each in batch if self._is_full(each)}
        return bool(self._pausing) or not self._inbox.empty() or any(map(is_finished, batch))

    def on_step(self, batch: list[Sequence]) -> None:
        """It has returned on every rank.

        Its items are delivered even if the group has ended since. The next group's `load` runs in
        this thread, so that is done before any of these requests joins again.
        """
        news: list[tuple[Ticket, list[Any], Ending | None, bool]] = []
        for sequence in batch:
            ticket, pauses = self._batch[sequence.id], sequence.id in self._pausing
            items, packed = take_emitted(sequence)
            ticket.items_sent += len(items)
            ticket.emitted += packed
            if not ticket.streams:
                ticket.items += items
                items = []
            ending = Ending(ticket.items) if is_finished(sequence) else None
            if ending or pauses:
                self._has_changed = True
                del self._batch[sequence.id]
                if not ending:
                    self._paused[sequence.id] = ticket
            if items or ending or pauses:
                news.append((ticket, items, ending, pauses))
        if news:
            self._loop.call_soon_threadsafe(self._deliver, news)

    def on_failed_step(self, make_error: Callable[[], Exception]) -> None:
        tickets = list(self._batch.values())
        self._batch, self._has_changed = {}, True
        self._loop.call_soon_threadsafe(self._fail, tickets, make_error)

    def _is_full(self, sequence: Sequence) -> bool:
        ticket = self._batch[sequence.id]
        unread = ticket.items_sent + count_emitted(sequence) - ticket.items_read
        return ticket.streams and unread >= MAX_UNREAD
