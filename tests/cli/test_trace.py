import io
import itertools
import json
import random
from collections import defaultdict

import pytest

from nuvec.cli import main
from nuvec.config.options import TRACE
from nuvec.observe import chrome, clocks, trace_format
from nuvec.observe.recordings import Recording
from tests.support.command import run_nuvec


def tracks(text):
    """Each process's calls by its name, once the text has passed the Trace Event Format's rules."""
    names, calls, rows = {}, defaultdict(list), defaultdict(list)
    for event in json.loads(text)["traceEvents"]:
        assert type(event["pid"]) is type(event["tid"]) is int and event["name"]
        if event["ph"] == "X":
            assert event["ts"] >= 0 and event["dur"] >= 0
            calls[names[event["pid"]]].append(event)
            rows[event["tid"]].append(event)
        else:
            assert event["ph"] == "M"
            if event["name"] == "process_name":
                names[event["pid"]] = event["args"]["name"].partition(" (")[0]
    for row in rows.values():
        for one, other in itertools.pairwise(row):
            assert one["pid"] == other["pid"] and one["ts"] + one["dur"] < other["ts"]
    return calls


# Rank 1 stands for another machine: it booted at another time, and its time of day is wrong.
CRASHING = """
import os, pathlib, signal, time
if os.environ["MLX_RANK"] == "1":
    time.monotonic = lambda real=time.monotonic: real() + 5000
    time.time = lambda real=time.time: real() - 37
import numpy, nuvec
from nuvec.observe.recordings import read
group = nuvec.wait(nuvec.init_backend(strict=True))
for step in range(20):
    nuvec.wait(group.all_sum(numpy.ones(1024, "f4"), tag=f"step {step}"))
waiting = group.recv_array(1 - group.rank)
if group.rank == 1:
    folder = pathlib.Path(os.environ["NUVEC_DISTRIBUTED_TRACE"])
    while len(read(folder)[1].calls) < 21 or not read(folder)[1].offsets:
        time.sleep(0.02)
    os.kill(os.getpid(), signal.SIGKILL)
nuvec.wait(group.wait_failed())
"""


def test_a_job_that_crashed_shows_every_call_on_one_timeline(tmp_path, capsys):
    (tmp_path / "job.py").write_text(CRASHING)
    done = run_nuvec("launch", "-n", 2, "job.py", variables={TRACE: "traces"}, cwd=tmp_path)
    assert done.returncode == 137, done.stderr
    assert main(["trace", str(tmp_path), "-o", str(tmp_path / "out.json")]) == 0
    said = capsys.readouterr().err
    assert "42 calls of ranks 0, 1" in said and "clocks agree to within" in said
    doubt = float(said.split()[-2]) * 1e3 + 10
    (*zero, lost), (*one, unfinished) = tracks((tmp_path / "out.json").read_text()).values()
    assert lost["name"] == "recv (PeerLostError)"
    assert unfinished["name"] == "recv (unfinished)" and unfinished["args"]["peer"] == 0
    for step, pair in enumerate(zip(zero, one, strict=True)):
        # No rank can finish a sum before all have begun it.
        assert max(e["ts"] for e in pair) <= min(e["ts"] + e["dur"] for e in pair) + doubt
        for event in pair:
            assert (event["args"]["tag"], event["args"]["bytes"]) == (f"'step {step}'", 4096)
            assert event["args"]["wait_ms"] == pytest.approx(event["dur"] / 1e3, rel=0.5)


def recording(rank, clock, epoch=0.0, spans=()):
    made = Recording(trace_format.Header(str(rank), rank, "host", clock, epoch))
    for start, end in spans:
        made.calls[start] = trace_format.Call(
            start, end, "", "barrier", b"barrier", None, 0, -1, 0, b""
        )
    return made


def test_clocks_that_drift_are_followed_through_the_ranks_between():
    rng = random.Random(0)
    shows = [lambda t: t, lambda t: 9000 + t * 1.00005, lambda t: 70 + t * 0.9999]
    ranks = [recording(rank, bytes([rank]), rng.uniform(-99, 99)) for rank in range(3)]
    for step, (ours, theirs) in itertools.product(range(1200), [(0, 1), (2, 1)]):
        now = step / 2
        ahead = shows[theirs](now) - shows[ours](now)
        # Every other exchange is held up, in one direction.
        there, back = rng.uniform(1e-5, 1e-4), rng.uniform(1e-5, 1e-4) + step % 2 * 0.02
        offset = trace_format.Offset(bytes([theirs]), shows[ours](now), ahead - back, ahead + there)
        ranks[ours].offsets.add(offset)
    timelines = clocks.align(ranks)
    for now in range(5, 595, 7):
        times = [timelines[bytes([rank])].convert([shows[rank](now)])[0] for rank in range(3)]
        assert times == pytest.approx([now] * 3, abs=1e-4)


def test_one_machines_ranks_agree_exactly_and_strangers_go_by_the_time_of_day():
    ranks = [recording(0, b"a", 100.0), recording(1, b"b", 100.5), recording(2, b"c", 130.0)]
    ranks[0].offsets.add(trace_format.Offset(b"b", 1.0, -0.001, 0.009))
    timelines = clocks.align(ranks)
    assert [timelines[clock].convert([5.0])[0] for clock in (b"a", b"b", b"c")] == [5, 5, 35]
    assert timelines[b"c"].reference != timelines[b"b"].reference


def test_calls_that_overlap_get_rows_of_their_own_and_a_restart_stays_on_its_track():
    spans = [(1.0, 3.0), (2.0, 4.0), (3.5, 5.0)]
    ranks = [recording(0, b"a", spans=spans), recording(0, b"b", spans=[(9.0, 10.0)])]
    file = io.BytesIO()
    assert chrome.write(file, ranks, clocks.align(ranks)) == 4
    calls = tracks(file.getvalue())["rank 0"]
    assert [call["ts"] for call in calls] == [0, 1e6, 2.5e6, 8e6]
    assert [call["tid"] - calls[0]["tid"] for call in calls] == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (None, "there is no folder"),
        ({"notes.txt": "", f"empty{trace_format.SUFFIX}": ""}, "holds no recordings"),
        (
            {f"odd{trace_format.SUFFIX}": "{}"},
            "odd.nuvec-trace': it is not a trace of this version",
        ),
    ],
)
def test_a_wrong_folder_is_explained_and_nothing_is_written(tmp_path, capsys, files, words):
    for name, text in (files or {}).items():
        (tmp_path / "in").mkdir(exist_ok=True)
        (tmp_path / "in" / name).write_text(text)
    assert main(["trace", str(tmp_path / "in"), "-o", str(tmp_path / "out")]) != 0
    assert words in capsys.readouterr().err and not (tmp_path / "out").exists()
