"""Choosing a coordinator through the caller's own all-gather.

The ranks swap cards twice: first with their IP addresses, then with the port that rank 0 has bound.
All else goes over TCP as usual, since only that shows that a rank or a cable is lost.
"""

import socket
from collections.abc import Sequence
from ipaddress import IPv4Interface
from typing import Annotated

import msgspec

from nuvec.config.addresses import Address
from nuvec.config.options import Options, keeps_to_loopback
from nuvec.errors import ConfigError
from nuvec.net import loopback, sockets

CARD_BYTES = 1024  # for all alike, since many all-gathers need equal lengths
_MOST_INTERFACES = 24
_LOOPBACK = "127.0.0.1"


class Card(msgspec.Struct, frozen=True):
    """What a rank tells the others. `port` is 0 except on rank 0's second card."""

    rank: int
    machine: str
    interfaces: tuple[str, ...]
    port: Annotated[int, msgspec.Meta(ge=0, le=65535)] = 0

    @classmethod
    def of(cls, rank: int, interfaces: Sequence[IPv4Interface]) -> "Card":
        outside = [str(each) for each in interfaces if not each.ip.is_loopback]
        return cls(rank, socket.gethostname(), tuple(outside[:_MOST_INTERFACES]))

    def encode(self) -> bytes:
        return msgspec.json.encode(self).ljust(CARD_BYTES)

    def networks(self) -> list[IPv4Interface]:
        return [IPv4Interface(each) for each in self.interfaces]

    def is_beside(self, other: "Card") -> bool:
        return (self.machine, self.interfaces) == (other.machine, other.interfaces)


def read_cards(gathered: object, size: int) -> list[Card]:
    """From what the caller's all-gather has returned: one value per rank, or all of them joined."""
    rule = f"all_gather must return the bytes of all {size} ranks, in rank order"
    if isinstance(gathered, bytes | bytearray | memoryview):
        whole = bytes(gathered)
        gathered = [whole[at : at + CARD_BYTES] for at in range(0, len(whole), CARD_BYTES)]
    if not isinstance(gathered, Sequence) or isinstance(gathered, str):
        raise ConfigError(f"{rule}, not {type(gathered).__name__}.")
    if len(gathered) != size:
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
                f"{rule}, but value {rank} is from rank {card.rank}. Check each Config's rank."
            )
        cards.append(card)
    return cards


def check_machines(cards: Sequence[Card], options: Options) -> None:
    """On every rank, since the others would wait in the all-gather for one that has refused."""
    if keeps_to_loopback(options) and not all(map(cards[0].is_beside, cards)):
        raise loopback.refusal("join ranks on other machines")


def listen(cards: Sequence[Card], options: Options) -> socket.socket:
    """Rank 0's socket, on a free port. It is open to other machines only if a rank is on one."""
    host = _LOOPBACK if all(map(cards[0].is_beside, cards)) else "0.0.0.0"
    try:
        return sockets.bind((socket.AF_INET, (host, 0)), options)
    except OSError as error:
        raise ConfigError(f"rank 0 cannot listen on {host}: {sockets.explain(error)}.") from None


def coordinators(cards: Sequence[Card], rank: int) -> list[Address]:
    """Where `rank` may find rank 0, the likeliest first."""
    root, own = cards[0], cards[rank]
    if not root.port:
        raise ConfigError("all_gather returned the values of its first call for its second too.")
    if all(map(root.is_beside, cards)) or (rank and own.is_beside(root)):
        return [Address(_LOOPBACK, root.port)]

    def is_near(card: Card, interface: IPv4Interface) -> bool:
        return any(interface.ip in each.network for each in card.networks())

    def doubt(interface: IPv4Interface) -> tuple[bool, bool, int]:
        # Every cable that nobody has configured is in the same link-local network.
        sharers = sum(is_near(card, interface) for card in cards)
        return interface.ip.is_link_local, not is_near(own, interface), -sharers

    # An address that this machine has too, such as a container bridge's, leads back to it.
    taken = {each.ip for each in own.networks()} if rank else set()
    usable = sorted((each for each in root.networks() if each.ip not in taken), key=doubt)
    if not usable:
        raise ConfigError(
            f"rank 0's machine, {root.machine}, has no IPv4 address at which the others could "
            "reach it. Connect it to their network, or give the Config a coordinator."
        )
    return [Address(str(each.ip), root.port) for each in usable]
