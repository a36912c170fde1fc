"""Spreading each rank's record over the links between the ranks of a job that heals.

1. Only a rank changes its own record, and each change raises the version. A process that hears of
   a higher one, left by an earlier process with its rank, goes above that.
2. A record is passed to each peer that lacks it, unless that peer hears from its author directly.
3. A link that is silent for the timeout is dropped. Time for which this process stood still does
   not count.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from nuvec.wire.membership import Record

_LONGEST_INTERVAL = 1.0  # between heartbeats


class LinkId(NamedTuple):
    """Two ranks have up to two links, one dialled by each."""

    peer: int
    dialled: bool


class Send(NamedTuple):
    link: LinkId
    records: list[Record]


class Drop(NamedTuple):
    link: LinkId


@dataclass
class _Link:
    instance: bytes
    timeout: float  # the peer's
    heard_at: float
    known: dict[int, tuple[int, bytes]] = field(default_factory=dict)  # what the peer has, by rank


class Gossip:
    def __init__(self, own: Record, timeout: float) -> None:
        self.rank, self.records = own.rank, {own.rank: own}
        self.wake_at = math.inf
        self._timeout = timeout
        self._links: dict[LinkId, _Link] = {}
        self._drops: list[Drop] = []
        self._heartbeat_at = -math.inf

    @property
    def own(self) -> Record:
        return self.records[self.rank]

    def update(self, **changes: Any) -> None:
        if any(getattr(self.own, name) != value for name, value in changes.items()):
            changes.setdefault("version", self.own.version + 1)
            self.records[self.rank] = msgspec.structs.replace(self.own, **changes)

    def on_link(self, link: LinkId, instance: bytes, peer_timeout: float, now: float) -> None:
        """It replaces any with the same id."""
        self._drops = [drop for drop in self._drops if drop.link != link]
        self._links[link] = _Link(instance, peer_timeout, now)
        twin = LinkId(link.peer, not link.dialled)
        self._drop([twin] if self._links.get(twin, self._links[link]).instance != instance else [])
        self._heartbeat_at = min(self._heartbeat_at, now + peer_timeout / 4)

    def on_unlink(self, link: LinkId) -> None:
        self._links.pop(link, None)
        self._list_links()

    def on_heard(self, link: LinkId, now: float) -> None:
        """Something has come over each of its wires."""
        if link in self._links:
            self._links[link].heard_at = now

    def on_records(self, link: LinkId, records: Iterable[Record]) -> None:
        known = self._links[link].known if link in self._links else {}
        for record in records:
            held = self.records.get(record.rank)
            known[record.rank] = max(_age(record), known.get(record.rank, _age(record)))
            if held is None or _age(record) > _age(held):
                if record.rank == self.rank:
                    self.update(version=record.version + 1)
                else:
                    self.records[record.rank] = record

    def suspect(self, ranks: Collection[int], now: float) -> None:
        """A group has found these lost. Its clock may have started before that of their links."""
        self._drop(link for link in self._silent(now, self._timeout / 2) if link.peer in ranks)

    def expire(self, now: float) -> float:
        """Drop the silent links. Returns how long this process has stood still."""
        stood_still = max(now - self.wake_at, 0)
        for link in self._links.values():
            link.heard_at = min(link.heard_at + stood_still, now)
        self._drop(self._silent(now, self._timeout))
        return stood_still

    def flush(self, now: float) -> list[Send | Drop]:
        actions: list[Send | Drop] = [*self._drops]
        self._drops.clear()
        if is_due := now >= self._heartbeat_at:
            timeouts = [self._timeout, *(link.timeout for link in self._links.values())]
            self._heartbeat_at = now + min(min(timeouts) / 4, _LONGEST_INTERVAL)
        for name, link in self._links.items():
            if (news := self._news_for(name.peer, link)) or is_due:
                link.known.update((record.rank, _age(record)) for record in news)
                actions.append(Send(name, news))
        expiries = (link.heard_at + self._timeout for link in self._links.values())
        self.wake_at = min([self._heartbeat_at, *expiries])
        return actions

    def _news_for(self, peer: int, link: _Link) -> list[Record]:
        direct = {link.instance}
        if (theirs := self.records.get(peer)) and theirs.instance == link.instance:
            direct |= theirs.dialled | theirs.accepted
        return [
            record
            for rank, record in self.records.items()
            if (rank == self.rank or record.instance not in direct)
            and _age(record) > link.known.get(rank, (-1, b""))
        ]

    def _silent(self, now: float, seconds: float) -> list[LinkId]:
        return [name for name, link in self._links.items() if now >= link.heard_at + seconds]

    def _drop(self, links: Iterable[LinkId]) -> None:
        for link in links:
            del self._links[link]
            self._drops.append(Drop(link))
        self._list_links()

    def _list_links(self) -> None:
        self.update(
            dialled=frozenset(link.instance for id, link in self._links.items() if id.dialled),
            accepted=frozenset(link.instance for id, link in self._links.items() if not id.dialled),
        )


def _age(record: Record) -> tuple[int, bytes]:
    return record.version, record.instance
