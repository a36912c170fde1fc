"""Groups, views, loops and arguments, and broadcasts beside other calls."""

import asyncio
import concurrent.futures
import os
import threading

import numpy as np
import pytest
import trio

import nuvec
from nuvec.files import broadcast, peers
from nuvec.files.staging import Staging
from nuvec.observe import diagnosis
from nuvec.testing.job import Job
from tests.support.clusters import NATIVE, Ranks, running
from tests.support.folders import noise, read, sharing, write
from tests.support.forming import KEY, until

MODEL = {"weights": noise(100_500), "config": b"{}"}


async def test_a_group_of_one_only_looks_at_its_files(paths):
    write(paths[0], MODEL)
    assert await broadcast(paths[0], group=nuvec.Group.single()) == nuvec.files.Result(
        2, 0, 100_502
    )
    with pytest.raises(nuvec.files.FileError, match="No such file"):
        await broadcast(paths[1], group=nuvec.Group.single())


@pytest.mark.every_loop
async def test_asyncio_trio_and_a_plain_thread_take_part_and_see_progress(ranks, paths):
    write(paths[0], MODEL), write(paths[1], {"config": b"{}"}), write(paths[2], {"config": b"{}"})

    def start(rank):
        seen, caller = [], threading.get_ident()

        def progress(done, total):
            assert threading.get_ident() == caller and total == 100_502
            seen.append(done)

        return broadcast(paths[rank], group=ranks[rank], progress=progress), seen

    async def awaited(rank):
        call, seen = start(rank)
        await call
        return seen

    def blocking():
        call, seen = start(2)
        nuvec.wait(call)
        return seen

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        others = [pool.submit(trio.run, awaited, 1), pool.submit(blocking)]
        for seen in await asyncio.gather(awaited(0), *map(asyncio.wrap_future, others)):
            assert seen == sorted(set(seen)) and seen[0] >= 2 and seen[-1] == 100_502
    assert read(paths[1]) == read(paths[2]) == MODEL


async def test_an_error_in_progress_counts_as_a_cancel(ranks, paths, pause):
    write(paths[0], MODEL)
    calls = [sharing(paths)(group) for group in ranks[:2]]
    with pytest.raises(ZeroDivisionError):
        await broadcast(paths[2], group=ranks[2], progress=lambda done, total: 1 / 0)
    pause.resume.set()
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert list(map(type, outcomes)) == [nuvec.AbortedError] * 2


async def test_it_goes_on_beside_other_broadcasts_and_untagged_calls(tcp, paths):
    write(paths[0], {"a": noise(50_000, 1), "b": noise(50_000, 2), "c/d": b"d"})

    async def body(group):
        calls = [broadcast(paths[group.rank] / name, group=group) for name in "abc"]
        copying = asyncio.gather(*calls)
        while not await group.all_min(np.array(copying.done())):
            assert await group.broadcast(np.array(group.rank), 1) == 1
        await copying

    async with running(tcp, 3) as ranks:
        await ranks.each(body)
    assert read(paths[1]) == read(paths[2]) == read(paths[0])


async def test_views_pair_by_tag_in_any_order(ranks, paths):
    write(paths[0], {"a": b"1", "b": b"2"})

    async def handle(group, name):
        async with group.tagged(name) as view:
            call = broadcast(paths[group.rank] / name, group=view)
            await asyncio.gather(call, view.barrier())

    await ranks.each(lambda g: asyncio.gather(*(handle(g, n) for n in ("ba" if g.rank else "ab"))))
    assert read(paths[1]) == read(paths[2]) == read(paths[0])


async def test_an_abort_of_its_views_block_ends_it(ranks, paths, pause):
    write(paths[0], MODEL)
    blocks = [group.tagged("load") for group in ranks]
    calls = [sharing(paths)(block.__enter__()) for block in blocks]
    await until(pause.reached.is_set)
    blocks[2].__exit__(KeyError, KeyError(), None)
    outcomes = await asyncio.gather(*calls[1:], return_exceptions=True)
    pause.resume.set()
    outcomes += await asyncio.gather(calls[0], return_exceptions=True)
    assert all(isinstance(e, nuvec.AbortedError) and "KeyError" in str(e) for e in outcomes)
    for block in blocks[:2]:
        block.__exit__(None, None, None)


