"""All that nuvec's own layers, services and tools may use of a group besides its public API.

Not for users: any release may change it.
"""

from collections.abc import Sequence
from typing import Any

import msgspec

from nuvec.api.activity import (
    NATIVE,
    Activity,
    Calls,
    Tagger,
    abort_plain_calls,
    current_activity,
    is_askew,
)
from nuvec.api.arguments import integer
from nuvec.api.collectives import ArrayT, Started
from nuvec.api.forming import form, formed
from nuvec.api.group import Group, scope_of, session_of
from nuvec.api.reductions import start_sum_of_shares
from nuvec.api.scope import checked_tag
from nuvec.api.strand import open_strand
from nuvec.config.environment import RingSetup
from nuvec.config.options import Options
from nuvec.forming.addresses import Store, meet
from nuvec.forming.member import members
from nuvec.net.farewell import JobEnded, forming_with, has_served, is_ending
from nuvec.net.service import in_own_thread
from nuvec.observe.asking import status_at
from nuvec.observe.status import RankStatus, Status
from nuvec.protocol.calls.requests import Tag
from nuvec.runtime.healing import Healing
from nuvec.runtime.injection import Injector
from nuvec.runtime.strands import Strand
from nuvec.runtime.waiting import ctrl_c
from nuvec.runtime.waiting.blocking import may_block, this_thread
from nuvec.runtime.waiting.call import (
    Call,
    Defaults,
    Pending,
    Refusal,
    give_up,
    starts_call,
    wait,
    waitable_of,
)
from nuvec.runtime.waiting.waiters import Waker, block_for, on_service_loop, running_loop

__all__ = [  # noqa: RUF022
    # For adapters: making calls that behave as a group's own do
    "ArrayT", "Call", "Pending", "Refusal", "Started", "Tag", "checked_tag", "integer",
    "is_blocking", "may_block", "running_loop", "starts_call", "sum_of_shares",
    # For adapters: carrying a request's tag
    "NATIVE", "Activity", "Calls", "abort_plain_calls", "context_of", "current_activity",
    "is_askew", "message_balance", "splits_of", "tagged_like", "tagger_of",
    # For services
    "JobEnded", "forming_with", "has_native_calls", "has_served", "healing_of", "heals",
    "hurry_closing", "is_ending", "leave_out_of_stats", "options_of", "start_closing",
    # For adapters: standing in for another library's groups and handles
    "Waker", "allow_overlap", "block_for", "ctrl_c", "give_up", "in_pieces", "init_at",
    "on_service_loop", "waitable_of",
    # For adapters: calls from native code
    "Strand", "is_same", "is_stopped", "leave", "strand_for", "untagged",
    # For adapters: a call of many parts, made by a thread
    "Defaults", "in_own_thread", "is_aborted", "is_view", "op_timeout_of", "show_disk_wait",
    "wait",
    # For diagnosis
    "RankStatus", "Status", "address_of", "members_of", "status_at",
    # For fault injection
    "Injector", "injector_of", "members",
]  # fmt: skip


def is_blocking() -> bool:
    """Whether this thread is inside `nuvec.wait`, where nothing may be left to a loop."""
    return this_thread.blocks


@starts_call
def sum_of_shares(
    group: Group, x: object, counts: tuple[int, ...], tag: Tag | None
) -> Started[Any]:
    """An `all_sum` whose ranks must also agree on `counts`, the lengths of the shares behind it."""
    return Call(start_sum_of_shares(scope_of(group), x, counts, tag))


def message_balance(view: Group) -> int:
    """The messages that this rank has sent in a view's block, less those that it has received."""
    block = scope_of(view).block
    return block.balance if block else 0


@ctrl_c.protected
def splits_of(group: Group) -> list[Group]:
    """The open groups that were split from this one, or from those."""
    scope = scope_of(group)
    children = [Group(scope.for_child(each)) for each in scope.session.children(scope.communicator)]
    return [each for child in children for each in (child, *splits_of(child))]


def tagged_like(view: Group, group: Group) -> Group:
    """`group` under the tag of `view`, unless it may have ranks that know nothing of that."""
    ours, theirs = scope_of(group), scope_of(view)
    is_related = group.size == 1 or ours.session is theirs.session
    return Group(ours.in_block(theirs.tag, theirs.block)) if is_related else group


