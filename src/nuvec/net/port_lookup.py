"""Where rank 0 tells its status, asked by UDP at the number of the port where the ranks met.

That TCP port is free once the group has formed, and programs use it again, as for MLX's own group.
An answer holds only a port's number and is shorter than its question, so it amplifies nothing.
"""

import contextlib
import secrets
import socket
import struct

import anyio
import anyio.lowlevel

from nuvec.config.addresses import Address
from nuvec.config.options import Options
from nuvec.errors import ConfigError
from nuvec.net import loopback, names, sockets
from nuvec.net.stream import PlainStream, close_socket, wait_readable

_MAGIC = b"nuvec status port?"
_NONCE_BYTES = 8
_ANSWER = struct.Struct(f"!{_NONCE_BYTES}sH")
_MAX_DATAGRAM = 64
_RETRY_SECONDS = 0.2


async def answer(sock: socket.socket, port: int) -> None:
    """Until `sock` is closed."""
    while sock.fileno() >= 0:
        with contextlib.suppress(OSError):
            await wait_readable(sock)
            question, source = sock.recvfrom(_MAX_DATAGRAM)
            if question[:-_NONCE_BYTES] == _MAGIC:
                sock.sendto(_ANSWER.pack(question[-_NONCE_BYTES:], port), source)
        await anyio.lowlevel.checkpoint()


async def connect(address: Address, options: Options) -> PlainStream:
    """To the port that rank 0 names, or else to `address` itself. Raises as `sockets.connect`.

    The question comes first, so as not to disturb another program that has the TCP port.
    """
    lookup, stream = _Lookup(address), None
    endpoints = await loopback.to_dial(address, options)

    async def dial_if_unanswered() -> None:
        nonlocal stream
        await anyio.sleep(_RETRY_SECONDS)
        with contextlib.suppress(OSError, ConfigError):
            stream = await sockets.connect(address, options)
            tasks.cancel_scope.cancel()

    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(dial_if_unanswered)
            await lookup.run(endpoints)
            tasks.cancel_scope.cancel()
    except BaseException:
        if stream:
            stream.close()
        raise
    return stream or await sockets.connect(lookup.found, options)


class _Lookup:
    def __init__(self, address: Address) -> None:
        self.found = address
        self._nonce = secrets.token_bytes(_NONCE_BYTES)

    async def run(self, endpoints: list[names.Endpoint]) -> None:
        """Until one of them answers, or all have refused."""
        async with anyio.create_task_group() as self._tasks:
            for endpoint in endpoints:
                self._tasks.start_soon(self._ask_at, endpoint)

    async def _ask_at(self, endpoint: names.Endpoint) -> None:
        # Only a connected socket hears a refusal, and only another hears a machine that answers
        # from a second address of its own.
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._ask, endpoint, False)
            await self._ask(endpoint, True)
            tasks.cancel_scope.cancel()

    async def _ask(self, endpoint: names.Endpoint, connected: bool) -> None:
        family, sockaddr = endpoint
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            sock = sockets.datagram_socket(family)
            stack.callback(close_socket, sock)
            if connected:
                sock.connect(sockaddr)
            while True:
                if connected:
                    sock.send(_MAGIC + self._nonce)
                else:
                    sock.sendto(_MAGIC + self._nonce, sockaddr)
                with anyio.move_on_after(_RETRY_SECONDS):
                    self.found = Address(names.host_of(sockaddr), await self._hear(sock))
                    self._tasks.cancel_scope.cancel()
                    return

    async def _hear(self, sock: socket.socket) -> int:
        while True:
            await wait_readable(sock)
            with contextlib.suppress(BlockingIOError, struct.error):
                nonce, port = _ANSWER.unpack(sock.recv(_MAX_DATAGRAM))
                if nonce == self._nonce:
                    return int(port)
