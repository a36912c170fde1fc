"""The root's side: listing its files, and reading them.

A write through a map leaves no trace in a file's times. So all that is to be sent is hashed first,
and each block must have the same digest when it is read again. The blocks that pass were all there
together, between the two readings.
"""

import errno
import os
import stat
from collections.abc import Callable, Iterable
from functools import partial

from nuvec.files import blocks, pipeline
from nuvec.files.blocks import Block, read_into
from nuvec.files.errors import Fault, trying_to
from nuvec.files.manifest import File, Manifest, Version, joined
from nuvec.files.places import Inode, Place, Spot, Use, locate, spots_to
from nuvec.files.staging import is_staging


class Source:
    def __init__(self, path: bytes) -> None:
        self._path = path
        self._files: list[File] = []
        self._versions: list[Version] = []
        self._uses: list[Use] = []
        self._digests: dict[int, list[bytes]] = {}  # from the first reading of each file

    def scan(self, check: Callable[[], None]) -> Manifest:
        """Follows links. Whatever cannot be sent is a `Fault`, so a copy is never short of it."""
        folders = []
        first: dict[tuple[Inode, Version], int] = {}
        stack: list[tuple[bytes, tuple[tuple[int, int], ...]]] = [(b"", ())]
        while stack:
            check()
            name, ancestors = stack.pop()
            path = joined(self._path, name)
            if name and is_staging(path):
                continue
            with trying_to("read", path):
                status = _status(path)
                if stat.S_ISDIR(status.st_mode):
                    if (identity := (status.st_dev, status.st_ino)) in ancestors:
                        raise OSError(errno.ELOOP, "it is a link to a folder that holds it")
                    folders.append(name)
                    self._uses.append((Spot(Inode.of(status)), name))
                    ancestors += (identity,)
                    inside = sorted(os.listdir(path), reverse=True)
                    stack += [(joined(name, each), ancestors) for each in inside]
                elif stat.S_ISREG(status.st_mode):
                    os.close(_open(path))  # Fail now, and not an hour into the transfer.
                    if not name or os.path.islink(path):
                        self._uses += [(spot, name) for spot in spots_to(path)]
                    key = Inode.of(status), Version.of(status)
                    self._files.append(
                        File(name, status.st_size, status.st_mode & 0o777, first.get(key))
                    )
                    self._versions.append(Version.of(status))
                    if status.st_ino:  # Some disks give every file the number 0.
                        first.setdefault(key, len(self._files) - 1)
                else:
                    raise OSError(errno.EINVAL, "it is a pipe, socket or device, not a file")
        return Manifest(folders, self._files)

    def place(self) -> Place:
        with trying_to("read", self._path):
            place = locate(self._path, os.path.isdir(self._path))
        place.uses = self._uses
        return place

    def digests(self, files: Iterable[int], check: Callable[[], None]) -> dict[int, list[bytes]]:
        """The first reading of these files, which is made once."""
        sizes = {file: self._files[file].size for file in sorted(files)}
        unread = {file: size for file, size in sizes.items() if file not in self._digests}
        self._digests |= pipeline.hash_files(
            unread, partial(pipeline.read_chunk, self._load), check
        )
        for file in range(len(self._files)) if sizes else ():
            check()
            self._check_version(file)
        return {file: self._digests[file] for file in sizes}

    def read_again(self, chunk: list[Block], views: list[memoryview]) -> list[bytes]:
        """A `ChunkReader` for files that `digests` has read."""
        digests = pipeline.read_chunk(self.read, chunk, views)
        for (file, start, end), digest in zip(chunk, digests, strict=True):
            if start < end and digest != self._digests[file][start // blocks.BLOCK_BYTES]:
                raise self._changed(file)
        return digests

    def read(self, block: Block, view: memoryview) -> None:
        self._load(block, view)
        self._check_version(block.file)

    def _load(self, block: Block, view: memoryview) -> None:
        path = joined(self._path, self._files[block.file].name)
        with trying_to("read", path):
            descriptor = _open(path)
            try:
                if not read_into(view, descriptor, block.start):
                    raise self._changed(block.file)
            finally:
                os.close(descriptor)

    def _check_version(self, file: int) -> None:
        with trying_to("read", path := joined(self._path, self._files[file].name)):
            if Version.of(os.stat(path)) != self._versions[file]:
                raise self._changed(file)

    def _changed(self, file: int) -> Fault:
        path = joined(self._path, self._files[file].name)
        return Fault("read", path, errno.EBUSY, "it changed during the broadcast")


def _status(path: bytes) -> os.stat_result:
    try:
        return os.stat(path)
    except FileNotFoundError:
        if not os.path.islink(path):
            raise
    target = os.fsdecode(os.readlink(path))
    raise OSError(errno.ENOENT, f"it is a link to {target!r}, which does not exist")


def _open(path: bytes) -> int:
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # It may have become a pipe.
