"""Where ranks with no hostfile listen, and where they dial each other.

They swap cards twice through a store: first to learn where the others are, then to pass on the
ports that they have bound. The *hub* is the machine at which they all reach the store, if there
is one: rank 0's at a rendezvous, or that of torch's TCP store. The way to it chooses the network.
With no hub, the ranks compare their interfaces.
"""

import socket
from collections.abc import Sequence
from ipaddress import IPv4Interface
from typing import Annotated, NamedTuple, Protocol, Self

import msgspec

from nuvec.config import descriptors
from nuvec.config.addresses import Address
from nuvec.config.options import ADVERTISE, Options, keeps_to_loopback
from nuvec.errors import ConfigError
from nuvec.net import loopback, names, sockets
from nuvec.wire.forming import name_ranks

_LOOPBACK = "127.0.0.1"
_MOST_INTERFACES = 24  # so that a card with no `paths` fits in 1 KiB


class Card(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a rank tells the others. A link-local address has the zone of the rank that gave it."""

    rank: int
    host: str = ""  # its own address on the way to the hub
    hub: str = ""  # the address at which it reaches the hub
    # From a rank that is the hub itself: its own address and the far end's, for each other rank.
    paths: dict[int, tuple[str, str]] = {}
    machine: str = ""  # its host name, if there is no hub
    interfaces: tuple[str, ...] = ()  # and then its IPv4 addresses, with their prefixes
    advertised: str = ""
    port: Annotated[int, msgspec.Meta(ge=0, le=65535)] = 0  # at first, only one that it advertises

    @classmethod
    def at_hub(cls, rank: int) -> Self:
        return cls(rank, _LOOPBACK, _LOOPBACK)

    @classmethod
    def with_no_hub(cls, rank: int) -> Self:
        outside = [str(each) for each in names.ipv4_interfaces() if not each.is_loopback]
        return cls(rank, machine=socket.gethostname(), interfaces=(*outside[:_MOST_INTERFACES],))

    def advertising(self, address: Address | None) -> Self:
        if address is None:
            return self
        return msgspec.structs.replace(self, advertised=address.host, port=address.port)

    @property
    def is_at_hub(self) -> bool:
        return bool(self.host) and (self.host == self.hub or names.is_loopback(self.host))

    def is_beside(self, other: "Card") -> bool:
        """Whether they are on one machine."""
        if (self.advertised, self.port) != (other.advertised, other.port):
            return False
        here, there = ((c.host, c.hub, c.machine, c.interfaces) for c in (self, other))
        return here == there or (self.is_at_hub and other.is_at_hub)

    def networks(self) -> list[IPv4Interface]:
        return [IPv4Interface(each) for each in self.interfaces]


class Store(Protocol):
    """A way for a group's ranks to talk before they have links."""

    @property
    def size(self) -> int: ...

    @property
    def card(self) -> Card:
        """What this rank knows of its own place."""

    async def all_gather(self, data: bytes) -> Sequence[bytes]:
        """Every rank's `data`, in rank order."""


class Meeting(NamedTuple):
    cards: list[Card]
    addresses: list[list[Address]]  # for each rank, where this one may find it, the likeliest first
    listeners: list[socket.socket]  # this rank's, which the caller has to close

    @property
    def hosts(self) -> list[list[Address]]:
        """As a hostfile with one wire would have them."""
        return [each[:1] for each in self.addresses]


async def meet(store: Store, options: Options, *, listens: bool = True) -> Meeting:
    """Raises `ConfigError`, or what the store does. It waits only for the store, on any loop."""
    own = store.card
    cards = await _swap(store, own)
    # Every rank judges the whole job, or some would wait for one that has refused.
    host = listening_host(cards, own.rank, options)
    listeners = [await listen_on(host, own.port, own.rank, options)] if listens else []
    try:
        port = listeners[0].getsockname()[1] if listeners else 0
        bound = await _swap(store, msgspec.structs.replace(own, port=port))
        addresses = [
            [Address(host, each.port) for host in dialling_hosts(cards, own.rank, each.rank)]
            for each in bound
        ]
    except BaseException:
        sockets.close_all(listeners)
        raise
    return Meeting(cards, addresses, listeners)


async def _swap(store: Store, own: Card) -> list[Card]:
    rule = f"all_gather must return the bytes of all {store.size} ranks, in rank order"
    gathered = await store.all_gather(msgspec.json.encode(own))
    if not isinstance(gathered, Sequence) or isinstance(gathered, str):
        raise ConfigError(f"{rule}, not {type(gathered).__name__}.")
    if len(gathered) != store.size:
        raise ConfigError(f"{rule}, but it returned those of {len(gathered)}.")
    cards = []
    for rank, data in enumerate(gathered):
        try:
            card = msgspec.json.decode(data, type=Card)
            card.networks()
        except (TypeError, ValueError, msgspec.DecodeError):
            raise ConfigError(f"{rule}, but value {rank} is not what a rank gave it.") from None
        if card.rank != rank:
            raise ConfigError(
                f"{rule}, but value {rank} is from rank {card.rank}. Check each process's rank."
            )
        cards.append(card)
    return cards


def listening_host(cards: Sequence[Card], rank: int, options: Options) -> str:
    """An IP address that is open to no more networks than it has to be. Raises `ConfigError`."""
    own = cards[rank]
    if all(map(own.is_beside, cards)):
        return _LOOPBACK
    if not keeps_to_loopback(options):
        return (not own.advertised and _narrow_host(cards, own)) or names.every_interface()
    if not all(card.is_at_hub for card in cards):
        raise loopback.refusal("join ranks on other machines")
    return own.advertised if Address(own.advertised, 0).is_numeric else _LOOPBACK


def _narrow_host(cards: Sequence[Card], own: Card) -> str:
    """The one address at which all others come to this rank, or "" if there is no such."""
    if not own.is_at_hub:
        return own.host
    if all(card.is_at_hub for card in cards):
        return _LOOPBACK
    hosts = {_hubs_own_host(cards, card) for card in cards if not card.is_at_hub}
    return hosts.pop() if len(hosts) == 1 else ""


def _hubs_own_host(cards: Sequence[Card], far: Card) -> str:
    """The hub's address on its way to a rank, or "" if that is translated. Only on the hub."""
    path = cards[0].paths.get(far.rank)
    return path[0] if path else names.as_own(far.hub)


def dialling_hosts(cards: Sequence[Card], rank: int, peer: int) -> list[str]:
    """Where `rank` may find `peer`, the likeliest first."""
    own, far = cards[rank], cards[peer]
    if all(map(own.is_beside, cards)):
        return [_LOOPBACK]
    if not far.advertised:
        if far.machine:
            return [_LOOPBACK] if own.is_beside(far) else _by_interfaces(cards, own, far)
        if far.is_at_hub:
            return [(_narrow_host(cards, far) or _LOOPBACK) if own.is_at_hub else own.hub]
    host = far.advertised or far.host
    if not Address(host, 0).is_link_local:
        return [host]
    # The peer is on the link by which this rank, or the peer itself, reaches the hub.
    return [names.in_zone_of(host, _hubs_own_host(cards, far) if own.is_at_hub else own.host)]


def _by_interfaces(cards: Sequence[Card], own: Card, far: Card) -> list[str]:
    def is_near(card: Card, interface: IPv4Interface) -> bool:
        return any(interface.ip in each.network for each in card.networks())

    def doubt(interface: IPv4Interface) -> tuple[bool, bool, int]:
        # Every cable that nobody has configured is in the same link-local network.
        sharers = sum(is_near(card, interface) for card in cards)
        return interface.ip.is_link_local, not is_near(own, interface), -sharers

    # An address that this machine has too, such as a container bridge's, leads back to it.
    taken = {each.ip for each in own.networks()}
    usable = sorted((each for each in far.networks() if each.ip not in taken), key=doubt)
    is_clear = len(usable) == 1 or (usable and doubt(usable[0])[:2] == (False, False))
    return [*([] if is_clear else [far.machine]), *(str(each.ip) for each in usable)]


def translation_advice(cards: Sequence[Card]) -> str:
    """A line for a timeout, if ranks that advertise nothing were seen at another address."""
    hidden = set()
    for card in cards:
        hub, host = cards[0].paths.get(card.rank, (card.hub, card.host))
        if names.without_zone(host) != names.without_zone(card.host):
            hidden.add(card.rank)
        if names.without_zone(hub) != names.without_zone(card.hub):
            hidden.add(0)
    ranks = sorted(rank for rank in hidden if not cards[rank].advertised)
    if not ranks:
        return ""
    return (
        f"\nAddresses are translated on the way to {name_ranks(ranks, [''] * len(cards))}, as in "
        f"a container. There, set {ADVERTISE} to the host:port at which the others reach it."
    )


async def listen_on(host: str, port: int, rank: int, options: Options) -> socket.socket:
    """On the first IP address of `host`, and on any free port if `port` is 0.

    Only a name makes it wait, and need the service loop.
    """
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
