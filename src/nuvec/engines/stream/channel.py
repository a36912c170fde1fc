"""One data link's frames, in and out, with no I/O.

`src/native/core/send.c` and `receive.c` do the same in C.
"""

from collections.abc import Callable

from nuvec.engines.stream.operation import StreamOperation
from nuvec.engines.stream.scheduler import Scheduler
from nuvec.engines.stream.topics import Claim, Frame, Topics
from nuvec.net.stream import Bytes
from nuvec.wire import frames
from nuvec.wire.frames import HEADER, MAX_PAYLOAD, Header, Kind

# Enough to take a small frame in one read, and little enough to copy when a large one follows.
_READ_AHEAD = 68 << 10
_BATCH_PARTS = 64


class Channel:
    def __init__(
        self,
        link: int,
        scheduler: Scheduler,
        topics: Topics,
        on_notice: Callable[[int, Header, bytes], None],
        on_end: Callable[[int], None],
    ) -> None:
        self.link = link
        self.sent_end = False
        self.received_end = False
        self._schedule, self._ready = scheduler.schedule, scheduler.ready[link]
        self._topics = topics
        self._on_notice, self._on_end = on_notice, on_end
        self._urgent: list[bytes] = []  # whole frames that belong to no operation
        self.in_flight: list[tuple[StreamOperation, int, int]] = []  # with move and length
        self._staging = memoryview(bytearray())
        self._start = self._end = 0  # of what is staged
        self._header: Header | None = None  # of the frame being read
        self._call = b""
        self._claim: Claim | None = None
        self._left = 0  # of its payload

    # Sending

    @property
    def has_output(self) -> bool:
        return bool(self._urgent or self._ready)

    def notice(self, origin: int, number: int, payload: bytes) -> None:
        if not self.sent_end:
            header = HEADER.pack(b"", number, 0, origin, len(payload), 0, Kind.NOTICE, 0)
            self._urgent.append(header + payload)

    def end(self) -> None:
        if not self.sent_end:
            self.sent_end = True
            self._urgent.append(HEADER.pack(b"", 0, 0, 0, 0, 0, Kind.END, 0))

    def next_batch(self) -> list[Bytes]:
        """What to write now. It points into the operations' buffers; call `written` after it."""
        parts: list[Bytes] = [b"".join(self._urgent)] if self._urgent else []
        self._urgent.clear()
        ready = self._ready
        if self.sent_end:
            ready.clear()
        room = MAX_PAYLOAD
        while ready and room > 0 and len(parts) < _BATCH_PARTS:
            operation, _ = ready.popitem(last=False)
            length = self._add_frame(operation, parts) if operation.active else None
            if length is not None:
                room -= length
                if self.link in operation.progress.unsent:
                    ready[operation] = None
        return parts

    def written(self) -> None:
        for operation, move, length in self.in_flight:
            if not operation.done:
                operation.progress.advance(move, length)
                self._schedule(operation)
        self.in_flight.clear()

    def _add_frame(self, operation: StreamOperation, parts: list[Bytes]) -> int | None:
        """Append the operation's next frame, if one is ready. Returns its payload's length."""
        progress = operation.progress
        first = self.link not in progress.bytes_sent
        frame = progress.next_frame(self.link, in_order=False)
        if frame is None:
            return None
        move, total, payload = frame
        call = operation.call if first else b""
        flags = frames.ASKS if first and not progress.eager_limit else 0
        label = progress.program.labels[move]
        fields = (total, operation.serial, label, len(payload), len(call), Kind.DATA, flags)
        parts += (HEADER.pack(operation.topic, *fields) + call, payload)
        self.in_flight.append((operation, move, len(payload)))
        return len(payload)

    # Receiving

    def destination(self) -> memoryview | None:
        """Where the next bytes may be read to directly. Say how many with `received_in_place`."""
        if self._claim is None:
            return None
        operation, move = self._claim
        place = operation.progress.destination(move, self._left)
        if place is None:
            return None
        staged = self._end - self._start
        place[:staged] = self._staging[self._start : self._end]
        self._start = self._end
        if staged:
            self.received_in_place(staged)
        return place[staged:]

    def received_in_place(self, count: int) -> None:
        assert self._claim is not None
        operation, move = self._claim
        operation.progress.advance(move, count)
        self._schedule(operation)
        self._left -= count
        if not self._left:
            self._next_frame()

    def space(self) -> memoryview:
        """Where else to read to. Say how many bytes with `staged`."""
        if not self._staging:
            self._staging = memoryview(bytearray(MAX_PAYLOAD + _READ_AHEAD))
        size = self._end - self._start
        if self._start:
            self._staging[:size] = self._staging[self._start : self._end]
            self._start, self._end = 0, size
        return self._staging[size : max(self._left + HEADER.size, size + _READ_AHEAD)]

    def staged(self, count: int) -> None:
        """Handle every whole frame. Raises `ProtocolError`."""
        self._end += count
        while not self.received_end and (self._header or self.open_frame()):
            if self._end - self._start < self._left:
                return
            assert self._header is not None
            payload = self._staging[self._start : self._start + self._left]
            self._start += self._left
            self._handle(self._header, payload)
            self._next_frame()

    def release(self) -> None:
        self._staging, self._claim = memoryview(bytearray()), None
        self.in_flight.clear()

    def open_frame(self) -> bool:
        """Read the next header, and decide where its payload goes. Returns whether it could."""
        if self._end - self._start < HEADER.size:
            return False
        body = self._start + HEADER.size
        header = frames.parse(self._staging[self._start : body])
        if self._end < body + header.call_length:
            return False
        self._start = body + header.call_length
        self._header, self._left = header, header.length
        self._call = bytes(self._staging[body : self._start])
        if header.kind == Kind.DATA:
            self._claim = self._topics.claim(self.link, header, self._call)
        return True

    def _handle(self, header: Header, payload: memoryview) -> None:
        if header.kind == Kind.NOTICE:
            self._on_notice(self.link, header, bytes(payload))
        elif header.kind == Kind.END:
            self.received_end = True
            self.end()
            self._on_end(self.link)
        else:
            # Its operation may have started while the payload was arriving.
            claim = self._claim or self._topics.claim(self.link, header, self._call)
            if claim is None:
                self._topics.keep_unexpected(self.link, Frame(header, self._call, bytes(payload)))
            elif not claim[0].done:
                claim[0].progress.deliver(claim[1], payload)
                self._schedule(claim[0])

    def _next_frame(self) -> None:
        self._header, self._claim, self._left = None, None, 0
