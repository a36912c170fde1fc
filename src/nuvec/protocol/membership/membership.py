"""Who is in the next group of a job that heals.

    IDLE ──ask──▶ WAITING ──a roster──▶ FORMING ──formed──▶ ACTIVE ──failed or closed──▶ IDLE
                     ▲───abandoned───────┘

1. A rank is in one roster at a time, and each is a quorum. So two groups never work at once.
2. The first rank of the best group among those that wait proposes it, once nobody is to be waited
   for: at the job's start everyone is, and later the survivors of the latest group that can still
   be reached. A rank that has waited for its `form_timeout` ends that wait.
3. A roster names each member's present wait, so a late or repeated proposal finds no taker.
4. A roster is abandoned once a member or a link of it is lost, or a member has gone on to another.
5. While a group works without this rank, it waits for as long as that takes.
"""

import hashlib
import math
from collections.abc import Collection

import msgspec

from nuvec.protocol.membership.gossip import Drop, Gossip, Send
from nuvec.protocol.membership.quorum import Graph, Ranks, is_quorum
from nuvec.wire.handshake import ID_BYTES
from nuvec.wire.membership import Phase, Record, Roster, Ticket

# A survivor is left out for want of a link only after this long, which is time for a few dials.
_LINK_GRACE = 1.0
# A member that has formed and left again has sent all that the others need to form too.
_FORMED_GRACE = 0.5


class Rules(msgspec.Struct, frozen=True):
    size: int  # of the job
    min_size: int
    timeout: float
    form_timeout: float
    mesh: bool = False


class Refusal(msgspec.Struct, frozen=True):
    """Why a wait has ended with no group. With nothing set, every attempt to form one failed."""

    missing: Ranks = ()
    link: tuple[int, int] | None = None
    dissenter: Record | None = None  # a rank with another `min_size`


