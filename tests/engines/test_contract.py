"""Both engines keep the rules of `engines/base.py`."""

import resource
import sys
from pathlib import Path

import numpy as np
import pytest

from nuvec.engines.base import UNLIMITED, EventKind, Settings
from nuvec.engines.lone import LoneEngine
from nuvec.engines.native import NativeEngine
from nuvec.engines.program import bind
from nuvec.engines.stream import progress
from nuvec.engines.stream.channel import Channel
from nuvec.engines.stream.engine import StreamEngine
from nuvec.engines.stream.link import DataLink
from nuvec.plans.moves import INPUT, SIZED, WHOLE, At, Plan
from nuvec.wire import frames
from nuvec.wire.heartbeat import Heartbeat
from tests.engines.rig import OTHER_TAG, TAG, frame, inbound, outbound, received, rigged, weight
from tests.support.forming import on_service_loop, until

both = pytest.mark.parametrize("engine", [NativeEngine, StreamEngine], ids=["native", "stream"])
HALF = bytes(16)
LAST = (1 << 64) - 1


def copying():
    plan = Plan()
    plan.local(At(INPUT), At(SIZED), WHOLE)
    return plan


# Serials


@both
@on_service_loop
async def test_every_frame_carries_the_serial_of_its_operation(engine):
    async with rigged(engine) as rig:
        rig.send(LAST, bytes(frames.MAX_PAYLOAD + 1))
        rig.send(7)
        assert [(await rig.read())[0].serial for _ in range(3)] == [LAST, LAST, 7]


@both
@pytest.mark.parametrize("posted_first", [True, False])
@on_service_loop
async def test_an_operation_never_mixes_the_frames_of_two_serials(engine, posted_first):
    async with rigged(engine) as rig:
        early = rig.receive() if posted_first else None
        await rig.deliver(frame(5, HALF, total=32), *[frame(6, b"6" * 16, total=32)] * 2)
        stuck, behind = early or rig.receive(), rig.receive()
        assert stuck.expecting and stuck.peer_serial() == 5
        assert rig.engine.unexpected_bytes(1) == 2 * weight(HALF)
        assert not stuck.withdraw()
        stuck.drop()
        assert await received(behind) == b"6" * 32
        assert (stuck.peer_serial(), behind.peer_serial()) == (5, 6)
        assert rig.engine.unexpected_bytes(1) == 0


@both
@on_service_loop
async def test_each_link_of_an_operation_has_a_serial_of_its_own(engine):
    plan = Plan()
    for peer in (1, 2):
        plan.receive(peer, At(SIZED + peer - 1), WHOLE)
    async with rigged(engine) as rig:
        operation = rig.engine.enqueue(rig.compile(plan), 1, inbound(), b"", b"", 1, (None, None))
        for peer in (1, 2, 1, 2):
            await rig.deliver(frame(10 + peer, HALF, total=32), peer=peer)
        assert await received(operation) == 2 * HALF


@both
@on_service_loop
async def test_the_peers_serial_is_known_from_the_first_frame_on(engine):
    async with rigged(engine) as rig:
        operation = rig.receive()
        assert operation.peer_serial() == 0
        await rig.deliver(frame(LAST, b"", total=16, call=b"call", flags=frames.ASKS))
        assert operation.peer_serial() == LAST and not operation.done
        assert rig.of_kind(EventKind.ASKED) == [(1, LAST, b"call")]


@both
@on_service_loop
async def test_a_mismatch_names_this_ranks_serial_and_outlasts_a_pause(engine):
    plan = Plan()
    plan.receive(1, At(SIZED), WHOLE)
    async with rigged(engine) as rig:
        stopped = rig.engine.enqueue(rig.compile(plan), 9, inbound(), b"ours", b"", 1, (None, None))
        await rig.deliver(frame(4, call=b"theirs"))
        rig.engine.pause(TAG, True)
        rig.engine.pause(TAG, False)
        await rig.deliver(frame(5, call=b"ours"))
        assert rig.of_kind(EventKind.MISMATCH) == [(1, 9, b"theirs")]
        assert stopped.expecting


# Pausing


@both
@on_service_loop
async def test_a_paused_tag_sends_and_claims_nothing_until_it_resumes(engine):
    async with rigged(engine) as rig:
        for _ in range(2):
            rig.engine.pause(TAG, True)
        sending, receiving = rig.send(3), rig.receive()
        rig.send(4, topic=outbound(OTHER_TAG))
        await rig.deliver(frame(8))
        assert await rig.sent() == [4]
        assert receiving.peer_serial() == 0 and not sending.done
        for _ in range(2):
            rig.engine.pause(TAG, False)
        assert await received(receiving) == b"data"
        assert await rig.sent() == [3]


