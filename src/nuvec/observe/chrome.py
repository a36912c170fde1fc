"""Writes Chrome's Trace Event Format: a process for each rank, and a complete event per call."""

import heapq
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, TypeAlias

import msgspec
import numpy as np

from nuvec.observe.clocks import Timeline
from nuvec.observe.recordings import Recording
from nuvec.observe.trace_format import Call
from nuvec.wire.calls import shown

_Event: TypeAlias = dict[str, Any]
_Span: TypeAlias = tuple[int, int, Call]  # from and to, in nanoseconds


def write(
    file: BinaryIO, recordings: Sequence[Recording], timelines: Mapping[bytes, Timeline]
) -> int:
    """`recordings` are in the order of their ranks. Returns the number of calls."""
    starts = (
        timelines[each.header.clock].convert([min(each.calls)])[0]
        for each in recordings
        if each.calls
    )
    zero = min(starts, default=0.0)
    threads = itertools.count(
        recordings[-1].header.rank + 2
    )  # Perfetto wants them apart from pids.
    separator = b""
    file.write(b'{"displayTimeUnit":"ns","traceEvents":[\n')
    for rank, group in itertools.groupby(recordings, lambda each: each.header.rank):
        own = list(group)
        hosts = ", ".join(sorted({each.header.host for each in own}))
        spans = [span for each in own for span in _spans(each, timelines[each.header.clock], zero)]
        spans.sort(key=lambda span: span[0])
        # Viewers take process 0 for the kernel's.
        for event in _track(rank + 1, f"rank {rank} ({hosts})", spans, threads):
            file.write(separator + msgspec.json.encode(event))
            separator = b",\n"
    file.write(b"\n]}\n")
    return sum(len(each.calls) for each in recordings)


def _spans(recording: Recording, timeline: Timeline, zero: float) -> Iterable[_Span]:
    calls = recording.calls.values()

    def nanoseconds(readings: list[float]) -> Any:
        return np.rint((timeline.convert(readings) - zero) * 1e9).astype(np.int64).tolist()

    starts = nanoseconds([call.started for call in calls])
    ends = nanoseconds([max(call.started, call.ended) for call in calls])
    return zip(starts, ends, calls, strict=True)


def _track(pid: int, name: str, spans: list[_Span], threads: Iterator[int]) -> Iterator[_Event]:
    """A thread's events may not overlap, so each call goes to the first row that is free."""
    yield _metadata("process_name", pid, pid, name=name)
    yield _metadata("process_sort_index", pid, pid, sort_index=pid)
    free: list[int] = []
    busy: list[tuple[int, int]] = []  # until when, and the thread
    for start, end, call in spans:
        while busy and busy[0][0] < start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        if not free:
            free.append(next(threads))
            yield _metadata("thread_name", pid, free[0], name="calls")
        tid = heapq.heappop(free)
        heapq.heappush(busy, (end, tid))
        yield {
            "ph": "X",
            "cat": "nuvec",
            "name": f"{call.name} ({call.outcome})" if call.outcome else call.name,
            "pid": pid,
            "tid": tid,
            "ts": start / 1e3,
            "dur": (end - start) / 1e3,
            "args": _arguments(call),
        }


def _metadata(kind: str, pid: int, tid: int, **arguments: object) -> _Event:
    return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": arguments}


def _arguments(call: Call) -> dict[str, object]:
    is_collective = call.peer < 0 and not call.name.startswith("recv")
    arguments = {
        "call": shown(call.call) or None,
        "tag": call.tag,
        "bytes": call.size,
        "wait_ms": round(max(call.ended - call.started, 0) * 1e3, 4),
        "number": call.number if is_collective else None,
        "peer": call.peer if call.peer >= 0 else None,
        "group": call.context.hex()[:8] or None,
    }
    return {name: value for name, value in arguments.items() if value is not None}
