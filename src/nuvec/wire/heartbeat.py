"""The heartbeat: one rank's control connections, as a state machine with no I/O.

It sends heartbeats, passes reports and alarms on, and reports a peer as lost:

1. when none of its connections has carried anything for its `patience`;
2. when it has hung up, has not resumed that wire within its grace, and no other connection shows
   that its process lives. The link's mender ends the grace, or another rank's report does;
3. at once, when a connection ends that nobody dials again, or when one carries nonsense.

The failure detector decides what the reports add up to. `src/native/core/heartbeat.c` does the same
in C.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from nuvec.wire import control
from nuvec.wire.control import Kind, Reason
from nuvec.wire.frames import ProtocolError

TIME_TO_RESUME = 5.0  # for a peer that has hung up, and has since shown that it lives
_QUIET_SECONDS = 0.7  # after this, only its kernel can show that a connection's peer lives
_HISTORY_BYTES = 64 << 10


@dataclass(eq=False)
class Connection:
    peer: int
    wire: int | None  # None if nobody dials it again
    inbox: bytearray = field(default_factory=bytearray)
    outbox: bytearray = field(default_factory=bytearray)
    silence: float = 0.0
    ended: bool = False
    received_bye: bool = False
    is_acknowledged: Callable[[], bool] = lambda: False  # all that was sent, by the peer's kernel

    def vouches(self) -> bool:
        return not self.ended and (self.silence <= _QUIET_SECONDS or self.is_acknowledged())


@dataclass(eq=False)
class Peer:
    connections: list[Connection] = field(default_factory=list)
    lost: bool = False
    gone: bool = False  # it is lost, and has ended a connection, so nothing is to be waited for
    sent_bye: bool = False
    has_said_bye: bool = False
    hang_up: tuple[Reason, str] | None = None  # until it is heard from after the grace
    is_awaited: bool = False  # its grace lasts


class Heartbeat:
    def __init__(
        self,
        rank: int,
        size: int,
        timeout: float,
        on_flood: Callable[[control.Header, bytes], None],
    ) -> None:
        self.peers: dict[int, Peer] = {}
        self.claimed: dict[int, int] = {}  # peer → bytes that it says it has sent
        self._rank, self._size, self._timeout = rank, size, timeout
        self._on_flood = on_flood
        self._latest: dict[int, int] = {}  # origin → number of its last report or alarm
        self._history = bytearray()  # the recent reports and alarms

    def add(self, peer: int, wire: int | None = None) -> Connection:
        """A new connection, in place of the wire's last."""
        state, connection = self.peers.setdefault(peer, Peer()), Connection(peer, wire)
        if last := self.on_wire(peer, wire):
            last.ended = True
            state.connections.remove(last)
            if not state.sent_bye:  # These may have been lost with it. The peer skips what it has.
                connection.outbox += self._history
        state.hang_up, state.is_awaited = None, False
        state.connections.append(connection)
        return connection

    def on_wire(self, peer: int, wire: int | None) -> Connection | None:
        connections = self.peers[peer].connections if peer in self.peers else ()
        return next((each for each in connections if each.wire == wire is not None), None)

    def receive(self, connection: Connection, data: bytes | memoryview) -> None:
        """Raises `ProtocolError`."""
        connection.silence = 0.0
        if not self.peers[connection.peer].is_awaited:
            self.peers[connection.peer].hang_up = None
        inbox = connection.inbox
        inbox += data
        while len(inbox) >= control.HEADER.size and not connection.ended:
            header = control.parse(inbox, self._size)
            end = control.HEADER.size + header.length
            if len(inbox) < end:
                break
            payload = bytes(inbox[control.HEADER.size : end])
            del inbox[:end]
            self._handle(connection, header, payload)

    def tick(self, elapsed: float, sent: Callable[[int], int]) -> None:
        """`elapsed` must leave out time in which this rank itself could not read."""
        for peer, state in self.peers.items():
            if state.lost or state.sent_bye:
                continue
            for connection in state.connections:
                connection.silence += elapsed
                if not (connection.outbox or connection.ended):
                    connection.outbox += control.pack(Kind.HEARTBEAT, self._rank, peer, sent(peer))
            if min(each.silence for each in state.connections) > self.patience(peer):
                self.lose(peer, Reason.SILENT)
            if not state.is_awaited:
                self.stop_awaiting(peer)

    def patience(self, peer: int) -> float:
        """The timeout, and more while a wire may be resuming, which takes many round trips."""
        is_awaited = peer in self.peers and self.peers[peer].is_awaited
        return self._timeout + TIME_TO_RESUME * is_awaited

    def end(self, connection: Connection, reason: Reason, detail: str, *, by_peer: bool) -> None:
        """`by_peer` for an end of file or a reset, and not for an error of this machine's."""
        state = self.peers[connection.peer]
        connection.ended = True
        connection.outbox.clear()
        if connection.wire is None or state.lost:
            self.lose(connection.peer, reason, detail)
        elif by_peer and not state.is_awaited:
            state.hang_up, state.is_awaited = (reason, detail), True

    def stop_awaiting(self, peer: int) -> None:
        """End the grace of a peer that has hung up."""
        if state := self.peers.get(peer):
            state.is_awaited = False
            if state.hang_up and not any(c.vouches() for c in state.connections):
                self.lose(peer, *state.hang_up)

    def lose(self, peer: int, reason: Reason, detail: str = "") -> None:
        state = self.peers[peer]
        state.gone |= reason != Reason.SILENT
        if not state.lost:
            state.lost = True
            if not state.sent_bye:
                self.report(peer, reason, detail)

    def report(self, suspect: int, reason: Reason, detail: str = "") -> None:
        self._originate(Kind.REPORT, suspect, bytes([reason]) + detail.encode()[:200])

    def alarm(self, notice: bytes) -> None:
        self._originate(Kind.ALARM, self._rank, notice)

    def bye(self) -> bool:
        """Say goodbye everywhere. Returns whether all who still can have answered."""
        answered = True
        for peer, state in self.peers.items():
            self._say_bye(peer)
            able = [each for each in state.connections if each.received_bye or not each.ended]
            is_done = any(each.received_bye and not each.outbox for each in able)
            answered &= state.lost or is_done or not able
        return answered

    def _handle(self, connection: Connection, header: control.Header, payload: bytes) -> None:
        if header.kind == Kind.HEARTBEAT:
            if header.origin != connection.peer:
                raise ProtocolError("a heartbeat from another rank")
            self.claimed[header.origin] = max(header.number, self.claimed.get(header.origin, 0))
        elif header.kind == Kind.BYE:
            self._say_bye(connection.peer)
            connection.received_bye = connection.ended = True
            self.peers[connection.peer].has_said_bye = True
        elif header.kind != Kind.WAKE and header.number > self._latest.get(header.origin, 0):
            self._flood(header, payload)
            if header.kind != Kind.REPORT or payload[0] == Reason.ACCUSED:
                return
            if header.to == self._rank:
                self.report(header.origin, Reason.ACCUSED)
            else:
                self.stop_awaiting(header.to)

    def _originate(self, kind: Kind, to: int, payload: bytes) -> None:
        number = self._latest.get(self._rank, 0) + 1
        self._flood(control.Header(number, len(payload), self._rank, to, kind), payload)

    def _flood(self, header: control.Header, payload: bytes) -> None:
        self._latest[header.origin] = header.number
        message = control.HEADER.pack(*header) + payload
        if len(self._history) > _HISTORY_BYTES:
            self._history.clear()
        self._history += message
        # A silent peer is told too: if it was only suspended, it will read this first.
        for peer in self.peers:
            self._post(peer, message)
        self._on_flood(header, payload)

    def _say_bye(self, peer: int) -> None:
        self._post(peer, control.pack(Kind.BYE, self._rank, peer))
        self.peers[peer].sent_bye = True

    def _post(self, peer: int, message: bytes) -> None:
        state = self.peers[peer]
        for connection in state.connections:
            if not (state.sent_bye or connection.ended):
                connection.outbox += message
