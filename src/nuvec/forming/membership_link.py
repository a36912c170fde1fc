"""A link that carries records between two ranks of a job that heals."""

import contextlib
from collections.abc import Callable, Iterable

import anyio
import anyio.lowlevel

from nuvec.forming.exchange import receive_frame
from nuvec.net.pending import PendingLink
from nuvec.net.stream import Stream
from nuvec.wire.forming import RankClaim, frame
from nuvec.wire.membership import MAX_FRAME, Record, decode_records


class MembershipLink:
    """Records take the first wire. The others carry heartbeats, since a ring needs them all."""

    def __init__(self, pending: PendingLink) -> None:
        self.peer = pending.peer
        self.claim = RankClaim(pending.peer.instance, anyio.current_time())
        self.closed = anyio.Event()
        self._pending = pending
        self._unsent: dict[int, Record] = {}  # only the latest of each rank, so it is bounded
        self._has_news = anyio.Event()
        self._unheard = set(pending.streams.values())
        self._scope = anyio.CancelScope()

    def send(self, records: Iterable[Record]) -> None:
        self._unsent.update((record.rank, record) for record in records)
        self._has_news.set()

    def close(self) -> None:
        self.closed.set()
        self._scope.cancel()
        self._pending.close()

    async def run(
        self, on_records: Callable[[list[Record]], None], on_heard: Callable[[], None]
    ) -> None:
        """Until it is closed or breaks. `on_heard` says that each wire has carried something."""
        with self._scope:
            async with anyio.create_task_group() as tasks:
                for stream in self._pending.streams.values():
                    tasks.start_soon(self._receive, stream, on_records, on_heard)
                with contextlib.suppress(OSError):
                    await self._send()
                self.close()

    async def _send(self) -> None:
        while True:
            await self._has_news.wait()
            records, self._unsent, self._has_news = self._unsent, {}, anyio.Event()
            for stream in self._pending.streams.values():
                is_first = stream is self._pending.control
                await stream.send(frame(list(records.values()) if is_first else []))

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
            self._unheard.discard(stream)
            if not self._unheard:
                self._unheard.update(self._pending.streams.values())
                self.claim.heard_at = anyio.current_time()
                on_heard()
            if records:
                on_records(records)
            await anyio.lowlevel.checkpoint()  # a peer that never pauses must not hold the loop
