"""What a receiving rank has already, and so what has to change there. Nothing here writes.

Links are followed for reading, so one that leads to the right content stays. Only a file, or a link
in a file's place, is ever replaced. Whatever else is in the way is a `Fault`, and so is a change
below a link to a folder: writing through the link would change files outside the path, and
replacing it would take the user's other files out of it.
"""

import contextlib
import errno
import os
import re
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from nuvec.files.blocks import Block, read_into
from nuvec.files.destination import Changes, Destination
from nuvec.files.errors import Fault, trying_to
from nuvec.files.manifest import Version, joined
from nuvec.files.places import Inode, Place, Spot, Use, check_apart, locate, spots_to


class Survey:
    """Its steps are `candidates`, `plan` and `check`. The last two need every rank's answers."""

    changes: Changes

    def __init__(self, destination: Destination, check: Callable[[], None]) -> None:
        self._destination, self._check = destination, check
        self._manifest = destination.manifest
        self._folders: dict[bytes, os.stat_result] = {}  # those that exist
        self._links = {b"": b""}  # for each folder, the first link on the way to it, or no name
        self._found: dict[int, os.stat_result] = {}  # files that may be right; later, that stay
        self._compared: dict[int, int] = {}  # for each of those, the file that is read for it

    def candidates(self) -> dict[int, int]:
        """The files that have the right size, with that size: one for each blob and inode."""
        destination, manifest = self._destination, self._manifest
        for name in manifest.folders:
            self._check()
            path = joined(destination.base, name)
            if status := _status_of_kind(path, stat.S_IFDIR):
                self._folders[name] = status
            if name:
                link = name if os.path.islink(path) else b""
                self._links[name] = self._links[os.path.dirname(name)] or link
        first: dict[object, int] = {}
        for number, file in enumerate(manifest.files):
            self._check()
            status = _status_of_kind(destination.path_of(number), stat.S_IFREG)
            if status and status.st_size == file.size:
                self._found[number] = status
                key = (manifest.blob(number), Inode.of(status)) if status.st_ino else number
                self._compared[number] = first.setdefault(key, number)
        return {number: manifest.files[number].size for number in first.values()}

    def read(self, block: Block, view: memoryview) -> None:
        """A file that cannot be read is no longer a candidate, so it will be replaced."""
        with contextlib.suppress(OSError):
            descriptor = os.open(self._destination.path_of(block.file), os.O_RDONLY | os.O_NONBLOCK)
            try:
                if read_into(view, descriptor, block.start):
                    return
            finally:
                os.close(descriptor)
        self._found.pop(block.file, None)

    def plan(self, matching: dict[int, int]) -> Place:
        """Sets `changes`. `matching` has how much of each candidate is as the root's."""
        destination, manifest = self._destination, self._manifest
        with trying_to("write", destination.path):
            place = locate(destination.path, bool(manifest.folders))
            wrong, modes = self._wrong_files(matching)
            missing = [name for name in manifest.folders if name not in self._folders]
            self._refuse_changes_below_links(missing, wrong)
            files: dict[int, list[int]] = {}
            for number in wrong:
                self._found.pop(number, None)
                if not self._links[destination.parents[number]]:
                    files.setdefault(manifest.blob(number), []).append(number)
            origins = {
                blob: number
                for number in self._found
                if (blob := manifest.blob(number)) in files and not self._is_linked(number)
            }
            folders = [name for name in missing if not self._links[name]]
            above = _missing_above(destination.base)
            self.changes = Changes(above, folders, files, origins, modes, self._mounts())
            place.uses = list(self._uses())
        return place

    def check(self, places: list[Place], rank: int) -> None:
        """Refuse changes that would spoil a rank's files, or that the system will not allow."""
        destination, changes = self._destination, self.changes
        if not changes:
            return
        # No rank has a folder above its path by any name, so this one is like no other.
        touched = [((Spot(places[rank].above[0]), b"/"), destination.path)] if changes.above else []
        written = [number for numbers in changes.files.values() for number in numbers]
        names = [(name, None) for name in changes.folders if name]
        for name, file in [*names, *((destination.names[n], n) for n in written + changes.modes)]:
            self._check()
            path, parent = joined(destination.base, name), os.path.dirname(name)
            if status := self._folders.get(parent):
                touched.append(((Spot(Inode.of(status)), parent), path))
            if file is not None and os.path.lexists(path):
                with trying_to("write", path):
                    touched.append(((next(spots_to(path)), self._manifest.files[file].name), path))
        check_apart(places, rank, touched)
        points = _mount_points()
        mounted = {os.path.basename(point) for point in points}  # Spares most files a `realpath`.
        for name in [*filter(None, changes.folders), *(destination.names[n] for n in written)]:
            self._check()
            with trying_to("write", path := joined(destination.base, name)):
                _refuse_fixed(path, points if os.path.basename(name) in mounted else set())

    def is_outdated(self) -> bool:
        """Whether something that was to stay has changed, as a link to a replaced file has."""
        for number, before in self._found.items():
            try:
                now = os.stat(self._destination.path_of(number))
            except OSError:
                return True
            is_chmodded = (now.st_mode ^ before.st_mode) & stat.S_IXUSR and self._is_linked(number)
            if is_chmodded or Version.of(now) != Version.of(before):
                return True
        return False

    def _wrong_files(self, matching: dict[int, int]) -> tuple[list[int], list[int]]:
        """Those to be replaced, and those that need only their executable bit changed."""
        wrong: list[int] = []
        modes: list[int] = []
        for number, file in enumerate(self._manifest.files):
            self._check()
            compared = self._compared.get(number)
            if compared not in self._found or matching[compared] < file.size:
                wrong.append(number)
            elif ((status := self._found[number]).st_mode ^ file.mode) & stat.S_IXUSR:
                is_own = status.st_nlink == 1 and status.st_uid == os.geteuid()
                (modes if is_own and not self._is_linked(number) else wrong).append(number)
        return wrong, modes

    def _is_linked(self, file: int) -> bool:
        destination = self._destination
        link_above = self._links[destination.parents[file]]
        return bool(link_above) or os.path.islink(destination.path_of(file))

    def _refuse_changes_below_links(self, folders: list[bytes], files: list[int]) -> None:
        """But for those that another change brings about, as below a link `latest` to `v2`."""
        destination, manifest = self._destination, self._manifest
        contents = dict.fromkeys(manifest.folders, -1)
        contents |= {name: manifest.blob(n) for n, name in enumerate(destination.names)}
        base = os.path.realpath(destination.base)
        for name in [*folders, *(destination.names[number] for number in files)]:
            parent, last = os.path.split(name)
            if link := self._links[parent]:
                real = os.path.join(os.path.realpath(joined(base, parent)), last)
                if contents.get(os.path.relpath(real, base)) != contents[name]:
                    reason = (
                        f"it is a link to a folder, and {os.fsdecode(name)!r} would have to change "
                        "below it. Remove the link, or mount the folder there"
                    )
                    raise Fault("write", joined(destination.base, link), errno.ENOTDIR, reason)

    def _uses(self) -> Iterator[Use]:
        """What this rank could not mend if it changed. A link to a file can be replaced."""
        for name, status in self._folders.items():
            if not self._links[name]:
                yield Spot(Inode.of(status)), name
        for number in self._found:
            if self._links[self._destination.parents[number]]:
                name = self._destination.names[number]
                yield from ((spot, name) for spot in spots_to(self._destination.path_of(number)))

    def _mounts(self) -> dict[bytes, bytes]:
        mounts = {b"": b""}
        points, base = _mount_points(), os.path.realpath(self._destination.base)
        for name in self._manifest.folders[1:]:
            parent, status = os.path.dirname(name), self._folders.get(name)
            mounts[name] = mounts[parent]
            if status and not self._links[name]:
                above = self._folders.get(parent, status)
                if status.st_dev != above.st_dev or joined(base, name) in points:
                    mounts[name] = name
        return mounts


