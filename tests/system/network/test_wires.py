"""Links of several wires, over the kernel's cables. scripts/bench/wires.py has their speed."""

import asyncio
import signal
import time

import pytest

from tests.support.namespaces import PORT
from tests.support.processes import PATIENCE, join
from tests.support.programs import MIB, SOON, assert_lost, log_to_output, raise_once_failed
from tests.support.wires import Traffic, until_wires, wires_to

MIXED = ["native", "stream", "native"]
LOAD = SOON - 1  # on top of each promised time


@pytest.fixture
def pair(machines, place):
    """`await pair(engines, rates)` gives two ranks, not yet formed, with a cable for each rate."""

    async def place_pair(engines, rates):
        machines.ring(2, len(rates))
        for wire, megabits in enumerate(rates):
            machines.shape(0, wire, megabits)
        hosts = [[f"10.{wire}.0.{end}:{PORT}" for wire in range(len(rates))] for end in (1, 2)]
        job = await place(engines, hosts=hosts, tcp=(0, 1))
        await job.run(log_to_output)
        return job

    return place_pair


async def until_share(job, wire, least, most):
    """Wait until a wire carries such a share of what rank 0 sends."""
    deadline = time.monotonic() + PATIENCE
    while True:
        before = await job[0].run(wires_to, 1)
        await asyncio.sleep(0.5)
        after = await job[0].run(wires_to, 1)
        sent = [b["bytes_sent"] - a["bytes_sent"] for a, b in zip(before, after, strict=True)]
        if sum(sent) > MIB and least < sent[wire] / sum(sent) < most:
            return
        assert time.monotonic() < deadline, sent


@pytest.mark.parametrize("how", ["pull", "drop", "reset"])
async def test_no_call_notices_a_lost_cable_and_it_is_used_once_it_is_back(
    machines, pair, engine, how
):
    job = await pair([engine] * 2, [100, 100])
    await job.run(join)
    async with Traffic(job) as traffic:
        if how == "pull":
            machines.ip(0, "link set next0 down")
        else:
            machines.cut(0, how, [0])
        for process in job:
            await process.printed("has lost wire 0")
        await traffic.goes_on()
        machines.mend()
        machines.ip(0, "link set next0 up")
        by = time.monotonic() + 5 + LOAD
        await until_share(job, 0, 0.3, 0.7)
        assert time.monotonic() < by
    assert traffic.longest < 1.5 + LOAD
    assert [process.output.count("WARNING") for process in job] == [1, 1]


async def test_the_shares_follow_the_rates(machines, pair, engine):
    job = await pair([engine] * 2, [200, 50])
    await job.run(join)
    async with Traffic(job, [4 * MIB]):
        await until_share(job, 0, 0.75, 0.85)
        machines.shape(0, 0, 20)
        await until_share(job, 0, 0.2, 0.35)
        machines.shape(0, 0, 200)
        await until_share(job, 0, 0.75, 0.85)
    assert all(wire["encrypted"] for wire in await job[0].run(wires_to, 1))


async def test_a_ring_outlasts_each_of_a_links_cables_in_turn(machines, place):
    job = await place(MIXED, hosts=machines.ring(3, 2), tcp=range(3))
    await job.run(join)
    async with Traffic(job) as traffic:
        for wire, states in enumerate([["silent", "up"], ["up", "silent"]]):
            machines.cut(0, "drop", [wire])
            await until_wires(job, states)
            await traffic.goes_on()
            machines.mend()
            await until_wires(job, ["up", "up"])


async def test_a_link_of_one_wire_waits_for_its_cable(machines, pair, engine):
    job = await pair([engine] * 2, [200])
    await job.run(join)
    async with Traffic(job) as traffic:
        machines.ip(0, "link set next0 down")
        await until_wires(job, ["silent"])
        machines.ip(0, "link set next0 up")
        await traffic.goes_on()


async def test_a_pair_forms_while_an_address_is_missing_and_takes_it_up_later(machines, pair):
    job = await pair(MIXED[:2], [100, 100])
    machines.ip(0, "address flush dev next0")
    await job.run(join)
    async with Traffic(job):
        await until_share(job, 1, 0.99, 1.01)
        machines.ip(0, "address add 10.0.0.1/24 dev next0")
        await until_share(job, 1, 0.3, 0.7)


async def test_a_rank_that_ends_is_named_at_once_though_a_cable_is_out(machines, pair, engine):
    job = await pair([engine] * 2, [100, 100])
    await job.run(join)
    job[0].start(raise_once_failed)
    machines.cut(0, "drop", [0])
    job[1].signal(signal.SIGKILL)
    by = time.monotonic() + SOON
    assert_lost([await job[0].failure()], (1,), by)


async def test_a_reset_while_the_peer_is_suspended_is_no_loss(machines, pair, engine):
    job = await pair([engine] * 2, [100, 100])
    await job.run(join)
    job[1].signal(signal.SIGSTOP)
    machines.cut(0, "reset", [0])
    deadline = time.monotonic() + PATIENCE
    while [wire["state"] for wire in await job[0].run(wires_to, 1)] != ["down", "silent"]:
        assert time.monotonic() < deadline
        await asyncio.sleep(0.05)
    job[1].signal(signal.SIGCONT)
    async with Traffic(job):
        pass
