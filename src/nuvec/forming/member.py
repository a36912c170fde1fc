"""A process's place in a job that heals: its port, and its links to the job's other ranks.

It outlasts the groups, and feeds the state machine in `protocol/membership/`, which decides.
"""

import asyncio
import contextlib
import itertools
import logging
import math
import os
import socket
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import anyio
from anyio.abc import TaskGroup

from nuvec.config.addresses import Address
from nuvec.config.environment import JacclSetup, RankedSetup, RingSetup
from nuvec.config.options import Options
from nuvec.errors import ConfigError, GroupClosedError, NuvecError
from nuvec.forming.condition import Condition
from nuvec.forming.directory import Directory, Finder, known_addresses
from nuvec.forming.forming import Loan, new_terms
from nuvec.forming.membership_link import MembershipLink
from nuvec.net import loopback, service, sockets
from nuvec.net.dialler import Dialler
from nuvec.net.farewell import JobEnded, has_served
from nuvec.net.listener import Handlers, Listener, status_handlers
from nuvec.net.network import Surveyor
from nuvec.net.pending import PendingLink
from nuvec.protocol.membership.gossip import LinkId, Send
from nuvec.protocol.membership.membership import Membership, Refusal, Rules
from nuvec.wire.forming import name_ranks, timed_out
from nuvec.wire.handshake import Purpose, Terms, Verdict
from nuvec.wire.membership import Phase, Record, Roster

T = TypeVar("T")

_AFTER_A_REFUSAL = 0.5  # the peer dials within this time, and so learns of the disagreement too
_AFTER_A_FAILURE = 0.05
_TIME_TO_LINK = 2.0

logger = logging.getLogger("nuvec")

members: set["Member"] = set()  # those that are open. Changed on the service loop.
os.register_at_fork(after_in_child=members.clear)


@dataclass(frozen=True)
class Attempt:
    """What is needed to form one roster. The lists are by rank in the group."""

    roster: Roster
    rank: int
    hosts: list[list[Address]]
    loan: Loan
    no_cable: set[int] = field(default_factory=set)  # for forming to fill in


