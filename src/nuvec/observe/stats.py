"""The shape of `Group.stats()`."""

from typing import Literal, TypeAlias, TypedDict

Transport: TypeAlias = Literal["rdma", "shared_memory", "tcp"]


class OperationStats(TypedDict):
    """The calls of one kind that succeeded."""

    count: int
    bytes: int
    wait_seconds: float


class LinkStats(TypedDict):
    bytes_sent: int
    bytes_received: int


class Stats(TypedDict):
    operations: dict[str, OperationStats]  # by the call's name
    links: dict[int, LinkStats]  # by the rank at the far end
    transports: dict[int, Transport]  # apart, so that a link's values are all numbers
