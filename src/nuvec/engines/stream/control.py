"""The stream engine's control connections: the I/O for a `Heartbeat`, on the service loop."""

import ssl
import threading
from collections.abc import Callable

import anyio.lowlevel

from nuvec.engines.stream.tasks import Signal, Task, describe
from nuvec.net.stream import Stream, has_unacknowledged
from nuvec.wire.control import Reason
from nuvec.wire.frames import ProtocolError
from nuvec.wire.heartbeat import Connection, Heartbeat


class Control:
    def __init__(
        self,
        heartbeat: Heartbeat,
        lock: threading.RLock,
        muted: set[int],
        on_end: Callable[[int], None],
    ) -> None:
        """`lock` owns `heartbeat` and `muted`. `on_end` is told whose connection has ended."""
        self._heartbeat, self._lock, self._muted, self._on_end = heartbeat, lock, muted, on_end
        self._signals: set[Signal] = set()

    def attach(self, peer: int, wire: int | None, stream: Stream) -> list[Task]:
        """Returns the tasks that are to run for it. They end when it does, or is replaced."""
        connection = self._heartbeat.add(peer, wire)
        connection.is_acknowledged = lambda: not has_unacknowledged(stream.socket)
        return [lambda: self._read(connection, stream), lambda: self._write(connection, stream)]

    def wake(self) -> None:
        while self._signals:
            self._signals.pop().set()

    async def _wait(self) -> None:
        signal = Signal()
        self._signals.add(signal)
        await signal.wait()

    async def _read(self, connection: Connection, stream: Stream) -> None:
        heartbeat, buffer = self._heartbeat, memoryview(bytearray(4096))
        error: Exception | None = None
        try:
            while not connection.ended:
                count = await stream.receive_into(buffer)
                while connection.peer in self._muted:
                    await self._wait()
                if not count or connection.ended:
                    break
                with self._lock:
                    heartbeat.receive(connection, buffer[:count])
        except (OSError, ProtocolError) as caught:
            error = caught
        with self._lock:
            if isinstance(error, ProtocolError | ssl.SSLError):
                connection.ended = True
                heartbeat.lose(connection.peer, Reason.BROKEN, describe(error))
            elif not connection.ended:
                reason, detail = (Reason.BROKEN, describe(error)) if error else (Reason.CLOSED, "")
                by_peer = error is None or isinstance(error, ConnectionResetError | BrokenPipeError)
                heartbeat.end(connection, reason, detail, by_peer=by_peer)
                self._on_end(connection.peer)
        self.wake()

    async def _write(self, connection: Connection, stream: Stream) -> None:
        while connection.outbox or not connection.ended:
            if not connection.outbox or connection.peer in self._muted:
                await self._wait()
                continue
            with self._lock:
                data = bytes(connection.outbox)
            try:
                await stream.send_parts([data])
            except OSError:
                # The reader reports it, after what the peer said before it closed.
                await anyio.lowlevel.checkpoint()
            with self._lock:
                del connection.outbox[: len(data)]
