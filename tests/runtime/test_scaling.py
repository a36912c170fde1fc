"""Ten times the calls may cost ten times as much. The cost is counted in lines run, not timed."""

import asyncio
import contextlib
import sys
import threading

import numpy as np
import pytest

import nuvec
from nuvec.net import service
from nuvec.protocol.calls import flow_control
from tests.support.clusters import NATIVE, running
from tests.support.internals import busy_tags
from tests.support.values import eventually

ONE = np.ones(8)


async def ended(calls):
    return {type(each) for each in await asyncio.gather(*calls, return_exceptions=True)}


async def cancelled_receives(zero, one, count):
    tasks = [asyncio.create_task(zero.recv_array(1)) for _ in range(count)]
    await asyncio.sleep(0)
    for task in tasks:
        task.cancel()
    assert await ended(tasks) == {asyncio.CancelledError}


async def cancelled_receives_whose_messages_are_in(zero, one, count):
    calls = [zero.recv_array(1) for _ in range(count + 1)]
    await asyncio.gather(*(one.send(ONE, 0) for _ in calls))
    await calls.pop()
    for call in calls:
        call.close()
    assert await ended(zero.recv_array(1) for _ in calls) == {np.ndarray}


async def receives_awaited_backwards(zero, one, count):
    calls = [zero.recv_array(1) for _ in range(count)]
    await asyncio.gather(*(one.send(ONE, 0) for _ in calls))
    for call in reversed(calls):
        await call


async def receives_that_time_out(zero, one, count):
    calls = [zero.recv_array(1, timeout=number * 1e-5) for number in range(count)]
    assert await ended(calls) == {nuvec.GroupTimeoutError}


async def pending_calls_of_an_aborted_tag(zero, one, count):
    with contextlib.suppress(KeyError), zero.tagged("t") as view:
        calls = [call for _ in range(count) for call in (view.all_sum(ONE), view.recv_array(1))]
        raise KeyError
    # A collective here could meet the first sum before the abort does.
    with one.tagged("t") as view:
        assert await ended([*calls, view.recv_array(0)]) == {nuvec.AbortedError}


async def aborted_tags(zero, one, count):
    for group in (zero, one):
        for tag in range(count):
            with contextlib.suppress(KeyError), group.tagged(tag):
                raise KeyError


async def aborted_blocks_of_one_tag(zero, one, count):
    for group in (zero, one):
        for _ in range(count):
            with contextlib.suppress(KeyError), group.tagged("t"):
                raise KeyError
    assert await ended(group.barrier(tag="t") for group in (zero, one)) == {type(None)}


async def sends_that_wait_for_the_window(zero, one, count):
    sends = asyncio.gather(*(zero.send(ONE, 1, tag=tag) for tag in range(count)))
    for tag in range(count):
        await one.recv_array(0, tag=tag)
    await sends


async def pending_calls_of_a_group_that_closes(zero, one, count):
    calls = [call for _ in range(count) for call in (zero.barrier(), one.barrier(tag="t"))]
    await zero.aclose()
    assert await ended(calls) == {nuvec.GroupClosedError, nuvec.PeerLostError}


async def lines_run(case, count):
    lines = dict.fromkeys([threading.get_ident()], 0)

    def trace(frame, event, _):
        if "nuvec" in frame.f_code.co_filename.rpartition("src")[2]:
            lines[threading.get_ident()] = lines.get(threading.get_ident(), 0) + 1
            return trace

    async def set_trace(function):
        sys.settrace(function)

    async with running(NATIVE, 2) as ranks:
        before = sys.gettrace()
        await asyncio.wrap_future(service.spawn(set_trace(trace)))
        sys.settrace(trace)
        try:
            await case(*ranks, count)
        finally:
            sys.settrace(before)
            await asyncio.wrap_future(service.spawn(set_trace(None)))
        if all(group.health() for group in ranks):
            await eventually(lambda: not any(map(busy_tags, ranks)))
    return sum(lines.values())


@pytest.mark.parametrize(
    "case",
    [
        cancelled_receives,
        cancelled_receives_whose_messages_are_in,
        receives_awaited_backwards,
        receives_that_time_out,
        pending_calls_of_an_aborted_tag,
        aborted_tags,
        aborted_blocks_of_one_tag,
        sends_that_wait_for_the_window,
        pending_calls_of_a_group_that_closes,
    ],
)
async def test_the_cost_grows_in_proportion(case, monkeypatch):
    if case is sends_that_wait_for_the_window:
        monkeypatch.setattr(flow_control, "WINDOW", 0)
        monkeypatch.setattr(flow_control, "BATCH_BYTES", 128)
    assert await lines_run(case, 600) < 20 * await lines_run(case, 60)
