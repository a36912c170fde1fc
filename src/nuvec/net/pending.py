"""The connections that are to become one link."""

from dataclasses import dataclass, field

from nuvec.net.names import host_of
from nuvec.net.network import Link
from nuvec.net.shared_memory import Memory
from nuvec.net.stream import Stream
from nuvec.wire.handshake import Purpose, Terms


def connections_of(terms: Terms) -> list[tuple[int, bool]]:
    """The wire of each connection in a link, and whether it is for control, in dialling order.

    Control comes first. Forming reads only that connection, so it notices a dial that is given up.
    """
    kinds = (True, False) if terms.purpose in (Purpose.RING, Purpose.DIRECT) else (True,)
    return [(wire, control) for wire in range(terms.wires) for control in kinds]


@dataclass
class PendingLink:
    """The authenticated connections of one dial, until they are kept as a `Link` or closed."""

    peer: Terms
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

    @property
    def hosts(self) -> tuple[str, str]:
        """This rank's IP address and the peer's, on the first wire."""
        return self.paths[0]

    @property
    def control(self) -> Stream:
        """The connection that carries forming's messages."""
        return self.streams[0, True]

    def link(self) -> Link:
        ordered = sorted(self.streams)
        data = tuple(self.streams[wire, control] for wire, control in ordered if not control)
        controls = tuple(self.streams[wire, control] for wire, control in ordered if control)
        return Link(self.peer.rank, data, controls, self.peer.timeout, self.memory)

    def close(self) -> None:
        for stream in self.streams.values():
            stream.close()
        if self.memory:
            self.memory.close()