class Membership:
    """Call `step` after any event, here or on `gossip`, and at `wake_at`."""

    def __init__(self, rank: int, instance: bytes, rules: Rules) -> None:
        self.gossip = Gossip(Record(rank, instance, rules.min_size), rules.timeout)
        self.joining: Ranks = ()  # those that would enter if the group formed again
        self.refusal: Refusal | None = None  # of the last wait
        self.wake_at = math.inf
        self._rules = rules
        self._deadline = self._abandon_at = self._settle_at = math.inf
        self._sees_a_group = False
        self._retry_cables_at, self._cable_pause = math.inf, rules.timeout + rules.form_timeout

    @property
    def own(self) -> Record:
        return self.gossip.own

    def ask(self, now: float) -> None:
        """The program wants a group, and its last one has ended."""
        self.refusal, self._sees_a_group = None, False
        self._deadline = now + self._rules.form_timeout
        self._begin_turn(Phase.WAITING)

    def on_formed(self) -> None:
        self.gossip.update(phase=Phase.ACTIVE, formed=self.own.roster, overdue=False)

    def on_not_formed(self, now: float, no_cable: Collection[int] = ()) -> None:
        """Only forming can test a cable, so a failed one is tried again at growing intervals."""
        assert self.own.roster is not None
        if failed := {each.instance for each in self.own.roster.tickets if each.rank in no_cable}:
            self.gossip.update(no_cable=self.own.no_cable | failed)
            self._retry_cables_at = now + self._cable_pause
            self._cable_pause = min(2 * self._cable_pause, 20 * self._rules.form_timeout)
        self._begin_turn(Phase.WAITING)

    def leave(self, now: float, lost: Collection[int] = ()) -> None:
        """The group has ended, blaming `lost`, or the program has stopped waiting for one."""
        self.gossip.suspect(lost, now)
        self._begin_turn(Phase.IDLE)

    def step(self, now: float) -> list[Send | Drop]:
        if (stood_still := self.gossip.expire(now)) > self._rules.timeout / 2:
            self._deadline += stood_still
        if now >= self._retry_cables_at:
            self._retry_cables_at = math.inf
            self.gossip.update(no_cable=frozenset())
        if self.own.phase is Phase.FORMING:
            self._watch_forming(self._graph(), now)
        if self.own.phase is Phase.WAITING:
            self._wait(self._graph(), now)
        self.joining = self._newcomers(self._graph()) if self.own.phase is Phase.ACTIVE else ()
        actions = self.gossip.flush(now)
        timers = (self._deadline, self._abandon_at, self._settle_at)
        self.wake_at = min([self.gossip.wake_at, *(at for at in timers if at > now)])
        return actions

    def _begin_turn(self, phase: Phase) -> None:
        self.joining, self._settle_at = (), math.inf
        self.gossip.update(phase=phase, turn=self.own.turn + 1, roster=None, overdue=False)

    def _graph(self) -> Graph:
        return Graph(self.gossip.records, self.own.rank, mesh=self._rules.mesh)

    def _candidates(self, graph: Graph, *phases: Phase) -> Ranks:
        fitting = (each for each in graph.records.values() if each.min_size == self.own.min_size)
        return tuple(sorted(record.rank for record in fitting if record.phase in phases))

    def _is_enough(self, ranks: Ranks) -> bool:
        return len(ranks) >= self._rules.min_size and is_quorum(ranks, self._rules.size)

    def _newcomers(self, graph: Graph) -> Ranks:
        assert self.own.roster is not None
        members = set(self.own.roster.members)
        waiting = set(self._candidates(graph, Phase.WAITING)) - members
        if not waiting or not members <= graph.records.keys():
            return ()
        best = graph.best_group(members | waiting)
        return tuple(rank for rank in best if rank in waiting) if len(best) > len(members) else ()

    # Waiting

    def _wait(self, graph: Graph, now: float) -> None:
        own, records = self.own, graph.records.values()
        rosters = [record.roster for record in records if record.roster]
        for roster in rosters:
            if _ticket(own) in roster.tickets and _is_possible(roster, graph):
                self._form(roster, now)
                return
        # A `min_size` that a group has formed with is the right one.
        is_right = any(each.formed and each.min_size == own.min_size for each in records)
        if not is_right and (odd := [each for each in records if each.min_size != own.min_size]):
            self._refuse(Refusal(dissenter=odd[0]))
            return
        saw_a_group = self._sees_a_group
        self._sees_a_group = any(own.instance not in _instances(roster) for roster in rosters)
        if saw_a_group or self._sees_a_group:
            self._deadline = now + self._rules.form_timeout
        self.gossip.update(overdue=now >= self._deadline)
        if not self._sees_a_group:
            self._choose(graph, now)

    def _choose(self, graph: Graph, now: float) -> None:
        coming = self._candidates(graph, Phase.WAITING, Phase.FORMING)
        best = graph.best_group(coming)
        if not self._is_enough(best):
            self._settle_at = math.inf
            if self.own.overdue and self._is_enough(coming):
                self._refuse(Refusal(link=graph.missing_link(coming)))
            elif self.own.overdue:
                self._refuse(Refusal(tuple(sorted(set(range(self._rules.size)) - set(coming)))))
        elif now >= self._deadline + 2 * self._rules.timeout + _LINK_GRACE:
            self._refuse(Refusal())
        elif self._is_time(graph, coming, best, now) and best[0] == self.own.rank:
            members = [graph.records[rank] for rank in best]
            if all(member.phase is Phase.WAITING for member in members):
                latest = _latest_rosters(graph)
                seed = self.own.instance + self.own.turn.to_bytes(8)
                name = hashlib.blake2b(seed, digest_size=ID_BYTES).digest()
                epoch = latest[0].epoch + 1 if latest else 0
                self._form(Roster(name, epoch, tuple(map(_ticket, members))), now)

    def _is_time(self, graph: Graph, coming: Ranks, best: Ranks, now: float) -> bool:
        if self.own.overdue or any(graph.records[rank].overdue for rank in coming):
            return True
        if not (latest := _latest_rosters(graph)):
            return len(best) == self._rules.size
        instances = set().union(*map(_instances, latest))
        survivors = {rank for rank, each in graph.records.items() if each.instance in instances}
        if not survivors.issubset(coming):
            self._settle_at = math.inf
            return False
        self._settle_at = min(self._settle_at, now + _LINK_GRACE)
        return survivors.issubset(best) or now >= self._settle_at

    def _refuse(self, refusal: Refusal) -> None:
        self.refusal = refusal
        self._begin_turn(Phase.IDLE)

    # Forming

    def _form(self, roster: Roster, now: float) -> None:
        self._abandon_at = now + max(self._rules.timeout, self._rules.form_timeout)
        self.gossip.update(phase=Phase.FORMING, roster=roster)

    def _watch_forming(self, graph: Graph, now: float) -> None:
        roster = self.own.roster
        assert roster is not None
        if not _is_possible(roster, graph):
            has_formed = any(record.formed == roster for record in self.gossip.records.values())
            self._abandon_at = min(self._abandon_at, now + _FORMED_GRACE * has_formed)
        if now >= self._abandon_at:
            self._begin_turn(Phase.WAITING)


def _ticket(record: Record) -> Ticket:
    return Ticket(record.rank, record.instance, record.turn)


def _instances(roster: Roster) -> set[bytes]:
    return {ticket.instance for ticket in roster.tickets}


def _latest_rosters(graph: Graph) -> list[Roster]:
    rosters = [record.formed for record in graph.records.values() if record.formed]
    epoch = max((roster.epoch for roster in rosters), default=0)
    return [roster for roster in rosters if roster.epoch == epoch]


def _is_possible(roster: Roster, graph: Graph) -> bool:
    for ticket in roster.tickets:
        record = graph.records.get(ticket.rank)
        if record is None or record.instance != ticket.instance or record.turn > ticket.turn:
            return False
        if record.turn == ticket.turn and record.roster not in (None, roster):
            return False
    return not graph.missing_link(roster.members)
