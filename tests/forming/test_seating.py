"""From profiles to ranks."""

import itertools
import random

import pytest
from msgspec.structs import replace

from nuvec.forming.discovery.seating import Seating
from nuvec.wire.discovery import Profile, Reach


def settled(names, size, reach=lambda one, other: Reach(1), **fields):
    """Processes that have all tried each other. A name's first letter is its machine."""
    return [
        Profile(
            name.encode(),
            name[0].encode(),
            name,
            1,
            2,
            size,
            tried={other.encode(): reach(name, other) for other in names if other != name},
            **fields,
        )
        for name in names
    ]


def seat(profiles, min_size=None):
    """Lets each decide, twice over. Returns them, and their names by rank."""
    rosters = {Seating(each, profiles).roster(min_size) for each in profiles if not each.roster}
    assert len(rosters - {()}) <= 1
    profiles = list(profiles)
    for index in [*range(len(profiles))] * 2:
        if not profiles[index].roster:
            roster = Seating(profiles[index], profiles).roster(min_size)
            profiles[index] = replace(profiles[index], roster=roster)
    seated = sorted((each.rank, each.name) for each in profiles if each.roster)
    return profiles, dict(seated)


def test_equal_links_give_the_same_ranks_whatever_the_order_and_the_noise():
    rng = random.Random(1)
    for _ in range(20):
        names = rng.sample("abcdef", 6)
        profiles = settled(names, 6, lambda *_: Reach(1, rng.randrange(30, 100)))
        assert seat(profiles)[1] == dict(enumerate("abcdef"))


@pytest.mark.parametrize("size", [4, 5, 8, 16])
@pytest.mark.parametrize(
    ("good", "bad"), [(Reach(1, 100), Reach(2, 5)), (Reach(2), Reach(1)), (Reach(1), Reach(0))]
)
def test_the_ring_takes_the_good_links(size, good, bad):
    ring = random.Random(size).sample("abcdefghijklmnop"[:size], size)
    cables = {frozenset(pair) for pair in itertools.pairwise([*ring, ring[0]])}
    order = [*seat(settled(ring, size, lambda *p: good if {*p} in cables else bad))[1].values()]
    assert {frozenset(pair) for pair in itertools.pairwise([*order, order[0]])} == cables


def test_nobody_decides_before_all_have_tried_each_other_or_with_no_ring():
    a, b, c = settled("abc", 3)
    assert seat([a, b, replace(c, tried={})])[1] == {}
    assert seat(settled("abcd", 4, lambda *pair: Reach(int("a" in pair))))[1] == {}


def test_claims_and_last_ranks_are_kept_and_the_rest_is_one_too_many():
    a, b, c, d, e = settled("abcde", 3)
    profiles, ranks = seat(
        [replace(a, last_rank=2), b, c, replace(d, claim=0), replace(e, claim=0)]
    )
    assert ranks == {0: "d", 1: "b", 2: "a"}
    assert [p.name for p in profiles if Seating(p, profiles).is_one_too_many] == ["c", "e"]


@pytest.mark.parametrize("heals", [True, False])
def test_two_machines_return_to_their_own_seats_only_if_the_job_heals(heals):
    before = settled("abcde", 5, heals=heals)
    before[1] = replace(before[1], claim=4)
    rosters = {each.name: each.roster for each in seat(before)[0]}
    after = settled(["a", "b2", "c", "d", "e2"], 5, heals=heals)
    _, ranks = seat([replace(each, roster=rosters.get(each.name, ())) for each in after])
    assert ranks == {0: "a", 1: "c", 2: "d"} | ({3: "e2", 4: "b2"} if heals else {})


def test_half_of_a_job_starts_only_with_a_claim_to_rank_0():
    a, b = settled("ab", 4, heals=True)
    assert seat([a, b], min_size=1)[1] == {}
    assert seat([a, replace(b, claim=0)], min_size=1)[1] == {0: "b", 1: "a"}
