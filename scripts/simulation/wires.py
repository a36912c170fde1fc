"""One link over wires that are lost, flap and slow down, with the stream engine's own pieces,
schedule and heartbeat at both ends. Connections and dialling are models.

Each end must get exactly the other's bytes, must never wait long while a wire works, and must not
report its peer.
"""

import contextlib
import random
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, cast
from unittest import mock

from nuvec.engines.stream import wires as stream_wires
from nuvec.engines.stream.wires import Wires
from nuvec.net.stream import Bytes, Stream
from nuvec.wire import control
from nuvec.wire.frames import ProtocolError
from nuvec.wire.heartbeat import Connection, Heartbeat
from scripts.simulation.world import Violation, World

_TICK, _TIMEOUT, _LONGEST_WAIT = 0.2, 4.0, 1.5
_SEGMENT = 32 << 10
_NOISE = random.Random(0).randbytes(1_000_003) * 2  # a stream repeats this, at an odd period


@dataclass
class Cable:
    rate: float  # bytes a second, each way
    delay: float
    buffer: int = 1 << 20
    is_out: bool = False
    dials: int = 0  # what is on its way over an earlier connection never arrives


class _Socket:
    """One end of a data connection."""

    def __init__(self, end: "End", cable: Cable) -> None:
        self.far = self
        self.is_reset = False
        self._end, self._cable, self._dial = end, cable, cable.dials
        self.inbox = bytearray()
        self._queued, self._free_at = 0, 0.0

    def send_nowait(self, parts: Sequence[Bytes]) -> int:
        if self.is_reset:
            raise BrokenPipeError
        world, cable = self._end.world, self._cable
        data = b"".join(parts)[: cable.buffer - self._queued]
        self._queued += len(data)
        for start in range(0, len(data), _SEGMENT):
            segment = data[start : start + _SEGMENT]
            self._free_at = max(self._free_at, world.now) + len(segment) / cable.rate
            world.at(self._free_at + cable.delay, self._deliver, segment)
        return len(data)

    def receive_nowait(self, buffer: memoryview) -> int | None:
        if self.is_reset:
            raise ConnectionResetError
        count = min(len(buffer), len(self.inbox))
        buffer[:count] = self.inbox[:count]
        del self.inbox[:count]
        return count or None

    def _deliver(self, segment: bytes) -> None:
        if self._cable.dials == self._dial:
            self._queued -= len(segment)
            self.far.inbox += segment
            self.far._end.work()
            self._end.work()


class End:
    def __init__(self, link: "Link", rank: int) -> None:
        self.world = link.world
        self.wires = Wires(len(link.cables), threading.RLock(), lambda: None)
        self.heartbeat = Heartbeat(rank, 2, _TIMEOUT, self._on_report)
        self.sockets: dict[int, _Socket] = {}
        self.controls: dict[int, Connection] = {}
        self.batches: list[int] = []  # the sizes that it is still to send
        self.given = 0
        self.moved_at = 0.0
        self._link, self._offset = link, link.world.rng.uniform(0, 1e6)
        self._buffer = memoryview(bytearray(256 << 10))

    def work(self) -> None:
        self._link.clock = self.world.now + self._offset
        while count := self._receive():
            if bytes(self._buffer[:count]) != _stream(self.wires.received - count, count):
                raise Violation(f"wrong bytes before position {self.wires.received}")
            self.moved_at = self.world.now
        while self.wires.flush() and self.batches:
            array = bytearray(_stream(self.given, self.batches.pop()))
            self.given += len(array)
            self.wires.send([memoryview(array)])
            self.wires.keep_copies()
            array[:] = bytes(len(array))

    def tick(self) -> None:
        self._link.clock = self.world.now + self._offset
        self.wires.tick(_TICK)
        self.heartbeat.tick(_TICK, lambda peer: self.wires.sent)
        self._link.carry_heartbeats(self)
        self.work()
        self.world.after(_TICK, self.tick)

    def _receive(self) -> int:
        self.wires.look_at_all()
        return self.wires.receive_nowait(self._buffer)

    def _on_report(self, header: control.Header, payload: bytes) -> None:
        raise Violation(f"the link was reported lost ({control.Reason(payload[0]).name})")


