"""What ends up on each rank's disk."""

import errno
import hashlib
import os
import shutil

import pytest

import nuvec
from nuvec.files.manifest import File, Manifest
from nuvec.files.source import Source
from nuvec.files.staging import Staging
from tests.support.clusters import running
from tests.support.folders import counts, noise, read, sharing, stamps, write

MODEL = {
    "weights": noise(50_500),
    "config.json": b"{}",
    "empty": b"",
    "nothing": None,
    "a/b/whole blocks": noise(8000, 1),
    "é" * 120: b"long",
}
SIZE = 50_500 + 2 + 8000 + 4
HEX = "0123456789abcdef" * 2


async def test_every_rank_gets_a_copy_and_then_needs_nothing(transport, paths):
    expected = read(write(paths[2], MODEL))
    async with running(transport, 4) as ranks:
        results = await ranks.each(sharing(paths, root=2))
        assert [read(path) for path in paths] == [expected] * 4
        assert counts(results) == [(SIZE, 0), (SIZE, 0), (0, SIZE), (SIZE, 0)]
        assert {each.files for each in results} == {5}
        before = stamps(paths[0].parent)
        assert counts(await ranks.each(sharing(paths, root=2))) == [(0, SIZE)] * 4
        assert stamps(paths[0].parent) == before


async def test_a_single_file_takes_each_ranks_own_name(ranks, tmp_path):
    data = noise(9001)
    write(tmp_path, {"source": data, "precious": b"mine"})
    (tmp_path / "link").symlink_to("precious")
    await ranks.each(
        sharing([tmp_path / "source", os.fsencode(tmp_path / "link"), f"{tmp_path}/x/y"])
    )
    assert read(tmp_path) == {
        "source": data,
        "precious": b"mine",
        "link": data,
        "x": None,
        "x/y": data,
    }


async def test_an_empty_folder_is_made(ranks, paths):
    write(paths[0], {})
    results = await ranks.each(sharing([paths[0], paths[1], paths[1]]))
    assert os.listdir(paths[1]) == [] and results == [nuvec.files.Result(0, 0, 0)] * 3


async def test_files_are_compared_by_content_and_others_are_left_alone(ranks, paths):
    expected = read(write(paths[0], MODEL))
    for path in paths[1:3]:
        shutil.copytree(paths[0], path)
    write(paths[1], {"weights": MODEL["weights"][:-1] + b"?", "a/mine": b"mine"})
    shutil.copystat(paths[0] / "weights", paths[1] / "weights")
    write(paths[2], {"config.json": b"{} and more"})
    results = await ranks.each(sharing(paths))
    assert [each.bytes_received for each in results] == [0, 50_500, 2]
    assert read(paths[1]) == expected | {"a/mine": b"mine"} and read(paths[2]) == expected


async def test_the_executable_bit_is_copied_and_a_private_file_stays_private(ranks, paths):
    contents = {"run": b"1", "plain": b"2", "secret": b"3"}
    write(paths[0], contents), write(paths[1], contents), write(paths[3], contents)
    (paths[0] / "run").chmod(0o755), (paths[0] / "secret").chmod(0o600)
    (paths[1] / "plain").chmod(0o755), (paths[3] / "plain").chmod(0o755)
    write(paths[2], {})
    (paths[2] / "run").symlink_to(paths[3] / "run")
    (paths[2] / "plain").hardlink_to(paths[3] / "plain")
    results = await ranks.each(sharing(paths))
    assert [each.bytes_received for each in results] == [0, 0, 3]
    runs = [[name for name in contents if (path / name).stat().st_mode & 0o111] for path in paths]
    assert runs == [["run"], ["run"], ["run"], ["plain"]]
    assert (paths[2] / "secret").stat().st_mode & 0o777 == 0o600


async def test_a_name_that_is_not_utf_8_arrives_where_the_disk_allows_it(ranks, paths):
    name = os.fsdecode(b"caf\xe9\n")
    try:
        write(paths[0], {f"{name}/{name}": b"x"})
    except OSError:  # APFS has no such names, so there it is the path that is at fault.
        outcomes = await ranks.outcomes(sharing([paths[0] / name] * 3))
        assert [type(each) for each in outcomes] == [nuvec.files.FileError] * 3
    else:
        await ranks.each(sharing(paths))
        assert read(paths[1]) == {name: None, f"{name}/{name}": b"x"}


def snapshot(cache):
    """As in Hugging Face's cache, with a link to a folder too."""
    write(cache, {"blobs/1": MODEL["weights"], "blobs/more/2": b"two", "snapshot": None})
    (cache / "snapshot/weights").symlink_to("../blobs/1")
    (cache / "snapshot/more").symlink_to("../blobs/more")
    return cache / "snapshot"


async def test_the_longest_names_may_differ_only_in_case_where_the_disk_allows_it(ranks, paths):
    write(paths[0], {"a" * 255: b"lower", "A" * 255: b"upper"})
    await ranks.each(sharing(paths))
    assert read(paths[1]) == read(paths[0])


