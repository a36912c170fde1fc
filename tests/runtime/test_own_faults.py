"""When nuvec's own work goes wrong, the group fails with the cause, and nobody waits on."""

import asyncio
import threading

import numpy as np
import pytest

from nuvec import PeerLostError
from nuvec.api.group import session_of
from nuvec.runtime import operations
from tests.support.clusters import STREAM, running
from tests.support.values import MIB


def raising(error):
    def fail(*_):
        raise error

    return fail


async def test_a_cancels_copy_that_runs_out_of_memory_fails_the_group(tcp, monkeypatch):
    monkeypatch.setattr(operations, "copy_of", raising(MemoryError()))
    async with running(tcp, 3) as ranks:
        waiting = ranks[1].all_sum(np.ones(MIB))
        ranks[0].all_sum(np.ones(MIB)).close()
        with pytest.raises(PeerLostError, match="ran out of memory in copying a cancel") as caught:
            await waiting
        assert caught.value.ranks == (0,) and "cable" not in str(caught.value)
        assert "out of memory" in str(await ranks[2].wait_failed())


async def test_a_receive_that_runs_out_of_memory_gets_advice_about_memory(monkeypatch):
    async with running(STREAM, 2) as (sender, receiver):
        receiving = receiver.recv_array(0)
        empty = np.empty
        monkeypatch.setattr(
            np, "empty", lambda n, *rest: raising(MemoryError())() if n == 777 else empty(n, *rest)
        )
        await sender.send(np.ones(777, np.uint8), 1)
        with pytest.raises(PeerLostError, match=r"rank 1 .* ran out of memory.*Free some memory"):
            await receiving
        assert (await sender.wait_failed()).ranks == (1,)


@pytest.mark.parametrize("broken", ["take_due", "tick", "on_notice"])
async def test_an_exception_in_the_background_fails_the_group_with_the_cause(tcp, broken, caplog):
    async with running(tcp, 2) as ranks:
        setattr(session_of(ranks[0]).rank, broken, raising(ZeroDivisionError("a bug")))
        calls = [group.barrier(tag=group.rank, timeout=0.01) for group in ranks]
        await asyncio.gather(*calls, return_exceptions=True)
        for group in ranks:
            error = await group.wait_failed()
            assert error.ranks == (0,) and "ZeroDivisionError: a bug" in str(error)
    assert any(record.exc_info for record in caplog.records)


@pytest.mark.every_loop
async def test_a_large_cancel_copies_off_the_loop_and_ends_only_after_that(tcp, monkeypatch):
    copy, copying, may_copy = operations.copy_of, threading.Event(), threading.Event()

    def slow_copy(array):
        copying.set()
        assert may_copy.wait(20)
        return copy(array)

    monkeypatch.setattr(operations, "copy_of", slow_copy)
    async with running(tcp, 2) as (early, late):
        x = np.ones(MIB)
        task = asyncio.create_task(early.all_sum(x, out=x))
        task.cancel()
        await asyncio.to_thread(copying.wait)
        task.cancel()
        await asyncio.sleep(0)
        assert not task.done()
        may_copy.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        x[:] = -1
        assert (await late.all_sum(np.ones(MIB)) == 2).all() and (x == -1).all()
