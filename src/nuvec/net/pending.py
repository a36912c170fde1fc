"""The connections that are to become one link."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nuvec.net.mending import Connections, Mender, Route, Wire
from nuvec.net.names import host_of
from nuvec.net.network import Link
from nuvec.net.shared_memory import Memory
from nuvec.net.stream import Stream
from nuvec.wire.handshake import Purpose, Terms


def has_data(dialler: Terms) -> bool:
    """Whether each wire of a dial has a data connection, besides the one for control.

    Control comes first. Forming reads only that connection, so it notices a dial that is given up.
    The data connections then say which wires have answered, so any dial of several has them.
    """
    return dialler.purpose in (Purpose.RING, Purpose.DIRECT, Purpose.RESUME) or dialler.wires > 1


@dataclass
class PendingLink:
    """The authenticated connections of one dial, until they are kept as a `Link` or closed."""

    rank: int
    peer: Terms
    routes: Sequence[Route] = ()  # by wire, if this rank has dialled
    streams: dict[tuple[int, bool], Stream] = field(default_factory=dict)
    # By wire, this rank's IP address and the peer's. A socket loses them when it is reset.
    paths: dict[int, tuple[str, str]] = field(default_factory=dict)
    memory: Memory | None = None

    def add(self, wire: int, control: bool, stream: Stream, memory: Memory | None = None) -> None:
        """Take over both. Raises `OSError` if `stream` has broken; `close` still closes them."""
        self.memory = self.memory or memory
        self.streams[wire, control] = stream
        sock = stream.socket
        self.paths[wire] = (host_of(sock.getsockname()), host_of(sock.getpeername()))

    def complete(self, dialler: Terms) -> bool:
        """Returns whether it has all that the dialler has said it would. It closes any others."""
        if not has_data(dialler):
            return bool(self.paths)
        wires = [wire for wire in range(dialler.wires) if dialler.answered >> wire & 1]
        wanted = {(wire, control) for wire in wires for control in (True, False)}
        if not wanted or wanted - self.streams.keys():
            return False
        for wire, control in self.streams.keys() - wanted:
            self.streams.pop((wire, control)).close()
            self.paths.pop(wire, None)
        return True

    @property
    def wires(self) -> int:
        """How many were dialled."""
        return len(self.routes) or self.peer.wires

    @property
    def hosts(self) -> tuple[str, str]:
        """This rank's IP address and the peer's, on the first wire that has answered."""
        return self.paths[min(self.paths)]

    @property
    def control(self) -> Stream:
        """The connection that carries forming's messages."""
        return self.streams[min(self.paths), True]

    def connections(self, wire: int) -> Connections | None:
        if (wire, False) not in self.streams:
            return None
        return Connections(self.streams[wire, False], self.streams[wire, True])

    def link(self) -> Link:
        peer, ordered, mender = self.peer, sorted(self.streams), None
        data = tuple(self.streams[wire, control] for wire, control in ordered if not control)
        controls = tuple(self.streams[wire, control] for wire, control in ordered if control)
        if data and not self.memory:
            routes: Sequence[Route | None] = self.routes or [None] * self.wires
            wires = [
                Wire(number, bool(route), self.connections(number), route)
                for number, route in enumerate(routes)
            ]
            for wire in wires:  # Ranks that are not neighbours need no route for every wire.
                wire.is_logged = peer.purpose is Purpose.DIRECT and not wire.connections
            mender = Mender(self.rank, peer.rank, peer.instance, wires)
        return Link(peer.rank, data, controls, peer.timeout, self.memory, mender)

    def close(self) -> None:
        for stream in self.streams.values():
            stream.close()
        if self.memory:
            self.memory.close()
