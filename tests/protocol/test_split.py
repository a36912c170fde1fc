"""A split's rules, on ranks with no I/O whose notices the test carries."""

from types import SimpleNamespace

import pytest

from nuvec import PeerLostError
from nuvec.protocol.actions import Tell
from nuvec.protocol.communicator import Job
from nuvec.protocol.rank import Rank
from nuvec.protocol.split import Split
from nuvec.wire import notices

ROWS = [[0, 0, 11], [0, 1, 22]]


def splitting(number):
    rank = Rank(Job(number, ("", ""), 10.0, lambda task: 0), {1 - number}, in_a_ring=True)
    step = SimpleNamespace(cause=None, topic=rank.root.tags.untagged.topic)
    split = Split(rank.root, step, step)
    rank.on_split(split)
    return rank, split


def goodbye_of_rank_1():
    """It has made the new group and confirmed, and leaves before rank 0 has the colours."""
    rank, split = splitting(1)
    rank.on_gathered(split, ROWS, 0.0)
    rank.close(rank.root, 0.0)
    told = [action.notice for action in rank.outbox.actions if isinstance(action, Tell)]
    return [notice for notice in told if notice.context == split.child.context]


@pytest.mark.parametrize("others", [0, 5000])
def test_a_goodbye_that_comes_before_the_new_group_is_made_counts(others):
    rank, split = splitting(0)
    goodbye = goodbye_of_rank_1()
    sibling = goodbye[0].context[:-1] + b"?"  # from an earlier split, and busy
    busy = notices.Relayed(sibling, 0, 1, notices.encode(notices.Released(sibling, b"")))
    noise = [notices.Drained(b"another group"), busy] * others
    for notice in noise + goodbye + noise:
        rank.on_notice(1, notice, 0.0)
    assert len(split.early) <= len(goodbye)
    rank.on_gathered(split, ROWS, 0.0)

    child = split.child
    assert isinstance(child.life.error, PeerLostError) and child.life.error.ranks == (1,)
    assert child.departures.obstacle(child.tags.untagged, 0) and child.departures.drained == {1}
    assert not (split.early or rank.gathering)


def test_a_split_that_fails_keeps_no_notices():
    rank, split = splitting(0)
    rank.on_notice(1, goodbye_of_rank_1()[0], 0.0)
    rank.on_gathered(split, None, 0.0)
    assert not (split.child or split.early or rank.gathering)


def test_an_early_notice_that_makes_no_sense_blames_its_sender():
    rank, split = splitting(0)
    context = goodbye_of_rank_1()[0].context
    rank.on_notice(1, notices.Relayed(context, 7, 1, notices.encode(notices.Drained(context))), 0.0)
    rank.on_gathered(split, ROWS, 0.0)
    assert "rank 1 sent a notice from no rank" in str(rank.root.life.error)
