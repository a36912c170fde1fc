"""All that a receiving rank changes on its disk. Below its path, it goes through no link.

A file is put together in a staging folder on its own mount, and then renamed. A blob's other names
get copies of it. They are never hard links, since a write to one would then change them all.
"""

import contextlib
import errno
import os
import stat
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from nuvec.files import blocks, disks
from nuvec.files.blocks import Block, read_into
from nuvec.files.destination import Changes, Destination
from nuvec.files.errors import Fault, trying_to
from nuvec.files.manifest import joined
from nuvec.files.places import machine
from nuvec.files.staging import Staging, make_folder, open_below, short_name

_ATTEMPTS = 8  # at making a folder that a failed broadcast is removing, as it found it missing too


class Needs(NamedTuple):
    blobs: list[int]
    machine: str
    room: disks.Room


class Writer:
    """Only the rank that holds the lock on `staging` may use more than `close`.

    Until `prepare`, it changes only staging folders, and makes the folders that lead to them.
    """

    def __init__(
        self, destination: Destination, changes: Changes, check: Callable[[], None]
    ) -> None:
        self._destination, self._changes, self._check = destination, changes, check
        self._files = destination.manifest.files
        # For each blob that must come from the root: the file that gets it first, the staging
        # folder of its partial file, and the first byte that this lacks.
        self._first = {
            b: files[0] for b, files in changes.files.items() if b not in changes.origins
        }
        self._homes: dict[int, Staging] = {}
        self._starts: dict[int, int] = {}
        self.bytes_written = 0
        with contextlib.ExitStack() as stack, trying_to("write", destination.path):
            self._base, self.staging = _open_base(destination)
            stack.callback(os.close, self._base)
            stack.callback(self.staging.close)
            self._stack = stack.pop_all()
        self._stagings = {b"": self.staging}  # by mount

    def close(self) -> None:
        self._stack.close()

    def partials(self) -> dict[int, int]:
        """How much a transfer that was cut has left of each blob. The rest of what it left goes."""
        destination, changes = self._destination, self._changes
        needed = {self._mount(file) for files in changes.files.values() for file in files}
        needed |= {changes.mounts[name] for name in changes.folders}
        blobs = {self._partial(file): blob for blob, file in self._first.items()}
        with trying_to("write", destination.path):
            for mount in sorted(set(changes.mounts.values()) - {b""}):
                if mount in needed or _has_staging(destination, mount):
                    self._stagings[mount] = self._stack.enter_context(self._own_staging(mount))
            for staging in self._stagings.values():
                self._homes |= {blobs.pop(name): staging for name in staging.keep_only(set(blobs))}
        lengths = {}
        for blob in sorted(self._homes):
            with self._open_partial(self._first[blob], self._homes[blob]) as descriptor:
                lengths[blob] = min(os.fstat(descriptor).st_size, self._files[blob].size)
        self._homes |= {b: self._stagings[self._mount(self._first[b])] for b in blobs.values()}
        return lengths

    def check(self, partials: dict[int, int]) -> Needs:
        """Whether the disks can take it all, if the partial files are right."""
        disks.check_names(self._destination, self._changes, self._stagings)
        return Needs(list(self._first), machine(), self._check_room(partials, {}))

    def read(self, block: Block, view: memoryview) -> None:
        with self._open_partial(self._first[block.file], self._homes[block.file]) as descriptor:
            if not read_into(view, descriptor, block.start):
                raise OSError(errno.EBUSY, "its partial file changed during the broadcast")

    def plan(self, matching: dict[int, int], others: list[Needs]) -> dict[int, int]:
        """Gives the first byte that it lacks of each blob. `others` are the other writers'."""
        for blob, length in matching.items():
            with self._open_partial(self._first[blob], self._homes[blob]) as descriptor:
                os.ftruncate(descriptor, length)
        self._starts = {blob: matching.get(blob, 0) for blob in self._first}
        here = machine()
        claimed = sum(
            (Counter(each.room) for each in others if each.machine == here), Counter[int]()
        )
        self._check_room(matching, claimed)
        return self._starts

    def prepare(self) -> None:
        """Make the changes that need no data."""
        destination, changes = self._destination, self._changes
        for name in filter(None, changes.folders):
            self._check()
            with self._parent_of(name) as (parent, last):
                os.close(make_folder(last, parent))
        for file in changes.modes:
            with (
                self._open_whole(file) as descriptor,
                trying_to("write", destination.path_of(file)),
            ):
                self._set_executable(file, descriptor)
        for blob, origin in sorted(changes.origins.items()):
            self._duplicate(origin, changes.files[blob])

    def wants(self, block: Block) -> bool:
        start, size = self._starts.get(block.file), self._files[block.file].size
        return start is not None and (block.end > start or block.end == size)

    def write(self, block: Block, view: memoryview, is_intact: bool) -> None:
        """Blocks come in order, and the last one gives the blob its names."""
        file, *others = self._changes.files[block.file]
        with self._open_partial(file, self._homes[block.file]) as descriptor:
            if not is_intact:
                raise OSError(errno.EIO, "it was damaged on its way here")
            offset = max(block.start, self._starts[block.file])
            if os.fstat(descriptor).st_size != offset:
                raise OSError(errno.EBUSY, "its partial file changed during the broadcast")
            _write_all(descriptor, view[offset - block.start :], offset)
            self.bytes_written += block.end - offset
            if block.end < self._files[file].size:
                return
            self._set_executable(file, descriptor)
        self._install(file, self._homes[block.file])
        self._duplicate(file, others)

    def _duplicate(self, origin: int, files: list[int]) -> None:
        nearest = {self._mount(origin): origin}
        for file in files:
            self._check()
            staging = self._stagings[mount := self._mount(file)]
            with self._open_whole(nearest.get(mount, origin)) as descriptor:
                self._copy(descriptor, file, staging)
            self._install(file, staging)
            nearest.setdefault(mount, file)

    def _install(self, file: int, staging: Staging) -> None:
        name, partial = self._destination.names[file], self._partial(file)
        with self._parent_of(name) as (parent, last):
            try:
                os.replace(partial, last, src_dir_fd=staging.folder, dst_dir_fd=parent)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                # Quotas and pools of disks have borders that no mount shows.
                with self._own_staging(os.path.dirname(name)) as near:
                    with open(os.open(partial, os.O_RDONLY, dir_fd=staging.folder), "rb") as whole:
                        self._copy(whole.fileno(), file, near)
                    os.replace(partial, last, src_dir_fd=near.folder, dst_dir_fd=parent)
                os.unlink(partial, dir_fd=staging.folder)

    def _copy(self, source: int, file: int, staging: Staging) -> None:
        size = self._files[file].size
        start = size if disks.clone(source, self._partial(file), staging.folder) else 0
        buffer = memoryview(bytearray(min(size - start, blocks.BLOCK_BYTES)))
        with self._open_partial(file, staging) as descriptor:
            os.ftruncate(descriptor, start)
            for offset in range(start, size, blocks.BLOCK_BYTES):
                self._check()
                if not read_into(view := buffer[: size - offset], source, offset):
                    raise OSError(errno.EBUSY, "the file that it is copied from has changed")
                _write_all(descriptor, view, offset)
            self._set_executable(file, descriptor)

    def _check_room(self, held: dict[int, int], claimed: disks.Room) -> disks.Room:
        with trying_to("write", self._destination.path):
            return disks.check_room(self._destination, self._changes, self._stagings, held, claimed)

    def _set_executable(self, file: int, descriptor: int) -> None:
        mode = stat.S_IMODE(os.fstat(descriptor).st_mode)
        if (mode ^ self._files[file].mode) & stat.S_IXUSR:
            # Whoever may read it may run it.
            os.fchmod(descriptor, mode & 0o666 | (0 if mode & stat.S_IXUSR else mode >> 2 & 0o111))

    def _mount(self, file: int) -> bytes:
        return self._changes.mounts[self._destination.parents[file]]

    def _partial(self, file: int) -> bytes:
        return short_name(self._destination.names[file])

    @contextlib.contextmanager
    def _own_staging(self, folder: bytes) -> Iterator[Staging]:
        """One that nobody else has, as ranks with different paths may share a mount below them."""
        for name in self._destination.staging_names(folder):
            path = joined(self._destination.base, folder)
            with trying_to("write", path), open_below(self._base, folder) as parent:
                staging = Staging(parent, name)
            with contextlib.closing(staging):
                staging.try_lock()
                if staging.is_locked:
                    yield staging
                    return

    @contextlib.contextmanager
    def _open_partial(self, file: int, staging: Staging) -> Iterator[int]:
        with trying_to("write", self._destination.path_of(file)):
            mode = self._files[file].mode & 0o777 | 0o600
            descriptor = staging.open(self._partial(file), os.O_RDWR | os.O_CREAT, mode)
            try:
                yield descriptor
            finally:
                os.close(descriptor)

    @contextlib.contextmanager
    def _open_whole(self, file: int) -> Iterator[int]:
        with self._parent_of(self._destination.names[file]) as (parent, last):
            descriptor = os.open(last, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=parent)
            try:
                yield descriptor
            finally:
                os.close(descriptor)

    @contextlib.contextmanager
    def _parent_of(self, name: bytes) -> Iterator[tuple[int, bytes]]:
        parent, last = os.path.split(name)
        path = joined(self._destination.base, name)
        with trying_to("write", path), open_below(self._base, parent) as descriptor:
            yield descriptor, last


