"""The stream engine: an `Executor` joined to data links and control connections.

Whoever holds the lock makes the progress: a caller, for a short while, or the service loop.
"""

import time
from collections.abc import Callable
from functools import partial

import anyio

from nuvec.config import thresholds
from nuvec.engines.base import EventKind, Settings
from nuvec.engines.stream.bare import BareSocket
from nuvec.engines.stream.channel import Channel
from nuvec.engines.stream.control import Control
from nuvec.engines.stream.executor import Executor
from nuvec.engines.stream.link import DataLink, Hooks, Standby
from nuvec.engines.stream.operation import StreamOperation
from nuvec.engines.stream.tasks import Tasks
from nuvec.engines.stream.unframed import UnframedChannel, UnframedLink, line_up
from nuvec.engines.stream.wires import Wires
from nuvec.net import scheduling, service
from nuvec.net.mending import Connections, WireReport, WireState
from nuvec.net.network import Link
from nuvec.wire import control
from nuvec.wire.frames import MAX_EARLY_NOTICES, Header, ProtocolError
from nuvec.wire.heartbeat import Heartbeat


class StreamEngine(Executor):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        channel_type = Channel if settings.framed else UnframedChannel
        self._link_type = DataLink if settings.framed else UnframedLink
        self._channels = [
            channel_type(index, self.scheduler, self.topics, self._on_notice, self._on_end)
            for index in range(settings.links)
        ]
        self._unframed = [each for each in self._channels if isinstance(each, UnframedChannel)]
        self._links: dict[int, DataLink] = {}  # all that were ever attached
        self._attached: list[DataLink] = []  # the same, until the engine stops
        self._wires: dict[int, Wires] = {}  # the streams of those that have a mender
        self._founding: set[int] = set()
        self._heartbeat = Heartbeat(settings.rank, settings.links, settings.timeout, self._on_flood)
        self._muted: set[int] = set()
        self._control = Control(self._heartbeat, self.lock, self._muted, self._on_hang_up)
        self._interval = control.heartbeat_interval(settings.timeout)
        self._latest_notice = [0] * settings.links  # per origin, the number of its last one to all
        # Those that have overtaken an earlier one, by origin and number, each with its link.
        self._early_notices: dict[tuple[int, int], tuple[int, bytes]] = {}
        self._standby = Standby()
        self._unattended: StreamOperation | None = None  # a collective not yet waited for
        self._resuming = False  # the service loop has been asked to pump
        self._tasks = Tasks(self._crash)

    def attach(self, index: int, link: Link, founding: bool) -> None:
        hooks = Hooks(self.pump, self._heartbeat.report, self._crash)
        stream: Wires | BareSocket
        if link.mender:
            on_news = partial(self._on_news, index)
            stream = self._wires[index] = Wires(len(link.mender.wires), self.lock, on_news)
        else:
            stream = BareSocket(link.data[0])
        channel = self._channels[index]
        data = self._link_type(channel, stream, self.lock, self._standby, self._muted, hooks)
        with self.lock:
            self._links[index] = data
            self._attached.append(data)
            if founding:
                self._founding.add(index)
            self._interval = min(self._interval, control.heartbeat_interval(link.peer_timeout))
            self._tasks.start(data.read_task, data.write_task)
            if link.mender:
                self.menders[index] = link.mender
                link.mender.start(self)
            for each in () if link.mender else link.control:
                self._tasks.start(*self._control.attach(index, None, each))
            self.pump()

    def set_wire(self, peer: int, wire: int, connections: Connections | None) -> None:
        with self.lock:
            self._wires[peer].set(wire, connections.data if connections else None)
            if connections:
                self._tasks.start(*self._control.attach(peer, wire, connections.control))
            elif last := self._heartbeat.on_wire(peer, wire):
                last.ended = True
        self._control.wake()

    def wire_report(self, peer: int, wire: int) -> WireReport:
        with self.lock:
            report, last = self._wires[peer].report(wire), self._heartbeat.on_wire(peer, wire)
            has_ended = not last or (last.ended and not last.received_bye)
            return report._replace(state=WireState.DOWN) if has_ended else report

    def stop_awaiting(self, peer: int) -> None:
        with self.lock:
            self._heartbeat.stop_awaiting(peer)

    def run(self, on_events: Callable[[], None]) -> None:
        super().run(on_events)
        if self.settings.framed:
            self._tasks.start(self._heartbeat_task)
        self._tasks.run()

    async def stop(self) -> None:
        for mender in self.menders.values():
            await mender.stop()
        with self.lock:
            for link in self._attached:
                link.release()
            self._attached = []
        await super().stop()
        await self._tasks.stop()
        with self.lock:
            self._standby.delegated.clear()
            self._unattended = None
            for channel in self._channels:
                channel.release()

    def tell(self, peer: int, notice: bytes) -> None:
        rank = self.settings.rank
        with self.lock:
            if peer >= 0:
                self._channels[peer].notice(rank, 0, notice)
            else:
                self._forward_notice(rank, self._latest_notice[rank] + 1, notice, came_by=-1)
            self.pump()

    def alarm(self, notice: bytes) -> None:
        with self.lock:
            self._heartbeat.alarm(notice)

    def traffic(self, peer: int) -> tuple[int, int]:
        link = self._links.get(peer)
        return (link.stream.sent, link.stream.received) if link else (0, 0)

    def mute(self, peer: int, muted: bool) -> None:
        with self.lock:
            (self._muted.add if muted else self._muted.discard)(peer)
            if peer in self._links:
                self._links[peer].standing_by = False
                self._links[peer].stream.muted = muted
                service.call_soon(self._links[peer].stream.wake)
            if peer in self.menders:
                self.menders[peer].is_muted = muted
        self._resume_soon()
        service.call_soon(self._control.wake)

    def end_data(self) -> bool:
        with self.lock:
            for link in self._attached:
                link.channel.end()
            self.pump()
            gone = {peer for peer, state in self._heartbeat.peers.items() if state.gone}
            return not [e for e in self._attached if not (e.has_ended() or e.channel.link in gone)]

    def end_control(self) -> bool:
        with self.lock:
            confirmed = self._heartbeat.bye()
        self._control.wake()
        return confirmed

    # Progress

    def pump(self) -> None:
        """One turn of everything that needs no waiting. The service loop takes any more."""
        if self.scheduler.runnable:
            self._work()
        for link in self._attached:
            if link.channel.has_output:
                link.send()
        more = bool(self.scheduler.runnable) and self._work()
        for link in self._attached:
            more = more or link.has_work
        if more:
            self._resume_soon()

    def drive(self, operation: StreamOperation) -> None:
        self._unattended = None
        if self._resuming:
            with self.lock:
                self.pump()
        started = moved_at = now = time.monotonic()
        self._standby.until = now + thresholds.STANDBY_SECONDS
        if operation.progress.size > thresholds.STREAM_INLINE_BYTES:
            return
        while now - moved_at < thresholds.CALLER_SPIN_SECONDS:
            with self.lock:
                moves = [link.poll() for link in self._attached if link.standing_by]
            now = time.monotonic()
            if operation.done or not moves or now - started > thresholds.CALLER_LIMIT_SECONDS:
                return
            if any(moves):
                moved_at = now
            else:
                scheduling.relax()

    def delegate(self, operation: StreamOperation) -> None:
        self._standby.delegated.add(operation)
        for link in self._attached:
            if link.standing_by:
                link.standing_by = False
                self._resume_soon()

    def give_back(self, operation: StreamOperation) -> None:
        for link in self._attached:
            if link.stream.borrows:
                link.give_back(operation)

    def retire(self, operation: StreamOperation) -> None:
        self.give_back(operation)
        self._standby.delegated.discard(operation)
        if operation is self._unattended:
            self._unattended = None
        super().retire(operation)

    def _started(self, operation: StreamOperation) -> None:
        if self._unframed:
            line_up(operation, self._unframed)
        is_collective = bool(operation.call) and operation.expecting
        previous, self._unattended = self._unattended, operation if is_collective else None
        if is_collective and previous:
            self._resume_soon()  # in a burst of collectives, they then share one write
        else:
            self.pump()

    def _resume_soon(self) -> None:
        if not self._resuming:
            self._resuming = True
            service.call_soon(self._resume)

    def _resume(self) -> None:
        with self.lock:
            self._resuming = False
            try:
                for link in self._attached:
                    link.resume()
                self.pump()
            except Exception as error:
                self._crash(error)

    # Notices

    def _on_notice(self, link: int, header: Header, payload: bytes) -> None:
        origin, number = header.label, header.total
        if origin >= self.settings.links:
            raise ProtocolError("a notice from no rank")
        early, latest = self._early_notices, self._latest_notice
        if not number:
            self.emit(EventKind.NOTICE, origin, 0, payload)
        elif number == latest[origin] + 1:
            early[origin, number] = link, payload
            while due := early.pop((origin, latest[origin] + 1), None):
                link, payload = due
                self._forward_notice(origin, latest[origin] + 1, payload, came_by=link)
                self.emit(EventKind.NOTICE, origin, 0, payload)
        elif number > latest[origin] and len(early) < MAX_EARLY_NOTICES:
            early[origin, number] = link, payload

    def _forward_notice(self, origin: int, number: int, payload: bytes, came_by: int) -> None:
        self._latest_notice[origin] = number
        for index, link in self._links.items():
            is_open = index in self._founding or not (link.lost or index in self._muted)
            if is_open and index not in (came_by, origin):
                link.channel.notice(origin, number, payload)

    def _on_flood(self, header: control.Header, payload: bytes) -> None:
        service.call_soon(self._control.wake)
        if header.kind == control.Kind.REPORT:
            self.emit(EventKind.REPORT, header.origin, header.to, payload)
        elif header.origin != self.settings.rank:
            self.emit(EventKind.NOTICE, header.origin, 0, payload)

    # Endings and failures

    def _on_end(self, link: int) -> None:
        self.emit(EventKind.ENDED, link)

    def _on_news(self, link: int) -> None:
        if link in self.menders and not self._channels[link].received_end:
            service.call_soon(self.menders[link].review)

    def _on_hang_up(self, link: int) -> None:
        if link in self.menders and not self._heartbeat.peers[link].sent_bye:
            service.call_soon(self.menders[link].review)

    def _fail_link(self, link: int, error: Exception) -> None:
        self._links[link].fail(error)

    def _crash(self, error: Exception, link: int | None = None) -> None:
        rank = self.settings.rank if link is None else link
        with self.lock:
            if isinstance(error, MemoryError):
                self.emit(EventKind.NO_MEMORY, rank)
            else:
                text = f"{type(error).__name__}: {error}"
                self.emit(EventKind.CRASHED, rank, 0, text.encode(errors="replace"))

    async def _heartbeat_task(self) -> None:
        while True:
            before = time.monotonic()
            await anyio.sleep(self._interval)
            # Time in which this rank was itself asleep or starved is not a peer's silence.
            elapsed = min(time.monotonic() - before, 2 * self._interval)
            with self.lock:
                self._heartbeat.tick(elapsed, lambda peer: self.traffic(peer)[0])
                for link in self._attached:
                    rank, heartbeat = link.channel.link, self._heartbeat
                    peer, claimed = heartbeat.peers.get(rank), heartbeat.claimed.get(rank, 0)
                    link.tick(elapsed, bool(peer and peer.has_said_bye))
                    link.check_stall(claimed, elapsed, heartbeat.patience(rank))
            self._control.wake()
