"""The native engine reuses the memory of freed results, and keeps only so much of it."""

import os
import subprocess
import sys

import numpy as np

from nuvec.config import thresholds
from tests.support.clusters import NATIVE, running
from tests.support.values import MIB, eventually

_LARGE = 40 * MIB  # blocks of this size go back to the system once the pool lets go


def resident():
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])) * 1024


async def test_a_result_is_reused_only_once_nothing_refers_to_it():
    async with running(NATIVE, 2) as ranks:

        async def sums(value):
            return await ranks.each(lambda group: group.all_sum(np.full(MIB // 8, value)))

        views = [total[:4] for total in await sums(1)]
        first = {view.ctypes.data for view in views}
        second = await sums(2)
        assert first.isdisjoint(total.ctypes.data for total in second)
        assert all((view == 2).all() for view in views)
        del views
        await ranks.each(lambda group: group.barrier())
        assert {total.ctypes.data for total in await sums(3)} == first


async def test_a_result_outlives_its_group():
    async with running(NATIVE, 2) as ranks:
        totals = await ranks.each(lambda group: group.all_sum(np.ones(MIB // 8)))
    del ranks
    assert all((total == 2).all() for total in totals)


async def test_pooled_memory_is_bounded_and_given_back_in_time(monkeypatch):
    monkeypatch.setattr(thresholds, "POOL_TOTAL_BYTES", _LARGE)
    monkeypatch.setattr(thresholds, "POOL_SECONDS", 1.0)
    x = np.ones(_LARGE, np.uint8)
    async with running(NATIVE, 2, timeout=4) as ranks:
        await ranks.each(lambda group: group.all_sum(x[:MIB]))
        before = resident()
        totals = [await ranks.each(lambda group: group.all_sum(x)) for _ in range(3)]
        await ranks.each(lambda group: group.barrier())
        assert resident() - before > 5 * _LARGE
        del totals
        assert resident() - before < 3 * _LARGE  # one for each rank
        await eventually(lambda: resident() - before < _LARGE)


def test_pooled_memory_is_given_back_even_where_free_keeps_large_blocks():
    like_macos = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=0x7fffffff"
    test = f"{__file__}::{test_pooled_memory_is_bounded_and_given_back_in_time.__name__}"
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", test],
        env={**os.environ, "GLIBC_TUNABLES": like_macos},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout
