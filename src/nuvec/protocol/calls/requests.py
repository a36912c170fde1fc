"""The records of a call in flight, and of the `tagged` block that it was made in."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, Protocol, TypeAlias

import msgspec

from nuvec.wire import calls
from nuvec.wire.notices import Cause

Tag: TypeAlias = str | int

ALL = -1  # as a request's peer: it is a collective


class Signature(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def call(self) -> bytes:
        """The call as every rank must make it, such as `all_sum float32[8]`."""


class Request:
    """One collective, send or receive. Whoever makes it sets the first six fields."""

    if not TYPE_CHECKING:
        __slots__ = ()  # Each kind has its own, since a `Struct` can inherit none.

    signature: Signature
    peer: int
    size: int  # in bytes
    timeout: float
    cause: Cause | None  # why it was ended unfinished
    abandoned: bool  # nobody waits for it, but it goes on for the other ranks' sake

    tag: Tag | None
    block: Block | None  # `None` if it has no tag
    topic: bytes
    number: int  # goes into a collective's header, where the ranks must agree on it
    position: int  # how many collectives of its tag came before it
    serial: int  # rises with each request of this rank
    started: float

    is_further_part: ClassVar[bool] = False  # The first speaks for the call in logs and errors.

    def describe(self) -> str:
        return describe(self.signature, self.tag, self.number, self.position, self.peer)

    def explain_mismatch(self) -> dict[int, str]:
        """How some ranks differ, if it knows that better than their calls show."""
        return {}


class Block(msgspec.Struct, eq=False):
    """A run of one tag's calls that is aborted as a whole.

    Blocks of one tag that are open at once on a rank count as one. Calls that are made in no block
    form a *plain* one, which lasts until a real one is entered.

        made ──▶ placed ──────────────────────▶ forgotten, once it is closed and idle
                    └──▶ aborted (`cause`), unsettled ──▶ settled ──▶ forgotten
    """

    plain: bool
    first_serial: int
    last_serial: int
    # Unfinished, or sent and not yet received.
    requests: dict[Request, None] = msgspec.field(default_factory=dict)
    depth: int = 1  # entries less exits; a plain one "exits" when its error is raised
    placed: bool = False  # whether its positions are known yet
    start: int = 0  # the positions of its collectives
    end: int = 0
    index: int = 0  # how many blocks with no collective came just before it
    balance: int = 0  # messages sent, less messages received
    follows_plain: bool = False  # messages in no block came just before it
    cause: Cause | None = None  # why it was aborted
    culprit: tuple[int, Cause] | None = None  # see `Span`
    met_abort: bool = False  # it is plain, and is this rank's part in the abort that ended it
    was_open: bool = False  # when it was aborted
    trailing: bool = False  # `spans.is_trailing`, as it was when the abort ended its calls
    unsettled: bool = False  # aborted, and the ranks have yet to agree on that

    def cause_at(self, position: int) -> Cause | None:
        """What its collective at `position` raises."""
        return self.culprit[1] if self.culprit and self.culprit[0] == position else self.cause


def label(tag: Tag | None) -> str:
    return ascii(tag)[:80]


def describe(signature: Signature, tag: Tag | None, number: int, position: int, peer: int) -> str:
    call = calls.shown(signature.call)
    tagged = "" if tag is None else f" with tag {label(tag)}"
    if peer != ALL:
        return f"{signature.name} of {call} to rank {peer}{tagged}"
    detail = call.partition(" ")[2]
    shown = number if tag is None else position
    return f"{signature.name} #{shown}{detail and f' ({detail})'}{tagged}"
