"""Groups split from a group."""

import asyncio

import numpy as np
import pytest

import nuvec
from nuvec import GroupClosedError, MismatchError, PeerLostError
from nuvec.api.group import session_of
from tests.support.clusters import STREAM, running
from tests.support.values import MIB, eventually


async def test_ranks_are_ordered_by_key_then_rank(transport):
    def color(rank):
        return rank % 2

    async def body(group):
        members = [rank for rank in range(6) if color(rank) == color(group.rank)]
        for key, expected in [(-1, members), (0, members), (9 - group.rank, members[::-1])]:
            async with await group.split(color(group.rank), key) as part:
                assert (part.rank, part.size) == (expected.index(group.rank), len(members))
                assert await part.all_gather_object(group.rank) == expected
                total = await part.all_sum(np.full(MIB // 8, group.rank))
                assert (total == sum(members)).all()
                await part.send_object(group.rank, (part.rank + 1) % part.size)
                assert (
                    await part.recv_object((part.rank - 1) % part.size) == expected[part.rank - 1]
                )
        assert await group.all_sum(np.ones(1)) == 6 and group.health()

    await transport.run(body, 6)


async def test_a_split_group_can_be_split_down_to_one(tcp):
    async def body(group):
        half = await group.split(group.rank // 2)
        alone = await half.split(half.rank)
        again = await alone.split(5)
        calls = [each.all_sum(np.ones(1)) for each in (again, alone, half, group)]
        assert await asyncio.gather(*calls) == [1, 1, 2, 4]

    await tcp.run(body, 4)


async def test_a_group_of_one_splits_too():
    group = nuvec.Group.single()
    part = await group.split(0)
    assert await part.all_sum(np.ones(1)) == 1
    await group.aclose()
    assert isinstance(await part.wait_failed(), GroupClosedError)


async def test_a_split_group_fails_alone_or_with_its_parent(tcp):
    async with running(tcp, 4) as ranks:
        parts = await ranks.each(lambda group: group.split(group.rank // 2))
        for call in [part.all_sum(np.ones(part.rank)) for part in parts[:2]]:
            with pytest.raises(MismatchError):
                await call
        assert await asyncio.gather(*(part.all_sum(np.ones(1)) for part in parts[2:])) == [2, 2]
        assert all(group.health() for group in ranks)

        waiting = parts[2].barrier()
        await ranks.outcomes(lambda group: group.all_sum(np.ones(group.rank)))
        with pytest.raises(MismatchError, match="split from"):
            await waiting


async def test_a_split_group_closes_with_its_parent(tcp):
    async with running(tcp, 4) as ranks:
        parts = await ranks.each(lambda group: group.split(group.rank % 2))
        await ranks[2].aclose()
        with pytest.raises(GroupClosedError):
            await parts[2].barrier()
        with pytest.raises(PeerLostError) as caught:
            await parts[0].barrier()
        assert caught.value.rank == 1
        assert await asyncio.gather(*(part.all_sum(np.ones(1)) for part in parts[1::2])) == [2, 2]


async def test_a_cancelled_split_completes_for_the_others(tcp):
    async with running(tcp, 3) as ranks:
        ranks[0].split(0).close()
        partner, alone = await asyncio.gather(ranks[1].split(0), ranks[2].split(1))
        assert (partner.size, alone.size) == (2, 1)
        assert (await partner.wait_failed()).rank == 0
        await ranks.each(lambda group: group.barrier())


@pytest.mark.parametrize("first_to_close", [0, 1], ids=["sender", "receiver"])
async def test_a_closed_split_group_keeps_no_unclaimed_message(first_to_close):
    async with running(STREAM, 2) as ranks:
        parts = await ranks.each(lambda group: group.split(0))
        engine = session_of(ranks[1]).engine
        for tag in (None, "t", *range(1100)):
            await parts[0].send(np.ones(8), 1, tag=tag)
        await asyncio.gather(*(part.barrier() for part in parts))
        assert engine.unexpected_bytes(0) > 1100 * 64
        await parts[first_to_close].aclose()
        if first_to_close == 0:
            await ranks.each(lambda group: group.barrier())
            assert (await parts[1].recv_array(0, tag="t") == 1).all()
        await parts[1 - first_to_close].aclose()
        await eventually(lambda: engine.unexpected_bytes(0) == 0)


@pytest.mark.parametrize("tag", [None, "job"])
async def test_a_closed_split_group_keeps_no_message_of_a_cancelled_receive(tcp, tag):
    async with running(tcp, 2) as ranks:
        sender, receiver = await ranks.each(lambda group: group.split(0))
        receiving = receiver.recv_object(0, tag=tag)
        await sender.send_object("unread", 1, tag=tag)
        await ranks.each(lambda group: group.barrier())
        await ranks[0].status()  # which has each rank look at what has come
        receiving.close()
        await asyncio.gather(sender.aclose(), receiver.aclose())
        assert not session_of(ranks[1]).driver.inboxes
