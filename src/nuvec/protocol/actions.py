"""What the protocol asks of the runtime, to be done in order. Peers are numbered as in the job."""

import math
from typing import NamedTuple, Protocol, TypeAlias

from nuvec.protocol.calls.requests import Request
from nuvec.wire.notices import Cause, Clock, Notice

EVERYONE = -1
LAST_SERIAL = (1 << 63) - 1


class Tell(NamedTuple):
    """Send a notice behind the data: to one peer, or to `EVERYONE`."""

    peer: int
    notice: Notice


class Alarm(NamedTuple):
    """Send a notice to everyone, ahead of the data."""

    notice: Notice


class Drop(NamedTuple):
    """Take a collective or a send out of the engine, unfinished."""

    request: Request


class Allow(NamedTuple):
    """Let a send that did not fit the window go."""

    request: Request


class Wake(NamedTuple):
    """A receive may now be able to end."""

    request: Request


class Collect(NamedTuple):
    """This topic's mailbox has changed. Report its messages, and listen for as many as it wants."""

    topic: bytes


class Pause(NamedTuple):
    """Hold back, or let run again, the operations of a tag that have not begun."""

    tag: bytes
    paused: bool


class Discard(NamedTuple):
    """Free what has come from a peer under a tag, with serials from `first` to `last`."""

    tag: bytes
    peer: int
    first: int
    last: int


class Dial(NamedTuple):
    """Make a link to a peer, and report the outcome."""

    peer: int


class Confirm(NamedTuple):
    """Give the second part of a split its input: why a link is missing, or nothing."""

    request: Request
    problem: str


class Unhealthy(NamedTuple):
    """A communicator has a new error."""

    context: bytes
    cause: Cause


class Seal(NamedTuple):
    """Take no more links, and report when those in the making are made or given up."""

    wait: bool


class Forget(NamedTuple):
    """A split communicator has ended."""

    context: bytes


class Release(NamedTuple):
    """Free everything, once the peers have confirmed reading it all, or time is up."""


class SetTimer(NamedTuple):
    """Call `Rank.tick` at this time, and not at the one that was set before."""

    at: float


class Log(NamedTuple):
    level: int
    text: str


Action: TypeAlias = (
    Tell
    | Alarm
    | Drop
    | Allow
    | Wake
    | Collect
    | Pause
    | Discard
    | Dial
    | Confirm
    | Unhealthy
    | Seal
    | Forget
    | Release
    | SetTimer
    | Log
)


class Tracer(Protocol):
    """Is told how each call ends. It may hear of one call twice, and then the later word holds."""

    def on_returned(self, context: bytes, request: Request, now: float) -> None: ...
    def on_ended(self, context: bytes, request: Request, outcome: str) -> None: ...
    def on_clock(self, peer: int, notice: Clock) -> None: ...


class Outbox:
    """What all parts of one rank share: the list of actions, and the facts that they depend on."""

    __slots__ = "actions", "add", "delay", "dialling", "linked", "serial", "tick_at", "tracer"

    def __init__(self, linked: set[int]) -> None:
        self.actions: list[Action] = []
        self.add = self.actions.append
        self.linked = linked  # the peers that can be told things directly
        self.dialling: set[int] = set()
        self.tracer: Tracer | None = None
        self.serial = 0  # of the latest request
        self.tick_at = math.inf
        self.delay = 0.0  # how late each collective and send starts; for `testing.delay`

    def tick_by(self, at: float) -> None:
        """Most deadlines come after the next tick anyway, and so cost no wake-up."""
        if at < self.tick_at:
            self.tick_at = at
            self.add(SetTimer(at))

    def need_link(self, peer: int) -> None:
        if peer not in self.linked and peer not in self.dialling:
            self.dialling.add(peer)
            self.add(Dial(peer))
