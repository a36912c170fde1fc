"""What processes that look for each other say, once they have proved the key.

A frame is MessagePack after its length: a list of profiles, which is a heartbeat if it is empty, or
bytes that time the link. Those are answered with no bytes.
"""

import ipaddress
from typing import Annotated

import msgspec

from nuvec.config.options import MAX_DISCOVER

MAX_FRAME = 1 << 20
MAX_INTERFACES, MAX_ADDRESSES = 32, 8  # the second is for each interface

_Name = Annotated[str, msgspec.Meta(max_length=128)]
_Port = Annotated[int, msgspec.Meta(ge=0, le=65535)]
_Rank = Annotated[int, msgspec.Meta(ge=0, lt=MAX_DISCOVER)]


class Interface(msgspec.Struct, frozen=True, array_like=True):
    name: _Name
    # With their prefixes and no zones, IPv4 first.
    addresses: Annotated[tuple[_Name, ...], msgspec.Meta(min_length=1, max_length=MAX_ADDRESSES)]

    @property
    def ips(self) -> list[ipaddress.IPv4Interface | ipaddress.IPv6Interface]:
        return [ipaddress.ip_interface(each) for each in self.addresses]

    def host(self, ip: ipaddress.IPv4Interface | ipaddress.IPv6Interface) -> str:
        """An address as it is dialled on this interface."""
        return f"{ip.ip}%{self.name}" if ip.version == 6 and ip.is_link_local else str(ip.ip)


class Reach(msgspec.Struct, frozen=True, array_like=True):
    """What one process has found of its way to another."""

    wires: Annotated[int, msgspec.Meta(ge=0)]
    rate: Annotated[int, msgspec.Meta(ge=0)] = 0  # bytes a second, if this end has timed it


class Seat(msgspec.Struct, frozen=True, array_like=True):
    instance: bytes
    machine: bytes


class Profile(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a process says of itself. Only it changes that, and each change raises the version."""

    instance: bytes  # random
    machine: bytes  # the same after a restart
    name: _Name  # the machine's
    port: _Port  # for discovery
    data_port: _Port
    size: Annotated[int, msgspec.Meta(ge=0, le=MAX_DISCOVER)]  # 0 while it is in no job
    version: int = 0
    heals: bool = False
    claim: _Rank | None = None
    last_rank: _Rank | None = None  # in this process's last group
    is_launcher: bool = False  # it takes a rank for a process that it will start
    is_ending: bool = False  # it only tells those who wait that the job has ended
    interfaces: Annotated[tuple[Interface, ...], msgspec.Meta(max_length=MAX_INTERFACES)] = ()
    advertised: _Name = ""
    linked: frozenset[bytes] = frozenset()
    tried: dict[bytes, Reach] = {}
    roster: tuple[Seat | None, ...] = ()  # by rank, once it has one

    @property
    def only_looks(self) -> bool:
        """As the doctor does. A worker that waits for a server has no size either, but it heals."""
        return not (self.size or self.heals)

    @property
    def rank(self) -> int | None:
        own = Seat(self.instance, self.machine)
        return self.roster.index(own) if own in self.roster else None


def decode(body: bytes) -> list[Profile] | bytes:
    """Raises `ValueError`."""
    try:
        message: list[Profile] | bytes = msgspec.msgpack.decode(body, type=list[Profile] | bytes)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
    for profile in message if isinstance(message, list) else ():
        has_rank = len(profile.roster) == profile.size and profile.rank is not None
        if (profile.roster and not has_rank) or (profile.claim or 0) >= max(profile.size, 1):
            raise ValueError("a profile with an impossible rank")
        if not all(each.ips for each in profile.interfaces):
            raise ValueError("an interface with no address")
    return message
