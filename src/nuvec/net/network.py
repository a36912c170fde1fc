"""What forming hands to a group: the links of one rank."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from nuvec.errors import NoRouteError
from nuvec.net import service
from nuvec.net.mending import Mender
from nuvec.net.shared_memory import Memory
from nuvec.net.stream import Stream, has_unacknowledged
from nuvec.wire.status import Survey

# Takes whether to ask the other ranks too. Gives `None` while this rank is in no group.
Surveyor = Callable[[bool], Awaitable[Survey | None]]


async def no_group(everyone: bool) -> None:
    return None


@dataclass(frozen=True)
class Link:
    """The authenticated connections to one peer, in the same order at both ends.

    None of forming's own messages is left unread in them.
    """

    peer: int
    data: tuple[Stream, ...]  # one for each wire that answered while the link was formed
    control: tuple[Stream, ...]  # likewise, for heartbeats
    peer_timeout: float  # the peer's `timeout`, which sets how often it needs heartbeats
    # If the ends share memory, it carries the data, and the first data connection only wakes them.
    memory: Memory | None = None
    # Has every wire and its present connections, where those carry nuvec's own frames.
    mender: Mender | None = None

    def is_unacknowledged(self) -> bool:
        """Whether the peer's kernel has left something unconfirmed on every control connection."""
        streams = self.control
        if self.mender:
            streams = tuple(w.connections.control for w in self.mender.wires if w.connections)
        return all(has_unacknowledged(stream.socket) for stream in streams)

    def close(self) -> None:
        if self.mender:
            self.mender.close()
        for stream in (*self.data, *self.control):
            stream.close()
        if self.memory:
            self.memory.close()


class Network:
    """One rank's links. Owned by the service loop.

    On MLX's wire, `links` is the left link and then the right one, with no control connections.

    The group sets `on_link` and `on_error`. Both are called on the service loop, never from inside
    the assignment, and what happens before they are set is kept for them.
    """

    def __init__(self, rank: int, size: int, addresses: list[str], links: list[Link]) -> None:
        self.rank, self.size = rank, size
        self.addresses = addresses  # where each rank is, for messages; "" if unknown
        self.job_ranks = tuple(range(size))  # with `min_size`, what the launcher calls each rank
        self.links = links  # those made by forming, one per peer
        # To the other partners on the direct route, if the ranks have agreed to take it.
        self.extra_links: list[Link] = []
        self.needs_stream_engine = False  # links are encrypted, and the native one has no OpenSSL
        self.survey: Surveyor = no_group  # answers `nuvec status`; the group sets it
        self.on_stop_listening: Callable[[], None] = lambda: None
        self._on_link: Callable[[Link], None] | None = None
        self._on_error: Callable[[BaseException], None] | None = None
        self._new_links: list[Link] = []  # not yet given to `on_link`
        self._errors: list[BaseException] = []  # not yet given to `on_error`

    @property
    def on_link(self) -> Callable[[Link], None]:
        """Called once for each link made after forming, whichever end dialled it."""
        return self._on_link or (lambda link: None)

    @on_link.setter
    def on_link(self, callback: Callable[[Link], None]) -> None:
        self._on_link = callback
        service.call_soon(self._deliver)

    @property
    def on_error(self) -> Callable[[BaseException], None]:
        """Called with an unexpected exception from listening, from dialling or from `on_link`."""
        return self._on_error or (lambda error: None)

    @on_error.setter
    def on_error(self, callback: Callable[[BaseException], None]) -> None:
        self._on_error = callback
        service.call_soon(self._deliver)

    async def connect(self, peer: int) -> None:
        """Return once a link to `peer` has been given to `on_link`, or raise `NoRouteError`."""
        raise NoRouteError(f"rank {self.rank} has no link to rank {peer}, and cannot make one")

    def stop_waiting_for_forming(self) -> None:
        """Let no dial wait any longer for a peer that is still forming. From any thread."""

    def stop_listening(self) -> None:
        """Free this rank's ports at once, so that a new group can form on them."""
        self.on_stop_listening()

    def stop_linking(self) -> bool:
        """Begin no more direct links. Returns whether those under way are made or given up."""
        return True

    def close(self) -> None:
        """Close every socket, those of later links too."""
        self.stop_listening()
        for link in (*self.links, *self.extra_links):
            link.close()

    def _fail(self, error: Exception) -> None:
        self._errors.append(service.first_cause(error))
        self._deliver()

    def _deliver(self) -> None:
        while self._new_links and self._on_link is not None:
            try:
                self._on_link(self._new_links.pop())
            except Exception as error:
                self._errors.append(error)
        while self._errors and self._on_error is not None:
            self._on_error(self._errors.pop(0))
