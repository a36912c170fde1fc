"""The pieces of tensors that a rank was sent, in a folder `pieces-1` of its cache.

A piece's file is named TENSOR.BOX.DIGEST, gets that name only when it is whole, and never changes.
It is checked against its digest at each reading, and one that is gone or wrong is sent again. So
any number of processes share a cache. The time of a file is that of its last use.
Whatever has another name is not the cache's own, and is left alone.
"""

import contextlib
import fcntl
import hashlib
import logging
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nuvec.files import blocks
from nuvec.files.errors import Fault, trying_to
from nuvec.files.places import machine
from nuvec.models.boxes import Box

logger = logging.getLogger("nuvec")

_FOLDER = "pieces-1"  # The number is the format's version.
_PIECE = re.compile(r"([0-9a-f]{32})\.((?:\d+-\d+_)*)\.([0-9a-f]{64})", re.ASCII)
_NOTE = re.compile(r"[0-9a-f]{32}\.note")
_SCRATCH = re.compile(r"[0-9a-f]{32}\.scratch")
_LOCKING_SECONDS = 60  # A new scratch folder is locked well within this time.
# Other jobs may be filling the same room, so the files are counted after each such part of it.
_UNCHECKED = 1 / 32


class Piece(NamedTuple):
    box: Box
    digest: bytes


class Cache:
    def __init__(self, path: Path, bound: float | None) -> None:
        """Without a `bound` in bytes, it takes up to half of the room that its disk has for it."""
        self._folder, self._bound = path / _FOLDER, bound
        self._opened = time.time_ns()
        self._allowance = 0.0
        self._unchecked, self._most_unchecked = 0, 0.0  # bytes kept since the last count
        with trying_to("write", os.fsencode(path)):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            status = self._folder.stat()
            self.scratch = self._folder / f"{secrets.token_hex(16)}.scratch"
            self.scratch.mkdir()
            self._lock = os.open(self.scratch, os.O_RDONLY)
        with contextlib.suppress(OSError):  # Some network disks have no locks.
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        for other in self._folder.glob("*.scratch"):
            if _SCRATCH.fullmatch(other.name):
                _remove_if_abandoned(other)
        self.identity = f"{machine()} {status.st_dev} {status.st_ino}"

    def close(self) -> None:
        if self._unchecked:
            with contextlib.suppress(Fault, OSError):
                self._evict(0)
        shutil.rmtree(self.scratch, ignore_errors=True)
        os.close(self._lock)

    def pieces(self, tensors: set[str]) -> dict[str, list[Piece]]:
        """Those of these tensors, by `key_of`. The latest to have been used come first."""
        found: dict[str, list[Piece]] = {}
        for _, _, name in sorted(self._files(tensors), reverse=True):
            if match := _PIECE.fullmatch(name):
                box = tuple((int(a), int(b)) for a, b in re.findall(r"(\d+)-(\d+)", match[2]))
                found.setdefault(match[1], []).append(Piece(box, bytes.fromhex(match[3])))
        return found

    def read(self, tensor: str, piece: Piece, into: memoryview) -> bool:
        """Returns whether it was there, and right."""
        path = self._path_of(tensor, piece)
        with contextlib.suppress(OSError):
            with open(path, "rb", buffering=0, opener=_open_no_link) as file:
                is_whole = blocks.read_into(into, file.fileno(), 0)
            if is_whole and blocks.digests([into]) == [piece.digest]:
                _touch(path)
                return True
            path.unlink()
        return False

    def make_room(self, own: int, total: int) -> None:
        """For `own` bytes from this rank, and `total` from all the ranks that share this folder.

        The files that were used longest ago go first. Those that this start has used stay while
        they fit, and then what does not fit is not kept: the next start would need them again.
        """
        room = self._evict(total)
        self._allowance = own if total <= room else room * own / (total or 1)

    def _evict(self, wanted: int) -> float:
        """Gives the room that there is afterwards."""
        files = sorted(self._files(None))
        held = sum(size for _, size, _ in files)
        bound = self._bound
        if bound is None:
            bound = (held + shutil.disk_usage(self._folder).free) / 2
        for used, size, name in files:
            if held + (wanted if used < self._opened else 0) <= bound:
                break
            with contextlib.suppress(OSError):
                (self._folder / name).unlink()
            held -= size
        self._unchecked, self._most_unchecked = 0, bound * _UNCHECKED
        return bound - held

    def keep(self, tensor: str, piece: Piece, data: memoryview) -> None:
        if len(data) <= self._allowance:
            self._allowance -= len(data)
            self._write(self._path_of(tensor, piece), data)
            self._unchecked += len(data)
            if self._unchecked > self._most_unchecked:
                self._evict(0)

    def note(self, key: str) -> bytes:
        """What `keep_note` was last given for this key, or nothing."""
        with (
            contextlib.suppress(OSError),
            open(self._folder / f"{key}.note", "rb", opener=_open_no_link) as file,
        ):
            return file.read()
        return b""

    def keep_note(self, key: str, data: bytes) -> None:
        self._write(self._folder / f"{key}.note", data)

    def _write(self, path: Path, data: bytes | memoryview) -> None:
        """A full disk costs the next start time, and this one nothing."""
        unfinished = self.scratch / "unfinished"
        try:
            unfinished.write_bytes(data)
            _touch(unfinished)
            unfinished.replace(path)
        except OSError as error:
            logger.warning("no more tensors are kept in %s: %s", self._folder, error)
            self._allowance = 0

    def _path_of(self, tensor: str, piece: Piece) -> Path:
        box = "".join(f"{start}-{stop}_" for start, stop in piece.box)
        return self._folder / f"{tensor}.{box}.{piece.digest.hex()}"

    def _files(self, tensors: set[str] | None) -> Iterator[tuple[int, int, str]]:
        """The last use, size and name of each."""
        with trying_to("read", os.fsencode(self._folder)):
            entries = list(os.scandir(self._folder))
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                if (
                    (tensors is None or entry.name[:32] in tensors)
                    and (_PIECE.fullmatch(entry.name) or _NOTE.fullmatch(entry.name))
                    and entry.is_file(follow_symlinks=False)
                ):
                    status = entry.stat()
                    yield status.st_mtime_ns, status.st_size, entry.name


def key_of(*facts: object) -> str:
    """Stands for these in a file's name, so that no name of rank 0's reaches the disk."""
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


def _remove_if_abandoned(scratch: Path) -> None:
    """The lock of a rank that was killed has ended with it."""
    with contextlib.suppress(OSError):
        descriptor = _open_no_link(str(scratch), os.O_RDONLY)
        try:
            if time.time() - os.fstat(descriptor).st_mtime > _LOCKING_SECONDS:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(scratch)
        finally:
            os.close(descriptor)


def _touch(path: Path) -> None:
    now = time.time_ns()  # The kernel's own stamps lag behind this clock.
    with contextlib.suppress(OSError):
        os.utime(path, ns=(now, now))


def _open_no_link(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
