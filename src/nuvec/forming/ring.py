"""Forming a ring: each rank accepts the one before it and dials the one after."""

import contextlib
import dataclasses
import logging
import socket
from collections.abc import Sequence

import anyio

from nuvec.config.addresses import Address
from nuvec.config.options import Options
from nuvec.engines import native
from nuvec.engines.choice import check_engine, choose_engine, lacks_openssl
from nuvec.errors import ConfigError, NuvecError
from nuvec.forming import extra_links
from nuvec.forming.direct import RingNetwork
from nuvec.forming.exchange import StatusExchange
from nuvec.forming.forming import Forming, Loan, new_listener, new_terms, with_id
from nuvec.net import loopback, names, native_tls, sockets
from nuvec.net.dialler import Dialler
from nuvec.net.listener import Handlers
from nuvec.net.network import Link, Network
from nuvec.net.pending import PendingLink
from nuvec.wire.forming import LEFT, RIGHT, RingForming, Status
from nuvec.wire.handshake import ENDING, Purpose, Terms, Verdict

logger = logging.getLogger("nuvec")


async def form_ring(
    hosts: list[list[Address]],
    rank: int,
    options: Options,
    *,
    listeners: list[socket.socket] | None = None,
    deadline: float | None = None,
    loan: Loan | None = None,
) -> Network:
    """Return once every link of a ring of two or more ranks exists.

    `listeners` are bound sockets to use, and to close, in place of binding `hosts[rank]`.
    `deadline`, on anyio's clock, stands in for `options.form_timeout` from now.

    Raises `ConfigError`, `AuthenticationError` or `GroupTimeoutError`. Those, and cancelling,
    leave no socket open.
    """
    if deadline is None:
        deadline = anyio.current_time() + options.form_timeout
    try:
        needs_stream_engine = await _needs_stream_engine(hosts, options)
    except BaseException:
        sockets.close_all(listeners or [])
        raise
    if needs_stream_engine:  # Decided before any link, since that engine cannot share memory.
        options = dataclasses.replace(options, engine="stream")
    network = await _Ring(hosts, rank, options, listeners or [], loan).form(deadline)
    network.needs_stream_engine = needs_stream_engine
    return network


async def _needs_stream_engine(hosts: list[list[Address]], options: Options) -> bool:
    """Whether this rank has no OpenSSL, in a job that spans machines. Raises `ConfigError`."""
    outside = {
        address.host: address for host in hosts for address in host if not address.is_loopback
    }
    if not (outside and native.is_built() and lacks_openssl(options, spans_machines=True)):
        return False
    with anyio.move_on_after(loopback.RESOLVING_SECONDS):
        if all([await names.is_local(address) for address in outside.values()]):
            return False
    check_engine(options, spans_machines=True)
    why = choose_engine(options, spans_machines=True).why
    logger.warning("the slower stream engine serves, since %s. %s", why, native_tls.WAYS_OUT)
    return True


def describe(hosts: Sequence[Sequence[Address]]) -> list[str]:
    """Where each rank is, for messages."""
    return [", ".join(str(address) for address in host if address.port) for host in hosts]


def check_next_rank(hosts: Sequence[Sequence[Address]], rank: int) -> None:
    """Raise `ConfigError` unless `rank` has real addresses to dial."""
    following = (rank + 1) % len(hosts)
    for address in hosts[following]:
        if address.port == 0:
            raise ConfigError(
                f"rank {rank} must dial rank {following}, but its address {address} is a "
                "placeholder. Give the next rank's real address and port."
            )


