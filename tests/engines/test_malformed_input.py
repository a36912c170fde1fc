"""An authenticated peer that sends nonsense is reported, the same way by both engines."""

import contextlib
import random
import socket

import anyio
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nuvec.arrays.dtypes import Reduction
from nuvec.engines.base import UNLIMITED, EventKind, Settings
from nuvec.engines.native import NativeEngine
from nuvec.engines.program import bind
from nuvec.engines.stream.engine import StreamEngine
from nuvec.net.network import Link
from nuvec.net.stream import PlainStream
from nuvec.plans import message
from nuvec.plans.all_reduce import all_reduce
from nuvec.plans.moves import Place
from nuvec.wire import calls, control, frames, notices
from nuvec.wire.frames import HEADER, Kind, ProtocolError
from tests.support.elements import ELEMENTS
from tests.support.forming import on_service_loop

ENGINES = [NativeEngine, StreamEngine]
SUM, MESSAGE, OTHER = (bytes([number]) * 16 for number in range(3))
GUARD = 7


def frame(topic=SUM, total=64, label=0, payload=bytes(64), call=b"call", kind=Kind.DATA, **lies):
    length, call_length = lies.get("length", len(payload)), lies.get("call_length", len(call))
    return HEADER.pack(topic, total, 1, label, length, call_length, kind, 0) + call + payload