async def test_a_second_broadcast_to_a_path_waits_for_the_first(paths, pause, monkeypatch):
    write(paths[0], MODEL)
    given, has_waited = [paths[0], paths[1]], threading.Event()
    monkeypatch.setattr(Staging, "is_busy", lambda s, f=Staging.is_busy: has_waited.set() or f(s))
    async with running(NATIVE, 4) as ranks:
        parts = await ranks.each(lambda group: group.split(group.rank % 2))
        first = asyncio.gather(*map(sharing(given), parts[::2]))
        await until(pause.reached.is_set)
        second = asyncio.gather(*map(sharing(given), parts[1::2]))
        await until(has_waited.is_set)
        pause.resume.set()
        assert [each.bytes_received for each in await first + await second] == [0, 100_502, 0, 0]
    assert read(paths[1]) == MODEL


async def test_the_status_shows_a_disk_that_stalls_every_rank_at_once(ranks, paths, monkeypatch):
    """As a network disk does. No rank then waits for another."""
    for path in paths[:3]:
        write(path, MODEL)
    stalled, resume = set(), threading.Event()

    def readv(*arguments, real=os.readv):
        stalled.add(threading.get_ident())
        resume.wait(60)
        return real(*arguments)

    monkeypatch.setattr(os, "readv", readv)
    monkeypatch.setattr(diagnosis, "STALL_SECONDS", 0)
    copying = asyncio.ensure_future(ranks.each(sharing(paths)))
    await until(lambda: len(stalled) == 3)
    status = await ranks[1].status()
    resume.set()
    await copying
    assert not status["well"] and "wait for their disks" in status["summary"]
    for path, each in zip(paths, status["ranks"], strict=False):
        assert [call["description"] for call in each["calls"]] == [f"files.broadcast of '{path}'"]
    assert not any(each["calls"] for each in (await ranks[1].status())["ranks"])


async def test_ranks_that_name_different_roots_change_nothing(ranks, paths):
    write(paths[0], {"a": b"0"}), write(paths[2], {"a": b"2"})
    outcomes = await ranks.outcomes(lambda g: broadcast(paths[g.rank], g.rank & 2, group=g))
    for error in outcomes:
        assert isinstance(error, nuvec.MismatchError) and "rank 2: root=2" in str(error)
    assert read(paths[0].parent) == {"rank0": None, "rank0/a": b"0", "rank2": None, "rank2/a": b"2"}


@pytest.mark.parametrize(
    ("wrong", "kind"),
    [
        ({"path": ""}, ValueError),
        ({"path": "a\0"}, ValueError),
        ({"path": None}, TypeError),
        ({"root": 3}, ValueError),
        ({"root": True}, TypeError),
        ({"progress": True}, TypeError),
        ({"progress": asyncio.sleep}, TypeError),
    ],
)
async def test_a_wrong_argument_on_one_rank_is_a_mismatch_on_the_others(ranks, paths, wrong, kind):
    with pytest.raises(kind):
        broadcast(**{"path": paths[1], "group": ranks[1], **wrong})
    for call in [sharing(paths)(ranks[rank]) for rank in (0, 2)]:
        with pytest.raises(nuvec.MismatchError, match="rank 1: a wrong argument"):
            await call


async def test_op_timeout_bounds_the_wait_for_a_rank_to_call(paths):
    write(paths[0], MODEL)
    async with running(NATIVE, 2, op_timeout=0.05) as ranks:
        with pytest.raises(nuvec.GroupTimeoutError):
            await sharing(paths)(ranks[0])
        with pytest.raises((nuvec.AbortedError, nuvec.GroupTimeoutError), match="rank 0"):
            await sharing(paths)(ranks[1])
        assert ranks[0].health()


@pytest.mark.parametrize("own", [1, None])
async def test_nobody_waits_for_ever_for_a_rank_that_gave_up_as_the_last_one_called(paths, own):
    """The last rank's first collective may end well before the news of that timeout comes."""
    write(paths[0], MODEL)
    with Job([nuvec.Options(key=KEY, timeout=20, op_timeout=each) for each in (1, own)]) as job:
        ranks = Ranks(await job.form())
        opening, call = peers.introduce(ranks[0], 0), sharing(paths)(ranks[1])
        await opening
        with pytest.raises(nuvec.GroupTimeoutError, match="rank 0"):
            await call
        await ranks.each(sharing(paths))
    assert read(paths[1]) == MODEL