async def test_the_roots_links_are_followed_and_links_that_are_right_stay(ranks, paths):
    source, twin = snapshot(paths[0]), snapshot(paths[1])
    before = stamps(paths[0]), stamps(paths[1])
    assert counts(await ranks.each(sharing([source, source, twin]))) == [(0, 50_503)] * 3
    await ranks.each(sharing([source, source, paths[2]]))
    assert (stamps(paths[0]), stamps(paths[1])) == before
    assert read(paths[2]) == read(source)
    assert not any(path.is_symlink() for path in paths[2].rglob("*"))


async def test_ranks_that_share_a_path_write_it_once(ranks, paths):
    expected = read(write(paths[0], MODEL))
    write(paths[1], {})
    paths[2].symlink_to(paths[1])
    results = await ranks.each(sharing(paths))
    assert sorted(counts(results)) == [(0, SIZE), (0, SIZE), (SIZE, 0)]
    assert read(paths[1]) == expected and paths[2].is_symlink()


async def test_a_link_in_a_files_place_is_replaced_and_never_written_through(ranks, paths):
    expected = read(write(paths[0], dict.fromkeys(["soft", "hard", "dangling", "loop"], b"new")))
    outside = write(paths[3], {"soft": b"old", "hard": b"old"})
    write(paths[1], {})
    for name, target in {
        "soft": outside / "soft",
        "dangling": outside / "no",
        "loop": "loop",
    }.items():
        (paths[1] / name).symlink_to(target)
    (paths[1] / "hard").hardlink_to(outside / "hard")
    await ranks.each(sharing(paths))
    assert read(outside) == {"soft": b"old", "hard": b"old"} and read(paths[1]) == expected
    assert not any(path.is_symlink() for path in paths[1].iterdir())


async def test_a_link_to_a_folder_stays_if_the_copy_makes_it_right(ranks, paths):
    write(paths[0], {"v2/weights": b"new", "v2/more/extra": b"1"})
    write(paths[1], {"v2/weights": b"old"})
    for path in paths[:2]:
        (path / "latest").symlink_to("v2")
    await ranks.each(sharing(paths))
    assert read(paths[1]) == read(paths[2]) == read(paths[0]) and (paths[1] / "latest").is_symlink()


async def test_a_copy_made_of_hard_links_is_mended_and_the_roots_files_stay(ranks, paths):
    expected = read(write(paths[0], {"a": b"1", "b": b"2"}))
    write(paths[1], {})
    (paths[1] / "a").hardlink_to(paths[0] / "b"), (paths[1] / "b").hardlink_to(paths[0] / "a")
    await ranks.each(sharing(paths))
    assert read(paths[0]) == read(paths[1]) == expected


async def test_a_blob_with_several_names_is_sent_once(ranks, paths):
    snapshot(paths[0])
    (paths[0] / "blobs/1").chmod(0o755)
    (paths[0] / "twin").hardlink_to(paths[0] / "blobs/1")
    write(paths[2], {"twin": MODEL["weights"]})
    assert counts(await ranks.each(sharing(paths)))[1:] == [(50_503, 101_003), (3, 151_503)]
    assert ranks[0].stats()["operations"]["broadcast"]["count"] == 13
    for path in paths[1:3]:
        assert read(path) == read(paths[0])
        assert (path / "snapshot/weights").stat().st_mode & 0o100

    (paths[0] / "twin").unlink(), write(paths[0], {"twin": b"its own"})
    assert [each.bytes_received for each in await ranks.each(sharing(paths))] == [0, 7, 7]
    assert read(paths[1]) == read(paths[2]) == read(paths[0])


async def test_a_write_to_one_name_of_a_blob_changes_no_other(ranks, paths):
    write(paths[0], {"step 100": b"weights"}), write(paths[2], {"step 100": b"weights"})
    (paths[0] / "latest").symlink_to("step 100")
    await ranks.each(sharing(paths))
    for path in paths[1:3]:
        (path / "latest").write_bytes(b"later")
        assert read(path) == {"step 100": b"weights", "latest": b"later"}


async def test_files_arrive_where_a_rename_cannot_leave_its_folder(ranks, paths, monkeypatch):
    def replace(old, new, *, src_dir_fd, dst_dir_fd, real=os.replace):
        if not os.path.samestat(os.stat("..", dir_fd=src_dir_fd), os.fstat(dst_dir_fd)):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        real(old, new, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)

    expected = read(write(paths[0], MODEL))
    monkeypatch.setattr(os, "replace", replace)
    await ranks.each(sharing(paths))
    assert read(paths[1]) == expected


async def test_a_link_that_was_right_until_its_target_was_replaced_is_replaced_too(ranks, paths):
    write(paths[0], {"a": b"one", "b": b"two"})
    write(paths[1], {"b": b"one"})
    (paths[1] / "a").symlink_to("b")
    await ranks.each(sharing(paths))
    assert read(paths[1]) == {"a": b"one", "b": b"two"}


