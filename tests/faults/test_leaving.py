"""Leaving is not dying: what a rank finished still counts, and the rest is refused at once."""

import asyncio
import signal
import time

import numpy as np
import pytest

import nuvec
from tests.support.command import run_nuvec
from tests.support.programs import MIB, SOON, assert_lost, form, sum_ranks


async def crash():
    raise RuntimeError("the program's own bug")


async def close():
    await nuvec.default_group().aclose()


async def last_sum(size):
    group = nuvec.default_group()
    total = await group.all_sum(np.full(size, group.rank, np.uint8))
    assert (total == sum(range(group.size))).all()


def _message():
    return np.arange(32 * MIB // 8)


async def send_message(dst):
    await nuvec.send(_message(), dst)


async def receive_message(src):
    return np.array_equal(await nuvec.recv_array(src), _message())


async def wait_until_left():
    return str(await nuvec.default_group().wait_failed())


async def pass_along():
    """Each rank waits for the one before, so one's error makes the next one's."""
    await nuvec.recv_object(nuvec.default_group().rank - 1)


async def report_and_crash():
    await nuvec.send_object("first", 0)
    await crash()


async def receive_from_any():
    return await nuvec.recv_any()


async def form_aloud():
    forming = asyncio.create_task(form())
    await asyncio.sleep(0)
    print("waiting", flush=True)
    await forming


async def sum_aloud():
    call = nuvec.all_sum(np.ones(MIB))
    print("waiting", flush=True)
    await call


async def sum_aloud_in_a_block():
    async with nuvec.default_group():
        await sum_aloud()


@pytest.mark.parametrize("size", [2, 4, 6])
@pytest.mark.parametrize(("ending", "code"), [(crash, 1), (close, 0)])
async def test_those_who_wait_are_told_at_once_which_rank_left(start, engine, size, ending, code):
    job = await start([engine] * size)
    job.without(1).start(sum_ranks)
    job[1].finish(ending)
    by = time.monotonic() + SOON
    errors = await job.without(1).failures()
    assert_lost(errors, (1,), by)
    assert all("has left the group" in str(error) for error in errors)
    assert await job[1].exit_code() == code


@pytest.mark.parametrize("sender", [1, 2], ids=["neighbour", "far"])
async def test_recv_any_gives_the_messages_of_a_rank_that_raised_and_then_fails(
    start, engine, sender
):
    job = await start([engine] * 4)
    job[sender].finish(report_and_crash)
    assert await job[0].run(receive_from_any) == (sender, "first")
    job[0].start(receive_from_any)
    assert (await job[0].failure()).ranks == (sender,)


async def test_a_rank_that_leaves_because_another_has_is_not_blamed(start, engine):
    job = await start([engine] * 4)
    job[3].start(pass_along)
    for process in job.without(0, 3):
        process.finish(pass_along)
    job[0].finish(crash)
    error = await job[3].failure()
    assert error.ranks == (0,)
    assert f"rank 0 ({job.hosts[0][0]}) has left the group, and after it rank 2" in str(error)


@pytest.mark.parametrize(("size", "length"), [(2, 1), (4, 8 * MIB), (6, 4096)])
async def test_ranks_that_exit_unclosed_after_their_last_sum_all_finish_it(
    start, engine, size, length
):
    job = await start([engine] * size)
    for process in job:
        process.finish(last_sum, length)
    assert [(await process.exit_code(), process.output) for process in job] == [(0, "")] * size


@pytest.mark.parametrize("dst", [1, 2], ids=["neighbour", "far"])
async def test_a_message_can_be_received_after_its_sender_has_exited(start, engine, dst):
    job = await start([engine] * 4)
    job[0].finish(send_message, dst)
    assert (await job[0].exit_code(), job[0].output) == (0, "")
    assert "has left the group" in await job[dst].run(wait_until_left)
    assert await job[dst].run(receive_message, 0)
    job[dst].start(receive_message, 0)
    assert_lost([await job[dst].failure()], (0,), time.monotonic() + SOON)


async def _interrupt(process, program):
    process.finish(program)
    await process.printed("waiting")
    process.signal(signal.SIGINT)
    by = time.monotonic() + SOON
    # CPython exits with 1 if any thread calls eval in the meantime, as an import may.
    assert await process.exit_code() in (-signal.SIGINT, 1)
    assert time.monotonic() < by
    # asyncio.run itself shows the cancel that it made of the signal, and then the interrupt.
    unindented = [line for line in process.output.splitlines() if line[:1].strip()]
    assert unindented == [
        "waiting",
        "Traceback (most recent call last):",
        "asyncio.exceptions.CancelledError",
        "During handling of the above exception, another exception occurred:",
        "Traceback (most recent call last):",
        "KeyboardInterrupt",
    ]


async def test_ctrl_c_while_forming_exits_at_once_with_a_plain_traceback(start, engine):
    job = await start([engine] * 2, formed=False)
    await _interrupt(job[0], form_aloud)


@pytest.mark.parametrize("program", [sum_aloud, sum_aloud_in_a_block])
async def test_ctrl_c_in_a_collective_exits_at_once_and_tells_the_others(start, engine, program):
    job = await start([engine] * 3)
    await _interrupt(job[0], program)
    assert all("has left the group" in why for why in await job.without(0).run(wait_until_left))


async def test_ctrl_c_does_not_wait_for_a_suspended_peer(start, engine):
    job = await start([engine] * 2)
    job[1].signal(signal.SIGSTOP)
    await _interrupt(job[0], sum_aloud_in_a_block)


def test_a_loop_in_another_thread_goes_on_after_the_main_thread_has_returned(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        """
import asyncio, threading, numpy as np, nuvec

async def main():
    threading.main_thread().join()
    print((await group.all_sum(np.ones((600, 600)).T, timeout=30)).sum())

group = asyncio.run(nuvec.init_backend())
threading.Thread(target=asyncio.run, args=[main()]).start()
"""
    )
    result = run_nuvec("launch", "-n", 2, script)
    assert result.stdout.count("720000.0") == 2, result.stderr
