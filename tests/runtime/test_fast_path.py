"""A call that the native engine makes alone must behave as any other."""

import asyncio
import gc
import random
import weakref
from collections import Counter

import ml_dtypes
import numpy as np
import pytest

from nuvec import ConcurrencyError, MismatchError, PeerLostError, testing, wait
from nuvec.config import thresholds
from nuvec.protocol.calls.flow_control import WINDOW
from nuvec.runtime.waiting.call import waitable_of
from tests.support.clusters import JACCL_MESH, NATIVE, running
from tests.support.internals import communicator_of

X = np.arange(6, dtype=np.float32)


def is_fast(call):
    return type(waitable_of(call)).__name__ == "FastCall"


async def results_of(calls):
    return [await call for call in calls]


async def started_fast(ranks, start):
    """Repeat a call until rank 0 makes it on the fast path. Only that rank has then started."""
    for _ in range(200):
        first = start(ranks[0])
        if is_fast(first):
            return first
        await results_of([first, *map(start, ranks[1:])])
    pytest.fail("the fast path never opened")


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
async def test_a_repeated_call_is_fast_and_right_whether_or_not_the_path_closes_under_it(name):
    start, expected = CALLS[name]
    async with running(NATIVE, 2) as ranks:
        for closes in (False, True):
            first = await started_fast(ranks, start)
            if closes:
                ranks[0].stats()
            for result, wanted in zip(
                await results_of([first, start(ranks[1])]), expected, strict=True
            ):
                assert result is None if wanted is None else np.array_equal(result, wanted)


