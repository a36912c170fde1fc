"""An operation's life, from its start to its end, with no I/O.

`src/native/core/executor.c` does the same in C. The stream engine adds links to this, and the
engine of a group of one adds none.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from nuvec.arrays.dtypes import DType, NDArray
from nuvec.engines.base import Event, EventKind, Settings
from nuvec.engines.program import Program
from nuvec.engines.stream.operation import StreamOperation
from nuvec.engines.stream.progress import Progress
from nuvec.engines.stream.scheduler import Scheduler
from nuvec.engines.stream.topics import Topics
from nuvec.net import service
from nuvec.net.mending import Mender


class Executor:
    name = "stream"

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.menders: dict[int, Mender] = {}
        self.lock = threading.RLock()  # owns everything here, in subclasses and in operations
        self.scheduler = Scheduler(settings.links)
        self.schedule = self.scheduler.schedule
        self.topics = Topics(settings.links, self.schedule, self.emit, self._fail_link)
        self._events: list[Event] = []
        self._on_events: Callable[[], None] | None = None
        self._stopped = False

    def compile(self, program: Program) -> Program:
        return program

    def template(self, program_at: Callable[[int], Program], counts: range) -> Callable[[int], Any]:
        return program_at

    def allocator(self, shape: tuple[int, ...], dtype: DType) -> Callable[[], NDArray]:
        return partial(np.empty, shape, dtype)

    def enqueue(
        self,
        program: Program,
        serial: int,
        topic: bytes,
        call: bytes,
        note: bytes,
        eager_limit: int,
        buffers: tuple[Any, Any] | None,
        /,
    ) -> StreamOperation:
        operation = StreamOperation(self, Progress(program, note, eager_limit), serial, topic, call)
        if buffers is not None:
            operation.progress.set_buffers(*buffers, supplied=True)
        with self.lock:
            if self._stopped:
                operation.end()
            else:
                self.topics.add(operation)
                self._started(operation)
        return operation

    def pause(self, tag: bytes, paused: bool) -> None:
        with self.lock:
            self.topics.pause(tag, paused)
            if not paused:
                self.pump()

    def discard(self, tag: bytes, peer: int, first: int, last: int) -> None:
        with self.lock:
            self.topics.discard(tag, peer, first, last)

    def unexpected_bytes(self, peer: int) -> int:
        return self.topics.unexpected_bytes[peer]

    def events(self) -> list[Event]:
        with self.lock:
            taken, self._events = self._events, []
            return taken

    def run(self, on_events: Callable[[], None]) -> None:
        with self.lock:
            self._on_events = on_events
            if self._events:
                service.call_soon(self._announce_events)

    async def stop(self) -> None:
        with self.lock:
            self._stopped, self._on_events = True, None
            for operation in self.topics.clear():
                self.scheduler.remove(operation)
                operation.end()

    def emit(self, kind: EventKind, rank: int, number: int = 0, data: bytes = b"") -> None:
        if self._on_events and not self._events:
            service.call_soon(self._announce_events)
        self._events.append(Event(kind, rank, number, data))

    def pump(self) -> None:
        """Move whatever can move. With no links, that is only the operations' own work."""
        while self._work():
            pass

    def drive(self, operation: StreamOperation) -> None:
        """Work on the thread of a caller that is about to wait. Called without the lock."""

    def delegate(self, operation: StreamOperation) -> None:
        """Take over an operation that its caller has stopped driving."""

    def give_back(self, operation: StreamOperation) -> None:
        """Copy whatever the links still need of its buffers."""

    def retire(self, operation: StreamOperation) -> None:
        """End an operation, finished or not."""
        self.scheduler.remove(operation)
        operation.end()
        self.topics.remove(operation)

    def _started(self, operation: StreamOperation) -> None:
        self.pump()

    def _fail_link(self, link: int, error: Exception) -> None:
        raise error

    def _announce_events(self) -> None:
        if on_events := self._on_events:
            on_events()

    def _work(self) -> bool:
        """Give each operation a turn at its own work. Returns whether there may be more."""
        scheduler = self.scheduler
        turns, scheduler.runnable = scheduler.runnable, {}
        for operation in turns:
            progress = operation.progress
            try:
                if operation.active and progress.unfinished and progress.work():
                    scheduler.schedule(operation)
            except MemoryError:
                operation.active = False
                self.emit(EventKind.NO_MEMORY, self.settings.rank)
            if operation.active and not progress.unfinished:
                self.retire(operation)
        return bool(scheduler.runnable)
