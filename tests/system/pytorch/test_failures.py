"""Lost ranks, mismatches, timeouts, and the ways in which a group ends."""

import gc
import signal
import sys
import threading
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.support.forming import until
from tests.support.keyboard import interrupted, keyboard
from tests.support.programs import usage
from tests.system.pytorch import ranks
from tests.system.pytorch.ranks import outcome

kept = {}  # in a rank, from one function to the next


def assert_caused(results, cause, text=""):
    for kind, its_cause, message in results:
        assert (kind, its_cause) == ("DistBackendError", cause)
        assert text in message


def through_work(length=1):
    dist.all_reduce(torch.ones(length), async_op=True).wait()


def through_future(length=1):
    dist.all_reduce(torch.ones(length), async_op=True).get_future().wait()


def receive(src):
    dist.recv(x := torch.zeros(2), src)
    return x.tolist()


def send(dst, length=2):
    dist.send(torch.ones(length), dst)


def make_model():
    kept["model"] = DistributedDataParallel(torch.nn.Linear(4, 4))
    for _ in range(2):  # The second step's forward pass has a collective too.
        step()


def step():
    kept["model"](torch.ones(4)).sum().backward()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_lost_rank_reaches_every_kind_of_wait(number, start):
    job = await start(3, silence=2)
    await job.run(make_model)
    job[2].signal(number)
    rest = job.without(2)
    for kind, _, message in await rest.run(outcome, step):
        assert kind == "RuntimeError"
        assert "PeerLostError: rank 2" in message
    for call in ((ranks.sum_ranks,), (through_work,), (receive, 2), (receive, None), (send, 2)):
        assert_caused(await rest.run(outcome, *call), "PeerLostError", "rank 2")
    for kind, _, message in await rest.run(outcome, through_future):
        assert kind == "RuntimeError"
        assert "PeerLostError: rank 2" in message
    await rest.run(ranks.destroy)


@pytest.mark.parametrize("call", [ranks.sum_ranks, through_work])
async def test_a_mismatch_raises_on_every_rank_and_a_new_group_works(call, start, tmp_path):
    job = await start(3)
    for rank, process in enumerate(job):
        process.start(outcome, call, 5 if rank == 1 else 4)
    assert_caused(await job.replies(), "MismatchError", "[5]")
    await job.run(ranks.destroy)
    await job.run(ranks.init, "nuvec", f"file://{tmp_path}/again")
    assert await job.run(ranks.sum_ranks) == [3] * 3


def gather_own_length():
    length = 2 + dist.get_rank()
    dist.all_gather([torch.zeros(length), torch.zeros(length)], torch.zeros(length))


async def test_a_tensor_that_does_not_fit_what_came_is_a_mismatch(start):
    job = await start(2)
    assert_caused(await job.run(outcome, gather_own_length), "MismatchError", "float32[3]")
    await job[0].run(send, 1, 3)
    assert_caused([await job[1].run(outcome, receive, 0)], "MismatchError", "float32[3]")


def shorten_timeout():
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2))


def barrier_with_timeout(seconds=0.2):
    dist.group.WORLD.barrier(timedelta(seconds=seconds)).wait()


@pytest.mark.parametrize("call", [ranks.sum_ranks, through_work])
async def test_the_groups_timeout_bounds_a_collective_and_names_who_is_late(call, start):
    job = await start(2, timeout=3)
    assert_caused([await job[0].run(outcome, call)], "GroupTimeoutError", "rank 1")


def monitored_barrier():
    (dist if ranks.HAS_BACKENDS else dist.group.WORLD).monitored_barrier(
        timeout=timedelta(seconds=0.2)
    )


@pytest.mark.parametrize("call", [barrier_with_timeout, monitored_barrier])
async def test_a_barrier_has_a_timeout_of_its_own(call, start):
    job = await start(2)
    assert_caused([await job[0].run(outcome, call)], "GroupTimeoutError", "rank 1")


