"""One engine as rank 0, with the test playing the other ranks over socket pairs."""

import contextlib
import socket

import numpy as np

from nuvec.engines.base import UNLIMITED, EventKind, Settings
from nuvec.engines.program import bind
from nuvec.net.network import Link
from nuvec.net.stream import PlainStream, receive_exactly
from nuvec.plans import message
from nuvec.plans.moves import SIZED
from nuvec.wire import frames
from nuvec.wire.frames import HEADER, Kind
from tests.support.forming import until

TAG, OTHER_TAG = frames.tag_id(b"", "a"), frames.tag_id(b"", "b")


def inbound(tag=TAG, peer=1):
    return frames.message_topic(tag, peer, 0)


def outbound(tag=TAG, peer=1):
    return frames.message_topic(tag, 0, peer)


def frame(serial, payload=b"data", *, topic=None, total=None, call=b"", flags=0):
    total = len(payload) if total is None else total
    fields = (total, serial, 0, len(payload), len(call), Kind.DATA, flags)
    return HEADER.pack(topic or inbound(), *fields) + call + payload


def weight(payload=b"data"):
    return len(payload) + frames.UNEXPECTED_OVERHEAD


async def received(operation):
    await until(lambda: operation.done)
    assert operation.complete
    return bytes(operation.take(SIZED))


class Rig:
    def __init__(self, engine, far_ends):
        self.engine = engine
        self.events = []
        self._far_ends = far_ends
        self._receives = {peer: self.compile(message.receive(peer)) for peer in far_ends}
        self._send = self.compile(message.send(1))

    def compile(self, plan):
        return self.engine.compile(bind(plan, range(3)))

    def receive(self, topic=None, peer=1):
        topic = topic or inbound(peer=peer)
        return self.engine.enqueue(
            self._receives[peer], 1, topic, b"", b"", UNLIMITED, (None, None)
        )

    def send(self, serial, data=b"data", topic=None, eager_limit=UNLIMITED, supplied=True):
        buffers = (np.frombuffer(data, np.uint8), None) if supplied else None
        topic = topic or outbound()
        return self.engine.enqueue(self._send, serial, topic, b"", b"", eager_limit, buffers)

    def of_kind(self, kind):
        return [tuple(event[1:]) for event in self.events if event[0] == kind]

    async def first(self, kind):
        await until(lambda: self.of_kind(kind))
        return self.of_kind(kind)[0]

    async def write(self, data, peer=1):
        """Send bytes as `peer`. They may stop in the middle of a frame."""
        await self._far_ends[peer].send(data)

    async def deliver(self, *parts, peer=1):
        """Send frames as `peer`, and wait until the engine has handled them."""
        before = len(self.of_kind(EventKind.NOTICE))
        marker = HEADER.pack(b"", 0, 0, peer, 0, 0, Kind.NOTICE, 0)
        await self.write(b"".join(parts) + marker, peer)
        await until(lambda: len(self.of_kind(EventKind.NOTICE)) > before)

    async def read(self):
        """The next frame that rank 1 gets, as its header and payload."""
        header = frames.parse(await receive_exactly(self._far_ends[1], HEADER.size))
        body = await receive_exactly(self._far_ends[1], header.call_length + header.length)
        return header, body[header.call_length :]

    async def sent(self):
        """The serials of the frames that rank 1 gets before a notice that is sent now."""
        self.engine.tell(1, b"marker")
        serials = []
        while (header := (await self.read())[0]).kind == Kind.DATA:
            serials.append(header.serial)
        return serials


@contextlib.asynccontextmanager
async def rigged(engine_type):
    engine, streams, far_ends = engine_type(Settings(0, 3, timeout=60)), [], {}
    for peer in (1, 2):
        ours, far_ends[peer] = map(PlainStream, socket.socketpair())
        streams += [ours, far_ends[peer]]
        engine.attach(peer, Link(peer, (ours,), (), 60), founding=True)
    rig = Rig(engine, far_ends)
    engine.run(lambda: rig.events.extend(engine.events()))
    try:
        yield rig
    finally:
        await engine.stop()
        for stream in streams:
            stream.close()
