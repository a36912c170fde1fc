"""Broadcasts to paths with other file systems mounted below them."""

import errno
import hashlib
import subprocess

import pytest

from tests.support.clusters import NATIVE, running
from tests.support.folders import MIB, assert_fails, counts, noise, read, sharing, stamps, write

WEIGHTS = noise(3 * MIB)


@pytest.fixture
def mount():
    mounted = []

    def mount(path, *source):
        path.exists() or path.mkdir(parents=True)
        subprocess.run(["mount", *source, path], check=True)
        mounted.append(path)
        return path

    yield mount
    for path in reversed(mounted):
        subprocess.run(["umount", path], check=True)


@pytest.fixture
async def ranks():
    async with running(NATIVE, 3) as formed:
        yield formed


@pytest.fixture
def paths(tmp_path):
    write(tmp_path / "0", {"config": b"{}", "big disk/in/weights": WEIGHTS})
    return [tmp_path / str(rank) for rank in range(4)]


def disk(size):
    return "-t", "tmpfs", "-o", f"size={size}", "none"


async def test_each_file_needs_room_only_on_its_own_disk(ranks, paths, mount):
    (paths[0] / "big disk/twin").symlink_to("in/weights")
    mount(paths[1], *disk("1m")), mount(paths[1] / "big disk", *disk("7m"))
    mount(paths[2] / "big disk", "--bind", write(paths[3], {}))
    await ranks.each(sharing(paths))
    assert read(paths[1]) == read(paths[2]) == read(paths[0])


async def test_a_blob_gets_its_names_on_two_disks(ranks, paths, mount):
    for name in "ab":
        (paths[0] / name).symlink_to("big disk/in/weights")
    mount(paths[1] / "big disk", *disk("4m"))
    assert (await ranks.each(sharing(paths)))[1].bytes_received == len(WEIGHTS) + 2
    assert read(paths[1]) == read(paths[0])


async def test_a_full_or_read_only_disk_below_the_path_is_found_first(ranks, paths, mount):
    inner = mount(paths[2] / "big disk", *disk("1m"))
    await assert_fails(ranks, paths, 2, inner / "in/weights", errno.ENOSPC)
    subprocess.run(["mount", "-o", "remount,ro", inner], check=True)
    await assert_fails(ranks, paths, 2, inner / "in", errno.EACCES)
    assert read(paths[2]) == {"big disk": None} and not paths[1].exists()


async def test_a_partial_file_on_the_paths_own_disk_resumes_onto_another(ranks, paths, mount):
    partial = hashlib.sha256(b"big disk/in/weights").hexdigest()[:32]
    write(paths[1], {f".nuvec-partial/{partial}": WEIGHTS[: 2 * MIB]})
    mount(paths[1] / "big disk", *disk("4m"))
    assert counts(await ranks.each(sharing(paths)))[1] == (MIB + 2, 2 * MIB)
    assert read(paths[1]) == read(paths[0])


async def test_ranks_may_share_a_mount_below_their_own_paths(ranks, paths, mount):
    for path in paths[1:3]:
        mount(path / "big disk", "--bind", write(paths[3], {}))
    await ranks.each(sharing(paths))
    assert read(paths[1]) == read(paths[2]) == read(paths[0])


async def test_the_roots_folder_under_another_name_is_not_written(ranks, paths, mount, tmp_path):
    write(paths[0], {"big disk/config": b"other"})
    inner = mount(paths[2] / "big disk", "--bind", paths[0])
    before = stamps(tmp_path)
    await assert_fails(ranks, paths, 2, inner / "in", errno.EINVAL, "rank 0's")
    assert stamps(tmp_path) == before


async def test_a_file_that_is_mounted_or_locked_is_found_first(ranks, paths, mount):
    write(paths[1], {"config": b"old"}), write(paths[3], {"config": b"old"})
    subprocess.run(["chattr", "+i", paths[1] / "config"], check=True)
    try:
        await assert_fails(ranks, paths, 1, paths[1] / "config", errno.EPERM, "locked")
    finally:
        subprocess.run(["chattr", "-i", paths[1] / "config"], check=True)
    mount(paths[1] / "config", "--bind", paths[3] / "config")
    await assert_fails(ranks, paths, 1, paths[1] / "config", errno.EBUSY, "mounted")
    assert read(paths[1]) == {"config": b"old"} and not paths[2].exists()
