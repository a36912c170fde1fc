"""Forming a ring with no hostfile: the ranks swap addresses at rank 0 first."""

import dataclasses

import anyio
import msgspec

from nuvec.config import descriptors
from nuvec.config.addresses import Address
from nuvec.config.options import Options, keeps_to_loopback
from nuvec.errors import ConfigError, GroupTimeoutError, PeerLostError
from nuvec.forming import status_port
from nuvec.forming.addresses import Card, Meeting, listen_on, meet, translation_advice
from nuvec.forming.direct import RingNetwork
from nuvec.forming.forming import new_terms
from nuvec.forming.ring import form_ring
from nuvec.forming.star import Purpose, Star, form_star
from nuvec.net import loopback, names
from nuvec.net.listener import Handlers, Listener
from nuvec.net.network import Network
from nuvec.net.pending import PendingLink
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
            meeting = await _meet(star, advertised, options, deadline)
        except PeerLostError:
            continue  # the lost rank may be restarted before the deadline
        finally:
            star.close()
        try:
            network = await form_ring(
                meeting.hosts, rank, options, listeners=meeting.listeners, deadline=deadline
            )
        except GroupTimeoutError as error:
            advice = translation_advice(meeting.cards)
            raise GroupTimeoutError(f"{error}{advice}", error.ranks) from None
        await status_port.serve(network, star.met_at, options, mapped=advertised is not None)
        return network


async def with_direct_links(star: Star, options: Options, deadline: float) -> Network:
    """A JACCL ring's side channel, with which ranks that share no cable can link over TCP."""
    terms = new_terms(Purpose.DIRECT, star.rank, star.size, 1, options)
    job, *_ = await star.all_gather(terms.instance, deadline=deadline)
    terms = dataclasses.replace(terms, job=job)
    meeting = await _meet(star, None, options, deadline)
    # The network replaces these before the listener accepts anyone.
    handlers = Handlers(terms, lambda _: Verdict.BUSY, PendingLink.close, lambda _: None)
    listener = Listener(handlers, options, meeting.listeners)
    try:
        links = star.network().links
        network = RingNetwork(
            terms, options, meeting.hosts, star.addresses, links, listener, anyone_dials=True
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


class _StarStore:
    """Rank 0 is the hub."""

    def __init__(self, star: Star, advertised: Address | None, deadline: float) -> None:
        self._star, self._deadline, self.size = star, deadline, star.size
        if star.rank:
            card = Card(star.rank, *star.hosts[0])
        else:
            card = msgspec.structs.replace(Card.at_hub(0), paths=dict(enumerate(star.hosts, 1)))
        self.card = card.advertising(advertised)

    async def all_gather(self, data: bytes) -> list[bytes]:
        return await self._star.all_gather(data, deadline=self._deadline)


async def _meet(
    star: Star, advertised: Address | None, options: Options, deadline: float
) -> Meeting:
    # Fail now rather than in the ring, while the others would still wait for this rank to come
    # again. It needs one to listen on, and the star's own are about to be free.
    descriptors.require(1 + max(0, _RING_CONNECTIONS - len(star.hosts)))
    return await meet(_StarStore(star, advertised, deadline), options)
