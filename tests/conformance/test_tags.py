"""Tagged calls match by tag, and a tag can be given up alone."""

import asyncio
import contextlib
import gc
import random
import sys

import numpy as np
import pytest

from nuvec import AbortedError, GroupTimeoutError, MismatchError
from tests.support.clusters import MIXED, running
from tests.support.internals import busy_tags
from tests.support.values import MIB, eventually


def has_forgotten(ranks):
    return not any(map(busy_tags, ranks))


async def check_healthy(ranks, tag=None):
    sums = await ranks.each(lambda group: group.all_sum(np.ones(3), tag=tag))
    assert all((total == len(ranks)).all() for total in sums) and all(g.health() for g in ranks)


@pytest.mark.every_loop
async def test_200_requests_in_another_order_on_each_rank(transport):
    async def request(group, number):
        await asyncio.sleep(random.Random(f"{group.rank} {number}").random() * 0.02)
        count = 100_000 if number % 25 == 0 else 8
        total = await group.all_sum(np.full(count, number), tag=number)
        again = await group.all_max(total + group.rank, tag=number)
        assert (again == 3 * number + 2).all()

    async with running(transport, 3) as ranks:
        await ranks.each(lambda group: asyncio.gather(*(request(group, n) for n in range(200))))
        assert has_forgotten(ranks)


async def test_a_tag_that_one_rank_has_not_reached_holds_up_no_other(transport):
    async with running(transport, 3) as ranks:
        early = [group.all_sum(np.ones(MIB), tag=1) for group in ranks[:2]]
        await check_healthy(ranks, tag="1")
        await check_healthy(ranks)
        for total in await asyncio.gather(*early, ranks[2].all_sum(np.ones(MIB), tag=1)):
            assert (total == 3).all()


async def test_a_view_tags_all_its_calls(tcp):
    async with running(tcp, 2) as (zero, one), zero.tagged("a") as view:
        assert (view.rank, view.size) == (0, 2)
        await zero.send_object("untagged", 1)
        await view.send_object("tagged", 1)
        assert await one.recv_object(0, tag="a") == "tagged"
        await asyncio.gather(view.barrier(), one.barrier(tag="a"))
        with pytest.raises(ValueError, match="carry tag 'a'"):
            view.barrier(tag="b")


async def test_an_exception_in_a_block_aborts_that_tag_alone(transport):
    async def body(group):
        async with group.tagged("doomed") as view:
            await view.barrier()
            if group.rank == 2:
                await view.send(np.ones(1), 3)
                await group.barrier()
                raise KeyError("the handler's own")
            pending = view.all_sum(np.ones(MIB)), view.recv_array((group.rank + 1) % 4)
            await group.barrier()
            for call in (*pending, None):
                with pytest.raises(AbortedError, match="KeyError") as caught:
                    await (call or view.barrier())
                assert caught.value.rank == 2

    async with running(transport, 4) as ranks:
        outcomes = await ranks.outcomes(body)
        assert [type(outcome) for outcome in outcomes] == [type(None)] * 2 + [
            KeyError,
            type(None),
        ], outcomes
        # After a barrier the tag is as new: no old frame or message shows up in it.
        await ranks.each(lambda group: group.barrier())
        await check_healthy(ranks, tag="doomed")
        await ranks[2].send_object("new", 3, tag="doomed")
        assert await ranks[3].recv_object(2, tag="doomed") == "new"
        assert has_forgotten(ranks)


async def test_a_tag_can_be_aborted_in_mid_transfer_and_used_again(transport):
    async def body(group, attempt):
        with pytest.raises((AbortedError, TimeoutError)):
            async with asyncio.timeout(0.002 * attempt if group.rank == attempt % 3 else None):
                async with group.tagged("again") as view:
                    while True:
                        assert (await view.all_sum(np.full(300_000, attempt)) == 3 * attempt).all()
        await group.barrier()

    async with running(transport, 3) as ranks:
        for attempt in range(12):
            await ranks.each(lambda group, attempt=attempt: body(group, attempt))
        await eventually(lambda: has_forgotten(ranks))


