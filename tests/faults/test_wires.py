"""A link outlives its connections. tests/system/network has the same with the kernel's cables."""

import asyncio
import ctypes
import dataclasses
import signal
import socket

import numpy as np
import pytest

import nuvec
from nuvec.api.group import session_of
from nuvec.api.internal import injector_of, start_closing
from nuvec.config.options import Options
from nuvec.net import mending, service, sockets
from nuvec.net.dialler import WireRoute
from nuvec.net.mending import GRACE_SECONDS
from nuvec.observe.surveys import Surveys
from tests.support.clusters import NATIVE_TCP, running
from tests.support.cuts import Detour
from tests.support.forming import until
from tests.support.processes import PATIENCE, join
from tests.support.programs import MIB, TIMEOUT, assert_works, log_to_output
from tests.support.wires import Traffic, until_wires

PAIRS = [("native", "native"), ("stream", "stream"), ("native", "stream")]


async def _join_through(detour, job):
    for rank, hosts in enumerate(detour.hosts):
        job.write_hostfile(rank, hosts)
    await job.run(log_to_output)
    await job.run(join)


@pytest.mark.parametrize(
    ("engines", "encrypt"), [*((pair, 0) for pair in PAIRS[:2]), (PAIRS[2], 1)], ids=str
)
async def test_a_link_of_one_wire_resumes_after_each_reset(start, engines, encrypt):
    job = await start(engines, formed=False, encrypt=encrypt)
    async with Detour(job.hosts, 0) as detour:
        await _join_through(detour, job)
        async with Traffic(job) as traffic:
            for _ in range(4):
                detour.reset()
                await traffic.goes_on()
        for process in job:
            assert 1 <= process.output.count("It has been dialled again") <= 4


def _resume_slowly():
    resume = WireRoute.resume

    async def slowly(route, on_connect):
        on_connect()
        await asyncio.sleep(2 * TIMEOUT)
        return await resume(route, on_connect)

    WireRoute.resume = slowly


async def _gather_much():
    await nuvec.all_gather(np.zeros(2 * MIB, np.uint8))


async def test_the_time_that_a_wire_takes_to_resume_is_neither_silence_nor_a_stall(start):
    job = await start(PAIRS[2], formed=False, timeout=TIMEOUT)
    async with Detour(job.hosts, 0) as detour:
        await _join_through(detour, job)
        await job.run(_resume_slowly)
        detour.slow(1e6)
        job.start(_gather_much)
        await asyncio.sleep(TIMEOUT / 2)  # A heartbeat has counted bytes that are still to come.
        detour.reset()
        detour.mend()
        await job.replies()
        await assert_works(job)


def _note_alarms():
    on_notice, Surveys.heard = Surveys.on_notice, []

    def note(self, sender, notice, now):
        Surveys.heard.append(type(notice).__name__)
        on_notice(self, sender, notice, now)

    Surveys.on_notice = note


async def _ask_and_hear():
    await nuvec.default_group().status()
    await until(lambda: len(Surveys.heard) >= 2)
    return Surveys.heard


async def test_an_alarm_that_is_raised_while_the_only_wire_is_out_arrives_once_it_resumes(start):
    job = await start(PAIRS[2], formed=False)
    async with Detour(job.hosts, 0) as detour:
        await _join_through(detour, job)
        await job.run(_resume_slowly)
        await job.run(_note_alarms)
        detour.reset()
        assert await job.run(_ask_and_hear) == [["StatusQuery", "StatusAnswer"]] * 2


@pytest.mark.parametrize(("engine", "sleeper"), [("native", 0), ("stream", 1)])
async def test_a_reset_is_no_loss_though_one_end_is_slow_to_resume(start, engine, sleeper):
    job = await start([engine] * 3, formed=False, tcp=range(3))
    async with Detour(job.hosts, 0) as detour:
        await _join_through(detour, job)
        job[sleeper].signal(signal.SIGSTOP)
        detour.reset()
        await asyncio.sleep(3 * GRACE_SECONDS)
        job[sleeper].signal(signal.SIGCONT)
        async with Traffic(job, [8]):
            pass


def _hold_the_gil_from_now():
    print("holding", flush=True)
    ctypes.PyDLL(None).usleep(int(3e6 * GRACE_SECONDS))


async def test_a_reset_is_no_loss_to_a_rank_that_holds_the_gil(start):
    job = await start(PAIRS[0], formed=False)
    async with Detour(job.hosts, 0) as detour:
        await _join_through(detour, job)
        job[1].start(_hold_the_gil_from_now)
        await job[1].printed("holding")
        detour.reset()
        await job[1].reply()
        await asyncio.sleep(GRACE_SECONDS)  # longer than a verdict takes
        await assert_works(job)


def _dial_only_once():
    mending._EAGER_SECONDS, mending._LATE_PAUSE = 0, 3600


async def test_a_reset_ends_the_long_pause_after_an_earlier_outage(start):
    job = await start(PAIRS[2], formed=False)
    async with Detour(job.hosts, 0) as detour:
        await _join_through(detour, job)
        await job.run(_dial_only_once)
        for _ in range(3):
            detour.reset()
            await assert_works(job)


