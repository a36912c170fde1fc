"""Code that hangs on one rank: the request fails, health names the rank, and the end comes."""

import asyncio
import threading

import pytest

from nuvec import wait
from nuvec.api.group import session_of
from nuvec.serving import (
    BatchService,
    HandlerError,
    Service,
    UnavailableError,
    run_sync,
)
from tests.serving.test_failed_steps import answering
from tests.serving.test_stuck import X, looked_at
from tests.support.clusters import NATIVE
from tests.support.services import for_ever, serving, unopened
from tests.support.values import eventually

pytestmark = pytest.mark.usefixtures("impatient")

BRIEF = {"op_timeout": 0.2}


@pytest.fixture
def go():
    """What a hung thread waits for."""
    yield (event := threading.Event())
    event.set()


def code_for(kind, work):
    """`work(group, *args)` is blocking, and gives the answer."""

    async def handler(group, *args):
        return [await run_sync(work, group, *args)]

    return handler if kind is Service else lambda group: answering(lambda *a: work(group, *a))


def hanging(go):
    def work(group, culprit, is_before):
        if group.rank == culprit and is_before:
            go.wait(30)
        total = wait(group.all_sum(X, timeout=None if is_before else 30)).item()
        if group.rank == culprit:
            go.wait(30)
        return total

    return work


def names(health, rank):
    return not health and f"on rank {rank} " in str(health.error)


@pytest.mark.parametrize("kind", [Service, BatchService])
@pytest.mark.parametrize(("culprit", "is_before"), [(0, False), (2, True)])
async def test_past_op_timeout_it_is_named_until_it_ends(go, kind, culprit, is_before):
    code = code_for(kind, hanging(go))
    limit = {"max_running": 1} if kind is Service else {}
    async with unopened(NATIVE, 3, code, BRIEF, kind=kind, **limit) as served, served.front:
        with pytest.raises(HandlerError, match=f"rank {culprit}"):
            await served.call(culprit, is_before)
        await eventually(lambda: all(names(each.health(), culprit) for each in served.services))
        with pytest.raises(UnavailableError, match=f"stalled: .* on rank {culprit} "):
            await served.call(None, False)
        go.set()
        await eventually(lambda: all(each.health() for each in served.services))
        assert await served.call(None, False) == [3]


async def test_other_handlers_go_on_beside_one_that_hangs(go):
    async with serving(NATIVE, 2, code_for(Service, hanging(go)), BRIEF) as served:
        with pytest.raises(HandlerError, match="rank 1 has neither returned"):
            await served.call(1, False)
        assert names(served.health(), 1)
        assert await served.call(None, False) == [2]
        go.set()


async def test_a_handler_that_hangs_in_an_await_is_cancelled_past_op_timeout():
    async def handler(group, culprit):
        if group.rank == culprit:
            await for_ever()

    async with serving(NATIVE, 2, handler, BRIEF) as served:
        for culprit in range(2):
            with pytest.raises(HandlerError, match=f"rank {culprit} has neither returned"):
                await served.call(culprit)
            await eventually(served.health)


async def test_a_slow_reader_is_no_hang():
    async def handler(group):
        yield "last"

    async with serving(NATIVE, 2, handler, BRIEF) as served:
        assert await anext(stream := served.stream()) == "last"
        await looked_at(served)
        assert served.health() and [item async for item in stream] == []


@pytest.mark.parametrize(("options", "ranks"), [({"timeout": 0.6}, [1]), (BRIEF, [0, 1])])
async def test_a_step_that_may_only_be_slow_goes_on_but_is_not_healthy(go, options, ranks):
    code = code_for(BatchService, lambda group: group.rank in ranks and go.wait(30))
    async with unopened(NATIVE, 2, code, options, kind=BatchService) as served, served.front:
        first = asyncio.create_task(served.call())
        await eventually(lambda: "rank 1 " in str(served.health().error))
        second = asyncio.create_task(served.call())
        await eventually(lambda: served.health().running == 2)
        go.set()
        await asyncio.gather(first, second)
        await eventually(served.health)


@pytest.mark.parametrize("kind", [Service, BatchService])
async def test_one_ranks_error_is_raised_while_another_hangs(go, kind):
    code = code_for(kind, lambda group: go.wait(30) if group.rank else 1 / 0)
    async with unopened(NATIVE, 2, code, kind=kind) as served, served.front:
        with pytest.raises(HandlerError, match="rank 0 raised ZeroDivisionError"):
            await served.call()
        assert not go.is_set()
        go.set()


@pytest.mark.parametrize("culprit", [0, 1])
async def test_a_load_that_hangs_is_raised_past_op_timeout_and_form_timeout(go, culprit):
    def load(group):
        if group.rank == culprit:
            go.wait(30)
        return print

    async with unopened(NATIVE, 2, load, BRIEF, kind=BatchService) as served:
        object.__setattr__(session_of(served.groups[0]).options, "form_timeout", 0.3)
        with pytest.raises(
            HandlerError, match=f"load on rank {culprit} has neither .*form_timeout"
        ):
            await served.front.__aenter__()


async def test_a_drain_ends_the_wait_for_a_load(go):
    def load(group):
        go.wait(30)

    async with unopened(NATIVE, 3, load, kind=BatchService, drain_timeout=0) as served:
        entering = asyncio.create_task(served.front.__aenter__())
        await eventually(lambda: served.front._run and served.front._run.side._joiner.latest)
        await served.front.drain()
        with pytest.raises(UnavailableError, match="drained before it was ready"):
            await entering
        await asyncio.gather(*served.workers)


async def test_a_lone_rank_whose_step_hangs_is_not_healthy(go):
    code = code_for(BatchService, lambda group: go.wait(30))
    async with unopened(NATIVE, 1, code, BRIEF, kind=BatchService) as served, served.front:
        request = asyncio.create_task(served.call())
        await eventually(lambda: "the step on rank 0" in str(served.health().error))
        go.set()
        assert await request == [True]
