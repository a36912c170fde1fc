"""Each simulated fault shows the other ranks what the real one does."""

import asyncio
import functools
import os
import re
import signal
import time

import numpy as np
import pytest

import nuvec
from nuvec import GroupTimeoutError, Options, PeerLostError
from nuvec.testing import cut, delay, freeze, kill, local_groups, run
from tests.support.clusters import ENGINES, JACCL_MESH, NATIVE, STREAM, running
from tests.support.cuts import Detour
from tests.support.forming import FORM_TIMEOUT
from tests.support.processes import join
from tests.support.programs import nursery, raise_once_failed, start
from tests.support.values import MIB

__all__ = ["nursery", "start"]

TIMEOUT = 1.0  # for tests that wait it out. In the others it is too long to be what ends a wait
each_kind = pytest.mark.parametrize("kind", [NATIVE, STREAM, JACCL_MESH], ids=str)


def seen(error):
    """An error, less its addresses, its calls and the kernel's words."""
    what = re.split(r", during|\. [A-Z]", str(error))[0]
    return type(error), sorted(error.ranks), re.sub(r" \(.*?\)", "", what)


async def error_of(call):
    with pytest.raises(nuvec.NuvecError) as caught:
        await call
    return seen(caught.value)


async def beside(real, simulated):
    """What both show, on both engines. All run at once, since they mostly wait."""
    async with asyncio.TaskGroup() as tasks:
        runs = [tasks.create_task(each(tcp)) for each in (real, simulated) for tcp in ENGINES]
    first, *rest = (task.result() for task in runs)
    assert rest == [first] * 3
    return first


# For a rank to run, be it in a process or not


async def lose_rank_1(fault):
    group = nuvec.default_group()
    if group.rank == 1:
        for peer in (0, 2):
            await group.recv_object(peer)
        fault(group)
        return None
    await group.send_object("ready", 1)
    return await error_of(group.barrier())


def send_signal(number, group):
    os.kill(os.getpid(), number)


def compute(group, seconds):
    time.sleep(seconds)


async def wait_for_rank_1(slow):
    group = nuvec.default_group()
    started = time.monotonic()
    if group.rank == 1:
        slow(group, 1.5 * TIMEOUT)
    starts = await group.all_gather_object(started)
    waited = time.monotonic() - starts[1] > 1.4 * TIMEOUT
    if group.rank == 1:
        slow(group, TIMEOUT)
    error = await error_of(group.barrier(timeout=0.3 if group.rank == 0 else None))
    return waited, error[:2]


# Beside the real faults


@pytest.mark.parametrize(
    ("fault", "number", "timeout", "words"),
    [
        (kill, signal.SIGKILL, 1000, "rank 1 is gone: its connection ended with no goodbye"),
        (freeze, signal.SIGSTOP, TIMEOUT, "rank 1 has been silent for 1 s"),
    ],
    ids=["kill", "freeze"],
)
async def test_a_lost_rank_looks_as_it_does_after_the_real_signal(
    start, fault, number, timeout, words
):
    async def real(tcp):
        job = await start([tcp.engines[0]] * 3, timeout=timeout)
        job.start(lose_rank_1, functools.partial(send_signal, number))
        return await job.without(1).replies()

    async def simulated(tcp):
        return (await tcp.run(lambda _: lose_rank_1(fault), 3, timeout=timeout))[::2]

    assert await beside(real, simulated) == [(PeerLostError, [1], words)] * 2


async def test_a_cut_looks_like_a_link_that_passes_nothing_on(start):
    async def real(tcp):
        job = await start([tcp.engines[0]] * 4, formed=False, timeout=TIMEOUT)
        async with Detour(job.hosts, 1) as detour:
            for rank, hosts in enumerate(detour.hosts):
                job.write_hostfile(rank, hosts)
            await job.run(join)
            detour.silence()
            job.start(raise_once_failed)
            return [seen(error) for error in await job.failures()]

    async def simulated(tcp):
        async with running(tcp, 4, timeout=TIMEOUT) as ranks:
            cut(ranks[1], ranks[2])
            return [seen(await group.wait_failed()) for group in ranks]

    words = "the link between rank 1 and rank 2 has been silent for 1 s"
    assert await beside(real, simulated) == [(PeerLostError, [1, 2], words)] * 4


async def test_a_delay_looks_like_a_rank_that_computes(start):
    async def real(tcp):
        job = await start([tcp.engines[0]] * 3, timeout=TIMEOUT)
        return await job.run(wait_for_rank_1, compute)

    async def simulated(tcp):
        return await tcp.run(lambda _: wait_for_rank_1(delay), 3, timeout=TIMEOUT)

    assert await beside(real, simulated) == [(True, (GroupTimeoutError, [1]))] * 3


# The rest of what they promise


@each_kind
async def test_a_kill_in_mid_transfer_is_named_by_all_and_ends_the_victims_calls(kind):
    async with running(kind, 4, timeout=1000) as ranks:
        parts = await ranks.each(lambda group: group.split(group.rank % 2))
        calls = [group.all_sum(np.ones(MIB)) for group in ranks] + [parts[0].recv_array(1)]
        kill(parts[2])
        assert not ranks[2].health()
        for call in calls:
            assert (await error_of(call))[:2] == (PeerLostError, [2])
        assert "killed by the test" in str(ranks[2].health().error)
        kill(ranks[2])


