"""Binding, accepting and connecting, on raw non-blocking sockets."""

import contextlib
import errno
import os
import random
import socket
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence

import anyio

from nuvec.config import descriptors
from nuvec.config.addresses import Address
from nuvec.config.options import Options, keeps_to_loopback
from nuvec.errors import ConfigError
from nuvec.net import loopback, macos, names
from nuvec.net.names import ZONE_ADVICE, Endpoint, ZoneError, host_of
from nuvec.net.stream import PlainStream, close_socket, own, wait_readable, wait_writable

CONNECT_TIMEOUT = 3.0  # seconds for one address; a new try is sooner than the kernel's next SYN
_BACKLOG = 1024
_MACOS_BUFFER = 4 << 20

# Each frees the ports of a group that is closing, which a new group may want. On the service loop.
lingering: set[Callable[[], None]] = set()
os.register_at_fork(after_in_child=lingering.clear)


def backoff() -> Iterator[float]:
    """The waits between tries: short at first, as ranks mostly start together."""
    pause = 0.002
    while True:
        yield pause * random.uniform(0.75, 1)
        pause = min(pause * 1.5, 0.25)


def explain(error: OSError) -> str:
    if descriptors.ran_out(error):
        return descriptors.explain(error)
    cause = error.strerror or str(error) or type(error).__name__
    return cause + macos.local_network_advice(error)


async def listen(
    address: Address, rank: int, options: Options, peers: Sequence[Address] = ()
) -> list[socket.socket]:
    """Listen on whatever `address` stands for on this machine, or raise `ConfigError`.

    `peers` are the other ranks' addresses, where they are known.
    """
    listeners: list[socket.socket] = []
    await listen_on_some([address], listeners, rank, options, peers)
    return listeners


async def listen_on_some(
    addresses: Sequence[Address],
    listeners: list[socket.socket],
    rank: int,
    options: Options,
    peers: Sequence[Address] = (),
) -> list[Address]:
    """Add to `listeners`. Returns the addresses that this machine lacks, as with a cable out.

    Raises `ConfigError` if that is all of them, and for any other failure.
    """
    absent = []
    for address in addresses:
        found = await _listen(address, rank, options, peers)
        listeners += found
        absent += [] if found else [address]
    if absent and not listeners:
        raise ConfigError(
            f"rank {rank} cannot listen on {absent[0]}: that address is not on this machine. Check "
            "that this process has the right rank, and that the interface is up."
        )
    return absent


async def _listen(
    address: Address, rank: int, options: Options, peers: Sequence[Address]
) -> list[socket.socket]:
    failure = f"rank {rank} cannot listen on {address}"
    if address.port == 0:
        raise ConfigError(f"{failure}: port 0 is a placeholder. Give this rank a real port.")
    try:
        endpoints = await names.resolve(address)
    except OSError as error:
        if descriptors.ran_out(error) or isinstance(error, ZoneError):
            raise ConfigError(f"{failure}: {explain(error)}.") from None
        raise ConfigError(
            f"{failure}: the name does not resolve ({explain(error)}). "
            "Check its spelling, or give an IP address."
        ) from None
    if await _is_meant_for_other_machines(address, endpoints, peers, options):
        endpoints = await names.resolve(Address(names.every_interface(), address.port))
    listeners: list[socket.socket] = []
    for endpoint in loopback.allowed(address, endpoints, "listen on", options):
        try:
            listeners.append(bind(endpoint, options))
        except OSError as error:
            if error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                continue
            close_all(listeners)
            if error.errno == errno.EADDRINUSE:
                raise ConfigError(
                    f"{failure}: the port is taken (address already in use). An earlier job may "
                    "still be running, or two ranks claim the same number. "
                    f"`lsof -i :{address.port}` shows which process has it."
                    + macos.airplay_advice(address.port)
                ) from None
            advice = "" if descriptors.ran_out(error) else " Try another port."
            raise ConfigError(f"{failure}: {explain(error)}.{advice}") from None
    return listeners


async def _is_meant_for_other_machines(
    address: Address, endpoints: list[Endpoint], peers: Sequence[Address], options: Options
) -> bool:
    """Whether it is a name that is loopback here, and this machine's address elsewhere."""
    if keeps_to_loopback(options) or not names.is_name_on_loopback(address, endpoints):
        return False
    if names.seems_own(address.host, endpoints) or not peers:
        return True
    # Ranks that are all on loopback need no more, and may have the same port.
    for peer in peers:
        try:
            if not (peer.is_loopback or names.is_name_on_loopback(peer, await names.resolve(peer))):
                return True
        except OSError:
            return True
    return False


