"""Dialling and proving the links of the direct route, while a ring forms.

Each rank dials its higher partners. A route may pass a handshake and yet drop large packets, so a
link counts only once a full-sized frame has crossed it both ways.
"""

import contextlib
import logging
from collections.abc import Callable, Sequence

import anyio
from anyio.abc import TaskGroup

from nuvec.config.addresses import Address
from nuvec.config.options import Options
from nuvec.errors import NuvecError
from nuvec.net import sockets
from nuvec.net.dialler import Dialler
from nuvec.net.listener import Handlers
from nuvec.net.network import Link
from nuvec.net.pending import PendingLink
from nuvec.net.stream import receive_exactly
from nuvec.plans.direct import LEAST_RANKS
from nuvec.plans.moves import Place
from nuvec.wire import control
from nuvec.wire.handshake import Terms, Verdict

PROOF_BYTES = 1 << 16  # more than one packet of any network holds
# The wait for the next link: this long, and so many times what the ring's own dial took. A route
# that is much slower than the ring's would not make small calls quicker.
PATIENCE, _DIALS = 0.5, 4

logger = logging.getLogger("nuvec")


def far_partners(rank: int, size: int) -> set[int]:
    """The partners on the direct route that are no neighbours."""
    place = Place(rank, size)
    return place.partners() - {place.around(-1), place.around(1)}


def may_try(hosts: Sequence[Sequence[Address]], rank: int, options: Options) -> bool:
    dialled = (hosts[peer] for peer in far_partners(rank, len(hosts)) if peer > rank)
    has_addresses = all(any(address.port for address in host) for host in dialled)
    return options.extra_links and len(hosts) >= LEAST_RANKS and has_addresses


class ExtraLinks:
    """One rank's attempt. `handlers` are for its listener."""

    def __init__(
        self,
        terms: Terms,
        options: Options,
        hosts: Sequence[Sequence[Address]],
        dial_seconds: float,
        on_error: Callable[[Exception], None],
    ) -> None:
        self.handlers = Handlers(terms, self._admit, self._take, on_error)
        self.links: list[Link] = []  # those that are proved
        self._terms, self._options, self._hosts = terms, options, hosts
        self._patience = PATIENCE + _DIALS * dial_seconds
        self._partners = far_partners(terms.rank, terms.size)
        self._made: dict[int, PendingLink] = {}  # by peer, proved or not
        self._tasks: TaskGroup | None = None  # while it waits for links
        self._scope = anyio.CancelScope()

    async def run(self, on_outcome: Callable[[bool], None]) -> None:
        """Say whether every link is proved. Then keep them alive, until it is cancelled or closed.

        Once it is closed, it says nothing.
        """
        with self._scope:
            await self._link()
            if self._scope.cancel_called:
                return
            missing = self._partners - {link.peer for link in self.links}
            if missing:
                logger.info(
                    "rank %d has no extra link to rank %d, so small collectives go round the ring",
                    self._terms.rank,
                    min(missing),
                )
            on_outcome(not missing)
            await self._send_heartbeats()

    def close(self) -> None:
        self._scope.cancel()
        for pending in self._made.values():
            pending.close()

    async def _link(self) -> None:
        try:
            async with anyio.create_task_group() as self._tasks:
                self._tasks.cancel_scope.deadline = anyio.current_time() + self._patience
                for peer in sorted(self._partners):
                    if peer > self._terms.rank:
                        self._tasks.start_soon(self._dial, peer)
                await anyio.sleep_forever()
        finally:
            self._tasks = None

    def _admit(self, caller: Terms) -> Verdict:
        is_expected = caller.rank < self._terms.rank and caller.rank in self._partners
        is_open = self._tasks and not self._scope.cancel_called and caller.rank not in self._made
        return Verdict.WELCOME if is_expected and is_open else Verdict.BUSY

    def _take(self, pending: PendingLink) -> None:
        if self._tasks and self._admit(pending.peer) is Verdict.WELCOME:
            self._made[pending.peer.rank] = pending
            self._tasks.start_soon(self._prove, pending)
        else:
            pending.close()

    async def _dial(self, peer: int) -> None:
        dialler = Dialler(self._terms, self._options, peer)
        addresses = [address for address in self._hosts[peer] if address.port]
        for pause in sockets.backoff():
            pending = None
            with contextlib.suppress(NuvecError):  # Another job has those addresses.
                pending = await dialler.dial(addresses, self._patience)
            if pending and self._scope.cancel_called:
                return pending.close()
            if pending:
                self._made[peer] = pending
                return await self._prove(pending)
            if not dialler.was_busy:  # If it is, it has yet to hear that the ring is whole.
                break
            await anyio.sleep(pause)
        self._stop_waiting()

    async def _prove(self, pending: PendingLink) -> None:
        link = pending.link()
        stream, has_dialled = link.data[0], link.peer > self._terms.rank
        try:
            if has_dialled:
                await stream.send(bytes(PROOF_BYTES))
            frame = await receive_exactly(stream, PROOF_BYTES)
            if not has_dialled:
                await stream.send(frame)
        except OSError:
            return self._stop_waiting()
        self.links.append(link)
        if len(self.links) == len(self._partners):
            self._stop_waiting()
        elif self._tasks:
            self._tasks.cancel_scope.deadline = anyio.current_time() + self._patience

    def _stop_waiting(self) -> None:
        if self._tasks:
            self._tasks.cancel_scope.cancel()

    async def _send_heartbeats(self) -> None:
        """A partner may form long before this rank, and would then take it for lost."""
        while self.links:
            await anyio.sleep(min(link.peer_timeout for link in self.links) / 4)
            for link in self.links:
                heartbeat = control.pack(control.Kind.HEARTBEAT, self._terms.rank, link.peer)
                with contextlib.suppress(OSError):  # The engine will find out why.
                    await link.control[0].send(heartbeat)
