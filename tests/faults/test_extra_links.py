"""Small collectives over real extra links. The simulation has the races."""

import asyncio
import re
import time

import numpy as np
import pytest

import nuvec
from nuvec import Options
from nuvec.api.internal import session_of
from nuvec.engines.base import EventKind
from nuvec.forming.direct import RingNetwork
from nuvec.net import service
from nuvec.net.stream import PlainStream
from nuvec.protocol.calls.routes import Route
from nuvec.testing.job import Job
from nuvec.wire.control import Reason, heartbeat_interval
from tests.support.clusters import NATIVE, NATIVE_TCP, STREAM, TLS, Ranks, running
from tests.support.forming import until
from tests.support.internals import communicator_of

SUM_BYTES = 4096
SILENT = bytes([Reason.SILENT])


async def sums(group, tag=None):
    """The bits of several, since only a repeated call takes the fast path."""
    x = np.random.default_rng(group.rank).normal(size=SUM_BYTES // 4).astype("f4")
    return {(await group.all_sum(x, tag=tag)).tobytes() for _ in range(8)}


async def on_route(ranks, route):
    await until(lambda: all(communicator_of(g).routes.steady_route is route for g in ranks))


def sent_to(group, peer):
    return group.stats()["links"][peer]["bytes_sent"]


def mute_link(ranks):
    for rank, peer in ((0, 2), (2, 0)):
        session_of(ranks[rank]).mute([peer])


def reset_link(ranks):
    service.call_soon(session_of(ranks[0]).host._network.hang_up, 2)


@pytest.mark.parametrize(
    ("transport", "size"), [(NATIVE_TCP, 4), (NATIVE_TCP, 10), (STREAM, 4), (TLS, 5)], ids=str
)
async def test_small_sums_go_direct_and_come_back_to_the_ring_with_the_same_bits(
    transport, size, caplog
):
    async with running(transport, size) as ranks:
        results = await ranks.each(sums)
        await on_route(ranks, Route.DIRECT)
        before = sent_to(ranks[2], 0)
        results += await ranks.each(sums) + await ranks.each(lambda group: sums(group, "tag"))
        assert sent_to(ranks[2], 0) - before > 16 * SUM_BYTES
        reset_link(ranks)
        await on_route(ranks, Route.RING)
        results += await ranks.each(sums)
        assert len(set.union(*results)) == 1
        # One end may go back on the other's word, before it has seen the loss itself.
        await until(lambda: re.search("rank [02] has lost its extra link to rank", caplog.text))


async def test_closing_does_not_wait_for_an_extra_link_that_fell_silent(tcp):
    async with running(tcp, 4, timeout=600) as ranks:
        await ranks.each(sums)
        await on_route(ranks, Route.DIRECT)
        mute_link(ranks)
        for rank, peer in ((0, 2), (2, 0)):  # As the heartbeats would, after the timeout.
            session = session_of(ranks[rank])
            session.locked(session.driver.handle, [(EventKind.REPORT, rank, peer, SILENT)])
        await on_route(ranks, Route.RING)
        await asyncio.wait_for(ranks.each(lambda group: group.aclose()), 20)


async def test_a_sum_that_waits_on_a_lost_extra_link_blames_that_link_on_every_rank():
    async with running(NATIVE_TCP, 4) as ranks:
        await ranks.each(sums)
        await on_route(ranks, Route.DIRECT)
        early = ranks[0].barrier()
        reset_link(ranks)
        with pytest.raises(nuvec.PeerLostError):
            await early
        await until(lambda: all(communicator_of(group).life.error for group in ranks))
        errors = await ranks.outcomes(sums)
        assert [(type(e), e.ranks) for e in errors] == [(nuvec.PeerLostError, (0, 2))] * 4


@pytest.mark.parametrize(("transport", "size"), [(NATIVE_TCP, 9), (STREAM, 6)], ids=str)
async def test_an_aborted_tag_can_be_used_again_after_a_barrier(transport, size):
    async with running(transport, size) as ranks:
        await ranks.each(lambda group: group.barrier())
        await on_route(ranks, Route.DIRECT)

        async def retry(group):
            for tag in range(6):
                with pytest.raises((nuvec.MismatchError, nuvec.AbortedError)):
                    await group.all_sum(np.ones(1 + group.rank), tag=tag)
                await group.barrier()
                assert await group.all_sum(np.ones(1), tag=tag) == size

        await ranks.each(retry)


async def test_a_call_that_needs_a_link_does_not_inherit_the_deadline_of_an_extra_one(monkeypatch):
    async def dial_nowhere(self, peer, addresses, attempt):
        await asyncio.Event().wait()

    async with running(NATIVE_TCP, 4) as ranks:
        monkeypatch.setattr(RingNetwork, "_dial", dial_nowhere)
        attempts = session_of(ranks[0]).host._network._attempts
        await ranks.each(lambda group: group.barrier())
        await until(lambda: 2 in attempts)
        deadline = attempts[2].scope.deadline
        await asyncio.sleep(0.01)  # The service loop's clock counts whole milliseconds.
        receive = asyncio.create_task(ranks[0].recv_like(np.ones(1), 2))
        await until(lambda: attempts[2].scope.deadline > deadline)
        monkeypatch.undo()  # Only rank 2 can reach the other.
        await ranks[2].send(np.ones(1), 0)
        assert await receive == 1


async def test_a_dial_that_is_dropped_before_its_hello_is_no_cause_for_a_warning(caplog):
    async with running(NATIVE_TCP, 4) as ranks:
        (_, address), *_ = session_of(ranks[2]).host._network._listener.endpoints
        reader, writer = await asyncio.open_connection(*address[:2])
        writer.write_eof()
        await reader.read()
        writer.close()
        assert "dropped a client" not in caplog.text


async def test_ranks_that_share_memory_make_no_extra_links():
    async with running(NATIVE, 4) as ranks:
        await ranks.each(sums)
        assert not any(session_of(group).is_dialling(communicator_of(group)) for group in ranks)
        assert [len(group.stats()["links"]) for group in ranks] == [2] * 4


async def test_ranks_that_turn_them_off_dial_nobody():
    async with running(NATIVE_TCP, 4, extra_links=False) as ranks:
        await ranks.each(sums)
        for group in ranks:
            assert not session_of(group).rank.outbox.dialling
            assert len(group.stats()["links"]) == 2


async def test_no_heartbeat_goes_by_way_of_rank_0_while_a_link_is_half_attached(monkeypatch):
    """Only cables have theirs passed on, and the stream engine takes such a one for nonsense."""
    lend = PlainStream.lend

    def lend_slowly(stream):
        time.sleep(2 * heartbeat_interval(20))
        return lend(stream)

    engines = ("native", "native", "stream", "stream")
    with Job([Options(engine=engine, timeout=20) for engine in engines]) as job:
        ranks = Ranks(await job.form())
        monkeypatch.setattr(PlainStream, "lend", lend_slowly)
        await asyncio.gather(ranks[1].send(np.ones(1), 3), ranks[3].recv_array(1))
        await ranks.each(sums)
        assert all(group.health() for group in ranks)
