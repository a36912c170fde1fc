"""Both services in a job with `min_size`."""

import asyncio
import contextlib
import itertools
from functools import partial

import numpy as np
import pytest

import nuvec
from nuvec import testing
from nuvec.serving import BatchService, Service, UnavailableError, healing, member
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
async def served(request, start, monkeypatch):
    monkeypatch.setattr(member, "_FAREWELL_SECONDS", 0.1)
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


@contextlib.asynccontextmanager
async def constant_load(front, clients=4):
    """Gives the sizes that the answers have had. No request may fail."""
    sizes, is_over = [], False

    async def client():
        while not is_over:
            sizes.extend(await ask(front, 3))

    async with asyncio.TaskGroup() as tasks:
        for _ in range(clients):
            tasks.create_task(client())
        yield sizes
        is_over = True


async def test_a_worker_leaves_and_returns_under_constant_load_and_no_request_fails(served):
    async with served.service(0) as front, constant_load(front) as sizes:
        for turn, rank in enumerate((2, 1)):
            await until(lambda: sizes[-1:] == [3])
            await served.services[rank].leave()
            assert await served.workers[rank] is None
            await until(lambda: sizes[-1] == 2)
            served.work(rank)
            await until(lambda: sizes[-1] == 3)
            assert front.health().epoch == served.services[rank].health().epoch == 2 * turn + 2


async def test_a_worker_that_leaves_waits_for_a_request_that_outlasts_drain_timeout(served, caplog):
    async with served.service(0, drain_timeout=0) as front:
        slow = front.stream(2 * MAX_UNREAD + 1)
        assert await anext(slow) == 3
        leaving = asyncio.create_task(served.services[1].leave())
        await until(lambda: "until long requests have ended" in caplog.text)
        assert await ask(front) == [3]
        assert [size async for size in slow] == [3] * 2 * MAX_UNREAD
        await leaving
        assert await ask(front) == [2]


async def test_if_too_few_would_be_left_only_the_worker_ends_and_the_service_says_why(served):
    async with served.service(0) as front:
        with pytest.raises(RuntimeError, match="only a worker can leave"):
            await front.leave()
        await served.services[1].leave()
        assert await ask(front) == [2]
        await served.services[2].leave()
        with pytest.raises(UnavailableError, match=r"ranks \[2\] have left.* too few"):
            await ask(front)
        served.work(1)
        await until(front.health)
        assert await ask(front) == [2]


def endless(group):
    def step(batch):
        size = int(nuvec.wait(group.all_sum(np.array(1))))
        for sequence in batch:
            sequence.state = (sequence.state or len(sequence.emitted)) + 1
            sequence.emit((sequence.state, size))

    return step


@pytest.mark.parametrize("served", [(partial(BatchService, resume=True), endless)], indirect=True)
async def test_one_stream_outlives_a_loss_two_leaves_and_three_returns(served):
    async def read_until(wanted):
        async for number, size in stream:
            assert number == next(numbers)
            if size == wanted:
                return

    numbers = itertools.count(1)
    front = served.service(0, drain_timeout=0.05)
    async with front, contextlib.aclosing(front.stream()) as stream:
        await read_until(3)
        for rank in (2, 1, 2):
            await (served.kill(rank) if rank == 1 else served.services[rank].leave())
            await read_until(2)
            served.work(rank)
            await read_until(3)


async def sizes_for_a_while(stream):
    """For long enough that rank 0 looks twice at who waits to join or leave."""
    sizes, wait = set(), asyncio.create_task(asyncio.sleep(3 * healing._POLL_SECONDS))
    while not wait.done():
        sizes.add((await anext(stream))[1])
    return sizes


@pytest.mark.parametrize("served", [(partial(BatchService, resume=True), endless)], indirect=True)
@pytest.mark.parametrize("then", ["the stream ends", "another leaves"])
async def test_a_returning_worker_does_not_pause_a_stream_that_may_end_soon(served, then):
    async with served.service(0) as front:
        async with contextlib.aclosing(front.stream()) as stream:
            await served.services[2].leave()
            await anext(stream)
            group = front._run.side._member.group
            served.work(2)
            while not group.joining:
                await anext(stream)
            assert await sizes_for_a_while(stream) == {2}
            assert front.health().epoch == 1
            if then == "another leaves":
                await served.services[1].leave()
                served.work(1)
        await until(lambda: front.health().ranks == 3)


@pytest.mark.parametrize("served", [(partial(BatchService, resume=True), endless)], indirect=True)
async def test_a_worker_that_leaves_during_a_drain_stays_to_its_end(served):
    async with served.service(0) as front:
        async with contextlib.aclosing(front.stream()) as stream:
            await anext(stream)
            ends = asyncio.gather(front.drain(), served.services[1].leave())
            while not front._run.side._member.leaving:
                await anext(stream)
            assert await sizes_for_a_while(stream) == {3}
        await ends
        assert front.health().epoch == 0
    await asyncio.gather(*served.workers.values())


@pytest.mark.parametrize(("culprit", "resume"), [(0, False), (2, False), (1, True)])
async def test_health_gives_the_real_cause_when_the_survivors_cannot_load(
    start, culprit, resume, caplog
):
    def too_large(group):
        if group.size < 4 and group.rank == culprit:
            raise MemoryError("it needs 9 GB")
        nuvec.wait(group.barrier())
        return endless(group)

    job = await start(4)
    services = [BatchService(too_large, resume=resume, connect=r.group) for r in job.job.ranks]
    workers = [asyncio.create_task(each.work()) for each in services[1:]]
    cause = f"load on rank {culprit} raised MemoryError: it needs 9 GB"
    async with services[0] as front:
        await anext(stream := front.stream())
        testing.kill(job[3])
        workers[-1].cancel()
        await asyncio.wait([workers.pop()])
        with pytest.raises(UnavailableError, match=cause if resume else "rank 3"):
            async for _ in stream:
                pass
        await until(lambda: cause in (front.health().as_dict()["error"] or ""))
        await until(lambda: "9 GB" in str(services[culprit].health().error))
        workers.append(asyncio.create_task(services[3].work()))
        await until(front.health)
    await asyncio.gather(*workers)
    assert sum(f"still down: {cause}" in each for each in caplog.messages) == 1


@pytest.mark.parametrize("served", [(partial(BatchService, resume=True), endless)], indirect=True)
async def test_if_all_workers_leave_at_once_the_last_stays_for_the_accepted_requests(served):
    async with served.service(0, max_batch=1) as front:
        async with contextlib.aclosing(queued := front.stream()):
            async with contextlib.aclosing(running := front.stream()):
                await anext(running)
                turn = asyncio.create_task(anext(queued))
                first, last = (served.services[rank] for rank in (1, 2))
                own = last._run.side.member.chain  # Its report crosses rank 0's order.
                own.down = lambda order, *_: order[0] == "regroup" and last._run.side.leave()
                await first.leave()
                await until(lambda: front.health().ranks == 2)
                await until(lambda: front._run.side._member.leaving)
            assert (await turn)[0] == 1
        await served.workers[2]


async def test_a_returning_worker_that_cannot_load_fails_no_request(served):
    async with served.service(0) as front:
        await served.services[2].leave()
        assert await ask(front) == [2]
        async with constant_load(front) as sizes:
            broken = BatchService(lambda group: 1 / 0, connect=served.job.job.ranks[2].group)
            with pytest.raises(ZeroDivisionError):
                await broken.work()
            assert await ask(front) == [2] and set(sizes) == {2}
