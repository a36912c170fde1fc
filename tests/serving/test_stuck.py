"""Waits that no rank will ever end fail their request, and waits that are only long do not."""

import asyncio
import threading

import numpy as np
import pytest

import nuvec
from nuvec import testing, wait
from nuvec.serving import BatchService, HandlerError, Service, run_sync
from tests.serving.test_failed_steps import answering
from tests.support.clusters import NATIVE
from tests.support.services import serving, unopened
from tests.support.values import eventually

pytestmark = pytest.mark.usefixtures("impatient")

X = np.ones(1)
LARGE = np.zeros(65 << 20, np.uint8)  # Its pages are never touched, since it is never received.

WAYS = ["step", "handler", "run_sync"]
# What the other ranks wait in, given the whole group, a split of it, and the rank that returns.
WAITS = {
    "split": lambda group, split, gone: split.all_sum(X),
    "receive": lambda group, split, gone: group.recv_like(X, gone),
    "recv_any": lambda group, split, gone: split.recv_any(),
    "large send": lambda group, split, gone: group.send(LARGE, gone),
    "own tag": lambda group, split, gone: group.all_sum(X, tag="own"),
    "own tag's receive": lambda group, split, gone: group.recv_like(X, gone, tag="own"),
}


def service_of(way, work, **settings):
    """`work(group, split, *args)` is blocking, and gives the call whose result is the answer."""
    groups = []

    async def connect():
        group = await nuvec.init_backend()
        groups[:] = group, await group.split(0)
        return group

    def blocking(*args):
        return (call := work(*groups, *args)) and wait(call)

    async def handler(view, *args):
        if way == "run_sync":
            return [await run_sync(blocking, *args)]
        return [(call := work(*groups, *args)) and await call]

    if way == "step":
        return BatchService(lambda group: answering(blocking), connect=connect, **settings)
    return Service(handler, connect=connect, **settings)


async def return_early(way, call, gone):
    def work(group, split, gone):
        if gone is None:
            return split.all_sum(X)
        return None if group.rank == gone else WAITS[call](group, split, gone)

    async def application(group):
        service = service_of(way, work)
        if group.rank:
            return await service.work()
        async with service:
            with pytest.raises(HandlerError, match=f"rank {gone} returned while") as caught:
                await service.call(gone)
            assert caught.value.rank == gone
            assert await service.call(None) == [3]
            await eventually(lambda: service.health() and not service.health().running)

    await testing.run(application, 3)


# tests/system/serving has every combination of these two tests' cases.
@pytest.mark.parametrize(
    ("way", "call", "gone"), list(zip(WAYS * 2, WAITS, [0, 2] * 3, strict=True))
)
async def test_a_wait_for_a_rank_that_has_returned_fails_that_request_alone(way, call, gone):
    await return_early(way, call, gone)


@pytest.mark.parametrize("case", [("handler", "raises", "sum"), ("run_sync", "returns", "message")])
async def test_a_call_under_a_tag_of_ones_own_never_pairs_with_a_failed_requests(case):
    await fail_under_own_tag(*case)


async def fail_under_own_tag(way, fault, call):
    def work(group, split, x):
        if x < 0 and group.rank == 1:
            return None if fault == "returns" else 1 / 0
        if call == "message":
            group.send(np.array([3 * x]), (group.rank + 1) % 3, tag="own").close()
            return group.recv_array((group.rank - 1) % 3, tag="own")
        return group.all_sum(np.array([x]), tag="own")

    async def application(group):
        service = service_of(way, work, **{"max_batch" if way == "step" else "max_running": 1})
        if group.rank:
            return await service.work()
        async with service:
            for x in (1, 2):
                with pytest.raises(HandlerError, match="rank 1"):
                    await service.call(-100)
                assert await service.call(x) == [3 * x]

    await testing.run(application, 3)


async def test_steps_that_wait_for_each_other_fail_their_batch():
    def work(group, split, differs):
        return (split if differs and group.rank else group).all_sum(X)

    async def application(group):
        service = service_of("step", work)
        if group.rank:
            return await service.work()
        async with service:
            with pytest.raises(HandlerError, match="wait for each other"):
                await service.call(True)
            assert await service.call(False) == [2]

    await testing.run(application, 2)


@pytest.mark.parametrize("gone", [0, 1])
async def test_a_load_that_returns_early_on_one_rank_is_raised(gone):
    def load(group):
        if group.rank != gone:
            wait(group.barrier())
        return print

    async with unopened(NATIVE, 2, load, kind=BatchService) as served:
        with pytest.raises(HandlerError, match=f"load on rank {gone} returned while"):
            await served.front.__aenter__()
        await asyncio.gather(*served.workers)


async def looked_at(served, times=15):
    """Wait until rank 0 has had the time to take the request for stuck several times over."""
    await eventually(lambda: served.front._run and served.front._run.side._joiner.latest)
    watch = served.front._run.side._joiner.latest._watch
    until = watch._now + times * 0.02
    await eventually(lambda: watch._now > until)


async def test_a_slow_step_is_not_stuck_in_calls_that_it_is_not_waiting_for():
    go, ahead = threading.Event(), []

    def load(group):
        def work(is_first):
            if group.rank == 1 and is_first:
                ahead.append(group.recv_like(X, 0, tag="next"))
                go.wait(30)
            elif not is_first:
                wait(ahead.pop() if group.rank else group.send(X, 1, tag="next"))
            return "done"

        return answering(work)

    async with unopened(NATIVE, 2, load, kind=BatchService) as served, served.front:
        background = asyncio.create_task(served.groups[1].recv_object(0))
        request = asyncio.create_task(served.call(True))
        await looked_at(served)
        go.set()
        assert await request == await served.call(False) == ["done"]
        background.cancel()


@pytest.mark.parametrize("reason", ["own timeout", "polls", "sleeps", "computes", "later sender"])
async def test_a_handler_that_can_still_go_on_is_not_stuck(reason):
    go, wait_for_go = asyncio.Event(), threading.Event()

    async def send_later(group):
        await go.wait()
        await group.send(X, 1 - group.rank)

    async def handler(group):
        if reason == "later sender":
            await asyncio.gather(send_later(group), group.recv_like(X, 1 - group.rank))
        elif group.rank:
            timeout = 60 if reason == "own timeout" else None
            listener = asyncio.create_task(group.recv_like(X, 0, timeout=timeout))
            if reason == "computes":
                await run_sync(wait_for_go.wait, 30)
            while not go.is_set():
                seconds = 0.3 if reason == "sleeps" else 0.005
                await (go.wait() if timeout else asyncio.sleep(seconds))
            listener.cancel()
        return "done"

    async with serving(NATIVE, 2, handler) as served:
        request = asyncio.create_task(served.call())
        await looked_at(served)
        go.set()
        wait_for_go.set()
        assert await request == "done"
