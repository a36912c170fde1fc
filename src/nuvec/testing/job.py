"""The ports, and for JACCL the emulated cables, that make some ranks one job."""

import contextlib
import dataclasses
import numbers
import operator
import resource
import secrets
import signal
import socket
import sys
from collections.abc import Sequence
from typing import Self

import anyio

from nuvec import Group
from nuvec.api.forming import check
from nuvec.config import environment
from nuvec.config.addresses import Address
from nuvec.config.devices import MAX_MESH, Topology
from nuvec.config.environment import JacclSetup, RingSetup
from nuvec.config.hostfile import MAX_WIRES
from nuvec.config.options import Backend, Options, given
from nuvec.engines import verbs
from nuvec.engines.emulator import Cluster
from nuvec.net import service
from nuvec.testing.rank import Place, Rank, close_ranks

_LOOPBACK = "127.0.0.1"


def checked_size(size: object) -> int:
    if isinstance(size, bool) or not hasattr(size, "__index__"):
        raise TypeError(f"the number of ranks must be a whole number, not {size!r}")
    if (count := operator.index(size)) < 1:
        raise ValueError(f"a group needs at least 1 rank, not {count}")
    return count


def _allow_descriptors(count: int) -> None:
    """Raise the limit on open files. macOS's default is 256, which twenty ranks use up."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        with contextlib.suppress(ValueError, OSError):
            wanted = count if hard == resource.RLIM_INFINITY else min(count, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class Job:
    """The addresses and options of each rank. `form` starts the ranks in this process."""

    def __init__(
        self, options: Sequence[Options], *, wires: int = 1, cabling: Topology | None = None
    ) -> None:
        """One rank for each of `options`. With `cabling` they use JACCL, and `wires` cables."""
        self.size = len(options)
        _allow_descriptors(256 + 64 * self.size * wires)
        self.cluster: Cluster | None = None
        self.listeners: list[list[socket.socket]] = [[] for _ in options]
        self.ranks: list[Rank] = []
        self._pulled: list[tuple[int, int, int]] = []
        self._wires = wires
        with contextlib.ExitStack() as self._held:
            self.places = self._on_jaccl(options, cabling) if cabling else self._on_tcp(options)
            self._held = self._held.pop_all()

    @classmethod
    def checked(
        cls, size: int, backend: Backend | str, options: Options | None, wires: int = 1
    ) -> Self:
        """From a user's arguments. Unless they say otherwise, the job has a key of its own."""
        size = checked_size(size)
        if options is None:
            options = Options()
        elif not isinstance(options, Options):
            raise TypeError(f"options must be a nuvec.Options, not a {type(options).__name__}")
        if "key" not in given(options) and options.wire != "mlx":
            options = dataclasses.replace(options, key=secrets.token_hex(16))
        if isinstance(wires, bool) or not isinstance(wires, numbers.Integral):
            raise TypeError(f"wires must be a whole number, not {wires!r}")
        if not 1 <= wires <= MAX_WIRES:
            raise ValueError(f"wires must be from 1 to {MAX_WIRES}, not {wires}")
        if wires > 1 and "shared_memory" not in given(options):  # which would take their place
            options = dataclasses.replace(options, shared_memory=False)
        check(named := environment.backend_named(backend), options)
        if named != Backend.JACCL:
            return cls([options] * size, wires=wires)
        if wires > 1:
            raise ValueError('wires are for backend="ring"')
        return cls([options] * size, cabling="mesh" if size <= MAX_MESH else "ring")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def form(self) -> list[Group]:
        self.ranks = [
            Rank(place, listeners, self)
            for place, listeners in zip(self.places, self.listeners, strict=True)
        ]
        errors: list[Exception] = []

        async def join(rank: Rank) -> None:
            try:
                await rank.group()
            except Exception as error:
                errors.append(error)
                tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            for rank in self.ranks:
                tasks.start_soon(join, rank)
        if errors:
            raise errors[0]
        return [rank.default() for rank in self.ranks]

    def close(self) -> None:
        """Not a coroutine, so that no cancel can leave anything open. It waits for no peer."""
        with self._held:
            self.close_groups()

    def close_groups(self) -> None:
        """Make every call of every rank raise, `init_backend` included."""
        if not all(rank.closed for rank in self.ranks):
            service.spawn(close_ranks(self.ranks)).result()

    # Fault injection: what a `Rank` calls for the effects that reach beyond it

    def cut(self, one: int, other: int) -> None:
        if self.cluster:
            for cable in range(self._wires):
                self.cluster.pull(one, other, cable=cable)
                self._pulled.append((one, other, cable))
        else:
            self.ranks[one].cut_from(other)
            self.ranks[other].note_cut()

    def mend(self) -> None:
        while self.cluster and self._pulled:
            one, other, cable = self._pulled.pop()
            self.cluster.pull(one, other, cable=cable, pulled=False)

    def strike(self, number: signal.Signals) -> None:
        """No signal is sent: the ranks share this process, so they simulate the fault."""

    # Addresses and cables

    def _on_tcp(self, options: Sequence[Options]) -> list[Place]:
        wires = range(self._wires if self.size > 1 else 0)
        hosts = [[self._listen(rank) for _ in wires] for rank in range(self.size)]
        return [Place(RingSetup(hosts, rank), each) for rank, each in enumerate(options)]

    def _on_jaccl(self, options: Sequence[Options], shape: Topology) -> list[Place]:
        verbs.require_built()
        # One rank has no cable, but still needs a machine with a device.
        cluster = self._held.enter_context(Cluster(max(self.size, 2), shape, self._wires))
        self.cluster = cluster
        matrix = tuple(row[: self.size] for row in cluster.matrix[: self.size])
        hub = self._listen(0)
        return [
            Place(JacclSetup(rank, matrix, hub, shape == "ring"), each, cluster.library(rank))
            for rank, each in enumerate(options)
        ]

    def _listen(self, rank: int) -> Address:
        """Listen on a free port now, so that no other process can take it before forming."""
        listener = self._bind(0)
        port = listener.getsockname()[1]
        if sys.platform == "linux":  # only Linux lets a second socket reserve it for re-forming
            self._bind(port)
        listener.listen()
        self.listeners[rank].append(listener)
        return Address(_LOOPBACK, port)

    def _bind(self, port: int) -> socket.socket:
        sock = self._held.enter_context(socket.socket())
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind((_LOOPBACK, port))
        return sock
