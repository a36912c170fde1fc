"""What a rank keeps of tags is bounded, and what it forgets never pairs the wrong calls."""

import asyncio
import contextlib

import numpy as np
import pytest

from nuvec import AbortedError, GroupTimeoutError, MismatchError
from nuvec.protocol.aborts import tagging
from nuvec.protocol.calls import tag_map, trimming
from tests.support.clusters import NATIVE, running
from tests.support.internals import busy_tags, communicator_of
from tests.support.services import Served, for_ever
from tests.support.values import eventually

LIMIT = 20


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(tagging, "REMEMBERED", LIMIT)
    monkeypatch.setattr(trimming, "IDLE_TAGS", 4)


def abort(group, tag):
    with contextlib.suppress(KeyError), group.tagged(tag):
        raise KeyError


def pass_through(group, tag):
    with group.tagged(tag):
        pass


async def block_sum(group, value, tag):
    async with group.tagged(tag) as view:
        return int(await view.all_sum(np.array(value)))


async def settle(ranks):
    await ranks.each(lambda group: group.barrier())
    await eventually(lambda: not any(communicator_of(g).tagging.is_voting for g in ranks))


async def check_fails_at_the_limit(ranks, call):
    with pytest.raises(MismatchError, match=f"limit of {LIMIT} "):
        await call
    for group in ranks:
        assert f"limit of {LIMIT} " in str(await group.wait_failed())


async def test_a_rank_that_is_behind_by_the_limit_is_told_of_every_abort():
    async with running(NATIVE, 2) as ranks:
        for tag in range(LIMIT):
            abort(ranks[0], tag)
        await settle(ranks)
        for tag in range(LIMIT):
            with pytest.raises(AbortedError, match="KeyError"):
                await block_sum(ranks[1], 1, tag)
        assert await ranks.each(lambda group: block_sum(group, 1, 0)) == [2, 2]


@pytest.mark.parametrize("late", [0, 1])
@pytest.mark.parametrize(("tag_count", "in_a_block"), [(1, True), (1000, True), (1000, False)])
async def test_coming_to_a_forgotten_abort_fails_the_group(late, tag_count, in_a_block):
    async with running(NATIVE, 2) as ranks:
        early = ranks[1 - late]
        for number in range(3 * LIMIT):
            abort(early, number % tag_count)
            await settle(ranks)
        assert sum(a.weight for a in communicator_of(ranks[late]).tagging.aborts.values()) <= LIMIT
        assert await ranks.each(lambda group: block_sum(group, 1, "other")) == [2, 2]

        retry = asyncio.ensure_future(block_sum(early, 10, 0))
        with pytest.raises(MismatchError):
            for _ in range(LIMIT + 1):  # It may still have the later aborts of the tag.
                with contextlib.suppress(AbortedError):
                    if in_a_block:
                        await block_sum(ranks[late], 1, 0)
                    else:
                        await ranks[late].all_sum(np.array(1), tag=0)
        await check_fails_at_the_limit(ranks, retry)


async def test_a_rank_that_never_comes_to_the_aborts_stays_healthy_in_bounded_memory():
    async with running(NATIVE, 3) as ranks:
        for tag in range(5 * LIMIT):
            abort(ranks[0], tag)
            abort(ranks[1], tag)
        await settle(ranks)
        await eventually(lambda: [busy_tags(group) for group in ranks] == [0, 0, LIMIT])
        assert await ranks.each(lambda group: block_sum(group, 1, "other")) == [3] * 3


async def test_however_many_tags_are_forgotten_no_other_is_taken_for_one(monkeypatch):
    monkeypatch.setattr(tag_map, "BUCKETS", 1)
    monkeypatch.setattr(tag_map, "PER_BUCKET", 4)
    async with running(NATIVE, 3) as ranks:
        for number in range(3 * LIMIT):
            for group in ranks[1], ranks[2]:
                abort(group, f"aborted {number}")
            await settle(ranks)
        for tag in range(LIMIT):
            for group in ranks:
                abort(group, tag)
            await settle(ranks)
            assert await ranks.each(lambda group, tag=tag: block_sum(group, 1, tag)) == [3] * 3
        await check_fails_at_the_limit(ranks, block_sum(ranks[0], 1, "aborted 0"))


