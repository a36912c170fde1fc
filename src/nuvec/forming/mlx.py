"""Forming a ring on MLX's wire, where a connection is a link as soon as it is made."""

import contextlib
import socket

import anyio

from nuvec.config import descriptors
from nuvec.config.addresses import Address
from nuvec.config.options import Options
from nuvec.errors import ConfigError
from nuvec.forming.forming import Forming
from nuvec.forming.ring import check_next_rank, describe
from nuvec.net import sockets
from nuvec.net.network import Link, Network
from nuvec.net.stream import Stream, wait_readable
from nuvec.wire.forming import name_ranks, timed_out
from nuvec.wire.handshake import OPENING

_HELLO_TIMEOUT = 0.05  # a rank on nuvec's wire speaks as soon as it has connected


async def form_mlx_ring(
    hosts: list[list[Address]],
    rank: int,
    options: Options,
    *,
    listeners: list[socket.socket] | None = None,
) -> Network:
    """Return once both neighbours are connected; this wire tells nothing of the other ranks.

    `listeners` are bound sockets, one per wire, to use and to close in place of `hosts[rank]`.
    Raises `ConfigError` or `GroupTimeoutError`. Those, and cancelling, leave no socket open.
    """
    forming = _MlxRing(hosts, rank, options, listeners or [])
    return await forming.form(anyio.current_time() + options.form_timeout)


class _MlxRing(Forming[Network]):
    def __init__(
        self,
        hosts: list[list[Address]],
        rank: int,
        options: Options,
        listeners: list[socket.socket],
    ) -> None:
        self._hosts, self._rank, self._timeout = hosts, rank, options.timeout
        self._options = options
        self._left, self._right = (rank - 1) % len(hosts), (rank + 1) % len(hosts)
        self._wires = len(hosts[rank])
        self._listeners = [[listener] for listener in listeners]  # by wire
        self._accepted: dict[int, Stream] = {}  # by wire
        self._dialled: list[Stream] = []
        self._last_error = "no answer"

    async def _work(self) -> None:
        for rank, host in enumerate(self._hosts):
            if len(host) != self._wires:
                raise ConfigError(
                    f"rank {self._rank} has {self._wires} address(es) and rank {rank} has "
                    f'{len(host)}. With wire="mlx", list the same number for every rank.'
                )
        check_next_rank(self._hosts, self._rank)
        own = self._hosts[self._rank]
        peers = [address for host in self._hosts if host is not own for address in host]
        for address in own[len(self._listeners) :]:
            self._listeners.append(await sockets.listen(address, self._rank, self._options, peers))
        for wire, listeners in enumerate(self._listeners):
            for listener in listeners:
                self._tasks.start_soon(self._accept, wire, sockets.adopt(listener, self._options))
        # In order, since MLX listens on an address only once it has accepted on those before it.
        for address in self._hosts[self._right]:
            self._dialled.append(await self._dial(address))
        self._finish_if_linked()

    async def _dial(self, address: Address) -> Stream:
        backoff = sockets.backoff()
        while True:
            try:
                return await sockets.connect(address, self._options)
            except OSError as error:
                if descriptors.ran_out(error):
                    raise
                self._last_error = sockets.explain(error)
            await anyio.sleep(next(backoff))

    async def _accept(self, wire: int, listener: socket.socket) -> None:
        try:
            stream, source = await sockets.accept(listener)
        except OSError as error:
            if listener.fileno() >= 0:  # otherwise another address of this wire was dialled
                address, cause = self._hosts[self._rank][wire], sockets.explain(error)
                self._finish(ConfigError(f"rank {self._rank} cannot accept on {address}: {cause}"))
            return
        sockets.close_all(self._listeners[wire])
        try:
            if await _opens_with_hello(stream):
                self._finish(
                    ConfigError(
                        f'rank {self._rank} has wire="mlx", but the rank that dialled it from '
                        f'{source} has wire="nuvec". Set NUVEC_DISTRIBUTED_WIRE alike on all ranks.'
                    )
                )
        finally:
            self._accepted[wire] = stream
        self._finish_if_linked()

    def _finish_if_linked(self) -> None:
        if len(self._accepted) == len(self._dialled) == self._wires:
            accepted = tuple(self._accepted[wire] for wire in range(self._wires))
            links = [
                Link(self._left, accepted, (), self._timeout),
                Link(self._right, tuple(self._dialled), (), self._timeout),
            ]
            self._finish(Network(self._rank, len(self._hosts), describe(self._hosts), links))

    def _timeout_error(self) -> Exception:
        absent, details = set(), []
        if len(self._dialled) < self._wires:
            absent.add(self._right)
            address = self._hosts[self._right][len(self._dialled)]
            details.append(
                f"Rank {self._rank} last dialled rank {self._right} at {address}: "
                f"{self._last_error}."
            )
        if len(self._accepted) < self._wires:
            absent.add(self._left)
            details.append(
                f"Rank {self._left} has not dialled rank {self._rank}. An MLX rank may be waiting "
                "for the rank before it."
            )
        what = f"{name_ranks(sorted(absent), describe(self._hosts))} did not join"
        return timed_out(self._options.form_timeout, what, details, sorted(absent))

    def _abandon(self) -> None:
        for listeners in self._listeners:
            sockets.close_all(listeners)
        for stream in (*self._accepted.values(), *self._dialled):
            stream.close()


async def _opens_with_hello(stream: Stream) -> bool:
    """Whether the peer is on nuvec's wire, whose handshake must not be taken for an array."""
    with anyio.move_on_after(_HELLO_TIMEOUT), contextlib.suppress(OSError):
        await wait_readable(stream.socket)
    try:
        return stream.socket.recv(len(OPENING), socket.MSG_PEEK) == OPENING
    except OSError:
        return False