class _Ring(Forming[Network]):
    """One rank's forming: moves statuses between its two links and the state machine."""

    def __init__(
        self,
        hosts: list[list[Address]],
        rank: int,
        options: Options,
        listeners: list[socket.socket],
        loan: Loan | None,
    ) -> None:
        size = len(hosts)
        self._terms = with_id(new_terms(Purpose.RING, rank, size, len(hosts[rank]), options), loan)
        self._hosts, self._options = hosts, options
        self._left, self._right = (rank - 1) % size, (rank + 1) % size
        far = set(range(size)) - {self._left, rank, self._right}
        direct = any(address.port for peer in far for address in hosts[peer])
        ring_only = not extra_links.may_try(hosts, rank, options)
        self._state = RingForming(
            rank, size, self._terms.instance, direct=direct, ring_only=ring_only
        )
        self._extra: extra_links.ExtraLinks | None = None
        self._dial_seconds = 0.0  # how long the dial of the right link took
        handlers = Handlers(self._terms, self._admit, self._take, self._finish, self._finish)
        self._listener = new_listener(handlers, options, listeners, loan)
        self._dialler = Dialler(self._terms, options, self._right, self._refresh, self._on_shortage)
        self._exchanges: dict[int, StatusExchange] = {}  # by side
        self._same_path: tuple[int, ...] = ()

    async def _work(self) -> None:
        check_next_rank(self._hosts, self._terms.rank)
        own = self._hosts[self._terms.rank]
        peers = [address for host in self._hosts if host is not own for address in host]
        await loopback.check_job([*own, *peers], self._options)
        await self._listener.open(own, peers)
        if self._terms.instance == ENDING:  # A rank may have lost both its neighbours.
            for peer, host in enumerate(self._hosts):
                if peer != self._terms.rank and host[0].port:
                    self._tasks.start_soon(self._tell_of_the_end, peer)
            return
        for pause in sockets.backoff():
            started = anyio.current_time()
            pending = await self._dialler.dial(self._hosts[self._right])
            self._dial_seconds = anyio.current_time() - started
            if pending is not None:
                await self._start(RIGHT, pending).closed.wait()
            await anyio.sleep(pause)

    async def _tell_of_the_end(self, peer: int) -> None:
        dialler = Dialler(self._terms, self._options, peer)
        with contextlib.suppress(NuvecError):
            for pause in sockets.backoff():
                await dialler.dial(self._hosts[peer])
                await anyio.sleep(pause)

    def _admit(self, caller: Terms) -> Verdict:
        if caller.rank != self._left:
            return Verdict.DISAGREED
        if self._outcome is not None:
            return Verdict.BUSY
        exchange = self._exchanges.get(LEFT)
        if exchange is None:
            return Verdict.WELCOME
        if exchange.finished and caller.instance != exchange.pending.peer.instance:
            return Verdict.BUSY  # the left rank has formed and left, but its data is unread
        return exchange.claim.judge(caller, anyio.current_time())

    def _take(self, pending: PendingLink) -> None:
        if self._admit(pending.peer) is not Verdict.WELCOME:
            pending.close()
            return
        self._drop(LEFT)
        self._start(LEFT, pending)

    def _on_shortage(self, error: OSError) -> None:
        if not self._listener.is_handshaking:  # otherwise strangers could make the forming fail
            self._finish(error)

    def _start(self, side: int, pending: PendingLink) -> StatusExchange:
        exchange = StatusExchange(
            pending, lambda: self._status(side), lambda exchange: self._changed(side, exchange)
        )
        self._exchanges[side] = exchange
        self._state.linked(side, is_tcp=not pending.memory)
        if self._terms.size == 2 and len(self._exchanges) == 2:
            sides = (LEFT, RIGHT) if self._terms.rank == 0 else (RIGHT, LEFT)
            self._same_path = _same_path_wires(*(self._exchanges[each].pending for each in sides))
        self._tasks.start_soon(self._run, exchange)
        return exchange

    async def _run(self, exchange: StatusExchange) -> None:
        await exchange.run()
        # That neighbour may have formed by now, while this rank still waits for its other one.
        await exchange.send_heartbeats(self._terms.rank)

    def _status(self, side: int) -> Status:
        problem = self._dialler.problem if side == LEFT else self._listener.problem
        return self._state.status(side, problem, self._same_path)

    def _changed(self, side: int, exchange: StatusExchange) -> None:
        if self._outcome is not None:
            return
        if exchange.broken:
            self._drop(side)
        self._go_on(exchange.broken or self._state.hear(side, exchange.heard))

    def _tried(self, has_extra_links: bool) -> None:
        if self._outcome is None:
            self._go_on(self._state.tried(has_extra_links))

    def _go_on(self, keeps_links: bool) -> None:
        if not keeps_links:
            self._drop(LEFT)
            self._drop(RIGHT)
        self._follow_with_extra_links()
        if sum(each.finished for each in self._exchanges.values()) == 2:
            self._finish(self._network())
        self._refresh()

    def _follow_with_extra_links(self) -> None:
        is_wanted = self._state.wants_extra_links
        if self._extra and not (is_wanted and self._extra.handlers.terms.job == self._state.job):
            self._extra.close()
            self._extra = None
        if is_wanted and not self._extra:
            self._extra = extra_links.ExtraLinks(
                self._direct_terms(), self._options, self._hosts, self._dial_seconds, self._finish
            )
            self._listener.also_serve(self._extra.handlers)
            self._tasks.start_soon(self._extra.run, self._tried)

    def _direct_terms(self) -> Terms:
        return dataclasses.replace(
            self._terms, purpose=Purpose.DIRECT, wires=1, job=self._state.job
        )

    def _refresh(self) -> None:
        for exchange in self._exchanges.values():
            exchange.refresh()

    def _drop(self, side: int) -> None:
        if exchange := self._exchanges.pop(side, None):
            exchange.close()
            if not self._state.broken(side):
                self._drop(1 - side)
            self._follow_with_extra_links()

    def _timeout_error(self) -> Exception:
        notes = (self._listener.problem, self._dialler.problem)
        return self._state.timeout_error(self._options.form_timeout, describe(self._hosts), notes)

    def _abandon(self) -> None:
        self._listener.close()
        if self._extra:
            self._extra.close()
        for exchange in self._exchanges.values():
            exchange.close()

    def _network(self) -> Network:
        left, right = (self._exchanges[side].pending for side in (LEFT, RIGHT))
        links = [left.link(), right.link()]
        if self._terms.size == 2:
            same_path = set(self._same_path) & set(self._exchanges[LEFT].heard.same_path)
            to_zero, to_one = (left, right) if self._terms.rank == 0 else (right, left)
            links = [_merge(to_zero, to_one, same_path)]
        return RingNetwork(
            self._direct_terms(),
            self._options,
            self._hosts,
            describe(self._hosts),
            links,
            self._listener,
            anyone_dials=self._state.direct,
            extra_links=self._extra.links if self._extra else (),
        )


