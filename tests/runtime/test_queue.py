"""The native queue must do for a good call exactly what the Python one does."""

import asyncio
import contextlib
import copy
import gc
import random
import weakref

import ml_dtypes
import numpy as np
import pytest

from nuvec import ConcurrencyError, MismatchError, PeerLostError, testing, wait
from nuvec.api.group import scope_of
from nuvec.api.internal import leave_out_of_stats
from nuvec.config import thresholds
from nuvec.protocol.calls.flow_control import WINDOW
from nuvec.protocol.calls.requests import describe
from nuvec.protocol.calls.tags import TagTable
from nuvec.protocol.rank import Rank
from nuvec.runtime import queue
from nuvec.runtime.operations import Transfer
from nuvec.runtime.queue import Queue
from nuvec.runtime.waiting.call import waitable_of
from tests.support.clusters import NATIVE, running
from tests.support.internals import communicator_of

X = np.arange(6, dtype=np.float32)


async def results_of(calls):
    return [await call for call in calls]


async def repeated(ranks, start):
    """Make a call, and start it again on rank 0 alone, where it is then a good one."""
    await results_of(list(map(start, ranks)))
    return start(ranks[0])


def in_place(method):
    return lambda group: getattr(group, method)(x := X + group.rank, out=x)


def pass_on(receive):
    return lambda group: group.send(X, 0) if group.rank else receive(group)


def sent_by_0(group):
    return group.recv_like(X, 0) if group.rank else group.send(X, 1)


def scatter_from(root, parts):
    return lambda group: group.scatter(parts if group.rank == root else None, root)


def sum_x(group):
    return group.all_sum(X)


TOTAL = 2 * X + 1
CALLS = {
    "all_sum": (lambda g: g.all_sum(X + g.rank), [TOTAL, TOTAL]),
    "in place": (in_place("all_sum"), [TOTAL, TOTAL]),
    "out": (lambda g: g.all_max(X + g.rank, out=np.empty_like(X)), [X + 1, X + 1]),
    "bfloat16": (lambda g: g.all_sum(X.astype(ml_dtypes.bfloat16)), [2 * X, 2 * X]),
    "mean": (lambda g: g.all_reduce(X + g.rank, "mean"), [X + 0.5, X + 0.5]),
    "reduce": (lambda g: g.reduce(X + g.rank), [TOTAL, None]),
    "reduce, in place": (in_place("reduce"), [TOTAL, None]),
    "reduce, to another": (lambda g: g.reduce(X + g.rank, "min", 1, X.copy()), [None, X]),
    "all_to_all": (lambda g: g.all_to_all(X), [[*X[:3]] * 2, [*X[3:]] * 2]),
    "gather": (lambda g: g.gather(X + g.rank), [[X, X + 1], None]),
    "gather, to another": (lambda g: g.gather(X + g.rank, 1), [None, [X, X + 1]]),
    "scatter": (scatter_from(0, [X[:2], X.reshape(2, 3)]), [X[:2], X.reshape(2, 3)]),
    "scatter, from another": (scatter_from(1, (X[1:], X[:0])), [X[1:], X[:0]]),
    "all_gather_list": (lambda g: g.all_gather_list(X + g.rank), [[X, X + 1]] * 2),
    "all_gather": (lambda g: g.all_gather(X + g.rank), [[*X, *X + 1]] * 2),
    "sum_scatter": (lambda g: g.sum_scatter(X + g.rank), [TOTAL[:3], TOTAL[3:]]),
    "barrier": (lambda g: g.barrier(), [None, None]),
    "broadcast, root": (lambda g: g.broadcast(X + g.rank), [X, X]),
    "broadcast, in place": (in_place("broadcast"), [X, X]),
    "broadcast, to None": (lambda g: g.broadcast(X if g.rank else None, 1), [X, X]),
    "send": (sent_by_0, [None, X]),
    "recv": (pass_on(lambda g: g.recv(X.shape, X.dtype, 1)), [X, None]),
    "recv_like": (pass_on(lambda g: g.recv_like(X, 1)), [X, None]),
    "recv_array": (pass_on(lambda g: g.recv_array(1)), [X, None]),
}


@pytest.mark.parametrize("name", CALLS)
async def test_a_repeated_call_is_right_though_the_protocol_looks_at_it_meanwhile(name):
    start, expected = CALLS[name]
    async with running(NATIVE, 2) as ranks:
        for is_looked_at in (False, True):
            calls = [await repeated(ranks, start), start(ranks[1])]
            if is_looked_at:
                await ranks[0].status()
            for result, wanted in zip(await results_of(calls), expected, strict=True):
                assert result is None if wanted is None else np.array_equal(result, wanted)


