"""Both services in a job with `min_size`."""

import asyncio
import contextlib

import numpy as np
import pytest

import nuvec
from nuvec import testing
from nuvec.serving import BatchService, Service, UnavailableError, member
from nuvec.serving.scheduler import MAX_UNREAD
from tests.support.forming import until


async def count_ranks(group, items):
    size = int(await group.all_sum(np.array(1)))
    for _ in range(items):
        yield size


def load(group):
    def step(batch):
        size = int(nuvec.wait(group.all_sum(np.array(1))))
        for sequence in batch:
            sequence.state = sequence.args[0] if sequence.state is None else sequence.state
            for _ in range(count := min(sequence.state, MAX_UNREAD)):
                sequence.emit(size)
            sequence.state -= count
            if not sequence.state:
                sequence.finish()

    return step


@pytest.fixture(params=[(Service, count_ranks), (BatchService, load)], ids=["plain", "batch"])
async def served(request, start):
    job, (kind, code) = await start(3), request.param

    class Served:
        def __init__(self):
            self.job, self.workers, self.services = job, {}, {}

        def service(self, rank, **settings):
            return kind(code, connect=job.job.ranks[rank].group, **settings)

        def work(self, rank):
            self.services[rank] = self.service(rank)
            self.workers[rank] = asyncio.create_task(self.services[rank].work())

        async def kill(self, rank):
            testing.kill(job[rank])
            self.workers[rank].cancel()
            await asyncio.wait([self.workers[rank]])

    served = Served()
    served.work(1)
    served.work(2)
    yield served
    for worker in served.workers.values():
        worker.cancel()
    await asyncio.wait(served.workers.values())


async def ask(front, items=1):
    return [size async for size in front.stream(items)]


async def test_running_requests_finish_and_new_ones_queue_while_a_rank_is_taken_back(served):
    async with served.service(0) as front:
        await served.kill(1)
        await until(lambda: front.health() and front.health().ranks == 2)
        slow = front.stream(2 * MAX_UNREAD + 1)  # which a batch pauses
        assert await anext(slow) == 2
        served.work(1)
        await until(lambda: front._run.side.admission._holds)
        queued = asyncio.create_task(ask(front))
        assert [size async for size in slow] == [2] * 2 * MAX_UNREAD
        assert await queued == [3] and front.health().ranks == 3
    await asyncio.gather(*served.workers.values())


async def test_a_stalled_stream_delays_the_return_but_not_other_requests(served, caplog):
    async with served.service(0, drain_timeout=0.1) as front:
        await served.kill(2)
        await until(lambda: front.health() and front.health().ranks == 2)
        async with contextlib.aclosing(front.stream(10 * MAX_UNREAD)) as stalled:
            await anext(stalled)
            served.work(2)
            await until(lambda: "until long requests have ended" in caplog.text)
            assert await ask(front) == [2]
        await until(lambda: front.health().ranks == 3)
        assert await ask(front) == [3]


@pytest.mark.parametrize("when", ["ordered", "connecting"])
async def test_a_workers_drain_ends_the_service_while_a_rank_is_taken_back(served, when):
    async with served.service(0) as front:
        await served.kill(2)
        both = front, served.services[1]
        await until(lambda: all(each.health() and each.health().ranks == 2 for each in both))
        worker = served.services[1]._run.side
        own, rejoin = worker.member, worker._joiner.rejoin
        if when == "ordered":  # Its report crosses rank 0's order.
            own.chain.down = lambda order: worker.drain()
        else:
            worker._joiner.rejoin = lambda *args: worker.drain() or rejoin(*args)
        served.work(2)
        await served.workers[1]
        assert front.health().draining
        await served.workers[2]


async def test_a_worker_that_has_not_been_let_in_ends_with_the_service(served, monkeypatch):
    monkeypatch.setattr(member, "_FAREWELL_SECONDS", 1.0)
    async with served.service(0) as front:
        await served.kill(2)
        await until(lambda: front.health() and front.health().ranks == 2)
        async with contextlib.aclosing(front.stream(10 * MAX_UNREAD)) as stalled:
            await anext(stalled)
            served.work(2)
            await until(lambda: front._run.side.admission._holds)
            draining = asyncio.create_task(front.drain())
        await draining
        assert front.health().ranks == 2
    await asyncio.gather(*served.workers.values())


async def test_workers_wait_while_rank_0_is_absent(served):
    async def lead():
        async with served.service(0) as front:
            opened.set_result(front)
            await asyncio.Event().wait()

    opened = asyncio.Future()
    served.workers[0] = asyncio.create_task(lead())
    old = await opened
    await served.kill(0)
    with pytest.raises(UnavailableError):
        await ask(old)
    ranks = served.job.job.ranks
    await until(lambda: all(ranks[rank].default().members == (1, 2) for rank in (1, 2)))
    async with served.service(0) as front:
        assert await ask(front) == [3]
    await asyncio.gather(served.workers[1], served.workers[2])
