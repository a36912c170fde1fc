"""Tensors and MLX arrays through real groups, layers and services."""

import asyncio
import subprocess
import sys
from functools import partial

import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest
import torch

import nuvec
from nuvec import arrays
from nuvec.sharded import AllToShardedLinear, ShardedToAllLinear, shard
from tests.support.clusters import JACCL_MESH, NATIVE, STREAM, running
from tests.support.services import serving
from tests.support.values import sample


def tensor(values, dtype="float32"):
    return torch.tensor(np.asarray(values, "f4")).to(getattr(torch, dtype))


def mlx_array(values, dtype="float32"):
    return mx.array(np.asarray(values, "f4")).astype(getattr(mx, dtype))


KINDS = pytest.mark.parametrize("make", [tensor, mlx_array])
DTYPES = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


def assert_equal(actual, expected):
    assert (type(actual), actual.dtype) == (type(expected), expected.dtype)
    assert actual.tolist() == expected.tolist()


def slow_ones():
    x = mx.ones((400, 400))
    for _ in range(8):
        x = x @ x / 400
    return x


async def turns_during(awaitable):
    """The result, and how often the loop turned while it was awaited."""
    task, turns = asyncio.ensure_future(awaitable), 0
    while not task.done():
        await asyncio.sleep(0)
        turns += 1
    return task.result(), turns


@KINDS
@DTYPES
@pytest.mark.parametrize("wiring", [NATIVE, STREAM, JACCL_MESH], ids=str)
async def test_every_call_gives_back_the_kind_that_it_was_given(wiring, make, dtype):
    async def body(group):
        rank, other = group.rank, 1 - group.rank
        x = make([1 + rank, 4 - rank], dtype)
        await group.send(x, other)
        for result, values in [
            (await group.all_sum(x), [3, 7]),
            (await group.all_max(x, tag="t"), [2, 4]),
            (await group.all_min(x), [1, 3]),
            (await group.all_gather(x), [1, 4, 2, 3]),
            (await group.sum_scatter(x), [[3], [7]][rank]),
            (await group.all_to_all(x), [[1, 2], [4, 3]][rank]),
            (await group.broadcast(x, root=1), [2, 3]),
            ((await group.all_gather_list(x[: 1 + rank]))[1], [2, 3]),
            (await group.all_reduce(x, "mean"), [1.5, 3.5]),
            (await group.reduce_scatter(x, "product"), [[2], [12]][rank]),
            ([await group.reduce(x, "max", root) for root in (0, 1)][rank], [2, 4]),
            ([await group.gather(x, root) for root in (0, 1)][rank][1], [2, 3]),
            (await group.scatter(None if rank else [x[:1], x], like=x), [[1], [1, 4]][rank]),
            ((await group.all_to_all_list([x[:1], x]))[1], [[2], [2, 3]][rank]),
            (await group.broadcast(x if rank else None, 1, like=x), [2, 3]),
            (await group.recv_like(x, other), [1 + other, 4 - other]),
            (x, [1 + rank, 4 - rank]),
        ]:
            assert_equal(result, make(values, dtype))

    async with running(wiring, 2) as ranks:
        await ranks.each(body)


async def test_each_rank_may_use_another_library():
    inputs = [tensor([1], "bfloat16"), mlx_array([2], "bfloat16"), np.array([4], "bfloat16")]
    async with running(NATIVE, 3) as ranks:
        totals = await ranks.each(lambda group: group.all_sum(inputs[group.rank]))
    assert [(type(t), t.dtype, t.item()) for t in totals] == [(type(x), x.dtype, 7) for x in inputs]


@KINDS
async def test_a_message_that_the_library_cannot_hold_is_left_for_the_next_receive(make):
    x, like = np.arange(3, dtype=ml_dtypes.float8_e3m4), make([0])
    async with running(NATIVE, 2) as (sender, receiver):
        await sender.send(x, 1)
        for receive in partial(receiver.recv_array, 0), receiver.recv_any:
            with pytest.raises(nuvec.MismatchError, match="pass a NumPy array"):
                await receive(like=like, timeout=30)
        assert_equal(await receiver.recv_array(0, timeout=30), x)


@DTYPES
async def test_a_tensor_is_summed_in_place_with_no_copy(tcp, dtype):
    async with running(tcp, 2) as ranks:
        inputs = [tensor(np.ones(1 << 20), dtype) for _ in ranks]
        early = ranks[0].all_sum(inputs[0], out=inputs[0])
        # Rank 1 has not come, so the end is still to be read: from the tensor itself, or a copy.
        inputs[0][-1] = 5
        totals = await asyncio.gather(early, ranks[1].all_sum(inputs[1], out=inputs[1]))
    for total, x in zip(totals, inputs, strict=True):
        assert total is x and x[[0, -1]].tolist() == [2, 6]


@pytest.mark.parametrize(
    ("x", "advice"),
    [(torch.ones(2, device="meta"), r"\.cpu\(\)"), (torch.ones(2, requires_grad=True), "detach")],
    ids=["not on the CPU", "needs a gradient"],
)
async def test_a_tensor_that_cannot_be_carried_is_refused_and_spares_the_group(x, advice):
    async def body(group):
        layer = ShardedToAllLinear.from_full(torch.ones(2, 4), group=group)
        for call in (group.all_sum, layer, lambda x: shard(x, group=group)):
            with pytest.raises(TypeError, match=advice):
                call(x)
        assert_equal(await group.all_sum(tensor([1])), tensor([2]))

    async with running(NATIVE, 2) as ranks:
        await ranks.each(body)


