"""A rank may send to itself."""

import asyncio
import contextlib

import numpy as np
import pytest

import nuvec
from nuvec import AbortedError, GroupClosedError, GroupTimeoutError, MismatchError, PeerLostError
from tests.support.clusters import NATIVE, running
from tests.support.values import MIB, assert_same, sample


@pytest.mark.parametrize("size", [1, 3])
async def test_every_receive_gets_a_copy_in_the_order_of_the_sends(tcp, size):
    async def body(group):
        me, large, small = group.rank, sample(1, 2 * MIB), sample(2, (2, 3), "f2")
        for tag in (None, "t"):
            given = [large.copy(), small.copy(), large.copy()[::2], np.ones(0)]
            calls = [group.send(x, me, tag=tag) for x in given]
            calls.append(group.send_object({"x": small}, me, tag=tag))
            await asyncio.gather(*calls)
            for x in given:
                x[...] = 0
            with pytest.raises(MismatchError):
                await group.recv_object(me, tag=tag)
            assert_same(got := await group.recv_array(me, tag=tag), large)
            assert got.flags.writeable
            assert_same(await group.recv_like(small, me, tag=tag), small)
            assert_same(await group.recv_into(np.empty(MIB, large.dtype), me, tag=tag), large[::2])
            assert (await group.recv_any(tag=tag))[0] == me
            assert_same((await group.recv_object(me, tag=tag))["x"], small)
            with pytest.raises(GroupTimeoutError):
                await group.recv_array(me, tag=tag, timeout=0)
        assert group.stats()["operations"]["send"]["count"] == 8
        assert me not in group.stats()["links"]

    await tcp.run(body, size)


async def test_a_ring_shift_needs_no_special_case_for_one_rank():
    with nuvec.Group.single() as group:
        for receive in (group.recv_object(0), group.recv_any()):
            waiting = asyncio.ensure_future(receive)
            await asyncio.sleep(0)
            await group.send_object("round", 0)
            assert await waiting in ("round", (0, "round"))
        with pytest.raises(GroupTimeoutError):
            await group.recv_any(timeout=0.01)
        await group.send(np.ones(MIB), 0)
        assert len(await group.recv_array(0)) == MIB


async def test_the_loops_other_tasks_get_a_turn_between_them():
    with nuvec.Group.single() as group:
        other = asyncio.ensure_future(asyncio.sleep(0))
        for _ in range(50_000):
            await group.send_object(None, 0)
            if other.done():
                break
        assert other.done()


async def test_no_window_holds_it_back_and_a_cancel_loses_nothing():
    async with running(NATIVE, 2) as (zero, _):
        x = np.ones(70 * MIB, np.uint8)
        zero.send(x, 0).close()
        x[-1] = 0
        zero.recv_array(0).close()
        await zero.send_object("behind", 0)
        assert (await zero.recv_array(0))[-1] == 1
        assert await zero.recv_object(0) == "behind"


@pytest.mark.parametrize("aborter", [0, 1])
async def test_an_abort_drops_only_those_of_its_block(tcp, aborter):
    async def body(group):
        me = group.rank
        with group.tagged("t") as view:
            await view.send_object("before", me)
            await view.barrier()
        with contextlib.suppress(KeyError), group.tagged("t") as view:
            await view.send_object("void", me)
            await group.barrier()
            if me == aborter:
                raise KeyError
            for call in (view.barrier, lambda: view.send_object(0, me)):
                with pytest.raises(AbortedError):
                    await call()
        with group.tagged("t") as view:
            await view.send_object("after", me)
            await view.barrier()
            assert [await view.recv_object(me) for _ in range(2)] == ["before", "after"]

    await tcp.run(body, 2)


async def test_a_wait_for_one_ends_with_the_group_and_hides_no_departure(tcp):
    async with running(tcp, 2) as (zero, one):
        await one.aclose()
        await zero.send_object("mine", 0)
        assert await zero.recv_any() == (0, "mine")
        with pytest.raises(PeerLostError):
            await zero.recv_any()
        waiting = asyncio.ensure_future(zero.recv_object(0))
        await asyncio.sleep(0)
        await zero.aclose()
        for call in (waiting, zero.send_object(1, 0)):
            with pytest.raises(GroupClosedError):
                await call