def _status_of_kind(path: bytes, kind: int) -> os.stat_result | None:
    """What `path` leads to, if anything. It is a `Fault` if that is not of the root's `kind`."""
    with trying_to("write", path):
        try:
            status = os.lstat(path)
        except FileNotFoundError:
            return None
        what, found = "", None
        if stat.S_ISLNK(status.st_mode):
            what = "a link to "
            with contextlib.suppress(OSError):
                found = os.stat(path)
        else:
            found = status
        if (stat.S_IFMT(found.st_mode) if found else stat.S_IFREG) == kind:
            return found
        kinds = {stat.S_IFREG: "a file", stat.S_IFDIR: "a folder", 0: "nothing"}
        actual = stat.S_IFMT(found.st_mode) if found else 0
        what += kinds.get(actual, "a pipe, socket or device")
        code = errno.EISDIR if actual == stat.S_IFDIR else errno.EEXIST
        reason = f"it is {what}; the root's is {kinds[kind]}. Move it, or choose another path"
        raise OSError(errno.ENOTDIR if kind == stat.S_IFDIR else code, reason)


def _missing_above(folder: bytes) -> list[bytes]:
    missing = []
    while not os.path.lexists(folder):
        missing.append(folder)
        folder = os.path.dirname(folder)
    return missing


def _refuse_fixed(path: bytes, mount_points: set[bytes]) -> None:
    """Raises what making or replacing `path` would."""
    folder, last = os.path.split(path)
    if not os.path.isdir(folder):
        return
    if not os.access(folder, os.W_OK | os.X_OK):
        raise OSError(errno.EACCES, "its folder is read-only")
    if not os.path.lexists(path):
        return
    status, above = os.lstat(path), os.stat(folder)
    if above.st_mode & stat.S_ISVTX and os.geteuid() not in (0, status.st_uid, above.st_uid):
        raise OSError(errno.EPERM, "it is another user's, in a folder with the sticky bit")
    if mount_points and os.path.join(os.path.realpath(folder), last) in mount_points:
        raise OSError(errno.EBUSY, "a file is mounted there. Mount its folder instead")
    if stat.S_ISREG(status.st_mode) and not os.access(path, os.W_OK):
        try:  # Only the error tells a locked file from a read-only one, which can be replaced.
            os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))
        except OSError as error:
            if error.errno == errno.EPERM:
                raise OSError(errno.EPERM, "it is locked against changes") from None


def _mount_points() -> set[bytes]:
    """Linux's, where one disk can be mounted again. A file cannot be renamed across mounts."""
    try:
        lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    except OSError:
        return set()
    octal = re.compile(rb"\\([0-7]{3})")
    return {octal.sub(lambda m: bytes([int(m[1], 8)]), line.split(b" ")[4]) for line in lines}