async def test_a_kill_works_on_mlxs_wire_and_in_a_group_of_one():
    async with local_groups(2, options=Options(wire="mlx")) as (victim, other):
        kill(victim)
        assert (await error_of(other.all_sum(np.ones(1))))[:2] == (PeerLostError, [0])
    async with local_groups(1) as (alone,):
        kill(alone)
        assert (await error_of(alone.barrier()))[:2] == (PeerLostError, [0])


@pytest.mark.parametrize(
    ("fault", "lost"),
    [(kill, [1]), (freeze, [1]), (lambda group: cut(group, 2), [1, 2])],
    ids=["kill", "freeze", "cut"],
)
async def test_after_a_fault_init_backend_forms_a_new_group(fault, lost):
    async def body(group):
        await group.barrier()
        if group.rank == 1:
            fault(group)
        assert sorted((await group.wait_failed()).ranks) == lost
        new = await nuvec.init_backend()
        assert new is nuvec.default_group() and new is not group
        return int(await nuvec.all_sum(np.array(1)))

    short = Options(timeout=TIMEOUT, form_timeout=FORM_TIMEOUT)
    runs = [run(body, 3, backend=backend, options=short) for backend in ("ring", "jaccl")]
    assert await asyncio.gather(*runs) == [[3] * 3] * 2


async def test_two_ranks_name_both_ends_of_a_cut():
    async with running(NATIVE, 2, timeout=TIMEOUT) as ranks:
        cut(*ranks)
        errors = await ranks.each(lambda group: group.wait_failed())
    assert [sorted(error.ranks) for error in errors] == [[0, 1]] * 2


@pytest.mark.parametrize("engine", ["native", "stream"])
async def test_calls_go_on_when_a_wire_is_cut_until_the_last_one_is(engine):
    options = Options(engine=engine, timeout=TIMEOUT, form_timeout=FORM_TIMEOUT)
    async with local_groups(2, wires=2, options=options) as groups:
        with pytest.raises(ValueError, match=r"has 2 wire\(s\), so none is number 2"):
            cut(*groups, wire=2)
        cut(*groups, wire=0)
        totals = await asyncio.gather(*(group.all_sum(np.ones(MIB // 8)) for group in groups))
        assert (np.array(totals) == 2).all()
        assert [wire["state"] for wire in groups[0].stats()["links"][1]["wires"]] == ["down", "up"]
        cut(*groups, wire=1)
        errors = await asyncio.gather(*(group.wait_failed() for group in groups))
    assert [sorted(error.ranks) for error in errors] == [[0, 1]] * 2


@pytest.mark.parametrize(
    ("wires", "error"), [(0, ValueError), (1000, ValueError), (1.5, TypeError)]
)
async def test_a_number_of_wires_is_checked(wires, error):
    with pytest.raises(error, match="wires must be"):
        await run(print, 2, wires=wires)


@pytest.mark.parametrize("last_act", [lambda g: g.barrier(), lambda g: asyncio.Event().wait()])
async def test_a_killed_rank_is_no_failure_and_is_not_waited_for(last_act):
    async def body(group):
        if group.rank == 1:
            kill(group)
            await last_act(group)
        return (await group.wait_failed()).rank

    assert await run(body, 3) == [1, None, 1]


async def test_a_killed_ranks_own_assertion_still_fails_the_test():
    async def body(group):
        if group.rank == 1:
            kill(group)
            assert group.health(), "its own words"
        await group.wait_failed()

    with pytest.raises(AssertionError, match="its own words"):
        await run(body, 2)


@each_kind
async def test_late_calls_keep_their_order_and_can_be_cancelled_until_the_delay_ends(kind):
    async with running(kind, 2) as (slow, other):
        delay(slow, 0.1)
        started, x = time.monotonic(), np.ones(MIB)
        slow.all_sum(x, out=x).close()
        x[:] = -1
        calls = asyncio.gather(slow.send_object("first", 1), slow.all_sum(np.ones((2, 2)).T))
        delay(slow, 0)
        await slow.send_object("second", 1)
        assert [await other.recv_object(0) for _ in range(2)] == ["first", "second"]
        assert time.monotonic() - started > 0.09
        assert (await other.all_sum(np.ones(MIB)) == 2).all() and (x == -1).all()
        assert (await other.all_sum(np.ones((2, 2))) == (await calls)[1]).all()

        delay(slow, 1000)
        delay(slow, 0)
        await asyncio.gather(slow.barrier(), other.barrier())


async def test_a_slow_ranks_own_timeout_starts_when_it_arrives():
    async with local_groups(2) as (slow, other):
        delay(slow, 1.5)
        await asyncio.gather(slow.barrier(timeout=1), other.barrier())
        assert slow.health()


async def test_a_wrong_argument_is_named_and_does_no_harm():
    async with local_groups(4) as groups, local_groups(2) as others:
        for error, words, fault, *arguments in [
            (TypeError, "nuvec.Group", kill, 1),
            (ValueError, "running test", freeze, nuvec.Group.single()),
            (ValueError, "two ends", cut, groups[0], groups[0]),
            (ValueError, "no link to cut", cut, groups[0], groups[2]),
            (ValueError, "different jobs", cut, groups[0], others[1]),
            (ValueError, "no rank 4", cut, groups[0], 4),
            (TypeError, "rank's number", cut, groups[0], "1"),
            (TypeError, "a number", delay, groups[0], "1"),
            (ValueError, "not negative", delay, groups[0], -1),
            (ValueError, "finite", delay, groups[0], float("nan")),
        ]:
            with pytest.raises(error, match=words):
                fault(*arguments)
        await asyncio.gather(*(group.barrier() for group in groups))
    with pytest.raises(ValueError, match="running test"):
        kill(groups[0])
