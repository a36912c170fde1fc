"""Every transport gives the right values, and the same bits."""

import json

import ml_dtypes
import numpy as np
import pytest

from tests.support.clusters import MIXED, NATIVE, STREAM, running
from tests.support.elements import BFLOAT16, ELEMENTS, REDUCIBLE
from tests.support.values import COMPLEX, MIB, UFUNCS, assert_same, reduced, sample

FLOATS = [np.dtype("f2"), BFLOAT16, np.dtype("f4"), np.dtype("f8")]
MOVED_ONLY = [np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.int4), np.dtype(np.longdouble)]


async def check_every_collective(group, shape, dtype=np.float32):
    rank, size = group.rank, group.size
    parts = [sample(each, shape, dtype) for each in range(size)]
    x = parts[rank].copy()
    assert_same(await group.all_sum(x), reduced("all_sum", size, shape, dtype))
    assert_same(await group.all_gather(x), np.concatenate(parts))
    assert_same(await group.broadcast(x if rank == size - 1 else None, size - 1), parts[-1])
    assert_same(await group.broadcast(x), parts[0])
    for got, part in zip(await group.all_gather_list(x[rank:]), enumerate(parts), strict=True):
        assert_same(got, part[1][part[0] :])
    assert_same(x, parts[rank])

    wide = [sample(each, (size * 2, shape[0] // size), dtype) for each in range(size)]
    mine = slice(2 * rank, 2 * rank + 2)
    assert_same(await group.sum_scatter(wide[rank]), np.add.reduce(wide, dtype=dtype)[mine])
    assert_same(await group.all_to_all(wide[rank]), np.concatenate([each[mine] for each in wide]))
    assert await group.barrier() is None


@pytest.mark.every_loop
@pytest.mark.parametrize("size", [1, 2, 3, 4])
async def test_every_collective_is_right_at_every_length(transport, size):
    async with running(transport, size) as ranks:
        for shape in [(0,), (1,), (7, 3), (5, 0), (70_001,), (MIB // 4 + 3,)]:
            await ranks.each(lambda group, shape=shape: check_every_collective(group, shape))
        assert [group.rank for group in ranks] == list(range(size))
        assert all(group.size == size and group.health() for group in ranks)


@pytest.mark.parametrize("size", [7, 16])
async def test_many_ranks(size):
    async with running(MIXED, size) as ranks:
        for shape in [(3,), (20_000,)]:
            await ranks.each(lambda group, shape=shape: check_every_collective(group, shape, "i4"))


@pytest.mark.parametrize("size", [2, 4])
async def test_a_large_sum_in_place(transport, size):
    count = 2 * MIB + 1

    async def body(group):
        x = sample(group.rank, count, "i4")
        assert await group.all_sum(x, out=x) is x
        return x

    expected = reduced("all_sum", size, count, "i4")
    for result in await transport.run(body, size):
        assert_same(result, expected)


@pytest.mark.parametrize("count", [33, 140_001])
async def test_every_dtype_reduces_as_numpy_does(transport, count):
    async with running(transport, 3) as ranks:
        for dtype in REDUCIBLE:
            for name in ["all_sum"] if dtype in COMPLEX or count > 33 else UFUNCS:
                calls = [getattr(g, name)(sample(g.rank, count, dtype)) for g in ranks]
                expected = reduced(name, 3, count, dtype)
                for call in calls:
                    assert_same(await call, expected)


async def test_any_numeric_dtype_can_be_moved(tcp):
    async def body(group):
        for dtype in [*REDUCIBLE, *MOVED_ONLY]:
            x = np.arange(6).reshape(2, 3).astype(dtype)
            assert_same(await group.all_gather(x), np.concatenate([x, x]).view(dtype))
            await group.send(x, 1 - group.rank)
            for got in (await group.broadcast(x), await group.recv_array(1 - group.rank)):
                assert got.dtype == dtype and (got == x).all()

    await tcp.run(body, 2)


def awkward_floats(rank, count, dtype):
    """Random bits, so NaNs with payloads and subnormals too, and many zeros of either sign."""
    rng = np.random.default_rng(rank)
    x = rng.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype)
    x[::3] = rng.choice([0.0, -0.0, np.inf, -np.inf, -np.nan], len(x[::3])).astype(dtype)
    return x


@pytest.mark.parametrize("size", [1, 2, 4])
async def test_every_rank_and_engine_gives_the_same_bits(size):
    async def body(group):
        results = [
            await getattr(group, name)(awkward_floats(group.rank, count, dtype))
            for dtype in FLOATS
            for name in UFUNCS
            for count in (501, 70_001)
        ]
        for result in results:
            with np.errstate(invalid="ignore"):
                nans = result[np.isnan(result)]
            assert len(nans) and nans.tobytes() == np.full(len(nans), np.nan, nans.dtype).tobytes()
        return hash(b"".join(result.tobytes() for result in results))

    seen = set()
    for transport in (NATIVE, STREAM, MIXED):
        seen.update(await transport.run(body, size))
    assert len(seen) == 1


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
async def test_a_nan_wins_and_minus_zero_is_below_zero(tcp, dtype):
    async def body(group):
        x = np.array([1, 1, 1, 0, 0, 0], dtype)
        x[group.rank], x[3 + group.rank] = np.nan, -0.0
        assert_same(await group.all_max(x), np.array([np.nan] * 3 + [0.0] * 3, dtype))
        assert_same(await group.all_min(x), np.array([np.nan] * 3 + [-0.0] * 3, dtype))

    await tcp.run(body, 3)


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def unaligned(x):
    moved = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    moved[...] = x
    return moved


LAYOUTS = {
    "fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "unaligned": unaligned,
}


@pytest.mark.parametrize("layout", [*LAYOUTS.values(), read_only], ids=[*LAYOUTS, "read-only"])
@pytest.mark.parametrize("shape", [(4, 5), (600, 301)])
async def test_a_layout_on_one_rank_gives_what_its_copy_would(tcp, layout, shape):
    async def body(group):
        x = sample(group.rank, shape)
        given = layout(x) if group.rank else x
        for _ in range(2):  # the second time, the plan is cached
            assert_same(await group.all_sum(given), reduced("all_sum", 2, shape))
        assert_same(await group.broadcast(given, root=1), sample(1, shape))
        await group.send(given, 1 - group.rank)
        assert_same(await group.recv_like(given, 1 - group.rank), sample(1 - group.rank, shape))

    await tcp.run(body, 2)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("shape", [(4, 5), (600, 301)])
async def test_out_may_have_any_layout(tcp, layout, shape):
    async def body(group):
        x, out = sample(group.rank, shape), layout(np.zeros(shape, "f4"))
        assert await group.all_sum(x, out) is out
        assert (out == reduced("all_sum", 2, shape)).all()
        x = layout(x)
        assert await group.all_max(x, out=x) is x
        assert (x == reduced("all_max", 2, shape)).all()

    await tcp.run(body, 2)


@pytest.mark.parametrize("count", [6, 300_000])
async def test_out_may_overlap_the_input(tcp, count):
    async def body(group):
        memory = np.zeros(3 * count, "f4")
        mine = memory[group.rank * count :][:count]
        for _ in range(2):
            mine[:] = sample(group.rank, count)
            await group.all_gather(mine, out=memory)
            assert_same(memory, np.concatenate([sample(rank, count) for rank in range(3)]))
            memory[:count] = sample(group.rank, count)
            shifted = await group.all_sum(memory[:count], out=memory[1 : count + 1])
            assert_same(shifted, reduced("all_sum", 3, count))

    await tcp.run(body, 3)


@pytest.mark.parametrize("size", [1, 3])
async def test_zero_dimensions_and_scalars(tcp, size):
    async def body(group):
        for x in (np.array(group.rank, "i2"), np.int16(group.rank)):
            assert_same(await group.all_max(x), np.array(size - 1, "i2"))
            assert_same(await group.all_gather(x), np.arange(size, dtype="i2"))
            assert_same(await group.broadcast(x, size - 1), np.array(size - 1, "i2"))

    await tcp.run(body, size)


@pytest.mark.parametrize("size", [1, 2])
async def test_a_result_is_writable_and_never_aliases_its_input(tcp, size):
    async def body(group):
        x = np.ones(2 * size, ELEMENTS[-1])
        names = [*UFUNCS, "all_gather", "sum_scatter", "all_to_all", "broadcast"]
        results = [await getattr(group, name)(x) for name in names]
        for result in results + await group.all_gather_list(x):
            assert result.flags.writeable and not np.shares_memory(result, x)

    await tcp.run(body, size)


@pytest.mark.parametrize("size", [1, 3])
async def test_objects_arrive_as_decoded_copies_on_every_rank(transport, size):
    sent = {"tokens": (1, np.int64(2)), "p": np.float32(0.5), "raw": b"\0" * 300_000, 3: None}

    async def body(group):
        got = await group.broadcast_object(sent if group.rank == size - 1 else object(), size - 1)
        assert got == {**sent, "tokens": [1, 2]} and type(got["p"]) is float
        everyone = await group.all_gather_object(["é"] * group.rank)
        assert everyone == [["é"] * rank for rank in range(size)]

    await transport.run(body, size)


async def test_stats_are_plain_totals(transport):
    async with running(transport, 3) as ranks:
        for _ in range(2):
            await ranks.each(lambda group: group.all_sum(np.ones(MIB // 2, "i2")))
        stats = ranks[0].stats()
    assert json.loads(json.dumps(stats))["operations"] == stats["operations"]
    sums = stats["operations"]["all_sum"]
    assert (sums["count"], sums["bytes"]) == (2, 2 * MIB) and sums["wait_seconds"] > 0
    assert set(stats["links"]) == {1, 2}
    for link in stats["links"].values():
        for direction in ("bytes_sent", "bytes_received"):
            assert link[direction] == pytest.approx(2 * MIB * 2 / 3, rel=0.01)
