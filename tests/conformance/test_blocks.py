"""An abort hits the block that it was meant for. The simulation tries every timing of these."""

import asyncio
import contextlib

import numpy as np
import pytest

from nuvec import AbortedError, MismatchError, PeerLostError
from nuvec.api.internal import splits_of
from tests.support.clusters import MIXED, NATIVE, running
from tests.support.internals import busy_tags, communicator_of
from tests.support.values import MIB, eventually


async def settled(ranks):
    await eventually(lambda: not any(map(busy_tags, ranks)))


def abort(group, tag):
    with contextlib.suppress(KeyError), group.tagged(tag):
        raise KeyError


async def block_sum(group, value, tag="job"):
    async with group.tagged(tag) as view:
        return int(await view.all_sum(np.array(value)))


@pytest.mark.parametrize("tags_between", [0, 1300])
async def test_a_rank_that_is_a_block_behind_loses_only_the_aborted_one(tcp, tags_between):
    async with running(tcp, 2) as (fast, slow):
        async with slow.tagged("job") as first:
            async with fast.tagged("job") as view:
                await asyncio.gather(view.barrier(), first.barrier())
                await view.send_object("first", 1)
            others = range(tags_between)
            await asyncio.gather(*(g.barrier(tag=tag) for tag in others for g in (fast, slow)))
            with contextlib.suppress(KeyError):
                async with fast.tagged("job") as view:
                    await view.send_object("second", 1)
                    raise KeyError
            third = asyncio.create_task(block_sum(fast, 3))
            await asyncio.gather(fast.barrier(), slow.barrier())
            assert await first.recv_object(0) == "first"
        with pytest.raises(AbortedError, match="KeyError"):
            await block_sum(slow, 2)
        assert await asyncio.gather(third, block_sum(slow, 3)) == [6, 6]
        await fast.send_object("third", 1, tag="job")
        assert await slow.recv_object(0, tag="job") == "third"
        await settled([fast, slow])


