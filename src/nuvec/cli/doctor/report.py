"""What the doctor finds, in the shape of its JSON."""

import statistics
from dataclasses import dataclass, field, replace

# A link is the odd one out if it is this much worse than the median of the others.
_ODD_BANDWIDTH = 2.0
_ODD_LATENCY = 3.0
_LATENCY_NOISE_US = 200.0


@dataclass(frozen=True)
class Engine:
    name: str
    kernels: str
    why: str


@dataclass(frozen=True)
class Topology:
    """`ranks` has what each rank listens on, or for JACCL its cables; it is empty if unknown."""

    shape: str
    rank: int | None  # None until discovery has given it one
    size: int
    meeting_point: str | None  # the coordinator or the rendezvous
    ranks: list[list[str]]


@dataclass(frozen=True)
class Endpoint:
    address: str
    use: str  # "listen": can it be bound? "dial": does it resolve, to an allowed address?
    ok: bool


@dataclass(frozen=True)
class Device:
    name: str
    active: bool
    gid: str | None
    gid_index: int | None


@dataclass(frozen=True)
class Link:
    """One wire or cable between two ranks. The figures are the best of several round trips."""

    ranks: tuple[int, int]
    number: int
    via: str
    latency_us: float
    bandwidth_gb_s: float
    transport: str = "tcp"  # as in `stats()`
    odd: bool = False
    state: str = "up"  # or "down", with no figures


@dataclass
class Report:
    """Filled in by `local_checks` and then `link_checks`. Each problem says what to try."""

    version: str = ""
    python: str = ""
    system: str = ""
    engine: Engine | None = None
    why_no_shared_memory: str | None = None
    variables: dict[str, str] = field(default_factory=dict)
    key: str | None = None  # the variable or the file that it comes from
    backend: str | None = None
    why: str = ""
    topology: Topology | None = None
    addresses: list[Endpoint] = field(default_factory=list)
    found: list[str] = field(default_factory=list)  # by discovery
    devices: list[Device] = field(default_factory=list)
    why_no_devices: str | None = None
    emulated: bool = False
    formed: bool | None = None  # None if it was not tried
    links: list[Link] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def add_problem(self, problem: object) -> None:
        _add_once(self.problems, str(problem))

    def add_warning(self, warning: str) -> None:
        _add_once(self.warnings, warning)


def _add_once(texts: list[str], text: str) -> None:
    # The text may quote a variable that is not UTF-8, which JSON cannot hold.
    text = printable(text)
    if text not in texts:
        texts.append(text)


def printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def mark_outliers(links: list[Link]) -> list[Link]:
    """`links`, with `odd` set on those that are far slower than the rest of their transport."""
    return [
        replace(link, odd=_is_odd(link, links[:index] + links[index + 1 :]))
        for index, link in enumerate(links)
    ]


def _is_odd(link: Link, others: list[Link]) -> bool:
    others = [other for other in others if other.transport == link.transport]
    others = [other for other in others if other.state == "up"]
    if not others or link.state != "up":
        return False
    bandwidth = statistics.median(other.bandwidth_gb_s for other in others)
    latency = statistics.median(other.latency_us for other in others)
    return link.bandwidth_gb_s * _ODD_BANDWIDTH < bandwidth or link.latency_us > max(
        latency * _ODD_LATENCY, latency + _LATENCY_NOISE_US
    )
