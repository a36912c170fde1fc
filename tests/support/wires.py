"""Keeping a job of real processes busy while its wires are struck, and watching them."""

import asyncio
import itertools
import time

import numpy as np

import nuvec
from tests.support.processes import PATIENCE

# Each has a plan of its own. In place, they write over what they have sent.
SIZES = (1 << 10, 96 << 10, 1 << 20, 3 << 20)


class Traffic:
    """While it lasts, the ranks sum and check. `longest` is then the longest call, in seconds."""

    def __init__(self, job, sizes=SIZES):
        self._job, self._sizes = job, sizes

    async def __aenter__(self):
        await self._job.run(_begin, self._sizes)
        await self.goes_on()
        return self

    async def __aexit__(self, kind, *_):
        if kind is None:
            self.longest = max(await self._job.run(_end))

    async def goes_on(self):
        """Wait until each size has been summed anew."""
        await self._job.run(_wait_for_sums, len(self._sizes) + 1)


async def until_wires(job, states, ranks=(0, 1)):
    """Wait until the wires between two ranks are in these states, at both ends."""
    for rank, peer in (ranks, ranks[::-1]):
        deadline = time.monotonic() + PATIENCE
        while (seen := [w["state"] for w in await job[rank].run(wires_to, peer)]) != states:
            assert time.monotonic() < deadline, seen
            await asyncio.sleep(0.02)


# For a rank to run


def wires_to(peer):
    return nuvec.default_group().stats()["links"][peer]["wires"]


class _Sums:
    task, count, is_ending = None, 0, False


async def _begin(sizes):
    _Sums.is_ending, _Sums.task = False, asyncio.create_task(_sum_until_told(sizes))


async def _sum_until_told(sizes):
    group, longest = nuvec.default_group(), 0.0
    for size in itertools.cycle(sizes):
        ramp = np.arange(size // 8) + _Sums.count
        x = ramp + group.rank
        x[0], started = _Sums.is_ending, time.monotonic()
        await group.all_sum(x, out=x)
        longest, _Sums.count = max(longest, time.monotonic() - started), _Sums.count + 1
        assert (x == ramp * group.size + sum(range(group.size)))[1:].all()
        if x[0] == group.size:
            return longest
        await asyncio.sleep(0)


async def _wait_for_sums(count):
    goal = _Sums.count + count
    while _Sums.count < goal:
        if (await asyncio.wait([_Sums.task], timeout=0.005))[0]:
            await _Sums.task


async def _end():
    _Sums.is_ending = True
    return await _Sums.task