async def feed(engine_type, data=b"", control_data=None):
    """Give rank 0, which waits for a sum and a message, these bytes and then the end of them.

    Returns what it reports, and whether each operation completed.
    """
    with contextlib.ExitStack() as stack:
        pairs = [[stack.enter_context(end) for end in socket.socketpair()] for _ in range(2)]
        engine = engine_type(Settings(0, 2, timeout=60))
        engine.attach(1, Link(1, *((PlainStream(ours),) for ours, _ in pairs), 60), founding=True)
        memory = np.full(48, GUARD, np.float32)
        float32 = ELEMENTS.index(memory.dtype)
        summing = bind(all_reduce(Place(0, 2), 64, 4), range(2), Reduction.SUM, float32)
        operations = [
            engine.enqueue(engine.compile(program), 0, topic, call, b"", UNLIMITED, buffers)
            for program, topic, call, buffers in [
                (summing, SUM, b"call", (np.ones(16, np.float32), memory[16:32])),
                (bind(message.receive(1), range(2)), MESSAGE, b"", (None, None)),
            ]
        ]
        theirs = pairs[control_data is not None][1]
        theirs.sendall(data if control_data is None else control_data)
        theirs.shutdown(socket.SHUT_WR)
        events, ended = [], anyio.Event()

        def on_events():
            events.extend(engine.events())
            if any(e[0] == EventKind.ENDED or e[:2] == (EventKind.REPORT, 0) for e in events):
                ended.set()

        engine.run(on_events)
        try:
            with anyio.fail_after(30):
                await ended.wait()
        finally:
            await engine.stop()
    assert (memory[:16] == GUARD).all() and (memory[32:] == GUARD).all()
    reports = [event[3][1:].decode() for event in events if event[0] == EventKind.REPORT]
    return reports, [not operation.expecting for operation in operations]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("data", "report"),
    [
        (frame(), ""),
        (frame(OTHER, length=frames.MAX_PAYLOAD), ""),
        (frame(OTHER, total=frames.MAX_ARRAY, call=bytes(frames.MAX_CALL)), ""),
        (frame(OTHER, length=frames.MAX_PAYLOAD + 1), "a frame over the size limit"),
        (frame(call_length=frames.MAX_CALL + 1), "a frame over the size limit"),
        (frame(MESSAGE, total=frames.MAX_ARRAY + 1), "an array over the size limit"),
        (frame(kind=9), "a frame of an unknown kind"),
        (frame(label=1), "a frame for no move of the plan"),
        (frame(total=128, payload=bytes(128)), "a frame that does not fit its move"),
        (frame(payload=bytes(68)), "a frame that does not fit its move"),
        (frame(payload=bytes(48)) * 2, "a frame that does not fit its move"),
        (frame(MESSAGE, total=3, payload=bytes(4)), "a frame that does not fit its move"),
        (frame(payload=bytes(6)), "a frame that splits an element"),
        (frame(kind=Kind.NOTICE, label=2), "a notice from no rank"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@on_service_loop
async def test_a_frame_is_checked_before_use(engine, data, report):
    assert (await feed(engine, data))[0] == [report]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "header",
    [
        (0, control.MAX_PAYLOAD + 1, 1, 0, control.Kind.ALARM),
        (1, 0, 2, 0, control.Kind.HEARTBEAT),
        (1, 0, 1, 2, control.Kind.WAKE),
        (1, 0, 1, 0, control.Kind.REPORT),
        (1, 0, 1, 0, 99),
    ],
)
@on_service_loop
async def test_a_control_message_is_checked_before_use(engine, header):
    reports, _ = await feed(engine, control_data=control.HEADER.pack(*header))
    assert reports == ["a malformed control message"]


@on_service_loop
async def test_both_engines_make_the_same_of_mutated_frames():
    sound = [
        frame(payload=bytes(32)),
        frame(MESSAGE, total=5, payload=b"hello"),
        frame(OTHER),
        frame(kind=Kind.NOTICE, total=1, label=1, call=b""),
        frame(payload=bytes(32), call=b""),
    ]
    rng, outcomes = random.Random(0), set()
    for _ in range(250):
        parts = [bytearray(part) for part in sound]
        for part in rng.sample(parts, rng.randint(1, 2)):
            # The upper bytes of `total` are left alone: whether that much can be had varies.
            part[rng.choice([*range(15, 19), *range(24, HEADER.size)])] = rng.choice(
                [0, 1, 2, 3, 32, 255]
            )
        native, stream = [await feed(engine, b"".join(parts)) for engine in ENGINES]
        assert native == stream
        outcomes.add(repr(native))
    assert len(outcomes) > 10


@on_service_loop
async def test_both_engines_survive_mutated_control_messages():
    sound = [
        control.pack(control.Kind.HEARTBEAT, 1, 0, 7),
        control.pack(control.Kind.ALARM, 1, 1, 1, b"notice"),
        control.pack(control.Kind.WAKE, 1, 0),
    ]
    rng, outcomes = random.Random(0), set()
    for _ in range(60):
        parts = [bytearray(part) for part in sound]
        # The length and the ranks. Another kind could make it a goodbye, which has no report.
        rng.choice(parts)[rng.randrange(8, 16)] = rng.choice([0, 1, 2, 24, 255])
        for engine in ENGINES:
            outcomes.update((await feed(engine, control_data=b"".join(parts)))[0])
    assert outcomes - {"a heartbeat from another rank"} == {"", "a malformed control message"}


fuzzed = settings(derandomize=True, deadline=None, max_examples=300, database=None)


@fuzzed
@given(st.binary(min_size=HEADER.size, max_size=HEADER.size), st.sets(st.integers(0, 47)))
def test_a_header_is_within_the_limits_or_a_protocol_error(noise, places):
    def damaged(sound):
        return bytes(noise[i] if i in places else byte for i, byte in enumerate(sound))

    with contextlib.suppress(ProtocolError):
        header = frames.parse(damaged(frame()))
        assert header.kind in set(Kind) and header.call_length <= frames.MAX_CALL
        assert header.length <= frames.MAX_PAYLOAD
        assert header.kind != Kind.DATA or header.total <= frames.MAX_ARRAY
    with contextlib.suppress(ProtocolError):
        header = control.parse(damaged(control.pack(control.Kind.HEARTBEAT, 1, 0)), size=2)
        assert header.kind in set(control.Kind) and header.length <= control.MAX_PAYLOAD
        assert max(header.origin, header.to) < 2


def test_an_array_may_have_64_dimensions_and_no_more():
    assert calls.read_description(f"bool{[1] * 64}")[1] == (1,) * 64
    with pytest.raises(ProtocolError, match="65 dimensions"):
        calls.read_description(f"bool{[1] * 65}")


_DESCRIPTIONS = st.builds(
    "{}[{}]".format,
    st.sampled_from(["float32", "bool", "object", "x", ""]),
    st.text("0123456789, -", max_size=30) | st.lists(st.integers()).map(lambda n: str(n)[1:-1]),
)


@fuzzed
@given(_DESCRIPTIONS | st.text())
def test_a_description_is_an_array_or_a_protocol_error(text):
    with contextlib.suppress(ProtocolError):
        dtype, shape, size = calls.read_description(text)
        assert calls.read_description(calls.describe(dtype, shape)) == (dtype, shape, size)
        assert not dtype.hasobject and min(shape, default=0) >= 0


@fuzzed
@given(st.integers(0, 40), st.binary(max_size=4))
def test_a_notice_is_decoded_or_a_protocol_error(position, noise):
    cause = notices.Cause("PeerLostError", "what", "advice", (1,))
    data = notices.encode(notices.Failed(b"", cause, 3))
    with contextlib.suppress(ProtocolError):
        notice = notices.decode(data[:position] + noise + data[position + len(noise) :])
        assert notices.decode(notices.encode(notice)) == notice
