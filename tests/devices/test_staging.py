"""Arrays on the stand-in GPU. It fails any call that makes a loop wait for it."""

import asyncio
import contextlib
import gc
import threading
import weakref

import numpy as np
import pytest
import trio

import nuvec
from nuvec import sharded, testing
from nuvec.api.internal import in_pieces
from nuvec.config import thresholds
from nuvec.serving import HandlerError, Service
from tests.support.clusters import MIXED, NATIVE, running
from tests.support.gpus import Array, Stream
from tests.support.values import assert_same, eventually, reduced, sample

COUNT = 10_000  # ten pieces, the last one short
WHOLE_OR_IN_PIECES = pytest.mark.parametrize("pieces", [False, True], ids=["whole", "pieces"])


def assert_on_gpu(actual, expected):
    """It waits for no stream, so the values must be there already."""
    assert type(actual) is Array
    assert_same(actual.memory, expected)


@WHOLE_OR_IN_PIECES
async def test_ranks_may_differ_in_where_and_how_their_arrays_lie(gpu, pieces, monkeypatch):
    shape = (300, 301)  # so large that a strided one on the host is packed by a worker
    expected = reduced("all_sum", 3, shape)

    def forms(values):
        turned = Array.of(gpu, values.T)
        on_gpu = [Array.of(gpu, values), Array(gpu, turned.memory.T)]
        return [*on_gpu, values.copy(), np.asfortranarray(values)]

    async def body(group):
        for turn in range(4):
            x, out = (forms(sample(group.rank, shape))[(group.rank + turn + i) % 4] for i in (0, 1))
            for given in (None, out, x):
                result = await group.all_sum(x, given)
                assert type(result) is type(x) if given is None else result is given
                assert_same(getattr(result, "memory", result), expected)

    monkeypatch.setattr(thresholds, "PIECE_BYTES", 100_000)
    async with running(MIXED, 3, pieces=pieces) as ranks:
        await ranks.each(body)
        assert ranks[0].stats()["operations"]["all_sum"]["bytes"] == 12 * expected.nbytes


CALLS = {
    "all_sum": (lambda group, x: group.all_sum(x), lambda x: 2 * x),
    "in place": (lambda group, x: group.all_sum(x, x), lambda x: 2 * x),
    "all_gather": (lambda group, x: group.all_gather(x), lambda x: np.tile(x, 2)),
    "broadcast": (lambda group, x: group.broadcast(x, 1, out=x), lambda x: x),
}


@pytest.mark.parametrize("name", CALLS)
async def test_a_call_follows_the_work_on_its_own_stream_and_no_other(gpu, name):
    (call, expected), values = CALLS[name], sample(0, COUNT)
    async with running(NATIVE, 2, pieces=True) as (first, second):
        with gpu.using(Stream(gpu)):
            gate = gpu.current.stall()
            started = call(first, Array.of(gpu, values))
        Stream(gpu).stall()
        waiting = asyncio.gather(started, call(second, values.copy()))
        await asyncio.gather(first.barrier(tag="other"), second.barrier(tag="other"))
        assert not waiting.done()
        gate.set()
        assert_on_gpu((await waiting)[0], expected(values))


async def test_a_new_result_is_written_after_the_work_that_last_used_its_memory(gpu):
    values = sample(0, 10)
    async with running(NATIVE, 2) as (first, second):
        like = Array.of(gpu, values)
        gate = gpu.current.stall()
        await second.send(values, 0)
        waiting = asyncio.ensure_future(first.recv_array(1, like=like))
        await eventually(lambda: first.stats()["operations"].get("recv"))
        await asyncio.gather(first.barrier(), second.barrier())
        assert not waiting.done()
        gate.set()
        assert_on_gpu(await waiting, values)


async def test_pieces_pin_two_buffers_and_come_back_while_later_ones_have_yet_to_leave(gpu):
    copies, gpu.on_copy = [], lambda is_upload: copies.append("^" if is_upload else "v")
    async with running(NATIVE, 2, pieces=True) as (first, second):
        x = Array.of(gpu, sample(0, COUNT))
        await asyncio.gather(first.all_sum(x, x), second.all_sum(sample(1, COUNT)))
        assert_on_gpu(x, reduced("all_sum", 2, COUNT))
    assert "".join(copies) == "vv" + "^v" * 8 + "^^"
    assert gpu.pinned_most == 2 * 4096


