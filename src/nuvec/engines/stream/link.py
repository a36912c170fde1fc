"""The I/O of one data link: a reader task, a writer task, and shortcuts for a caller's thread."""

import threading
import time
from collections.abc import Callable, Container
from dataclasses import dataclass, field

import anyio.lowlevel

from nuvec.config import thresholds
from nuvec.engines.stream.bare import BareSocket
from nuvec.engines.stream.channel import Channel
from nuvec.engines.stream.operation import StreamOperation
from nuvec.engines.stream.tasks import Signal, describe
from nuvec.engines.stream.wires import Wires
from nuvec.net import service
from nuvec.wire.control import Reason
from nuvec.wire.frames import MAX_PAYLOAD, ProtocolError


@dataclass(eq=False, slots=True)
class Standby:
    """When reader tasks leave the sockets to callers, which saves two hops between threads."""

    until: float = 0.0
    # Operations that no caller drives. While there is one, no task stands by.
    delegated: set[StreamOperation] = field(default_factory=set)


@dataclass(frozen=True)
class Hooks:
    """What a link calls, always with the lock held."""

    pump: Callable[[], None]  # after bytes have moved
    report: Callable[[int, Reason, str], None]  # when it is lost
    crash: Callable[[Exception, int], None]  # after an error that is no fault of the link


