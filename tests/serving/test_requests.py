"""Results, streams, and requests that are dropped or fail."""

import asyncio
import contextlib
import gc
import random
import weakref

import numpy as np
import pytest

import nuvec
import nuvec.testing
from nuvec.serving import HandlerError, Service
from nuvec.sharded import ShardedToAllLinear, shard
from tests.support.clusters import JACCL_RING, NATIVE, STREAM
from tests.support.elements import BFLOAT16
from tests.support.internals import busy_tags, communicator_of
from tests.support.services import for_ever, serving
from tests.support.values import MIB, assert_same, eventually


async def times_size(group, x):
    return await group.all_sum(np.asarray(x))


async def multiples(group, step, count):
    for n in range(count):
        yield int(await group.all_sum(np.array(n * step)))


@pytest.mark.parametrize("size", [1, 3])
async def test_every_rank_gets_an_equal_copy_of_the_arguments(tcp, size):
    seen = []

    async def handler(group, *args, **kwargs):
        seen.append((args, kwargs))
        return f"from rank {group.rank}"

    large, odd = np.arange(MIB).reshape(2, -1).T, np.ones((), BFLOAT16)
    async with serving(tcp, size, handler) as served:
        result = await served.call(large, (np.int8(1), None), self={"deep": [odd, b"x"]})
    assert result == "from rank 0" and len(seen) == size
    for (first, second), kwargs in seen:
        assert_same(first, large)
        assert not np.shares_memory(first, large)
        assert_same(kwargs["self"]["deep"][0], odd)
        assert (second, kwargs["self"]["deep"][1]) == ([1, None], b"x")


async def test_an_argument_that_cannot_be_sent_is_refused_at_the_call():
    async with serving(NATIVE, 2, times_size) as served:
        with pytest.raises(TypeError, match="cannot hold a object"):
            served.call([object()])
        with pytest.raises(TypeError, match="fixed-size numbers"):
            served.stream(np.array(["text"]))
        with pytest.raises(UnicodeEncodeError):
            served.call("\ud800")
        assert await served.call(1) == 2


@pytest.mark.every_loop
async def test_requests_dropped_at_any_moment_leave_the_others_untouched(transport):
    async def handler(group, step):
        pauses = random.Random(f"{group.rank} {step}")
        for n in range(6):
            await asyncio.sleep(pauses.random() * 0.002)
            yield int(await group.all_sum(np.array(n * step)))

    async def request(served, step):
        return [item async for item in served.stream(step)]

    async with serving(transport, 4, handler, max_running=16) as served:
        tasks = [asyncio.create_task(request(served, step)) for step in range(45)]
        for task in tasks[::3]:
            await asyncio.sleep(random.random() * 0.004)
            task.cancel()
        await asyncio.wait(tasks)
        for step, task in enumerate(tasks):
            if step % 3 or not task.cancelled():
                assert task.result() == [4 * n * step for n in range(6)]


async def test_layers_and_module_level_calls_use_the_requests_own_view(tcp):
    weight, layers = np.arange(8.0).reshape(2, 4), {}

    async def handler(group, x):
        await asyncio.sleep(random.random() * 0.005)
        assert nuvec.default_group() is group
        return await nuvec.all_sum(await layers[group.rank](shard(x)))

    async with serving(tcp, 2, handler) as served:
        layers |= {g.rank: ShardedToAllLinear.from_full(weight, group=g) for g in served.groups}
        inputs = [np.arange(4.0) + n for n in range(20)]
        for x, y in zip(inputs, await asyncio.gather(*map(served.call, inputs)), strict=True):
            assert_same(y, 2 * weight @ x)