@pytest.mark.parametrize("src", [1, None])
async def test_a_receive_that_timed_out_leaves_the_message_to_the_next(src, start):
    job = await start(2)
    await job[0].run(shorten_timeout)
    assert_caused([await job[0].run(outcome, receive, src)], "GroupTimeoutError")
    await job[1].run(send, 0)
    await job.run(barrier_with_timeout, 30)
    assert await job[0].run(receive, src) == [1, 1]


def wait_in_two_threads():
    work, outcomes = dist.irecv(torch.zeros(1), 1), []
    patient = threading.Thread(
        target=lambda: outcomes.append(outcome(work.wait, timedelta(seconds=1)))
    )
    patient.start()
    outcomes.append(outcome(work.wait))
    patient.join()
    return outcomes


async def test_a_receive_that_timed_out_says_so_to_every_thread(start):
    job = await start(2)
    await job[0].run(shorten_timeout)
    assert_caused(await job[0].run(wait_in_two_threads), "GroupTimeoutError", "no message came")


def begin(kind):
    x = kept["x"] = torch.ones(2)
    kept["work"] = dist.irecv(x.zero_(), 1) if kind == "recv" else dist.all_reduce(x, async_op=True)


def end(seconds=0):
    kept["work"].wait(timedelta(seconds=seconds))
    return kept["x"].tolist()


@pytest.mark.parametrize(("kind", "expected"), [("recv", [1, 1]), ("sum", [2, 2])])
async def test_the_call_goes_on_after_a_wait_with_a_timeout(kind, expected, start):
    job = await start(2)
    await job[0].run(begin, kind)
    for _ in range(2):
        assert_caused([await job[0].run(outcome, end, 0.005)], "GroupTimeoutError")
    await (job[1].run(send, 0) if kind == "recv" else job[1].run(through_work, 2))
    assert await job[0].run(end) == expected


def overlap_across_threads():
    tensors, works = [torch.full((300_000,), i) for i in range(30)], []
    for x in tensors:
        thread = threading.Thread(
            target=lambda x=x: works.append(dist.all_reduce(x, async_op=True))
        )
        thread.start()
        thread.join()
    waiters = [threading.Thread(target=work.wait) for work in works * 2]
    for thread in waiters:
        thread.start()
    for thread in waiters:
        thread.join()
    return [int(x[-1]) for x in tensors]


async def test_threads_may_start_and_wait_for_calls_in_flight(start):
    assert await (await start(2)).run(overlap_across_threads) == [list(range(0, 60, 2))] * 2


def wait_for_ctrl_c(call, *args):
    try:
        print("waiting", flush=True)
        call(*args)
    except KeyboardInterrupt:
        return "interrupted"


def own_ctrl_c():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # in place of asyncio's


@pytest.mark.parametrize("call", [(ranks.sum_ranks,), (through_work,), (receive, 1)])
async def test_ctrl_c_ends_a_wait(call, start):
    job = await start(2)
    await job[0].run(own_ctrl_c)
    job[0].start(wait_for_ctrl_c, *call)
    await job[0].printed("waiting")
    job[0].signal(signal.SIGINT)
    assert await job[0].reply() == "interrupted"


def receive_through_ctrl_c(signals, batch=20):
    tensors = []

    def step():
        tensors.append(torch.full((1,), -1))
        dist.recv(tensors[-1], 1)

    if dist.get_rank() == 1:
        for number in range(signals * batch):
            if number % batch == 0:
                dist.barrier()
            dist.send(torch.tensor([number]), 0)
        return None
    seen = set()
    with keyboard() as press:
        for batches in range(1, signals + 1):
            dist.barrier()
            interrupted(press, step)
            seen.update(map(int, tensors))
            given_up = [tensor.fill_(-2) for tensor in tensors]
            while batches * batch - 1 not in seen:
                step()
                seen.add(int(tensors[-1]))
            assert all(tensor == -2 for tensor in given_up)
            tensors.clear()
    return seen - {-1} == set(range(signals * batch))


async def test_ctrl_c_in_a_receive_loses_no_message_and_writes_nothing_later(start):
    assert await (await start(2)).run(receive_through_ctrl_c, 300) == [True, None]