class DataLink:
    def __init__(
        self,
        channel: Channel,
        stream: Wires | BareSocket,
        lock: threading.RLock,
        standby: Standby,
        muted: Container[int],
        hooks: Hooks,
    ) -> None:
        """`lock` owns the link, and all of these. Methods that are not tasks need it held."""
        self.channel = channel
        self.stream = stream
        self.lost = False
        self.standing_by = False  # the reader task waits, and callers read
        self._lock, self._standby, self._muted, self._hooks = lock, standby, muted, hooks
        self._is_writing = False  # the writer task is working on a batch
        self._lenders: set[StreamOperation] = set()  # whose buffers the stream may still need
        self._stalled_at, self._stalled_for = -1, 0.0
        self._stall_limit = 0.0  # the most patience that there has been since then
        self._reader = Signal()

    @property
    def has_work(self) -> bool:
        """Whether another turn would move something, with no waiting."""
        return self.channel.has_output and self._may_send()

    def has_ended(self) -> bool:
        """Whether closing it now would lose nothing."""
        if self.lost or not self.channel.received_end or self._is_writing:
            return self.lost
        try:
            return not isinstance(self.stream, Wires) or self.stream.is_confirmed()
        except (OSError, ProtocolError):
            return True

    def send(self) -> None:
        """Write one batch. What the sockets do not take at once goes to the writer task."""
        if not self._may_send():
            return
        try:
            self._is_writing = not self.stream.send(self.channel.next_batch())
            if self.stream.borrows:
                self._lenders.update(operation for operation, _, _ in self.channel.in_flight)
            if not self._is_writing:
                self._written()
        except BaseException as error:
            self.fail(error)

    def give_back(self, operation: StreamOperation) -> None:
        """Its buffers are about to go, or to change."""
        if operation in self._lenders and isinstance(self.stream, Wires):
            self._lenders.clear()
            try:
                self.stream.keep_copies()
            except MemoryError as error:
                self.fail(error)

    def release(self) -> None:
        self.lost = True
        self._lenders.clear()
        if isinstance(self.stream, Wires):
            self.stream.release()

    def poll(self) -> bool:
        """Read once in place of the reader task. Returns whether anything came."""
        channel = self.channel
        if channel.received_end or self.lost:
            return False
        try:
            if self._read_in_place():
                return True
            if count := self.stream.receive_nowait(channel.space()):
                channel.staged(count)
                self._hooks.pump()
        except BaseException as error:
            self.fail(error)
            return False
        return bool(count)

    def resume(self) -> None:
        """Have the reader task look again at why it waits. Only on the service loop."""
        self._reader.set()

    def fail(self, error: BaseException) -> None:
        """Stop using the link. After any error, nobody knows where in a frame it stands."""
        if isinstance(error, OSError | ProtocolError):
            self._lose(Reason.BROKEN, describe(error))
        elif isinstance(error, Exception):
            self.lost = True
            self._hooks.crash(error, self.channel.link)
        else:  # a KeyboardInterrupt, say, which the caller has to see
            self._lose(Reason.BROKEN, describe(error))
            raise error

    def tick(self, elapsed: float, has_said_bye: bool) -> None:
        if not isinstance(self.stream, Wires) or self.lost or self.stream.muted:
            return
        if self.channel.received_end:
            self.has_ended()  # which reads the peer's last receipts
        try:
            self.stream.tick(elapsed)
        except OSError as error:
            self.fail(error)
        # No connection's end counts after a goodbye, even if the stream was cut short.
        if has_said_bye and self.stream.is_quiet and not self.channel.received_end:
            self._lose(Reason.CLOSED)

    def check_stall(self, claimed: int, elapsed: float, patience: float) -> None:
        """Lose the link if bytes that the peer claims to have sent do not come in time."""
        received = self.stream.received
        if received >= claimed or received != self._stalled_at:
            self._stalled_at, self._stalled_for, self._stall_limit = received, 0.0, 0.0
        else:
            self._stalled_for += elapsed
            self._stall_limit = max(self._stall_limit, patience)
            if self._stalled_for > self._stall_limit:
                self._lose(Reason.STALLED)

    async def read_task(self) -> None:
        try:
            await self._read()
        except Exception as error:
            with self._lock:
                self.fail(error)

    async def write_task(self) -> None:
        try:
            while not self.lost:
                with self._lock:
                    if self.stream.flush() and self._is_writing:
                        self._is_writing = False
                        self._written()
                        self._hooks.pump()
                await self.stream.wait_writable()
        except Exception as error:
            with self._lock:
                self.fail(error)

    async def _read(self) -> None:
        channel, stream = self.channel, self.stream
        callers_can_read, yielded_at = self._callers_can_read(), 0
        while not (channel.received_end or self.lost):
            if stream.received - yielded_at >= MAX_PAYLOAD:
                yielded_at = stream.received
                await anyio.lowlevel.checkpoint()
            if callers_can_read and not self._standby.delegated:
                await self._stand_by()
                if channel.received_end or self.lost:
                    return
            with self._lock:
                if self._read_in_place():
                    continue
                space = channel.space()
            if self._is_blocked():
                await self._reader.wait()
                continue
            count = await stream.receive(space)
            while channel.link in self._muted:
                await self._reader.wait()
            if not count:
                await self._reach_end()
                return
            with self._lock:
                channel.staged(count)
                self._hooks.pump()

    async def _stand_by(self) -> None:
        """Leave the reading to callers for as long as they keep coming."""
        while True:
            with self._lock:
                is_free = not self._standby.delegated and self.channel.link not in self._muted
                self.standing_by = is_free and time.monotonic() < self._standby.until
                if not self.standing_by:
                    return
            timer = service.loop().call_later(thresholds.STANDBY_SECONDS, self._reader.set)
            try:
                await self._reader.wait()
            finally:
                timer.cancel()

    def _callers_can_read(self) -> bool:
        return True

    def _is_blocked(self) -> bool:
        """Whether reading has to wait for an operation. With frames, it never has to."""
        return False

    def _read_in_place(self) -> bool:
        """Read straight into an operation's buffer, if possible. Returns whether anything came."""
        destination = self.channel.destination()
        count = self.stream.receive_nowait(destination) if destination else 0
        if count:
            self.channel.received_in_place(count)
            self._hooks.pump()
        return bool(count)

    async def _reach_end(self) -> None:
        with self._lock:
            self._lose(Reason.CLOSED)

    def _written(self) -> None:
        if self._lenders:
            for operation, move, _ in self.channel.in_flight:
                if operation.progress.may_overwrite(move):
                    self.give_back(operation)
        self.channel.written()

    def _may_send(self) -> bool:
        return not (self._is_writing or self.lost or self.channel.link in self._muted)

    def _lose(self, reason: Reason, detail: str = "") -> None:
        if not self.lost and not self.channel.received_end:
            self._hooks.report(self.channel.link, reason, detail)
        self.lost = True
