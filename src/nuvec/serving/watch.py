"""Finds the `load`, steps and handlers that get no further. Each is an *activity*, with a number.

Rank 0 asks every rank for a look at those that have lasted a tick, so a quick one costs nothing.

order   ("look", numbers, stall)   `stall` is rank 0's latest finding, for the workers' `health()`
report  ("seen", rank, looks)

stuck     No rank is busy, and a call waits for a rank that has returned, or ranks that have only
          one thread each wait for each other. That cannot end, so it fails. If the call may be
          only a background task's or thread's, it first gets as long as a quiet activity.
overdue   A rank has made no call for `op_timeout`, and another has returned or failed. It fails,
          and the service is unhealthy until that rank's code has ended. A `load` is part of a
          rank's start, so it gets `form_timeout` if that is longer.
quiet     No rank has got further for `op_timeout`, or with none, `timeout`. It may only be slow,
          so it goes on. The service is unhealthy while quiet activities take all its places.
"""

import asyncio
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from nuvec import Group
from nuvec.api.internal import (
    NATIVE,
    Status,
    address_of,
    has_native_calls,
    members_of,
    op_timeout_of,
    options_of,
)
from nuvec.serving.activities import Look, State
from nuvec.serving.chain import Chain
from nuvec.serving.failures import RETURNED_EARLY, Failure

LOAD = -1  # its number as an activity
TICK_SECONDS = 0.2
STUCK_SECONDS = 1.0  # What was sent before a rank returned has this long to begin to arrive.
_MOST_UNANSWERED = 8


class Activities(Protocol):
    """This rank's."""

    kind: str  # "the step" or "the handler"
    places: int  # how many can run at once

    def numbers(self) -> Collection[int]: ...

    def look(self, number: int) -> Look: ...


class Stall(NamedTuple):
    text: str
    numbers: list[int]  # It is over when one of these has ended.
    refuses: bool = False  # No request could be answered within `op_timeout`.


@dataclass
class _Record:
    looks: list[Look]  # by rank
    since: list[float]  # when each last changed
    is_overdue: bool = False


def patience_of(group: Group) -> float:
    limit = op_timeout_of(group)
    return limit if limit < math.inf else options_of(group).timeout


class Watch:
    """On rank 0. Its clock counts ticks, so that its own blocked loop is held against no rank."""

    def __init__(
        self,
        chain: Chain,
        activities: Activities,
        give_up: Callable[[int, Failure, bool], object],
        on_refusal: Callable[[Stall], object],
    ) -> None:
        """`give_up` gets an activity's number, why it fails, and whether it is stuck."""
        self._chain, self._group, self._activities = chain, chain.group, activities
        self._give_up, self._on_refusal = give_up, on_refusal
        self._patience = patience_of(chain.group)
        self._now = 0.0
        self._records: dict[int, _Record] = {}
        self._unanswered = [0] * chain.group.size
        self._stall: Stall | None = None

    @property
    def stall(self) -> Stall | None:
        if self._stall and set(self._stall.numbers) <= set(self._activities.numbers()):
            return self._stall
        return None

    async def run(self) -> None:
        size, had_asked = self._group.size, False
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._now += TICK_SECONDS
            numbers = self._activities.numbers()
            old = {n: self._records[n] for n in numbers if n in self._records}
            new = {n: _Record([Look(State.BUSY)] * size, [self._now] * size) for n in numbers}
            self._records = new | old
            self.on_seen(0, [(number, self._activities.look(number)) for number in old])
            self._judge(old)
            if (old or had_asked) and max(self._unanswered) < _MOST_UNANSWERED:
                had_asked = bool(old)
                self._unanswered[1:] = [count + 1 for count in self._unanswered[1:]]
                self._chain.down(("look", list(old), self._stall and self._stall.text))
            await self._find_stuck(old)

    def on_seen(self, rank: int, looks: list[Any]) -> None:
        self._unanswered[rank] = max(self._unanswered[rank] - 1, 0)
        for number, fields in looks:
            if (record := self._records.get(number)) and record.looks[rank] != Look(*fields):
                record.looks[rank], record.since[rank] = Look(*fields), self._now

    @property
    def _silent(self) -> int | None:
        """The first rank whose loop does not answer. It hides those behind it in the chain."""
        return next((rank for rank, count in enumerate(self._unanswered) if count > 1), None)

    def _judge(self, records: dict[int, _Record]) -> None:
        silent = self._silent
        overdue: dict[int, str] = {}
        quiet: dict[int, str] = {}
        for number, record in records.items():
            states = [look.state for look in record.looks]
            if silent:
                states[silent:] = [State.BUSY]
            if State.PAUSED in states:
                continue
            ranks = range(len(states))
            still = [rank for rank in ranks if self._now - record.since[rank] >= self._patience]
            late = [rank for rank in still if states[rank] == State.BUSY]
            late = late or [
                r for r in still if record.looks[r].calls and not record.looks[r].is_held
            ]
            is_awaited = State.FAILED in states or any(states[r] == State.RETURNED for r in still)
            seconds, option = self._allowance(number)
            if late and is_awaited and self._now - record.since[late[0]] >= seconds:
                overdue[number] = self._describe(number, late)
                if not record.is_overdue:
                    record.is_overdue = True
                    summary = f"has neither returned nor made a call for {_limit(seconds, option)}"
                    self._give_up(number, Failure.found(late[0], summary), False)
            elif len(still) == len(states):
                quiet[number] = self._describe(number, late)
        found = overdue | quiet
        is_full = bool(silent) or LOAD in found or len(found) >= self._activities.places
        if overdue or (found and is_full):
            refuses = bool(overdue) and is_full
            self._stall = Stall(next(iter(found.values())), list(overdue or found)[:1], refuses)
            if refuses:
                self._on_refusal(self._stall)
        else:
            self._stall = None

    def _allowance(self, number: int) -> tuple[float, str]:
        """How far one rank may lag behind another, and the option that says so."""
        limits = [(op_timeout_of(self._group), "op_timeout")]
        if number == LOAD:
            limits.append((options_of(self._group).form_timeout, "form_timeout"))
        return max(limits)

    def _describe(self, number: int, late: list[int]) -> str:
        option = "op_timeout" if op_timeout_of(self._group) < math.inf else "timeout"
        limit = _limit(self._patience, option)
        what = "load" if number == LOAD else self._activities.kind
        if not late:
            return f"{what} has got no further for {limit}. `nuvec status` shows the calls."
        addresses = {rank: address_of(self._group, rank) for rank in late}
        names = ", ".join(f"rank {r} ({at})" if at else f"rank {r}" for r, at in addresses.items())
        return f"{what} on {names} has neither returned nor made a call for {limit}."

    async def _find_stuck(self, records: dict[int, _Record]) -> None:
        suspects = {number: record for number, record in records.items() if self._is_idle(record)}
        if not suspects:
            return
        # Only the status can tell a collective that lacks a rank from one that moves much data.
        status = await self._group.status()
        for number, record in suspects.items():
            is_current = number in self._activities.numbers() and self._is_idle(record)
            if is_current and (failure := self._why_stuck(number, record, status)):
                record.since = [self._now] * len(record.since)
                self._give_up(number, failure, True)

    def _is_idle(self, record: _Record) -> bool:
        states = {look.state for look in record.looks} - {State.RETURNED, State.FAILED}
        is_old = self._now - max(record.since) >= STUCK_SECONDS
        return states == {State.BLOCKED} and is_old and not self._silent

    def _why_stuck(self, number: int, record: _Record, status: Status) -> Failure | None:
        looks = record.looks
        waits = list(_waits(self._group, looks, status))
        blocked = {rank for rank, look in enumerate(looks) if not look.is_done}
        if blocked != {wait.rank for wait in waits} or not all(wait.awaited for wait in waits):
            return None
        is_long = self._now - max(record.since) >= self._patience
        # A `load` may take any time, while something beside it waits.
        if not (all(looks[rank].is_held for rank in blocked) or (is_long and number != LOAD)):
            return None
        for wait in waits:
            done = [rank for rank in wait.awaited if looks[rank].is_done]
            if done and not wait.call.startswith(NATIVE):  # `find_stranded` sees to those.
                summary = f"{RETURNED_EARLY}: rank {wait.rank} waits in {wait.call}"
                return Failure.found(done[0], summary)
        is_sure = all(looks[rank].is_alone for rank in blocked)
        if is_sure or (is_long and self._activities.kind == "the step"):
            others = "".join(f", and rank {wait.rank} in {wait.call}" for wait in waits[1:4])
            summary = f"waits in {waits[0].call}{others}, so the ranks wait for each other"
            return Failure.found(waits[0].rank, summary)
        return None


