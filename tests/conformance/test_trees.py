"""A tree is one call, and gives what its leaves would give one by one."""

import asyncio
import logging
import re
from functools import partial

import numpy as np
import pytest

from nuvec import (
    AbortedError,
    ConcurrencyError,
    GroupTimeoutError,
    MismatchError,
    PeerLostError,
)
from tests.support.clusters import JACCL_MESH, NATIVE, STREAM, running
from tests.support.elements import REDUCIBLE
from tests.support.values import MIB, assert_same, eventually, reduced, sample

LARGE = 70_000  # float32s, which are too many to be packed


def model(make, backwards=False):
    """`make(shape, dtype, seed)` gives each leaf."""
    entries = {
        "mixed": [make((2, 3), dtype, 1) for dtype in REDUCIBLE],
        "odd": (make((), "f4", 2), None, make((0, 2), "f4", 3), {7: make((3, 5), "f4", 4).T}),
        "large": [make(LARGE, "f4", 5), make((300, 300), "f4", 6).T],
        "swapped": make(9, "f4", 7).astype(">f4"),
    }
    return dict(reversed(entries.items())) if backwards else entries


def own(group):
    return model(partial(sample, group.rank), backwards=group.rank == 1)


def assert_equal(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert list(got) == list(expected)
        got, expected = list(got.values()), list(expected.values())
    if isinstance(expected, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_equal(*pair)
    elif expected is not None:
        assert_same(*(x.astype(x.dtype.newbyteorder("=")) for x in (got, expected)))


def several(value=1.0, large=2):
    """A tree of several steps."""
    return {"small": np.full(3, value), "large": [np.full(LARGE, value) for _ in range(large)]}


async def test_every_call_gives_what_it_would_for_each_leaf(transport):
    async def body(group):
        def expected(name):
            return model(partial(reduced, name, 3), backwards=group.rank == 1)

        for name in ("all_sum", "all_max", "all_min"):
            assert_equal(await getattr(group, name)(own(group)), expected(name))
        total, x = expected("all_sum"), own(group)
        assert await group.all_reduce(x, out=x, tag="t") is x
        assert_equal(x, total)
        out = model(partial(sample, 9), backwards=group.rank != 1)
        assert await group.all_sum(own(group), out) is out
        assert_equal(dict(reversed(out.items())), total)
        assert_equal(await group.reduce(own(group), root=1), total if group.rank == 1 else None)
        x = own(group)
        assert await group.reduce(x, "max", 2, out=x) is (x if group.rank == 2 else None)
        assert_equal(x, expected("all_max") if group.rank == 2 else own(group))
        assert_equal(await group.all_reduce(several(3.0 * group.rank), "mean"), several(3.0))

        roots = model(partial(sample, 0), backwards=group.rank == 1)
        assert_equal(await group.broadcast(own(group) if group.rank < 2 else None), roots)
        x = own(group)
        assert await group.broadcast(x if group.rank < 2 else None, out=x) is x
        assert_equal(x, roots)

        counts = {name: each["count"] for name, each in group.stats()["operations"].items()}
        assert [counts[name] for name in ("all_sum", "all_max", "reduce", "broadcast")] == [
            2,
            1,
            2,
            2,
        ]

    await transport.run(body, 3)


async def test_many_small_leaves_tied_leaves_and_split_groups(tcp):
    async def body(group):
        many = [np.full(50_000, group.rank + number, "f4") for number in range(30)]
        first, second = group.all_sum(many), group.all_sum(np.ones(1))
        assert await second == 4
        assert [(x.min(), x.max()) for x in await first] == [(6 + 4 * n,) * 2 for n in range(30)]
        assert_equal(await group.broadcast(many, 1), [x + 1 - group.rank for x in many])

        part = await group.split(group.rank % 2)
        for length in (3, LARGE):
            weights = np.ones(length)
            tied = {"embedding": weights, "head": weights[:]}
            tied = dict(reversed(tied.items())) if part.rank else tied
            result = await part.all_sum(tied)
            assert result["embedding"] is result["head"] and (result["head"] == 2).all()
            await part.all_sum(tied, tied)
            assert (weights == 2).all()
            for call, value in ((part.all_sum, 4), (part.broadcast, 2)):
                out = {key: np.zeros(length) for key in tied}
                await call(out if call == part.broadcast and part.rank else tied, out=out)
                assert all((x == value).all() for x in out.values())
        assert part.stats()["operations"]["all_sum"]["bytes"] == 3 * 8 * (3 + LARGE)

    await tcp.run(body, 4)


async def test_a_large_leaf_is_reduced_where_it_lies(tcp):
    async with running(tcp, 2) as (early, late):
        x, y = [np.ones(MIB)], [np.ones(MIB)]
        call = early.all_sum(x, x)
        x[0][-1] = 5  # The other rank has not come, so the end is still to be read.
        await asyncio.gather(call, late.all_sum(y, y))
        assert y[0][-1] == 6


@pytest.mark.parametrize("wiring", [NATIVE, STREAM, JACCL_MESH], ids=str)
async def test_invariant_sums_have_the_same_bits_in_a_tree(wiring):
    async def body(group):
        rng = np.random.default_rng(group.rank)
        shapes = [(dtype, n) for dtype in ("f4", "f2", "bfloat16") for n in (7, 40_000, 2 * LARGE)]
        tree = [rng.normal(size=length).astype(dtype) for dtype, length in shapes]
        for op in ("sum", "mean"):
            alone = [await group.all_reduce(x, op) for x in tree]
            assert_equal(await group.all_reduce(tree, op), alone)
            assert_equal(await group.reduce(tree, op), None if group.rank else alone)

    await wiring.run(body, 3, invariant=True)


def changed(**entries):
    return {**several(), **entries}


def tied():
    return changed(large=[np.ones(LARGE)] * 2)


# What one rank passes in place of `several()`, and the words that show that.
DIFFERENCES = [
    (lambda: changed(small=np.ones(4)), r"x\['small'\] is float64\[4\]"),
    (lambda: changed(small=np.ones(3, "i8")), r"x\['small'\] is int64\[3\]"),
    (lambda: changed(small=None), r"x\['small'\] is None"),
    (lambda: changed(small=None, large=[np.ones(1)]), r"x\['large'\]\[0\] is float64\[1\]"),
    (lambda: changed(extra=np.ones(1)), r"x\['extra'\] is missing"),
    (lambda: several(large=5), r"x\['large'\]\[2\] is missing"),
    (dict, r"x\['large'\] is missing"),
    (lambda: list(several().values()), "x is a dict"),
    (tied, r"x\['large'\]\[1\] is .*the same array as \['large'\]\[0\]"),
    (lambda: np.ones(3), "of a tree"),
]


@pytest.mark.parametrize("wiring", [NATIVE, STREAM, JACCL_MESH], ids=str)
async def test_trees_that_differ_raise_on_every_rank_and_name_the_leaf(wiring):
    async def body(group):
        for number, (make, words) in enumerate(DIFFERENCES):
            for name in ("all_sum", "reduce", "broadcast"):
                x = make() if group.rank == 2 else several()
                with pytest.raises(MismatchError, match=words):
                    async with group.tagged(f"{name} {number}") as view:
                        await getattr(view, name)(x, out=x)
        with pytest.raises(MismatchError) as caught:
            await group.all_sum(several(large=2 + group.rank), tag="all differ")
        lower, leaf = re.search(r"rank (\d): .*\['large'\]\[(\d)\] is", str(caught.value)).groups()
        assert int(leaf) == 2 + int(lower)  # the first at which the two that are shown differ
        assert_equal(await group.all_sum(several()), several(4.0))
        with pytest.raises(MismatchError, match=r"(?s)operation #1\..*x\['large'\]\[32\]"):
            await group.all_sum(changed(large=[np.ones(2) for _ in range(32 + group.rank)]))

    await wiring.run(body, 4)


@pytest.mark.parametrize("wiring", [NATIVE, STREAM], ids=str)
async def test_the_leaf_is_named_in_a_tree_of_any_length(wiring):
    """A short one is a single transfer, and only the start of a long one travels with the call."""

    async def body(group):
        for count in (1, 2, *range(14, 19), 200):
            x = [np.ones(2) for _ in range(count)]
            assert_equal(await group.all_sum(x), [np.full(2, 3.0)] * count)
            others = {"missing": [*x, np.ones(2)], "int8": [*x[:-1], np.ones(2, "i1")]}
            for words, other in others.items():
                with pytest.raises(MismatchError, match=rf"x\[{len(other) - 1}\] is {words}"):
                    await group.all_sum(other if group.rank else x, tag=f"{count} {words}")
        with pytest.raises(MismatchError, match="of a tree that starts"):
            await group.all_sum({"a" * 500 * group.rank: np.ones(2)})

    await wiring.run(body, 3)


async def test_a_tree_uses_one_number_and_belongs_to_one_task(tcp):
    async def refused_on_one_rank(group):
        await group.all_sum(several())
        if group.rank:
            with pytest.raises(TypeError):
                group.all_sum([1.0])
        with pytest.raises(MismatchError, match=r"(?s)call #1.*call #2"):
            await group.all_sum(several())

    async def overlapping(group):
        async def request():
            return await group.all_sum(several())

        outcomes = await asyncio.gather(request(), request(), return_exceptions=True)
        assert [type(outcome) for outcome in outcomes] == [ConcurrencyError] * 2

    await tcp.run(refused_on_one_rank, 2)
    await tcp.run(overlapping, 2)


@pytest.mark.every_loop
async def test_a_cancel_a_timeout_an_abort_and_a_departure_take_the_whole_tree(tcp):
    async with running(tcp, 2) as ranks:
        zero, one = ranks
        for name, value in (("all_sum", 2.0), ("broadcast", 1.0)):
            x = changed(many=[np.ones(30_000) for _ in range(12)])
            expected = {**several(value), "many": [leaf * value for leaf in x["many"]]}
            theirs = changed(many=[leaf.copy() for leaf in x["many"]])
            task = asyncio.ensure_future(getattr(zero, name)(x, out=x))
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            leaves = [x["small"], *x["large"], *x["many"]]
            for leaf in leaves:
                leaf[:] = -1
            assert_equal(await getattr(one, name)(theirs), expected)
            await ranks.each(lambda group: group.barrier())
            assert all((leaf == -1).all() for leaf in leaves)

        with pytest.raises(GroupTimeoutError, match="rank 1"):
            async with zero.tagged("t") as view:
                await view.all_sum(several(large=4), timeout=0.01)
        with pytest.raises(AbortedError):
            async with one.tagged("t") as view:
                await view.all_sum(several(large=4))

        async def again(group):
            async with group.tagged("t") as view:
                assert_equal(await view.all_sum(several()), several(2.0))

        await ranks.each(again)

        one.all_sum(several()).close()
        leaving = asyncio.ensure_future(one.aclose())
        await eventually(lambda: not zero.health())
        assert_equal(await zero.all_sum(several()), several(2.0))
        with pytest.raises(PeerLostError, match="left"):
            await zero.all_sum(several())
        await leaving


async def test_a_late_tree_is_logged_once_and_its_timeout_fails_the_group(caplog):
    async with running(NATIVE, 2, timeout=0.5) as (zero, one):
        with caplog.at_level(logging.WARNING, "nuvec"):
            call = zero.all_sum(several(large=4))
            await eventually(lambda: "has waited" in caplog.text)
            await asyncio.gather(one.all_sum(several(large=4)), asyncio.ensure_future(call))
        assert caplog.text.count("has waited") == 1
        with pytest.raises(GroupTimeoutError, match=r"all_sum #1 \(of a tree\)"):
            await zero.all_sum(several(), timeout=0.01)
        await one.wait_failed()
