"""Objects with arrays in them, and `type=`."""

import asyncio
import dataclasses
import inspect
import sys

import numpy as np
import pytest

import nuvec
from nuvec import MismatchError
from nuvec.arrays.conversion import MAX_DEPTH
from tests.support.clusters import NATIVE, running
from tests.support.values import MIB, assert_same, sample


@dataclasses.dataclass
class Batch:
    seed: int
    tokens: np.ndarray
    shape: tuple[int, ...] = ()


def batch(rank, length=5):
    return Batch(rank << 100, sample(rank, length, "i4"), (length,))


def check(got, rank, length=5):
    assert type(got) is Batch and (got.seed, got.shape) == (rank << 100, (length,))
    assert_same(got.tokens, sample(rank, length, "i4"))


async def test_arrays_and_typed_values_arrive_through_every_call(transport):
    async def body(group):
        right, left = (group.rank + 1) % 3, (group.rank - 1) % 3
        for length in (5, MIB):
            own = batch(group.rank, length)
            check(got := await group.broadcast_object(own, 1, type=Batch), 1, length)
            assert not np.shares_memory(got.tokens, own.tokens)
            for rank, got in enumerate(await nuvec.all_gather_object(own, type=Batch, tag="t")):
                check(got, rank, length)
            gathered = await nuvec.gather_object(own, 2, type=Batch)
            assert len(gathered) == 3 if group.rank == 2 else gathered is None
            for rank, got in enumerate(gathered or ()):
                check(got, rank, length)
            objs = [batch(rank, length + rank) for rank in range(3)] if group.rank == 1 else None
            got = await nuvec.scatter_object(objs, 1, type=Batch, tag="t")
            check(got, group.rank, length + group.rank)
            await group.send_object([own], right)
            check((await group.recv_object(left, type=list[Batch]))[0], left, length)
        assert_same((await group.broadcast_object(batch(0)))["tokens"], batch(0).tokens)

    await transport.run(body, 3)


@pytest.mark.parametrize("size", [1, 5])
async def test_objects_are_gathered_and_scattered_through_any_root(tcp, size):
    async def body(group):
        objs = ["x" * rank for rank in range(size)]
        for root in range(size):
            assert await group.scatter_object(objs, root) == objs[group.rank]
            gathered = await group.gather_object(objs[group.rank], root)
            assert gathered == (objs if group.rank == root else None)

    await tcp.run(body, size)


async def test_a_wrong_type_loses_no_message_and_spares_the_group(tcp):
    async with running(tcp, 2) as (zero, one):
        for tag in (None, "t"):
            wrong = asyncio.ensure_future(one.recv_object(0, type=Batch, tag=tag))
            behind = asyncio.ensure_future(one.recv_object(0, type=dict[str, str], tag=tag))
            await zero.send_object({"seed": "text"}, 1, tag=tag)
            with pytest.raises(MismatchError, match=r"(?s)rank 0.*Batch.*\$\.seed.*still there"):
                await wrong
            assert await behind == {"seed": "text"}

            await zero.send_object("abcd", 1, tag=tag)
            with pytest.raises(MismatchError, match="bytes"):
                await one.recv_object(0, type=bytes, tag=tag)
            assert await one.recv_object(0, tag=tag) == "abcd"

            for name in ("broadcast_object", "all_gather_object"):
                right, wrong = (
                    getattr(g, name)(1, type=t, tag=tag) for g, t in ((zero, int), (one, str))
                )
                with pytest.raises(MismatchError, match="healthy"):
                    await wrong
                assert await right in (1, [1, 1])
        for call in (zero.recv_object, one.broadcast_object, zero.all_gather_object):
            with pytest.raises(TypeError, match="type=3"):
                call(1, type=3)
        assert zero.health() and one.health()


async def test_no_rank_waits_for_an_object_that_the_root_cannot_send(tcp):
    cycle = []
    cycle.append(cycle)
    async with running(tcp, 2) as (zero, one):
        for obj, error in ((np.datetime64(0, "ns"), TypeError), (cycle, ValueError)):
            with pytest.raises(error, match="cannot send"):
                zero.broadcast_object(obj)
            with pytest.raises(error, match="rank 0 refused its object: cannot send") as caught:
                await one.broadcast_object(obj)
            assert isinstance(caught.value, MismatchError)
        for objs, error in (([1, cycle], ValueError), ([1], ValueError), (None, TypeError)):
            with pytest.raises(error, match=r"cannot send|objs"):
                zero.scatter_object(objs)
            with pytest.raises(error, match=r"rank 0 refused its object: (cannot send|objs)"):
                await one.scatter_object(None)
        scattered = zero.scatter_object([None, 1j]), one.scatter_object("ignored")
        assert await asyncio.gather(*scattered) == [None, 1j]
        assert await asyncio.gather(zero.broadcast_object(1), one.broadcast_object(2)) == [1, 1]


async def test_a_cancelled_object_is_sent_as_it_was(tcp):
    async with running(tcp, 2) as (zero, one):
        own = batch(0, 4 * MIB)
        zero.broadcast_object(own).close()
        own.tokens[:] = 0
        check(await one.broadcast_object(None, type=Batch), 0, 4 * MIB)


async def test_the_deepest_object_arrives_however_deep_the_stack_is():
    def from_the_brink(call, frames):
        return from_the_brink(call, frames - 1) if frames else nuvec.wait(call)

    deep = 0
    for _ in range(MAX_DEPTH):
        deep = [deep]
    async with running(NATIVE, 2) as (zero, one):
        await zero.send_object(deep, 1)
        frames = sys.getrecursionlimit() - len(inspect.stack(0)) - 60
        assert from_the_brink(one.recv_object(0), frames) == deep
