"""This machine's network interfaces, and the addresses that they have now."""

import ipaddress
import socket

from nuvec.wire.discovery import MAX_ADDRESSES, MAX_INTERFACES, Interface

# Apple's own: AirDrop's two, and the links to a Mac's coprocessors.
_NOT_NETWORKS = ("awdl", "llw", "anpi")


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
        ips.sort(key=lambda ip: (ip.version, ip.version == 6 and not ip.is_link_local, int(ip)))
        empty = Interface(adapter.name, ())
        if usable := tuple(str(ip) for ip in ips if _can_bind(empty.host(ip))):
            found.append(Interface(adapter.name, usable[:MAX_ADDRESSES]))
    # A host of containers has an interface with only IPv6 for each of them.
    found.sort(key=lambda each: each.ips[0].version)
    return tuple(found[:MAX_INTERFACES])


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