def discard_partials(destination: Destination, none: Changes, check: Callable[[], None]) -> None:
    """For a path that is right already, so it is no error if they cannot be removed."""
    if any(_has_staging(destination, mount) for mount in set(none.mounts.values())):
        with (
            contextlib.suppress(Fault, OSError),
            contextlib.closing(Writer(destination, none, check)) as writer,
        ):
            writer.staging.try_lock()
            if writer.staging.is_locked:
                writer.partials()


def remove_if_empty(folders: list[bytes]) -> None:
    for path in folders:
        with contextlib.suppress(OSError):
            os.rmdir(path)


def _open_base(destination: Destination, attempts: int = _ATTEMPTS) -> tuple[int, Staging]:
    try:
        with contextlib.ExitStack() as stack:
            os.makedirs(destination.base, exist_ok=True)
            base = os.open(destination.base, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, base)
            staging = Staging(base, next(destination.staging_names(b"")))
            stack.pop_all()
            return base, staging
    except (FileNotFoundError, FileExistsError):
        if attempts == 1:
            raise
    return _open_base(destination, attempts - 1)


def _has_staging(destination: Destination, folder: bytes) -> bool:
    name = next(destination.staging_names(folder))
    return os.path.lexists(joined(destination.base, joined(folder, name)))


def _write_all(descriptor: int, view: memoryview, offset: int) -> None:
    while view:
        count = os.pwrite(descriptor, view, offset)
        view, offset = view[count:], offset + count
