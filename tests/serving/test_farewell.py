"""A service that ends while a rank is missing ends on every worker that can be reached."""

import asyncio
import contextlib

import pytest

import nuvec
from nuvec import testing
from nuvec.net.farewell import forming_with, is_ending
from nuvec.serving import Service, member
from tests.support.values import eventually


async def nothing(group): ...


async def test_workers_that_wait_for_a_lost_rank_end(monkeypatch):
    await end_without(monkeypatch, "ring", 5, (1, 3))


async def end_without(monkeypatch, backend, size, lost):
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


@pytest.mark.parametrize("min_size", [None, 3])
async def test_a_workers_farewell_does_not_end_a_later_job_on_the_same_ports(min_size):
    options = nuvec.Options(min_size=min_size)

    async def application(group):
        await group.aclose()
        if group.rank == 2:
            with contextlib.suppress(TimeoutError), forming_with(is_ending):
                async with asyncio.timeout(0.3):
                    await nuvec.init_backend(options=options)
        async with await nuvec.init_backend(options=options) as group:
            await group.barrier()

    await testing.run(application, 3)


@pytest.mark.parametrize("min_size", [None, 3])
async def test_but_it_ends_those_of_its_own_service_that_rank_0_cannot_reach(monkeypatch, min_size):
    monkeypatch.setattr(member, "_FAREWELL_SECONDS", 0.1)
    is_up, has_ended = asyncio.Event(), asyncio.Event()

    async def application(group):
        if group.rank == 1:
            await Service(nothing).work()
            return has_ended.set()
        service = Service(nothing)
        work = asyncio.create_task(service.__aenter__() if group.rank == 0 else service.work())
        if group.rank == 0:
            await work
            testing.kill(group)
            service._run.side._keeper.cancel()
            return is_up.set()
        await is_up.wait()
        work.cancel()
        await asyncio.wait([work])
        with forming_with(is_ending):
            farewell = asyncio.ensure_future(nuvec.init_backend())
            await has_ended.wait()
        farewell.cancel()
        await asyncio.wait([farewell])

    await testing.run(application, 3, options=nuvec.Options(min_size=min_size))
