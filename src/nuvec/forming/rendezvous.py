"""Forming a ring with no hostfile: the ranks swap addresses at rank 0 first."""

import dataclasses
import socket
from collections.abc import Sequence
from typing import NamedTuple

import anyio
import msgspec

from nuvec.config import descriptors
from nuvec.config.addresses import Address
from nuvec.config.options import ADVERTISE, Options, keeps_to_loopback
from nuvec.errors import ConfigError, GroupTimeoutError, PeerLostError
from nuvec.forming import status_port
from nuvec.forming.direct import RingNetwork
from nuvec.forming.forming import new_terms
from nuvec.forming.ring import form_ring
from nuvec.forming.star import Purpose, Star, form_star
from nuvec.net import loopback, names, sockets
from nuvec.net.listener import Handlers, Listener
from nuvec.net.network import Network
from nuvec.net.pending import PendingLink
from nuvec.wire.forming import name_ranks
from nuvec.wire.handshake import Verdict

_RING_CONNECTIONS = 4  # control and data, to each neighbour


async def form_ring_at(address: Address, rank: int, size: int, options: Options) -> Network:
    """Form a ring of two or more ranks, of which only rank 0's `address` is known.

    Raises `ConfigError`, `AuthenticationError` or `GroupTimeoutError`. Those, and cancelling,
    leave no socket open.
    """
    check_wire(options)
    deadline = anyio.current_time() + options.form_timeout
    advertised = Address.parse_advertised(options.advertise) if options.advertise else None
    await loopback.check_job([], options, advertises=True)
    if advertised and rank == 0:
        status_port.give_way(address.port)
    while True:
        # Behind a port mapping, `address` is not one of rank 0's own.
        hub = (
            await listen_on(names.every_interface(), address.port, 0, options)
            if advertised and rank == 0 and not keeps_to_loopback(options)
            else None
        )
        star = await form_star(
            address,
            rank,
            size,
            options,
            purpose=Purpose.RENDEZVOUS,
            listener=hub,
            deadline=deadline,
        )
        try:
            places, hosts, listener = await _swap_addresses(star, advertised, options, deadline)
        except PeerLostError:
            continue  # the lost rank may be restarted before the deadline
        finally:
            star.close()
        try:
            network = await form_ring(hosts, rank, options, listeners=[listener], deadline=deadline)
        except GroupTimeoutError as error:
            raise GroupTimeoutError(f"{error}{translation_advice(places)}", error.ranks) from None
        await status_port.serve(network, star.met_at, options, mapped=advertised is not None)
        return network


async def with_direct_links(star: Star, options: Options, deadline: float) -> Network:
    """A JACCL ring's side channel, with which ranks that share no cable can link over TCP."""
    terms = new_terms(Purpose.DIRECT, star.rank, star.size, 1, options)
    job, *_ = await star.all_gather(terms.instance, deadline=deadline)
    terms = dataclasses.replace(terms, job=job)
    _, hosts, bound = await _swap_addresses(star, None, options, deadline)
    # The network replaces these before the listener accepts anyone.
    handlers = Handlers(terms, lambda _: Verdict.BUSY, PendingLink.close, lambda _: None)
    listener = Listener(handlers, options, [bound])
    try:
        links = star.network().links
        network = RingNetwork(
            terms, options, hosts, star.addresses, links, listener, anyone_dials=True
        )
        await listener.open([])
    except BaseException:
        listener.close()
        raise
    return network


def check_wire(options: Options) -> None:
    if options.wire == "mlx":
        raise ConfigError(
            'wire="mlx" cannot form through NUVEC_DISTRIBUTED_RENDEZVOUS, since MLX ranks know '
            'only hostfiles. Set MLX_HOSTFILE and MLX_RANK, or use wire="nuvec".'
        )


class Place(NamedTuple):
    """Where a rank listens, and the address at which it reached rank 0.

    The zone of a link-local address names an interface of the rank that gave it.
    """

    host: str
    root: str
    advertised: str = ""
    # From rank 0 alone: its own address and the other end's, on its link to each other rank.
    paths: tuple[tuple[str, str], ...] = ()


