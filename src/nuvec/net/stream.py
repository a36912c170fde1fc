"""An anyio byte stream over a raw socket.

anyio's `SocketStream` shares its descriptor with a loop's transport. This one does not, so it can
receive straight into an array and lend its descriptor to C.
"""

import asyncio
import contextlib
import errno
import fcntl
import os
import socket
import sys
import termios
import weakref
from abc import abstractmethod
from collections.abc import Sequence

import anyio
from anyio.abc import ByteStream

Bytes = bytes | bytearray | memoryview
Loan = tuple[int, object]  # a descriptor, and its native TLS session or None

_SO_NWRITE = 0x1024  # macOS

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
# By socket and whether it is to write. Owned by the service loop.
_waits: dict[tuple[socket.socket, bool], asyncio.Future[None]] = {}


def own(sock: socket.socket) -> socket.socket:
    """Make `sock` non-blocking, and have a forked child close its copy. Every socket needs it."""
    sock.setblocking(False)
    _sockets.add(sock)
    return sock


def _close_in_child() -> None:
    # A child's open copy would hide the parent's death from its peers. Only close it: a shutdown
    # would end the parent's connection too.
    for sock in list(_sockets):
        sock.close()


os.register_at_fork(after_in_child=_close_in_child)


def close_socket(sock: socket.socket) -> None:
    """Close at once. Tasks that wait on `sock` get an `OSError`. Only on the service loop."""
    for writing in (False, True):
        _end_wait(sock, writing)
    sock.close()


async def wait_readable(sock: socket.socket) -> None:
    await _wait(sock, writing=False)


async def wait_writable(sock: socket.socket) -> None:
    await _wait(sock, writing=True)


async def _wait(sock: socket.socket, *, writing: bool) -> None:
    await Watch(writing=writing).wait([sock])
    if sock.fileno() < 0:
        raise OSError(errno.EBADF, "the connection was closed")


# Not anyio's waits: those cannot be ended from a plain callback, and one that ends after its
# socket was closed unregisters whichever socket has that descriptor's number by then.
class Watch:
    """Lets one task of the service loop wait for any of several sockets."""

    def __init__(self, *, writing: bool) -> None:
        self._writing = writing
        self._ready: asyncio.Future[None] | None = None

    async def wait(self, sockets: Sequence[socket.socket]) -> None:
        """Return once one of them is ready or closed, or after `wake`."""
        writing, loop = self._writing, asyncio.get_running_loop()
        for sock in sockets:
            if (sock, writing) in _waits:
                raise anyio.BusyResourceError("writing to" if writing else "reading from")
            if sock.fileno() < 0:
                return
        ready = self._ready = loop.create_future()
        try:
            for sock in sockets:
                watch = loop.add_writer if writing else loop.add_reader
                watch(sock.fileno(), _end_wait, sock, writing)
                _waits[sock, writing] = ready
            await ready
        finally:
            for sock in sockets:
                if _waits.get((sock, writing)) is ready:
                    _end_wait(sock, writing)

    def wake(self) -> None:
        if self._ready and not self._ready.done():
            self._ready.set_result(None)


def _end_wait(sock: socket.socket, writing: bool) -> None:
    ready = _waits.pop((sock, writing), None)
    if ready is None or sock.fileno() < 0:  # a forked child must leave its parent's loop alone
        return
    loop = ready.get_loop()
    (loop.remove_writer if writing else loop.remove_reader)(sock.fileno())
    if not ready.done():
        ready.set_result(None)


def has_unacknowledged(sock: socket.socket) -> bool:
    """Whether the peer's kernel has yet to acknowledge something that was sent."""
    try:
        if sys.platform == "darwin":
            return sock.getsockopt(socket.SOL_SOCKET, _SO_NWRITE) > 0
        return any(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)))
    except (OSError, ValueError):
        return False


class Stream(ByteStream):
    """What the engines need of a connection. One task may send while another receives.

    It yields to the loop only when it has to wait. A broken connection raises `OSError`.
    """

    socket: socket.socket

    # These two are like a socket's calls. `_send` may have encrypted more than it counts, so the
    # next call has to offer the rest again.

    @abstractmethod
    def _send(self, parts: Sequence[Bytes]) -> int: ...

    @abstractmethod
    def _receive_into(self, buffer: memoryview) -> int: ...

    def send_nowait(self, parts: Sequence[Bytes]) -> int:
        """Returns the count. From any thread, while no other send is running."""
        try:
            return self._send(parts)
        except OSError as error:
            _raise_unless_transient(error)
            return 0

    def receive_nowait(self, buffer: memoryview) -> int | None:
        """As `receive_into`, but returns `None` if it would have to wait."""
        try:
            return self._receive_into(buffer)
        except OSError as error:
            _raise_unless_transient(error)
            return None

    async def receive_into(self, buffer: memoryview) -> int:
        """Fill the start of a flat byte view. Returns the count, which is 0 at the end."""
        while True:
            try:
                return self._receive_into(buffer)
            except BlockingIOError:
                await wait_readable(self.socket)
            except OSError as error:
                await _wait_if_transient(error)

    async def send_parts(self, parts: Sequence[Bytes]) -> None:
        """Send flat byte buffers, in order."""
        unsent = [memoryview(part) for part in parts if len(part)]
        while unsent:
            try:
                count = self._send(unsent)
            except BlockingIOError:
                await wait_writable(self.socket)
                continue
            except OSError as error:
                await _wait_if_transient(error)
                continue
            while unsent and count >= len(unsent[0]):
                count -= len(unsent.pop(0))
            if count:
                unsent[0] = unsent[0][count:]

    def lend(self) -> Loan:
        """What the native engine takes over. After this, Python may only close the stream."""
        raise TypeError(f"the native engine cannot take over a {type(self).__name__}")

    def close(self) -> None:
        """Close at once. Only on the service loop, and not while C uses the descriptor."""
        close_socket(self.socket)

    async def receive(self, max_bytes: int = 65536) -> bytes:
        buffer = memoryview(bytearray(max_bytes))
        count = await self.receive_into(buffer)
        if not count:
            raise anyio.EndOfStream
        return bytes(buffer[:count])

    async def send(self, item: bytes) -> None:
        await self.send_parts([item])

    async def send_eof(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    async def aclose(self) -> None:
        self.close()


class PlainStream(Stream):
    """A connected TCP socket."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = own(sock)

    def lend(self) -> Loan:
        return self.socket.fileno(), None

    def _send(self, parts: Sequence[Bytes]) -> int:
        return self.socket.sendmsg(parts)

    def _receive_into(self, buffer: memoryview) -> int:
        return self.socket.recv_into(buffer)


def _raise_unless_transient(error: OSError) -> None:
    # macOS reports ENOBUFS when it is short of socket memory for a moment.
    if not isinstance(error, BlockingIOError) and error.errno != errno.ENOBUFS:
        raise error


async def _wait_if_transient(error: OSError) -> None:
    _raise_unless_transient(error)
    await anyio.sleep(0.001)  # The socket counts as ready, so there is nothing to wait for.


async def receive_exactly(stream: Stream, count: int) -> bytes:
    """Read `count` bytes and no more. Raises `OSError` if the connection ends first."""
    buffer = memoryview(bytearray(count))
    filled = 0
    while filled < count:
        received = await stream.receive_into(buffer[filled:])
        if not received:
            raise ConnectionResetError(errno.ECONNRESET, "the other end closed the connection")
        filled += received
    return bytes(buffer)