@pytest.mark.parametrize(
    ("wiring", "size"), [(NATIVE, 1), (NATIVE, 4), (STREAM, 3), (JACCL_RING, 4)], ids=str
)
@pytest.mark.parametrize("fails", [False, True], ids=["dropped", "failed"])
async def test_an_ended_request_frees_its_state_on_every_rank_at_once(wiring, size, fails):
    states, fail = [], asyncio.Event()

    async def handler(group):
        state = np.zeros(10)
        states.append(weakref.ref(state))
        if group.rank == size - 1:
            await fail.wait()
            raise KeyError
        await (for_ever() if group.rank % 2 else group.barrier())

    async with serving(wiring, size, handler) as served:
        gc.disable()
        try:
            request = asyncio.create_task(served.call())
            await eventually(lambda: len(states) == size)
            fail.set() if fails else request.cancel()
            with pytest.raises(HandlerError if fails else asyncio.CancelledError):
                await request
            await eventually(lambda: not any(state() is not None for state in states), 10)
        finally:
            gc.enable()


async def test_a_request_dropped_before_the_workers_have_begun_ends_there_too(transport):
    async def handler(group, x):
        return await (times_size(group, x) if x.ndim == 0 else for_ever())

    async with serving(transport, 3, handler) as served:
        for turns in range(12):
            request = asyncio.create_task(served.call(np.ones(100_000)))
            for _ in range(turns):
                await asyncio.sleep(0)
            request.cancel()
        assert await served.call(np.array(2)) == 6


async def test_a_handler_that_cleans_up_slowly_is_still_refused_its_calls(tcp):
    begun, refused = [], []

    async def handler(group):
        try:
            begun.append(group.rank)
            await for_ever()
        finally:
            await asyncio.sleep(0.05 * group.rank)
            with pytest.raises(nuvec.AbortedError):
                await group.barrier()
            refused.append(group.rank)

    async with serving(tcp, 2, handler) as served:
        request = asyncio.create_task(served.call())
        await eventually(lambda: len(begun) == 2)
        request.cancel()
    assert sorted(refused) == [0, 1]


async def test_a_slow_consumer_holds_up_only_its_own_request(tcp):
    produced = []

    async def handler(group, name):
        async for item in multiples(group, 1, 50):
            produced.append((name, item))
            yield item

    async with serving(tcp, 2, handler) as served:
        async with contextlib.aclosing(served.stream("slow")) as slow:
            assert await anext(slow) == 0
            assert [item async for item in served.stream("quick")] == list(range(0, 100, 2))
            assert [item for name, item in produced if name == "slow"] == [0, 0]
            assert await anext(slow) == 2
        async for _ in served.stream("left to the collector"):
            break


@pytest.mark.parametrize("culprit", [0, 2])
async def test_a_handler_that_raises_fails_that_request_alone_with_its_own_error(
    transport, culprit
):
    async def handler(group, x):
        await group.barrier()
        if x is None and group.rank == culprit:
            raise KeyError("the real cause \udc80")
        try:
            async with asyncio.TaskGroup() as tasks:
                total = tasks.create_task(times_size(group, x or 0))
        except ExceptionGroup as error:
            raise RuntimeError("only a consequence") from error
        return total.result()

    async with serving(transport, 4, handler) as served:
        one, error, two = await asyncio.gather(
            *map(served.call, (1, None, 2)), return_exceptions=True
        )
        assert (one, two, type(error), error.rank) == (4, 8, HandlerError, culprit)
        assert f"rank {culprit} raised KeyError: 'the real cause" in str(error)
        assert "in handler" in error.__notes__[0]
        assert isinstance(error.__cause__, KeyError) == (culprit == 0)
        assert served.health()


async def test_a_workers_error_after_its_last_call_still_fails_the_stream(tcp):
    async def handler(group):
        yield "item"
        if group.rank == 1:
            raise ValueError("late")

    async with serving(tcp, 2, handler) as served:
        stream = served.stream()
        with pytest.raises(HandlerError, match="rank 1 raised ValueError: late"):
            async for item in stream:
                assert item == "item"


async def test_a_workers_error_frees_the_place_of_a_stream_that_nobody_reads(tcp):
    fail = asyncio.Event()

    async def handler(group):
        yield 1
        await fail.wait()
        raise ValueError("unread")

    async with serving(tcp, 2, handler) as served:
        stream = served.stream()
        assert await anext(stream) == 1
        fail.set()
        await served.settled()
        with pytest.raises(HandlerError, match="rank 1 raised ValueError: unread"):
            await anext(stream)