@ctrl_c.protected
def tagger_of(group: Group) -> Tagger:
    """From now on, the job's calls carry the tag of the `current_activity`."""
    scope = scope_of(group)
    if not isinstance(tagger := scope.services.tagger, Tagger):
        tagger = scope.services.tagger = Tagger(scope.session)
    return tagger


def has_native_calls(group: Group) -> bool:
    """Whether native code, such as MLX, has ever been lent a group of this job."""
    return session_of(group).driver.strands.were_used


def heals(group: Group) -> bool:
    """Whether it is the whole group of a job with `min_size`."""
    session = session_of(group)
    return session.healing is not None and scope_of(group).communicator is session.rank.root


def healing_of(group: Group) -> Healing | None:
    """Of the group's job, if that has `min_size`."""
    return session_of(group).healing


def options_of(group: Group) -> Options:
    return session_of(group).options


def context_of(group: Group) -> bytes:
    """What tells it from the job's other groups, on every rank."""
    return scope_of(group).communicator.context


def hurry_closing(group: Group) -> None:
    """Cut short whatever closing its job still waits for."""
    session_of(group).hurry()


def leave_out_of_stats(group: Group, *tags: Tag) -> None:
    scope_of(group).communicator.uncounted.update(tags)


@ctrl_c.protected
def start_closing(group: Group) -> None:
    """As `aclose`, with no wait."""
    session, communicator = session_of(group), scope_of(group).communicator
    session.close(communicator)
    if session.healing and communicator is session.rank.root:
        session.healing.on_closed()


@may_block
async def init_at(store: Store, options: Options, members: Sequence[int] = ()) -> Group:
    """As `init_with`, for ranks that swap their addresses through a store.

    If the group is a part of a job, `members` has the job's number for each rank.
    """
    meeting = await meet(store, options)
    setup = RingSetup(meeting.hosts, store.card.rank)
    return await formed(form(setup, options, meeting.listeners, members=members))


def allow_overlap(group: Group) -> None:
    """Let any thread start an untagged collective while another's is in flight. Call it first."""
    scope_of(group).communicator.guard.is_off = True


def in_pieces(group: Group) -> Group:
    """The group as if it had `Options.pieces`. Every rank must use it so."""
    return Group(msgspec.structs.replace(scope_of(group), pieces=True))


def untagged(view: Group) -> Group:
    return Group(scope_of(view).in_block(None, None))


def is_view(group: Group) -> bool:
    return scope_of(group).tag is not None


def op_timeout_of(group: Group) -> float:
    """Infinite if there is none."""
    return scope_of(group).default_timeout


def is_aborted(view: Group) -> bool:
    """Whether its block has been aborted, so that any call on it raises."""
    block = scope_of(view).block
    return bool(block and block.cause)


def show_disk_wait(view: Group, call: tuple[str, str] | None) -> None:
    """Have the status say that a call, by its name and text, uses its disk from now; or no more."""
    scope = scope_of(view)
    assert scope.tag is not None
    session, waits = scope.session, scope.communicator.disk_waits
    if call:
        session.do(waits.__setitem__, scope.tag, (*call, session.host.now()))
    else:
        session.do(waits.pop, scope.tag, None)


def is_same(one: Group, other: Group) -> bool:
    """Whether they are the same group, or views of it."""
    return scope_of(one).communicator is scope_of(other).communicator


def is_stopped(group: Group) -> bool:
    """Whether it has failed or been closed. An unhealthy one may only have seen a rank leave."""
    return scope_of(group).communicator.life.stopped is not None


@ctrl_c.protected
def strand_for(group: Group) -> Strand:
    """Once per group, which needs the native engine and two ranks. Blocks while links are made."""
    return open_strand(scope_of(group))


@ctrl_c.protected
def leave(group: Group) -> None:
    """Begin to close the job's group, and with it all that were split from it."""
    session = session_of(group)
    session.close(session.rank.root)


def members_of(group: Group) -> tuple[int, ...]:
    """Each rank's number in the group that `init_backend` or `init_with` gave."""
    return scope_of(group).communicator.members


def address_of(group: Group, rank: int) -> str:
    return session_of(group).rank.job.addresses[members_of(group)[rank]]


def unanswered_wires(group: Group, rank: int) -> set[int]:
    """The places of those of a rank's addresses that this rank has dialled with no answer yet."""
    mender = session_of(group).engine.menders.get(members_of(group)[rank])
    wires = mender.wires if mender else ()
    return {wire.route.number for wire in wires if wire.route and not wire.connections}


def injector_of(group: Group) -> Injector:
    return Injector(session_of(group))
