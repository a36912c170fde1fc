import random

import pytest

from nuvec.protocol.calls import tag_map
from nuvec.protocol.calls.tag_map import TagMap
from nuvec.wire.frames import TAG_BYTES

ROOM = 4 * tag_map.PER_BUCKET


@pytest.fixture
def ids(monkeypatch):
    monkeypatch.setattr(tag_map, "BUCKETS", 4)
    draw = random.Random(0)
    return [draw.randbytes(TAG_BYTES) for _ in range(20 * ROOM)]


def filled(ids):
    held = TagMap()
    for tag_id in ids:
        held.add(tag_id)
    return held


def test_until_it_is_full_it_behaves_as_a_dict(ids):
    draw, held, expected = random.Random(0), TagMap(), {}
    for tag_id in draw.choices(ids[:300], k=3000):
        assert (tag_id in held) == (tag_id in expected)
        assert held.pop(tag_id) == expected.pop(tag_id, 0)
        if number := draw.choice([0, 1, -1, 1 << 40]):
            held.add(tag_id, number)
            expected[tag_id] = number
    assert (held.size, dict(held.items())) == (len(expected), expected)


def test_a_full_map_holds_no_tag_that_was_not_added(ids):
    held = filled(ids[::2])
    assert not any(tag_id in held for tag_id in ids[1::2])


def test_a_full_map_keeps_the_first_tags_and_the_latest_and_grows_no_more(ids):
    held = filled(ids)
    assert all(tag_id in held for tag_id in ids[:400] + ids[-400:])
    assert held.size == sum(tag_id in held for tag_id in ids) == ROOM