async def test_a_call_pins_no_more_than_the_limit_and_keeps_nothing(gpu, monkeypatch):
    monkeypatch.setattr(thresholds, "PINNED_BYTES", 1 << 20)
    async with running(NATIVE, 2) as (first, second):
        gc.disable()
        try:
            for tree in (True, False):
                values = [sample(0, 100_000)] * 5 if tree else [sample(0, 500_000)]
                x, y = [Array.of(gpu, each) for each in values], [each.copy() for each in values]
                given = (x, y) if tree else (x[0], y[0])
                await asyncio.gather(first.all_sum(given[0], given[0]), second.all_sum(given[1]))
                assert_on_gpu(x[-1], 2 * values[0])
                kept = weakref.ref(x[-1].memory)
                del x, given
                await eventually(lambda kept=kept: not (kept() is not None or gpu.pinned_now), 5)
        finally:
            gc.enable()
    assert gpu.pinned_most == 800_000


async def test_a_tree_keeps_each_leafs_place_and_its_ties(gpu):
    def tree_of(rank, place):
        shared, large = place(sample(rank, (4, 5))), place(sample(rank, 70_000))
        return {"in": shared, "out": shared[:], "rest": [large, sample(rank, 3), None]}

    async def body(group):
        place = np.array if group.rank else lambda values: Array.of(gpu, values)
        tree = tree_of(group.rank, place)
        new = await group.all_sum(tree)
        assert new["in"] is new["out"]
        assert await group.all_sum(tree, tree) is tree
        own, other = tree_of(group.rank, place), tree_of(group.rank, place)
        await group.broadcast(own, 0, out=own)
        await group.broadcast(other, 1, out=other)
        return new, tree, own, other

    async with running(MIXED, 2) as ranks:
        (new, in_place, own, other), (_, _, received, _) = await ranks.each(body)
    for tree in (new, in_place):
        assert_on_gpu(tree["out"], reduced("all_sum", 2, (4, 5)))
        assert_on_gpu(tree["rest"][0], reduced("all_sum", 2, 70_000))
        assert_same(tree["rest"][1], reduced("all_sum", 2, 3))
    assert_on_gpu(own["rest"][0], sample(0, 70_000))
    assert_same(received["rest"][0], sample(0, 70_000))
    assert_on_gpu(other["in"], sample(1, (4, 5)))


async def test_every_call_that_takes_like_gives_an_array_on_its_device(gpu):
    values, like = sample(0, (2, 3)), Array.of(gpu, np.zeros(0))
    async with running(NATIVE, 2) as (first, second):
        calls = first.broadcast(None, 1, like=like), first.scatter(None, 1, like=like)
        others = second.broadcast({"a": values}, 1), second.scatter([values] * 2, 1)
        tree, part, *_ = await asyncio.gather(*calls, *others)
        await first.send(tree["a"], 0)
        for result in (tree["a"], part, (await first.recv_any(like=like))[1]):
            assert_on_gpu(result, values)


async def test_an_out_may_overlap_the_input(gpu):
    async with running(NATIVE, 2, pieces=True) as (first, second):
        both = Array.of(gpu, values := sample(0, COUNT + 3000))
        await asyncio.gather(
            first.all_sum(both[:COUNT], both[3000:]), second.all_sum(values[:COUNT])
        )
        assert_on_gpu(both[3000:], 2 * values[:COUNT])


@WHOLE_OR_IN_PIECES
async def test_blocking_calls_stage_too(gpu, pieces):
    def body(group):
        x = Array.of(gpu, sample(group.rank, COUNT))
        assert_on_gpu(nuvec.wait(group.all_max(x)), reduced("all_max", 2, COUNT))
        assert_on_gpu(nuvec.wait(group.broadcast(x, 1, out=x)), sample(1, COUNT))

    async with running(NATIVE, 2, pieces=pieces) as ranks:
        await ranks.each(lambda group: asyncio.to_thread(body, group))


async def test_a_group_of_one_stages_too(gpu):
    with nuvec.Group.single() as group:
        x = Array.of(gpu, values := sample(0, 5))
        assert_on_gpu(await group.all_sum(x), values)
        assert_on_gpu(await group.all_gather(x), values)


