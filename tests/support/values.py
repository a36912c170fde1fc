"""Seeded arrays, and what NumPy makes of them."""

import asyncio
import functools
import time

import numpy as np

MIB = 1 << 20
COMPLEX = [np.dtype(np.complex64), np.dtype(np.complex128)]
UFUNCS = {"all_sum": np.add, "all_max": np.maximum, "all_min": np.minimum}


def sample(rank, shape, dtype=np.float32, seed=0):
    """Sums of these are exact in any order: integers wrap, and floats are small and whole."""
    dtype, rng = np.dtype(dtype), np.random.default_rng([seed, rank])
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    small = rng.integers(1, 8, shape, np.int8)
    if dtype.kind == "b":
        return np.asarray(small > 5)
    return np.asarray(small * (1 - 2j) if dtype.kind == "c" else small * 2 - 7).astype(dtype)


def reduced(name, size, shape, dtype=np.float32, seed=0):
    parts = [sample(rank, shape, dtype, seed) for rank in range(size)]
    return np.asarray(functools.reduce(UFUNCS[name], parts))


def assert_same(actual, expected):
    assert type(actual) is np.ndarray
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    same = actual.tobytes() == expected.tobytes()  # kept from pytest, which would diff megabytes
    assert same, f"{np.count_nonzero(actual != expected)} of {actual.size} elements differ"


async def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.002)
