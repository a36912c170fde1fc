"""What a disk can do: take the files' names and size, or else a `Fault`, and clone a file."""

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import shutil
import sys
from collections import Counter

from nuvec.files.destination import Changes, Destination
from nuvec.files.errors import Fault, trying_to
from nuvec.files.manifest import joined
from nuvec.files.places import folded
from nuvec.files.staging import Staging

Room = dict[int, int]  # bytes, by device

_TAKEN_ANYWHERE = re.compile(rb"(?! )[\w .,+=@()-]{0,99}\w")
_FICLONE = 0x40049409  # Linux's. `fcntl` has it from Python 3.12 on.


def check_names(destination: Destination, changes: Changes, stagings: dict[bytes, Staging]) -> None:
    """Try the names that some disks refuse, and those that differ only in case or Unicode form."""
    alike: dict[tuple[bytes, str], list[bytes]] = {}
    for name in destination.all_names:
        parent, last = os.path.split(name)
        alike.setdefault((parent, folded(last)), []).append(last)
    for (parent, _), names in alike.items():
        staging = stagings.get(changes.mounts[parent])
        if staging is None or (len(names) == 1 and _TAKEN_ANYWHERE.fullmatch(names[0])):
            continue
        folder = joined(destination.base, parent)
        with trying_to("write", folder), staging.scratch() as scratch:
            for name in names:
                with trying_to("write", joined(folder, name)):
                    if os.access(name, os.F_OK, dir_fd=scratch):
                        reason = (
                            f"its disk takes that for the same name as {os.fsdecode(names[0])!r}"
                        )
                        raise OSError(errno.EEXIST, reason)
                    os.close(_create(name, scratch))


def check_room(
    destination: Destination,
    changes: Changes,
    stagings: dict[bytes, Staging],
    held: dict[int, int],
    claimed: Room,
) -> Room:
    """A file needs room beside the one that it replaces, which then gives its own back.

    `held` has the bytes of each blob that its partial file has, and `claimed` is what other ranks
    on this machine need. Returns what this one does.
    """
    devices = {mount: os.fstat(each.folder).st_dev for mount, each in stagings.items()}
    disks = {devices[m]: shutil.disk_usage(joined(destination.base, m)) for m in stagings}
    clones: dict[bytes, bool] = {}  # by mount, whether it can
    used, most = Counter(claimed), Counter(claimed)
    culprit: tuple[int, bytes] | None = None
    # This is the order of the writing: first what needs no data.
    for blob in sorted(changes.files, key=lambda blob: (blob not in changes.origins, blob)):
        origin = changes.origins.get(blob)
        having = set() if origin is None else {changes.mounts[destination.parents[origin]]}
        for file in changes.files[blob]:
            mount, path = changes.mounts[destination.parents[file]], destination.path_of(file)
            device = devices[mount]
            if mount in having and mount not in clones:
                clones[mount] = _can_clone(stagings[mount])
            if not (mount in having and clones[mount]):
                used[device] += destination.manifest.files[file].size
                used[device] -= 0 if having else held.get(blob, 0)
            having.add(mount)
            most[device] = max(most[device], used[device])
            # Some network disks give no figures.
            if culprit is None and disks[device].total and used[device] > disks[device].free:
                culprit = device, path
            with contextlib.suppress(OSError):
                old = os.lstat(path)
                used[device] -= old.st_size if old.st_nlink == 1 else 0
    if culprit:
        device, path = culprit
        need, free = most[device], disks[device].free
        reason = f"the broadcast needs {need:,} bytes of disk there, and {free:,} are free"
        raise Fault("write", path, errno.ENOSPC, reason)
    return dict(most - Counter(claimed))


def clone(source: int, name: bytes, folder: int) -> bool:
    """Make a new file that shares the blocks of `source` until either is written to.

    Returns whether the disk could, as APFS, Btrfs and XFS can. If not, `name` may be an empty file.
    """
    status = os.fstat(source)
    mode = status.st_mode & 0o777 | 0o600
    try:
        if sys.platform == "darwin":
            # A clone gets the flags too, and one that is locked could not be renamed.
            if status.st_flags or ctypes.CDLL(None).fclonefileat(source, folder, name, 0):
                return False
            os.chmod(name, mode, dir_fd=folder)
        else:
            with open(_create(name, folder, mode), "rb", buffering=0) as target:
                fcntl.ioctl(target, _FICLONE, source)
    except OSError:
        return False
    return True


def _can_clone(staging: Staging) -> bool:
    with staging.scratch() as scratch, open(_create(b"one", scratch), "wb", buffering=0) as one:
        one.write(b"1")
        return clone(one.fileno(), b"other", scratch)


def _create(name: bytes, folder: int, mode: int = 0o600) -> int:
    return os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder)
