"""What a rank records. tests/cli/test_trace.py has the merging."""

import asyncio
import os
import threading

import numpy as np
import pytest

import nuvec
from nuvec.config.options import TRACE
from nuvec.observe import recordings, trace_files, trace_format, tracing
from nuvec.testing import kill
from tests.support.clusters import NATIVE, running

X = np.ones(1024, np.float32)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(TRACE, str(tmp_path / "new"))
    monkeypatch.setattr(tracing, "_PERIOD", 0.02)
    return tmp_path / "new"


def calls_of(folder, rank):
    tracing.wait_for_writers()
    (recording,) = [each for each in recordings.read(folder) if each.header.rank == rank]
    return sorted(recording.calls.values())


async def until(condition):
    async with asyncio.timeout(60):
        while not (value := condition()):
            await asyncio.sleep(0.01)
    return value


async def test_each_call_is_recorded_and_every_rank_compares_clocks(transport, folder):
    async with running(transport, 3) as ranks:
        await ranks.each(lambda group: group.all_sum(X))
        await ranks.each(lambda group: group.barrier(tag="\x1b\ud800"))
        await asyncio.gather(ranks[0].send(X, 1, tag=7), ranks[1].recv_like(X, 0, tag=7))
        await until(lambda: all(each.offsets for each in recordings.read(folder)))
    calls = calls_of(folder, 0)
    assert [(call.name, call.tag, call.size, call.peer, call.outcome) for call in calls] == [
        ("all_sum", None, 4096, -1, ""),
        ("barrier", r"'\x1b\ud800'", 0, -1, ""),
        ("send", "7", 4096, 1, ""),
    ]
    assert all(call.started < call.ended for call in calls)
    assert calls_of(folder, 1)[-1].size == 4096
    for recording in recordings.read(folder):  # One process has one clock.
        assert all(each.least <= 0 <= each.most for each in recording.offsets)


async def test_a_broadcast_has_its_size_on_every_rank_but_in_stats_on_the_root(folder):
    async with running(NATIVE, 2) as (root, other):
        for sent in (X, {"a": X}):
            await asyncio.gather(root.broadcast(sent), other.broadcast(None))
            await asyncio.gather(root.broadcast(sent), other.broadcast(sent))
        await asyncio.gather(root.broadcast(X, out=X), other.broadcast(None, out=X.copy()))
        totals = [group.stats()["operations"]["broadcast"]["bytes"] for group in (root, other)]
        assert totals == [5 * 4096, 0]
    for rank in range(2):
        assert [call.size for call in calls_of(folder, rank)] == [4096] * 5


async def test_repeated_calls_are_recorded_as_the_first_of_their_kind_was(folder):
    async with running(NATIVE, 2) as (root, other):
        for _ in range(20):
            for start in (
                lambda g: g.all_sum(X),
                lambda g: g.broadcast(None if g.rank else X),
                lambda g: g.broadcast(x := X.copy(), out=x),
                lambda g: g.recv_like(X, 0) if g.rank else g.send(X, 1),
            ):
                for call in [start(root), start(other)]:
                    await call
    for rank in range(2):
        calls = calls_of(folder, rank)
        assert [(c.name, c.size, c.peer) for c in calls] == 20 * [
            (c.name, 4096, c.peer) for c in calls[:4]
        ]
        assert [call.number for call in calls if call.peer < 0] == list(range(60))


async def test_a_call_of_several_requests_is_recorded_once_however_it_ends(folder):
    tree = {"a": X, "b": X.astype(np.int32)}
    async with running(NATIVE, 3) as ranks:
        await ranks.each(lambda group: group.all_sum(tree))
        await asyncio.gather(ranks[0].recv_any(), ranks[2].send(X, 0))
        ranks[0].recv_any().close()
        with pytest.raises(nuvec.GroupTimeoutError):
            await ranks[0].recv_any(timeout=0.01)
        with pytest.raises(nuvec.GroupTimeoutError):
            await ranks[0].all_sum(tree, tag="alone", timeout=0.01)
    assert [(call.name, call.outcome, call.peer) for call in calls_of(folder, 0)] == [
        ("all_sum", "", -1),
        ("recv_any", "", 2),
        ("recv_any", "cancelled", -1),
        ("recv_any", "GroupTimeoutError", -1),
        ("all_sum", "GroupTimeoutError", -1),
    ]


async def test_calls_in_flight_show_and_so_does_an_error_that_nobody_has_seen_yet(folder):
    async with running(NATIVE, 2) as (zero, one):
        calls = zero.all_sum(X), zero.recv_array(1)
        await until(lambda: len(recordings.read(folder)[0].calls) == 2)
        assert {call.outcome for call in recordings.read(folder)[0].calls.values()} == {
            "unfinished"
        }
        kill(one)
        await zero.wait_failed()
        await zero.aclose()
        assert [call.outcome for call in calls_of(folder, 0)] == ["PeerLostError"] * 2
        await asyncio.gather(*calls, return_exceptions=True)


