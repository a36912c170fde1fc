"""The membership protocol under partitions, one-way cuts, crashes, freezes and returns.

The state machine is the real one. Links, forming, collectives and the program are models. A run has
a time of faults, then a calm in which some of them last, then one more crash. It checks that:

1. two groups never both complete a collective that was started after both formed;
2. a rank is in a roster at most once, and its epochs rise;
3. in the calm, a quorum whose ranks all reach each other forms, takes in the rest, and then lasts;
4. after the last crash, all survivors have formed within a second of the last one's asking.
"""

import heapq
import itertools
import math
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from nuvec.protocol.membership.gossip import LinkId, Send
from nuvec.protocol.membership.membership import Membership, Rules
from nuvec.wire.membership import Phase, Record, Roster

_TIMEOUT = 2.0
_POLL = 0.2  # how often a process dials, and looks at its group
_CALM = 24.0


class Violation(Exception):
    pass


@dataclass(eq=False)
class _Group:
    roster: Roster
    entered: dict[int, "_Process"] = field(default_factory=dict)
    formed_at: float = math.inf  # on its first rank to do so
    # Per collective, when each rank started it.
    starts: list[dict[int, float]] = field(default_factory=list)
    last_completed: float = -math.inf  # when that collective was first started
    regroups_at: float = math.inf  # the number of the collective


@dataclass(eq=False)
class _Process:
    rank: int
    state: Membership
    is_alive: bool = True
    frozen_until: float = 0.0
    ends: dict[LinkId, "_End"] = field(default_factory=dict)
    group: _Group | None = None  # that it is forming or active in
    calls: int = 0
    heard_at: float = 0.0  # from all of its group
    ask_at: float = math.inf
    step_at: float = math.inf
    epoch: int = -1


@dataclass(eq=False)
class _End:
    """One end of a connection. As with TCP, a cut delays what is sent, and loses nothing."""

    process: _Process
    name: LinkId
    far: "_End | None" = None
    coming: deque[list[Record] | None] = field(default_factory=deque)  # `None` ends it


