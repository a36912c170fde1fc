"""Faults to put into the protocol, to show that the simulation finds them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from nuvec.engines.stream.wires import Wires
from nuvec.protocol.aborts import abort as aborts
from nuvec.protocol.aborts import spans
from nuvec.protocol.aborts.abort_round import Rounds
from nuvec.protocol.aborts.tagging import Tagging
from nuvec.protocol.calls.tag_map import TagMap
from nuvec.protocol.calls.tags import TagTable
from nuvec.protocol.communicator import Communicator
from nuvec.protocol.failure.absences import Absences
from nuvec.protocol.failure.departures import Departures
from nuvec.protocol.failure.roll_call import RollCall
from nuvec.protocol.membership import membership
from nuvec.protocol.membership.gossip import Gossip
from nuvec.protocol.rank import Rank
from nuvec.wire.schedule import Schedule


def _around(owner: Any, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[Any]:
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *given: wrapper(original, *given))


def abort_hits_the_open_block() -> AbstractContextManager[Any]:
    """An abort ends whichever block of its tag is open, and not the one that it was meant for."""
    return _around(spans, "covers", lambda covers, span, block: block.depth or covers(span, block))


def abort_misses_a_splits_second_step() -> AbstractContextManager[Any]:
    """The second part of a split runs under a tag of its own."""

    def start(original: Any, group: Any, request: Any, tag: Any, view: Any, *rest: Any) -> None:
        is_second_step = rest[0] is None and tag is not None
        original(
            group, request, *((f"split {tag}", None) if is_second_step else (tag, view)), *rest
        )

    return _around(Communicator, "start_collective", start)


def reply_overtakes_the_abort() -> AbstractContextManager[Any]:
    """A rank ignores another's reply to an abort that it has not heard of, as a split group's
    notices can bring about.
    """

    def on_vote(original: Any, tagging: Any, rank: int, vote: Any) -> None:
        began_it = any(span.cause.ranks == (rank,) for span in vote.spans)
        is_split = bool(vote.context)
        if began_it or vote.direct or vote.tag in tagging.aborts or not is_split:
            original(tagging, rank, vote)

    return _around(Tagging, "on_vote", on_vote)


def round_ends_before_the_void_frames() -> AbstractContextManager[Any]:
    """A round does not wait for the votes' direct copies."""

    def is_over(rounds: Any, ours: Any) -> bool:
        everyone = len(rounds.votes) == rounds._size - 1
        return everyone and all(rounds.agrees(rank, ours) for rank in rounds.votes)

    return mock.patch.object(Rounds, "is_over", is_over)


def void_frames_are_kept() -> AbstractContextManager[Any]:
    """A vote leaves out the first of its void frames."""

    def serials(original: Any, abort: Any, span: Any) -> tuple[int, int]:
        first, last = original(abort, span)
        return first + 1, last

    return _around(aborts.Abort, "_void_serials", serials)


def leaver_is_waited_for() -> AbstractContextManager[Any]:
    """A rank that has left is expected in one collective more than it has made."""
    return _around(Departures, "obstacle", lambda real, left, state, at: real(left, state, at - 1))


def early_goodbye_is_dropped() -> AbstractContextManager[Any]:
    """A rank ignores the notices for a split group that it has yet to make."""
    return mock.patch.object(Rank, "_on_early_notice", lambda *_: None)


def closer_is_blamed_for_a_silent_rank() -> AbstractContextManager[Any]:
    """A goodbye counts at once, though the flush before it ran out."""
    return mock.patch.object(Absences, "on_overdue", lambda *_: None)


def silent_rank_is_taken_for_a_missing_route() -> AbstractContextManager[Any]:
    """A dial that runs out is an error at once."""

    def hold(original: Any, roll_call: Any, release: Any, ranks: Any, *rest: Any) -> None:
        original(roll_call, release, ranks, *rest) if len(ranks) > 1 else release()

    return _around(RollCall, "hold", hold)


def forgotten_tag_is_used_again() -> AbstractContextManager[Any]:
    """What is past the limit is dropped without a trace."""
    return mock.patch.object(TagMap, "__contains__", lambda *_: False)


def trim_misses_a_rank_that_is_elsewhere() -> AbstractContextManager[Any]:
    """Only a rank that has ended the same blocks as rank 0 takes them off its index."""

    def trim(original: Any, table: Any, tag_id: bytes, count: int, index: int) -> None:
        original(
            table, tag_id, count, index if dict(table.indices.items()).get(tag_id) == index else 0
        )

    return _around(TagTable, "trim", trim)


MUTANTS = [
    abort_hits_the_open_block,
    abort_misses_a_splits_second_step,
    reply_overtakes_the_abort,
    round_ends_before_the_void_frames,
    void_frames_are_kept,
    leaver_is_waited_for,
]
# These take too many seeds for `make test`.
RARE_MUTANTS = [
    early_goodbye_is_dropped,
    closer_is_blamed_for_a_silent_rank,
    silent_rank_is_taken_for_a_missing_route,
    forgotten_tag_is_used_again,
    trim_misses_a_rank_that_is_elsewhere,
]


def any_half_is_a_quorum() -> AbstractContextManager[Any]:
    """Half of the ranks form a group, with rank 0 or without."""
    return mock.patch.object(membership, "is_quorum", lambda ranks, size: 2 * len(ranks) >= size)


def survivors_are_not_awaited() -> AbstractContextManager[Any]:
    """The first quorum to ask forms a group."""
    return mock.patch.object(membership.Membership, "_is_time", lambda *_: True)


def a_ticket_is_good_for_ever() -> AbstractContextManager[Any]:
    """A rank takes a roster that was proposed for an earlier wait."""

    def begin_turn(original: Any, state: Any, phase: Any) -> None:
        original(state, phase)
        state.gossip.update(turn=0)

    return _around(membership.Membership, "_begin_turn", begin_turn)


def a_restarted_rank_stays_outdated() -> AbstractContextManager[Any]:
    """A process does not raise its record's version above that of its rank's last process."""

    def on_records(original: Any, gossip: Any, link: Any, records: Any) -> None:
        original(gossip, link, [record for record in records if record.rank != gossip.rank])

    return _around(Gossip, "on_records", on_records)


HEALING_MUTANTS = [
    any_half_is_a_quorum,
    survivors_are_not_awaited,
    a_ticket_is_good_for_ever,
    a_restarted_rank_stays_outdated,
]


def a_lost_connections_pieces_are_forgotten() -> AbstractContextManager[Any]:
    def reset(original: Any, schedule: Any, wire: int, is_open: bool) -> None:
        original(schedule, wire, is_open)
        schedule.repeats.clear()

    return _around(Schedule, "reset", reset)


def a_stalled_wire_keeps_its_pieces() -> AbstractContextManager[Any]:
    return _around(Schedule, "_review", lambda *given: None)


def an_array_is_borrowed_after_its_call() -> AbstractContextManager[Any]:
    return _around(Wires, "keep_copies", lambda *given: None)


WIRE_MUTANTS = [
    a_lost_connections_pieces_are_forgotten,
    a_stalled_wire_keeps_its_pieces,
    an_array_is_borrowed_after_its_call,
]
