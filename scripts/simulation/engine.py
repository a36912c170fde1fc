"""An engine that keeps the rules in `nuvec/engines/base.py`, with no bytes and no threads.

Every collective gathers one value from each rank, directly or by the shortest way round the ring,
so a result shows exactly which calls were paired. A message takes two frames, so it can be cut in
half.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nuvec.engines.base import EventKind
from nuvec.wire import control
from nuvec.wire.control import Reason
from nuvec.wire.frames import TAG_BYTES
from nuvec.wire.heartbeat import Connection, Heartbeat
from scripts.simulation.world import Violation, Wire, World


class Frame(NamedTuple):
    sender: int
    topic: bytes
    serial: int
    call: bytes
    origin: int  # the rank whose value it is; for a message, which half it is
    onward: int  # how many more ranks it is for
    value: bytes
    asks: bool = False
    told: int = 0  # how many notices to all its sender had sent when the operation started


class Program(NamedTuple):
    kind: str  # "collective", "send" or "receive"
    peers: tuple[int, ...]  # the job's ranks in ring order, or the one peer
    is_direct: bool = False


class Operation:
    def __init__(
        self, engine: "Engine", program: Program, serial: int, topic: bytes, call: bytes, limit: int
    ) -> None:
        self.engine, self.program, self.serial = engine, program, serial
        self.topic, self.call, self.limit = topic, call, limit
        self.active = self.done = self.complete = False
        self.buffers: tuple[Any, Any] | None = None
        self.values: dict[int, bytes] = {}
        self.heard: dict[int, Frame] = {}  # per peer, its first frame
        self.expected: dict[int, int] = {}  # per peer, how many more frames
        self._unsent: list[tuple[int, int, int]] = []  # peer, origin and onward
        self._token, self._halves = -1, 0
        self._told = engine.latest[engine.rank]
        self._next: dict[int, int] = {}  # where a frame from each neighbour goes on to
        if program.kind == "receive":
            self.expected[program.peers[0]] = 2
        elif program.is_direct:
            self.expected = {peer: 1 for peer in program.peers if peer != engine.rank}
            self._unsent = [(peer, engine.rank, 0) for peer in self.expected]
        elif program.kind == "collective":
            ring, size = program.peers, len(program.peers)
            place = ring.index(engine.rank)
            for way, hops in ((1, size // 2), (-1, (size - 1) // 2)):
                if hops:
                    before, after = ring[(place - way) % size], ring[(place + way) % size]
                    self.expected[before], self._next[before] = hops, after
                    self._unsent.append((after, engine.rank, hops - 1))

    @property
    def expecting(self) -> bool:
        return any(self.expected.values())

    def accept(self, frame: Frame) -> None:
        if self.program.is_direct and self.engine.latest[frame.sender] < frame.told:
            raise Violation("a collective overtook a notice that was sent before it")
        self.heard.setdefault(frame.sender, frame)
        self.expected[frame.sender] -= 1
        self.values[frame.origin] = frame.value
        if frame.onward:
            self._unsent.append((self._next[frame.sender], frame.origin, frame.onward - 1))

    def work(self) -> None:
        if not self.active or self.buffers is None:
            return
        engine, (source, target) = self.engine, self.buffers
        if self.program.kind == "send":
            return self._send_half(bytes(source))
        if self.program.kind == "collective":
            self.values[engine.rank] = bytes(source)
            for peer, origin, onward in self._unsent:
                value = self.values[origin]
                frame = Frame(
                    engine.rank, self.topic, self.serial, self.call, origin, onward, value
                )
                engine.send(peer, frame._replace(told=self._told))
            self._unsent.clear()
        if not self.expecting:
            if target is not None:
                joined = b"".join(self.values[rank] for rank in self.program.peers)
                np.frombuffer(target, np.uint8)[:] = np.frombuffer(joined, np.uint8)
            self.end(complete=True)

    def _send_half(self, value: bytes) -> None:
        engine, peer = self.engine, self.program.peers[0]
        if peer in engine.links and (self._halves == 0 or self.limit):
            half, asks = self._halves, not self.limit
            engine.send(
                peer, Frame(engine.rank, self.topic, self.serial, self.call, half, 0, value, asks)
            )
            self._halves += 1
            if self._halves == 2:
                self.end(complete=True)
            else:
                engine.world.after(engine.pace * engine.world.rng.random(), self.work)

    def end(self, complete: bool) -> None:
        self.done, self.complete, self.active = True, complete, False
        if waker := self.engine.world.wakers.get(self._token):
            waker.wake()
        self.engine.retire(self)

    def poll(self) -> bool:
        return self.done

    def notify(self, descriptor: int, token: int) -> bool:
        self._token = token if descriptor >= 0 else -1
        return self.done

    def supply(self, source: Any, target: Any) -> None:
        self.buffers = source, target
        self.work()

    def withhold(self) -> None:
        self.buffers = None

    def allow(self) -> None:
        self.limit = 1
        self.work()

    def withdraw(self) -> bool:
        if not self.heard:
            self.drop()
        return not self.heard

    def drop(self) -> None:
        if not self.done:
            self.end(complete=False)

    def peer_call(self) -> bytes:
        return self.heard[self.program.peers[0]].call

    def peer_serial(self) -> int:
        return next((frame.serial for frame in self.heard.values()), 0)

    def take(self, buffer: int) -> bytes:
        return self.values[0] + self.values[1]


class Link:
    """One end. `far` is the engine at the other."""

    def __init__(self, world: World, far: "Engine", connection: Connection) -> None:
        self.far, self.connection = far, connection
        self.data, self.control = Wire(world, world.pace()), Wire(world, world.pace() / 4)
        self.sent_end = self.received_end = self.lost = False


class Engine:
    name = "simulated"

    def __init__(self, world: World, rank: int, size: int, timeout: float) -> None:
        self.world, self.rank, self.pace = world, rank, world.pace()
        self.is_running = True
        self.links: dict[int, Link] = {}
        self.menders: dict[int, Any] = {}
        self.topics: dict[bytes, deque[Operation]] = {}
        self.unexpected: dict[bytes, list[Frame]] = {}
        self.paused: set[bytes] = set()
        self.heartbeat = Heartbeat(rank, size, timeout, self._on_flood)
        self._events: list[tuple[int, int, int, bytes]] = []
        self._on_events: Callable[[], None] = lambda: None
        self.latest = [0] * size  # per origin, its last notice to all
        self._early: dict[tuple[int, int], bytes] = {}  # by origin and number
        self._lag = world.pace()  # of the service loop

    # Operations

    def enqueue(
        self, program: Program, serial: int, topic: bytes, call: bytes, *rest: Any
    ) -> Operation:
        _note, limit, buffers = rest
        operation = Operation(self, program, serial, topic, call, limit)
        operation.buffers = buffers
        self.topics.setdefault(topic, deque()).append(operation)
        if len(self.topics[topic]) == 1:
            self._activate(topic)
        return operation

    def retire(self, operation: Operation) -> None:
        queue = self.topics[operation.topic]
        was_first = queue[0] is operation
        queue.remove(operation)
        if not queue:
            del self.topics[operation.topic]
        elif was_first:
            self._activate(operation.topic)

    def pause(self, tag: bytes, paused: bool) -> None:
        if paused:
            self.paused.add(tag)
        elif tag in self.paused:
            self.paused.remove(tag)
            for topic in [topic for topic in self.topics if topic.startswith(tag)]:
                self._activate(topic)

    def discard(self, tag: bytes, peer: int, first: int, last: int) -> None:
        for topic in [topic for topic in self.unexpected if topic.startswith(tag)]:
            for frame in self.unexpected.pop(topic):
                if not (frame.sender == peer and first <= frame.serial <= last):
                    self.unexpected.setdefault(topic, []).append(frame)

    def _activate(self, topic: bytes) -> None:
        operation = self.topics[topic][0]
        if topic[:TAG_BYTES] not in self.paused and not (operation.active or operation.heard):
            operation.active = True
            for frame in self.unexpected.pop(topic, ()):
                self._offer(operation, frame)
            operation.work()

    def _offer(self, operation: Operation | None, frame: Frame) -> None:
        if operation and operation.active and operation.expected.get(frame.sender):
            first = operation.heard.get(frame.sender)
            if first is None and operation.call and operation.call != frame.call:
                operation.active = False
                operation.heard[frame.sender] = frame
                self._emit(EventKind.MISMATCH, frame.sender, operation.serial, frame.call)
            elif first is None or first.serial == frame.serial:
                operation.accept(frame)
                if frame.asks:
                    self._emit(EventKind.ASKED, frame.sender, frame.serial)
                return
        self.unexpected.setdefault(frame.topic, []).append(frame)

    # Data links

    def link(self, far: "Engine") -> None:
        self.links[far.rank] = Link(self.world, far, self.heartbeat.add(far.rank))

    def attach(self, index: int, link: object, founding: bool) -> None:
        for queue in list(self.topics.values()):
            queue[0].work()

    def send(self, peer: int, frame: Frame) -> None:
        self._write(peer, self.links[peer].far.on_frame, frame)

    def on_frame(self, frame: Frame) -> None:
        if self.is_running:
            queue = self.topics.get(frame.topic)
            operation = queue[0] if queue else None
            self._offer(operation, frame)
            if operation and operation.program.kind != "send":
                operation.work()

    def tell(self, peer: int, notice: bytes) -> None:
        if peer >= 0:
            self._write(peer, self.links[peer].far.on_notice, self.rank, self.rank, 0, notice)
        else:
            self._pass_on(-1, self.rank, self.latest[self.rank] + 1, notice)

    def on_notice(self, came_from: int, origin: int, number: int, notice: bytes) -> None:
        if not self.is_running:
            return
        if not number:
            self._emit(EventKind.NOTICE, origin, 0, notice)
        elif number > self.latest[origin]:
            self._early[origin, number] = notice
            while due := self._early.pop((origin, self.latest[origin] + 1), None):
                self._pass_on(came_from, origin, self.latest[origin] + 1, due)
                self._emit(EventKind.NOTICE, origin, 0, due)
                came_from = -1

    def _pass_on(self, came_from: int, origin: int, number: int, notice: bytes) -> None:
        self.latest[origin] = number
        for peer, link in self.links.items():
            if peer not in (came_from, origin):
                self._write(peer, link.far.on_notice, self.rank, origin, number, notice)

    def _write(self, peer: int, deliver: Callable[..., None], *arguments: object) -> None:
        link = self.links[peer]
        if self.is_running and not link.sent_end:
            link.data.send(deliver, *arguments)

    # Control connections, and the end

    def alarm(self, notice: bytes) -> None:
        self.heartbeat.alarm(notice)

    def lose(self, peer: int, reason: Reason, on_data: bool) -> None:
        link = self.links[peer]
        if self.is_running and on_data and not (link.received_end or link.lost):
            link.lost = True
            self.heartbeat.report(peer, reason)
        elif self.is_running and not on_data and not link.connection.received_bye:
            self.heartbeat.end(link.connection, reason, "", by_peer=True)

    def on_control(self, peer: int, data: bytes) -> None:
        if self.is_running:
            self.heartbeat.receive(self.links[peer].connection, data)
            self._flush_control()

    def on_end(self, peer: int) -> None:
        if self.is_running:
            self.links[peer].received_end = True
            self._end(peer)

    def end_data(self) -> bool:
        for peer in self.links:
            self._end(peer)
        return all(link.lost or link.received_end for link in self.links.values())

    def end_control(self) -> bool:
        confirmed = self.heartbeat.bye()
        self._flush_control()
        return confirmed

    def stop(self) -> None:
        """Close every connection, as the kernel also does for a process that dies."""
        if self.is_running:
            for link in self.links.values():
                link.data.send(link.far.lose, self.rank, Reason.CLOSED, True)
                link.control.send(link.far.lose, self.rank, Reason.CLOSED, False)
        self.is_running = False
        for queue in list(self.topics.values()):
            for operation in reversed(list(queue)):
                operation.drop()

    def _end(self, peer: int) -> None:
        self._write(peer, self.links[peer].far.on_end, self.rank)
        self.links[peer].sent_end = True

    def _flush_control(self) -> None:
        for link in self.links.values():
            if outbox := link.connection.outbox:
                link.control.send(link.far.on_control, self.rank, bytes(outbox))
                outbox.clear()

    def _on_flood(self, header: control.Header, payload: bytes) -> None:
        self._flush_control()
        if header.kind == control.Kind.REPORT:
            self._emit(EventKind.REPORT, header.origin, header.to, payload)
        elif header.origin != self.rank:
            self._emit(EventKind.NOTICE, header.origin, 0, payload)

    # Events

    def run(self, on_events: Callable[[], None]) -> None:
        self._on_events = on_events

    def events(self) -> list[tuple[int, int, int, bytes]]:
        taken, self._events = self._events, []
        return taken

    def _emit(self, kind: EventKind, rank: int, number: int = 0, data: bytes = b"") -> None:
        if not self._events:
            self.world.after(self._lag * self.world.rng.random(), self._on_events)
        self._events.append((kind, rank, number, data))
