"""The shape of `Group.status()`, which docs/observing.md explains. Ranks count as in the job."""

from typing import Literal, TypeAlias, TypedDict

from nuvec.observe.stats import WireStats

State: TypeAlias = Literal[
    "running", "waiting", "forming", "closing", "closed", "failed",
    "left", "lost", "silent", "unknown",
]  # fmt: skip


class CallStatus(TypedDict):
    name: str
    description: str
    tag: str | int | None
    group: list[int]
    seconds: float
    waits_for: list[int]


class UnclaimedMessages(TypedDict):
    """Those from one sender, in one group."""

    sender: int
    group: list[int]
    count: int
    bytes: int
    seconds: float
    tags: list[str | int | None]
    blocks_sender: bool


class LinkStatus(TypedDict):
    """One over TCP."""

    peer: int
    wires: list[WireStats]


class RankStatus(TypedDict):
    rank: int
    address: str
    state: State
    error: str | None
    host: str | None
    pid: int | None
    engine: str | None
    calls_in_flight: int
    calls: list[CallStatus]
    unclaimed: list[UnclaimedMessages]
    links: list[LinkStatus]
    arrived_last: int
    late_seconds: float


class Status(TypedDict):
    well: bool
    summary: str
    holding_up: list[int]
    slowest: int | None
    calls_compared: int
    ranks: list[RankStatus]
