"""Ctrl-C and the garbage collector can come at any line, and neither may harm the group."""

import asyncio
import contextlib
import gc
import itertools
import signal
import sys
import threading
import time

import numpy as np
import pytest
import trio

import nuvec
from nuvec import AbortedError, sharded, wait
from nuvec.runtime.waiting import collector, ctrl_c
from nuvec.runtime.waiting.call import waitable_of
from nuvec.testing import faults
from tests.support.clusters import NATIVE, STREAM, running

ONE = np.ones(4)


@contextlib.contextmanager
def at_line(line, interrupt, skip=None):
    """Call `interrupt` at nuvec's n-th line in this task. Gives a list, for where that was."""
    lines, done, task = itertools.count(1), [], asyncio.current_task()

    def trace(frame, event, _):
        if (file := frame.f_code.co_filename) == skip or not file.startswith(nuvec.__path__[0]):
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


def own_handler(number, frame):
    raise KeyboardInterrupt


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
@pytest.mark.parametrize(
    ("name", "handler"),
    [
        ("recv_array", own_handler),
        ("recv_object", signal.default_int_handler),
        ("recv_any", signal.default_int_handler),
    ],
)
async def test_ctrl_c_at_any_line_of_a_receive_leaves_its_message(pair, way, name, handler):
    receiver, sender = pair
    send = sender.send_object if name == "recv_object" else sender.send
    start = receiver.recv_any if name == "recv_any" else lambda: getattr(receiver, name)(1)
    for line in itertools.count(1, 3):
        wait(send(ONE * line, 0))
        with handled_by(handler):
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


async def test_a_call_that_another_thread_has_started_is_protected_too(pair):
    receiver, sender = pair
    for line in itertools.count(20, 9):
        wait(sender.send(ONE * line, 0))
        call = await asyncio.to_thread(receiver.recv_array, 1)
        with handled_by(signal.default_int_handler):
            if not await is_interrupted(line, lambda call=call: call):
                break
            assert wait(receiver.recv_any(timeout=20))[1][0] == line
    assert line > 60


async def test_ctrl_c_in_a_layers_product_leaves_no_rank_waiting(pair):
    def product(*_):
        press()
        return ONE

    layers = [sharded.ShardedToAllLinear.from_full(np.eye(4), group=group) for group in pair]
    layers[0]._product = product
    with handled_by(signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        layers[0](ONE[:2])
    assert (await asyncio.wait_for(layers[1](ONE[:2]), 20)).tolist() == [1, 1, 2, 2]


async def test_ctrl_c_at_any_line_of_a_fault_leaves_the_group_whole():
    async with nuvec.testing.local_groups(2) as (receiver, sender):

        async def delay():
            faults.delay(receiver, 0)

        for line in itertools.count(1, 3):
            for _ in range(3):  # The last ones are started in C.
                wait(sender.send(ONE, 0))
                wait(receiver.recv_array(1))
            with handled_by(signal.default_int_handler):
                if not await is_interrupted(line, delay):
                    break
        assert receiver.stats()["operations"]["recv"]["count"] == line + 2


async def test_ctrl_c_at_any_line_of_an_async_method_gives_no_warning():
    group = nuvec.Group.single()
    for line in itertools.count(1):
        with handled_by(signal.default_int_handler):
            if not await is_interrupted(line, group.regroup):
                break
    assert line > 20


async def test_ctrl_c_just_before_a_call_sleeps_is_raised_in_its_task():
    @ctrl_c.protected_async
    async def call():
        await asyncio.sleep(0)

    with handled_by(signal.default_int_handler):
        for line in itertools.count(1):
            with nuvec.Group.single().tagged("a"):  # It keeps the guard in place.
                if not await is_interrupted(line, call):
                    break
    assert line > 40


@pytest.mark.parametrize("handler", [signal.default_int_handler, own_handler])
def test_ctrl_c_is_not_lost_in_the_finalizer_of_a_dropped_call(handler, monkeypatch):
    group = nuvec.Group.single()
    with handled_by(handler), pytest.raises(KeyboardInterrupt):
        call = group.all_sum(ONE)
        monkeypatch.setattr(type(waitable_of(call)), "abandon", lambda _: press())
        del call
        time.sleep(20)


async def test_a_handler_may_make_calls_of_its_own_during_a_blocking_wait(pair):
    receiver, sender = pair
    first = receiver.recv_array(1, timeout=20)

    def when_asleep(call, step):
        def run(waitable=waitable_of(call)):  # noqa: B008
            while not waitable.waker:
                time.sleep(0.001)
            step()

        (thread := threading.Thread(target=run)).start()
        threads.append(thread)
        return call

    def send_both():
        wait(sender.send(ONE, 0))
        wait(sender.send(ONE * 2, 0, tag="t"))

    def handler(number, frame):
        results.append(wait(when_asleep(receiver.recv_array(1, tag="t"), send_both))[0])

    results, threads, main = [], [], threading.get_ident()
    with handled_by(handler):
        wait(when_asleep(first, lambda: signal.pthread_kill(main, signal.SIGINT)))
    for thread in threads:
        thread.join()
    assert results == [2]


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


def test_a_block_that_a_call_has_left_is_not_left_again():
    @ctrl_c.protected
    def call():  # as `files.broadcast` starts
        with nuvec.Group.single().tagged("a"):
            press()

    with handled_by(signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        call()


async def test_a_block_is_left_although_ctrl_c_comes_before_its_exit_is_awaited():
    block = nuvec.Group.single().tagged("a")
    with handled_by(signal.default_int_handler):  # An open block would keep the guard.
        await block.__aenter__()
        block.__aexit__(None, None, None)


def test_a_second_ctrl_c_does_not_stop_the_undoing_of_a_call():
    def press_unless_guarded(frame, event, _):
        is_due = is_armed and event == ("call" if presses else "c_return")
        if is_due and signal.getsignal(signal.SIGINT) is own_handler:
            presses.append(event)
            press()

    @ctrl_c.protected
    def call():
        nonlocal is_armed
        ctrl_c.undo_with(undone.append, True)
        is_armed = True

    is_armed, presses, undone, before = False, [], [], sys.gettrace()
    with handled_by(own_handler), pytest.raises(KeyboardInterrupt):
        # Each hook is removed once it has raised.
        sys.setprofile(press_unless_guarded)
        sys.settrace(press_unless_guarded)
        try:
            call()
        finally:
            sys.settrace(before)
    assert len(presses) == 2 and undone == [True]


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


def test_two_ctrl_cs_at_any_line_under_asyncio_run_lose_no_message():
    async def main():
        with at_line(line, lambda: (press(), press()), skip=ctrl_c.__file__) as done:
            results.append(await receiver.recv_array(1))
        return done

    with NATIVE.job(2) as job, handled_by(signal.default_int_handler):
        receiver, sender = asyncio.run(job.form())
        for line in itertools.count(1, 5):
            results = []
            wait(sender.send(ONE * line, 0))
            with contextlib.suppress(KeyboardInterrupt):
                assert not asyncio.run(main())
                break
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            assert (results or [wait(receiver.recv_array(1, timeout=20))])[0][0] == line
    assert line > 20


def test_trio_puts_its_handler_in_although_a_block_is_open():
    async def main():
        return signal.getsignal(signal.SIGINT).__module__

    with handled_by(signal.default_int_handler), nuvec.Group.single().tagged("a"):
        assert trio.run(main).startswith("trio")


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
