"""A link's byte stream that is one socket's own, as on MLX's wire."""

from nuvec.net import service
from nuvec.net.stream import Bytes, Stream, Watch


class BareSocket:
    """Has what a `DataLink` needs of `Wires`."""

    borrows = False

    def __init__(self, stream: Stream) -> None:
        self.sent = self.received = 0
        self.muted = False
        self._stream = stream
        self._unsent = memoryview(b"")
        self._writable = Watch(writing=True)

    def send(self, parts: list[Bytes]) -> bool:
        count = self._stream.send_nowait(parts)
        self.sent += count
        if count == sum(map(len, parts)):
            return True
        self._unsent = memoryview(b"".join(parts))[count:]
        service.call_soon(self.wake)
        return False

    def flush(self) -> bool:
        if self._unsent and not self.muted:
            count = self._stream.send_nowait([self._unsent])
            self.sent, self._unsent = self.sent + count, self._unsent[count:]
        return not self._unsent

    async def wait_writable(self) -> None:
        await self._writable.wait([self._stream.socket] if self._unsent and not self.muted else [])

    def wake(self) -> None:
        self._writable.wake()

    def receive_nowait(self, buffer: memoryview) -> int:
        """Returns 0 if it would have to wait, and at the end, which `receive` then shows."""
        count = self._stream.receive_nowait(buffer) or 0
        self.received += count
        return count

    async def receive(self, buffer: memoryview) -> int:
        count = await self._stream.receive_into(buffer)
        self.received += count
        return count