@pytest.mark.parametrize("size", [1, 2])
async def test_the_last_rank_can_repeat_a_broadcast_in_place(size):
    def start(group):
        return group.broadcast(x := X + group.rank, size - 1, out=x)

    async with running(NATIVE, 2) as ranks:
        groups = await ranks.each(lambda group: group.split(group.rank // size))
        root, *others = groups[:size][::-1]
        calls = [await started_fast([root, *others], start), *map(start, others)]
        assert np.array_equal(await results_of(calls), [X + size - 1] * size)


@pytest.mark.parametrize("transport", [NATIVE, JACCL_MESH], ids=str)
async def test_a_seeded_mix_of_fast_and_other_calls_is_paired_and_counted(transport):
    choose, counts, fast = random.Random(7), Counter(), 0
    async with running(transport, 3) as ranks:
        for step in range(600):
            name = choose.choice(["all_sum", "all_sum", "broadcast", "send"])
            x = np.full(choose.choice([1, 5]), step)
            options = choose.choice([{}] * 6 + [{"tag": "t"}, {"timeout": 20}])
            if name == "send":
                calls = [ranks[0].send(x, 1, **options), ranks[1].recv_like(x, 0, **options)]
                expected = [None, x]
            else:
                calls = [getattr(group, name)(x, **options) for group in ranks]
                expected = [3 * x if name == "all_sum" else x] * 3
            fast += sum(map(is_fast, calls))
            counts[name] += 1
            if choose.random() < 0.1:
                choose.choice(ranks).stats()
            np.testing.assert_equal(await results_of(calls), expected)
        totals = ranks[0].stats()["operations"]
    assert {name: totals[name]["count"] for name in counts} == counts
    assert fast > 100


async def test_a_cancelled_sum_goes_on_with_a_copy_and_leaves_its_array_alone():
    async with running(NATIVE, 2) as ranks:
        arrays = []

        def start(group):
            arrays.append(x := X.copy())
            return group.all_sum(x, out=x)

        first = await started_fast(ranks, start)
        with pytest.raises(asyncio.CancelledError):
            first.throw(asyncio.CancelledError())
        arrays[-1][:] = -1
        assert np.array_equal(await ranks[1].all_sum(X), 2 * X)
        assert np.array_equal(await results_of(list(map(sum_x, ranks))), [2 * X] * 2)
        assert (arrays[-1] == -1).all()


async def test_a_cancelled_receive_leaves_its_message_to_the_next():
    async with running(NATIVE, 2) as ranks:
        first = await started_fast(ranks, CALLS["recv_like"][0])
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
        for call in [await started_fast(ranks, CALLS[name][0]), other(ranks[1])]:
            with pytest.raises(MismatchError):
                await call


@pytest.mark.parametrize(
    "send", [lambda g: g.send(X.view(np.int32), 0), lambda g: g.send_object("]", 0)]
)
async def test_a_message_of_another_kind_is_refused(send):
    async with running(NATIVE, 2) as ranks:
        first = await started_fast(ranks, CALLS["recv_like"][0])
        await send(ranks[1])
        with pytest.raises(MismatchError):
            await first


async def test_a_refused_call_uses_up_its_number():
    async with running(NATIVE, 2) as ranks:
        await results_of([await started_fast(ranks, sum_x), sum_x(ranks[1])])
        with pytest.raises(TypeError):
            ranks[0].all_sum("text")
        for call in list(map(sum_x, ranks)):
            with pytest.raises(MismatchError):
                await call


async def test_arrays_that_only_look_like_the_last_are_checked():
    async with running(NATIVE, 2) as ranks:
        strided = np.arange(12, dtype=np.float32)[::2]
        await results_of([await started_fast(ranks, sum_x), sum_x(ranks[1])])
        results = await results_of([group.all_sum(strided) for group in ranks])
        assert np.array_equal(results, [2 * strided] * 2)

        start = in_place("all_sum")
        await results_of([await started_fast(ranks, start), start(ranks[1])])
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
        await results_of([await started_fast(ranks, start), start(ranks[1])])
        for _ in range(5):
            results = await results_of(list(map(scatter_from(0, parts), ranks)))
            for result, part in zip(results, parts, strict=True):
                assert np.array_equal(result, part) and result.dtype.name == part.dtype.name


async def test_a_call_from_another_task_overlaps_it():
    async def intrude(group):
        await sum_x(group)

    async with running(NATIVE, 2) as ranks:
        first = await started_fast(ranks, sum_x)
        with pytest.raises(ConcurrencyError):
            await asyncio.create_task(intrude(ranks[0]))
        with pytest.raises(ConcurrencyError):
            await first


@pytest.mark.parametrize("name", ["all_sum", "recv_like", "scatter", "scatter, from another"])
async def test_a_lost_rank_is_named(name):
    async with running(NATIVE, 2) as ranks:
        first = await started_fast(ranks, CALLS[name][0])
        testing.kill(ranks[1])
        with pytest.raises(PeerLostError, match="rank 1"):
            await first


async def test_it_times_out():
    async with running(NATIVE, 2, op_timeout=1) as ranks:
        with pytest.raises(TimeoutError, match="rank 1"):
            await (await started_fast(ranks, sum_x))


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


async def test_a_fast_call_gives_the_loop_a_turn_when_one_is_due(monkeypatch):
    monkeypatch.setattr(thresholds, "YIELD_SECONDS", 0)
    async with running(NATIVE, 2) as ranks:
        start = in_place("all_sum")
        call = await started_fast(ranks, start)
        assert waitable_of(call).must_yield
        await results_of([call, start(ranks[1])])


async def with_allocator(ranks, start, allocate):
    """Leave the path open, with a recipe that calls `allocate` while its call is being started."""
    await results_of([await started_fast(ranks, start), start(ranks[1])])
    recipes = communicator_of(ranks[0]).recipes.by_key
    recipes.update({key: each._replace(allocate=allocate) for key, each in recipes.items()})


async def test_a_call_with_no_memory_for_its_result_is_left_to_the_ordinary_path():
    """If that refuses it too, it uses up its number, so the next is not taken for it."""

    def fail():
        raise MemoryError

    async with running(NATIVE, 2) as ranks:
        await with_allocator(ranks, sum_x, fail)
        assert np.array_equal(await results_of(list(map(sum_x, ranks))), [2 * X] * 2)


async def test_a_recipe_is_not_used_if_the_path_has_closed_and_opened_since_it_was_found():
    """Another thread may do that."""

    def reopen():
        wait(ranks[0].send(X, 1, timeout=20))
        return np.empty_like(X)

    async with running(NATIVE, 2) as ranks:
        await with_allocator(ranks, sum_x, reopen)
        calls = list(map(sum_x, ranks))
        was_fast = is_fast(calls[0])
        assert np.array_equal(await results_of(calls), [2 * X] * 2)
        assert not was_fast
