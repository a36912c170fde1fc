"""`run` with functions that are not `async def`."""

import asyncio
import threading

import numpy as np
import pytest
import trio

import nuvec
from nuvec import GroupClosedError, Options, PeerLostError, wait
from nuvec.testing import cut, delay, freeze, kill, run
from tests.support.forming import FORM_TIMEOUT, until


def sum_ranks(group):
    assert wait(nuvec.init_backend()) is nuvec.default_group() is group
    return int(wait(nuvec.all_sum(np.array(group.rank))))


@pytest.mark.every_loop
@pytest.mark.parametrize("backend", ["ring", "jaccl"])
async def test_a_blocking_function_gets_its_ranks_group(backend):
    assert await run(sum_ranks, 3, backend=backend) == [3, 3, 3]


def test_it_runs_on_trio():
    assert trio.run(run, sum_ranks, 2) == [1, 1]


async def test_more_ranks_than_a_pool_has_threads_run_at_once():
    everyone = threading.Barrier(size := 41)  # anyio's limit is 40, and asyncio's at most 32

    def body(group):
        everyone.wait(60)
        return threading.current_thread()

    threads = set(await run(body, size)) - {threading.current_thread()}
    assert len(threads) == size and not any(thread.is_alive() for thread in threads)


async def test_a_plain_function_is_called_in_a_thread_and_its_awaitable_awaited_on_the_loop():
    async def finish(call, caller):
        return int(await call), caller is threading.current_thread()

    def body(group):
        return finish(nuvec.all_sum(np.array(1)), threading.current_thread())

    assert await run(body, 2) == [(2, False)] * 2
    assert await run(body, 2, blocking=False) == [(2, True)] * 2


async def test_a_plain_function_that_needs_the_loop_is_told_which_argument_to_pass():
    with pytest.raises(RuntimeError, match="blocking=False"):
        await run(lambda group: asyncio.get_running_loop(), 2)


async def test_a_failure_makes_the_other_threads_calls_raise():
    interrupted = []

    def body(group):
        assert group.rank != 2, "its own words"
        for call in (group.barrier, nuvec.init_backend):
            with pytest.raises(GroupClosedError):
                wait(call())
        interrupted.append(group.rank)

    with pytest.raises(AssertionError, match="its own words") as caught:
        await run(body, 3)
    assert caught.value.__notes__ == ["Raised on rank 2 of 3."]
    assert sorted(interrupted) == [0, 1]


async def test_the_errors_that_a_failure_causes_do_not_hide_it():
    told = threading.Event()

    def body(group):
        try:
            with group:
                if group.rank == 1:
                    raise KeyError
                wait(group.barrier())
        except KeyError:
            told.wait(60)
            raise
        finally:
            told.set()

    with pytest.raises(KeyError):
        await run(body, 2)


async def test_cancelling_ends_the_threads():
    threads = []

    def body(group):
        threads.append(threading.current_thread())
        wait(group.recv_array(1 - group.rank))

    task = asyncio.create_task(run(body, 2))
    await until(lambda: len(threads) == 2)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert not any(thread.is_alive() for thread in threads)


@pytest.mark.parametrize(
    ("fault", "lost"), [(kill, [1]), (freeze, [1]), (lambda group: cut(group, 0), [0, 1])]
)
async def test_a_thread_can_cause_a_fault(fault, lost):
    def body(group):
        if group.rank == 1:
            fault(group)
        with pytest.raises(PeerLostError) as caught:
            wait(group.recv_array(1 - group.rank))
        return sorted(caught.value.ranks)

    assert (await run(body, 2, options=Options(timeout=0.5, form_timeout=FORM_TIMEOUT)))[0] == lost


async def test_a_thread_can_delay_its_rank():
    def body(group):
        delay(group, 1000 * group.rank)
        wait(group.barrier(timeout=1000 if group.rank else 0.05))

    with pytest.raises(nuvec.GroupTimeoutError, match="rank 1"):
        await run(body, 2)


def freeze_itself(group):
    wait(group.barrier())
    freeze(group)
    raise AssertionError("its process went on")


async def test_a_blocking_function_can_freeze_its_process():
    assert await run(freeze_itself, 1, processes=True) == [None]