@pytest.mark.parametrize("size", [1, 2])
async def test_the_last_rank_can_repeat_a_broadcast_in_place(size):
    def start(group):
        return group.broadcast(x := X + group.rank, size - 1, out=x)

    async with running(NATIVE, 2) as ranks:
        groups = await ranks.each(lambda group: group.split(group.rank // size))
        root, *others = groups[:size][::-1]
        calls = [await repeated([root, *others], start), *map(start, others)]
        assert np.array_equal(await results_of(calls), [X + size - 1] * size)


def state_of(group):
    """All that a good call changes, but for times."""
    ours = communicator_of(group)

    def shown(requests):
        return [(each.describe(), each.serial, each.position, each.timeout) for each in requests]

    def tag(state):
        block = state.block
        seen = block and (block.start, block.end, block.last_serial, block.balance)
        return state.count, state.number, seen, block and shown(block.requests)

    return copy.deepcopy(
        [
            shown(ours.requests.transfers.values()),
            shown(ours.requests.window.unclaimed.values()),
            shown(ours.guard.awaited),
            list(ours.requests.deadlines.watched),
            {state.id: tag(state) for state in ours.tags},
            [describe(*call) for call in ours.life.recent],
            [arrival[:2] for arrival in ours.arrivals],
            {name: (totals.count, totals.bytes) for name, totals in ours.totals.items()},
        ]
    )


async def states_in_a_seeded_mix(seed):
    choose, states = random.Random(seed), []
    async with running(NATIVE, 2) as ranks, contextlib.AsyncExitStack() as blocks:
        for group in ranks:
            leave_out_of_stats(group, "uncounted")
        views = [blocks.enter_context(group.tagged("block")) for group in ranks]
        for number in range(300):
            name = choose.choice(["all_sum", "all_sum", "broadcast", "send"])
            x, groups = np.full(choose.choice([1, 5]), number), choose.choice([ranks, ranks, views])
            tag = None if groups is views else choose.choice([None, None, "t", 7, "uncounted"])
            options = {"tag": tag, "timeout": choose.choice([None, 100])}
            if name == "send":
                calls = [groups[0].send(x, 1, **options), groups[1].recv_like(x, 0, **options)]
                expected = [None, x]
            else:
                calls = [getattr(group, name)(x, **options) for group in groups]
                expected = [2 * x if name == "all_sum" else x] * 2
            states.append(state_of(ranks[0]))
            np.testing.assert_equal(await results_of(calls), expected)
            states.append(state_of(ranks[0]))
    return states


async def test_both_queues_leave_the_protocol_in_the_same_state_after_every_step(monkeypatch):
    # A sweep would come at other moments in each run.
    monkeypatch.setattr(Rank, "needs_sweep", lambda rank, now: bool(rank.root.life.stopped))
    monkeypatch.setattr(TagTable, "retire", lambda table: None)
    in_python = []
    for name in ("enqueue", "finish"):
        own = getattr(Queue, name)
        monkeypatch.setattr(Queue, name, lambda *all, own=own: in_python.append(1) or own(*all))
    native, passed_on = await states_in_a_seeded_mix(7), len(in_python)
    monkeypatch.setattr(queue, "NativeEngine", bool)  # which no engine is
    assert await states_in_a_seeded_mix(7) == native
    assert 0 < 8 * passed_on < len(in_python) - passed_on


async def test_a_cancelled_sum_goes_on_with_a_copy_and_leaves_its_array_alone():
    async with running(NATIVE, 2) as ranks:
        arrays = []

        def start(group):
            arrays.append(x := X.copy())
            return group.all_sum(x, out=x)

        first = await repeated(ranks, start)
        with pytest.raises(asyncio.CancelledError):
            first.throw(asyncio.CancelledError())
        arrays[-1][:] = -1
        assert np.array_equal(await ranks[1].all_sum(X), 2 * X)
        assert np.array_equal(await results_of(list(map(sum_x, ranks))), [2 * X] * 2)
        assert (arrays[-1] == -1).all()


async def test_a_cancelled_receive_leaves_its_message_to_the_next():
    async with running(NATIVE, 2) as ranks:
        first = await repeated(ranks, CALLS["recv_like"][0])
        await ranks[1].send(X + 1, 0)
        while not waitable_of(first).poll():
            pass
        first.close()
        assert np.array_equal(await ranks[0].recv_like(X, 1), X + 1)


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("all_sum", lambda g: g.all_max(X)),
        ("all_sum", lambda g: g.all_sum(X[:3])),
        ("broadcast, in place", lambda g: g.broadcast(x := X.view(np.int32).copy(), out=x)),
        ("broadcast, root", lambda g: g.broadcast(X.reshape(2, 3))),
        ("scatter", lambda g: g.scatter([X, X], 1)),
    ],
)
async def test_ranks_that_disagree_both_raise(name, other):
    async with running(NATIVE, 2) as ranks:
        for call in [await repeated(ranks, CALLS[name][0]), other(ranks[1])]:
            with pytest.raises(MismatchError):
                await call


@pytest.mark.parametrize(
    "send", [lambda g: g.send(X.view(np.int32), 0), lambda g: g.send_object("]", 0)]
)
async def test_a_message_of_another_kind_is_refused(send):
    async with running(NATIVE, 2) as ranks:
        first = await repeated(ranks, CALLS["recv_like"][0])
        await send(ranks[1])
        with pytest.raises(MismatchError):
            await first


