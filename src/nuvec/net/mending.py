"""Dialling a link's wires again, and giving the new connections to the engine.

A wire is dialled by the end that first dialled it, with the handshake that formed the link. Each
end knows the other's instance, which is random for each forming, so no other process or group can
resume the link. Which bytes go again is the engines' matter: every piece names its position.

A peer that has hung up gets only a short grace, in case its process has ended. If its kernel takes
a connection and leaves that open, it is only slow, and the grace runs at a tenth of the pace. It is
counted in turns of the loop that dials, so a rank that is itself held up blames nobody.
"""

import asyncio
import enum
import functools
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import anyio
import msgspec

from nuvec.net import service, sockets
from nuvec.net.names import host_of
from nuvec.net.stream import PlainStream, Stream, has_unacknowledged
from nuvec.wire.heartbeat import TIME_TO_RESUME
from nuvec.wire.status import WireStatus

GRACE_SECONDS = 0.5  # which leaves time to name a rank within a second of its process's end
_TURN_SECONDS = 0.02
_WARN_AFTER = 0.5  # by then it is known whether the wire went, or the peer
_SAME_OUTAGE = 3.0  # a wire that is lost again this soon is not logged again
_EAGER_SECONDS, _LATE_PAUSE = 2.0, 1.0  # how long it dials at short intervals, and how often after

logger = logging.getLogger("nuvec")


class WireState(enum.IntEnum):
    DOWN = 0  # it has no connections, or one has ended
    SILENT = 1  # nothing has come for a second
    UP = 2


class WireReport(NamedTuple):
    state: int
    rate: float  # bytes a second from this rank. This and the next are 0 until they are measured
    round_trip: float
    bytes_sent: int
    bytes_received: int


class Connections(NamedTuple):
    data: Stream
    control: Stream

    def close(self) -> None:
        self.data.close()
        self.control.close()


class Carrier(Protocol):
    """An engine, as a mender needs it."""

    def set_wire(self, peer: int, wire: int, connections: Connections | None) -> None:
        """Borrow these, and let go of the wire's last. Only on the service loop."""

    def wire_report(self, peer: int, wire: int) -> WireReport: ...

    def stop_awaiting(self, peer: int) -> None:
        """End the grace of a peer that has hung up."""


class Route(Protocol):
    """How this rank reaches one of the peer's addresses."""

    number: int  # its place among those

    @property
    def was_refused(self) -> bool:
        """Whether the last try found nothing listening."""

    def resume(self, on_connect: Callable[[], None]) -> Awaitable[Connections | None]:
        """Try once. `on_connect` is called as soon as something there has taken a connection."""

    def knock(self, on_connect: Callable[[], None]) -> Awaitable[None]:
        """Only connect, and stay until the other end closes, or for a few seconds."""


@dataclass(eq=False)
class Wire:
    number: int  # its place among the addresses of the end that listens
    is_dialled: bool  # by this rank
    connections: Connections | None
    route: Route | None = None  # the end that listens may have one too
    ends: tuple[str, str] = ("", "")  # the last that it had: this rank's address, and the peer's
    is_encrypted: bool = False
    is_cut: bool = False  # by a test
    is_logged: bool = False  # its present outage
    returned_at: float = -math.inf
    mended_from: int = WireState.UP  # its state when its task began
    is_answered: bool = False  # a try holds a connection open
    admitted_until: float = -math.inf  # a caller may be resuming it until then


