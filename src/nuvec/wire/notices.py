"""What the ranks of a group tell each other besides data, as MessagePack.

`context` names the communicator, since split groups share their parent's links. `tag` is a tag's
id. Ranks are numbered as in that communicator.
"""

from typing import Literal, TypeAlias

import msgspec

from nuvec.wire.frames import ProtocolError

ErrorName: TypeAlias = Literal[
    "AbortedError",
    "ConcurrencyError",
    "ConfigError",
    "GroupClosedError",
    "GroupTimeoutError",
    "MismatchError",
    "NoRouteError",
    "PeerLostError",
]

# So many tags, with their counts, fit in one notice.
MAX_TAGS = 4096


class Cause(msgspec.Struct, frozen=True, array_like=True):
    """An error that any rank can raise."""

    error: ErrorName
    what: str
    advice: str = ""
    ranks: tuple[int, ...] = ()


class Base(msgspec.Struct, frozen=True, array_like=True):
    """What the sender counts a tag's positions from."""

    epoch: int  # how many trims it has applied
    trimmed: int  # what the last of them took off this tag's positions
    index: int  # and off the indices of the blocks at the position that is now 0


class Span(msgspec.Struct, frozen=True, array_like=True):
    """The positions of an aborted block's collectives, from `start` up to `end`, and why."""

    start: int
    end: int
    cause: Cause
    plain: bool = False  # the calls were made in no block
    index: int = 0  # how many blocks with no collective came just before its last block
    follows_plain: bool = False  # messages in no block came just before it
    culprit: tuple[int, Cause] | None = None  # the collective at this position raises this instead


class _Notice(msgspec.Struct, frozen=True, array_like=True, tag=True):
    context: bytes


class Failed(_Notice, frozen=True):
    """The group has failed; if `position` is not -1, at that one of its untagged collectives."""

    cause: Cause
    position: int


class Aborted(_Notice, frozen=True):
    """The sender's vote in a round that settles which of a tag's calls are aborted."""

    tag: bytes
    base: Base
    spans: list[Span]
    void: list[tuple[int, int]]  # the first and last serials of the frames to discard
    opens: bool  # it is the sender's first in this round
    mixed: bool  # the sender made in no block what another rank made in the aborted one
    released: bool  # the sender's program is done with every abort of this tag
    linked: tuple[int, ...]  # the ranks that also get a copy straight over their link
    direct: bool  # this is that copy, so every void frame on the link came before it


class Released(_Notice, frozen=True):
    """The sender's program is now done with every abort of this tag."""

    tag: bytes


class Trim(_Notice, frozen=True):
    """From rank 0: take these numbers off the tags' counts and indices, which begins this epoch."""

    epoch: int
    counts: dict[bytes, tuple[int, int]]


class Trimmed(_Notice, frozen=True):
    """The sender has begun this epoch."""

    epoch: int


class Overdue(_Notice, frozen=True):
    """The goodbye that follows gives up what the sender had meant to flush."""


class Counts(_Notice, frozen=True):
    """The sender is closing, and takes part in a tag's collectives only below this position."""

    counts: dict[bytes, tuple[Base, int]]


class Left(_Notice, frozen=True):
    """The sender is closing, and has sent all of its `Counts`.

    The final one lists the ranks that it has links to, which get a `Drained`. `after` is the first
    rank that the sender knows to have left, which may well be why it leaves too. That one need not
    be in the communicator, so it is numbered as in the job.
    """

    linked: tuple[int, ...] | None
    after: int | None
    crashed: bool = False  # whether it leaves by an exception


class Drained(_Notice, frozen=True):
    """Every message that the sender will ever send on this link came before this."""


class Retired(_Notice, frozen=True):
    """The sender is done with a split group, and may have sent frames with these tags in vain."""

    tags: list[bytes]


class Credit(_Notice, frozen=True):
    """The sender has received the messages with these serials."""

    serials: list[int]


class Clock(_Notice, frozen=True):
    """For a trace: the sender's clock showed `sent`, after a `Clock` came that showed `echo`."""

    clock: bytes
    sent: float
    echo: float | None
    more: int  # how many are to follow it, to and fro


class Pull(_Notice, frozen=True):
    """A receive is waiting for the message with this serial."""

    serial: int


class Query(_Notice, frozen=True):
    """Who has made this tag's collective at `position`? The asker's has this serial.

    A negative serial asks only who is alive.
    """

    serial: int
    tag: bytes
    base: Base
    position: int


class Answer(_Notice, frozen=True):
    asker: int
    serial: int
    arrived: bool


class StatusQuery(_Notice, frozen=True):
    """What is each rank doing?"""

    number: int


class StatusAnswer(_Notice, frozen=True):
    """A piece of the snapshot that the sender took `seconds` ago; see `status.py`."""

    asker: int
    number: int
    seconds: float
    is_last: bool
    piece: bytes


class Relayed(_Notice, frozen=True):
    """A notice to all of a split group, from its rank `origin`, which numbers them from 1."""

    origin: int
    number: int
    notice: bytes


Goodbye: TypeAlias = Overdue | Counts | Left | Drained
Notice: TypeAlias = (
    Failed
    | Aborted
    | Released
    | Trim
    | Trimmed
    | Goodbye
    | Retired
    | Credit
    | Clock
    | Pull
    | Query
    | Answer
    | StatusQuery
    | StatusAnswer
    | Relayed
)

encode = msgspec.msgpack.encode
_decoder: msgspec.msgpack.Decoder[Notice] = msgspec.msgpack.Decoder(Notice)


def decode(data: bytes) -> Notice:
    try:
        return _decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(f"a malformed notice ({error})") from None
