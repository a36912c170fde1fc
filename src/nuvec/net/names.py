"""From names to IP addresses, with no long wait for this machine's own."""

import asyncio
import concurrent.futures
import contextlib
import os
import socket
from ipaddress import IPv4Interface
from typing import Any

import anyio

from nuvec.config import descriptors
from nuvec.config.addresses import Address
from nuvec.net import service

ZONE_ADVICE = (
    "After the address, write % and this machine's own interface on that link, as in "
    "[fe80::1%en2]:32323"
)
OWN_NAME_SECONDS = 0.5  # A Mac answers for its .local name at once, or fails after 35 s.
_DEBIAN_OWN_NAME = "127.0.1.1"

Endpoint = tuple[socket.AddressFamily, tuple[Any, ...]]

# Look-ups of this machine's .local name that were given up. Owned by the service loop.
_overdue: list[concurrent.futures.Future[list[Endpoint]]] = []
os.register_at_fork(after_in_child=_overdue.clear)


class ZoneError(OSError):
    """A link-local address comes with no interface of this machine."""


def host_of(sockaddr: tuple[Any, ...]) -> str:
    """The IP address in a socket's name, with its zone. IPv4 in IPv6 is given as IPv4."""
    host = str(sockaddr[0])
    if len(sockaddr) == 4 and sockaddr[3]:
        try:
            return f"{host}%{socket.if_indextoname(sockaddr[3])}"
        except OSError:  # The interface has gone, or there is no descriptor to ask with.
            return f"{host}%{sockaddr[3]}"
    return host.removeprefix("::ffff:") if "." in host else host


def is_loopback(ip: str) -> bool:
    return Address(ip, 0).is_loopback


def without_zone(host: str) -> str:
    return host.partition("%")[0]


def in_zone_of(host: str, own: str) -> str:
    """A peer's link-local address, for dialling from `own`. Its zone was the peer's interface."""
    _, percent, zone = own.partition("%")
    return without_zone(host) + percent + zone


def ipv4_interfaces() -> list[IPv4Interface]:
    """This machine's addresses, with their prefixes."""
    return [IPv4Interface((each.ip, each.network_prefix)) for each in _own_ips() if each.is_IPv4]


def as_own(host: str) -> str:
    """An IP address in this machine's own zone, or "" if it is none of this machine's."""
    for each in _own_ips():
        own = each.ip if isinstance(each.ip, str) else host_of((each.ip[0], 0, 0, each.ip[2]))
        if without_zone(own) == without_zone(host):
            return own
    return ""


def _own_ips() -> list[Any]:
    import ifaddr  # It may run a program to find the C library, which few jobs need to wait for.

    # macOS gives its loopback interface fe80::1, which is also a likely choice for a cable.
    adapters = sorted(ifaddr.get_adapters(), key=lambda adapter: adapter.name == "lo0")
    return [each for adapter in adapters for each in adapter.ips]


def leaves_machine(sock: socket.socket) -> bool:
    """Whether a connection's far end is elsewhere. Raises `OSError` if it has broken.

    Nobody on the network can fake the opposite: what is sent to these addresses never gets there.
    """
    own, peer = host_of(sock.getsockname()), host_of(sock.getpeername())
    return not (is_loopback(peer) or peer == own)


def every_interface() -> str:
    """The host to listen on so as to be found by IPv4 and, where there is any, IPv6."""
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def is_own(name: str) -> bool:
    """Whether `name` is this machine's host name: whole, short, or under `.local`."""
    own = socket.gethostname().lower().rstrip(".")
    short = own.partition(".")[0]
    return name.lower().rstrip(".") in (own, short, f"{short}.local")


def is_multicast(name: str) -> bool:
    """Whether it is a name for multicast DNS, such as `mini.local`."""
    return name.lower().rstrip(".").partition(".")[2] == "local"


def seems_own(name: str, endpoints: list[Endpoint]) -> bool:
    """Whether a name that resolves to loopback is what other machines call this one."""
    on_debian = any(sockaddr[0] == _DEBIAN_OWN_NAME for _, sockaddr in endpoints)
    return on_debian or is_own(name.partition(".")[0])


def is_name_on_loopback(address: Address, endpoints: list[Endpoint]) -> bool:
    """Debian and others map a machine's name to loopback, where no other machine would find it."""
    if address.is_loopback or any(part.startswith("localhost") for part in address.host.split(".")):
        return False
    hosts = [host_of(sockaddr) for _, sockaddr in endpoints if not _is_link_local(sockaddr)]
    return bool(hosts) and all(is_loopback(host) for host in hosts)


async def resolve(address: Address) -> list[Endpoint]:
    """Everything that `address` stands for and that can be used. Raises `OSError`.

    This machine's own name stands for loopback if the resolver does not know it.
    """
    found = await _resolve(address)
    usable = [(family, name) for family, name in found if not _is_link_local(name) or name[3]]
    if not usable:
        ip = host_of(found[0][1])
        what = ip if ip == address.host else f"{address.host} resolves only to {ip}, which"
        raise ZoneError(f"{what} is link-local, so it needs a zone. {ZONE_ADVICE}")
    return usable


def _is_link_local(sockaddr: tuple[Any, ...]) -> bool:
    return Address(sockaddr[0], 0).is_link_local


async def _resolve(address: Address) -> list[Endpoint]:
    if (zone := address.host.partition("%")[2]) and not zone.isdigit():
        names = [name for _, name in socket.if_nameindex()]
        if zone not in names:
            raise ZoneError(
                f"this machine has no interface {zone}, only {', '.join(names)}. {ZONE_ADVICE}"
            )
    with contextlib.suppress(OSError):
        return _look_up(address, socket.AI_NUMERICHOST)
    is_ours = is_own(address.host)
    may_hang = is_ours and is_multicast(address.host)
    _overdue[:] = [each for each in _overdue if not each.done()]
    if not (may_hang and _overdue):
        found = service.in_own_thread(lambda: _look_up(address, 0), "nuvec-resolver")
        try:
            with anyio.move_on_after(OWN_NAME_SECONDS if may_hang else None):
                return await asyncio.wrap_future(found)
            _overdue.append(found)
        except socket.gaierror:
            descriptors.require(2)  # a resolver that has none reports that the name is unknown
            if not is_ours:
                raise
    return [(socket.AF_INET, ("127.0.0.1", address.port))]


def _look_up(address: Address, flags: int) -> list[Endpoint]:
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM, flags=flags)
    except UnicodeError:
        raise OSError(f"{address.host!r} is no valid host name") from None
    return list(dict.fromkeys((family, sockaddr) for family, _, _, _, sockaddr in found))


async def is_local(address: Address) -> bool:
    """Whether this machine has any of the IP addresses that `address` stands for."""
    with contextlib.suppress(OSError):
        for family, sockaddr in await resolve(Address(address.host, 0)):
            with contextlib.suppress(OSError), socket.socket(family) as probe:
                probe.bind(sockaddr)
                return True
    return False
