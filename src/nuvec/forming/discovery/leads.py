"""Addresses at which a process of the job may be: from announcements, and from `peers`."""

import contextlib
import logging
import socket
from collections.abc import Callable, Collection, Coroutine, Iterable
from typing import Any

import anyio
from anyio.abc import TaskGroup

from nuvec.config.addresses import DISCOVERY_PORTS, Address
from nuvec.config.options import Options
from nuvec.net import names, sockets
from nuvec.net.mdns import Announcement

OTHER_JOBS = "jobs"  # a kind of note

_MOST_HOSTS, _MOST_PORTS, _MOST_DIALS, _MOST_NOTES = 256, 16, 32, 8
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


class Leads:
    """Senders take turns, one dial each, so that a flood delays only its own sender."""

    def __init__(self, follow: Follow, tasks: TaskGroup) -> None:
        self._follow, self._tasks = follow, tasks
        self._queues: dict[str, dict[int, Announcement]] = {}  # by host, and then by port
        self._dials = anyio.Semaphore(_MOST_DIALS)

    def add(self, lead: Announcement) -> None:
        host = lead.address.host
        if host not in self._queues and len(self._queues) < _MOST_HOSTS:
            self._queues[host] = {}
            self._tasks.start_soon(self._drain, host)
        if (queue := self._queues.get(host)) is not None and len(queue) < _MOST_PORTS:
            queue[lead.address.port] = lead

    async def ask(self, peer: Address) -> None:
        """Dial each port that a process there may have."""
        _, sockaddr = (await names.resolve(peer))[0]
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

    async def _drain(self, host: str) -> None:
        queue = self._queues[host]
        while queue:
            async with self._dials:
                await self._follow(queue.pop(next(iter(queue))))
            await anyio.sleep(_BETWEEN_DIALS)
        del self._queues[host]


class Notes:
    """Sentences on those who cannot take part. Only the first few of each kind are kept."""

    def __init__(self) -> None:
        self._kinds: dict[str, dict[str, str]] = {}

    def add(self, kind: str, who: str, sentence: str) -> None:
        notes = self._kinds.setdefault(kind, {})
        if who not in notes and len(notes) < _MOST_NOTES:
            notes[who] = sentence
            logger.info("%s", sentence)

    @staticmethod
    def lines(of: Iterable["Notes"], but: Collection[str]) -> list[str]:
        """One for each stranger. That it has another job name is the least that can be said."""
        kinds = [each for notes in of for each in notes._kinds.items()]
        kinds.sort(key=lambda each: each[0] != OTHER_JOBS)
        latest = {who: line for _, notes in kinds for who, line in notes.items() if who not in but}
        return list(reversed(latest.values()))
