"""What the ranks of a job that heals tell each other: one `Record` per rank, kept up to date.

A frame is a list of records, as MessagePack after its length. An empty list is a heartbeat.
"""

import enum

import msgspec

MAX_FRAME = 1 << 24


class Phase(enum.IntEnum):
    IDLE = 0  # it has no group that works, and its program has not asked for one
    WAITING = 1
    FORMING = 2
    ACTIVE = 3


class Ticket(msgspec.Struct, frozen=True, array_like=True):
    """One wait of one process. It is good for one roster."""

    rank: int
    instance: bytes
    turn: int


class Roster(msgspec.Struct, frozen=True, array_like=True):
    """A group, or the proposal of one."""

    id: bytes
    epoch: int
    tickets: tuple[Ticket, ...]  # in rank order

    @property
    def members(self) -> tuple[int, ...]:
        return tuple(ticket.rank for ticket in self.tickets)


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a process says of itself. Others are named by their instances, which are random."""

    rank: int
    instance: bytes
    min_size: int
    version: int = 0
    phase: Phase = Phase.IDLE
    turn: int = 0
    overdue: bool = False  # it has waited for its `form_timeout`
    dialled: frozenset[bytes] = frozenset()
    accepted: frozenset[bytes] = frozenset()
    no_cable: frozenset[bytes] = frozenset()  # under JACCL, where a cable to them has failed
    address: str = ""  # where it listens, if no hostfile says so
    roster: Roster | None = None  # that it is forming, or active in
    formed: Roster | None = None  # the last that it was active in


def decode_records(body: bytes, size: int) -> list[Record]:
    """Raises `ValueError` unless `body` is a frame from a job of `size` ranks."""
    try:
        records = msgspec.msgpack.decode(body, type=list[Record])
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
    for record in records:
        rosters = (roster.members for roster in (record.roster, record.formed) if roster)
        for ranks in ((record.rank,), *rosters):
            if not ranks or ranks != tuple(sorted(set(ranks))) or ranks[0] < 0 or ranks[-1] >= size:
                raise ValueError("a record with impossible ranks")
    return records
