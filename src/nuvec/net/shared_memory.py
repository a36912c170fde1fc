"""Finding out whether the two ends of a new link can share memory, by sharing some.

    dialler                              listener
       | <-- TCP: an invitation ------------ |    it listens on a Unix socket, named after that
       | --- Unix: the memory's descriptor > |
       | --- TCP: the proof ---------------> |    random bytes, which it has put in the memory
       | <-- TCP: whether it found them ---- |

An end that cannot do its part sends zeros, and the link stays on TCP. The socket's name also covers
the TCP connection's addresses, and on Linux it is known only in one network namespace. So ranks
with a relay or a virtual network between them keep to the path that they were given.
"""

import contextlib
import errno
import hashlib
import logging
import os
import secrets
import socket
import struct
import sys
import tempfile
from collections.abc import Iterator
from typing import Any, Protocol

from nuvec.config import thresholds
from nuvec.config.options import Options
from nuvec.net.names import host_of
from nuvec.net.stream import Stream, own, receive_exactly
from nuvec.wire.handshake import Terms

try:
    from nuvec import _native
except ImportError:
    _IS_BUILT = False
else:
    _IS_BUILT = True

_RANDOM_BYTES = 16
_DECLINED = bytes(_RANDOM_BYTES)
_FOUND, _NOT_FOUND = b"\1", b"\0"
_BACKLOG = 8
_IS_LINUX = sys.platform == "linux"  # which alone has sockets whose names are no files

logger = logging.getLogger("nuvec")


class Memory(Protocol):
    def close(self) -> None:
        """Unmap it, unless an engine has taken it over."""


def why_unwanted(options: Options) -> str | None:
    """Why this rank would not use shared memory, if it would not."""
    if not options.shared_memory:
        return "it is turned off"
    if options.encrypt:
        return "encrypt=True keeps every link on TLS"
    if options.wire == "mlx":
        return "MLX's wire has none"
    if options.engine == "stream" or not _IS_BUILT:
        return "only the native engine can use it"
    return None


def why_unavailable() -> str | None:
    """Why the system would not give this process one link's memory now, if it would not."""
    try:
        os.close(_native.create_memory(thresholds.SHARED_BUFFER_BYTES))
    except OSError as error:
        if error.errno == errno.ENOSPC:
            return "/dev/shm would be more than half full"
        return f"none can be made{' in /dev/shm' * _IS_LINUX}: {error.strerror}"
    return None


def is_tried(dialler: Terms, listener: Terms) -> bool:
    """Whether this follows the handshake: on a link's first data connection, if both want it."""
    is_first_wire = dialler.answered % (2 << dialler.wire) == 1 << dialler.wire
    is_first_data = is_first_wire and not dialler.control
    is_spare = dialler.size == 2 and dialler.target == 1  # two ranks use the link to rank 0
    return is_first_data and not is_spare and dialler.shared_memory and listener.shared_memory


async def as_dialler(stream: Stream) -> Memory | None:
    """Raises `OSError` only if `stream` breaks."""
    invitation = await receive_exactly(stream, _RANDOM_BYTES)
    if invitation == _DECLINED:
        return None
    proof, memory = secrets.token_bytes(_RANDOM_BYTES), None
    with contextlib.ExitStack() as unless_found:
        # macOS forgets what a Unix socket has sent if that is closed before it is accepted.
        with contextlib.ExitStack() as sockets:
            with _or_tcp():
                ends = stream.socket.getsockname(), stream.socket.getpeername()
                caller = sockets.enter_context(_unix_socket())
                caller.connect(_address(invitation, *ends))
                memory = _give(caller, proof)
                unless_found.callback(memory.close)
            await stream.send(proof if memory else _DECLINED)
            if not memory or await receive_exactly(stream, 1) != _FOUND:
                return None
        unless_found.pop_all()
        return memory


async def as_listener(stream: Stream) -> Memory | None:
    """Raises `OSError` only if `stream` breaks."""
    invitation, listener, memory = secrets.token_bytes(_RANDOM_BYTES), None, None
    with contextlib.ExitStack() as sockets:
        with _or_tcp():
            ends = stream.socket.getpeername(), stream.socket.getsockname()
            listener = sockets.enter_context(_listening(_address(invitation, *ends)))
        await stream.send(invitation if listener else _DECLINED)
        if not listener or (proof := await receive_exactly(stream, _RANDOM_BYTES)) == _DECLINED:
            return None
        with _or_tcp():
            memory = _take(listener, proof)
    try:
        await stream.send(_FOUND if memory else _NOT_FOUND)
    except BaseException:
        if memory:
            memory.close()
        raise
    return memory


@contextlib.contextmanager
def _or_tcp() -> Iterator[None]:
    try:
        yield
    except (ConnectionRefusedError, FileNotFoundError) as error:
        logger.debug("A link uses TCP, as its other end or /dev/shm is not here: %s", error)
    except OSError as error:
        logger.info("A link uses TCP, as its ends could not share memory: %s", error)


def _address(invitation: bytes, dialler: tuple[Any, ...], listener: tuple[Any, ...]) -> str:
    path = [(host_of(end).partition("%")[0], end[1]) for end in (dialler, listener)]
    name = "nuvec-" + hashlib.sha256(invitation + repr(path).encode()).hexdigest()[:24]
    return f"\0{name}" if _IS_LINUX else os.path.join(tempfile.gettempdir(), name)


def _unix_socket() -> socket.socket:
    return own(socket.socket(socket.AF_UNIX))


@contextlib.contextmanager
def _listening(address: str) -> Iterator[socket.socket]:
    with _unix_socket() as listener:
        listener.bind(address)
        try:
            listener.listen(_BACKLOG)
            yield listener
        finally:
            if not _IS_LINUX:
                with contextlib.suppress(OSError):
                    os.unlink(address)


def _user_at(sock: socket.socket) -> int:
    """The effective user id of the process at the other end."""
    if sys.platform == "darwin":  # A struct xucred, at the level SOL_LOCAL.
        credentials = sock.getsockopt(0, socket.LOCAL_PEERCRED, 76)
    else:  # A struct ucred.
        credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    user: int = struct.unpack_from("II", credentials)[1]
    return user


def _give(caller: socket.socket, proof: bytes) -> Memory:
    if _user_at(caller) != os.geteuid():
        raise PermissionError("the other rank is another user's")
    descriptor = _native.create_memory(thresholds.SHARED_BUFFER_BYTES)
    try:
        memory = _native.SharedMemory(descriptor, thresholds.SHARED_BUFFER_BYTES, proof, True)
        socket.send_fds(caller, [b"\0"], [descriptor])
        return memory
    finally:
        os.close(descriptor)


def _take(listener: socket.socket, proof: bytes) -> Memory:
    """The dialler has called and sent by now, so nothing here has to wait."""
    for _ in range(_BACKLOG):
        with own(listener.accept()[0]) as caller:
            if _user_at(caller) != os.geteuid():
                continue
            for descriptor in socket.recv_fds(caller, 1, 1)[1]:
                try:
                    capacity = thresholds.SHARED_BUFFER_BYTES
                    return _native.SharedMemory(descriptor, capacity, proof, False)
                finally:
                    os.close(descriptor)
    raise PermissionError("only other users have called")
