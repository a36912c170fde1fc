"""The shape of `Group.stats()`."""

from typing import Literal, TypeAlias, TypedDict, cast

import msgspec

from nuvec.wire.status import WireStatus

Transport: TypeAlias = Literal["rdma", "shared_memory", "tcp"]


class OperationStats(TypedDict):
    """The calls of one kind that succeeded."""

    count: int
    bytes: int
    wait_seconds: float


class WireStats(TypedDict):
    addresses: list[str]  # this rank's IP address and the peer's
    state: str  # "up", "silent" or "down"
    rate: float  # bytes a second from this rank
    delay: float  # seconds, one way
    bytes_sent: int
    bytes_received: int
    encrypted: bool


class LinkStats(TypedDict):
    bytes_sent: int
    bytes_received: int
    wires: list[WireStats]


class Stats(TypedDict):
    operations: dict[str, OperationStats]  # by the call's name
    links: dict[int, LinkStats]  # by the rank at the far end
    transports: dict[int, Transport]


def of_wires(wires: list[WireStatus]) -> list[WireStats]:
    fields = (msgspec.structs.asdict(each) | {"addresses": list(each.addresses)} for each in wires)
    return cast(list[WireStats], list(fields))
