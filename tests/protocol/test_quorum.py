import itertools
import random

import msgspec
import pytest

from nuvec.protocol.membership.quorum import Graph, is_quorum
from nuvec.wire.membership import Record, Roster, Ticket, decode_records


def subsets(size):
    """The largest first, and of those the ones with the lowest ranks."""
    return [each for n in range(size, 0, -1) for each in itertools.combinations(range(size), n)]


@pytest.mark.parametrize("size", range(1, 8))
def test_any_two_quorums_share_a_rank(size):
    quorums = [set(ranks) for ranks in subsets(size) if is_quorum(ranks, size)]
    assert min(map(len, quorums)) == (size + 1) // 2
    assert all(one & other for one, other in itertools.combinations(quorums, 2))


def test_the_best_ring_is_the_largest_and_then_has_the_lowest_ranks():
    draw, size = random.Random(0), 6
    for _ in range(200):
        links = {pair for pair in itertools.permutations(range(size), 2) if draw.random() < 0.6}
        records = {
            rank: Record(
                rank,
                bytes([rank]),
                1,
                dialled=frozenset(bytes([b]) for a, b in links if a == rank),
                accepted=frozenset(bytes([a]) for a, b in links if b == rank),
            )
            for rank in range(size)
        }
        graph = Graph(records, 0, mesh=False)
        rings = (
            ranks
            for ranks in subsets(size)
            if len(ranks) == 1 or links.issuperset(itertools.pairwise((*ranks, ranks[0])))
        )
        expected = next(ranks for ranks in rings if graph.records.keys() >= set(ranks))
        assert graph.best_group(graph.records) == expected


@pytest.mark.parametrize("ranks", [(), (3,), (-1,), (1, 0), (1, 1)], ids=str)
def test_a_view_with_impossible_ranks_is_refused(ranks):
    roster = Roster(b"id", 0, tuple(Ticket(rank, b"", 0) for rank in ranks))
    with pytest.raises(ValueError, match="impossible ranks"):
        decode_records(msgspec.msgpack.encode([Record(0, b"", 1, roster=roster)]), 3)
