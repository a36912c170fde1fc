"""Small collectives over real extra links. The simulation has the races."""

import asyncio
import socket
import time

import numpy as np
import pytest

import nuvec
from nuvec import Options
from nuvec.api.group import session_of
from nuvec.api.internal import injector_of
from nuvec.net.stream import PlainStream
from nuvec.testing.job import Job
from nuvec.wire.control import heartbeat_interval
from tests.support.clusters import NATIVE, NATIVE_TCP, STREAM, TLS, Ranks, running

SUM_BYTES = 4096


async def sums(group, tag=None):
    """The bits of several, since only a repeated call is started in C."""
    x = np.random.default_rng(group.rank).normal(size=SUM_BYTES // 4).astype("f4")
    return {(await group.all_sum(x, tag=tag)).tobytes() for _ in range(8)}


def sent_to(group, peer):
    return group.stats()["links"][peer]["bytes_sent"]


@pytest.mark.parametrize(
    ("transport", "size"), [(NATIVE_TCP, 4), (NATIVE_TCP, 10), (STREAM, 4), (TLS, 5)], ids=str
)
async def test_small_sums_go_direct_from_the_first_with_the_rings_bits(transport, size):
    async with running(transport, size) as ranks:
        results = await ranks.each(sums) + await ranks.each(lambda group: sums(group, "tag"))
        assert sent_to(ranks[2], 0) > 16 * SUM_BYTES
    async with running(transport, size, extra_links=False) as ranks:
        assert len(set.union(*results, *await ranks.each(sums))) == 1
        assert [len(group.stats()["links"]) for group in ranks] == [2] * size


@pytest.mark.parametrize(
    ("size", "members", "goes_direct"), [(5, (0, 1, 2, 3), True), (10, (0, 1, 3, 4), False)]
)
async def test_a_split_group_goes_direct_if_its_parent_has_the_links(size, members, goes_direct):
    async with running(NATIVE_TCP, size) as ranks:
        parts = await ranks.each(lambda group: group.split(int(group.rank in members)))
        part = Ranks(parts[rank] for rank in members)
        assert len(set.union(*await part.each(sums))) == 1
        links = part[2].stats()["links"]
        assert (0 in links and links[0]["bytes_sent"] > 8 * SUM_BYTES) == goes_direct


@pytest.mark.parametrize(("transport", "size"), [(NATIVE_TCP, 9), (STREAM, 6)], ids=str)
async def test_an_aborted_tag_can_be_used_again_after_a_barrier(transport, size):
    async def retry(group):
        for tag in range(6):
            with pytest.raises((nuvec.MismatchError, nuvec.AbortedError)):
                await group.all_sum(np.ones(1 + group.rank), tag=tag)
            await group.barrier()
            assert await group.all_sum(np.ones(1), tag=tag) == size

    async with running(transport, size) as ranks:
        await ranks.each(retry)


@pytest.mark.parametrize("transport", [NATIVE_TCP, STREAM], ids=str)
async def test_an_idle_extra_link_that_is_reset_is_dialled_again(transport):
    async with running(transport, 4) as ranks:
        (wire,) = injector_of(ranks[0]).mender_of(2).wires
        for stream in (first := wire.connections):
            stream.socket.shutdown(socket.SHUT_RDWR)
        parts = Ranks(await ranks.each(lambda group: group.split(group.rank % 2)))
        assert await parts.each(lambda group: group.all_sum(1)) == [2] * 4
        assert wire.connections is not first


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
        assert [len(group.stats()["links"]) for group in ranks] == [2] * 4


async def test_if_one_rank_turns_them_off_all_keep_the_ring():
    with Job([Options(shared_memory=False, extra_links=rank != 3) for rank in range(5)]) as job:
        ranks = Ranks(await job.form())
        assert len(set.union(*await ranks.each(sums))) == 1
        assert [len(group.stats()["links"]) for group in ranks] == [2] * 5


async def test_no_heartbeat_goes_by_way_of_rank_0_while_a_link_is_half_attached(monkeypatch):
    """Only cables have theirs passed on, and the stream engine takes such a one for nonsense."""
    lend = PlainStream.lend

    def lend_slowly(stream):
        time.sleep(2 * heartbeat_interval(20))
        return lend(stream)

    engines = ("native", "native", "stream", "stream")
    with Job([Options(engine=engine, timeout=20, extra_links=False) for engine in engines]) as job:
        ranks = Ranks(await job.form())
        monkeypatch.setattr(PlainStream, "lend", lend_slowly)
        await asyncio.gather(ranks[1].send(np.ones(1), 3), ranks[3].recv_array(1))
        await ranks.each(sums)
        assert all(group.health() for group in ranks)
