"""Where one recording goes: a series of files, of which each rank keeps only the newest."""

import contextlib
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from nuvec.observe import trace_format

# For each rank, over all the groups and processes that have written to the folder.
MAX_BYTES = 16 << 20
MAX_FILES = 64
_FILES_PER_LIMIT = 8


class TraceFiles:
    """Used by one thread at a time. Every method raises `OSError`."""

    def __init__(self, folder: Path, header: trace_format.Header) -> None:
        self._folder, self._header = folder, header
        self._born, self._count = time.time_ns(), 0
        self._state_at = 0  # where the batches end
        folder.mkdir(parents=True, exist_ok=True)
        self._open()

    def write(
        self, batches: Iterable[trace_format.Batch], state: trace_format.State, sync: bool
    ) -> None:
        """With `sync`, it also survives the machine's crash."""
        self._file.seek(self._state_at)
        for batch in batches:
            data = trace_format.pack(batch)
            if self._file.tell() + len(data) > MAX_BYTES // _FILES_PER_LIMIT:
                self._file.truncate()
                self._file.close()
                self._open()
            self._file.write(data)
        self._state_at = self._file.tell()
        self._file.write(trace_format.pack(state))
        self._file.truncate()
        self._file.flush()
        if sync:
            os.fsync(self._file)

    def close(self) -> None:
        self._file.close()

    def _open(self) -> None:
        prefix = f"rank-{self._header.rank}-"
        self._make_room(prefix)
        # These names sort by age.
        name = f"{prefix}{self._born:020}-{self._header.recording}-{self._count:08}"
        self._count += 1
        self._file: BinaryIO = (self._folder / (name + trace_format.SUFFIX)).open("xb")
        self._state_at = self._file.write(trace_format.MAGIC + trace_format.pack(self._header))
        self._file.flush()

    def _make_room(self, prefix: str) -> None:
        room = MAX_BYTES - MAX_BYTES // _FILES_PER_LIMIT
        found = []
        for path in self._folder.glob(f"{prefix}*{trace_format.SUFFIX}"):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                found.append((status.st_mtime_ns, path, status.st_size))
        # By the last write, since a quiet group may still be using the oldest file.
        for count, (_, path, size) in enumerate(sorted(found, reverse=True), 1):
            room -= size
            if room < 0 or count >= MAX_FILES:
                path.unlink(missing_ok=True)
