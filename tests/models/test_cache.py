import contextlib
import hashlib
import os

import pytest

from nuvec.models.cache import Cache, Piece, key_of
from tests.support.folders import write


@pytest.fixture
def opened(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda bound: stack.enter_context(contextlib.closing(Cache(tmp_path, bound)))


def keep(cache, name, size=100):
    data = name.encode().ljust(size)
    piece = Piece(((0, size),), hashlib.sha256(data).digest())
    cache.make_room(size, size)
    cache.keep(key_of(name), piece, memoryview(data))
    return piece


def kept(cache, names):
    found = cache.pieces(set(map(key_of, names)))
    return [name for name in names if key_of(name) in found]


def test_what_was_used_longest_ago_goes_first(opened):
    pieces = {name: keep(opened(300), name) for name in "abc"}
    assert opened(300).read(key_of("a"), pieces["a"], memoryview(bytearray(100)))
    keep(cache := opened(300), "d")
    assert kept(cache, "abcd") == ["a", "c", "d"]
    opened(100).make_room(0, 0)
    assert kept(cache, "abcd") == ["d"]


def test_a_start_does_not_push_out_its_own_pieces(opened):
    cache = opened(200)
    for name in "abc":
        keep(cache, name)
    assert kept(cache, "abc") == ["a", "b"]


def test_jobs_that_load_at_once_keep_to_the_bound(tmp_path):
    def held():
        return sum(path.stat().st_size for path in tmp_path.glob("*/*") if path.is_file())

    jobs, piece = [Cache(tmp_path, 10_000) for _ in range(2)], Piece(((0, 100),), bytes(32))
    for job in jobs:
        job.make_room(9900, 9900)
    for number in range(99):
        for job in jobs:
            job.keep(key_of(id(job), number), piece, memoryview(bytes(100)))
            assert held() <= 10_000 * (1 + 2 / 32)
    for job in jobs:
        job.close()
    assert held() == 10_000


def test_a_link_in_a_pieces_place_is_not_followed(tmp_path, opened):
    piece = keep(cache := opened(None), "a")
    (path,) = (path for path in tmp_path.glob("*/*") if path.is_file())
    outside = path.replace(tmp_path / "outside")
    outside.write_text("mine")
    path.symlink_to(outside)
    assert not cache.read(key_of("a"), piece, memoryview(bytearray(100)))
    keep(cache, "a")
    assert outside.read_text() == "mine" and kept(cache, "a") == ["a"]


def test_only_what_a_killed_rank_left_is_cleared(tmp_path, opened):
    working, killed = opened(None).scratch, tmp_path / "pieces-1" / f"{'0' * 32}.scratch"
    for folder in (working, killed, users := killed.with_name("my.scratch")):
        write(folder, {"unfinished": b"1"})
        os.utime(folder, (1, 1))
    opened(None)
    assert [each.exists() for each in (working, killed, users)] == [True, False, True]


def test_a_disk_that_takes_no_more_is_no_error(opened, caplog):
    cache = opened(None)
    (cache.scratch / "unfinished").mkdir()
    keep(cache, "a")
    assert not kept(cache, "a") and "no more tensors are kept" in caplog.text
