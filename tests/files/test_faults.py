"""Every rank learns of a fault, the group stays healthy, and the next call resumes."""

import asyncio
import contextlib
import errno
import mmap
import os
import shutil

import pytest

import nuvec
from nuvec.files import disks, pipeline
from nuvec.files.staging import short_name
from nuvec.files.writer import Writer
from tests.support.clusters import running
from tests.support.folders import assert_fails, failing, noise, read, sharing, write
from tests.support.forming import until

WEIGHTS = noise(100_500)


def partial_of(folder):
    (found,) = folder.glob(".nuvec-partial*/" + "?" * 32)
    return found


async def has_written(folder):
    def is_well_begun(partial):
        with contextlib.suppress(FileNotFoundError):  # A small one is soon whole, and renamed.
            return partial.stat().st_size >= 20_000

    await until(lambda: any(map(is_well_begun, folder.glob(".nuvec-partial/" + "?" * 32))))


@pytest.mark.parametrize(
    ("make", "code", "words"),
    [
        (lambda path: path.symlink_to("gone"), errno.ENOENT, "link to 'gone'"),
        (lambda path: path.symlink_to(path.name), errno.ELOOP, ""),
        (lambda path: path.symlink_to(".."), errno.ELOOP, "a folder that holds it"),
        (os.mkfifo, errno.EINVAL, "pipe"),
    ],
)
async def test_what_the_root_cannot_send_is_named_first(ranks, paths, make, code, words):
    write(paths[0], {"a": b"1", "in": None})
    make(paths[0] / "in/odd")
    await assert_fails(ranks, paths, 0, paths[0] / "in/odd", code, words)
    assert not paths[1].exists()


async def test_a_missing_or_unreadable_source_is_named(ranks, paths, monkeypatch):
    await assert_fails(ranks, paths, 0, paths[0], errno.ENOENT)
    write(paths[0], {"secret": b"1"})

    def refuse(path, *rest, real=os.open, **keywords):  # Permissions would not stop a superuser.
        if path == os.fsencode(paths[0] / "secret"):
            raise OSError(errno.EACCES, "Permission denied")
        return real(path, *rest, **keywords)

    monkeypatch.setattr(os, "open", refuse)
    await assert_fails(ranks, paths, 0, paths[0] / "secret", errno.EACCES, "Permission denied")


async def test_names_that_a_disk_takes_for_one_are_refused_there(ranks, paths, monkeypatch):
    write(paths[0], {"in/README": b"1", "in/readme": b"2"})
    if len(read(paths[0])) == 3:  # This disk tells them apart, so it takes them.
        await ranks.each(sharing([paths[0], paths[0], paths[3]]))
        assert read(paths[3]) == read(paths[0])
    names = [b"README", b"readme"]
    monkeypatch.setattr(os, "listdir", lambda p, real=os.listdir: names if p == inner else real(p))
    inner = os.fsencode(paths[0] / "in")

    def ignoring_case(name, mode, dir_fd=None):
        return dir_fd is None or os.fsdecode(name).lower() in map(str.lower, os.listdir(dir_fd))

    with monkeypatch.context() as patch:
        patch.setattr(os, "access", ignoring_case)
        given = [paths[0], paths[1], paths[3]]
        await assert_fails(ranks, given, 1, paths[1] / "in/readme", errno.EEXIST, "'README'")
    assert not paths[1].exists()


async def test_a_name_that_a_disk_refuses_is_found_before_any_data_moves(ranks, paths, monkeypatch):
    write(paths[0], {"a": b"1", "z/12:00": b"2"})

    def refuse(path, flags, *rest, real=os.open, **keywords):
        if flags & os.O_CREAT and b":" in os.fsencode(path):
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(path, flags, *rest, **keywords)

    monkeypatch.setattr(os, "open", refuse)
    await assert_fails(ranks, paths, 1, paths[1] / "z/12:00", errno.EINVAL)
    assert os.listdir(paths[0].parent) == ["rank0"]


