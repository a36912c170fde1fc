"""One byte stream over whichever of a link's wires work: the I/O for a `Schedule`.

A connection that ends is no error here. The heartbeat decides when the link is lost.
`src/native/transport/wires.c` is the same in C.
"""

import bisect
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from operator import itemgetter

from nuvec.net import service
from nuvec.net.mending import WireReport, WireState
from nuvec.net.stream import Bytes, Stream, Watch
from nuvec.wire import pieces
from nuvec.wire.frames import MAX_PAYLOAD
from nuvec.wire.pieces import HEADER, PROBE
from nuvec.wire.schedule import Schedule

_SILENT_SECONDS = 1.0
_READ_AHEAD = 68 << 10
_READ_AHEAD_IN_BULK = 512  # a large piece is usually followed by another
_COPIED = 68 << 10  # a batch up to this size is copied at once
_MAX_PARTS = 64
_QUIET_AFTER, _QUIET_TURN = 16, 16  # in looks at a wire


class _Wire:
    """One connection of a wire, or the lack of one."""

    def __init__(self, stream: Stream | None, bytes_sent: int, bytes_received: int) -> None:
        self.stream = stream
        self.bytes_sent, self.bytes_received = bytes_sent, bytes_received
        # One that has refused a write is down, but is still read to its end.
        self.state = WireState.UP if stream else WireState.DOWN
        self.silence = 0.0
        # What is unwritten of the piece that is going out: of its header, and of the stream.
        self.head, self.out_position, self.out_left = b"", 0, 0
        self.staging = memoryview(bytearray(_READ_AHEAD if stream else 0))
        self.start = self.end = 0  # of what is staged
        self.position = self.left = 0  # of what is unread of the piece that is coming in
        self.last_length = 0
        self.arrived, self.arrived_at = 0, 0.0
        self.unanswered_pieces = self.unanswered_bytes = 0
        self.owes_receipt = False
        self.empty_looks = 0  # in a row


