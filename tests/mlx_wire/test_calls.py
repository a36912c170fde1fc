"""MLX's wire among nuvec's own ranks. tests/system/mlx/ checks the layout against MLX itself."""

import asyncio
import functools

import numpy as np
import pytest

import nuvec
from nuvec import ConfigError, GroupTimeoutError, MismatchError

LARGE = 1_100_003  # float32s: four lanes among four ranks
OVER_SOCKET_BUFFERS = 8_000_000


def values(rank, count):
    return ((np.arange(count) * 7 + rank * 13) % 101 - 120).astype(np.float32)


def total(size, count):
    return sum(values(rank, count) for rank in range(size))


@pytest.mark.parametrize(("size", "wires"), [(2, 1), (2, 2), (3, 1), (4, 2)])
async def test_collectives_are_right_from_no_element_to_several_lanes(mlx_ring, size, wires):
    async def body(group):
        for count in (0, 1, size - 1, size, size + 1, 1000, LARGE):
            every = [values(rank, count) for rank in range(size)]
            x = every[group.rank].copy()
            assert np.array_equal(await group.all_max(x), functools.reduce(np.maximum, every))
            assert np.array_equal(await group.all_min(x), functools.reduce(np.minimum, every))
            assert np.array_equal(await group.all_gather(x), np.concatenate(every))
            assert await group.all_sum(x, out=x) is x
            assert np.array_equal(x, sum(every))

    async with mlx_ring(size, wires) as ranks:
        await ranks.each(body)


@pytest.mark.parametrize(("size", "wires"), [(2, 2), (3, 1), (3, 2)])
async def test_messages_and_collectives_share_the_sockets_in_call_order(mlx_ring, size, wires):
    async def body(group):
        for count in (0, 1, 300, LARGE):
            x = values(group.rank, count)
            for way in (1, -1):
                source = (group.rank - way) % size
                first, _, received, second = await asyncio.gather(
                    group.all_sum(x),
                    group.send(x, (group.rank + way) % size),
                    group.recv_like(x, source),
                    group.all_sum(-x),
                )
                assert np.array_equal(received, values(source, count))
                assert np.array_equal(first, total(size, count))
                assert np.array_equal(second, -first)

    async with mlx_ring(size, wires) as ranks:
        await ranks.each(body)


X = np.ones(4, np.float32)
BEYOND_THE_WIRE = {
    "barrier": lambda group: group.barrier(),
    "broadcast": lambda group: group.broadcast(X),
    "sum_scatter": lambda group: group.sum_scatter(X),
    "all_to_all": lambda group: group.all_to_all(X),
    "all_gather_list": lambda group: group.all_gather_list(X),
    "all_gather_object": lambda group: group.all_gather_object(1),
    "broadcast_object": lambda group: group.broadcast_object(1),
    "all_reduce op=mean": lambda group: group.all_reduce(X, "mean"),
    "reduce": lambda group: group.reduce(X),
    "reduce_scatter": lambda group: group.reduce_scatter(X),
    "gather": lambda group: group.gather(X),
    "scatter": lambda group: group.scatter([X] * 4),
    "all_to_all_list": lambda group: group.all_to_all_list([X] * 4),
    "all_sum of a tree": lambda group: group.all_sum([X]),
    "Python number": lambda group: group.all_sum(1),
    "a Python number": lambda group: group.all_max(1.0),
    "split": lambda group: group.split(0),
    "send_object": lambda group: group.send_object(1, 1),
    "recv_object": lambda group: group.recv_object(1),
    "recv_array": lambda group: group.recv_array(1),
    "a tag": lambda group: group.all_sum(X, tag="a"),
    "tag": lambda group: group.tagged(1),
    "non-neighbours": lambda group: group.send(X, 2),
    "rank 2": lambda group: group.recv_like(X, 2),
}


async def test_what_the_wire_cannot_carry_is_refused_by_name_and_sends_nothing(mlx_ring):
    async with mlx_ring(4) as ranks:
        for name, call in BEYOND_THE_WIRE.items():
            with pytest.raises(ConfigError, match=f'wire="mlx" cannot carry .*{name}'):
                call(ranks[0])
        for call in (ranks[0].all_sum, ranks[0].all_gather, lambda x: ranks[0].send(x, 1)):
            with pytest.raises(TypeError, match="MLX has no dtype complex128"):
                call(np.ones(4, np.complex128))
        for result in await ranks.each(lambda group: group.all_sum(X)):
            assert np.array_equal(result, 4 * X)
        for op, expected in {"sum": 6, "max": 3, "min": 0}.items():
            for result in await ranks.each(
                lambda group, op=op: group.all_reduce(group.rank * X, op)
            ):
                assert np.array_equal(result, expected * X)


async def test_invariant_is_refused(ports):
    options = nuvec.Options(wire="mlx", invariant=True)
    with pytest.raises(ConfigError, match="cannot go with invariant=True"):
        await nuvec.init_with([[str(ports.address())] for _ in range(2)], 0, options)


@pytest.mark.parametrize("extra", [{}, {"encrypt": True}])
async def test_a_key_is_refused(ports, extra):
    options = nuvec.Options(wire="mlx", key="sixteen bytes or more", **extra)
    with pytest.raises(ConfigError, match="cannot use a key"):
        await nuvec.init_with([[str(ports.address())] for _ in range(2)], 0, options)


@pytest.mark.parametrize("count", [1, LARGE])
async def test_a_cancelled_collective_completes_for_the_others(mlx_ring, count):
    async with mlx_ring(3, 2) as ranks:
        x = values(0, count)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ranks[0].all_sum(x, out=x), 0.01)
        x[:] = np.nan
        for result in await asyncio.gather(*(g.all_sum(values(g.rank, count)) for g in ranks[1:])):
            assert np.array_equal(result, total(3, count))
        for result in await ranks.each(lambda group: group.all_sum(X)):
            assert np.array_equal(result, 3 * X)


async def test_a_cancelled_send_arrives_whole(mlx_ring):
    async with mlx_ring(2) as (sender, receiver):
        x = np.ones(OVER_SOCKET_BUFFERS, np.float32)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(sender.send(x, 1), 0.01)
        x[:] = 0
        assert (await receiver.recv_like(x, 0)).all()


async def test_a_receive_that_is_cancelled_or_times_out_loses_no_message(mlx_ring):
    async with mlx_ring(2) as (sender, receiver):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(receiver.recv_like(X, 0), 0.01)
        with pytest.raises(GroupTimeoutError, match="no message has come"):
            await asyncio.wait_for(receiver.recv_like(X, 0, timeout=0.01), 10)
        await sender.send(X, 1)
        with pytest.raises(MismatchError, match=r"(?s)earlier recv of float32\[4\].*that recv"):
            await receiver.recv(2, np.float32, 0)
        assert np.array_equal(await receiver.recv_like(X, 0), X)
