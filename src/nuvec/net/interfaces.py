"""This machine's network interfaces, and the addresses that they have now."""

import ipaddress
import socket
from typing import Annotated

import msgspec

Ip = ipaddress.IPv4Interface | ipaddress.IPv6Interface

# Apple's own: AirDrop's two, and the links to a Mac's coprocessors.
_NOT_NETWORKS = ("awdl", "llw", "anpi")


class Interface(msgspec.Struct, frozen=True):
    name: Annotated[str, msgspec.Meta(max_length=64)]
    addresses: tuple[str, ...]  # with their prefixes and no zones, IPv4 first

    @property
    def ips(self) -> list[Ip]:
        """Raises `ValueError`."""
        return [ipaddress.ip_interface(each) for each in self.addresses]

    def host(self, ip: Ip) -> str:
        """An address as it is dialled on this interface."""
        return f"{ip.ip}%{self.name}" if ip.version == 6 and ip.is_link_local else str(ip.ip)


def own() -> tuple[Interface, ...]:
    """All but loopback. An address that cannot be used yet is left out."""
    import ifaddr  # It may run a program to find the C library, which few jobs need to wait for.

    found = []
    for adapter in ifaddr.get_adapters():
        ips = [
            ipaddress.ip_interface(f"{ip.ip if ip.is_IPv4 else ip.ip[0]}/{ip.network_prefix}")
            for ip in adapter.ips
        ]
        if adapter.name.startswith(_NOT_NETWORKS) or any(ip.ip.is_loopback for ip in ips):
            continue
        ips.sort(key=lambda ip: (ip.version, int(ip)))
        empty = Interface(adapter.name, ())
        if usable := tuple(str(ip) for ip in ips if _can_bind(empty.host(ip))):
            found.append(Interface(adapter.name, usable))
    return tuple(found)


def _can_bind(host: str) -> bool:
    """A new IPv6 address is on trial for a second or so."""
    try:
        family, *_, sockaddr = socket.getaddrinfo(host, 0, flags=socket.AI_NUMERICHOST)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind(sockaddr)
    except OSError:
        return False
    return True


def name_of(host: str, interfaces: tuple[Interface, ...]) -> str:
    """The interface that has this address, or "" if none does."""
    bare, _, zone = host.partition("%")
    having = (each.name for each in interfaces if any(str(ip.ip) == bare for ip in each.ips))
    return zone or next(having, "")


def machine_name() -> str:
    return plain(socket.gethostname().partition(".")[0])


def plain(text: str) -> str:
    """Another machine's word, made safe for a terminal or a log."""
    return "".join(each if each.isprintable() else "?" for each in text[:128])
