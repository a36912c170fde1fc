"""A folder of partial files at a destination, and the lock that gives it one writer at a time.

Such a folder is known by its name and by what it holds, so a user's own is never taken for one.
"""

import contextlib
import fcntl
import hashlib
import itertools
import os
import re
import shutil
import stat
from collections.abc import Iterator

_PREFIX = b".nuvec-partial"
_NAME = re.compile(rb"\.nuvec-partial(-[0-9a-f]{32})?")
_PARTIAL = re.compile(rb"[0-9a-f]{32}")
_LITTER = re.compile(rb"\.DS_Store|\._.*|\.nfs[0-9a-f.]+|\.fuse_hidden[0-9a-f]+")  # the system's
_LOCK = b"lock"
_OWNER = b"nuvec.files.broadcast "  # how what is in a lock starts
_SCRATCH = b".nuvec-scratch"
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Staging:
    """The lock ends with its process, so a rank that was killed holds nobody up."""

    def __init__(self, parent: int, name: bytes) -> None:
        """`parent` is the open folder that it is in."""
        self._name = name
        self.is_locked = False
        self._lock: int | None = None
        self.folder = make_folder(name, parent)
        self._parent = os.dup(parent)

    def try_lock(self, owner: bytes = b"") -> None:
        # Either file may be gone at any point here, removed by a holder that has just finished.
        with contextlib.suppress(BlockingIOError, FileNotFoundError):
            self._lock = self.open(_LOCK, os.O_RDWR | os.O_CREAT)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(self._lock), os.stat(_LOCK, dir_fd=self.folder)):
                self.is_locked = True
                os.pwrite(self._lock, _OWNER + owner, 0)
                os.fsync(self._lock)  # for ranks that share it over a network

    def is_held_for(self, owner: bytes) -> bool:
        """Ask only once every rank has tried to lock."""
        return self._lock is not None and os.pread(self._lock, len(owner), len(_OWNER)) == owner

    def is_busy(self) -> bool:
        if self._lock is not None:
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def open(self, name: bytes, flags: int, mode: int = 0o666) -> int:
        """A file that has another name too, as in a backup, is not written to but made anew."""
        with contextlib.suppress(FileNotFoundError):
            if os.lstat(name, dir_fd=self.folder).st_nlink > 1:
                os.unlink(name, dir_fd=self.folder)
        return os.open(name, flags | os.O_NOFOLLOW, mode, dir_fd=self.folder)

    def keep_only(self, names: set[bytes]) -> set[bytes]:
        """Removes the other partial files, and returns those of `names` that are there."""
        self._remove_scratch()
        present = set(filter(_PARTIAL.fullmatch, map(os.fsencode, os.listdir(self.folder))))
        for name in present - names:
            os.unlink(name, dir_fd=self.folder)
        return present & names

    @contextlib.contextmanager
    def scratch(self) -> Iterator[int]:
        """An empty folder, in which to try what the disk can do."""
        descriptor = make_folder(_SCRATCH, self.folder)
        try:
            yield descriptor
        finally:
            os.close(descriptor)
            self._remove_scratch()

    def close(self) -> None:
        if self.is_locked:
            with contextlib.suppress(OSError):  # It stays if it holds partial files.
                os.unlink(_LOCK, dir_fd=self.folder)
                os.rmdir(self._name, dir_fd=self._parent)
        if self._lock is not None:
            with contextlib.suppress(OSError):
                fcntl.flock(self._lock, fcntl.LOCK_UN)  # A forked child may have it open too.
            os.close(self._lock)
        os.close(self.folder)
        os.close(self._parent)

    def _remove_scratch(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(os.fsdecode(_SCRATCH), dir_fd=self.folder)


def staging_names(folder: bytes, key: bytes) -> Iterator[bytes]:
    """The names that a staging folder for `key` may have in `folder`, best first."""
    for count in itertools.count():
        text = key + b"/" * count
        path = os.path.join(folder, name := _PREFIX + (text and b"-" + short_name(text)))
        if is_staging(path) or not os.path.lexists(path):
            yield name


def is_staging(path: bytes) -> bool:
    """Its holder may be renaming or removing what is in it, or the folder itself."""
    if not _NAME.fullmatch(os.path.basename(path)) or os.path.islink(path):
        return False
    try:
        return all(_belongs(os.path.join(path, name), name) for name in os.listdir(path))
    except OSError as error:
        return isinstance(error, FileNotFoundError)


def short_name(name: bytes) -> bytes:
    """Stands for a name of any length and depth, on any disk."""
    return hashlib.sha256(name).hexdigest()[:32].encode()


def make_folder(name: bytes, parent: int) -> int:
    """Open a folder, made if need be. Others may be making it too, or removing a staging folder."""
    while True:
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, dir_fd=parent)
        with contextlib.suppress(FileNotFoundError):
            return os.open(name, _FOLDER, dir_fd=parent)


@contextlib.contextmanager
def open_below(base: int, name: bytes) -> Iterator[int]:
    """Open a folder, through no link."""
    descriptor = os.dup(base)
    try:
        for part in name.split(b"/") if name else ():
            parent, descriptor = descriptor, os.open(part, _FOLDER, dir_fd=descriptor)
            os.close(parent)
        yield descriptor
    finally:
        os.close(descriptor)


def _belongs(path: bytes, name: bytes) -> bool:
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISREG(os.lstat(path).st_mode):
            return name == _SCRATCH
        if name == _LOCK:
            with open(path, "rb") as lock:
                return _OWNER.startswith(lock.read(len(_OWNER)))
        return bool(_PARTIAL.fullmatch(name) or _LITTER.fullmatch(name))
    return True
