"""Forming the groups of a job that has `min_size`. It all runs on the service loop."""

import asyncio
import functools
import socket
from collections.abc import Awaitable, Callable, Sequence

from nuvec.config.environment import RankedSetup
from nuvec.config.options import MIN_SIZE, Options
from nuvec.errors import ConfigError, PeerLostError
from nuvec.forming.assemble import Formed
from nuvec.forming.directory import Finder, known_addresses
from nuvec.forming.member import Attempt, Member, members
from nuvec.net import service, sockets
from nuvec.net.farewell import is_ending
from nuvec.net.network import Network
from nuvec.observe.asking import survey_of
from nuvec.runtime.healing import Healing
from nuvec.runtime.session import Session
from nuvec.wire.status import Survey

FormView = Callable[[Attempt], Awaitable[Formed]]

_sessions: dict[Member, Session] = {}  # each open member's latest


def check_min_size(options: Options, size: int) -> None:
    if options.min_size is not None and options.min_size > size:
        raise ConfigError(
            f"min_size={options.min_size} is more than the {size} rank(s) that this job has. "
            f"Start more ranks, or lower it ({MIN_SIZE})."
        )


async def form(
    setup: RankedSetup,
    options: Options,
    form_roster: FormView,
    bound: list[socket.socket],
    finder: Finder | None = None,
) -> Formed:
    """The job's next group that has this rank in it. Takes over the `bound` sockets."""
    try:
        check_min_size(options, setup.size)
        member = await vacate(setup, keep_for=None if is_ending.get() else options)
    except BaseException:
        sockets.close_all(bound)
        raise
    if member:
        sockets.close_all(bound)
    else:
        member = Member(setup, options, bound, finder)
    formed, roster = await member.join(form_roster, lambda formed: formed.session.halt())
    session = _sessions[member] = formed.session
    session.healing = Healing(member, roster.epoch)
    session.rank.job_ranks = roster.members
    member.serve_status(roster, functools.partial(_survey, session))
    _leave_when_unhealthy(member, session)
    return formed


async def vacate(setup: RankedSetup, keep_for: Options | None = None) -> Member | None:
    """End what this process has left at this rank's place, unless that is a group that works.

    Returns the member there if it can go on with the options in `keep_for`.
    """
    for closed in _sessions.keys() - members:
        del _sessions[closed]
    member = next((each for each in members if _place(each.setup) == _place(setup)), None)
    if member is None:
        return None
    if (session := _sessions.get(member)) and session.rank.root.life.error:
        _leave_if_unhealthy(member, session)
        ending = session.close(session.rank.root)[0]
        session.hurry()
        await asyncio.shield(asyncio.wrap_future(ending))
    if member.closed:
        return None
    if not member.is_idle:
        raise ConfigError(
            f"this process is rank {setup.rank} of that job already. Close its group first."
        )
    if (session := _sessions.pop(member, None)) and session.healing:
        session.healing.is_replaced = True
    if (member.setup, member.options) == (setup, keep_for):
        return member
    member.close()
    return None


def number_in_job(network: Network, members: Sequence[int]) -> None:
    """For the trace, and for messages, which number the ranks as the group does."""
    network.job_ranks = tuple(members)
    network.addresses = [
        address if rank == in_job else f"rank {in_job} of the job, {address}"
        for rank, (in_job, address) in enumerate(
            zip(network.job_ranks, network.addresses, strict=True)
        )
    ]


async def _survey(session: Session, everyone: bool) -> Survey | None:
    return None if session.rank.root.life.stopped else await survey_of(session, everyone)


def _place(setup: RankedSetup) -> object:
    known = known_addresses(setup)
    return setup.rank, known.get(setup.rank, known[0])


def _leave_when_unhealthy(member: Member, session: Session) -> None:
    waker = session.host.waker(lambda: service.call_soon(_leave_if_unhealthy, member, session))
    session.watch(session.rank.root, None, waker)
    if session.rank.root.life.error:
        waker.cancel()  # It may never be woken, and would hold the session for good.
        _leave_if_unhealthy(member, session)


def _leave_if_unhealthy(member: Member, session: Session) -> None:
    healing = session.healing
    assert healing is not None
    if (error := session.rank.root.life.error) and not healing.has_ended:
        healing.has_ended = True
        lost = error.ranks if isinstance(error, PeerLostError) else ()
        member.leave(session.rank.in_job(lost))
