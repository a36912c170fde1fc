"""Forming through the caller's own all-gather."""

import asyncio
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trio

import nuvec
from nuvec import ConfigError, GroupTimeoutError, Options, jaccl
from nuvec.engines.emulator import Cluster
from nuvec.forming import addresses
from tests.support.clusters import NATIVE, running
from tests.support.forming import KEY


@pytest.fixture
def cluster():
    with Cluster(3) as cluster:
        yield cluster
        assert cluster.resources() == {}


def join(cluster, rank, all_gather, coordinator=None, **options):
    config = jaccl.Config(rank, cluster.matrix, coordinator, _library=cluster.library(rank))
    return jaccl.init_with(config, Options(key=KEY, **options), all_gather=all_gather)


async def summed(forming):
    async with await forming as group:
        return int(await group.all_sum(np.array(group.rank + 1)))


def blocking_gathers(size, result=list):
    values, barrier = [b""] * size, threading.Barrier(size, timeout=30)

    def for_rank(rank):
        def all_gather(data):
            values[rank] = data
            barrier.wait()
            gathered = result(values)
            barrier.wait()
            return gathered

        return all_gather

    return [for_rank(rank) for rank in range(size)]


@pytest.mark.parametrize("result", [list, b"".join])
async def test_a_blocking_one_leaves_the_loop_free(cluster, result):
    formings = (join(cluster, *each) for each in enumerate(blocking_gathers(3, result)))
    assert await asyncio.gather(*map(summed, formings)) == [6] * 3


async def test_another_groups_all_gather_will_do(cluster):
    async with running(NATIVE, 3) as ring:
        totals = await ring.each(lambda g: summed(join(cluster, g.rank, g.all_gather_object)))
        assert totals == [6] * 3


async def test_another_groups_all_gather_takes_its_turn_among_the_callers_calls(cluster):
    async def rank_of(ring):
        earlier = ring.all_sum(np.array(1))
        return await summed(join(cluster, ring.rank, ring.all_gather_object)), await earlier

    async with running(NATIVE, 3) as ring:
        assert await ring.each(rank_of) == [(6, 3)] * 3


def test_an_async_one_runs_on_the_callers_loop_even_under_trio(cluster):
    gathers, totals = blocking_gathers(3), []

    async def rank_of(rank):
        async def all_gather(data):
            return await trio.to_thread.run_sync(gathers[rank], data)

        totals.append(await summed(join(cluster, rank, all_gather)))

    async def main():
        async with trio.open_nursery() as nursery:
            for rank in range(3):
                nursery.start_soon(rank_of, rank)

    trio.run(main)
    assert totals == [6] * 3


def test_it_needs_no_loop(cluster):
    def run(rank, all_gather):
        group = nuvec.wait(join(cluster, rank, all_gather))
        total = int(nuvec.wait(group.all_sum(np.array(rank + 1))))
        nuvec.wait(group.aclose())
        return total

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(run, range(3), blocking_gathers(3))) == [6] * 3


async def test_a_rank_goes_on_to_the_next_address_of_rank_0(cluster, monkeypatch):
    found = addresses.dialling_hosts
    monkeypatch.setattr(addresses, "dialling_hosts", lambda *given: ["::1", *found(*given)])
    formings = (join(cluster, *each) for each in enumerate(blocking_gathers(3)))
    assert await asyncio.gather(*map(summed, formings)) == [6] * 3


@pytest.mark.parametrize(
    ("result", "complaint"),
    [
        (lambda values: None, "not NoneType"),
        (lambda values: values[:2], "those of 2"),
        (lambda values: values[::-1], "value 0 is from rank 2"),
        (lambda values: [values[0], b"junk", 7], "value 1 is not what a rank gave"),
    ],
)
async def test_a_wrong_result_is_explained(cluster, result, complaint):
    formings = (join(cluster, *each) for each in enumerate(blocking_gathers(3, result)))
    for error in await asyncio.gather(*formings, return_exceptions=True):
        assert isinstance(error, ConfigError) and complaint in str(error)


@pytest.mark.parametrize("error", [ZeroDivisionError(), SystemExit(), StopIteration()])
async def test_its_own_error_is_raised_and_harms_no_later_group(cluster, error):
    def all_gather(data):
        raise error

    with pytest.raises((type(error), RuntimeError)) as caught:
        await join(cluster, 0, all_gather)
    assert error in (caught.value, caught.value.__cause__)  # Python wraps a StopIteration
    formings = (join(cluster, *each) for each in enumerate(blocking_gathers(3)))
    assert await asyncio.wait_for(asyncio.gather(*map(summed, formings)), 30) == [6] * 3


async def test_a_plain_one_sees_the_callers_context(cluster):
    answer = contextvars.ContextVar("answer")
    answer.set([])
    with pytest.raises(ConfigError, match="those of 0"):
        await join(cluster, 0, lambda data: answer.get())


async def test_one_that_never_returns_is_a_timeout(cluster):
    over = threading.Event()

    async def forever(data):
        await asyncio.Event().wait()

    for all_gather in forever, lambda data: over.wait():
        with pytest.raises(GroupTimeoutError, match="all_gather has not returned"):
            await join(cluster, 0, all_gather, form_timeout=0.05)
    over.set()


async def test_there_must_be_exactly_one_way_to_meet(cluster, coordinator):
    with pytest.raises(ConfigError, match="no way to meet"):
        await join(cluster, 0, None)
    with pytest.raises(ConfigError, match="not both"):
        await join(cluster, 0, list, coordinator)