@pytest.mark.parametrize("engines", PAIRS[:2], ids=str)
async def test_no_call_notices_a_lost_wire_which_is_used_again_once_it_is_back(start, engines):
    job = await start(engines, formed=False, wires=2)
    async with Detour(job.hosts, 0) as detour:
        await _join_through(detour, job)
        async with Traffic(job) as traffic:
            detour.silence(0)
            await traffic.goes_on()
            await until_wires(job, ["silent", "up"])
            for process in job:
                await process.printed("has lost wire 0")
            detour.mend(0)
            await until_wires(job, ["up", "up"])
            detour.reset(1, for_good=True)
            await traffic.goes_on()
        assert [process.output.count("has lost wire 0") for process in job] == [1, 1]


async def test_a_pair_forms_over_the_wire_that_answers_and_adds_the_other_later(start):
    job = await start(PAIRS[2], formed=False, wires=2)
    job.hosts[1].pop()  # so the ranks have different numbers of addresses, too
    async with Detour(job.hosts, 0) as detour:
        detour.reset(1, for_good=True)
        await _join_through(detour, job)
        await until_wires(job, ["up", "down"])
        detour.mend()
        await until_wires(job, ["up", "up"])
        detour.reset(0, for_good=True)
        async with Traffic(job):
            pass


async def test_a_pair_that_forms_with_a_cable_out_lists_it_once(start):
    job = await start(PAIRS[2], formed=False, wires=2)
    async with Detour(job.hosts, 0) as detour:
        detour.reset(1, for_good=True)
        await _join_through(detour, job)
        await until_wires(job, ["up", "down"])
        detour.mend()
        await until_wires(job, ["up", "up"])


@pytest.mark.parametrize("wrong", ["key", "instance"])
async def test_only_the_groups_own_rank_resumes_a_wire(wrong):
    async def resume_as_another(route):
        if wrong == "key":
            route._options = dataclasses.replace(route._options, key="another " * 4)
        else:
            route._terms = dataclasses.replace(route._terms, instance=bytes(range(16)))
        return await route.resume(lambda: None)

    async with running(NATIVE_TCP, 3) as ranks:
        (wire,) = injector_of(ranks[0]).mender_of(1).wires
        (far,) = injector_of(ranks[1]).mender_of(0).wires
        before = far.connections
        assert await asyncio.wrap_future(service.spawn(resume_as_another(wire.route))) is None
        assert await ranks.each(lambda group: group.all_sum(1)) == [3] * 3
        assert far.connections is before


async def test_a_link_whose_data_cannot_resume_is_lost_though_heartbeats_pass(tcp):
    async with running(tcp, 2, timeout=TIMEOUT) as ranks:
        menders = [injector_of(group).mender_of(1 - group.rank) for group in ranks]
        for mender in menders:
            mender.is_muted = True
        menders[0].wires[0].connections.data.socket.shutdown(socket.SHUT_RDWR)
        await until(lambda: all(mender.status()[0].state == "down" for mender in menders))
        sums = asyncio.gather(*(group.all_sum(1) for group in ranks), return_exceptions=True)
        errors = await asyncio.wait_for(sums, PATIENCE)
        assert [type(error) for error in errors] == [nuvec.PeerLostError] * 2


async def _send_then_scribble():
    group = nuvec.default_group()
    x = np.arange(MIB // 8)
    if group.rank == 1:
        return bool((await group.recv_like(x, 0) == x).all())
    await group.send(x, 1)
    x[:] = 0
    return True


async def test_an_array_may_change_once_it_is_sent_though_it_has_to_go_again(start, engine):
    job = await start([engine] * 2, formed=False)
    async with Detour(job.hosts, 0) as detour:
        await _join_through(detour, job)
        detour.silence()
        assert await job[0].run(_send_then_scribble)
        detour.reset()
        detour.mend()
        assert await job[1].run(_send_then_scribble)


async def test_a_group_that_is_closing_leaves_its_port_to_the_next(start):
    job = await start(PAIRS[0], tcp=range(2))
    job[1].signal(signal.SIGSTOP)
    assert await job[0].run(_close_and_listen, job.hosts[0][0])


async def _close_and_listen(address):
    group = nuvec.default_group()
    start_closing(group)
    await until(lambda: not session_of(group).rank.takes_links)
    return len(await asyncio.wrap_future(service.spawn(sockets.listen(address, 0, Options()))))


async def _send_and_close():
    await _send_then_scribble()
    group = nuvec.default_group()
    closing = asyncio.ensure_future(group.aclose())
    await until(lambda: not session_of(group).rank.takes_links)
    yield
    await closing
    yield


async def test_a_rank_that_is_closing_lets_its_peer_resume_for_its_last_message(start, engine):
    job = await start([engine] * 2, formed=False)
    async with Detour(job.hosts, 0) as detour:
        await _join_through(detour, job)
        detour.silence()
        await job[0].run(_send_and_close)
        detour.reset()
        detour.mend()
        assert await job[1].run(_send_then_scribble)
        await job[0].reply()
