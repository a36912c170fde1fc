import asyncio
import threading

import numpy as np
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

import nuvec
from nuvec import sharded
from nuvec.api import backends
from nuvec.sharded import AllToShardedLinear, ShardedToAllLinear, shard, shares
from tests.support.clusters import NATIVE, running
from tests.support.elements import BFLOAT16
from tests.support.values import assert_same, sample
from tests.support.variables import Variables

LAYERS = pytest.mark.parametrize("kind", [AllToShardedLinear, ShardedToAllLinear])
LARGE = 2048  # rows, so that the product goes to a thread


@pytest.fixture
def own_cache():
    token = backends.scope.set(backends.Cache())
    yield
    backends.scope.reset(token)


@pytest.fixture
def gate(monkeypatch):
    """Products in other threads wait for it. One on the loop's thread is let through."""
    opened, product = threading.Event(), sharded._Linear._product

    def gated(*arguments):
        assert threading.current_thread() is threading.main_thread() or opened.wait(30)
        return product(*arguments)

    monkeypatch.setattr(sharded._Linear, "_product", gated)
    yield opened
    opened.set()


async def test_a_share_is_a_copy_of_this_ranks_part_of_each_segment():
    x = np.arange(24).reshape(2, 12)
    async with running(NATIVE, 2) as (zero, one):
        assert_same(shard(x, group=one), x[1:])
        assert_same(shard(x, -1, group=zero), x[:, :6])
        assert_same(shard(x, 1, group=one, segments=3), x[:, [2, 3, 6, 7, 10, 11]])
        assert shard(x[:0], group=one).shape == (0, 12)
        assert shard(x, group=one).base is None


async def test_a_size_that_does_not_divide_says_which_and_by_what():
    async with running(NATIVE, 2) as (group, _):
        with pytest.raises(ValueError, match=r"axis 1 of the weight .* size 3, .* by 2 ranks"):
            ShardedToAllLinear.from_full(np.ones((4, 3)), group=group)
        with pytest.raises(ValueError, match=r"axis 0 .* size 8, .* by 6 \(3 segments times 2 r"):
            AllToShardedLinear.from_full(np.ones((8, 3)), group=group, segments=3)


@pytest.mark.parametrize(
    ("length", "size", "options", "lengths"),
    [
        (12, 5, {}, [3, 3, 2, 2, 2]),
        (768, 5, {"unit": 64}, [192, 192, 128, 128, 128]),
        (768, 2, {"unit": 64, "weights": (2, 1)}, [512, 256]),
        (10, 3, {"weights": np.array([16, 24, 36]) << 30}, [2, 3, 5]),
        (6, 2, {"weights": [1, 3]}, [2, 4]),
        (6, 2, {"weights": [0.3, 0.1]}, [5, 1]),
        (3, 2, {"weights": [np.float32(4), 1e0]}, [2, 1]),
        (2**60 + 1, 2, {}, [2**59 + 1, 2**59]),
    ],
)
def test_shares_go_by_largest_remainder_and_ties_to_the_lower_rank(length, size, options, lengths):
    assert [len(share) for share in shares(length, size, **options)] == lengths


