"""Sends and receives."""

import asyncio
import contextlib

import numpy as np
import pytest

from nuvec import GroupTimeoutError, MismatchError, NoRouteError
from nuvec.forming.direct import RingNetwork
from nuvec.net.network import Network
from tests.support.clusters import JACCL_RING, running
from tests.support.values import MIB, assert_same, eventually, sample


def sent(group, peer):
    return group.stats()["links"][peer]["bytes_sent"]


@pytest.mark.every_loop
async def test_messages_received_late_are_whole_and_in_order(transport):
    arrays = [sample(n, count, "u1") for n, count in enumerate([10, MIB, 0, 4096])]
    async with running(transport, 3) as (sender, receiver, _):
        for array in arrays:
            await sender.send(array, 1)
        await sender.send_object({"last": True}, 1)
        assert_same(await receiver.recv((10,), np.uint8, 0), arrays[0])
        assert_same(await receiver.recv_like(arrays[1], 0), arrays[1])
        assert_same(await receiver.recv(0, "uint8", src=0), arrays[2])
        assert_same(await receiver.recv_array(0), arrays[3])
        assert await receiver.recv_object(0) == {"last": True}


async def test_receives_get_messages_in_the_order_of_the_calls(tcp):
    async with running(tcp, 2) as (sender, receiver):
        receives = [receiver.recv_object(0) for _ in range(50)]
        receives.pop(10).close()
        for number in range(49):
            await sender.send_object(number, 1)
        assert [await receive for receive in reversed(receives)] == list(reversed(range(49)))


async def test_a_receive_of_the_wrong_kind_leaves_the_message(transport):
    x = sample(0, (2, 3))
    async with running(transport, 2) as (sender, receiver):
        await sender.send(x, 1)
        await sender.send_object("text", 1)
        for wrong in (
            receiver.recv((3, 2), "f4", 0),
            receiver.recv((2, 3), "i4", 0),
            receiver.recv_object(0),
        ):
            with pytest.raises(MismatchError, match=r"sent float32\[2, 3\]"):
                await wrong
        assert_same(await receiver.recv_array(0), x)
        with pytest.raises(MismatchError, match="recv_object"):
            await receiver.recv_array(0)
        assert await receiver.recv_object(0) == "text" and receiver.health()


async def test_both_ranks_may_send_64_mib_first(tcp):
    async def body(group):
        for _ in range(2):  # so the first round's credit must have come back
            for _ in range(2):
                await group.send(np.full(32 * MIB, group.rank, "u1"), 1 - group.rank)
            await group.barrier()
            for _ in range(2):
                assert (await group.recv_array(1 - group.rank) == 1 - group.rank).all()

    await tcp.run(body, 2)


async def test_past_the_window_a_send_waits_and_holds_up_nothing(tcp):
    large = np.ones(40 * MIB, "u1")
    async with running(tcp, 2) as (sender, receiver):
        await sender.send(large, 1, tag="a")
        for_credit = asyncio.create_task(sender.send(large, 1, tag="b"))
        for_receive = asyncio.create_task(sender.send(np.ones(70 * MIB, "u1"), 1, tag="c"))
        await sender.send_object("small", 1, tag="d")
        assert await receiver.recv_object(0, tag="d") == "small"
        await asyncio.gather(sender.barrier(), receiver.barrier())
        assert not for_credit.done() and not for_receive.done() and sent(sender, 1) < 41 * MIB

        assert (await receiver.recv_array(0, tag="c")).sum() == 70 * MIB
        await for_receive
        assert not for_credit.done()
        await receiver.recv_array(0, tag="a")
        await for_credit
        assert_same(await receiver.recv_array(0, tag="b"), large)


async def test_a_receive_cancelled_halfway_loses_no_message(transport):
    large = sample(0, 8 * MIB, "u1")
    async with running(transport, 2) as (sender, receiver):
        receive = receiver.recv_array(0)
        sends = asyncio.gather(sender.send(large, 1), sender.send(large[:5], 1))
        await eventually(lambda: receiver.stats()["links"][0]["bytes_received"])
        receive.close()
        assert_same(await receiver.recv_array(0), large)
        assert_same(await receiver.recv_array(0), large[:5])
        await sends


async def test_receives_cancelled_at_any_moment_lose_nothing(tcp):
    async def feed(group):
        for number in range(300):
            await group.send_object(number, 1)
            await asyncio.sleep(0.001 * (number % 3 == 0))

    async with running(tcp, 2) as (sender, receiver):
        feeding, got, tries = asyncio.create_task(feed(sender)), [], 0
        while len(got) < 300:
            tries += 1
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0.0005 * (tries % 3)):
                    got.append(await receiver.recv_object(0))
        await feeding
    assert got == list(range(300))


async def test_a_timeout_on_a_receive_only_ends_the_wait(transport):
    async with running(transport, 2) as (sender, receiver):
        with pytest.raises(GroupTimeoutError) as caught:
            await receiver.recv_array(0, timeout=0.02)
        assert caught.value.ranks == (0,)
        await sender.send_object(1, 1)
        assert await receiver.recv_object(0) == 1 and receiver.health() and sender.health()


async def test_a_timeout_on_an_untagged_send_fails_the_group(tcp):
    async with running(tcp, 2) as (sender, receiver):
        with pytest.raises(GroupTimeoutError) as caught:
            await sender.send(np.zeros(65 * MIB, "u1"), 1, timeout=0.02)
        assert caught.value.ranks == (1,)
        assert isinstance(await receiver.wait_failed(), GroupTimeoutError)


async def test_every_rank_can_send_to_every_other(transport):
    async def body(group):
        peers = [peer for peer in range(5) if peer != group.rank]
        for peer in peers:
            await group.send(sample(group.rank, 100_000, seed=peer), peer)
        for peer in peers:
            assert_same(await group.recv_array(peer), sample(peer, 100_000, seed=group.rank))

    await transport.run(body, 5)


async def test_with_no_route_both_ends_are_told_and_the_group_goes_on(monkeypatch):
    monkeypatch.setattr(RingNetwork, "connect", Network.connect)  # which refuses at once
    async with running(JACCL_RING, 4) as ranks:
        for call in (ranks[0].send(np.ones(1), 2), ranks[2].recv_array(0)):
            with pytest.raises(NoRouteError):
                await call
        for outcome in await ranks.outcomes(lambda group: group.split(group.rank % 2)):
            assert isinstance(outcome, NoRouteError)
        assert await ranks.each(lambda group: group.all_sum(np.ones(1))) == [4] * 4
