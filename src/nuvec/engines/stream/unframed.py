"""MLX's wire, which has no frames: each link serves operations in the order of their starts.

`src/native/core/unframed.c` does the same in C.
"""

from collections import deque
from collections.abc import Callable, Sequence

from nuvec.engines.stream.channel import Channel
from nuvec.engines.stream.link import DataLink
from nuvec.engines.stream.operation import StreamOperation
from nuvec.engines.stream.scheduler import Scheduler
from nuvec.engines.stream.topics import Topics
from nuvec.net.stream import Bytes
from nuvec.wire.frames import Header


class UnframedChannel(Channel):
    """Sends bare payloads, and makes up the header of whatever has to arrive next."""

    def __init__(
        self,
        link: int,
        scheduler: Scheduler,
        topics: Topics,
        on_notice: Callable[[int, Header, bytes], None],
        on_end: Callable[[int], None],
    ) -> None:
        super().__init__(link, scheduler, topics, on_notice, on_end)
        # The operations that still have to use the link, oldest first. A dropped one stays, and
        # blocks the rest: their bytes would be taken for the remainder of its own.
        self.senders: deque[StreamOperation] = deque()
        self.receivers: deque[StreamOperation] = deque()

    @property
    def is_awaited(self) -> bool:
        """Whether an operation is waiting for bytes from this link."""
        return self._header is not None

    @property
    def has_early_input(self) -> bool:
        return self._end > self._start and not self.is_awaited

    @property
    def can_open(self) -> bool:
        return not self.is_awaited and bool(self.receivers) and self.receivers[0].active

    def notice(self, origin: int, number: int, payload: bytes) -> None:
        """MLX's ranks would read a notice as data, so none is sent."""

    def end(self) -> None:
        """MLX has no goodbye."""

    def report_end(self) -> None:
        self._on_end(self.link)

    def open_frame(self) -> bool:
        if not self.can_open:
            return False
        operation = self.receivers[0]
        header = self._header = operation.progress.next_header(self.link)
        self._left = header.length
        self._claim = operation, operation.progress.accept(self.link, header)
        if not operation.progress.expected[self.link]:
            self.receivers.popleft()
        return True

    def release(self) -> None:
        super().release()
        self.senders.clear()
        self.receivers.clear()

    def _add_frame(self, operation: StreamOperation, parts: list[Bytes]) -> int | None:
        if not self.senders or self.senders[0] is not operation:
            return None
        frame = operation.progress.next_frame(self.link, in_order=True)
        if frame is None:
            return None
        move, _, payload = frame
        if self.link not in operation.progress.unsent:
            self.senders.popleft()
            if self.senders:
                self._schedule(self.senders[0])
        parts.append(payload)
        self.in_flight.append((operation, move, len(payload)))
        return len(payload)


def line_up(operation: StreamOperation, channels: Sequence[UnframedChannel]) -> None:
    """Put an operation last in line on each of its links."""
    program = operation.progress.program
    for link in program.sends:
        channels[link].senders.append(operation)
    for link in program.receives:
        channels[link].receivers.append(operation)


class UnframedLink(DataLink):
    """Reads ahead only far enough to notice the end of the link."""

    channel: UnframedChannel

    @property
    def has_work(self) -> bool:
        return super().has_work or (self.channel.can_open and not self.lost)

    def has_ended(self) -> bool:
        return True  # there is no goodbye to wait for

    def resume(self) -> None:
        self.channel.open_frame()
        super().resume()

    def _callers_can_read(self) -> bool:
        return False

    def _is_blocked(self) -> bool:
        return self.channel.has_early_input

    def _read_in_place(self) -> bool:
        self.channel.staged(0)  # an operation may have started that wants what was read ahead
        if super()._read_in_place():
            return True
        self._hooks.pump()
        return False

    async def _reach_end(self) -> None:
        # With no goodbye, the end is a loss only once an operation needs more from the link.
        if not self.channel.is_awaited:
            with self._lock:
                self.channel.report_end()
            while not self.channel.is_awaited:
                await self._reader.wait()
        await super()._reach_end()