@given(st.lists(st.floats(1, 10), min_size=1, max_size=8), st.integers(80, 200), st.integers(1, 5))
def test_shares_cover_the_length_in_order_within_a_unit_of_their_proportion(weights, units, unit):
    found = shares(units * unit, len(weights), unit=unit, weights=weights)
    assert [n for share in found for n in share] == list(range(units * unit))
    for share, weight in zip(found, weights, strict=True):
        assert len(share) % unit == 0
        assert abs(len(share) // unit - units * weight / sum(weights)) < 1


@pytest.mark.parametrize(
    ("length", "size", "options", "error", "message"),
    [
        (128, 3, {"unit": 64}, ValueError, "rank 2 of 3 .* empty share of 2 units of 64.* fewer"),
        (4, 2, {"weights": [1, 100]}, ValueError, "rank 0 of 2 .* empty .* more weight"),
        (0, 1, {}, ValueError, "empty"),
        (100, 2, {"unit": 64}, ValueError, "100 is not a multiple of unit=64"),
        (-4, 2, {}, ValueError, "length must be at least 0"),
        (4, 0, {}, ValueError, "size must be at least 1"),
        (4, 2, {"unit": 0}, ValueError, "unit must be at least 1"),
        (4, 2, {"unit": 2.0}, TypeError, "unit must be an integer"),
        (4, 2, {"weights": []}, ValueError, "each of 2 ranks, not 0"),
        (4, 2, {"weights": 64}, TypeError, "list of numbers, not int"),
        (4, 2, {"weights": {1: 8, 2: 8}}, TypeError, "list of numbers, not dict"),
        (4, 2, {"weights": [1, "2"]}, TypeError, r"weights\[1\] must be a number"),
        *(
            (4, 2, {"weights": [1, bad]}, ValueError, r"weights\[1\] must be positive and finite")
            for bad in (0, -1, np.nan, np.inf)
        ),
    ],
)
def test_shares_that_cannot_be_made_say_why(length, size, options, error, message):
    with pytest.raises(error, match=message):
        shares(length, size, **options)


async def test_an_uneven_share_has_this_ranks_units_of_each_segment():
    x = np.arange(24).reshape(2, 12)
    async with running(NATIVE, 2) as (zero, one):
        assert_same(shard(x, 1, group=zero, segments=2, unit=2), x[:, [0, 1, 2, 3, 6, 7, 8, 9]])
        assert_same(shard(x, 1, group=one, segments=2, unit=2), x[:, [4, 5, 10, 11]])
        assert_same(shard(x, -1, group=one, weights=[1, 3]), x[:, 3:])
        for options, message in [
            ({"segments": 5, "unit": 1}, "size 12, which does not divide by 5 segments"),
            ({"segments": 3, "unit": 3}, "size 12, in 3 segments: a length of 4 is not a multiple"),
            ({"unit": 12}, "axis 1 of an array .*: rank 1 of 2 would get an empty share"),
            ({"unit": 0}, "unit must be at least 1"),
        ]:
            with pytest.raises(ValueError, match=message):
                shard(x, 1, group=zero, **options)


@pytest.mark.parametrize(("weights", "heads"), [(None, [3, 3, 2, 2, 2]), ([2, 1], [8, 4])])
async def test_uneven_layers_keep_each_heads_q_k_and_v_together(tcp, weights, heads):
    qkv, qkv_bias = sample(0, (3 * 48, 16), "f8"), sample(1, 3 * 48, "f8")
    merge, merge_bias, x = sample(2, (16, 48), "f8"), sample(3, 16, "f8"), sample(4, (5, 16), "f8")

    def attend(joined):
        q, k, v = joined.reshape(5, 3, -1, 4).swapaxes(0, 1)
        return ((q * k).sum(-1, keepdims=True) * v).reshape(5, -1)

    async def body(group):
        by_head = {"group": group, "unit": 4, "weights": weights}
        first = AllToShardedLinear.from_full(qkv, qkv_bias, segments=3, **by_head)
        second = ShardedToAllLinear.from_full(merge, merge_bias, **by_head)
        assert second.weight.shape == (16, 4 * heads[group.rank])
        return await second(attend(await first(x)))

    async with running(tcp, len(heads)) as ranks:
        for y in await ranks.each(body):
            assert_same(y, attend(x @ qkv.T + qkv_bias) @ merge.T + merge_bias)


async def test_a_share_that_needs_a_thread_sums_with_one_that_does_not(tcp):
    async def body(group):
        layer = ShardedToAllLinear.from_full(np.ones((64, 65)), group=group, weights=[1, 64])
        return await layer(np.ones((LARGE, layer.weight.shape[1])))

    async with running(tcp, 2) as ranks:
        assert all((y == 65).all() for y in await ranks.each(body))


@LAYERS
def test_wrong_arguments_are_refused_at_the_call(kind):
    group, weight = nuvec.Group.single(), np.ones((2, 3), "f4")
    layer = kind.from_full(weight, group=group)
    for call, error, message in [
        (lambda: shard(weight, 2, group=group), ValueError, "no axis 2"),
        (lambda: shard([1], group=group), TypeError, "not list"),
        (lambda: kind.from_full(weight, group=group, segments=0), ValueError, "segments"),
        (lambda: kind.from_full(weight[0], group=group), ValueError, r"\(out, in\)"),
        (lambda: kind.from_full(weight, np.ones(3), group=group), ValueError, "weight.T"),
        (lambda: kind.from_full(weight, np.ones(2, "c8"), group=group), TypeError, "complex64"),
        (lambda: layer(np.ones(2)), ValueError, "must be 3 long"),
        (lambda: layer(np.ones(3), tag=1.5), TypeError, "tag"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("leading", [(), (2, 5), (0,), (LARGE,)])
async def test_a_pair_of_layers_gives_the_whole_product_with_each_bias_once(tcp, size, leading):
    up, up_bias = sample(0, (144, 64), "f8"), sample(1, 144, "f8")
    down, down_bias = sample(2, (64, 144), "f8"), sample(3, 64, "f8")
    x = sample(4, (*leading, 64))

    async def body(group):
        first = AllToShardedLinear.from_full(up, up_bias, group=group, segments=2)
        second = ShardedToAllLinear.from_full(down, down_bias, group=group, segments=2)
        assert (first.weight.shape, second.weight.shape) == ((144 // size, 64), (64, 144 // size))
        return await second(np.maximum(await first(x), 0))

    async with running(tcp, size) as ranks:
        for y in await ranks.each(body):
            assert_same(y, np.maximum(x @ up.T + up_bias, 0) @ down.T + down_bias)


@LAYERS
@pytest.mark.parametrize("dtype", [np.dtype("f2"), BFLOAT16, np.dtype("i4")], ids=str)
@pytest.mark.parametrize("rows", [1, LARGE])
async def test_the_result_keeps_the_dtype(kind, dtype, rows):
    layer = kind.from_full(np.ones((16, 8), dtype), np.ones(16, dtype), group=nuvec.Group.single())
    assert_same(await layer(np.ones((rows, 8), dtype)), np.full((rows, 16), 9, dtype))


@LAYERS
async def test_the_loop_runs_during_a_large_product(kind, gate):
    layer = kind.from_full(np.ones((64, 64)), group=nuvec.Group.single())
    product = asyncio.ensure_future(layer(np.ones((LARGE, 64))))
    await asyncio.sleep(0.01)
    assert not product.done()
    gate.set()
    assert (await product == 64).all()


@LAYERS
def test_layers_run_under_trio(kind):
    async def main():
        layer = kind.from_full(np.ones((64, 64)), group=nuvec.Group.single())
        return [await layer(np.ones((rows, 64))) for rows in (1, LARGE)]

    assert all((y == 64).all() for y in trio.run(main))


async def test_a_layer_takes_its_place_at_the_call_however_long_its_product_takes(tcp, gate):
    async def body(group):
        layer = ShardedToAllLinear.from_full(np.ones((64, 128)), group=group)
        first, second = layer(np.ones((LARGE, 64))), group.all_sum(np.ones((LARGE, 64)))
        gate.set()
        if group.rank:
            return [await second, await first][::-1]
        return await asyncio.gather(first, second)

    async with running(tcp, 2) as ranks:
        for product, total in await ranks.each(body):
            assert (product == 128).all() and (total == 2).all()


async def test_a_cancelled_layer_completes_for_the_others_with_the_input_as_it_was(tcp, gate):
    async with running(tcp, 2) as ranks:
        zero, one = (ShardedToAllLinear.from_full(np.ones((64, 128)), group=g) for g in ranks)
        x = np.ones((LARGE, 64))
        cancelled = asyncio.create_task(zero(x))
        cancelled.cancel()
        await asyncio.wait([cancelled])
        x[:] = 1000
        gate.set()
        assert (await one(np.ones((LARGE, 64))) == 128).all()


async def test_tagged_layers_match_in_any_order(tcp):
    async def body(group):
        layer = ShardedToAllLinear.from_full(np.ones((1, 2)), group=group)
        calls = {n: layer(np.full(1, n), tag=n) for n in range(8)[:: -1 if group.rank else 1]}
        return [(await calls[n]).item() for n in range(8)]

    async with running(tcp, 2) as ranks:
        assert await ranks.each(body) == [list(range(0, 16, 2))] * 2


async def test_an_input_refused_on_one_rank_shows_as_a_mismatch():
    async def body(group):
        layer = ShardedToAllLinear.from_full(np.ones((1, 2)), group=group)
        if group.rank:
            with pytest.raises(ValueError, match="last axis"):
                layer(np.ones(5))
        await layer(np.ones(1))

    async with running(NATIVE, 2) as ranks:
        assert [type(e) for e in await ranks.outcomes(body)] == [nuvec.MismatchError] * 2


@LAYERS
async def test_one_ranks_part_never_passes_for_the_whole(kind, own_cache, monkeypatch, tmp_path):
    variables, weight, x = Variables(monkeypatch, tmp_path), np.ones((2, 2)), np.ones(2)
    layer = kind.from_full(weight)
    assert_same(await layer(x), 2 * x)

    variables(MLX_HOSTFILE=[["127.0.0.1:1"], ["127.0.0.1:2"]], MLX_RANK=0)
    refused = layer(x)
    with pytest.raises(nuvec.ConfigError, match="one rank of several"):
        await refused
    for make in (shard, kind.from_full):
        with pytest.raises(nuvec.ConfigError, match="one rank of several"):
            make(weight)

    async with running(NATIVE, 2) as (group, _):
        nuvec.set_default_group(group)
        with pytest.raises(ValueError, match=r"share of rank 0 of 1, .* now rank 0 of 2"):
            layer(x)


@pytest.mark.parametrize("others", [{"weights": [1, 2]}, {"unit": 3}, {}], ids=str)
async def test_ranks_that_split_a_weight_differently_get_no_sum(others):
    async def body(group):
        split = others if group.rank else {"weights": [2, 1]}
        layer = ShardedToAllLinear.from_full(np.ones((1, 6)), group=group, **split)
        with pytest.raises(nuvec.MismatchError, match=r"all_sum counts=\[4, 2\]"):
            await layer(np.ones(layer.weight.shape[1]))

    async with running(NATIVE, 2) as ranks:
        await ranks.each(body)


@pytest.mark.parametrize(
    "splits", [({"weights": [2, 1]}, {"unit": 2}), ({"weights": [5, 5]}, {})], ids=str
)
async def test_ranks_may_come_to_the_same_shares_by_different_arguments(splits):
    async def body(group):
        layer = ShardedToAllLinear.from_full(
            np.arange(6.0)[None], group=group, **splits[group.rank]
        )
        return [(await layer(np.ones(layer.weight.shape[1]))).item() for _ in range(3)]

    async with running(NATIVE, 2) as ranks:
        assert await ranks.each(body) == [[15] * 3] * 2