class Link:
    def __init__(self, world: World, cables: list[Cable]) -> None:
        self.world, self.cables, self.clock = world, cables, 0.0
        self.ends = End(self, 0), End(self, 1)

    @contextlib.contextmanager
    def running(self) -> Iterator["Link"]:
        fakes: dict[str, Any] = {
            "time": SimpleNamespace(monotonic=lambda: self.clock),
            "service": SimpleNamespace(call_soon=lambda callback: None),
        }
        with mock.patch.multiple(stream_wires, **fakes):
            for wire in range(len(self.cables)):
                self.dial(wire)
            for end in self.ends:
                self.world.after(_TICK * self.world.rng.random(), end.tick)
            yield self

    def send(self, *batches: int) -> None:
        """From both ends."""
        for end in self.ends:
            end.batches[:0] = batches
            end.moved_at = self.world.now
            end.work()

    @property
    def is_done(self) -> bool:
        pairs = self.ends, self.ends[::-1]
        return all(not one.batches and one.given == other.wires.received for one, other in pairs)

    def dial(self, wire: int) -> None:
        cable = self.cables[wire]
        cable.is_out, cable.dials = False, cable.dials + 1
        one, other = (_Socket(end, cable) for end in self.ends)
        one.far, other.far = other, one
        for rank, (end, socket) in enumerate(zip(self.ends, (one, other), strict=True)):
            end.sockets[wire], end.controls[wire] = socket, end.heartbeat.add(1 - rank, wire)
            end.wires.set(wire, cast(Stream, socket))
        for end in self.ends:
            end.work()

    def pull(self, wire: int, *, resets: bool) -> None:
        self.cables[wire].is_out = True
        self.cables[wire].dials += 1
        for end in self.ends if resets else ():
            end.sockets[wire].is_reset = True
            end.heartbeat.end(end.controls[wire], control.Reason.BROKEN, "", by_peer=True)
            end.work()

    def carry_heartbeats(self, sender: End) -> None:
        far = self.ends[sender is self.ends[0]]
        for wire, connection in sender.controls.items():
            if connection.outbox and not self.cables[wire].is_out:
                message = far.controls[wire], bytes(connection.outbox)
                self.world.after(self.cables[wire].delay, far.heartbeat.receive, *message)
            connection.outbox.clear()


def _stream(position: int, length: int) -> bytes:
    start = position % (len(_NOISE) // 2)
    return _NOISE[start : start + length]


def _strike(link: Link, rng: random.Random) -> str:
    wire, world = rng.randrange(len(link.cables)), link.world
    cable, kind = link.cables[wire], rng.choice(["drop", "reset", "slow", "fast"])
    is_last = sum(not each.is_out for each in link.cables) == 1
    if kind in ("slow", "fast"):
        cable.rate = min(max(cable.rate * (0.1 if kind == "slow" else 10), 1e6), 1e8)
    elif not cable.is_out:
        link.pull(wire, resets=is_last or kind == "reset")
        world.after(rng.uniform(0, rng.choice([0.02, 0.3 if is_last else 6])), link.dial, wire)
    return f"{world.now:.3f} s: wire {wire}: {kind}"


def run(seed: int, trace: list[str]) -> None:
    """Raises `Violation` or `ProtocolError`."""
    world = World(seed)
    rng = world.rng
    cables = [
        Cable(
            10 ** rng.uniform(6, 8), rng.choice([5e-5, 1e-3, 0.02]), rng.choice([1 << 16, 1 << 19])
        )
        for _ in range(rng.randint(1, 3))
    ]
    trace += map(str, cables)
    with Link(world, cables).running() as link:
        for _ in range(rng.randint(1, 6)):
            link.send(*(int(2 ** rng.uniform(5, 19)) for _ in range(rng.randint(1, 12))))
            for _ in range(rng.randint(0, 3)):
                world.run(world.now + 10 ** rng.uniform(-4, -1))
                trace.append(_strike(link, rng))
            while not link.is_done:
                world.run(world.now + 0.05, lambda: link.is_done)
                if world.now > max(end.moved_at for end in link.ends) + _LONGEST_WAIT:
                    raise Violation(f"nothing has moved for {_LONGEST_WAIT} s")
            world.run(world.now + rng.choice([0, 0.01, 1]))


def report(seed: int) -> str | None:
    trace: list[str] = []
    try:
        run(seed, trace)
    except (Violation, ProtocolError) as error:
        return "\n".join([*trace, str(error)])
    return None


def first_failure(seeds: range) -> int | None:
    return next((seed for seed in seeds if report(seed)), None)
