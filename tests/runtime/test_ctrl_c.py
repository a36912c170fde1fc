"""Ctrl-C and the garbage collector can come at any line, and neither may harm the group."""

import asyncio
import contextlib
import gc
import itertools
import signal
import sys
import threading

import numpy as np
import pytest
import trio

import nuvec
from nuvec import AbortedError, wait
from nuvec.runtime import collector, ctrl_c
from nuvec.runtime.call import waitable_of
from tests.support.clusters import NATIVE, STREAM, running

ONE = np.ones(4)


@contextlib.contextmanager
def at_line(line, interrupt):
    """Call `interrupt` at nuvec's n-th line in this task. Gives a list, for where that was."""
    lines, done, task = itertools.count(1), [], asyncio.current_task()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(nuvec.__path__[0]):
            return None
        if event == "line" and asyncio.current_task() is task and next(lines) == line:
            done.append(repr(frame))
            interrupt()
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield done
    finally:
        sys.settrace(before)


def press():
    signal.raise_signal(signal.SIGINT)


@contextlib.contextmanager
def handled_by(handler):
    before = signal.signal(signal.SIGINT, handler)
    try:
        yield
        assert signal.getsignal(signal.SIGINT) is handler
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.fixture(params=[NATIVE, STREAM], ids=str)
async def pair(request):
    async with running(request.param, 2) as ranks:
        yield ranks
        assert all(group.health() for group in ranks)


async def blocking(start):
    return wait(start())


async def awaited(start):
    return await start()


async def is_interrupted(line, step):
    """Whether the step reaches that line. If so, it must have raised."""
    with at_line(line, press) as done:
        try:
            await step()
        except KeyboardInterrupt:
            return True
    assert not done, f"Ctrl-C was lost in {done[0]}"
    return False


@pytest.mark.parametrize("way", [blocking, awaited])
@pytest.mark.parametrize("name", ["recv_array", "recv_object", "recv_any"])
async def test_ctrl_c_at_any_line_of_a_receive_leaves_its_message(pair, way, name):
    receiver, sender = pair
    send = sender.send_object if name == "recv_object" else sender.send
    start = receiver.recv_any if name == "recv_any" else lambda: getattr(receiver, name)(1)
    for line in itertools.count(1, 3):
        wait(send(ONE * line, 0))
        with handled_by(signal.default_int_handler):
            if not await is_interrupted(line, lambda: way(start)):
                break
            assert wait(receiver.recv_any(timeout=20))[1][0] == line
    assert line > 40


@pytest.mark.parametrize("way", [blocking, awaited])
async def test_ctrl_c_at_any_line_of_a_block_only_aborts_it(pair, way):
    group, other = pair

    async def block():
        async with group.tagged(line) as view:
            await way(lambda: view.all_sum(x, out=x))

    for line in itertools.count(1, 7):
        x, theirs = ONE.copy(), other.all_sum(ONE, tag=line)
        with handled_by(signal.default_int_handler):
            if not await is_interrupted(line, block):
                break
            x.fill(99)
            # The block may have been interrupted before it began.
            again = group.all_sum(ONE, tag=line)
            with contextlib.suppress(AbortedError):
                assert wait(theirs).tolist() == [2] * 4
            again.close()
        assert x.tolist() == [99] * 4
    assert wait(theirs).tolist() == [2] * 4
    assert line > 100


async def test_a_fast_receive_that_has_ended_gives_its_message_back():
    async with running(NATIVE, 2) as (receiver, sender):
        for number in itertools.count():
            wait(sender.send(ONE * number, 0))
            call = receiver.recv_array(1)
            waitable = waitable_of(call)
            wait(call)
            if getattr(waitable, "request", True) is None:
                break
        wait(sender.send(-ONE, 0))
        for _ in range(2):
            waitable.abandon()
        assert [wait(receiver.recv_array(1, timeout=20))[0] for _ in range(2)] == [number, -1]