@both
@on_service_loop
async def test_a_running_operation_goes_on_through_a_pause_and_the_next_one_waits(engine):
    async with rigged(engine) as rig:
        running, behind = rig.receive(), rig.receive()
        rig.engine.pause(TAG, True)
        await rig.deliver(frame(1, b"one"), frame(2, b"two"))
        assert await received(running) == b"one"
        assert behind.expecting and rig.engine.unexpected_bytes(1) == weight(b"two")
        rig.engine.pause(TAG, False)
        assert await received(behind) == b"two"


@both
@on_service_loop
async def test_a_paused_operation_can_be_withdrawn_dropped_and_supplied(engine):
    async with rigged(engine) as rig:
        rig.engine.pause(TAG, True)
        await rig.deliver(frame(1))
        withdrawn, kept = rig.receive(), rig.receive()
        dropped, late = rig.send(2), rig.send(3, supplied=False)
        assert withdrawn.withdraw()
        dropped.drop()
        late.supply(np.ones(4, np.uint8), None)
        assert await rig.sent() == [] and kept.expecting
        rig.engine.pause(TAG, False)
        assert await rig.sent() == [3]
        assert await received(kept) == b"data"
        assert withdrawn.done and dropped.done and not dropped.complete


def test_a_group_of_one_pauses_too():
    engine = LoneEngine()
    engine.pause(TAG, True)
    buffers = (np.ones(4, np.uint8), None)
    operation = engine.enqueue(bind(copying(), [0]), 1, inbound(), b"", b"", UNLIMITED, buffers)
    assert not operation.poll()
    engine.pause(TAG, False)
    assert operation.complete


# Discarding


@both
@pytest.mark.parametrize("serials", [[1, 2, 3, 3, 4, 5, 9], [4, 9, 1, 3, 3, 5, 2]])
@pytest.mark.parametrize(("first", "last"), [(0, 2), (2, 3), (5, LAST), (6, 8), (4, 2), (0, LAST)])
@on_service_loop
async def test_discard_frees_a_range_of_serials_and_keeps_the_order(engine, serials, first, last):
    kept = [serial for serial in serials if not first <= serial <= last]
    async with rigged(engine) as rig:
        await rig.deliver(*map(frame, serials))
        rig.engine.discard(TAG, 1, first, last)
        assert rig.engine.unexpected_bytes(1) == len(kept) * weight()
        assert [rig.receive().peer_serial() for _ in range(len(kept) + 1)] == [*kept, 0]


@both
@on_service_loop
async def test_discard_reaches_every_topic_of_one_tag_from_one_peer(engine):
    topics = [inbound(), frames.collective_topic(TAG), inbound(OTHER_TAG)]
    async with rigged(engine) as rig:
        for peer in (1, 2):
            await rig.deliver(*(frame(1, topic=topic) for topic in topics), peer=peer)
        rig.engine.discard(TAG, 1, 0, LAST)
        assert [rig.engine.unexpected_bytes(peer) for peer in (1, 2)] == [weight(), 3 * weight()]
        assert await received(rig.receive(inbound(OTHER_TAG))) == b"data"


@both
@on_service_loop
async def test_a_frame_that_is_still_arriving_is_not_discarded(engine):
    whole = frame(1)
    async with rigged(engine) as rig:
        await rig.write(whole[:-1])
        await until(lambda: rig.engine.traffic(1) == (0, len(whole) - 1))
        rig.engine.discard(TAG, 1, 0, LAST)
        await rig.deliver(whole[-1:])
        assert await received(rig.receive()) == b"data"


# Sending


@both
@on_service_loop
async def test_a_notice_arrives_behind_the_frames_of_a_dropped_operation(engine):
    data = np.random.default_rng(0).bytes(8 << 20)
    async with rigged(engine) as rig:
        operation = rig.send(1, data)
        operation.drop()
        rig.engine.tell(1, b"notice")
        payloads = b""
        while (arrived := await rig.read())[0].kind == frames.Kind.DATA:
            payloads += arrived[1]
        assert payloads and data.startswith(payloads) and not operation.complete
        assert await rig.sent() == []


