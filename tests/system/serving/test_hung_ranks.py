"""Hangs and ends that take real processes, or seconds of waiting."""

import asyncio
import signal
import threading
import time

import numpy as np
import pytest

import nuvec
from nuvec import testing, wait
from nuvec.serving import (
    BatchService,
    HandlerError,
    Service,
    UnavailableError,
    leader,
    member,
    worker,
)
from tests.serving.conftest import engine, impatient, nothing_leaks, nursery, start
from tests.serving.test_failed_steps import answering
from tests.serving.test_farewell import end_without, nothing
from tests.serving.test_hangs import BRIEF, code_for, go, names
from tests.support.processes import set_variables
from tests.support.values import eventually

__all__ = ["engine", "go", "impatient", "nothing_leaks", "nursery", "start"]

pytestmark = pytest.mark.usefixtures("impatient")


async def test_a_later_load_that_hangs_is_named_and_waited_for(go):
    loads = []

    def load(group):
        loads.append(group.rank)
        if loads.count(1) > 1 and group.rank:
            go.wait(30)
        return answering(
            lambda fails: wait(group.barrier(tag="own", timeout=30)) or 1 / (1 - fails)
        )

    async def application(group):
        service = BatchService(load)
        if group.rank:
            return await service.work()
        async with service:
            with pytest.raises(HandlerError, match="ZeroDivisionError"):
                await service.call(True)
            with pytest.raises(UnavailableError, match="load on rank 1 "):
                await service.call(False)
            assert names(service.health(), 1)
            go.set()
            await eventually(service.health)
            assert await service.call(False) == [1]

    await testing.run(application, 2, options=nuvec.Options(**BRIEF, form_timeout=1))


def hang_in_a_thread(is_batched):
    leader.GRACE_SECONDS = 0.1

    async def main():
        def work(group):
            has_begun.set()
            time.sleep(1000)

        kind, has_begun = BatchService if is_batched else Service, threading.Event()
        service = kind(code_for(kind, work), drain_timeout=0)
        if (await nuvec.init_backend()).rank:
            return await service.work()
        async with service:
            request = asyncio.create_task(service.call())
            await eventually(has_begun.is_set)
        assert isinstance(request.exception(), UnavailableError)

    thread = threading.Thread(target=asyncio.run, args=[main()])
    thread.start()
    thread.join()


async def test_every_process_exits_though_its_thread_hangs(start):
    jobs = [await start(["native"] * 2, formed=False) for _ in range(2)]
    for is_batched, job in enumerate(jobs):
        for process in job:
            process.finish(hang_in_a_thread, is_batched)
    for process in (*jobs[0], *jobs[1]):
        assert await process.exit_code() == 0
        assert "Traceback" not in process.output


async def block_the_loop_of_rank_1():
    leader.GRACE_SECONDS = 0.1

    async def handler(group):
        if group.rank == 1:
            time.sleep(1000)
        await group.all_sum(np.ones(1))

    service = Service(handler, drain_timeout=0)
    if (await nuvec.init_backend(options=nuvec.Options(**BRIEF))).rank:
        return await service.work()
    async with service:
        with pytest.raises(HandlerError, match="rank 1"):
            await service.call()
        await eventually(lambda: names(service.health(), 1))
        with pytest.raises(UnavailableError, match="on rank 1 "):
            await service.call()


async def test_a_worker_whose_loop_is_blocked_is_named_and_those_behind_it_end(start):
    job = await start(["native"] * 4, formed=False)
    job.start(block_the_loop_of_rank_1)
    await job.without(1).replies()


async def block_the_loop_of_rank_0():
    member.GRACE_SECONDS = 0.1
    worker.GRACE_SECONDS = 0.1

    async def handler(group):
        if group.rank == 0:
            time.sleep(1000)

    service = Service(handler, drain_timeout=0)
    if (await nuvec.init_backend(options=nuvec.Options(**BRIEF))).rank == 0:
        async with service:
            await service.call()
    work = asyncio.create_task(service.work())
    await eventually(lambda: names(service.health(), 0))
    await asyncio.gather(service.drain(), work)


async def test_a_worker_names_a_rank_0_whose_loop_is_blocked_and_can_end_without_it(start):
    job = await start(["native"] * 2, formed=False)
    job.start(block_the_loop_of_rank_0)
    await job[1].reply()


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


async def test_workers_that_wait_at_a_rendezvous_for_a_lost_rank_end(start):
    job = await start(["native"] * 3, formed=False)
    for rank, process in enumerate(job):
        variables = {"NUVEC_DISTRIBUTED_RENDEZVOUS": job.hosts[0][0], "RANK": rank, "WORLD_SIZE": 3}
        await process.run(set_variables, {**variables, "MLX_HOSTFILE": None, "MLX_RANK": None})
    await job.run(serve_until_a_rank_is_lost)
    job[1].signal(signal.SIGKILL)
    await job.without(1).replies()


async def test_workers_on_jaccl_that_wait_for_a_lost_rank_end(monkeypatch):
    await end_without(monkeypatch, "jaccl", 3, (1,))