class Mender:
    """One link's wires, in the same order at both ends. Owned by the service loop."""

    def __init__(self, rank: int, peer: int, instance: bytes, wires: Sequence[Wire]) -> None:
        self.rank, self.peer, self.instance, self.wires = rank, peer, instance, wires
        # For wires with no route. It may lead nowhere, so only an open connection means anything.
        self.way_back: Route | None = None
        self.is_muted = False  # for fault injection
        self.on_error: Callable[[Exception], None] = lambda error: None
        self._carrier: Carrier | None = None
        self._tasks: dict[Wire, asyncio.Task[None]] = {}
        self._is_stopped = False
        self._grace: asyncio.TimerHandle | None = None  # its next turn
        self._last_status: list[WireStatus] = []

    def start(self, carrier: Carrier) -> None:
        self._carrier = carrier
        for wire in self.wires:
            self._hand_over(wire, wire.connections)
        service.call_soon(self.review)

    def review(self) -> None:
        """The engine has news of some wire."""
        if self._is_stopped:
            return
        self._cancel_grace()
        if down := self._down():
            self._count_grace(GRACE_SECONDS, down)
        for wire in self.wires:
            state = self._state(wire)
            if task := self._tasks.get(wire):
                if state != wire.mended_from and not wire.is_answered:
                    task.cancel()  # It may be in a pause that would outlast the grace.
            elif state == WireState.UP:
                self._log_return(wire)
            else:
                wire.mended_from = state
                task = self._tasks[wire] = service.loop().create_task(self._mend(wire))
                task.add_done_callback(functools.partial(self._on_done, wire))

    def admits(self, instance: bytes, number: int) -> bool:
        """Whether a caller that has proved itself may resume a wire. If so, it is waited for."""
        wire = self._accepted(number)
        if not (wire and instance == self.instance and self._may_resume(wire)):
            return False
        wire.admitted_until = time.monotonic() + TIME_TO_RESUME
        return True

    def accept(self, number: int, connections: Connections) -> None:
        """Take over those of a caller that was admitted."""
        wire = self._accepted(number)
        assert wire is not None
        if knocking := self._tasks.get(wire):
            knocking.cancel()
        self._resume(wire, connections)
        self.review()

    def cut(self, index: int) -> None:
        """Pass nothing more on a wire, not even the end of its connections."""
        self.wires[index].is_cut = True
        if self._carrier and not self._is_stopped:
            self._carrier.set_wire(self.peer, index, None)
            self.review()

    def status(self) -> list[WireStatus]:
        """From any thread."""
        return self._last_status or [self._status(wire) for wire in self.wires if self._carrier]

    async def stop(self) -> None:
        """Give the engine no more connections."""
        self._cancel()
        self._last_status = [msgspec.structs.replace(each, state="down") for each in self.status()]
        if self._tasks:
            await asyncio.wait(self._tasks.values())

    def close(self) -> None:
        self._cancel()
        for wire in self.wires:
            if wire.connections:
                wire.connections.close()

    def _cancel(self) -> None:
        self._is_stopped = True
        self._cancel_grace()
        for task in self._tasks.values():
            task.cancel()

    def _accepted(self, number: int) -> Wire | None:
        return next((w for w in self.wires if w.number == number and not w.is_dialled), None)

    def _report(self, wire: Wire) -> WireReport:
        assert self._carrier is not None
        return self._carrier.wire_report(self.peer, self.wires.index(wire))

    def _state(self, wire: Wire) -> int:
        return self._report(wire).state

    def _status(self, wire: Wire) -> WireStatus:
        state, rate, round_trip, sent, received = self._report(wire)
        name = WireState(state).name.lower()
        return WireStatus(wire.ends, name, rate, round_trip / 2, sent, received, wire.is_encrypted)

    def _down(self) -> set[Wire]:
        return {wire for wire in self.wires if self._state(wire) == WireState.DOWN}

    def _count_grace(self, left: float, down: set[Wire]) -> None:
        now, self._grace = time.monotonic(), None
        if left > 0:
            shows_life = any(wire.is_answered or now < wire.admitted_until for wire in self.wires)
            left -= _TURN_SECONDS * (GRACE_SECONDS / TIME_TO_RESUME if shows_life else 1)
            self._grace = service.loop().call_later(_TURN_SECONDS, self._count_grace, left, down)
        elif self._down() - down:  # The news of that one is on its way.
            self.review()
        else:
            self._stop_awaiting()

    def _cancel_grace(self) -> None:
        if self._grace:
            self._grace.cancel()
        self._grace = None

    def _stop_awaiting(self) -> None:
        assert self._carrier is not None
        self._carrier.stop_awaiting(self.peer)

    def _may_resume(self, wire: Wire) -> bool:
        return bool(self._carrier) and not (self._is_stopped or self.is_muted or wire.is_cut)

    def _on_done(self, wire: Wire, task: asyncio.Task[None]) -> None:
        del self._tasks[wire]
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self.on_error(error)
        else:
            self.review()

    async def _mend(self, wire: Wire) -> None:
        """Ends once the wire is resumed or its state changes, so that each outage starts afresh."""
        began, state, last = time.monotonic(), wire.mended_from, wire.connections
        for pause in sockets.backoff():
            waited = time.monotonic() - began
            works = WireState.UP in map(self._state, self.wires)
            if works and waited >= _WARN_AFTER:
                self._log_loss(wire, "Its other wires carry the link until it is back.")
            # A peer whose kernel still acknowledges is only busy, or suspended.
            is_lost = works or not (state and last) or has_unacknowledged(last.data.socket)
            route = wire.route or (self.way_back if self._grace and not (works or state) else None)
            if route and is_lost and self._may_resume(wire):
                await self._try(wire, route)
            if wire.connections is not last or self._state(wire) != state:
                return
            await anyio.sleep(pause if waited < _EAGER_SECONDS else _LATE_PAUSE)

    async def _try(self, wire: Wire, route: Route) -> None:
        def on_connect() -> None:
            wire.is_answered = True

        try:
            if not wire.is_dialled:
                await route.knock(on_connect)
            elif connections := await route.resume(on_connect):
                return self._resume(wire, connections)
        finally:
            wire.is_answered = False
        if all(each.route and each.route.was_refused for each in self.wires):
            self._stop_awaiting()

    def _resume(self, wire: Wire, connections: Connections) -> None:
        wire.admitted_until = -math.inf
        if not self._may_resume(wire):
            connections.close()
            return
        if last := wire.connections:
            self._log_loss(wire, "It has been dialled again.")
        self._hand_over(wire, connections)
        if last:
            last.close()
        self._log_return(wire)

    def _hand_over(self, wire: Wire, connections: Connections | None) -> None:
        assert self._carrier is not None
        wire.connections = connections
        if connections:
            wire.is_encrypted = not isinstance(connections.data, PlainStream)
            wire.ends = _ends(connections.data) or wire.ends
        self._carrier.set_wire(self.peer, self.wires.index(wire), connections)

    def _log_loss(self, wire: Wire, outcome: str) -> None:
        if not wire.is_logged and time.monotonic() > wire.returned_at + _SAME_OUTAGE:
            wire.is_logged = True
            what = "has lost" if wire.connections else "has no answer on"
            logger.warning("rank %d %s %s. %s", self.rank, what, self._name(wire), outcome)

    def _log_return(self, wire: Wire) -> None:
        if wire.is_logged and not self._is_stopped:
            wire.is_logged, wire.returned_at = False, time.monotonic()
            logger.info("rank %d uses %s again.", self.rank, self._name(wire))

    def _name(self, wire: Wire) -> str:
        where = " to ".join(filter(None, wire.ends))
        return f"wire {self.wires.index(wire)} to rank {self.peer}" + (f" ({where})" * bool(where))


def _ends(stream: Stream) -> tuple[str, str] | None:
    try:
        return host_of(stream.socket.getsockname()), host_of(stream.socket.getpeername())
    except OSError:  # It has been reset already.
        return None