async def test_a_refused_call_uses_up_its_number():
    async with running(NATIVE, 2) as ranks:
        await results_of([await repeated(ranks, sum_x), sum_x(ranks[1])])
        with pytest.raises(TypeError):
            ranks[0].all_sum("text")
        for call in list(map(sum_x, ranks)):
            with pytest.raises(MismatchError):
                await call


async def test_arrays_that_only_look_like_the_last_are_checked():
    async with running(NATIVE, 2) as ranks:
        strided = np.arange(12, dtype=np.float32)[::2]
        await results_of([await repeated(ranks, sum_x), sum_x(ranks[1])])
        results = await results_of([group.all_sum(strided) for group in ranks])
        assert np.array_equal(results, [2 * strided] * 2)

        start = in_place("all_sum")
        await results_of([await repeated(ranks, start), start(ranks[1])])
        frozen = np.frombuffer(X.tobytes(), X.dtype)
        with pytest.raises(ValueError, match="read-only"):
            ranks[0].all_sum(frozen, out=frozen)


@pytest.mark.parametrize(
    "parts",
    [
        [X[:4], X[4:]],
        [X[:3], X[3:].reshape(1, 3)],
        [X[:3], X[3:].view(np.int32)],
        [X[::2], X[::-2]],
        [X[:3].astype(">f4"), X[3:].astype(">f4")],
    ],
    ids=["lengths", "shape", "dtype", "strides", "byte order"],
)
async def test_parts_that_only_look_like_the_last_are_scattered_as_they_are(parts):
    start = scatter_from(0, [X[:3], X[3:]])
    async with running(NATIVE, 2) as ranks:
        await results_of([await repeated(ranks, start), start(ranks[1])])
        for _ in range(5):
            results = await results_of(list(map(scatter_from(0, parts), ranks)))
            for result, part in zip(results, parts, strict=True):
                assert np.array_equal(result, part) and result.dtype.name == part.dtype.name


async def test_a_call_from_another_task_overlaps_it():
    async def intrude(group):
        await sum_x(group)

    async with running(NATIVE, 2) as ranks:
        first = await repeated(ranks, sum_x)
        with pytest.raises(ConcurrencyError):
            await asyncio.create_task(intrude(ranks[0]))
        with pytest.raises(ConcurrencyError):
            await first


@pytest.mark.parametrize("name", ["all_sum", "recv_like", "scatter", "scatter, from another"])
async def test_a_lost_rank_is_named(name):
    async with running(NATIVE, 2) as ranks:
        first = await repeated(ranks, CALLS[name][0])
        testing.kill(ranks[1])
        with pytest.raises(PeerLostError, match="rank 1"):
            await first


async def test_it_times_out():
    async with running(NATIVE, 2, op_timeout=1) as ranks:
        with pytest.raises(TimeoutError, match="rank 1"):
            await (await repeated(ranks, sum_x))


async def test_messages_get_credit_past_the_window_and_keep_no_array():
    async with running(NATIVE, 2) as ranks:
        size = thresholds.EAGER_BYTES
        for step in range(2 * WINDOW // size):
            x = np.full(size, step % 256, np.uint8)
            await ranks[0].send(x, 1)
            assert (await ranks[1].recv_like(x, 0))[-1] == step % 256
        reference = weakref.ref(x)
        del x
        gc.collect()
        assert reference() is None


async def test_threads_that_block_and_look_at_once():
    def count_up(group):
        return [int(wait(group.all_sum(np.array([step])))[0]) for step in range(300)]

    async with running(NATIVE, 2) as ranks:
        work = asyncio.gather(*(asyncio.to_thread(count_up, group) for group in ranks))
        while not work.done():
            ranks[0].stats()
            await asyncio.sleep(0)
        assert await work == [list(range(0, 600, 2))] * 2
        assert ranks[0].stats()["operations"]["all_sum"]["count"] == 300


async def test_a_good_call_gives_the_loop_a_turn_when_one_is_due(monkeypatch):
    monkeypatch.setattr(thresholds, "YIELD_SECONDS", 0)
    async with running(NATIVE, 2) as ranks:
        start = in_place("all_sum")
        call = await repeated(ranks, start)
        assert waitable_of(call).must_yield
        await results_of([call, start(ranks[1])])


async def test_a_call_that_cannot_start_once_it_has_its_number_fails_the_group():
    async with running(NATIVE, 2) as ranks:
        await results_of([await repeated(ranks, sum_x), sum_x(ranks[1])])
        (plan,) = scope_of(ranks[0]).plans.arrays.values()
        with pytest.raises(ValueError, match="too small"):
            scope_of(ranks[0]).enqueue(Transfer(plan, X[:1], X.copy(), X.nbytes), None, None)
        with pytest.raises(PeerLostError, match="too small"):
            await sum_x(ranks[1])
