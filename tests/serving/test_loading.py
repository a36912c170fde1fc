"""A `Service` with a `load`, and what its health shows of that."""

import asyncio
import json
import threading

import numpy as np
import pytest

import nuvec
from nuvec import testing
from nuvec.serving import HandlerError, Service, UnavailableError
from tests.support.values import eventually


@pytest.mark.parametrize("is_async", [False, True])
async def test_load_runs_on_every_rank_after_each_forming_and_the_epoch_rises(is_async):
    def make_service():
        loads = []

        async def on_the_loop(group):
            loads.append(int(await nuvec.all_sum(np.array(1))))

        def in_a_thread(group):
            assert threading.current_thread() is not threading.main_thread()
            loads.append(int(nuvec.wait(nuvec.all_sum(np.array(1)))))

        async def handler(group, victim=None):
            if group.rank == victim:
                testing.kill(group)
            return await group.all_gather_object(loads)

        return Service(handler, load=on_the_loop if is_async else in_a_thread)

    async with testing.serving(make_service, 3) as service:
        assert await service.call() == [[3]] * 3
        assert json.loads(json.dumps(service.health().as_dict())) == {
            "healthy": True, "error": None, "running": 0, "waiting": 0,
            "draining": False, "ranks": 3, "epoch": 0,
        }  # fmt: skip
        with pytest.raises(UnavailableError):
            await service.call(victim=2)
        health = service.health().as_dict()
        assert not health["healthy"] and "rank 2" in health["error"]
        await eventually(service.health)
        assert await service.call() == [[3, 3]] * 3 and service.health().epoch == 1


async def nothing(group): ...


@pytest.mark.parametrize("culprits", [{0}, {2}, {0, 1, 2}])
async def test_a_first_load_that_raises_is_named_on_rank_0(culprits):
    async def load(group):
        if group.rank in culprits:
            raise KeyError("no such model")
        await group.barrier()

    async def application(group):
        service = Service(nothing, load=load)
        if group.rank:
            return ends.append(asyncio.create_task(service.work()))
        with pytest.raises(KeyError if 0 in culprits else HandlerError, match="no such model"):
            await service.__aenter__()
        for task in ends:
            task.cancel()
        await asyncio.gather(*ends, return_exceptions=True)

    ends = []
    await testing.run(application, 3)


async def test_an_async_load_that_waits_for_a_rank_which_has_returned_fails(impatient):
    async def load(group):
        if group.rank:
            await group.recv_object(0)

    with pytest.raises(HandlerError, match="load on rank 0 returned while") as caught:
        async with testing.serving(lambda: Service(nothing, load=load), 2):
            pass
    assert caught.value.type_name is None


async def test_a_load_that_awaits_a_cancelled_task_is_an_error_and_cancels_no_caller():
    async def load(group):
        (future := asyncio.Future()).cancel()
        await future

    with pytest.raises(RuntimeError, match="load awaited was cancelled"):
        async with testing.serving(lambda: Service(nothing, load=load), 2):
            pass


async def test_an_error_has_the_class_that_a_worker_raised_and_a_worker_needs_min_size_to_leave():
    async def handler(group):
        return {0: "only rank 0's"}[group.rank]

    services = []

    async def make_service():
        services.append(service := Service(handler))
        return service

    async with testing.serving(make_service, 2) as service:
        with pytest.raises(HandlerError) as caught:
            await service.call()
        assert (caught.value.rank, caught.value.type_name) == (1, "KeyError")
        with pytest.raises(RuntimeError, match="no min_size"):
            await services[1].leave()