class World:
    def __init__(self, seed: int) -> None:
        self.trace: list[str] = []
        self._draw = draw = random.Random(seed)
        size = draw.choice([2, 3, 3, 4, 4, 5, 6])
        min_size = draw.choice([1, 1, draw.randint(1, size)])
        form_timeout = _TIMEOUT * draw.choice([0.5, 1, 2])
        self._rules = Rules(size, min_size, _TIMEOUT, form_timeout, mesh=draw.random() < 0.3)
        self._now = 0.0
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._serials = itertools.count()
        self._cuts: set[tuple[int, int]] = set()  # from, to
        self._groups: dict[bytes, _Group] = {}
        self._processes: dict[int, _Process] = {}
        self._last_ask = 0.0

    def run(self) -> None:
        draw, ranks = self._draw, range(self._rules.size)
        self._log(str(self._rules))
        for rank in ranks:
            self._later(draw.choice([0.1, 0.1, 0.1, 5]) * draw.random(), self._start, rank)
        for _ in range(draw.randint(1, 12)):
            self._pass(draw.choice([0.01, 0.3, 1, 6]) * draw.random())
            self._strike()
        self._pass(5)
        if draw.random() < 0.6:
            self._mend()
        for rank in ranks:
            if draw.random() < 0.8:
                self._start(rank)
        self._pass(_CALM)
        self._check_calm()
        if not self._cuts and len(self._alive()) > 1:
            self._check_last_crash()

    # Faults

    def _strike(self) -> None:
        draw, ranks = self._draw, range(self._rules.size)
        kind = draw.choice(["crash", "start", "restart", "freeze", "cut", "split", "mend", "close"])
        rank, other = draw.sample(ranks, 2)
        process = self._processes.get(rank)
        if kind in ("crash", "restart") and process:
            self._crash(process)
        if kind in ("start", "restart"):
            self._start(rank)
        elif kind == "freeze" and process:
            process.frozen_until = self._now + draw.uniform(0, 3 * _TIMEOUT)
            self._log(f"rank {rank} freezes until {process.frozen_until:.3f}")
        elif kind == "close" and process and process.state.own.phase is Phase.ACTIVE:
            self._visit(process, self._end_group, process, ())
        elif kind == "mend":
            self._mend()
        elif kind in ("cut", "split"):
            side = draw.sample(ranks, draw.randrange(1, len(ranks)))
            pairs = [(a, b) for a in side for b in ranks if b not in side]
            pairs = pairs if kind == "split" else [(rank, other)]
            self._cuts.update(pairs, [(b, a) for a, b in pairs if draw.random() < 0.6])
            self._log(f"nothing passes over {sorted(self._cuts)}")

    def _mend(self) -> None:
        self._log("every link is mended")
        self._cuts.clear()

    def _start(self, rank: int) -> None:
        if rank not in self._alive():
            self._log(f"rank {rank} starts")
            state = Membership(rank, self._draw.randbytes(16), self._rules)
            process = self._processes[rank] = _Process(rank, state, ask_at=self._now)
            self._poll(process)

    def _crash(self, process: _Process) -> None:
        self._log(f"rank {process.rank} crashes")
        process.is_alive, process.group = False, None
        for name in list(process.ends):
            self._hang_up(process, name)

    # Time

    def _pass(self, seconds: float) -> None:
        until = self._now + seconds
        while self._events and self._events[0][0] <= until:
            self._now, _, event = heapq.heappop(self._events)
            event()
        self._now = until

    def _later(self, seconds: float, event: Callable[..., object], *arguments: object) -> None:
        entry = self._now + seconds, next(self._serials), partial(event, *arguments)
        heapq.heappush(self._events, entry)

    def _delay(self) -> float:
        return self._draw.random() * (0.002 if self._draw.random() < 0.9 else 0.05)

    def _visit(self, process: _Process, event: Callable[..., object], *arguments: object) -> None:
        """Have it happen in a process, once that is awake."""
        if process.is_alive and process.frozen_until > self._now:
            pause = process.frozen_until - self._now + self._delay()
            self._later(pause, self._visit, process, event, *arguments)
        elif process.is_alive:
            event(*arguments)

    def _log(self, text: str) -> None:
        self.trace.append(f"{self._now:7.3f}  {text}")

    # The state machine and its links

    def _step_in(self, seconds: float, process: _Process) -> None:
        if self._now + seconds < process.step_at:
            process.step_at = at = self._now + seconds
            self._later(seconds, self._visit, process, self._step, process, at)

    def _step(self, process: _Process, at: float) -> None:
        if at != process.step_at:
            return
        state, process.step_at = process.state, math.inf
        for action in state.step(self._now):
            if isinstance(action, Send):
                self._send(process.ends[action.link], action.records)
            else:
                self._hang_up(process, action.link)
        roster = state.own.roster
        if roster != (process.group and process.group.roster):
            process.group = roster and self._enter(process, roster)
        if state.own.phase is Phase.IDLE and process.ask_at == math.inf:
            self._log(f"rank {process.rank} gets {state.refusal}")
            process.ask_at = self._now
        self._step_in(max(state.wake_at - self._now, 1e-4), process)

    def _passes(self, sender: int, receiver: int) -> bool:
        return (sender, receiver) not in self._cuts

    def _are_linked(self, one: int, other: int) -> bool:
        return self._passes(one, other) and self._passes(other, one)

    def _is_awake(self, process: _Process) -> bool:
        return process.is_alive and process.frozen_until <= self._now

    def _dial(self, process: _Process, peer: _Process) -> None:
        near, far = _End(process, LinkId(peer.rank, True)), _End(peer, LinkId(process.rank, False))
        near.far, far.far = far, near
        for end, other in ((near, peer), (far, process)):
            self._hang_up(end.process, end.name)
            end.process.ends[end.name] = end
            end.process.state.gossip.on_link(
                end.name, other.state.own.instance, _TIMEOUT, self._now
            )
            self._step_in(self._delay(), end.process)

    def _hang_up(self, process: _Process, name: LinkId) -> None:
        if end := process.ends.pop(name, None):
            self._send(end, None)

    def _send(self, end: _End, records: list[Record] | None) -> None:
        assert end.far is not None
        end.far.coming.append(records)
        if len(end.far.coming) == 1:
            self._later(self._delay(), self._visit, end.far.process, self._receive, end.far)

    def _receive(self, end: _End) -> None:
        process, gossip = end.process, end.process.state.gossip
        if process.ends.get(end.name) is not end:
            return
        if not self._passes(end.name.peer, process.rank):
            self._later(_POLL, self._visit, process, self._receive, end)
            return
        while end.coming:
            if (records := end.coming.popleft()) is None:
                del process.ends[end.name]
                gossip.on_unlink(end.name)
            else:
                gossip.on_heard(end.name, self._now)
                gossip.on_records(end.name, records)
            if records != []:
                self._step_in(self._delay(), process)

    # Groups, and the program

    def _poll(self, process: _Process) -> None:
        for peer in self._processes.values():
            is_new = peer is not process and (peer.rank, True) not in process.ends
            if is_new and self._is_awake(peer) and self._are_linked(process.rank, peer.rank):
                self._dial(process, peer)
        if self._now >= process.ask_at:
            process.ask_at, self._last_ask = math.inf, self._now
            process.state.ask(self._now)
            self._step_in(0, process)
        elif process.group and process.state.own.phase is Phase.FORMING:
            self._form(process, process.group)
        elif process.group:
            self._work(process, process.group)
        self._later(_POLL * self._draw.uniform(0.5, 1), self._visit, process, self._poll, process)

    def _enter(self, process: _Process, roster: Roster) -> _Group:
        group = self._groups.setdefault(roster.id, _Group(roster))
        self._log(f"rank {process.rank} begins to form {_name(roster)}")
        if roster != group.roster or process.rank in group.entered or roster.epoch <= process.epoch:
            raise Violation(f"rank {process.rank} has taken an old roster")
        group.entered[process.rank] = process
        return group

    def _has_links(self, roster: Roster) -> bool:
        members = roster.members
        others = members[:1] * len(members) if self._rules.mesh else members[1:] + members[:1]
        return all(map(self._are_linked, members, others))

    def _form(self, process: _Process, group: _Group) -> None:
        present = [each for each in group.entered.values() if each.group is group]
        is_whole = sum(map(self._is_awake, present)) == len(group.roster.members)
        if (is_whole and self._has_links(group.roster)) or (
            group.formed_at < self._now and self._draw.random() < 0.5
        ):
            self._log(f"rank {process.rank} has formed {_name(group.roster)}")
            group.formed_at = min(group.formed_at, self._now)
            process.calls, process.heard_at, process.epoch = 0, self._now, group.roster.epoch
            process.state.on_formed()
            self._step_in(0, process)

    def _work(self, process: _Process, group: _Group) -> None:
        """Each collective is a `regroup`."""
        members = group.roster.members
        if process.calls == len(group.starts):
            group.starts.append({})
        starts = group.starts[process.calls]
        if process.rank == members[0] and process.rank not in starts and process.state.joining:
            group.regroups_at = process.calls
        starts.setdefault(process.rank, self._now)
        gone = [rank for rank, each in group.entered.items() if each.group is not group]
        silent = [rank for rank, each in group.entered.items() if not self._is_awake(each)]
        if self._has_links(group.roster) and not (gone or silent):
            process.heard_at = self._now
        if len(starts) == len(members) and self._has_links(group.roster):
            self._complete(group, min(starts.values()))
            process.calls += 1
            if process.calls > group.regroups_at:
                self._end_group(process, ())
        elif any(self._passes(rank, process.rank) for rank in gone):
            self._end_group(process, gone)
        elif self._now >= process.heard_at + _TIMEOUT:
            self._end_group(process, silent)

    def _end_group(self, process: _Process, lost: list[int]) -> None:
        if process.state.own.phase is Phase.ACTIVE:
            self._log(f"rank {process.rank} leaves its group, having lost {list(lost)}")
            process.group = None
            process.ask_at = self._now + self._draw.choice([0, 0, 0.5]) * self._draw.random()
            process.state.leave(self._now, lost)
            self._step_in(0, process)

    # Checks

    def _complete(self, group: _Group, started_at: float) -> None:
        group.last_completed = max(group.last_completed, started_at)
        for other in self._groups.values():
            both_formed_at = max(group.formed_at, other.formed_at)
            if other is not group and min(started_at, other.last_completed) > both_formed_at:
                raise Violation(f"{_name(group.roster)} and {_name(other.roster)} both work")

    def _alive(self) -> list[int]:
        return sorted(rank for rank, process in self._processes.items() if process.is_alive)

    def _largest_quorum(self) -> tuple[int, ...]:
        """Of ranks that all reach each other."""
        for count in range(self._rules.size, self._rules.min_size - 1, -1):
            for ranks in itertools.combinations(self._alive(), count):
                is_connected = all(self._passes(*pair) for pair in itertools.permutations(ranks, 2))
                if is_connected and 2 * count + (0 in ranks) > self._rules.size:
                    return ranks
        return ()

    def _working(self) -> _Group | None:
        recent = self._now - 4 * _POLL
        return next((each for each in self._groups.values() if each.last_completed > recent), None)

    def _check_calm(self) -> None:
        quorum, group = self._largest_quorum(), self._working()
        if quorum and (not group or len(group.roster.members) < len(quorum)):
            raise Violation(f"ranks {quorum} all reach each other, but no group of that size works")
        if group and len(group.roster.members) < self._rules.min_size:
            raise Violation(f"{_name(group.roster)} is too small")
        if group and group.formed_at > self._now - 2 * _TIMEOUT:
            raise Violation("groups keep forming, though there are no faults")

    def _check_last_crash(self) -> None:
        self._crash(self._processes[self._draw.choice(self._alive())])
        before = set(self._groups)
        self._pass(3)
        if survivors := self._largest_quorum():
            new = [self._groups[name] for name in self._groups if name not in before]
            if [group.roster.members for group in new] != [survivors]:
                raise Violation(f"the next group is not simply that of the survivors, {survivors}")
            if new[0].formed_at > self._last_ask + 1:
                raise Violation("the survivors have waited for the lost rank")


def _name(roster: Roster) -> str:
    return f"epoch {roster.epoch} {roster.members} [{roster.id[:2].hex()}]"


def report(seed: int) -> str | None:
    """The trace of a run that breaks a promise."""
    world = World(seed)
    try:
        world.run()
    except Violation as violation:
        return "\n".join([*world.trace, f"VIOLATION: {violation}"])
    return None


def first_failure(seeds: range) -> int | None:
    return next((seed for seed in seeds if report(seed)), None)
