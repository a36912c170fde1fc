import random

import pytest

from nuvec.protocol import tag_set
from nuvec.protocol.tag_set import TagSet
from nuvec.wire.frames import TAG_BYTES


@pytest.fixture
def ids(monkeypatch):
    """Forty times as many as fit."""
    monkeypatch.setattr(tag_set, "BUCKETS", 4)
    draw = random.Random(0)
    return [draw.randbytes(TAG_BYTES) for _ in range(40 * 4 * tag_set.PER_BUCKET)]


def filled(ids):
    held = TagSet()
    for each in ids:
        held.add(each)
    return held


def test_a_full_set_holds_no_id_that_was_not_added(ids):
    held = filled(ids[::2])
    assert not any(each in held for each in ids[1::2])


def test_a_full_set_keeps_the_first_ids_and_the_latest_and_grows_no_more(ids):
    held = filled(ids)
    assert all(each in held for each in ids[:400] + ids[-400:])
    assert sum(each in held for each in ids) == 4 * tag_set.PER_BUCKET


def test_an_id_that_is_added_again_pushes_out_no_other(ids):
    held = filled(ids[:800] + ids[:1] * 1000)
    assert all(each in held for each in ids[:800])
