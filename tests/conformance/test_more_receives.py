"""Receiving into an array, and from any rank."""

import asyncio
import contextlib
import gc
import random

import numpy as np
import pytest

import nuvec
from nuvec import AbortedError, GroupTimeoutError, MismatchError, PeerLostError
from nuvec.runtime.operations import Reception
from tests.support.clusters import running
from tests.support.internals import busy_tags, communicator_of
from tests.support.values import MIB, assert_same, eventually, sample


async def test_recv_into_fills_any_layout_and_a_cancel_at_any_turn_loses_nothing(transport):
    large = sample(0, (512, 512))
    async with running(transport, 2) as (sender, receiver):
        for x in (large, large[:2], large):
            await sender.send(x, 1, tag="t")
        await asyncio.gather(sender.barrier(), receiver.barrier())
        out = np.zeros_like(large).T
        for turns in range(4):
            task = asyncio.create_task(receiver.recv_into(out, 0, tag="t"))
            for _ in range(turns):
                await asyncio.sleep(0)
            assert task.cancel()
            await asyncio.wait([task])
        assert await receiver.recv_into(out, 0, tag="t") is out
        assert_same(out, large)
        with pytest.raises(MismatchError, match=r"sent float32\[2, 512\]"):
            await receiver.recv_into(out, 0, tag="t")
        assert_same(await receiver.recv_array(0, tag="t"), large[:2])
        with pytest.raises(ValueError, match="read-only"):
            receiver.recv_into(np.broadcast_to(large, large.shape), 0)
        assert_same(nuvec.wait(receiver.recv_into(np.zeros_like(large), 0, tag="t")), large)


async def test_recv_any_gives_arrays_and_objects_in_order_and_starves_no_sender(transport):
    async with running(transport, 4) as ranks:
        senders = ranks[1:]
        for sender in senders:
            for number in range(10):
                await sender.send_object(number, 0, tag="t")
            await sender.send(np.full(MIB // 8, sender.rank), 0, tag="t")
            await sender.send_object("sent", 0)
            await ranks[0].recv_object(sender.rank)
        got = [await ranks[0].recv_any(tag="t") for _ in range(10 * len(senders))]
        for start in range(0, len(got), len(senders)):
            turn = sorted(got[start : start + len(senders)])
            assert turn == [(sender.rank, start // len(senders)) for sender in senders]
        calls = [ranks[0].recv_any(tag="t") for _ in senders]
        arrays = dict([await call for call in reversed(calls)])
        assert {src: array[0] for src, array in arrays.items()} == {s.rank: s.rank for s in senders}
        assert ranks[0].stats()["operations"]["recv_any"]["count"] == 11 * len(senders)


async def test_a_recv_any_that_ends_without_a_message_leaves_it_to_the_next(tcp):
    async with running(tcp, 3) as ranks:
        parts = await ranks.each(lambda group: group.split(0, 2 - group.rank))
        me = parts[0]
        with pytest.raises(GroupTimeoutError) as caught:
            await me.recv_any(timeout=0.01)
        assert caught.value.ranks == (0, 1)
        cancelled, later, last = me.recv_any(), me.recv_object(0), me.recv_any()
        for word in ("first", "second"):
            await parts[2].send_object(word, me.rank)
        cancelled.close()
        assert (await last, await later) == ((0, "second"), "first")
        with pytest.raises(AbortedError):
            async with me.tagged("t") as view:
                waiting = view.recv_any()
                for part in parts[1:]:
                    with contextlib.suppress(KeyError), part.tagged("t"):
                        raise KeyError
                await waiting
        await eventually(lambda: not any(map(busy_tags, parts)))


@pytest.mark.parametrize("error", [KeyError(), SystemExit(1), asyncio.CancelledError()], ids=repr)
async def test_recv_any_does_not_wait_once_a_rank_has_left_by_an_exception(tcp, error):
    async with running(tcp, 4) as ranks:
        parts = await ranks.each(lambda group: group.split(0))
        waiting = [ranks[0].recv_any(), parts[0].recv_any(tag="t")]
        with contextlib.suppress(type(error)):
            async with ranks[2]:
                raise error
        for call in (*waiting, ranks[0].recv_any()):
            with pytest.raises(PeerLostError, match="has left") as caught:
                await call
            assert caught.value.rank == 2
        for word in ("first", "last"):
            await ranks[1].send_object(word, 0)
        assert await ranks[0].recv_object(1) == "first"
        await ranks[1].send_object(None, 0, tag="behind them")
        await ranks[0].recv_object(1, tag="behind them")
        assert await ranks[0].recv_any() == (1, "last")


async def test_recv_any_goes_on_while_any_sender_is_left(tcp):
    async with running(tcp, 4) as ranks:
        waiting = asyncio.ensure_future(ranks[0].recv_any())
        with contextlib.suppress(SystemExit):
            async with ranks[2]:
                raise SystemExit(0)
        await ranks[1].aclose()
        for word in ("first", "last"):
            await ranks[3].send_object(word, 0)
        await ranks[3].aclose()
        assert [await waiting, await ranks[0].recv_any()] == [(3, "first"), (3, "last")]
        with pytest.raises(PeerLostError, match="has left"):
            await ranks[0].recv_any()


async def test_several_at_once_get_each_senders_messages_in_order(tcp):
    async with running(tcp, 3) as ranks:
        zero, rng = ranks[0], random.Random(1)
        for _ in range(40):
            tag, senders = rng.choice([None, "t"]), rng.choices(range(3), k=6)
            calls = [zero.recv_any(tag=tag) for _ in senders]
            for number, sender in enumerate(senders):
                await ranks[sender].send_object(number, 0, tag=tag)
            got = {at: await calls[at] for at in rng.sample(range(6), 6)}
            in_call_order = sorted(map(got.get, range(6)), key=lambda pair: pair[0])
            assert in_call_order == sorted(zip(senders, range(6), strict=True))


async def test_a_recv_any_that_was_refused_can_be_cancelled(tcp):
    async with running(tcp, 2) as (zero, _):
        await zero.aclose()
        zero.recv_any().close()
        task = asyncio.create_task(zero.recv_any())
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task


async def test_recv_any_keeps_no_message_for_the_collector_to_free(tcp):
    async with running(tcp, 2) as (sender, receiver):
        gc.disable()
        try:
            await sender.send(np.ones(8), 1)
            await receiver.recv_any()
            kept = [each for each in gc.get_objects() if isinstance(each, Reception)]
            assert not [each for each in kept if each.communicator is communicator_of(receiver)]
        finally:
            gc.enable()