async def test_partial_files_are_not_sent_on_and_go_once_they_are_needless(ranks, paths):
    left = {f".nuvec-partial/{HEX}": b"x", ".nuvec-partial/lock": b"nuvec.files.broadcast 0"}
    write(paths[0], {"file": b"1", f"in/.nuvec-partial-{HEX}/.DS_Store": b"x"} | left)
    write(paths[1], {"file": b"1", "in": None} | left), write(paths[2], left)
    await ranks.each(sharing(paths))
    assert read(paths[1]) == read(paths[2]) == {"file": b"1", "in": None}


@pytest.mark.parametrize(
    "own",
    [
        {".nuvec-partial": b"mine"},
        {".NUVEC-partial": b"mine", ".nuvec-partial-notes/1": b"mine"},
        {".nuvec-partial/notes": b"mine", f".nuvec-partial/{HEX}": b"mine"},
        {".nuvec-partial/lock": b"mine"},
        {f".nuvec-partial/{HEX}/inner": b"mine"},
    ],
    ids=str,
)
async def test_a_users_names_that_look_like_staging_are_sent_and_kept(ranks, paths, own):
    write(paths[0], {"file": b"1"})
    kept = read(write(paths[1], own))
    for _ in range(2):
        await ranks.each(sharing([paths[0], paths[1], paths[1]]))
        assert read(paths[1]) == kept | {"file": b"1"}
    await ranks.each(sharing([paths[1], paths[2], paths[3]]))
    assert read(paths[2]) == kept | {"file": b"1"}


async def test_a_link_with_the_staging_folders_name_is_left_alone(ranks, paths):
    write(paths[0], {"file": b"1"}), write(paths[1], {}), write(paths[3], {HEX: b"mine"})
    (paths[1] / ".nuvec-partial").symlink_to(paths[3])
    await ranks.each(sharing(paths))
    assert read(paths[1]) == {
        "file": b"1",
        ".nuvec-partial": None,
        f".nuvec-partial/{HEX}": b"mine",
    }


@pytest.mark.parametrize(
    ("name", "staging", "partial"),
    [("", ".nuvec-partial", "in/weights"), ("in/weights", "in/.nuvec-partial-{}", "weights")],
)
async def test_a_transfer_in_the_first_stored_form_resumes(ranks, paths, name, staging, partial):
    """Users' disks hold such folders, so this form must always be read."""
    expected = read(write(paths[0], {"in/weights": MODEL["weights"]}))
    digest = hashlib.sha256(partial.encode()).hexdigest()[:32]
    lock = b"nuvec.files.broadcast %s %020d" % (HEX.encode(), 0)
    write(paths[1] / staging.format(digest), {digest: MODEL["weights"][:20_300], "lock": lock})
    results = await ranks.each(sharing([path / name for path in paths]))
    assert counts(results)[1] == (30_500, 20_000) and read(paths[1]) == expected


@pytest.mark.parametrize(
    ("folders", "name"),
    [
        *[([b""], name) for name in (b"../x", b"..", b"/x", b"a/x", b"", b"x\0")],
        ([b"", b".."], b"../x"),
        ([b"", b"a"], b"a//x"),
        ([b"", b"a"], b"a"),
        ([b".."], b"x"),
        ([], b"../x"),
    ],
)
def test_a_name_that_could_lead_outside_is_refused(folders, name):
    with pytest.raises(nuvec.MismatchError, match="rank 3 sent the name"):
        Manifest(folders, [File(name, 0, 0o644)]).check(3)


@pytest.mark.parametrize(("size", "same_as"), [(1, -1), (1, 2), (1, 1), (2, 0)])
def test_a_second_name_must_be_for_an_earlier_blob_of_its_size(size, same_as):
    files = [File(b"a", 1, 0o644), File(b"b", 1, 0o644, 0), File(b"c", size, 0o644, same_as)]
    with pytest.raises(nuvec.MismatchError, match="the name 'c'"):
        Manifest([b""], files).check(0)


async def test_nothing_is_written_for_a_root_that_sends_such_a_name(ranks, paths, monkeypatch):
    monkeypatch.setattr(Source, "scan", lambda *_: Manifest([b"", b"../out"], []))
    outcomes = await ranks.outcomes(sharing(paths))
    assert all("'../out'" in str(each) for each in outcomes)
    assert read(paths[0].parent) == {}


async def test_ordinary_names_are_not_tried_one_by_one(ranks, paths, monkeypatch):
    expected = read(write(paths[0], {"part=1/photo (2), small@2x.jpg": b"1"}))
    monkeypatch.delattr(Staging, "scratch")
    await ranks.each(sharing(paths))
    assert read(paths[1]) == expected


async def test_small_files_travel_together(ranks, paths):
    expected = read(write(paths[0], {f"{n % 7}/{n}": b"%d" % n for n in range(1100)}))
    await ranks.each(sharing([paths[0], paths[1], paths[0]]))
    assert read(paths[1]) == expected
    operations = ranks[0].stats()["operations"]
    assert operations["broadcast"]["count"] == 3 and operations["all_gather_object"]["count"] < 20
