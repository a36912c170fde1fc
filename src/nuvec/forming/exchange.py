"""The exchange of statuses on a new link. It reads nothing after the peer's `ready`."""

import contextlib
from collections.abc import Callable

import anyio
import anyio.lowlevel

from nuvec.forming.condition import Condition
from nuvec.net.pending import PendingLink
from nuvec.net.stream import Stream, receive_exactly
from nuvec.wire import control
from nuvec.wire.forming import (
    LENGTH,
    MAX_STATUS,
    STATUS_INTERVAL,
    RankClaim,
    Status,
    decode_status,
    frame,
)


async def receive_frame(stream: Stream, limit: int) -> bytes:
    """Raises `OSError`, or `ValueError` for a frame that claims more than `limit` bytes."""
    (length,) = LENGTH.unpack(await receive_exactly(stream, LENGTH.size))
    if length > limit:
        raise ValueError(f"a frame of {length} bytes is over the limit of {limit}")
    return await receive_exactly(stream, length)


class StatusExchange:
    """Calls `on_change` when the peer has spoken, when it is `finished`, and when it is `broken`.

    It asks `status` what to say, and calls neither once it is closed.
    """

    def __init__(
        self,
        pending: PendingLink,
        status: Callable[[], Status],
        on_change: Callable[["StatusExchange"], None],
    ) -> None:
        self.pending = pending
        self.heard = Status()
        self.broken = False
        self.closed = anyio.Event()
        self.claim = RankClaim(pending.peer.instance, anyio.current_time())
        self._status = status
        self._on_change = on_change
        self._said = Status()
        self._in_heartbeat = False  # an engine cannot take over in the middle of a message
        self._change = Condition()
        self._scope = anyio.CancelScope()

    @property
    def finished(self) -> bool:
        return self._said.ready and self.heard.ready and not (self.broken or self._in_heartbeat)

    def refresh(self) -> None:
        """Send the status now if it has changed."""
        if not self._said.ready and self._status() != self._said:
            self._change.notify_all()

    def close(self) -> None:
        self.closed.set()
        self._scope.cancel()
        self.pending.close()

    async def run(self) -> None:
        with self._scope:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._send_statuses)
                await self._receive_statuses()

    async def send_heartbeats(self, rank: int) -> None:
        """After `run`, send what this rank's engine will, so the peer does not take it for lost."""
        link = self.pending.link()
        heartbeat = control.pack(control.Kind.HEARTBEAT, rank, link.peer)
        while self.finished:
            with anyio.move_on_after(link.peer_timeout / 4):
                await self.closed.wait()
                return
            self._in_heartbeat = True
            for stream in link.control:
                with contextlib.suppress(OSError):  # the engine will find out why
                    await stream.send(heartbeat)
            self._in_heartbeat = False
            self._changed()

    async def _send_statuses(self) -> None:
        while not self.closed.is_set():
            status = self._status()
            try:
                await self.pending.control.send(frame(status))
            except OSError:
                self._changed(broken=True)
                return
            self._said = status
            if status.ready:
                self._changed()
                return
            if self._status() == status:
                with anyio.move_on_after(STATUS_INTERVAL):
                    await self._change.wait()

    async def _receive_statuses(self) -> None:
        stream = self.pending.control
        while not self.heard.ready:
            try:
                self.heard = decode_status(await receive_frame(stream, MAX_STATUS))
            except (OSError, ValueError):
                self._changed(broken=True)
                return
            self.claim.heard_at = anyio.current_time()
            self._changed()
            await anyio.lowlevel.checkpoint()  # a peer that never pauses must not hold the loop

    def _changed(self, *, broken: bool = False) -> None:
        if not self.closed.is_set():
            self.broken = self.broken or broken
            self._on_change(self)