async def test_a_rank_that_comes_late_is_still_told(tcp):
    async with running(tcp, 3) as ranks:
        waiting = ranks[1].barrier(tag=7)
        with pytest.raises(GroupTimeoutError) as caught:
            await ranks[0].barrier(tag=7, timeout=0.02)
        assert 2 in caught.value.ranks
        with pytest.raises(AbortedError):
            await waiting
        await check_healthy(ranks)
        for group in ranks:
            with pytest.raises(AbortedError) as caught:
                await group.barrier(tag=7)
            assert caught.value.rank == 0
        await eventually(lambda: has_forgotten(ranks))


async def test_a_rank_that_had_left_the_block_does_not_keep_the_tag_alive(tcp):
    async with running(tcp, 2) as ranks:
        async with ranks[0].tagged(1):
            pass
        with pytest.raises(KeyError):
            async with ranks[1].tagged(1):
                raise KeyError
        await check_healthy(ranks)
        await eventually(lambda: has_forgotten(ranks))


async def test_a_tagged_mismatch_is_raised_everywhere_and_spares_the_group(transport):
    async with running(transport, 4) as ranks:
        outcomes = await ranks.outcomes(lambda g: g.all_sum(np.ones(2 + (g.rank == 1)), tag="t"))
        for outcome in outcomes:
            assert isinstance(outcome, MismatchError)
            assert "float64[2]" in str(outcome) and "float64[3]" in str(outcome)
        await check_healthy(ranks)


async def test_an_aborted_tags_messages_give_their_room_back(tcp):
    large = np.zeros(40 * MIB, "u1")
    async with running(tcp, 2) as (sender, _):
        for tag in range(3):
            with pytest.raises(KeyError):
                async with sender.tagged(tag) as view:
                    await view.send(large, 1, timeout=30)
                    raise KeyError
        assert sender.health()


async def test_a_burst_of_calls_is_sent_though_none_is_awaited(transport):
    async with running(transport, 2) as (hasty, other):
        burst = [hasty.all_sum(np.full(4, tag), tag=tag) for tag in range(20)]
        for tag in reversed(range(20)):
            assert (await other.all_sum(np.ones(4, int), tag=tag, timeout=10) == tag + 1).all()
        assert [total[0] for total in await asyncio.gather(*burst)] == list(range(1, 21))


async def test_finished_and_aborted_tags_leave_nothing_behind():
    async def use(group, tags):
        for tag in tags:
            with contextlib.suppress(KeyError, AbortedError):
                async with group.tagged(tag) as view:
                    await view.barrier()
                    if tag % 50 == 0:
                        raise KeyError

    async def blocks_after(tags):
        await ranks.each(lambda group: use(group, tags))
        await eventually(lambda: has_forgotten(ranks))
        gc.collect()
        return sys.getallocatedblocks()

    async with running(MIXED, 2) as ranks:
        before = await blocks_after(range(1200))  # enough to fill the record of recent tags
        after = await blocks_after(range(1200, 2700))
        if after - before >= 750:  # The count is the whole process's. Only a leak grows again.
            assert await blocks_after(range(2700, 4200)) - after < 750


async def test_a_block_that_ended_earlier_does_not_hide_an_abort_from_a_late_rank(tcp):
    async with running(tcp, 2) as ranks:
        for group in ranks:
            async with group.tagged("t"):
                pass
        with pytest.raises(GroupTimeoutError):
            await ranks[0].barrier(tag="t", timeout=0.01)
        await check_healthy(ranks)
        await eventually(lambda: busy_tags(ranks[1]) == 1)
        with pytest.raises(AbortedError):
            await ranks[1].barrier(tag="t", timeout=10)


async def test_a_view_takes_no_block_of_another_tag(tcp):
    async with running(tcp, 2) as (group, _), group.tagged("request") as view:
        with pytest.raises(ValueError, match="carry tag 'request'"):
            view.tagged("part")
        async with view.tagged("request") as same:
            assert repr(same) == repr(view)
