"""What a plan is made of.

A plan is a list of moves, all of which run at once as far as their `follows` allow. The k-th send
to a peer pairs with that peer's k-th receive from this rank.

Every collective's plan keeps two rules, which make ranks that disagree find out:

1. It sends to each peer that it uses without first waiting for anything, if only zero bytes.
2. Something from every rank reaches every rank, directly or through moves that follow each other.
"""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from nuvec.arrays.dtypes import Conversion, Weights, next_power_of_two
from nuvec.config import thresholds

# The buffers of an operation. The engine allocates SCRATCH, and each from SIZED up.
INPUT, OUTPUT, NOTE, SCRATCH, SIZED = range(5)

# As a length: all of the source buffer. The target, from SIZED up, is allocated to fit.
WHOLE = -1

# For `follows`: nothing, and every send and receive of the plan.
NOTHING, TRANSFERS = -1, -2

_EVEN = Weights()


class Action(enum.IntEnum):
    SEND = 0
    RECEIVE = 1
    LOCAL = 2  # local moves run one after another


class At(NamedTuple):
    """A byte offset in one of the buffers."""

    buffer: int
    offset: int = 0

    def plus(self, offset: int) -> "At":
        return At(self.buffer, self.offset + offset)


class Move(NamedTuple):
    action: Action
    length: int
    peer: int = -1
    source: At | None = None  # what is sent or copied
    target: At | None = None  # where the bytes go
    operand: At | None = None  # what they are reduced with on the way
    follows: int = NOTHING  # a move that this one trails byte for byte
    lead: int = 0  # how far it may run ahead of that move instead
    weights: Weights = _EVEN  # for a mean: of the operand, then of the bytes that come
    conversion: Conversion = Conversion.NONE  # of a local move, whose length is then its target's
    expected: int = WHOLE  # a WHOLE target that proves to have this length is OUTPUT instead


class Place(NamedTuple):
    """Where a rank stands. In a mesh it has links to all ranks, else to its two neighbours."""

    rank: int
    size: int
    mesh: bool = False
    invariant: bool = False  # floats are added in rank order
    direct: bool = False  # it takes the direct route, over links to its `partners`

    @property
    def period(self) -> int:
        """The most segments that a plan cuts an array into: two halves of each rank's share."""
        return 2 * self.size

    def around(self, distance: int) -> int:
        return (self.rank + distance) % self.size

    def others(self) -> list[int]:
        return [self.around(distance) for distance in range(1, self.size)]

    def strides(self) -> list[int]:
        """The powers of two below the size."""
        return [1 << power for power in range((self.size - 1).bit_length())]

    def partners(self) -> set[int]:
        if self.size <= thresholds.ONE_ROUND_RANKS:
            return set(self.others())
        return {self.around(way * stride) for stride in self.strides() for way in (+1, -1)}

    def weights(self, held: int, coming: int) -> Weights:
        """For a mean, to combine the partial results of `held` ranks and of `coming` ranks.

        A partial result is a sum over the next power of two. So it cannot overflow, and apart from
        subnormals it rounds as the plain sum would.
        """
        both = held + coming
        divisor = both if both == self.size else next_power_of_two(both)
        return Weights(next_power_of_two(held), next_power_of_two(coming), divisor)


@dataclass
class Plan:
    """Moves, and the bytes of scratch that they need. The methods return the new move's index."""

    moves: list[Move] = field(default_factory=list)
    scratch: int = 0
    note: bytes = b""  # what NOTE must hold, if that is the same for every call

    def send(
        self, peer: int, source: At, length: int, follows: int = NOTHING, lead: int = 0
    ) -> int:
        return self._add(Move(Action.SEND, length, peer, source, follows=follows, lead=lead))

    def receive(
        self,
        peer: int,
        target: At,
        length: int,
        operand: At | None = None,
        follows: int = NOTHING,
        weights: Weights = _EVEN,
        expected: int = WHOLE,
    ) -> int:
        move = Move(Action.RECEIVE, length, peer, None, target, operand, follows, 0, weights)
        return self._add(move if expected == WHOLE else move._replace(expected=expected))

    def local(
        self,
        source: At,
        target: At,
        length: int,
        operand: At | None = None,
        follows: int = NOTHING,
        weights: Weights = _EVEN,
    ) -> int:
        move = Move(Action.LOCAL, length, -1, source, target, operand, follows, 0, weights)
        return self._add(move)

    def convert(
        self,
        conversion: Conversion,
        source: At,
        target: At,
        length: int,
        divisor: int,
        follows: int = NOTHING,
    ) -> int:
        """It trails the move that it follows element for element."""
        move = Move(Action.LOCAL, length, -1, source, target, None, follows)
        return self._add(move._replace(weights=Weights(divisor=divisor), conversion=conversion))

    def reserve(self, length: int) -> At:
        """Set aside `length` bytes of scratch."""
        start = At(SCRATCH, self.scratch)
        self.scratch += length
        return start

    def _add(self, move: Move) -> int:
        self.moves.append(move)
        return len(self.moves) - 1


class Span(NamedTuple):
    start: int
    length: int


def cut(span: Span, parts: int, itemsize: int) -> list[Span]:
    """Cut `span` into nearly equal parts, between elements."""
    count = span.length // itemsize
    edges = [count * part // parts * itemsize for part in range(parts + 1)]
    return [Span(span.start + edges[i], edges[i + 1] - edges[i]) for i in range(parts)]


def end_to_end(lengths: Iterable[int]) -> list[Span]:
    spans, start = [], 0
    for length in lengths:
        spans.append(Span(start, length))
        start += length
    return spans