def bind(endpoint: Endpoint, options: Options) -> socket.socket:
    """A listening socket. Raises `OSError`, or `ConfigError` if it needs a key."""
    loopback.require(endpoint, options)
    while lingering:
        lingering.pop()()
    family, sockaddr = endpoint
    sock = _new_socket(family)
    try:
        if sockaddr[0] == "::":
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        if macos.is_this_machine():
            macos.bind_alone(sock, sockaddr)
        else:
            sock.bind(sockaddr)
        sock.listen(_BACKLOG)
    except OSError:
        sock.close()
        raise
    return sock


def adopt(listener: socket.socket, options: Options) -> socket.socket:
    """Take over a socket that the caller has bound."""
    loopback.require((listener.family, listener.getsockname()), options)
    # Accepted sockets inherit SO_REUSEADDR. Without it, those in TIME_WAIT would block the port.
    _prepare(listener).listen(_BACKLOG)
    return listener


def close_all(sockets: Iterable[socket.socket]) -> None:
    for sock in sockets:
        close_socket(sock)


async def accept(listener: socket.socket) -> tuple[PlainStream, Address]:
    """The next connection, and where it comes from. Raises `OSError`."""
    while True:
        # Wait first: with no descriptor free, Linux fails an accept even if nobody is calling.
        await wait_readable(listener)
        try:
            sock, sockaddr = listener.accept()
        except (BlockingIOError, ConnectionError):
            continue  # the caller hung up while it was queued
        if not sockaddr:  # macOS gives none for an IPv6 caller that has already reset
            sock.close()
            continue
        with contextlib.suppress(OSError):  # macOS refuses this once the peer has reset
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return PlainStream(sock), Address(host_of(sockaddr), sockaddr[1])


async def connect(
    address: Address, options: Options, timeout: float = CONNECT_TIMEOUT
) -> PlainStream:
    """Connect to the first thing that `address` stands for that accepts.

    Raises `OSError`, or `ConfigError` for an address that this rank can never dial.
    """
    if address.is_link_local and "%" not in address.host:
        raise ConfigError(f"{address} is link-local, so it needs a zone. {ZONE_ADVICE}.")
    if address.port == 0:
        raise OSError("port 0 is a placeholder")
    errors: list[OSError] = []
    for endpoint in await loopback.to_dial(address, options):
        try:
            with anyio.move_on_after(timeout):
                return await _connect(endpoint)
            errors.append(OSError(errno.ETIMEDOUT, os.strerror(errno.ETIMEDOUT)))
        except OSError as error:
            errors.append(error)
    # For a name with both IPv4 and IPv6 addresses, a refusal says more than "no route".
    raise next((e for e in errors if isinstance(e, ConnectionRefusedError)), errors[-1])


async def _connect(endpoint: Endpoint) -> PlainStream:
    family, sockaddr = endpoint
    sock = _new_socket(family)
    try:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        code = sock.connect_ex(sockaddr)
        if code == errno.EINPROGRESS:
            await wait_writable(sock)
            code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if not code and sock.getsockname() == sock.getpeername():
            # The socket connected to itself, as the kernel gave it the port that it dialled.
            # Closing with a reset frees that port at once, for the rank that will listen on it.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            code = errno.ECONNREFUSED
        if code:
            raise OSError(code, os.strerror(code))
    except BaseException:
        close_socket(sock)
        raise
    return PlainStream(sock)


def datagram_socket(family: socket.AddressFamily) -> socket.socket:
    sock = own(socket.socket(family, socket.SOCK_DGRAM))
    if family == socket.AF_INET6:
        sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    return sock


def bind_datagrams(endpoint: Endpoint, options: Options) -> socket.socket:
    """Raises what `bind` does."""
    loopback.require(endpoint, options)
    sock = datagram_socket(endpoint[0])
    try:
        sock.bind(endpoint[1])
    except OSError:
        sock.close()
        raise
    return sock


def _new_socket(family: socket.AddressFamily) -> socket.socket:
    return _prepare(socket.socket(family, socket.SOCK_STREAM))


def _prepare(sock: socket.socket) -> socket.socket:
    # Also on outgoing sockets, whose ephemeral port may be one that a rank is about to bind.
    own(sock).setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if macos.is_this_machine():  # on Linux, a set size would turn autotuning off
        for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
            with contextlib.suppress(OSError):
                sock.setsockopt(socket.SOL_SOCKET, option, _MACOS_BUFFER)
    return sock