def _same_path_wires(to_zero: PendingLink, to_one: PendingLink) -> tuple[int, ...]:
    """The wires to rank 1 that join the same two IP addresses as one to rank 0.

    If all that answer do, and the ranks list equally many, the rest are taken to pair up as well.
    """
    same = [wire for wire, path in to_one.paths.items() if path in to_zero.paths.values()]
    pair_up = len(same) == len(to_one.paths) and to_zero.wires == to_one.wires
    return tuple(range(to_one.wires) if pair_up else same)


def _merge(to_zero: PendingLink, to_one: PendingLink, same_path: set[int]) -> Link:
    """The one link of a ring of two. A second connection over the same path would add nothing."""
    link, other = to_zero.link(), to_one.link()
    if not (link.mender and other.mender):  # It is in shared memory.
        other.close()
        return link
    kept = []
    for wire in other.mender.wires:
        if wire.number not in same_path:
            kept.append(wire)
            continue
        if wire.connections:
            wire.connections.close()
        for twin in link.mender.wires:  # Rank 0 can now tell at once that rank 1 has ended.
            if not twin.route and to_zero.paths.get(twin.number) == to_one.paths.get(wire.number):
                twin.route = wire.route
                break
    link.mender.wires = [*link.mender.wires, *kept]
    added = [wire.connections for wire in kept if wire.connections]
    return dataclasses.replace(
        link,
        data=link.data + tuple(each.data for each in added),
        control=link.control + tuple(each.control for each in added),
    )
