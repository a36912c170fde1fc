"""Addresses at which a process of the job may be: from announcements, and from `peers`."""

import contextlib
import logging
import socket
from collections import defaultdict
from collections.abc import Callable, Coroutine, Sequence
from ipaddress import IPv4Network, IPv6Network, ip_address
from typing import Any

import anyio
from anyio.abc import TaskGroup

from nuvec.config.addresses import DISCOVERY_PORTS, Address
from nuvec.config.options import Options
from nuvec.net import names, sockets
from nuvec.net.mdns import Announcement

OTHER_JOBS, CALLERS = "jobs", "callers"  # kinds of notes

_MOST_HOSTS, _MOST_DIALS = 256, 16  # for each network
_MOST_PORTS, _MOST_NOTES = 16, 8
_BETWEEN_DIALS = 0.02  # to one host
_LONGEST_PAUSE = 2.0  # between rounds of dials to one of `peers`

logger = logging.getLogger("nuvec.discovery")

Follow = Callable[[Announcement], Coroutine[Any, Any, None]]


def listen(ports: range, options: Options) -> socket.socket:
    """On every interface, at the first of `ports` that is free, or else at any."""
    host = names.every_interface()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in ports:
        with contextlib.suppress(OSError):
            return sockets.bind((family, (host, port)), options)
    return sockets.bind((family, (host, 0)), options)


class _Network:
    """The announcements that wait for a dial, from the senders on one network."""

    def __init__(self) -> None:
        self.queues: dict[str, dict[int, Announcement]] = {}  # by host, and then by port
        self.dials = anyio.Semaphore(_MOST_DIALS)


class Leads:
    """Senders take turns, one dial each, and networks do not wait for each other.

    So a flood delays only its own sender, or with forged addresses, only their network.
    """

    def __init__(self, follow: Follow, tasks: TaskGroup) -> None:
        self.subnets: list[IPv4Network | IPv6Network] = []  # this machine's
        self._follow, self._tasks = follow, tasks
        self._networks: defaultdict[object, _Network] = defaultdict(_Network)

    def add(self, lead: Announcement) -> None:
        host, port = lead.address.host, lead.address.port
        ip, zone = ip_address(host), host.partition("%")[2]
        network = self._networks[zone or next((each for each in self.subnets if ip in each), None)]
        if host not in network.queues and len(network.queues) < _MOST_HOSTS:
            network.queues[host] = {}
            self._tasks.start_soon(self._drain, network, host)
        queue = network.queues.get(host)
        if queue is not None and (len(queue) < _MOST_PORTS or port in DISCOVERY_PORTS):
            queue[port] = lead

    async def ask(self, peer: Address) -> None:
        """Dial each port that a process there may have."""
        for _, sockaddr in await names.resolve(peer):
            async with anyio.create_task_group() as tasks:
                for port in [peer.port] if peer.port else DISCOVERY_PORTS:
                    address = Address(names.host_of(sockaddr), port)
                    tasks.start_soon(self._follow, Announcement(address, {}))

    async def keep_asking(self, peer: Address, notes: "Notes") -> None:
        pause = 0.1
        while True:
            try:
                await self.ask(peer)
            except OSError as error:
                notes.add("peers", peer.host, f"{peer.host} cannot be asked: {error}.")
            await anyio.sleep(pause)
            pause = min(1.3 * pause, _LONGEST_PAUSE)

    async def _drain(self, network: _Network, host: str) -> None:
        queue = network.queues[host]
        while queue:
            async with network.dials:
                await self._follow(queue.pop(min(queue, key=lambda p: p not in DISCOVERY_PORTS)))
            if len(network.queues) >= _MOST_HOSTS:  # Another sender may be waiting for room.
                break
            await anyio.sleep(_BETWEEN_DIALS)
        del network.queues[host]


class Notes:
    """Sentences on those who cannot take part. Only the first few of each kind are kept.

    A note is on the id in an announcement, or else on a host. One on a host says less, so it is
    left out if there is a better word on that host.
    """

    def __init__(self) -> None:
        self._kinds: dict[str, dict[str, str]] = {}
        self._known_hosts = {"127.0.0.1"}

    def know(self, host: str) -> None:
        if len(self._known_hosts) < _MOST_HOSTS:
            self._known_hosts.add(host)

    def add(self, kind: str, who: str, sentence: str) -> None:
        notes = self._kinds.setdefault(kind, {})
        if who not in notes and who not in self._known_hosts and len(notes) < _MOST_NOTES:
            notes[who] = sentence
            if kind != CALLERS:  # A caller's announcement may be just behind it.
                logger.info("%s", sentence)

    @staticmethod
    def lines(of: Sequence["Notes"], but: set[str]) -> list[str]:
        """One for each stranger. That it has another job name is the least that can be said."""
        but = but.union(*(notes._known_hosts for notes in of))
        kinds = [each for notes in of for each in notes._kinds.items()]
        kinds.sort(key=lambda each: each[0] != OTHER_JOBS)
        latest = {who: line for _, notes in kinds for who, line in notes.items() if who not in but}
        return list(reversed(latest.values()))