async def test_ranks_that_enter_the_same_blocks_never_forget_anything():
    async with running(NATIVE, 3) as ranks:
        for number in range(10 * LIMIT):
            for group in ranks:
                (abort if number % 4 == group.rank else pass_through)(group, number)
            if number % 4 == 0:
                await settle(ranks)
        await eventually(lambda: not any(map(busy_tags, ranks)))
        for tag in range(10 * LIMIT):
            assert await ranks.each(lambda group, tag=tag: block_sum(group, 1, tag)) == [3] * 3


async def test_a_service_whose_requests_are_cancelled_never_forgets_anything(monkeypatch):
    async def handler(view, hangs):
        await (for_ever() if hangs else view.barrier())

    async def request(served, number):
        task = asyncio.ensure_future(served.call(number % 3 == 0))
        await asyncio.wait([task], timeout=number % 4 / 1000)
        task.cancel()
        await asyncio.wait([task])

    monkeypatch.setattr(tagging, "REMEMBERED", 60)
    async with running(NATIVE, 3) as ranks:
        parts = await ranks.each(lambda group: group.split(0, 2 - group.rank))
        served = Served(ranks, handler)
        async with served.front:
            for first in range(0, 200, 5):
                await asyncio.gather(*(request(served, n) for n in range(first, first + 5)))
                await served.settled()
            await eventually(lambda: not any(map(busy_tags, parts)))
            assert not any(communicator_of(g).tagging.forgotten.size for g in (*ranks, *parts))
        await asyncio.gather(*served.workers)


@pytest.mark.parametrize("slow", [0, 1])
async def test_a_block_with_no_collective_is_aborted_long_after_another_rank_left_it(slow):
    async with running(NATIVE, 2) as ranks:
        for group in ranks:
            pass_through(group, "job")
        pass_through(ranks[1 - slow], "job")
        for tag in range(3 * LIMIT):
            for group in ranks:
                pass_through(group, tag)
            await settle(ranks)
        abort(ranks[slow], "job")
        await settle(ranks)
        assert await ranks.each(lambda group: block_sum(group, 1, "job")) == [2, 2]


@pytest.mark.parametrize("ahead", [0, 1])
async def test_a_rank_that_is_far_ahead_in_blocks_with_no_collective_retries_the_right_one(ahead):
    async with running(NATIVE, 2) as ranks:
        for tag in range(5 * LIMIT):
            pass_through(ranks[ahead], tag)
        await settle(ranks)
        abort(ranks[1 - ahead], 0)
        await settle(ranks)
        assert await ranks.each(lambda group: block_sum(group, 1, 0)) == [2, 2]


async def test_two_ranks_go_on_using_old_tags_for_blocks_that_rank_0_never_enters():
    async def exchange(tag):
        with ranks[1].tagged(tag) as sender, ranks[2].tagged(tag) as receiver:
            await sender.send_object(tag, 2)
            assert await receiver.recv_object(1) == tag

    async with running(NATIVE, 3) as ranks:
        for tag in range(5 * LIMIT):
            pass_through(ranks[1], tag), pass_through(ranks[2], tag)
        abort(ranks[1], 0), abort(ranks[2], 0)
        await settle(ranks)
        await exchange(0)
        assert all(group.health() for group in ranks)


async def test_an_old_refusal_is_a_mismatch_only_if_the_other_ranks_did_not_refuse_too():
    async with running(NATIVE, 2) as ranks:
        for tag in range(5 * LIMIT):
            for group in ranks if tag else [ranks[0]]:
                with pytest.raises(TypeError):
                    group.all_sum("no array", tag=tag)
        calls = [group.all_sum(np.array(1), tag=0) for group in ranks]
        for error in await asyncio.gather(*calls, return_exceptions=True):
            assert isinstance(error, MismatchError) and "after 1 refused calls" in str(error)
        assert await ranks.each(lambda group: group.all_sum(np.array(1), tag=1)) == [2, 2]


async def test_a_forgotten_timeout_in_no_block_fails_the_group_too():
    async with running(NATIVE, 2) as ranks:
        for tag in range(2 * LIMIT):
            with pytest.raises(GroupTimeoutError):
                await ranks[0].barrier(tag=tag, timeout=1e-6)
        await settle(ranks)
        await check_fails_at_the_limit(ranks, ranks[1].barrier(tag=0))