class Wires:
    """`lock` owns it. Methods that are not coroutines need it held, and may raise `ProtocolError`,
    or `ssl.SSLError` for a record that has been tampered with.
    """

    def __init__(self, count: int, lock: threading.RLock, on_news: Callable[[], None]) -> None:
        """`on_news` says that a wire has ended, fallen silent or spoken again."""
        self.sent = 0  # with what no wire can take, so that the peer's heartbeat sees the stall
        self.received = 0
        self.borrows = False  # it may still need memory that `send` was shown
        self.muted = False
        self._lock, self._on_news = lock, on_news
        self._wires = [_Wire(None, 0, 0) for _ in range(count)]
        self._schedule = Schedule(count)
        self._kept: deque[tuple[int, Bytes]] = deque()  # what is not confirmed, by position
        self._copied = 0  # nothing before this position is borrowed
        # Memory for copies, by their ends. Fresh pages would cost more than the copying.
        self._blocks: deque[tuple[int, memoryview]] = deque()
        self._spare: list[memoryview] = []
        self._is_written = True
        self._early = pieces.EarlyBytes()
        self._told = 0  # how much of the peer's stream it has been sent a receipt for
        self._receipt_bytes = pieces.RECEIPT_BYTES if count > 1 else pieces.RECEIPT_BYTES_ALONE
        self._has_own_output = False
        self._current = 0  # the wire that is read first
        self._latest = 0  # the last that had the stream's next bytes
        self._readable, self._writable = Watch(writing=False), Watch(writing=True)

    def set(self, index: int, stream: Stream | None) -> None:
        """Give a wire a new connection, or none. Only on the service loop."""
        old = self._wires[index]
        self._wires[index] = _Wire(stream, old.bytes_sent, old.bytes_received)
        self._schedule.reset(index, stream is not None)
        self.wake()

    def report(self, index: int) -> WireReport:
        wire, path = self._wires[index], self._schedule.paths[index]
        round_trip = path.round_trip if path.round_trip < float("inf") else 0.0
        rate = path.rate * path.has_rate
        return WireReport(wire.state, rate, round_trip, wire.bytes_sent, wire.bytes_received)

    @property
    def is_quiet(self) -> bool:
        return all(wire.state is not WireState.UP for wire in self._wires)

    def tick(self, elapsed: float) -> None:
        self._schedule.tick(time.monotonic())
        self._forget_confirmed()
        del self._spare[: len(self._spare) // 4 + 1]
        for wire in self._wires:
            wire.owes_receipt = True
            wire.silence += elapsed
            if wire.silence > _SILENT_SECONDS and wire.state is WireState.UP:
                wire.state = WireState.SILENT
                self._on_news()
        # A wire that always has more must not keep the others from being read.
        self._current = (self._current + 1) % len(self._wires)
        self._flush_own()

    def is_confirmed(self) -> bool:
        """Whether closing would lose nothing. Only once the peer's stream has ended."""
        self.look_at_all()
        self.receive_nowait(memoryview(bytearray(1)))
        if self._told != self.received:
            for wire in self._wires:
                wire.owes_receipt = True
            self._flush_own()
        is_down = all(wire.state is WireState.DOWN for wire in self._wires)
        return is_down or self._schedule.confirmed == self.sent

    def wake(self) -> None:
        """Have both tasks look again. Only on the service loop."""
        self._readable.wake()
        self._writable.wake()

    def release(self) -> None:
        self._kept.clear()
        self._blocks.clear()
        self._spare.clear()
        self._early = pieces.EarlyBytes()
        self._wires = [_Wire(None, each.bytes_sent, each.bytes_received) for each in self._wires]

    # Sending

    def send(self, parts: list[Bytes]) -> bool:
        """Add to the stream. Returns what `flush` does."""
        schedule, kept = self._schedule, self._kept
        self._forget_confirmed()
        start, size = self.sent, sum(map(len, parts))
        if size <= _COPIED:
            parts = [b"".join(parts)]
        else:
            self.borrows = True
        for part in parts:
            kept.append((self.sent, part))
            self.sent += len(part)
        now = time.monotonic()
        piece = schedule.choose(self.sent, now)
        if piece is None or piece[1:] != (start, size) or schedule.repeats or not self._is_written:
            return self.flush()
        # The usual case: it is one piece, and nothing else is waiting.
        wire = self._wires[piece[0]]
        if wire.head or wire.out_left:
            return self.flush()
        schedule.commit(*piece, now)
        self._begin(wire, start, size, parts)
        self._is_written = not wire.out_left
        return self._is_written

    def keep_copies(self) -> None:
        """Stop borrowing."""
        self._forget_confirmed()
        kept, borrowed = self._kept, []
        while kept and kept[-1][0] >= self._copied:
            borrowed.append(kept.pop())
        kept += [(at, self._copy(at, part)) for at, part in reversed(borrowed)]
        self._copied, self.borrows = self.sent, False

    def _copy(self, position: int, part: Bytes) -> Bytes:
        if not _COPIED < len(part) <= MAX_PAYLOAD:
            return bytes(part)
        block = self._spare.pop() if self._spare else memoryview(bytearray(MAX_PAYLOAD))
        block[: len(part)] = part
        self._blocks.append((position + len(part), block))
        return block[: len(part)]

    def _forget_confirmed(self) -> None:
        kept, confirmed = self._kept, self._schedule.confirmed
        while kept and kept[0][0] + len(kept[0][1]) <= confirmed:
            kept.popleft()
        while self._blocks and self._blocks[0][0] <= confirmed:
            self._spare.append(self._blocks.popleft()[1])

    def flush(self) -> bool:
        """Write what can go now. Returns whether each byte has been written to some wire."""
        if self.muted:
            return False
        schedule, wires, now = self._schedule, self._wires, time.monotonic()
        self._has_own_output = False
        for wire in wires:
            if wire.head or wire.out_left:
                self._write(wire)
        while schedule.repeats or schedule.assigned < self.sent:
            piece = schedule.choose(self.sent, now)
            if piece is None or wires[piece[0]].head or wires[piece[0]].out_left:
                break
            schedule.commit(*piece, now)
            self._begin(wires[piece[0]], piece[1], piece[2])
        is_written = schedule.assigned == self.sent
        for index, wire in enumerate(wires):
            if wire.head or wire.out_left:
                is_written = is_written and (wire.out_position == PROBE or schedule.gave_up(index))
            elif schedule.paths[index].wants_probe and (size := schedule.probe(index)) is not None:
                schedule.commit(index, PROBE, size, now)
                self._begin(wire, PROBE, size)
            elif wire.owes_receipt and wire.state:
                self._begin(wire, 0, 0)
        self._is_written = is_written
        return is_written

    async def wait_writable(self) -> None:
        """Return when `flush` may have more to do, or more to say."""
        stuck = [wire.stream for wire in self._wires if wire.head or wire.out_left]
        await self._writable.wait([each.socket for each in stuck if each and not self.muted])

    def _flush_own(self) -> None:
        was_written = self._is_written
        if self.flush() and not was_written:
            service.call_soon(self._writable.wake)

    def _begin(self, wire: _Wire, position: int, length: int, parts: Sequence[Bytes] = ()) -> None:
        arrived, arrived_at = wire.arrived & 0xFFFFFFFF, int(wire.arrived_at * 1e6)
        self._told = self.received
        wire.head = HEADER.pack(position, self.received, arrived_at, arrived, length)
        wire.out_position, wire.out_left = position, length
        wire.unanswered_pieces = wire.unanswered_bytes = wire.owes_receipt = False
        self._write(wire, parts)
        if wire.head or wire.out_left:
            service.call_soon(self._writable.wake)

    def _write(self, wire: _Wire, parts: Sequence[Bytes] = ()) -> None:
        """`parts` are the whole piece, if they are at hand."""
        assert wire.stream is not None
        while wire.head or wire.out_left:
            try:
                count = wire.stream.send_nowait(
                    [wire.head, *parts] if parts else self._gather(wire)
                )
            except ssl.SSLError:
                raise
            except OSError:
                self._stop_writing(wire)
                return
            if not count:
                return
            wire.bytes_sent += count
            if (of_stream := count - len(wire.head)) > 0:
                wire.out_left -= of_stream
                wire.out_position += of_stream * (wire.out_position != PROBE)
            wire.head, parts = wire.head[count:], ()

    def _gather(self, wire: _Wire) -> list[Bytes]:
        """Zeros stand for a probe's bytes, and for those that the peer has got by another wire."""
        start, left = wire.out_position, wire.out_left
        if start == PROBE or not left:
            return [wire.head, bytes(left)]
        kept, end = self._kept, start + left
        found: list[Bytes] = [wire.head]
        if not kept or start < kept[0][0]:
            return [*found, bytes(min(kept[0][0], end) - start if kept else left)]
        first = bisect.bisect_right(kept, start, key=itemgetter(0)) - 1
        for index in range(first, min(first + _MAX_PARTS - 1, len(kept))):
            at, part = kept[index]
            if at >= end:
                break
            found.append(memoryview(part)[max(start - at, 0) : end - at])
        return found

    def _stop_writing(self, wire: _Wire) -> None:
        wire.state, wire.head, wire.out_left = WireState.DOWN, b"", 0
        self._schedule.reset(self._wires.index(wire), False)
        service.call_soon(self._writable.wake)
        self._on_news()

    # Receiving

    def receive_nowait(self, buffer: memoryview) -> int:
        """Returns 0 if it would have to wait."""
        if self.muted:
            return 0
        count = self._early.read(self.received, buffer) if self._early.heap else 0
        if not count:
            for _ in self._wires:
                wire = self._wires[self._current]
                # A small call that waits on one wire should not pay for a look at each of the
                # others. Whatever comes to those ends the reader task's wait, so none is missed.
                wire.empty_looks += 1
                is_quiet = self._current != self._latest and wire.empty_looks > _QUIET_AFTER
                is_skipped = is_quiet and wire.empty_looks % _QUIET_TURN
                if not is_skipped and (count := self._read(wire, buffer)):
                    self._latest, wire.empty_looks = self._current, 0
                    break
                self._current = (self._current + 1) % len(self._wires)
        elif self.received - self._told >= pieces.RECEIPT_BYTES_ALONE:
            # Bytes that came early were not confirmed by their wire's receipts.
            self._wires[self._current].owes_receipt = self._has_own_output = True
        self.received += count
        if self._has_own_output:
            self._flush_own()
        return count

    async def receive(self, buffer: memoryview) -> int:
        while True:
            with self._lock:
                if count := self.receive_nowait(buffer):
                    return count
                sockets = [each.stream.socket for each in self._wires if each.stream]
                self.look_at_all()
            await self._readable.wait([] if self.muted else sockets)

    def look_at_all(self) -> None:
        """Have the next read skip no wire."""
        for wire in self._wires:
            wire.empty_looks |= _QUIET_TURN - 1

    def _read(self, wire: _Wire, buffer: memoryview) -> int:
        """Read a wire until it gives the stream's next bytes, or has no more."""
        while wire.left or self._open_piece(wire):
            staged, ahead = wire.end - wire.start, wire.position - self.received
            if staged:
                most = len(buffer) if not ahead else -ahead if ahead < 0 else staged
                count, start = min(staged, wire.left, most), wire.start
                wire.start += count
                if not ahead:
                    buffer[:count] = wire.staging[start : wire.start]
                elif ahead > 0 and wire.position != PROBE:
                    self._early.add(wire.position, bytes(wire.staging[start : wire.start]))
            elif ahead:
                if self._fill(wire):
                    continue
                return 0
            elif not (count := self._receive(wire, buffer[: wire.left])):
                return 0
            self._pass(wire, count)
            if ahead:
                continue
            if staged and wire.left and count < len(buffer):  # The rest needs no second copy.
                more = self._receive(wire, buffer[count : count + wire.left])
                self._pass(wire, more)
                count += more
            return count
        return 0

    def _open_piece(self, wire: _Wire) -> bool:
        """Read headers until one has bytes behind it."""
        while not wire.left:
            while wire.end - wire.start < HEADER.size:
                if not self._fill(wire):
                    return False
            position, confirmed, at, arrived, length = HEADER.unpack_from(wire.staging, wire.start)
            wire.start += HEADER.size
            if length:
                pieces.check(position, length, self.received)
            wire.position, wire.left, wire.last_length = position, length, length
            schedule = self._schedule
            schedule.receipt(self._current, confirmed, arrived, at, time.monotonic())
            if (
                schedule.repeats
                or not self._is_written
                or schedule.paths[self._current].wants_probe
            ):
                self._has_own_output = True
            if position == PROBE and not length:
                self._pass(wire, 0)
        return True

    def _pass(self, wire: _Wire, count: int) -> None:
        """So many more bytes of the wire's piece have been read."""
        is_probe = wire.position == PROBE
        if not is_probe:
            wire.position += count
        wire.unanswered_bytes += count
        wire.left -= count
        if wire.left:
            return
        wire.arrived, wire.arrived_at = wire.arrived + 1, time.monotonic()
        wire.unanswered_pieces += 1
        is_much = wire.unanswered_bytes >= self._receipt_bytes
        if is_probe or is_much or wire.unanswered_pieces >= pieces.RECEIPT_PIECES:
            wire.owes_receipt = self._has_own_output = True

    def _fill(self, wire: _Wire) -> int:
        size = wire.end - wire.start
        if size:
            wire.staging[:size] = wire.staging[wire.start : wire.end]
        is_bulk = not wire.left and wire.last_length > _READ_AHEAD
        count = self._receive(wire, wire.staging[size : _READ_AHEAD_IN_BULK if is_bulk else None])
        wire.start, wire.end = 0, size + count
        return count

    def _receive(self, wire: _Wire, buffer: memoryview) -> int:
        if wire.stream is None:
            return 0
        try:
            count = wire.stream.receive_nowait(buffer)
        except ssl.SSLError:
            raise
        except OSError:
            count = 0
        if count is None:
            return 0
        if not count:
            wire.stream = None
            self._stop_writing(wire)
            service.call_soon(self._readable.wake)
        elif wire.state is WireState.SILENT:
            wire.state = WireState.UP
            self._on_news()
        wire.silence = wire.empty_looks = 0
        wire.bytes_received += count
        return count
