"""A rank on MLX's wire, which carries nothing but the bytes of arrays.

1. There are no notices, no heartbeats and no window. A closed socket is all that a rank can see.
2. A neighbour that closes while nothing is wanted from it has left. Otherwise it is lost.
3. A rank that cannot make a collective fails, since only its closed sockets can tell the others.
4. A receive's bytes are read for it even if its wait is given up, so it has to be repeated.
"""

from collections.abc import Sequence

from nuvec.protocol.calls.matching import Receive
from nuvec.protocol.calls.requests import Request
from nuvec.protocol.calls.tags import TagState
from nuvec.protocol.communicator import Communicator, Job
from nuvec.protocol.failure import causes
from nuvec.protocol.rank import Rank
from nuvec.wire.frames import MAX_ARRAY
from nuvec.wire.notices import Cause


class MlxCommunicator(Communicator):
    eager_limit = MAX_ARRAY << 8  # A link is read only for a started call, so nothing piles up.
    has_headers = False

    def _obstacle(self, state: TagState, now: float) -> Cause | None:
        cause = super()._obstacle(state, now)
        if cause:
            self.fail(cause, now)
        return cause

    def admit_send(self, send: Request) -> bool:
        return True

    def _acknowledge(self, sender: int, serial: int, size: int) -> None:
        pass

    def _wrong_kind(self, receive: Receive, sent: str) -> Cause:
        return Cause(
            "MismatchError",
            f"the message from rank {receive.peer} was read for an earlier recv of {sent}, "
            "whose wait was given up",
            'On wire="mlx", repeat that recv first.',
        )


class MlxRank(Rank):
    communicator_type = MlxCommunicator

    def __init__(self, job: Job, peers: Sequence[int]) -> None:
        """`peers` has the rank at the far end of each of the engine's links."""
        super().__init__(job, set(peers), in_a_ring=False)
        self._peers = peers

    def on_report(self, witness: int, suspect: int, data: bytes, now: float) -> None:
        """There is nobody else to ask. The first neighbour to go is the likeliest cause."""
        if not self.detector.stopped:
            self.detector.stopped = True
            lost = causes.hung_up(self._peers[suspect], self.root.name, data[1:].decode())
            self.root.fail(self.root.departures.first or lost, now)

    def on_ended(self, link: int) -> None:
        cause = causes.hung_up(self._peers[link], self.root.name)
        self.root.departures.causes[self._peers[link]] = cause
        if self.root.life.error is None:
            self.root.life.mark_unhealthy(cause)
