"""Whatever is in the way on one rank is found before anything changes on any."""

import errno
import os

import pytest

from nuvec.files import places
from nuvec.files.places import Inode, Place, Spot
from tests.support.folders import assert_fails, read, sharing, stamps, write


async def assert_refused(ranks, given, top, rank, path, code, words=""):
    before = stamps(top)
    await assert_fails(ranks, given, rank, path, code, words)
    assert stamps(top) == before


OBSTACLES = {
    "a file": lambda path: path.write_bytes(b"mine"),
    "a folder": lambda path: path.mkdir(),
    "a pipe": os.mkfifo,
    "a link to a file": lambda path: path.symlink_to(__file__),
    "a link to a folder": lambda path: path.symlink_to(path.parent),
    "a link to a pipe": lambda path: (os.mkfifo(f"{path}2"), path.symlink_to(f"{path}2")),
    "a link to nothing": lambda path: path.symlink_to("unmounted"),
}
IN_A_FILES_WAY = {
    "a folder": errno.EISDIR,
    "a link to a folder": errno.EISDIR,
    "a pipe": errno.EEXIST,
    "a link to a pipe": errno.EEXIST,
}


@pytest.mark.parametrize("is_top", [False, True])
async def test_only_a_file_gives_way_and_only_to_a_file(ranks, paths, tmp_path, is_top):
    write(paths[0], {"a": b"new", "file": b"1", "folder/inner": b"2"})
    write(paths[1], {"a": b"old"})
    cases = [("file", what, code) for what, code in IN_A_FILES_WAY.items()]
    cases += [("folder", what, errno.ENOTDIR) for what in OBSTACLES if "folder" not in what]
    for number, (name, what, code) in enumerate(cases):
        last = write(paths[2] / str(number), {"a": b"old"})
        OBSTACLES[what](last / name)
        given = [path / name if is_top else path for path in (paths[0], paths[1], last)]
        await assert_refused(ranks, given, tmp_path, 2, last / name, code, f"it is {what}")


@pytest.mark.parametrize("way", ["file/copy", "dangling/copy", "missing/../copy"])
async def test_a_path_that_leads_through_no_folder_is_refused(ranks, paths, tmp_path, way):
    write(paths[0], {"a": b"1"}), write(paths[2], {"file": b"mine", "copy/a/mine": b"mine"})
    (paths[2] / "dangling").symlink_to("unmounted")
    given = [paths[0], paths[1], paths[2] / way]
    await assert_refused(ranks, given, tmp_path, 2, given[2], errno.ENOTDIR)


@pytest.mark.parametrize(
    "new", [{"in/same": b"new"}, {"in/more": b""}, {"in/empty": None}], ids=str
)
async def test_nothing_changes_below_a_link_to_a_folder(ranks, paths, tmp_path, new):
    write(paths[0], {"in/same": b"1"}), write(paths[2], {})
    (paths[2] / "in").symlink_to(write(paths[3], {"same": b"1", "mine": b"mine"}))
    await ranks.each(sharing(paths))
    write(paths[0], new)
    await assert_refused(
        ranks, paths, tmp_path, 2, paths[2] / "in", errno.ENOTDIR, "Remove the link"
    )


@pytest.mark.parametrize("is_one_machine", [True, False])
@pytest.mark.parametrize(
    ("names", "rank", "words"),
    [
        (["d/m", "apart", "d"], 2, "holds rank 0's"),
        (["d/m", "apart", "d/m/m"], 2, "is inside rank 0's"),
        (["d/m", "apart", "alias/new/copy"], 2, "is inside rank 0's"),
        (["alias", "apart", "d"], 2, "holds rank 0's"),
        (["d/m", "new", "new/m"], 1, "holds rank 2's"),
        (["d/m", "NEW/m", "new"], 1, "is inside rank 2's"),
        (["d/m/config", "new", "new/config"], 1, "holds rank 2's"),
    ],
)
async def test_one_ranks_path_may_not_hold_anothers(
    ranks, paths, monkeypatch, is_one_machine, names, rank, words
):
    top = write(paths[0], {"d/m/config": b"outer", "d/m/m/config": b"inner"})
    (top / "alias").symlink_to("d/m")
    if not is_one_machine:
        monkeypatch.setattr(places, "machine", lambda: os.urandom(8).hex())
    given = [top / name for name in names]
    await assert_refused(ranks, given, top, rank, given[rank], errno.EINVAL, words)


@pytest.mark.parametrize(("target", "changed"), [("a", "a"), ("hop", "hop"), ("in", "in/b")])
async def test_what_the_roots_links_lead_to_never_changes(ranks, paths, tmp_path, target, changed):
    write(paths[0], {changed: b"new"}), write(paths[3], {"far": b"old"})
    write(paths[2], {"a": b"old", "in/b": b"old"})
    (paths[2] / "hop").symlink_to(paths[3] / "far")
    (paths[0] / "x").symlink_to(paths[2] / target)
    words = f"rank 0's '{paths[0]}/x'"
    await assert_refused(ranks, paths, tmp_path, 2, paths[2] / changed, errno.EINVAL, words)


async def test_a_path_may_not_be_in_a_folder_that_the_root_links_to(ranks, paths, tmp_path):
    write(paths[0], {"a": b"1"})
    (paths[0] / "store").symlink_to(write(paths[3], {}))
    given = [paths[0], paths[1], paths[3] / "copy"]
    await assert_refused(ranks, given, tmp_path, 2, given[2], errno.EINVAL, "rank 0's")


async def test_the_roots_links_may_lead_to_what_stays(ranks, paths):
    write(paths[0], {"new": b"1"}), write(paths[1], {"kept": b"2", "in/kept": b"3"})
    (paths[0] / "kept").symlink_to(paths[1] / "kept"), (paths[0] / "in").symlink_to(paths[1] / "in")
    expected = read(paths[0])
    await ranks.each(sharing(paths))
    assert read(paths[0]) == read(paths[1]) == read(paths[2]) == expected


async def test_what_a_rank_has_below_a_link_never_changes(ranks, paths, tmp_path):
    write(paths[0], {"a/x": b"1", "b/x": b"2"}), write(paths[1], {}), write(paths[2], {"b/x": b"1"})
    (paths[1] / "a").symlink_to(paths[2] / "b")
    await assert_refused(ranks, paths, tmp_path, 2, paths[2] / "b/x", errno.EINVAL, "rank 1's")


async def test_a_read_only_folder_is_found_first(ranks, paths, tmp_path, monkeypatch):
    write(paths[0], {"a": b"1", "in/b": b"2"}), write(paths[2], {"in": None})
    locked = os.fsencode(paths[2] / "in")
    monkeypatch.setattr(os, "access", lambda path, *_: path != locked)  # even for a superuser
    await assert_refused(ranks, paths, tmp_path, 2, paths[2] / "in/b", errno.EACCES, "read-only")


def test_machines_with_cloned_disks_can_mend_each_others_files():
    """Their inodes are alike, but for that of the folder to which the root has added."""
    top, edited, inner = Inode(2, 1, 5), Inode(3, 1, 9), Spot(Inode(4, 1, 5))
    root = Place("one", b"/m", [edited, top], [], [(inner, b"in"), (inner, b"link to it")])
    clone = Place("other", b"/m", [edited._replace(changed=5), top], [], [(inner, b"in")])
    places.check_apart([root, clone], 1, [((inner, b"in"), b"/m/in/file")])
