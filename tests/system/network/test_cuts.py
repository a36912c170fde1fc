"""Links that the kernel's packet filter cuts."""

import signal
import time

import pytest

import nuvec
from tests.support.processes import join
from tests.support.programs import (
    MIB,
    SOON,
    TIMEOUT,
    assert_works,
    raise_once_failed,
    sum_for_ever,
)


@pytest.mark.parametrize("busy", [True, False], ids=["busy", "idle"])
@pytest.mark.parametrize("how", ["drop", "reset"])
@pytest.mark.parametrize(
    ("size", "wires", "cut"),
    [(4, 1, [0]), (4, 2, [0, 1])],
    ids=["one-wire", "both-wires"],
)
async def test_a_cut_link_fails_all_ranks_with_both_its_ends_and_they_form_again(
    machines, place, engine, size, wires, cut, how, busy
):
    job = await place([engine] * size, hosts=machines.ring(size, wires), timeout=TIMEOUT)
    await job.run(join)
    if busy:
        await job.run(sum_for_ever, 4 * MIB)
    else:
        job.start(raise_once_failed)
    machines.cut(0, how, cut)
    await _assert_both_ends(job, (0, 1))
    machines.mend()
    await job.run(join)
    await assert_works(job)


@pytest.mark.parametrize("busy", [True, False], ids=["busy", "idle"])
async def test_two_ranks_with_nothing_left_between_them_name_both_ends(
    machines, place, engine, busy
):
    job = await place([engine] * 2, hosts=machines.ring(2), timeout=TIMEOUT)
    await job.run(join)
    if busy:
        await job.run(sum_for_ever, 4 * MIB)
    else:
        job.start(raise_once_failed)
    for rank in (0, 1):
        machines.cut(rank, "drop")
    await _assert_both_ends(job, (0, 1))


async def test_a_rank_cut_off_on_both_sides_is_named_by_the_rest(machines, place, engine):
    job = await place([engine] * 4, hosts=machines.ring(4), timeout=TIMEOUT)
    await job.run(join)
    job.start(raise_once_failed)
    job[2].signal(signal.SIGSTOP)  # so that both cuts come at one moment for its neighbours
    for rank in (1, 2):
        machines.cut(rank, "drop")
    job[2].signal(signal.SIGCONT)
    assert [error.ranks for error in await job.without(2).failures()] == [(2,)] * 3
    assert isinstance(await job[2].failure(), nuvec.PeerLostError)


async def _assert_both_ends(job, ends):
    by = time.monotonic() + TIMEOUT + SOON
    for error in await job.failures():
        assert (type(error), sorted(error.ranks)) == (nuvec.PeerLostError, list(ends))
        assert error.raised_at < by