def root_place(own_hosts: Sequence[str]) -> Place:
    """Rank 0's place, given its own address on its link to each rank."""
    outside = {host for host in own_hosts if not names.is_loopback(host)}
    if len(outside) > 1:
        return Place("::" if any(":" in host for host in outside) else "0.0.0.0", "127.0.0.1")
    host = outside.pop() if outside else own_hosts[0]
    return Place(host, host)


def listening_host(places: Sequence[Place], rank: int) -> str:
    # A rank that came by loopback is on rank 0's machine, and must be as reachable as rank 0.
    return places[0].host if names.is_loopback(places[rank].host) else places[rank].host


def dialling_host(places: Sequence[Place], rank: int, peer: int) -> str:
    """The address at which `rank` finds `peer`."""
    host = places[peer].advertised or places[peer].host
    beside_root = rank == 0 or names.is_loopback(places[rank].host)
    if not places[peer].advertised and (peer == 0 or names.is_loopback(host)):
        return places[0 if beside_root else rank].root
    if not Address(host, 0).is_link_local:
        return host
    # The peer is on the link by which this rank's machine, or the peer itself, met rank 0.
    way = places[0].paths[peer - 1][0] if beside_root else places[rank].host
    _, percent, zone = way.partition("%")
    return _bare(host) + percent + zone


def translation_advice(places: Sequence[Place]) -> str:
    """A line for a timeout, if ranks that advertise nothing were seen at another address."""
    hidden = set()
    for rank, (root, host) in enumerate(places[0].paths, start=1):
        if _bare(host) != _bare(places[rank].host):
            hidden.add(rank)
        if _bare(root) != _bare(places[rank].root):
            hidden.add(0)
    ranks = sorted(rank for rank in hidden if not places[rank].advertised)
    if not ranks:
        return ""
    return (
        f"\nAddresses are translated on the way to {name_ranks(ranks, [''] * len(places))}, as in "
        f"a container. There, set {ADVERTISE} to the host:port at which the others reach it."
    )


def _bare(host: str) -> str:
    return host.partition("%")[0]


async def _swap_addresses(
    star: Star, advertised: Address | None, options: Options, deadline: float
) -> tuple[list[Place], list[list[Address]], socket.socket]:
    if star.rank:
        mine = Place(*star.hosts[0])
    else:
        mine = root_place([own for own, _ in star.hosts])._replace(paths=tuple(star.hosts))
    mine = mine._replace(advertised=advertised.host if advertised else "")
    places = msgspec.convert(await star.all_gather(mine, deadline=deadline), list[Place])
    if advertised:
        host, port = loopback.host_behind(advertised, options), advertised.port
    else:
        host, port = listening_host(places, star.rank), 0
    listener = await listen_on(host, port, star.rank, options)
    try:
        # Fail now rather than in the ring, while the others would still wait for this rank to
        # come again. The star's own descriptors are about to be free.
        descriptors.require(_RING_CONNECTIONS - len(star.hosts))
        ports = await star.all_gather(listener.getsockname()[1], deadline=deadline)
        hosts = [
            [Address(dialling_host(places, star.rank, peer), port)]
            for peer, port in enumerate(msgspec.convert(ports, list[int]))
        ]
        return places, hosts, listener
    except BaseException:
        listener.close()
        raise


async def listen_on(host: str, port: int, rank: int, options: Options) -> socket.socket:
    """On the first IP address of `host`, and on any free port if `port` is 0."""
    address = Address(host, port)
    if port:
        first, *others = await sockets.listen(address, rank, options)
        sockets.close_all(others)
        return first
    try:
        endpoints = loopback.allowed(address, await names.resolve(address), "listen on", options)
        return sockets.bind(endpoints[0], options)
    except OSError as error:
        if descriptors.ran_out(error):
            raise
        raise ConfigError(
            f"rank {rank} cannot listen on a free port of {host}: {sockets.explain(error)}. "
            "List the ranks' addresses in MLX_HOSTFILE instead."
        ) from None