async def test_the_loop_turns_while_a_lazy_array_is_computed_and_the_order_holds(tcp):
    async with running(tcp, 2) as (zero, one):
        ones = np.ones((400, 400), "f4")
        calls = zero.all_sum(slow_ones()), zero.all_sum(5 * ones), *map(one.all_sum, (ones, ones))
        (lazy, after, *_), turns = await turns_during(asyncio.gather(*calls))
    assert (lazy == 2).all() and (after == 6).all()
    assert turns > 20


@pytest.mark.parametrize("kind", [AllToShardedLinear, ShardedToAllLinear])
async def test_the_loop_turns_while_a_layer_multiplies_mlx_arrays(kind):
    layer = kind.from_full(mx.ones((400, 400)), group=nuvec.Group.single())
    y, turns = await turns_during(layer(slow_ones()))
    assert (y == 400).all() and turns > 20


@KINDS
@DTYPES
@pytest.mark.parametrize("rows", [1, 3000])
async def test_layers_give_back_the_kind_that_they_were_given(make, dtype, rows):
    # Small enough for bfloat16 to hold every sum exactly.
    shapes = [(rows, 64), (64, 64), 64, (64, 64), 64]
    values = [np.sign(sample(n, shape)) for n, shape in enumerate(shapes)]
    values[1] = np.eye(64)[::-1]
    x, up, up_bias, down, down_bias = values

    async def body(group):
        x, up, up_bias, down, down_bias = (make(each.copy(), dtype) for each in values)
        first = AllToShardedLinear.from_full(up, up_bias, group=group, segments=2)
        second = ShardedToAllLinear.from_full(down, down_bias, group=group, segments=2)
        with pytest.raises(TypeError, match="x is from numpy"):
            first(values[0])
        return await second(await first(x))

    async with running(NATIVE, 2) as ranks:
        for y in await ranks.each(body):
            assert_equal(y, make((x @ up.T + up_bias) @ down.T + down_bias, dtype))


@pytest.mark.parametrize("kind", [AllToShardedLinear, ShardedToAllLinear])
@pytest.mark.parametrize("rows", [(), (0,), (2, 3), (3000,)], ids=str)
async def test_a_layer_gives_the_same_under_autocast_whatever_the_size(kind, rows):
    layer = kind.from_full(torch.eye(64), group=nuvec.Group.single())
    x = torch.full((*rows, 64), 257.0)  # which bfloat16 would round
    with torch.autocast("cpu", torch.bfloat16):
        assert_equal(await layer(x), x)


@KINDS
async def test_a_share_does_not_keep_the_whole_alive(make):
    whole = make(np.ones((64, 4096)))
    async with running(NATIVE, 2) as (group, _):
        assert not np.shares_memory(np.asarray(shard(whole, group=group)), np.asarray(whole))


@KINDS
async def test_a_handler_gets_the_same_kind_on_every_rank(make):
    async def handler(group, x):
        assert_equal(x, make([1, 2], "bfloat16"))
        return await group.all_sum(x)

    async with serving(NATIVE, 3, handler) as served:
        assert_equal(await served.call(make([1, 2], "bfloat16")), make([3, 6], "bfloat16"))


async def test_a_worker_that_lacks_the_library_gets_a_requests_array_as_numpy(monkeypatch):
    monkeypatch.setitem(arrays._LIBRARIES, "mlx", ("not_installed", None))

    async def handler(group, x):
        return await group.all_gather_object([type(x).__name__, x.tolist()])

    async with serving(NATIVE, 2, handler) as served:
        assert await served.call(mlx_array([1])) == [["array", [1]], ["ndarray", [1]]]


@pytest.mark.parametrize(
    ("module", "imported"), [("numpy", []), ("torch", ["torch"]), ("mlx.core", ["mlx"])]
)
def test_neither_library_is_imported_unless_one_of_its_arrays_is_passed(module, imported):
    program = f"""
import asyncio, sys
import {module} as library
from nuvec import serving, sharded, testing

async def handler(group, x):
    return await sharded.ShardedToAllLinear.from_full(library.ones((2, 2)))(x)

async def main(group):
    service = serving.Service(handler)
    if group.rank:
        return await service.work()
    async with service:
        assert (await service.call(library.ones(1))).tolist() == [2, 2]

asyncio.run(testing.run(main, 2))
assert [name for name in ("torch", "mlx") if name in sys.modules] == {imported}
"""
    subprocess.run([sys.executable, "-c", program], check=True)


async def test_a_wider_mlx_bias_leaves_every_rank_the_same_dtype():
    async def body(group):
        layer = ShardedToAllLinear.from_full(mx.ones((2, 4), mx.float16), mx.ones(2), group=group)
        return await layer(mx.ones((1, 2), mx.float16))

    async with running(NATIVE, 2) as ranks:
        for y in await ranks.each(body):
            assert_equal(y, mlx_array([[5, 5]], "float16"))