async def test_ranks_that_are_a_block_ahead_go_on_in_place(transport):
    async def body(group):
        with contextlib.suppress(KeyError, AbortedError):
            async with group.tagged("job") as view:
                await view.barrier()
                if group.rank == 0:
                    await group.barrier()
                    raise KeyError
        x = np.ones(MIB // 4)
        async with group.tagged("job") as view:
            call = view.all_sum(x, out=x)
            if group.rank > 0:
                await group.barrier()
            assert (await call == 3).all()

    await transport.run(body, 3)


async def test_a_view_whose_block_was_aborted_raises_for_ever(tcp):
    async with running(tcp, 2) as ranks:
        async with ranks[0].tagged("job") as view:
            abort(ranks[1], "job")
            with pytest.raises(AbortedError):
                await view.barrier()
        await settled(ranks)
        assert await ranks.each(lambda group: block_sum(group, 1)) == [2, 2]
        async with view.tagged("job") as inner:
            for call in (view.barrier(), view.recv_array(1), view.split(0), inner.barrier()):
                with pytest.raises(AbortedError, match="KeyError"):
                    await call
        assert await ranks.each(lambda group: block_sum(group, 2)) == [4, 4]


async def test_views_plain_tags_and_unlike_blocks_still_pair_by_order(tcp):
    async def body(group):
        if group.rank == 0:
            return [await block_sum(group, value) for value in (1, 2)]
        if group.rank == 1:
            return [int(await group.all_sum(np.array(value), tag="job")) for value in (1, 2)]
        async with group.tagged("job") as view:
            return [int(await view.all_sum(np.array(value))) for value in (1, 2)]

    assert await tcp.run(body, 3) == [[3, 6]] * 3


async def test_an_abort_reaches_a_split_at_any_step_and_leaves_no_group(tcp):
    async def body(group, trial):
        gives_up = 0.0004 * (trial // 4) if trial % 4 == group.rank else None
        with contextlib.suppress(TimeoutError, AbortedError):
            async with asyncio.timeout(gives_up), group.tagged("job") as view:
                await (await view.split(group.rank % 2)).aclose()

    async with running(tcp, 4) as ranks:
        for trial in range(20):
            await ranks.each(lambda group, trial=trial: body(group, trial))
        await eventually(lambda: not any(map(splits_of, ranks)))
        await settled(ranks)


async def test_a_reordered_split_group_forgets_every_aborted_tag():
    async with running(MIXED, 5) as ranks:
        parts = await ranks.each(lambda group: group.split(0, [0, 2, 4, 1, 3][group.rank]))
        for tag in range(40):
            for part in parts:
                abort(part, tag)
        await settled(parts)
        calls = [part.all_sum(np.array(1), tag=tag) for tag in range(40) for part in parts]
        assert await asyncio.gather(*calls) == [5] * 200


async def test_a_mismatch_that_is_met_after_the_block_has_ended_releases_the_tag(tcp):
    async with running(tcp, 2) as ranks:
        async with ranks[0].tagged("job") as view:
            view.all_sum(np.ones(1)).close()
        with pytest.raises(MismatchError):
            async with ranks[1].tagged("job") as view:
                await view.all_sum(np.ones(2))
        await settled(ranks)
        assert await ranks.each(lambda group: block_sum(group, 1)) == [2, 2]


async def test_an_abort_that_a_rank_has_left_without_ends_the_tag_for_good():
    async with running(NATIVE, 3) as ranks:
        await ranks[2].aclose()
        await asyncio.gather(ranks[0].wait_failed(), ranks[1].wait_failed())
        async with ranks[1].tagged("job") as view:
            abort(ranks[0], "job")
            with pytest.raises(AbortedError):
                await view.recv_array(0)
        with pytest.raises(PeerLostError):
            await ranks[1].recv_array(0, tag="job")


async def test_the_counts_of_idle_tags_are_forgotten():
    async with running(NATIVE, 3) as ranks:
        await asyncio.gather(*(g.barrier(tag=tag) for tag in range(1500) for g in ranks))
        await eventually(lambda: all(len(communicator_of(g).tags.idle) < 600 for g in ranks))


async def outcome(call):
    try:
        return await call
    except AbortedError:
        return "aborted"


@pytest.mark.parametrize("late_call", ["recv", "send", "recv in a block", "nothing in a block"])
async def test_what_comes_just_before_an_aborted_block_does_not_shift_the_later_ones(late_call):
    async with running(NATIVE, 2) as (early, late):
        if late_call == "recv":
            await early.send_object("hello", 1, tag="job")
        elif "block" in late_call:
            async with early.tagged("job") as view:
                await view.send_object("hello", 1)
        abort(early, "job")
        sums = asyncio.ensure_future(block_sum(early, 10))
        await asyncio.gather(early.barrier(), late.barrier())
        if "block" in late_call:
            async with late.tagged("job") as view:
                await outcome(view.recv_object(0) if "recv" in late_call else asyncio.sleep(0))
        elif late_call == "recv":
            await outcome(late.recv_object(0, tag="job"))
        else:
            await outcome(late.send_object("hello", 0, tag="job"))
        assert await outcome(block_sum(late, 1)) == "aborted"
        assert await asyncio.gather(sums, block_sum(late, 10)) == [20, 20]
        await settled([early, late])


async def test_a_rank_that_pairs_plain_messages_with_a_block_is_told_once_for_each_abort():
    async with running(NATIVE, 2) as (in_blocks, plain):
        for number in range(3):
            receiving = plain.recv_object(0, tag="job")
            abort(in_blocks, "job")
            assert await outcome(receiving) == "aborted"
            await asyncio.gather(in_blocks.barrier(), plain.barrier())
            async with in_blocks.tagged("job") as view:
                await view.send_object(number, 1)
            assert await plain.recv_object(0, tag="job") == number