@pytest.mark.parametrize("name", ["in place", "all_gather"])
@pytest.mark.parametrize("copies_before", [0, 1])
async def test_after_a_cancel_the_array_is_the_callers_and_the_others_get_their_result(
    gpu, name, copies_before
):
    (call, expected), values, copies = CALLS[name], sample(0, COUNT), []
    gpu.on_copy = copies.append
    async with running(NATIVE, 2, pieces=True) as (first, second):
        gate = gpu.current.stall()
        x = Array.of(gpu, values)
        task = asyncio.ensure_future(call(first, x))
        if copies_before:
            gate.set()
            await eventually(lambda: copies)
        task.cancel()
        await asyncio.sleep(0)
        gate.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        x.memory.fill(-1)
        assert_same(await call(second, values.copy()), expected(values))
        await asyncio.gather(first.barrier(), second.barrier())
    assert not gpu.uploads


@pytest.mark.parametrize("name", ["in place", "broadcast"])
async def test_a_cancel_waits_for_the_copy_that_is_writing(gpu, name):
    (call, expected), values = CALLS[name], sample(0, COUNT)
    has_begun, gate = threading.Event(), threading.Event()
    gpu.on_copy = lambda is_upload: is_upload and (has_begun.set(), gate.wait(30))
    async with running(NATIVE, 2, pieces=True) as (first, second):
        x = Array.of(gpu, values)
        task = asyncio.ensure_future(call(first, x))
        other = asyncio.ensure_future(call(second, values.copy()))
        await eventually(has_begun.is_set)
        for _ in range(2):
            task.cancel()
            await asyncio.gather(first.barrier(tag="other"), second.barrier(tag="other"))
        assert not task.done()
        gate.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        x.memory.fill(-1)
        assert_same(await other, expected(values))
    gpu.close()
    assert (x.memory == -1).all()


async def test_a_host_array_in_pieces_is_the_callers_after_a_cancel():
    async with running(MIXED, 2, pieces=True) as (first, second):
        x = sample(0, COUNT)
        first.all_sum(x, x).close()
        x.fill(-1)
        assert_same(await second.all_sum(sample(1, COUNT)), reduced("all_sum", 2, COUNT))
        assert (x == -1).all()


@pytest.mark.parametrize(("name", "failing"), [("all_sum", 1), ("all_sum", 3), ("all_gather", 1)])
async def test_a_copy_that_fails_raises_here_and_tells_the_others(gpu, name, failing):
    copies = []

    def on_copy(is_upload):
        copies.append(is_upload)
        if len(copies) == failing:
            raise RuntimeError("an illegal address")

    gpu.on_copy, call, values = on_copy, CALLS[name][0], sample(0, COUNT)
    async with running(NATIVE, 2, pieces=True) as ranks:
        own, other = await ranks.outcomes(
            lambda group: call(group, values if group.rank else Array.of(gpu, values))
        )
    assert (type(own), type(other)) == (RuntimeError, nuvec.MismatchError)
    assert "an illegal address" in str(other)


@pytest.mark.parametrize("name", ["in place", "broadcast"])
async def test_a_last_copy_that_fails_raises_here_alone(gpu, name):
    gpu.on_copy, call = lambda is_upload: is_upload and 1 / 0, CALLS[name][0]
    async with running(NATIVE, 2) as ranks:
        own, other = await ranks.outcomes(
            lambda group: call(group, np.ones(3) if group.rank else Array.of(gpu, np.ones(3)))
        )
        assert (type(own), type(other)) == (ZeroDivisionError, np.ndarray)
        await ranks.each(lambda group: group.barrier())


@WHOLE_OR_IN_PIECES
async def test_a_timeout_leaves_the_array_unwritten(gpu, pieces):
    async with running(NATIVE, 2, pieces=pieces) as (first, _):
        x = Array.of(gpu, sample(0, COUNT))
        with pytest.raises(nuvec.GroupTimeoutError):
            await first.all_sum(x, x, timeout=0.05)
    assert not gpu.uploads


@pytest.mark.parametrize("name", ["in place", "all_gather", "tree"])
async def test_a_call_that_fails_waits_for_its_input_to_be_read_with_the_loop_free(gpu, name):
    call = CALLS[name][0] if name in CALLS else lambda group, x: group.all_sum([x, x[1:]])
    async with running(NATIVE, 2, pieces=True) as (first, second):
        gate = gpu.current.stall()
        task = asyncio.ensure_future(call(first, Array.of(gpu, sample(0, 100_000))))
        with pytest.raises(nuvec.NuvecError):  # a timeout, or a mismatch with a tree's first part
            await second.barrier(timeout=0.01)
        await first.wait_failed()
        for _ in range(10):
            await asyncio.sleep(0.001)
        assert not task.done()
        gate.set()
        with pytest.raises(nuvec.NuvecError):
            await task
    assert not gpu.uploads


