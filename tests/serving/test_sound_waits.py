"""Correct programs that look stuck, since a rank has returned and a call is waiting for it."""

import asyncio
import contextlib
import threading

import anyio
import pytest

from nuvec import wait
from nuvec.serving import BatchService, HandlerError
from tests.serving.test_failed_steps import answering
from tests.serving.test_stuck import X, looked_at
from tests.support.clusters import NATIVE
from tests.support.services import for_ever, serving, unopened
from tests.support.values import eventually

pytestmark = pytest.mark.usefixtures("impatient")


async def beside_a_listener(receive, go):
    listener = asyncio.create_task(receive)
    await go.wait()
    listener.cancel()


async def first_of_two(receive, go):
    tasks = [asyncio.create_task(each) for each in (receive, go.wait())]
    for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[1]:
        task.cancel()


async def under_a_timeout(receive, go):
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(60) as timeout:
            ending = asyncio.create_task(go.wait())
            ending.add_done_callback(lambda _: timeout.reschedule(0))
            await receive


async def under_wait_for(receive, go):
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(receive, 0.3)


async def under_move_on_after(receive, go):
    with anyio.move_on_after(0.3):
        await receive


async def under_fail_after(receive, go):
    with contextlib.suppress(TimeoutError), anyio.fail_after(0.3):
        await receive


async def asleep(receive, go):
    listener = asyncio.create_task(receive)
    await asyncio.sleep(0.3)
    listener.cancel()


@pytest.mark.every_loop
async def test_a_handler_is_not_stuck_in_a_receive_that_it_can_do_without():
    go, ways = asyncio.Event(), [beside_a_listener, first_of_two, under_a_timeout, asleep]
    ways += under_wait_for, under_move_on_after, under_fail_after

    async def handler(group, way):
        if group.rank:
            await ways[way](group.recv_like(X, 0), go)
        return
        yield

    async with serving(NATIVE, 2, handler) as served:
        ends = [anext(served.stream(way), "done") for way in range(len(ways))]
        answers = asyncio.gather(*ends, return_exceptions=True)
        await looked_at(served)
        go.set()
        assert await answers == ["done"] * len(ways)


async def test_one_that_cannot_is_stuck_through_its_tasks_and_whatever_else_ticks():
    async def tick():
        while True:
            await asyncio.sleep(0.01)

    async def in_a_task_group(receive):
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(tick())
            tasks.create_task(receive)

    async def in_one_of_anyios(receive):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(in_a_task_group, receive)

    async def in_wait(receive):
        try:
            await asyncio.wait(
                [task := asyncio.create_task(receive)], return_when="FIRST_COMPLETED"
            )
        finally:
            task.cancel()

    ways = [asyncio.ensure_future, lambda receive: asyncio.gather(tick(), receive), in_a_task_group]
    ways += in_one_of_anyios, in_wait

    async def handler(group, way):
        if group.rank:
            await ways[way](group.recv_like(X, 0))

    async with serving(NATIVE, 2, handler, {"timeout": 600}) as served:
        for error in await asyncio.gather(*map(served.call, range(5)), return_exceptions=True):
            assert "rank 0 returned while" in str(error)


async def test_one_that_may_be_waiting_for_its_listener_fails_after_the_groups_timeout():
    async def handler(group):
        if group.rank:
            listener = asyncio.create_task(group.recv_like(X, 0))
            try:
                await for_ever()
            finally:
                listener.cancel()

    async with serving(NATIVE, 2, handler, {"timeout": 0.6}) as served:
        with pytest.raises(HandlerError, match="rank 0 returned while"):
            await served.call()


@pytest.mark.parametrize("slow", ["load", "step"])
async def test_slow_blocking_code_is_not_stuck_in_the_calls_of_other_threads_and_tasks(slow):
    go, has_begun = threading.Event(), threading.Event()

    def work(group, what):
        if group.rank and what == slow:
            has_begun.set()
            go.wait(30)
        return "done"

    def load(group):
        work(group, "load")
        return answering(lambda: work(group, "step"))

    async def ask():
        async with served.front:
            answer = await served.call()
            await background
        return answer

    async with unopened(NATIVE, 2, load, kind=BatchService) as served:
        first, second = served.groups
        request = asyncio.create_task(ask())
        await eventually(has_begun.is_set)
        thread = asyncio.to_thread(lambda: wait(second.all_sum(X)))
        background = asyncio.gather(thread, second.recv_object(0))
        await looked_at(served)
        go.set()
        await asyncio.gather(first.all_sum(X), first.send_object(None, 1))
        assert await request == ["done"]


async def test_a_load_may_lag_by_more_than_op_timeout():
    go = threading.Event()

    def load(group):
        assert not group.rank or go.wait(30)
        return answering(lambda: "done")

    async def end_it_later():
        await looked_at(served)
        go.set()

    async with unopened(NATIVE, 2, load, {"op_timeout": 0.1}, kind=BatchService) as served:
        ending = asyncio.create_task(end_it_later())
        async with served.front:
            assert await served.call() == ["done"]
        await ending


async def test_a_task_that_outlives_its_request_can_call_on_an_outside_group():
    go, tasks = asyncio.Event(), []

    async def background(group):
        await go.wait()
        return await group.all_sum(X)

    async def handler(view):
        tasks.append(asyncio.create_task(background(served.groups[view.rank])))

    async with serving(NATIVE, 2, handler) as served:
        await served.call()
        await served.settled()
        go.set()
        assert await asyncio.gather(*tasks) == [2, 2]


@pytest.mark.parametrize("is_answered", [False, True])
async def test_a_cancel_spares_outside_code_that_the_handler_talks_to(is_answered):
    has_asked = asyncio.Event()

    async def echo(group):
        while question := await group.recv_object(1, tag="own"):
            if is_answered:
                await group.send_object(question, 1, tag="own")
            has_asked.set()

    async def handler(view, is_endless):
        if view.rank and is_endless:
            await served.groups[1].send_object("question", 0, tag="own")
            await served.groups[1].recv_object(0, tag="own")
            await for_ever()

    async with unopened(NATIVE, 2, handler) as served:
        outside = asyncio.create_task(echo(served.groups[0]))
        async with served.front:
            request = asyncio.create_task(served.call(True))
            await has_asked.wait()
            request.cancel()
            await eventually(lambda: not served.health().running)
            await served.call(False)
            await served.groups[1].send_object(None, 0, tag="own")
            await outside
