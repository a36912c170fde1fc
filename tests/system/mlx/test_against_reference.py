"""Seeded programs give the same bits and errors in `mx.distributed` as on the stream engine."""

import asyncio
import hashlib
import random

import mlx.core as mx
import numpy as np
import pytest

import nuvec
from nuvec.arrays import dtypes
from tests.support import mlx_jobs
from tests.support.clusters import STREAM

SIZE = 3
CALLS = ["all_sum", "all_sum", "all_max", "all_min", "all_gather", "sum_scatter", "message"]
DTYPES = ["float32", "float16", "bfloat16", "float64", "complex64", "int8", "uint32", "int64"]


def program_of(seed, ending):
    """Each call: its name, dtype, a length for each rank, group, and whether to evaluate now."""
    draws, calls = random.Random(seed), []
    for _ in range(150):
        length = (
            SIZE * 2 * draws.choice([1, 64, draws.randrange(1, 999), draws.randrange(1, 30_000)])
        )
        group = draws.choice(["world", "world", "part"])
        call = [draws.choice(CALLS), draws.choice(DTYPES), [length] * SIZE, group]
        calls += [[*call, draws.random() < 0.4] for _ in range(draws.choice([1, 1, 3]))]
    lengths = {"mismatch": [6, 12, 6], "departure": [6, 6, None]}[ending]
    return [*calls, ["all_gather", "int8", [1] * SIZE, "world", True]], lengths


def on_mlx(world, calls, last_lengths):
    import hashlib

    import ml_dtypes  # noqa: F401  NumPy then knows "bfloat16".

    groups = {"world": world, "part": world.split(world.rank() % 2, -1)}
    results = []
    for number, (name, dtype, lengths, where, is_evaluated) in enumerate(calls):
        group, rng = groups[where], np.random.default_rng([number, world.rank()])
        values = np.abs(rng.normal(0, 30, lengths[world.rank()])).astype(dtype)
        x = mx.array(values.view(np.uint8)).view(getattr(mx, dtype))
        rank, size = group.rank(), group.size()
        if name != "message":
            x = getattr(mx.distributed, name)(x, group=group)
        elif size > 1 and rank == number % size:
            x = mx.distributed.send(x, (rank + 1) % size, group=group)
        elif size > 1 and rank == (number + 1) % size:
            x = mx.distributed.recv_like(x, number % size, group=group)
        (mx.eval if is_evaluated else mx.async_eval)(x)
        results.append(x)
    seen = [hashlib.blake2s(np.array(x.view(mx.uint8))).hexdigest() for x in results]
    if length := last_lengths[world.rank()]:
        try:
            mx.eval(mx.distributed.all_sum(mx.ones(length)))
        except RuntimeError as error:
            seen.append(str(error).partition(":")[0])
    return seen


async def on_the_reference(world, calls, last_lengths, all_are_through):
    groups = {"world": world, "part": await world.split(world.rank % 2)}
    seen = []
    for number, (name, dtype, lengths, where, _) in enumerate(calls):
        group, rng = groups[where], np.random.default_rng([number, world.rank])
        x = np.abs(rng.normal(0, 30, lengths[world.rank])).astype(dtypes.named(dtype))
        rank, size = group.rank, group.size
        if name == "sum_scatter":  # MLX's is a part of the whole sum.
            x = np.split(await group.all_sum(x), size)[rank]
        elif name != "message":
            x = await getattr(group, name)(x)
        elif size > 1 and rank == number % size:
            await group.send(x, (rank + 1) % size)
        elif size > 1 and rank == (number + 1) % size:
            x = await group.recv_like(x, number % size)
        seen.append(hashlib.blake2s(x.tobytes()).hexdigest())
    await all_are_through.wait()
    if length := last_lengths[world.rank]:
        with pytest.raises(nuvec.NuvecError) as caught:
            await world.all_sum(np.ones(length, np.float32))
        seen.append(f"nuvec.{caught.type.__name__}")
    await world.aclose()
    return seen


@pytest.mark.parametrize(("seed", "ending"), [(0, "mismatch"), (1, "departure")])
async def test_a_seeded_program_ends_alike_in_mlx_and_on_the_reference(tmp_path, seed, ending):
    program, barrier = program_of(seed, ending), asyncio.Barrier(SIZE)
    with STREAM.job(SIZE) as job:
        groups = await job.form()
        expected = await asyncio.gather(*(on_the_reference(g, *program, barrier) for g in groups))
    for rank, seen in enumerate(mlx_jobs.run(tmp_path, SIZE, on_mlx, *program)):
        assert isinstance(seen, list), seen
        for call, ours, theirs in zip([*program[0], ending], seen, expected[rank], strict=False):
            assert ours == theirs, f"rank {rank}: {call}"
        assert len(seen) == len(expected[rank])