class Member:
    """Owned by the service loop. Other threads may read `joining`."""

    def __init__(
        self,
        setup: RankedSetup,
        options: Options,
        bound: list[socket.socket],
        finder: Finder | None = None,
    ) -> None:
        """Takes over `finder`, and the `bound` sockets, which stand in for its addresses."""
        assert options.min_size is not None
        self.setup, self.options = setup, options
        self.closed = False
        self._bound, self._finder = bound, finder
        if finder:
            finder.on_job_end = lambda: self.close(JobEnded()) if self._has_served else None
        is_mesh = isinstance(setup, JacclSetup)
        rules = Rules(setup.size, options.min_size, options.timeout, options.form_timeout, is_mesh)
        wires = len(known_addresses(setup)[0])
        self._terms = new_terms(Purpose.MEMBERSHIP, setup.rank, setup.size, wires, options)
        self._state = Membership(setup.rank, self._terms.instance, rules)
        self._gossip = self._state.gossip
        self._directory = Directory(setup, self._gossip.records, finder)
        self._listener: Listener | None = None
        self._links: dict[LinkId, MembershipLink] = {}
        peers = (peer for peer in range(setup.size) if peer != setup.rank)
        self._diallers = {peer: Dialler(self._terms, options, peer) for peer in peers}
        self._dial_now = {peer: Condition() for peer in self._diallers}
        self._refusals: dict[int, str] = {}  # by the peers that it has dialled
        self._last_failure = ""
        self._error: Exception | None = None  # that has closed it
        self._change, self._step_due = Condition(), Condition()
        self._scope, self._attempt = anyio.CancelScope(), anyio.CancelScope()
        self._roster: Roster | None = None  # that `_attempt` is forming
        self._tasks: TaskGroup | None = None
        self._close_at = math.inf
        self._is_silent = self._has_served = False
        members.add(self)
        self.ended = service.spawn(self._run())

    def __repr__(self) -> str:
        phases = {rank: each.phase.name for rank, each in sorted(self._gossip.records.items())}
        links = sorted(link.peer for link in self._links)
        return f"<Member {self.setup.rank}, linked to {links}, last heard {phases}>"

    @property
    def joining(self) -> tuple[int, ...]:
        return self._state.joining

    @property
    def is_idle(self) -> bool:
        return self._state.own.phase is Phase.IDLE

    async def join(
        self, form: Callable[[Attempt], Awaitable[T]], discard: Callable[[T], object]
    ) -> tuple[T, Roster]:
        """Wait for a roster and `form` it, until that works. Call `leave` when the group ends."""
        self._close_at, self._last_failure, self._has_served = math.inf, "", has_served.get()
        has_waited = self._finder and self._finder.is_overdue and not self._state.own.formed
        waited = max(self.options.form_timeout - _TIME_TO_LINK, 0) if has_waited else 0
        self._state.ask(_now() - waited)
        try:
            while True:
                self._step_soon()
                while self._state.own.phase is Phase.WAITING and not self.closed:
                    await self._change.wait()
                if self.closed:
                    raise self._error or GroupClosedError("this rank has left the job")
                if self._state.refusal:
                    raise await self._explained(self._state.refusal)
                if formed := await self._try(form, discard):
                    return formed
                # A cancel scope swallows a task's cancel that comes together with its own.
                if (task := asyncio.current_task()) and task.cancelling():
                    raise asyncio.CancelledError
        except BaseException:
            self.leave()
            self.linger()
            if not self._state.own.formed:
                self.close()
            raise

    def leave(self, lost: Collection[int] = ()) -> None:
        self._state.leave(_now(), lost)
        self._step_soon()

    def linger(self) -> None:
        """Close, unless the program asks for a group within the time that the others would wait."""
        self._close_at = _now() + self.options.form_timeout

    def serve_status(self, roster: Roster, survey: Surveyor) -> None:
        """For a group that has no lease of its own: one on JACCL, or of a single rank."""
        assert self._listener is not None
        terms = replace(self._terms, job=roster.id)
        self._listener.also_serve(status_handlers(terms, survey))

    def fall_silent(self) -> None:
        """Neither speak nor notice anything, as a suspended process."""
        self._is_silent = True

    def close(self, error: Exception | None = None) -> None:
        if self.closed:
            return
        self.closed, self._error = True, error
        self._state.joining = ()
        members.discard(self)
        if error and not isinstance(error, JobEnded) and self._state.own.phase is not Phase.WAITING:
            logger.error("rank %d can take no rank back: %r", self.setup.rank, error)
        self._scope.cancel()
        self._attempt.cancel()
        if self._listener:
            self._listener.close()
        if self._finder:
            self._finder.close()
        sockets.close_all(self._bound)
        while self._links:
            self._links.popitem()[1].close()
        self._change.notify_all()

    # Forming

    async def _try(
        self, form: Callable[[Attempt], Awaitable[T]], discard: Callable[[T], object]
    ) -> tuple[T, Roster] | None:
        roster = self._roster = self._state.own.roster
        assert roster is not None
        with anyio.CancelScope() as self._attempt:
            while self._listener is None:
                await self._change.wait()
            hosts = [self._directory.addresses_of(rank) for rank in roster.members]
            rank = roster.members.index(self.setup.rank)
            attempt = Attempt(roster, rank, hosts, Loan(self._listener, roster.id))
            try:
                group = await form(attempt)
            except NuvecError as error:
                if isinstance(error, ConfigError) and not self._state.own.formed:
                    raise
                self._last_failure = f"The last attempt, of ranks {roster.members}, ended: {error}"
                logger.warning("%s", self._last_failure)
                if not attempt.no_cable:
                    await anyio.sleep(_AFTER_A_FAILURE)
                no_cable = [roster.members[peer] for peer in attempt.no_cable]
                if self._state.own.roster is roster:
                    self._state.on_not_formed(_now(), no_cable)
                return None
            if self._attempt.cancel_called:
                discard(group)
                return None
            self._state.on_formed()
            self._step_soon()
            return group, roster
        return None

    async def _explained(self, refusal: Refusal) -> NuvecError:
        rank, size, min_size = self.setup.rank, self.setup.size, self.options.min_size
        if other := refusal.dissenter:
            await anyio.sleep(_AFTER_A_REFUSAL)
            return ConfigError(
                f"rank {other.rank} has min_size={other.min_size}, and rank {rank} "
                f"min_size={min_size}. Set it the same on every rank."
            )
        addresses = [self._directory.describe(each) for each in range(size)]
        ranks: Sequence[int] = refusal.missing or sorted(refusal.link or ())
        if refusal.link:
            what = " could not link to ".join(name_ranks([end], addresses) for end in refusal.link)
        elif refusal.missing:
            what = f"{name_ranks(ranks, addresses)} did not join"
        else:
            what = "enough ranks came, but every attempt failed"
        half = f", or {size // 2} with rank 0" if size % 2 == 0 else ""
        details = [
            f"A group needs min_size={min_size} ranks, and a quorum of the job's {size}: "
            f"{size // 2 + 1}{half}.",
            *(self._problem_with(peer) for peer in ranks[:8] if peer != rank),
            self._listener.problem if self._listener else "",
            self._last_failure,
        ]
        return timed_out(self.options.form_timeout, what, details, ranks)

    def _problem_with(self, peer: int) -> str:
        if LinkId(peer, True) in self._links:
            return ""
        return self._refusals.get(peer) or self._diallers[peer].problem

    # The state machine

    def _step_soon(self) -> None:
        self._step_due.notify_all()

    async def _keep_stepping(self) -> None:
        while not self._is_silent:
            if (now := _now()) >= self._close_at:
                self.close()
                return
            for action in self._state.step(now):
                if isinstance(action, Send):
                    self._links[action.link].send(action.records)
                elif link := self._links.pop(action.link, None):
                    link.close()
            if self._state.own.roster is not self._roster:
                self._attempt.cancel()
            self._change.notify_all()
            # uvloop's timers round to milliseconds; one that fired early would only spin.
            with anyio.move_on_after(max(min(self._state.wake_at, self._close_at) - now, 0.001)):
                await self._step_due.wait()

    # Links

    async def _run(self) -> None:
        try:
            with self._scope:
                known = known_addresses(self.setup).values()
                advertises = not isinstance(self.setup, RingSetup)
                await loopback.check_job(itertools.chain(*known), self.options, advertises)
                async with anyio.create_task_group() as self._tasks:
                    self._tasks.start_soon(self._keep_stepping)
                    if self._directory.can_listen:
                        await self._listen()
                    for peer in self._diallers:
                        self._tasks.start_soon(self._keep_dialling, peer)
                    while not self._directory.can_listen:
                        await self._change.wait()
                    if self._listener is None:
                        await self._listen()
                    await anyio.sleep_forever()
        except Exception as error:
            self.close(service.first_cause(error))
        finally:
            sockets.close_all(self._bound)

    async def _listen(self) -> None:
        address = await self._directory.listen(self._bound, self.options)
        handlers = Handlers(self._terms, self._admit, self._take, self._on_error)
        self._listener = Listener(handlers, self.options, self._bound)
        self._listener.absent = self._directory.absent
        await self._listener.open(())
        self._gossip.update(address=address)
        self._step_soon()

    async def _keep_dialling(self, peer: int) -> None:
        pauses = sockets.backoff()
        while True:
            addresses = self._directory.addresses_of(peer)
            is_known = addresses and all(address.port for address in addresses)
            if is_known and (pending := await self._dial(peer, addresses)):
                await self._start(LinkId(peer, True), pending).closed.wait()
                pauses = sockets.backoff()
            with anyio.move_on_after(next(pauses)):
                await self._dial_now[peer].wait()

    async def _dial(self, peer: int, addresses: list[Address]) -> PendingLink | None:
        self._refusals.pop(peer, None)
        try:
            return await self._diallers[peer].dial(addresses)
        except JobEnded as error:
            self._on_error(error)
            return None
        except NuvecError as error:
            self._refusals[peer] = f"That is because {error}"
            await anyio.sleep(_AFTER_A_REFUSAL)
            # Whatever has taken a lost rank's port must not stop those that have met.
            if len(self._gossip.records) == 1 and not self._state.own.formed:
                raise
            return None

    def _on_error(self, error: Exception) -> None:
        """A worker's farewell to a rank that was in no service may be an earlier job's."""
        if not (isinstance(error, JobEnded) and error.told_by) or self._has_served:
            self.close(error)

    def _admit(self, caller: Terms) -> Verdict:
        if self._is_silent:
            return Verdict.BUSY
        link = self._links.get(LinkId(caller.rank, False))
        return link.claim.judge(caller, _now()) if link else Verdict.WELCOME

    def _take(self, pending: PendingLink) -> None:
        if self._admit(pending.peer) is Verdict.WELCOME:
            self._start(LinkId(pending.peer.rank, False), pending)
        else:
            pending.close()

    def _start(self, name: LinkId, pending: PendingLink) -> MembershipLink:
        link = MembershipLink(pending)
        if self.closed:
            link.close()
            return link
        if old := self._links.get(name):
            old.close()
        self._links[name] = link
        self._directory.own_hosts[name.peer] = pending.hosts[0]
        self._gossip.on_link(name, link.peer.instance, link.peer.timeout, _now())
        assert self._tasks is not None
        self._tasks.start_soon(self._serve, name, link)
        self._dial_now[name.peer].notify_all()
        self._step_soon()
        return link

    async def _serve(self, name: LinkId, link: MembershipLink) -> None:
        def on_records(records: list[Record]) -> None:
            self._gossip.on_records(name, records)
            for record in records:
                if dial_now := self._dial_now.get(record.rank):
                    dial_now.notify_all()
            self._step_soon()

        with contextlib.closing(link):
            await link.run(on_records, lambda: self._gossip.on_heard(name, _now()))
        if self._links.get(name) is link:
            del self._links[name]
            self._gossip.on_unlink(name)
            self._step_soon()


def _now() -> float:
    """anyio's clock, which anyio gives only to a task."""
    return service.loop().time()
