"""Choosing the wires to another process: one for each network that the two share.

An address counts only once that very process has answered at it. The likely ones are tried first,
so that where they cover every interface, no time goes on the others.
"""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import NamedTuple

import anyio

from nuvec.config.addresses import Address
from nuvec.forming.discovery.link import DiscoveryLink
from nuvec.net import interfaces
from nuvec.wire.discovery import Profile

# What an address that leads nowhere costs. Only the first wire is worth waiting long for.
CONNECT_SECONDS, _FURTHER_SECONDS = 0.6, 0.25
_MOST_GUESSES = 64  # at once; macOS gives a whole process 256 descriptors

# Gives a link if the far process is at that address, and connects within the seconds.
Dial = Callable[[Address, float], Awaitable[DiscoveryLink | None]]


class _Guess(NamedTuple):
    host: str
    far_interface: str
    is_near: bool = True  # or behind a router or a tunnel


async def choose(
    own: Profile, far: Profile, known: Sequence[Address], dial: Dial
) -> list[DiscoveryLink]:
    """`known` are addresses that have led to `far`, which it may not know itself."""
    beside = Address("127.0.0.1", far.port)
    if far.machine == own.machine and (link := await dial(beside, CONNECT_SECONDS)):
        return [link]
    wires: dict[str, DiscoveryLink] = {}  # by the far interface

    def used_here() -> set[str]:
        return {interfaces.name_of(link.own_host, own.interfaces) for link in wires.values()}

    async def try_all(guesses: Iterable[_Guess]) -> None:
        answered: dict[_Guess, DiscoveryLink | None] = dict.fromkeys(list(guesses)[:_MOST_GUESSES])

        async def try_one(guess: _Guess) -> None:
            seconds = _FURTHER_SECONDS if wires else CONNECT_SECONDS
            answered[guess] = await dial(Address(guess.host, far.port), seconds)

        async with anyio.create_task_group() as tasks:
            for guess in answered:
                tasks.start_soon(try_one, guess)
        for guess, link in answered.items():
            # A machine answers for all its addresses on any of its networks.
            here = link and interfaces.name_of(link.own_host, own.interfaces)
            if link and (guess.is_near or here not in used_here()):
                wires.setdefault(guess.far_interface, link)

    mine = [(each, ip) for each in own.interfaces for ip in each.ips]
    # An address that this machine has too, such as a container bridge's, leads back to it.
    taken = {ip.ip for _, ip in mine if ip.version == 4 or not ip.is_link_local}
    theirs = [(each.name, ip) for each in far.interfaces for ip in each.ips if ip.ip not in taken]
    await try_all(
        _Guess(str(ip.ip), name)
        for name, ip in theirs
        if ip.version == 4 and any(ip.ip in each.network for _, each in mine)
    )
    rest = [(name, ip) for name, ip in theirs if name not in wires]
    unused = [(each, ip) for each, ip in mine if each.name not in used_here()]
    heard = [each.host for each in known]
    # Nothing says which of this machine's links a link-local address is on.
    near = [
        _Guess(each.host(ip), name)
        for name, ip in rest
        for each, own_ip in unused
        if ip.version == 6 and ip.ip in own_ip.network
    ]
    near.sort(key=lambda guess: ("%" not in guess.host, guess.host not in heard))
    routed = [_Guess(str(ip.ip), name, False) for name, ip in rest if not ip.is_link_local]
    if unused:
        await try_all([*near, *routed])
    if not wires:  # It is behind a port mapping.
        await try_all(_Guess(host, host, False) for host in (far.advertised, *heard) if host)
    return list(wires.values())