@pytest.mark.parametrize("can_clone", [True, False])
async def test_a_second_name_needs_room_unless_it_is_a_clone(ranks, paths, monkeypatch, can_clone):
    def clone(source, name, folder):
        with open(name, "xb", opener=lambda *both: os.open(*both, dir_fd=folder)) as file:
            return can_clone and file.write(os.pread(source, 600, 0)) > 0

    monkeypatch.setattr(disks, "clone", clone)
    write(paths[0], {"a": bytes(600)})
    (paths[0] / "b").symlink_to("a")
    small = shutil.disk_usage(paths[0])._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: small)
    if can_clone:
        await ranks.each(sharing([paths[0], paths[1], paths[1]]))
        assert read(paths[1]) == read(paths[0])
    else:
        await assert_fails(ranks, paths, 1, paths[1] / "b", errno.ENOSPC, "1,200 bytes")


async def test_too_little_disk_is_found_before_any_data_moves(ranks, paths, monkeypatch):
    write(paths[0], {"a": bytes(600), "b": bytes(600)})
    small = shutil.disk_usage(paths[0])._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: small)
    given = [paths[0], paths[0], paths[2]]
    await assert_fails(ranks, given, 2, paths[2] / "b", errno.ENOSPC, "1,200 bytes")
    assert "broadcast" not in ranks[0].stats()["operations"]
    write(paths[2], {"a": b"?" * 600})  # Replacing it gives its room back.
    await ranks.each(sharing(given))
    assert read(paths[2]) == read(paths[0])


async def test_ranks_that_share_a_disk_need_room_for_every_copy(ranks, paths, monkeypatch):
    write(paths[0], {"a": bytes(600)})
    small = shutil.disk_usage(paths[0])._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: small)
    await assert_fails(ranks, paths, 1, paths[1] / "a", errno.ENOSPC, "1,200 bytes")
    assert os.listdir(paths[0].parent) == ["rank0"]


@pytest.mark.parametrize("full_at", [30_000, 100_000])
async def test_a_disk_that_fills_up_midway_loses_nothing(tcp, paths, monkeypatch, full_at):
    write(paths[0], {"weights": WEIGHTS}), write(paths[1], {"weights": b"old"})

    def pwrite(descriptor, data, offset, real=os.pwrite):
        if offset >= full_at:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(descriptor, data[:700], offset)

    async with running(tcp, 2) as ranks:
        with monkeypatch.context() as patch:
            patch.setattr(os, "pwrite", pwrite)
            await assert_fails(ranks, paths, 1, paths[1] / "weights", errno.ENOSPC)
        assert (paths[1] / "weights").read_bytes() == b"old"
        assert (await ranks.each(sharing(paths)))[1].bytes_received == len(WEIGHTS) - full_at
        assert read(paths[1]) == {"weights": WEIGHTS}


@pytest.mark.parametrize("new", [WEIGHTS[::-1], b"", WEIGHTS * 2], ids=["same", "less", "more"])
async def test_a_file_that_changes_while_it_is_read_never_appears(ranks, paths, pause, new):
    source = write(paths[0], {"weights": WEIGHTS}) / "weights"
    os.utime(source, (0, 0))
    refused = asyncio.create_task(assert_fails(ranks, paths, 0, source, errno.EBUSY, "changed"))
    await until(pause.reached.is_set)
    source.write_bytes(new)
    pause.resume.set()
    await refused
    assert not (paths[1] / "weights").exists()
    await ranks.each(sharing(paths))
    assert read(paths[1]) == {"weights": new}


@pytest.mark.parametrize("resumes", [False, True])
@pytest.mark.parametrize("through_map", [False, True])
async def test_a_change_that_keeps_the_time_gives_no_mix(ranks, paths, pause, through_map, resumes):
    source = write(paths[0], {"weights": WEIGHTS}) / "weights"
    if resumes:
        write(paths[1], {f".nuvec-partial/{short_name(b'weights').decode()}": WEIGHTS[:30_000]})
    with source.open("r+b", buffering=0) as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[:] = WEIGHTS
        before, given = source.stat(), [paths[0], paths[1], paths[1]]
        refused = asyncio.create_task(assert_fails(ranks, given, 0, source, errno.EBUSY, "changed"))
        await until(pause.reached.is_set)
        (mapped if through_map else file).write(WEIGHTS[::-1])
        os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
        pause.resume.set()
        await refused
    assert not (paths[1] / "weights").exists()


async def test_a_later_file_that_changes_does_not_join_older_ones(ranks, paths, pause):
    later = write(paths[0], {"1": WEIGHTS, "2": b"old"}) / "2"
    before = later.stat()
    refused = asyncio.create_task(assert_fails(ranks, paths, 0, later, errno.EBUSY, "changed"))
    await until(pause.reached.is_set)
    later.write_bytes(b"new")
    os.utime(later, ns=(before.st_atime_ns, before.st_mtime_ns))
    pause.resume.set()
    await refused


