"""The slow rank, from snapshots whose clocks are known only roughly."""

import random

import pytest

from nuvec.observe.arrivals import compare
from nuvec.wire.status import Part, Reply, Snapshot

ASKED_AT = 10.0


def replies(calls, round_trip, seed=0):
    """Each call is a list of every rank's start and end, on one true clock."""
    rng, members, result = random.Random(seed), tuple(range(len(calls[0]))), {}
    for rank in members:
        took = round_trip * bool(rank)
        now = ASKED_AT + took * rng.random()
        ages = [(b"%d" % n, now - c[rank][0], now - c[rank][1]) for n, c in enumerate(calls)]
        parts = {b"": Part(members, 0, {}, [], 0, {}, {}, ages)}
        snapshot = Snapshot(rank, "", 0, "", "open", None, [], [], parts)
        result[rank] = Reply(snapshot, ASKED_AT, ASKED_AT + took)
    return result


def call(at, starts, seen_late=(0, 0, 0)):
    end = at + max(starts) + 0.0001
    return [(at + start, end + late) for start, late in zip(starts, seen_late, strict=True)]


def test_the_last_to_come_is_slow_though_it_sees_its_results_latest_and_so_waits_most():
    calls = [call(n / 10, (0, 0.02, 0.001), seen_late=(0, 0.06, 0)) for n in range(50)]
    count, lateness = compare(replies(calls, round_trip=0.001))
    assert (count, list(lateness), lateness[1].calls) == (50, [1], 50)
    assert lateness[1].seconds == pytest.approx(1, rel=0.05)


@pytest.mark.parametrize("seed", range(10))
def test_a_slow_answer_makes_no_rank_slow_and_hides_none(seed):
    even = [call(n / 10, (0, 0, 0)) for n in range(20)]
    assert compare(replies(even, 0.5, seed)) == (20, {})
    _, lateness = compare(replies([*even, call(3, (0, 0, 0.005))], 0.5, seed))
    assert list(lateness) == [2] and lateness[2].seconds == pytest.approx(0.005, abs=0.0003)


def test_calls_that_only_share_a_key_are_not_compared():
    assert compare(replies([[(1, 1.1), (5, 5.1), (1, 1.1)]], 0.001)) == (0, {})