async def test_an_abort_between_pieces_leaves_the_group_working(gpu):
    async with running(NATIVE, 2, pieces=True) as (first, second):
        has_begun, gate = threading.Event(), threading.Event()
        gpu.on_copy = lambda is_upload: is_upload and (has_begun.set(), gate.wait(30))

        async def leave():
            with contextlib.suppress(KeyError), second.tagged("t") as view:
                call = view.all_sum(sample(1, COUNT))
                await eventually(has_begun.is_set)
                call.close()
                raise KeyError
            await asyncio.gather(first.barrier(), second.barrier())
            gate.set()

        x, leaving = Array.of(gpu, sample(0, COUNT)), asyncio.ensure_future(leave())
        with pytest.raises(nuvec.AbortedError), first.tagged("t") as view:
            await view.all_sum(x, x)
        await leaving
        x = Array.of(gpu, sample(0, COUNT))
        await asyncio.gather(
            first.all_sum(x, x, tag="t"), second.all_sum(sample(1, COUNT), tag="t")
        )
        assert_on_gpu(x, reduced("all_sum", 2, COUNT))


async def test_a_service_sees_that_a_handler_waits_for_a_rank_that_has_returned(gpu):
    async def application(group):
        async def handle(view, is_wrong):
            if not (is_wrong and view.rank):
                return float((await split.all_sum(Array.of(gpu, np.ones(1)))).memory[0])

        split, service = await group.split(0), Service(handle)
        if group.rank:
            return await service.work()
        async with service:
            with pytest.raises(HandlerError, match="rank 1"):
                await service.call(True)
            assert await service.call(False) == 2

    await testing.run(application, 2)


def test_trio_waits_for_the_copies_too(gpu):
    async def main():
        with nuvec.Group.single() as group:
            x = Array.of(gpu, values := sample(0, 5))
            assert_on_gpu(await group.all_sum(x), values)
            assert_on_gpu(await group.all_gather(x), values)

    trio.run(main)


@pytest.mark.parametrize("count", [5, COUNT - 1, 2 * COUNT])
async def test_lengths_that_differ_are_a_mismatch_even_if_their_pieces_fit(gpu, count):
    async with running(MIXED, 2, pieces=True) as ranks:
        arrays = Array.of(gpu, sample(0, COUNT)), sample(1, count)
        for error in await ranks.outcomes(lambda group: group.all_sum(arrays[group.rank])):
            assert type(error) is nuvec.MismatchError
            assert all(f"all_sum float32[{each}]" in str(error) for each in (COUNT, count))
    assert not gpu.uploads


async def test_ranks_that_disagree_on_pieces_find_out():
    async with running(NATIVE, 2) as (first, second):
        calls = [each.all_sum(sample(0, COUNT)) for each in (in_pieces(first), second)]
        for error in await asyncio.gather(*calls, return_exceptions=True):
            assert type(error) is nuvec.MismatchError
            assert f"float32[{COUNT}] in pieces" in str(error)


async def test_wrong_arguments_are_refused_at_the_call_and_use_up_one_number(gpu):
    x = Array.of(gpu, np.ones(6, np.float32))
    repeated = Array(gpu, np.lib.stride_tricks.as_strided(x.memory, (6,), (0,)))
    wrong = [
        (ValueError, "out has shape", lambda group: group.all_sum(x, x[1:])),
        (TypeError, "out has dtype", lambda group: group.all_sum(np.ones(6), x)),
        (TypeError, "takes bools and integers", lambda group: group.all_reduce(x, "xor")),
        (ValueError, "elements that overlap", lambda group: group.all_sum(x, repeated)),
        (ValueError, r"\[0\] and out\[1\]", lambda group: group.all_sum(t := [x[:4], x[3:]], t)),
        (TypeError, "would arrive on the host", lambda group: group.all_gather_object({"x": x})),
    ]
    async with running(NATIVE, 2) as (first, second):
        for error, words, call in wrong:
            with pytest.raises(error, match=words):
                call(first)
            with pytest.raises(TypeError):
                second.all_sum("a host rank's refusal")
        halves = [x[::2], x[1::2]]
        await asyncio.gather(first.all_sum(halves, halves), second.all_sum([*np.ones((2, 3), "f")]))
        assert_on_gpu(x, np.full(6, 2, np.float32))
        with pytest.raises(TypeError, match="sharding takes only arrays on the host"):
            sharded.shard(x, 0, group=first)