def test_the_guard_is_gone_once_a_call_has_been_waited_for():
    """Or `asyncio.run` and trio would not put their own handlers in."""
    group = nuvec.Group.single()
    with handled_by(signal.default_int_handler):
        with group.tagged("a") as view:
            wait(view.all_sum(ONE))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        asyncio.run(group.all_sum(ONE))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        group.all_sum(ONE).close()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        with pytest.raises(TypeError):
            group.all_sum("text")


@pytest.mark.parametrize("raises", [False, True])
def test_a_handler_of_the_programs_own_runs_once_the_call_can_take_it(raises):
    seen = []

    def handler(number, frame):
        seen.append("handler")
        if raises:
            sys.exit()

    @ctrl_c.protected
    def call():
        ctrl_c.undo_with(seen.append, "undone")
        press()
        seen.append("ended")

    with handled_by(handler), pytest.raises(SystemExit) if raises else contextlib.nullcontext():
        call()
    assert seen == ["ended", "handler", "undone"][: 2 + raises]


def test_a_call_that_is_stuck_gives_way_to_a_later_ctrl_c(monkeypatch):
    pressed = []

    @ctrl_c.protected
    def stuck():
        for _ in range(2):
            press()
            pressed.append(True)
        monkeypatch.setattr(ctrl_c, "_LONGEST_DELAY_SECONDS", 0)
        press()
        pressed.append(True)

    with handled_by(signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        stuck()
    assert len(pressed) == 2


def test_trio_puts_ctrl_c_off_inside_a_call_but_not_in_a_blocking_wait():
    is_protected = trio.lowlevel.currently_ki_protected

    @ctrl_c.protected
    def call():
        return is_protected(), ctrl_c.interruptible(is_protected)

    async def main():
        return is_protected(), *call()

    with handled_by(signal.default_int_handler):
        assert trio.run(main) == (False, True, False)


def test_the_second_ctrl_c_under_asyncio_run_is_put_off_too():
    seen = []

    @ctrl_c.protected
    def call():
        press()
        seen.append("ended")

    async def main():
        call()
        call()

    with handled_by(signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        asyncio.run(main())
    assert seen == ["ended"] * 2


def test_another_thread_is_no_part_of_the_main_threads_call():
    undone = []

    @ctrl_c.protected
    def call():
        thread = threading.Thread(target=ctrl_c.undo_with, args=(undone.append, "theirs"))
        thread.start()
        thread.join()
        press()

    with handled_by(signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        call()
    assert not undone


async def test_a_call_may_be_collected_at_any_line_of_another(tcp):
    async with running(tcp, 2) as (group, other):
        for line in range(1, 300, 7):
            cycle = [group.all_sum(ONE, tag="dropped"), group.recv_array(1, tag="dropped")]
            cycle.append(cycle)
            del cycle
            with at_line(line, lambda: gc.collect(1)):
                group.all_sum(ONE).close()
            calls = other.all_sum(ONE), other.all_sum(ONE, tag="dropped")
            assert [total.min() for total in await asyncio.gather(*calls)] == [2, 2]
        assert group.health()


async def test_a_receive_from_any_rank_that_is_given_up_at_the_last_moment_loses_nothing(tcp):
    async with running(tcp, 2) as (receiver, sender):
        for number in range(2):
            await sender.send(ONE * number, 0)
        call = receiver.recv_any()
        while not waitable_of(call).poll():
            await asyncio.sleep(0)
        call.close()
        assert [(await receiver.recv_array(1))[0] for _ in range(2)] == [0, 1]


def test_a_step_is_postponed_only_while_this_thread_collects():
    seen = []

    class Garbage:
        def __del__(self):
            thread = threading.Thread(target=lambda: seen.append(collector.postpones(bool)))
            thread.start()
            thread.join()
            seen.append(collector.postpones(bool))

    cycle = [Garbage()]
    cycle.append(cycle)
    del cycle
    gc.collect(1)
    assert [*seen, collector.postpones(bool)] == [False, True, False]