async def returns_early(group):
    if group.rank != 1:
        await group.barrier()


async def disagrees(group):
    await group.all_sum(np.ones(1 + group.rank))


async def times_out(group):
    await (group.barrier(timeout=0.01) if group.rank == 2 else for_ever())


async def awaits_a_cancelled_future(group):
    future = asyncio.Future()
    if group.rank == 1:
        future.cancel()
    await future


async def takes_an_argument(group, x): ...


async def yields(group):
    yield


@pytest.mark.parametrize(
    ("handler", "message"),
    [
        (returns_early, "rank 1 returned while another rank's was still making calls"),
        (disagrees, "ranks disagree"),
        (times_out, "rank 2 raised .*GroupTimeoutError"),
        (awaits_a_cancelled_future, "rank 1 raised .* was cancelled"),
        (takes_an_argument, "missing 1 required"),
        (yields, r"call\(\) got a async_generator"),
    ],
)
async def test_a_faulty_handler_is_an_error_and_never_a_hang(tcp, handler, message):
    async with serving(tcp, 3, handler) as served:
        with pytest.raises(HandlerError, match=message):
            await served.call()
        assert served.health()


async def in_turn(group, number):
    """Odd and even ranks come to requests 1 and 100 in opposite orders."""
    if (number == 1) == (group.rank % 2 == 0):
        await asyncio.sleep(0.05)


async def test_init_backend_in_a_handler_gives_the_requests_view():
    async def handler(group, number):
        await in_turn(group, number)
        return int(await (await nuvec.init_backend()).all_sum(np.array(number)))

    async def application(group):
        service = Service(handler)
        if group.rank:
            return await service.work()
        async with service:
            return await asyncio.gather(service.call(1), service.call(100))

    assert (await nuvec.testing.run(application, 2))[0] == [2, 200]


@pytest.mark.parametrize(
    ("split", "size"),
    [(lambda g: g.split(g.rank // 2), 2), (lambda g: g.split(0, [2, 1, 0, 3][g.rank]), 4)],
    ids=["halves", "reordered"],
)
async def test_a_layer_on_a_split_group_keeps_requests_apart(split, size):
    layers = {}

    async def handler(group, number):
        await in_turn(group, number)
        if number == 0 and group.rank == 0:
            raise KeyError
        return (await layers[group.rank](np.array([float(number)]))).item()

    async with serving(NATIVE, 4, handler) as served:
        parts = await served.groups.each(split)
        for rank, part in enumerate(parts):
            layers[rank] = ShardedToAllLinear.from_full(np.ones((1, size)), group=part)
        assert await asyncio.gather(served.call(1), served.call(100)) == [size, 100 * size]
        with pytest.raises(HandlerError, match="KeyError"):
            await served.call(0)
        await eventually(lambda: not any(map(busy_tags, parts)))


async def test_a_group_that_a_handler_splits_off_is_closed_unless_it_is_kept():
    kept = {}

    async def handler(group, fate):
        new = await group.split(0)
        if fate == "kept":
            kept[group.rank] = new
        if fate == "fails" and group.rank:
            raise KeyError
        return await kept[group.rank].all_sum(await new.all_sum(np.array(1)))

    def open_splits():
        return [len(communicator_of(group).children) for group in served.groups]

    async with serving(NATIVE, 2, handler) as served:
        assert [await served.call(fate) for fate in ("kept", "dropped", "dropped")] == [4] * 3
        with pytest.raises(HandlerError, match="KeyError"):
            await served.call("fails")
        await eventually(lambda: open_splits() == [1, 1])


async def test_messages_that_a_handler_leaves_unread_hold_up_no_later_request(tcp):
    large = np.zeros(24 * MIB, np.uint8)

    async def handler(group):
        if group.rank == 0:
            await group.send(large, 1, timeout=20)
        return "done"

    async with serving(tcp, 3, handler) as served:
        assert [await served.call() for _ in range(5)] == ["done"] * 5