async def test_on_mlxs_wire_calls_are_recorded_with_no_notice(folder):
    async with running(NATIVE, 2, wire="mlx", key=None) as ranks:
        await ranks.each(lambda group: group.all_sum(X))
        await until(lambda: recordings.read(folder)[1].calls)
        assert (await ranks.each(lambda group: group.all_sum(X)))[0][0] == 2
    assert len(calls_of(folder, 1)) == 2


async def test_with_no_variable_nothing_runs(monkeypatch):
    monkeypatch.delenv(TRACE, raising=False)
    async with running(NATIVE, 2):
        assert "nuvec-trace" not in [thread.name for thread in threading.enumerate()]


async def test_a_folder_that_cannot_be_written_is_a_config_error(transport, folder):
    folder.touch()
    with pytest.raises(nuvec.ConfigError, match=f"{TRACE}=.* must name a folder"):
        async with running(transport, 2):
            pass


async def test_a_full_disk_stops_the_trace_and_not_the_job(folder, monkeypatch, caplog):
    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(trace_files.TraceFiles, "write", fail)
    async with running(NATIVE, 2) as ranks:
        await until(lambda: caplog.text.count("has stopped its trace: [Errno 28]") == 2)
        await ranks.each(lambda group: group.barrier())


def call_at(time):
    return trace_format.Call(time, time + 0.5, "", "barrier", b"barrier", None, 0, -1, 0, b"")


@pytest.mark.parametrize(("groups", "calls"), [(1, 2000), (20, 100), (100, 1)])
def test_a_rank_keeps_only_its_newest_calls(tmp_path, monkeypatch, groups, calls):
    monkeypatch.setattr(trace_files, "MAX_BYTES", 1 << 14)
    trace_files.TraceFiles(tmp_path, trace_format.Header("other", 10, "", b"", 0.0)).close()
    for group in range(groups):
        files = trace_files.TraceFiles(tmp_path, trace_format.Header(str(group), 1, "", b"", 0.0))
        batches = (trace_format.Batch([call_at(group * calls + n)], []) for n in range(calls))
        files.write(batches, trace_format.State([], []), sync=False)
        files.close()
    sizes = [path.stat().st_size for path in tmp_path.glob("rank-1-*")]
    assert sum(sizes) <= 1 << 14 and len(sizes) <= trace_files.MAX_FILES
    *ours, other = recordings.read(tmp_path)
    kept = sorted(started for each in ours for started in each.calls)
    assert kept == list(range(groups * calls))[-len(kept) :] and len(kept) >= 64
    assert other.header.rank == 10


def test_a_busy_group_does_not_push_out_the_file_that_a_quiet_one_is_writing(tmp_path, monkeypatch):
    monkeypatch.setattr(trace_files, "MAX_BYTES", 1 << 12)
    quiet, busy = (
        trace_files.TraceFiles(tmp_path, trace_format.Header(name, 0, "", b"", 0.0))
        for name in ("quiet", "busy")
    )
    for n in range(100):
        for path in tmp_path.iterdir():  # A period passes.
            os.utime(path, (0, path.stat().st_mtime - 1))
        quiet.write([], trace_format.State([call_at(n)], []), sync=False)
        busy.write([trace_format.Batch([call_at(n)], [])], trace_format.State([], []), sync=False)
    quiet.close()
    busy.close()
    kept = {each.header.recording: list(each.calls) for each in recordings.read(tmp_path)}
    assert kept["quiet"] == [99] and 0 not in kept["busy"]


def test_a_long_wait_does_not_push_out_the_calls_that_led_to_it(tmp_path, monkeypatch):
    monkeypatch.setattr(trace_files, "MAX_BYTES", 1 << 12)
    files = trace_files.TraceFiles(tmp_path, trace_format.Header("", 0, "", b"", 0.0))
    files.write([trace_format.Batch([call_at(0)], [])], trace_format.State([], []), sync=True)
    for _ in range(200):
        files.write([], trace_format.State([call_at(1)], []), sync=False)
    files.close()
    assert list(recordings.read(tmp_path)[0].calls) == [0, 1]


def test_a_file_that_is_cut_anywhere_gives_the_records_before_the_cut():
    records = [trace_format.Header("", 0, "", b"", 0.0), trace_format.Batch([call_at(1.0)], [])]
    data = trace_format.MAGIC + b"".join(map(trace_format.pack, records))
    assert list(trace_format.unpack(data + bytes(100))) == records
    for length in range(len(data)):
        assert list(trace_format.unpack(data[:length])) in ([], records[:1])
