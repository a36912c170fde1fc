"""A service that ends while a rank is missing ends on every worker that can be reached."""

import asyncio
import signal

import pytest

import nuvec
from nuvec import testing
from nuvec.serving import Service, member
from tests.support.processes import set_variables
from tests.support.values import eventually


async def nothing(group): ...


@pytest.mark.parametrize(("backend", "size", "lost"), [("ring", 5, (1, 3)), ("jaccl", 3, (1,))])
async def test_workers_that_wait_for_a_lost_rank_end(monkeypatch, backend, size, lost):
    monkeypatch.setattr(member, "_FAREWELL_SECONDS", 1.0)
    services, is_up = {}, asyncio.Event()

    async def application(group):
        service = services[group.rank] = Service(nothing)
        if group.rank in lost:
            work = asyncio.create_task(service.work())
            await is_up.wait()
            testing.kill(group)
            return work.cancel()
        if group.rank:
            return await service.work()
        async with service:
            await eventually(lambda: all(each.health() for each in services.values()))
            is_up.set()
            await eventually(lambda: not service.health())

    await testing.run(application, size, backend=backend)


async def serve_until_a_rank_is_lost():
    member._FAREWELL_SECONDS = 1.0
    service = Service(nothing)
    if (await nuvec.init_backend()).rank:
        yield
        yield await service.work()
        return
    async with service:
        yield
        await eventually(lambda: not service.health())
    yield


async def test_so_do_those_that_wait_at_a_rendezvous(start):
    job = await start(["native"] * 3, formed=False)
    for rank, process in enumerate(job):
        variables = {"NUVEC_DISTRIBUTED_RENDEZVOUS": job.hosts[0][0], "RANK": rank, "WORLD_SIZE": 3}
        await process.run(set_variables, {**variables, "MLX_HOSTFILE": None, "MLX_RANK": None})
    await job.run(serve_until_a_rank_is_lost)
    job[1].signal(signal.SIGKILL)
    await job.without(1).replies()