@both
@on_service_loop
async def test_notices_to_all_are_taken_once_and_in_order_whichever_links_they_come_by(engine):
    def numbered(*numbers):
        kind = frames.Kind.NOTICE
        return [frames.HEADER.pack(b"", n, 0, 2, 1, 0, kind, 0) + bytes([n]) for n in numbers]

    async with rigged(engine) as rig:
        await rig.deliver(*numbered(2, 3, 3, 5), peer=1)
        await rig.deliver(*numbered(1, 2), peer=2)
        await rig.deliver(peer=1)
        assert b"".join(data for *_, data in rig.of_kind(EventKind.NOTICE)) == bytes([1, 2, 3])


@both
@on_service_loop
async def test_sends_that_wait_for_room_all_go_out_or_can_be_dropped(engine):
    async with rigged(engine) as rig:
        topics = [outbound(frames.tag_id(b"", n)) for n in range(400)]
        sends = [rig.send(n, bytes(20_000), topic) for n, topic in enumerate(topics)]
        for operation in sends[300:350]:
            operation.drop()
        serials = [(await rig.read())[0].serial for _ in range(350)]
        assert serials == [*range(300), *range(350, 400)]


# Failures


@both
@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
@pytest.mark.parametrize("posted_first", [True, False])
@on_service_loop
async def test_a_receive_that_cannot_allocate_blames_no_link(engine, posted_first):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    async with rigged(engine) as rig:
        resource.setrlimit(resource.RLIMIT_AS, (used + frames.MAX_ARRAY // 2, limits[1]))
        try:
            early = rig.receive() if posted_first else None
            await (rig.write if early else rig.deliver)(frame(1, HALF, total=frames.MAX_ARRAY))
            operation = early or rig.receive()
            assert (await rig.first(EventKind.NO_MEMORY))[0] == 1
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)
        await rig.deliver(peer=2)
        assert not operation.done and not rig.of_kind(EventKind.REPORT)


@pytest.mark.parametrize("engine", [StreamEngine, lambda _: LoneEngine()], ids=["stream", "lone"])
@on_service_loop
async def test_a_local_step_that_cannot_allocate_is_reported(engine, monkeypatch):
    def allocate(length):
        if length:
            raise MemoryError

    monkeypatch.setattr(progress, "_allocate", allocate)
    made, events = engine(Settings(0, 2, timeout=60)), []
    made.run(lambda: events.extend(made.events()))
    operation = made.enqueue(bind(copying(), [0]), 1, inbound(), b"", b"", 1, (np.ones(1), None))
    await until(lambda: events)
    await made.stop()
    assert events == [(EventKind.NO_MEMORY, 0, 0, b"")] and not operation.complete


@pytest.mark.parametrize(
    ("owner", "method"),
    [(Heartbeat, "tick"), (Channel, "staged"), (Channel, "next_batch"), (DataLink, "resume")],
    ids=["heartbeat", "reader", "writer", "callback"],
)
@on_service_loop
async def test_an_exception_in_the_stream_engine_is_reported(owner, method, monkeypatch):
    def crash(*_):
        raise ZeroDivisionError("a bug")

    async with rigged(StreamEngine) as rig:
        monkeypatch.setattr(owner, method, crash)
        rig.send(1)
        rig.engine.mute(2, False)  # runs the callback
        await rig.write(frame(1))
        assert (await rig.first(EventKind.CRASHED))[2] == b"ZeroDivisionError: a bug"
        assert not rig.of_kind(EventKind.REPORT)


@both
@on_service_loop
async def test_a_stopped_engine_still_answers(engine):
    async with rigged(engine) as rig:
        finished, unfinished = rig.receive(), rig.receive()
        await rig.deliver(frame(1), frame(2, HALF, total=32), frame(3))
        await until(lambda: finished.done)
        rig.engine.pause(OTHER_TAG, True)
        traffic = rig.engine.traffic(1)
    for paused in (True, False):
        rig.engine.pause(TAG, paused)
    rig.engine.discard(TAG, 1, 0, LAST)
    rig.engine.tell(-1, b"notice")
    assert rig.engine.traffic(1) == traffic and rig.engine.unexpected_bytes(1) == 0
    states = [
        (each.done, each.complete, each.expecting, each.peer_serial())
        for each in (finished, unfinished, rig.receive())
    ]
    assert states == [(True, True, False, 1), (True, False, True, 2), (True, False, True, 0)]
