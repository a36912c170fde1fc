import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import uvloop

import nuvec
from nuvec.serving import HandlerError, run_sync
from tests.support.clusters import ENGINES, NATIVE
from tests.support.services import serving
from tests.support.values import eventually


def total(x):
    return nuvec.wait(nuvec.all_sum(np.array(x))).item()


@pytest.mark.parametrize("transport", ENGINES, ids=str)
async def test_32_requests_block_at_once_and_each_gets_its_own_sum(transport):
    all_in = threading.Barrier(64)

    def work(x):
        all_in.wait(30)
        return [total(x), total(-x)]

    async def handler(group, x):
        return await run_sync(work, x)

    async with serving(transport, 2, handler) as served:
        answers = await asyncio.gather(*map(served.call, range(32)))
        assert answers == [[2 * x, -2 * x] for x in range(32)]


async def test_a_cancel_makes_the_threads_calls_raise_and_its_place_is_kept_until_it_ends():
    errors, may_end = [], threading.Event()

    def work():
        try:
            while True:
                total(1)
        except nuvec.AbortedError as error:
            errors.append(error)
        may_end.wait(30)

    async def handler(group, is_endless):
        return await (run_sync(work) if is_endless else run_sync(total, 4))

    async with serving(NATIVE, 2, handler, max_running=1) as served:
        endless = asyncio.create_task(served.call(True))
        await eventually(lambda: served.groups[1].stats()["operations"].get("all_sum"))
        endless.cancel()
        following = asyncio.create_task(served.call(False))
        await eventually(lambda: len(errors) == 2)
        assert (served.health().running, served.health().waiting) == (1, 1)
        may_end.set()
        assert await following == 8


@pytest.mark.parametrize("error", [KeyError("k"), StopIteration(), SystemExit(3)], ids=repr)
async def test_what_a_thread_raises_fails_its_request_alone(error):
    def work(rank, fails):
        if fails and rank == 1:
            raise error
        return total(1)

    async def handler(group, fails):
        return await run_sync(work, group.rank, fails)

    async with serving(NATIVE, 2, handler) as served:
        with pytest.raises(HandlerError, match=f"rank 1 raised .*{type(error).__name__}"):
            await served.call(True)
        assert await served.call(False) == 2


async def test_outside_a_request_it_is_just_a_thread():
    assert await run_sync(threading.get_ident) != threading.get_ident()
    with pytest.raises(TypeError, match="plain function"):
        await run_sync(asyncio.sleep, 0)


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize("way", ["the loop's executor", "own pool", "no thread"])
def test_untagged_calls_on_an_outside_group_pair_by_request(run, way):
    async def main():
        loop = asyncio.get_running_loop()
        has_called = {(rank, x): threading.Event() for rank in range(2) for x in (1, 100)}

        async def handler(view, x):
            def start():
                call = served.groups[view.rank].all_sum(np.array(x))
                has_called[view.rank, x].set()
                return call

            if x != (first := (1, 100)[view.rank]):
                await eventually(has_called[view.rank, first].is_set)
            if way == "no thread":
                return await start()
            executor = pool if way == "own pool" else None
            return await loop.run_in_executor(executor, lambda: nuvec.wait(start()))

        with ThreadPoolExecutor(4) as pool:
            async with serving(NATIVE, 2, handler) as served:
                assert await asyncio.gather(served.call(1), served.call(100)) == [2, 200]

    run(main())


@pytest.mark.usefixtures("impatient")
def test_ranks_that_fill_the_loops_executor_with_different_requests_do_not_deadlock():
    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))
        begun = []

        async def handler(view, x):
            if x != (1, 100)[view.rank]:
                await eventually(lambda: len(begun) >= 2)
            return await asyncio.to_thread(lambda: begun.append(x) or total(x))

        async with serving(NATIVE, 2, handler) as served:
            assert await asyncio.gather(served.call(1), served.call(100)) == [2, 200]

    asyncio.run(main())
