"""A rank dies or freezes, or a link goes: every rank is told, and all name the same."""

import asyncio
import signal
import time

import pytest

import nuvec
from tests.support.cuts import Detour
from tests.support.processes import join
from tests.support.programs import (
    MIB,
    SOON,
    TIMEOUT,
    assert_lost,
    assert_works,
    raise_once_failed,
    sum_for_ever,
    sum_ranks,
)


async def watch_health():
    yield bool(nuvec.default_group().health())
    while health := nuvec.default_group().health():
        time.sleep(0.005)  # so no loop of the program's runs either
    raise health.error


async def wait_in_a_split_group():
    group = nuvec.default_group()
    part = await group.split(group.rank % 2)
    await group.barrier()
    yield
    await part.recv_array(1 - part.rank)


@pytest.mark.parametrize(("size", "mebibytes"), [(2, 4), (4, 64), (6, 4)])
async def test_a_rank_killed_during_a_sum_is_named_by_all_at_once(start, engine, size, mebibytes):
    job = await start([engine] * size)
    await job.run(sum_for_ever, mebibytes * MIB)
    job[1].signal(signal.SIGKILL)
    by = time.monotonic() + SOON
    errors = await job.without(1).failures()
    assert_lost(errors, (1,), by)
    assert all(f"rank 1 ({job.hosts[1][0]})" in str(error) for error in errors)


@pytest.mark.parametrize("size", [2, 4, 6])
async def test_health_turns_false_with_no_call_made_and_stays_so(start, engine, size):
    job = await start([engine] * size)
    assert all(await job.run(watch_health))
    job[0].signal(signal.SIGKILL)
    by, others = time.monotonic() + SOON, job.without(0)
    assert_lost(await others.failures(), (0,), by)
    others.start(sum_ranks)
    assert_lost(await others.failures(), (0,), time.monotonic() + SOON)


@pytest.mark.parametrize("dead", [(1, 2), (1, 4)], ids=["neighbours", "apart"])
async def test_of_two_ranks_that_die_together_one_is_named_and_no_survivor(start, engine, dead):
    job = await start([engine] * 6)
    await job.run(sum_for_ever, MIB)
    for rank in dead:
        job[rank].signal(signal.SIGKILL)
    by = time.monotonic() + SOON
    for error in await job.without(*dead).failures():
        assert error.ranks in [(rank,) for rank in dead]
        assert error.raised_at < by


async def test_a_split_group_fails_with_its_parent(start, engine):
    job = await start([engine] * 4)
    await job.run(wait_in_a_split_group)
    job[3].signal(signal.SIGKILL)
    by = time.monotonic() + SOON
    assert_lost(await job.without(3).failures(), (3,), by)


@pytest.mark.parametrize("size", [2, 4, 6])
async def test_a_suspended_rank_is_named_by_all_and_by_itself_once_it_wakes(start, engine, size):
    job = await start([engine] * size, timeout=TIMEOUT)
    await job.run(sum_for_ever, MIB)
    job[1].signal(signal.SIGSTOP)
    by = time.monotonic() + TIMEOUT + SOON
    errors = await job.without(1).failures()
    assert_lost(errors, (1,), by)
    assert "has been silent for 1 s" in str(errors[0])
    job[1].signal(signal.SIGCONT)
    assert_lost([await job[1].failure()], (1,), time.monotonic() + SOON)


async def test_ranks_that_were_all_suspended_together_blame_nobody(start):
    job = await start(["native", "native", "stream", "stream"], timeout=TIMEOUT)
    job.signal(signal.SIGSTOP)
    await asyncio.sleep(1.5 * TIMEOUT)
    job.signal(signal.SIGCONT)
    await asyncio.sleep(TIMEOUT / 2)  # longer than any verdict takes
    await assert_works(job)


async def _join_through(detour, job):
    for rank, hosts in enumerate(detour.hosts):
        job.write_hostfile(rank, hosts)
    await job.run(join)


@pytest.mark.parametrize("size", [3, 4, 6])
async def test_a_link_that_stays_reset_gives_every_rank_both_its_ends(start, engine, size):
    job = await start([engine] * size, formed=False)
    async with Detour(job.hosts, 1) as detour:
        await _join_through(detour, job)
        await job.run(sum_for_ever, 1024)
        detour.reset(for_good=True)
        by = time.monotonic() + SOON
        assert_lost(await job.failures(), (1, 2), by)


async def test_of_two_ranks_each_takes_such_a_link_for_the_others_death(start, engine):
    job = await start([engine] * 2, formed=False)
    async with Detour(job.hosts, 0) as detour:
        await _join_through(detour, job)
        job.start(raise_once_failed)
        detour.reset(for_good=True)
        assert [error.ranks for error in await job.failures()] == [(1,), (0,)]


async def test_a_silent_link_gives_every_rank_both_its_ends(start, engine):
    job = await start([engine] * 4, formed=False, timeout=TIMEOUT)
    async with Detour(job.hosts, 3) as detour:
        await _join_through(detour, job)
        job.start(raise_once_failed)
        detour.silence()
        by = time.monotonic() + TIMEOUT + SOON
        assert_lost(await job.failures(), (0, 3), by)
