"""Reads what the ranks have written, whether they have ended, crashed or still run."""

from dataclasses import dataclass, field
from pathlib import Path

from nuvec.observe import trace_format


@dataclass
class Recording:
    """One rank's time in one group."""

    header: trace_format.Header
    calls: dict[float, trace_format.Call] = field(default_factory=dict)  # by their start
    offsets: set[trace_format.Offset] = field(default_factory=set)


def read(folder: Path) -> list[Recording]:
    """In the order of their ranks."""
    found: dict[str, Recording] = {}
    for path in sorted(folder.rglob(f"*{trace_format.SUFFIX}"), key=lambda path: path.name):
        try:
            records = list(trace_format.unpack(path.read_bytes()))
        except FileNotFoundError:  # Its rank has just made room.
            continue
        except ValueError as error:
            raise ValueError(f"cannot read {str(path)!r}: {error}") from None
        if not (records and isinstance(header := records[0], trace_format.Header)):
            continue  # Its rank crashed before it could write one.
        recording = found.setdefault(header.recording, Recording(header))
        for record in records:
            if isinstance(record, trace_format.Batch):
                recording.calls.update((call.started, call) for call in record.calls)
                recording.offsets.update(record.offsets)
            elif isinstance(record, trace_format.State):
                for call in record.unfinished:
                    recording.calls.setdefault(call.started, call)
                recording.offsets.update(record.offsets)
    return sorted(found.values(), key=lambda recording: recording.header.rank)