async def test_damaged_data_never_gets_the_files_name(ranks, paths, monkeypatch):
    write(paths[0], {"weights": WEIGHTS})

    def damage(read, chunk, views, real=pipeline.read_chunk):
        digests = real(read, chunk, views)
        views[-1][0] ^= chunk[-1].end == len(WEIGHTS)
        return digests

    monkeypatch.setattr(pipeline, "read_chunk", damage)
    await assert_fails(ranks, paths, 1, paths[1] / "weights", errno.EIO, "damaged")
    assert not (paths[1] / "weights").exists()


@pytest.mark.parametrize("quitter", [0, 2])
async def test_a_cancel_ends_it_everywhere_and_it_resumes(transport, paths, pause, quitter):
    write(paths[0], {"first": b"1", "weights": WEIGHTS})
    async with running(transport, 3) as ranks:
        tasks = [asyncio.ensure_future(sharing(paths)(group)) for group in ranks]
        await has_written(paths[1]), await has_written(paths[2])
        tasks[quitter].cancel()
        await (asyncio.wait(tasks[1:]) if quitter else asyncio.sleep(0))
        pause.resume.set()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        assert isinstance(outcomes.pop(quitter), asyncio.CancelledError)
        assert [(type(e), e.rank) for e in outcomes] == [(nuvec.AbortedError, quitter)] * 2
        assert sorted(os.listdir(paths[1])) == [".nuvec-partial", "first"]

        kept = partial_of(paths[1]).stat().st_size
        with partial_of(paths[2]).open("r+b") as file:
            file.seek(5500)
            file.write(b"damage")
        results = await ranks.each(sharing(paths))
        assert [each.bytes_skipped for each in results[1:]] == [1 + kept, 1 + 5000]
        assert read(paths[1]) == read(paths[2]) == read(paths[0])


async def test_a_whole_partial_file_only_needs_its_name(ranks, paths, monkeypatch):
    write(paths[0], {"weights": WEIGHTS})

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", failing(errno.EIO))
        await assert_fails(ranks, paths, 1, paths[1] / "weights", errno.EIO)
    results = await ranks.each(sharing([paths[0], paths[1], paths[3]]))
    assert [each.bytes_received for each in results] == [0, 0, len(WEIGHTS)]
    assert (await ranks.each(sharing(paths)))[2].bytes_received == 0
    assert read(paths[1]) == read(paths[2]) == read(paths[3]) == {"weights": WEIGHTS}


async def test_a_cancel_before_the_others_have_called_still_reaches_them(ranks, paths):
    write(paths[0], {"a": b"1"})
    task = asyncio.ensure_future(sharing(paths)(ranks[1]))
    task.cancel()
    await asyncio.wait([task])
    for call in [sharing(paths)(ranks[rank]) for rank in (0, 2)]:
        with pytest.raises(nuvec.AbortedError, match="cancelled"):
            await call
    await ranks.each(sharing(paths))
    assert read(paths[1]) == {"a": b"1"}


async def test_a_rank_that_leaves_ends_it_on_the_others(tcp, paths, pause):
    write(paths[0], {"weights": WEIGHTS})
    async with running(tcp, 3, timeout=2) as ranks:
        outcomes = asyncio.ensure_future(ranks.outcomes(sharing(paths)))
        await has_written(paths[1])
        await ranks[2].aclose()
        pause.resume.set()
        *lost, closed = await outcomes
        assert [(type(e), e.rank) for e in lost] == [(nuvec.PeerLostError, 2)] * 2
        assert isinstance(closed, nuvec.GroupClosedError)
        assert WEIGHTS.startswith(partial_of(paths[1]).read_bytes())


async def test_a_fault_of_nuvecs_own_on_one_rank_hangs_no_other(ranks, paths, monkeypatch):
    write(paths[0], {"weights": WEIGHTS})
    monkeypatch.setattr(Writer, "write", lambda *_: 1 / 0)
    outcomes = await ranks.outcomes(sharing([paths[0], paths[0], paths[2]]))
    assert list(map(type, outcomes)) == [nuvec.AbortedError] * 2 + [ZeroDivisionError]
