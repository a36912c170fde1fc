"""Folders to broadcast, written and read back as dicts: bytes for a file, `None` for a folder."""

import os
import random
from pathlib import Path

import nuvec

MIB = 1 << 20


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def write(folder, contents):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in contents.items():
        path = folder / name
        (path if data is None else path.parent).mkdir(parents=True, exist_ok=True)
        if data is not None:
            path.write_bytes(data)
    return folder


def read(folder):
    """Links are followed."""
    found = {}
    for parent, folders, files in os.walk(folder, followlinks=True):
        for name in folders + files:
            path = Path(parent, name)
            found[str(path.relative_to(folder))] = path.read_bytes() if name in files else None
    return found


def stamps(folder):
    """Differs afterwards if anything at or below `folder` has been touched."""
    found = {path: path.lstat() for path in [folder, *folder.rglob("*")]}
    return {path: (each.st_ino, each.st_ctime_ns) for path, each in found.items()}


def sharing(paths, **keywords):
    """A body for `Ranks.each`."""
    return lambda group: nuvec.files.broadcast(paths[group.rank], group=group, **keywords)


def failing(code):
    """Stands in for a function of `os`."""

    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


async def assert_fails(ranks, paths, rank, path, code, words=""):
    for error in await ranks.outcomes(sharing(paths)):
        assert isinstance(error, nuvec.files.FileError), error
        assert (error.rank, error.path, error.errno) == (rank, str(path), code)
        assert f"rank {rank} " in str(error) and str(path) in str(error) and words in str(error)


def counts(results):
    return [(each.bytes_received, each.bytes_skipped) for each in results]
