import hashlib
import os

from nuvec.models.cache import Cache, Piece, key_of


def keep(cache, name, size=100):
    data = name.encode().ljust(size)
    piece = Piece(((0, size),), hashlib.sha256(data).digest())
    cache.make_room(size, size)
    cache.keep(key_of(name), piece, memoryview(data))
    return piece


def kept(cache, names):
    found = cache.pieces(set(map(key_of, names)))
    return [name for name in names if key_of(name) in found]


def test_what_was_used_longest_ago_goes_first(tmp_path):
    pieces = {name: keep(Cache(tmp_path, 300), name) for name in "abc"}
    assert Cache(tmp_path, 300).read(key_of("a"), pieces["a"], memoryview(bytearray(100)))
    keep(cache := Cache(tmp_path, 300), "d")
    assert kept(cache, "abcd") == ["a", "c", "d"]
    Cache(tmp_path, 100).make_room(0, 0)
    assert kept(cache, "abcd") == ["d"]


def test_a_start_does_not_push_out_its_own_pieces(tmp_path):
    cache = Cache(tmp_path, 200)
    for name in "abc":
        keep(cache, name)
    assert kept(cache, "abc") == ["a", "b"]


def test_a_link_in_a_pieces_place_is_not_followed(tmp_path):
    piece = keep(cache := Cache(tmp_path, None), "a")
    (path,) = (path for path in tmp_path.glob("*/*") if path.is_file())
    outside = path.replace(tmp_path / "outside")
    outside.write_text("mine")
    path.symlink_to(outside)
    assert not cache.read(key_of("a"), piece, memoryview(bytearray(100)))
    keep(cache, "a")
    assert outside.read_text() == "mine" and kept(cache, "a") == ["a"]


def test_what_a_killed_rank_left_goes_once_it_is_old(tmp_path):
    old, recent = Cache(tmp_path, None), Cache(tmp_path, None)
    (old.scratch / "unfinished").write_text("1")
    os.utime(old.scratch, (1, 1))
    Cache(tmp_path, None).make_room(0, 0)
    assert not old.scratch.exists() and recent.scratch.exists()


def test_a_disk_that_takes_no_more_is_no_error(tmp_path, caplog):
    cache = Cache(tmp_path, None)
    (cache.scratch / "unfinished").mkdir()
    keep(cache, "a")
    assert not kept(cache, "a") and "no more tensors are kept" in caplog.text
