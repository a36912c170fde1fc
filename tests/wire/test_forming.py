import contextlib
import random
from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nuvec.wire.forming import (
    LEFT,
    LENGTH,
    RIGHT,
    RankClaim,
    RingForming,
    Status,
    decode_status,
    frame,
)
from nuvec.wire.handshake import Purpose, Terms, Verdict

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)


def new_state(rank, size, job, ring_only=True):
    return RingForming(rank, size, job, direct=False, ring_only=ring_only)


def settle(size, links):
    """Ranks after all has been said. Link i is the one from rank i to the next."""
    ranks = [new_state(rank, size, bytes([rank + 1]) * 16) for rank in range(size)]
    for link in links:
        ranks[link].linked(RIGHT)
        ranks[(link + 1) % size].linked(LEFT)
    for _ in range(2 * size):
        for link in links:
            near, far = ranks[link], ranks[(link + 1) % size]
            assert far.hear(LEFT, near.status(RIGHT, ""))
            assert near.hear(RIGHT, far.status(LEFT, f"trouble at {(link + 1) % size}"))
    return ranks


@seeded
@given(st.integers(2, 9).flatmap(lambda n: st.tuples(st.permutations(range(n)), st.integers(0, n))))
def test_ranks_are_ready_with_rank_0s_job_exactly_when_every_link_exists(case):
    order, count = case
    statuses = [rank.status(LEFT, "") for rank in settle(len(order), order[:count])]
    if count == len(order):
        assert {(status.ready, status.job) for status in statuses} == {(True, b"\1" * 16)}
    else:
        assert not any(status.ready for status in statuses)


def test_blame_stays_on_the_absent_rank_when_neighbours_give_up_first():
    rank = settle(6, [4, 5, 0, 1])[0]
    assert rank.broken(LEFT)
    assert rank.broken(RIGHT)
    error = rank.timeout_error(30, [""] * 6, ("", "own trouble"))
    assert error.ranks == (3,)
    assert "trouble at 2" in str(error)


def test_a_break_after_ready_drops_both_links():
    rank = settle(3, [0, 1, 2])[1]
    assert not rank.broken(RIGHT)
    assert not rank.status(LEFT, "").ready


def test_a_ready_from_an_earlier_ring_drops_both_links():
    stale = Status(ready=True, reach=3, settled=3, ring_only=True, job=b"x" * 16)
    assert not settle(3, [2])[0].hear(LEFT, stale)
    assert not settle(3, [2, 0])[0].hear(LEFT, stale)


class End:
    """One end of a link: what it has said and heard, and what is on its way to it."""

    def __init__(self):
        self.said, self.heard, self.inbox, self.far = Status(), Status(), deque(), None


class Rank:
    """Drives the state machine as `forming.ring` does. None in an inbox is a closed link."""

    def __init__(self, rank, size, chance):
        self._new_state = lambda: new_state(rank, size, chance.randbytes(16), ring_only=size < 4)
        self.state, self.ends = self._new_state(), {}
        self._reaches_partners = chance.random() < 0.9
        self.tried_for = None  # the job for which it has tried its extra links

    @property
    def formed(self):
        return sum(end.said.ready and end.heard.ready for end in self.ends.values()) == 2

    def restart(self):
        self.drop(LEFT)
        self.drop(RIGHT)
        self.state, self.tried_for = self._new_state(), None

    def drop(self, side):
        if end := self.ends.pop(side, None):
            end.far.inbox.append(None)
            self.tried_for = None
            if not self.state.broken(side):
                self.drop(1 - side)

    def dial(self, other):
        other.drop(LEFT)
        near, far = self.ends[RIGHT], other.ends[LEFT] = End(), End()
        near.far, far.far = far, near
        self.state.linked(RIGHT)
        other.state.linked(LEFT)

    def say(self, side):
        self.ends[side].said = self.state.status(side, "")
        self.ends[side].far.inbox.append(self.ends[side].said)

    def read(self, side):
        end = self.ends[side]
        if (status := end.inbox.popleft()) is None:
            self.drop(side)
            return
        end.heard = status
        if not self.state.hear(side, status):
            self.drop(LEFT)
            self.drop(RIGHT)
        if not self.state.wants_extra_links or self.tried_for != self.state.job:
            self.tried_for = None

    def try_extra_links(self):
        self.tried_for = self.state.job
        if not self.state.tried(self._reaches_partners):
            self.drop(LEFT)
            self.drop(RIGHT)

    @property
    def may_go_direct(self):
        return self._reaches_partners and self.tried_for == self.state.job

    def moves(self, following):
        if self.formed:  # only its engine reads on after `ready`
            return [(self.restart,) for end in self.ends.values() if end.inbox]
        moves = [] if RIGHT in self.ends or following.formed else [(self.dial, following)]
        if self.state.wants_extra_links and not self.tried_for:
            moves.append((self.try_extra_links,))
        for side, end in self.ends.items():
            if not end.said.ready and end.said != self.state.status(side, ""):
                moves.append((self.say, side))
            if end.inbox and not end.heard.ready:
                moves.append((self.read, side))
            if None in end.inbox and not end.said.ready:  # the next repeated status fails
                moves.append((self.drop, side))
        return moves


@pytest.mark.parametrize("size", [2, 3, 5])
def test_the_ring_forms_on_one_route_whenever_ranks_restart(size):
    for seed in range(300):
        chance = random.Random(seed)
        ranks = [Rank(rank, size, chance) for rank in range(size)]
        restarts = 3
        for _ in range(10_000):
            moves = [m for r, rank in enumerate(ranks) for m in rank.moves(ranks[(r + 1) % size])]
            if not moves:
                break
            if restarts and chance.random() < 0.1 / size:
                restarts -= 1
                chance.choice(ranks).restart()
            else:
                move, *arguments = chance.choice(moves)
                move(*arguments)
        assert all(rank.formed for rank in ranks), f"seed {seed}"
        assert len({rank.state.job for rank in ranks}) == 1, f"seed {seed}"
        is_direct = size > 3 and all(rank.may_go_direct for rank in ranks)
        assert {rank.state.wants_extra_links for rank in ranks} == {is_direct}, f"seed {seed}"


def claimant(instance):
    return Terms(Purpose.RING, 0, 2, 1, 30.0, False, False, instance)


def test_a_rival_is_a_duplicate_only_if_the_holder_is_heard_from_well_after_its_claim():
    claim = RankClaim(b"holder", now=0)
    assert claim.judge(claimant(b"holder"), 0.1) is Verdict.WELCOME
    assert claim.judge(claimant(b"rival"), 0.1) is Verdict.BUSY
    assert claim.judge(claimant(b"rival"), 2) is Verdict.BUSY
    claim.heard_at = 2
    assert claim.judge(claimant(b"rival"), 2.1) is Verdict.DUPLICATE
    assert claim.judge(claimant(b"restarted"), 2.1) is Verdict.BUSY
    assert claim.judge(claimant(b"restarted"), 6) is Verdict.WELCOME


@seeded
@given(st.binary(max_size=8), st.integers(0, 60))
def test_a_damaged_status_is_a_value_error_or_a_status(patch, offset):
    status = Status(reach=2, job=b"j" * 16, note="refused", same_path=(0, 1))
    body = frame(status)[LENGTH.size :]
    assert decode_status(body) == status
    with contextlib.suppress(ValueError):
        assert isinstance(
            decode_status(body[:offset] + patch + body[offset + len(patch) :]), Status
        )
