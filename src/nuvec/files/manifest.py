"""The list of what the root has. Names are bytes, relative to its path, and joined by `/`."""

import os
from typing import NamedTuple

import msgspec

from nuvec.errors import MismatchError


class File(msgspec.Struct, frozen=True, array_like=True):
    name: bytes
    size: int
    mode: int
    same_as: int | None = None  # the first file that links make one with this


class Manifest(msgspec.Struct, frozen=True, array_like=True):
    """The path itself has the empty name: it is the first folder, or else the only file."""

    folders: list[bytes]  # each after its parent
    files: list[File]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def blob(self, file: int) -> int:
        """The file whose data stands for this one's: itself, or the first of its other names."""
        first = self.files[file].same_as
        return file if first is None else first

    def check(self, root: int) -> None:
        """Refuse any name that could lead outside the path, or that has two meanings."""
        top, *names = [*self.folders, *(file.name for file in self.files)] or [b"/"]
        folders = {b""} if self.folders else set()
        seen = {b""}
        wrong = [top] if top else []
        for number, name in enumerate(names, 1):
            parent, _, last = name.rpartition(b"/")
            is_odd = last in (b"", b".", b"..") or b"\0" in last or name.startswith(b"/")
            if is_odd or parent not in folders or name in seen:
                wrong.append(name)
            seen.add(name)
            if number < len(self.folders):
                folders.add(name)
        for number, file in enumerate(self.files):
            if (first := file.same_as) is not None:
                is_first = 0 <= first < number and self.files[first].same_as is None
                if not is_first or self.files[first].size != file.size:
                    wrong.append(file.name)
        if wrong:
            raise MismatchError(f"rank {root} sent the name {os.fsdecode(wrong[0])!r}: not allowed")


class Version(NamedTuple):
    """Changes when a file is written to or replaced."""

    inode: int
    size: int
    modified: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Version":
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)


def joined(folder: bytes, name: bytes) -> bytes:
    return os.path.join(folder, name) if name else folder
