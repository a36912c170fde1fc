"""Waiting is not failing, and the log and the errors say who was waited for."""

import asyncio
import ctypes
import json
import signal
import time

import numpy as np

import nuvec
from tests.support.programs import (
    TIMEOUT,
    assert_works,
    log_to_output,
    sum_ranks,
    usage,
)


def hold_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)


def compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


async def wait_for_request():
    call = nuvec.recv_object(0)
    yield
    before, started = usage().cpu_seconds, time.monotonic()
    await call
    yield (usage().cpu_seconds - before) / (time.monotonic() - started)


async def send_requests():
    for worker in (1, 2):
        await nuvec.send_object("request", worker)


async def impatient_barrier():
    await nuvec.barrier(timeout=0.2)


async def some_calls():
    await nuvec.all_max(np.ones((2, 3), np.float16))
    await nuvec.all_gather(np.ones(5, np.int32), tag="request 7")
    await nuvec.barrier()
    return json.dumps(nuvec.default_group().stats())


async def test_a_busy_rank_is_alive_and_the_others_log_once_that_it_has_not_arrived(start):
    job = await start(["native", "native", "stream", "stream"], timeout=TIMEOUT)
    await job.run(log_to_output)
    job[1].start(hold_the_gil, int(3 * TIMEOUT))
    job[3].start(compute, 3 * TIMEOUT)  # the stream engine needs the GIL now and then
    job.start(sum_ranks)
    await job.without(0, 2).replies()
    assert await job.replies() == [6] * 4
    for rank in (0, 2):
        (line,) = job[rank].output.splitlines()
        assert line.startswith(f"nuvec WARNING rank {rank} has waited")
        assert "all_sum #1" in line
        assert line.endswith(
            f"Not arrived: rank 1 ({job.hosts[1][0]}), rank 3 ({job.hosts[3][0]})."
        )


async def test_an_idle_worker_never_fails_logs_nothing_and_uses_under_1_percent(start):
    job = await start(["native", "native", "stream"], timeout=TIMEOUT)
    workers = job.without(0)
    await job.run(log_to_output)
    await workers.run(wait_for_request)
    await asyncio.sleep(3 * TIMEOUT)
    await job[0].run(send_requests)
    assert max(await workers.replies()) < 0.01
    await assert_works(job)
    assert [process.output for process in job] == [""] * 3


async def test_a_call_that_times_out_names_the_ranks_that_had_not_arrived(start, engine):
    job = await start([engine] * 4)
    job.without(2).start(impatient_barrier)
    for error in await job.without(2).failures():
        assert isinstance(error, nuvec.GroupTimeoutError)
        assert 2 in error.ranks  # on a loaded machine, another may be late as well


async def test_an_error_carries_the_last_calls_and_nothing_is_printed_unasked(start, engine):
    job = await start([engine] * 3)
    await job.run(some_calls)
    await job[0].run(log_to_output)
    job[2].signal(signal.SIGKILL)
    job.without(2).start(sum_ranks)
    for error in await job.without(2).failures():
        calls = str(error).partition("Last calls here: ")[2]
        assert "all_max #1 (float16[2, 3]); all_gather #0 (int32[5]) with tag 'request 7'" in calls
        assert "during all_sum #3" in str(error)
    assert job[0].output.count("nuvec ERROR the group has failed on rank 0: rank 2") == 1
    assert job[1].output == ""


async def test_stats_are_plain_data_about_calls_and_links(start, engine):
    job = await start([engine] * 2)
    stats = json.loads((await job.run(some_calls))[0])
    operations = stats["operations"]
    counts = {name: (totals["count"], totals["bytes"]) for name, totals in operations.items()}
    assert counts == {"barrier": (2, 0), "all_max": (1, 12), "all_gather": (1, 20)}
    assert all(totals["wait_seconds"] > 0 for totals in operations.values())
    assert min(stats["links"]["1"][way] for way in ("bytes_sent", "bytes_received")) > 12 + 20
