"""A link that carries records between two ranks of a job that heals."""

import contextlib
from collections.abc import Callable, Iterable

import anyio
import anyio.lowlevel

from nuvec.forming.condition import Condition
from nuvec.forming.exchange import receive_frame
from nuvec.net.pending import PendingLink
from nuvec.net.stream import Stream
from nuvec.wire.forming import RankClaim, frame
from nuvec.wire.membership import MAX_FRAME, Record, decode_records


class MembershipLink:
    """Every record goes over every wire, so the link lasts while any of them works."""

    def __init__(self, pending: PendingLink) -> None:
        self.peer = pending.peer
        self.claim = RankClaim(pending.peer.instance, anyio.current_time())
        self.closed = anyio.Event()
        self._pending = pending
        # For each wire, only the latest of each rank, so it is bounded.
        self._unsent: dict[Stream, dict[int, Record] | None] = dict.fromkeys(pending.link().control)
        self._news = Condition()
        self._scope = anyio.CancelScope()

    def send(self, records: Iterable[Record]) -> None:
        latest = {record.rank: record for record in records}
        for stream, unsent in self._unsent.items():
            self._unsent[stream] = (unsent or {}) | latest
        self._news.notify_all()

    def close(self) -> None:
        self.closed.set()
        self._scope.cancel()
        self._pending.close()

    async def run(
        self, on_records: Callable[[list[Record]], None], on_heard: Callable[[], None]
    ) -> None:
        """Until it is closed, or a wire breaks. It is then dialled again over those that answer."""
        with self._scope:
            async with anyio.create_task_group() as tasks:
                for stream in self._unsent:
                    tasks.start_soon(self._receive, stream, on_records, on_heard)
                    tasks.start_soon(self._send, stream)

    async def _send(self, stream: Stream) -> None:
        with contextlib.suppress(OSError):
            while True:
                while (records := self._unsent[stream]) is None:
                    await self._news.wait()
                self._unsent[stream] = None
                await stream.send(frame(list(records.values())))
        self.close()

    async def _receive(
        self,
        stream: Stream,
        on_records: Callable[[list[Record]], None],
        on_heard: Callable[[], None],
    ) -> None:
        while True:
            try:
                records = decode_records(await receive_frame(stream, MAX_FRAME), self.peer.size)
            except (OSError, ValueError):
                self.close()
                return
            self.claim.heard_at = anyio.current_time()
            on_heard()
            if records:
                on_records(records)
            await anyio.lowlevel.checkpoint()  # a peer that never pauses must not hold the loop