def _limit(seconds: float, option: str) -> str:
    return f"{seconds:g} s, which is the group's {option}"


class _Wait(NamedTuple):
    rank: int
    call: str
    awaited: list[int]  # empty if it waits only for data


def _waits(group: Group, looks: list[Look], status: Status) -> Iterator[_Wait]:
    members = members_of(group)
    for rank, look in enumerate(looks):
        for call in status["ranks"][members[rank]]["calls"]:
            text = call["description"]
            if (NATIVE if text.startswith(NATIVE) else text) in look.calls:
                those = call["group"] if call["name"] == "recv_any" else call["waits_for"]
                awaited = [members.index(each) for each in those if each in members]
                yield _Wait(rank, text, [each for each in awaited if each != rank])


async def find_stranded(group: Group, finished: Callable[[], int | None]) -> tuple[int, Failure]:
    """On every rank: return once another waits in MLX for this one, whose own code has ended.

    Rank 0 alone could not tell, since such a wait may block its loop, or hold the GIL. `finished`
    gives the number of an activity that is still running elsewhere, if none is running here.
    """
    own, number, silent_for = members_of(group)[group.rank], None, 0.0
    while True:
        await asyncio.sleep(STUCK_SECONDS / 2)
        before, number = number, finished() if has_native_calls(group) else None
        if number is None or number != before or _has_queued_calls():
            silent_for = 0.0
            continue
        ranks = (await group.status())["ranks"]
        causes = [
            f"rank {each['rank']} waits in {call['description']}"
            for each in ranks
            for call in each["calls"]
            if call["description"].startswith(NATIVE)
            if own in call["waits_for"] and call["seconds"] >= STUCK_SECONDS
        ]
        silent = [each["rank"] for each in ranks if each["state"] == "silent"]
        silent_for = silent_for + STUCK_SECONDS if silent else 0.0
        if silent_for >= options_of(group).timeout:
            causes.append(f"rank {silent[0]} holds the GIL, as some of MLX's waits do")
        if causes and finished() == number and not _has_queued_calls():
            return number, Failure.found(group.rank, f"{RETURNED_EARLY}: {causes[0]}")


def _has_queued_calls() -> bool:
    """After `mx.async_eval`, a rank may yet make a call although its own code has ended."""
    from nuvec import _mlx

    return _mlx.has_unfinished()
