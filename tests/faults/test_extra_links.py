"""Small collectives over real extra links. The simulation has the races."""

import asyncio
import time

import numpy as np

from nuvec import Options
from nuvec.api.internal import session_of
from nuvec.net.stream import PlainStream
from nuvec.testing.job import Job
from nuvec.wire.control import heartbeat_interval
from tests.support.clusters import NATIVE, NATIVE_TCP, Ranks, running
from tests.support.internals import communicator_of

SUM_BYTES = 4096


async def sums(group, tag=None):
    """The bits of several, since only a repeated call takes the fast path."""
    x = np.random.default_rng(group.rank).normal(size=SUM_BYTES // 4).astype("f4")
    return {(await group.all_sum(x, tag=tag)).tobytes() for _ in range(8)}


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