def sum_with_ctrl_c_as_the_wait_begins():
    def trace(frame, event, _):
        sys.settrace(None)
        signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    tensor = torch.ones(2)
    if dist.get_rank() == 0:
        work = dist.all_reduce(tensor, async_op=True)
        with pytest.raises(KeyboardInterrupt):
            sys.settrace(trace)
            work.wait()
        tensor.fill_(9)
        dist.send(torch.ones(1), 1)
    else:
        dist.recv(torch.ones(1), 0)
        dist.all_reduce(tensor)
    dist.barrier()
    return tensor.tolist(), signal.getsignal(signal.SIGINT) is signal.default_int_handler


async def test_ctrl_c_as_a_wait_begins_cancels_the_collective(start):
    outcomes = await (await start(2)).run(sum_with_ctrl_c_as_the_wait_begins)
    assert outcomes == [([9, 9], True), ([2, 2], True)]


def leave_work_in_flight(fail=False):
    other = 1 - dist.get_rank()
    dist.irecv(torch.zeros(2), other, tag=9).get_future().then(lambda _: None)
    dist.isend(torch.ones(2), other)
    for _ in range(10):
        dist.all_reduce(torch.ones(1 << 20), async_op=True).get_future().then(lambda _: print("."))
    if fail:
        raise ValueError


def join_that_work():
    for _ in range(10):
        through_work(1 << 20)
    return receive(0)


async def test_exiting_finishes_the_work_in_flight(start):
    job = await start(2)
    job[0].finish(leave_work_in_flight)
    assert await job[1].run(join_that_work) == [1, 1]
    assert (await job[0].exit_code(), job[0].output.count(".")) == (0, 10)


async def test_exiting_by_an_exception_waits_for_nobody(start):
    job = await start(2, silence=600)
    job[0].finish(leave_work_in_flight, True)
    assert await job[0].exit_code() == 1
    assert "Fatal" not in job[0].output


async def test_destroying_a_group_ends_its_receives(start):
    job = await start(2)
    await job[0].run(begin, "recv")
    await job[0].run(ranks.destroy)
    assert_caused([await job[0].run(outcome, end)], "GroupClosedError")


async def test_aborting_a_group_ends_its_collectives(start):
    job = await start(2, silence=600)
    await job[0].run(begin, "sum")
    await job[0].run(dist.distributed_c10d._abort_process_group)
    assert_caused([await job[0].run(outcome, end)], "GroupClosedError")


async def test_a_receive_from_any_rank_outlives_the_ranks_that_have_left(start):
    job = await start(3)
    job[2].finish(send, 0)
    assert await job[2].exit_code() == 0
    assert await job[0].run(receive, None) == [1, 1]
    job[0].start(receive, None)
    await job[1].run(send, 0)
    assert await job[0].reply() == [1, 1]


def swap_more_than_the_window():
    other, x, got = 1 - dist.get_rank(), torch.ones(20 << 20), torch.zeros(20 << 20)
    for work in [dist.isend(x, other), dist.irecv(got, other)]:
        work.wait()
    return got.equal(x)


async def test_a_receive_that_nobody_waits_for_lets_a_large_send_end(start):
    assert await (await start(2)).run(swap_more_than_the_window) == [True, True]


def one_life(method):
    ranks.init("nuvec", method)
    groups, x = [dist.group.WORLD, dist.new_group([0, 1])], torch.ones(2)
    for group in groups:
        dist.all_reduce(x, group=group, async_op=True).get_future().wait()
    dist.barrier()
    references = [weakref.ref(each) for each in (x, *groups)]
    del x, group, groups
    dist.destroy_process_group()
    gc.collect()
    return usage()[:2], [reference() for reference in references]


async def comes_back_to(before):
    await until(lambda: usage()[:2] == before)  # The kernel lists a thread a little past its join.


async def test_destroying_a_group_and_making_another_leaks_nothing(start, tmp_path):
    job = await start(2, formed=False)
    lives = [await job.run(one_life, f"file://{tmp_path}/{life}") for life in range(6)]
    for rank, process in enumerate(job):
        assert lives[-1][rank][1] == [None] * 3
        await process.run(comes_back_to, min(life[rank][0] for life in lives[1:]))
