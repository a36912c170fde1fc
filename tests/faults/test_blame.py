"""An error names the rank or link that is its cause, and never one that only gave up on it."""

import asyncio
import signal

import numpy as np
import pytest

import nuvec
from nuvec import GroupClosedError, PeerLostError, testing
from nuvec.protocol.failure import absences
from tests.support.clusters import NATIVE_TCP, running
from tests.support.programs import TIMEOUT

X = np.ones(4)


async def blame_of(call):
    with pytest.raises(PeerLostError) as caught:
        await call
    return caught.value


async def close_with_a_sum_to_flush(is_split):
    """Rank 0 does that, rank 1 waits in the sum, and rank 2 never makes it."""
    whole = group = nuvec.default_group()
    if is_split:
        group = await whole.split(0, 2 - whole.rank)
    await whole.barrier()
    if whole.rank == 0:
        group.all_sum(X).close()
        closing = asyncio.ensure_future(group.aclose())
        yield
        await closing
    elif whole.rank == 1:
        waiting = group.all_sum(X)
        await group.wait_failed()
        yield
        await waiting
    else:
        yield


@pytest.mark.parametrize("is_split", [True, False])
async def test_a_silent_rank_that_holds_up_a_closing_one_is_named(start, engine, is_split):
    job = await start([engine] * 3, timeout=TIMEOUT)
    await job.run(close_with_a_sum_to_flush, is_split)
    await asyncio.sleep(TIMEOUT / 2)  # So the flush runs out well before the silence is noticed.
    job[2].signal(signal.SIGSTOP)
    error = await job[1].failure()
    assert error.ranks == (2,) and "has been silent" in str(error)


async def test_a_rank_that_closes_while_another_is_only_late_is_still_named(monkeypatch):
    monkeypatch.setattr(absences, "VERDICT_SECONDS", 0)
    async with running(NATIVE_TCP, 3, timeout=TIMEOUT) as ranks:
        parts = await ranks.each(lambda group: group.split(0))
        waiting = parts[1].all_sum(X)
        parts[0].all_sum(X).close()
        await parts[0].aclose()
        assert (await blame_of(waiting)).ranks == (0,)
        assert all(group.health() for group in ranks)


async def test_a_split_group_names_the_outsider_whose_leaving_closed_it():
    async with running(NATIVE_TCP, 3) as ranks:
        parts = await ranks.each(lambda group: group.split(min(group.rank, 1)))
        waiting = parts[2].barrier()
        await ranks[0].aclose()
        await ranks[1].wait_failed()
        await ranks[1].aclose()
        error = await blame_of(waiting)
        assert str(error).startswith("rank 0 (") and "after it rank 1 (" in str(error)
        assert error.ranks == (0,) and "numbered as in the group that this one" in str(error)


async def test_a_rank_that_leaves_does_not_blame_one_that_follows_it():
    async with running(NATIVE_TCP, 2) as (first, second):
        testing.delay(first, 30)
        sending = first.send(X, 1)
        closing = asyncio.ensure_future(first.aclose())
        await second.wait_failed()
        await second.aclose()
        with pytest.raises(GroupClosedError):
            await sending
        await closing
