"""Where each rank's path lies, so that ranks that share a disk cannot spoil each other's files.

1. The path of a rank that has something to change is not inside another rank's, nor around it.
2. A rank changes no file or folder that a rank has under another name, through a link or a mount.

Paths are compared by inode, since one folder can have many. A network disk has another device
number on each machine, so between machines an inode's time of last change stands in for that.
"""

import errno
import os
import socket
import unicodedata
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from nuvec.files.errors import Fault

_MAX_LINKS = 64  # more than any system follows


class Inode(NamedTuple):
    number: int
    device: int
    changed: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Inode":
        return cls(status.st_ino, status.st_dev, status.st_ctime_ns)

    def key(self, is_local: bool) -> tuple[int, int]:
        return self.number, self.device if is_local else self.changed


class Spot(NamedTuple):
    """A folder, or one entry of a folder: each of a file's hard links is a spot of its own."""

    folder: Inode
    entry: tuple[bytes, Inode] | None = None

    def key(self, is_local: bool) -> Hashable:
        entry = self.entry and (folded(self.entry[0]), self.entry[1].key(is_local))
        return self.folder.key(is_local), entry


Use = tuple[Spot, bytes]  # with the name in the manifest that leads to it


class Place(msgspec.Struct, array_like=True):
    machine: str
    path: bytes
    above: list[Inode]  # the folders on its real path, from the deepest that exists up
    below: list[bytes]  # the rest of the path: folders that are yet to be made, and a file's name
    uses: list[Use] = []

    def holds(self, other: "Place") -> bool:
        """Whether `other` is this path or is inside it."""
        is_local = self.machine == other.machine
        theirs = other.above[:1] if self.below else other.above
        rest = other.below[: len(self.below)]
        return self.above[0].key(is_local) in [each.key(is_local) for each in theirs] and (
            list(map(folded, self.below)) == list(map(folded, rest))
        )


def locate(path: bytes, is_folder: bool) -> Place:
    """Raises `OSError` if nothing could be at `path`."""
    folder = path
    below: list[bytes] = []
    while not os.path.lexists(folder) or not (is_folder or below):
        folder, last = os.path.split(folder)
        below.insert(0, last)
    if not os.path.isdir(folder) or b".." in below:
        raise OSError(errno.ENOTDIR, "a name on the way to it is not a folder")
    real = Path(os.fsdecode(folder)).resolve()
    above = [Inode.of(each.stat()) for each in (real, *real.parents)]
    return Place(machine(), path, above, below)


def spots_to(path: bytes) -> Iterator[Spot]:
    """The entry at `path`, and if that is a link, each entry from there to the file."""
    for _ in range(_MAX_LINKS):
        folder, last = os.path.split(path)
        yield Spot(Inode.of(os.stat(folder)), (last, Inode.of(os.lstat(path))))
        if not os.path.islink(path):
            return
        path = os.path.join(folder, os.readlink(path))


def check_apart(places: list[Place], rank: int, changes: list[tuple[Use, bytes]]) -> None:
    """`changes` has what this rank would change, each with the path to name in a `Fault`."""
    own = places[rank]
    for other, place in enumerate(places):
        if (is_inside := place.holds(own)) != own.holds(place):
            relation = "is inside" if is_inside else "holds"
            reason = f"it {relation} rank {other}'s path, {os.fsdecode(place.path)!r}"
            raise Fault("write", own.path, errno.EINVAL, f"{reason}. Choose paths that lie apart")
        is_local = own.machine == place.machine
        used: dict[Hashable, set[bytes]] = {}
        for spot, name in place.uses:
            used.setdefault(spot.key(is_local), set()).add(name)
        for (spot, name), path in changes:
            names = used.get(spot.key(is_local), set())
            # A rank that has it under this very name wants the same content there.
            if (others := names - {name}) and (other == rank or name not in names):
                theirs = os.fsdecode(os.path.join(place.path, min(others)).rstrip(b"/"))
                reason = f"through a link or a mount, that would change rank {other}'s {theirs!r}"
                raise Fault("write", path, errno.EINVAL, reason)


def folded(name: bytes) -> str:
    """Equal for names that some disk takes for one."""
    text = unicodedata.normalize("NFD", name.decode(errors="surrogateescape"))
    return text.casefold().rstrip(". ")


def machine() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()  # the same in each container
    except OSError:
        return socket.gethostname()
