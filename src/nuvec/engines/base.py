"""What the runtime needs of an engine. Any thread may call any method, unless it says otherwise.

An engine moves bytes and keeps these rules. What a failure means is the protocol's decision.

1. Operations on one topic run one after another. Topics do not wait for each other.
2. Every frame carries the serial of the operation that sent it.
3. A frame belongs to the running operation of its topic, if that still expects one on the link and
   has taken none there with another serial. Otherwise it is kept, as an unexpected frame, until an
   operation takes it. So a link is always drained, and never blocks.
4. An operation sends at most its eager limit on a link until it has heard from that link, which
   shows that the peer has started it too. That bounds the unexpected frames.
5. A peer's call that differs from this operation's stops the operation, and is reported.
6. While a tag is paused, none of its operations begins to run. One that is running goes on.

MLX's wire has no frames. There a link serves operations in the order of their starts, is read only
for the oldest, and carries nothing more in a direction that a dropped operation still needed.
"""

import contextlib
import enum
import os
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import msgspec

from nuvec.arrays.dtypes import DType, NDArray
from nuvec.engines.program import Program
from nuvec.net.mending import Mender
from nuvec.net.network import Link

UNLIMITED = 1 << 62

TOKEN = struct.Struct("=Q")  # what `Operation.notify` writes


def wake(descriptor: int, token: int) -> None:
    """Wake whoever waits for `token`. A full pipe wakes every waiter, so it needs no retry."""
    with contextlib.suppress(BlockingIOError):
        os.write(descriptor, TOKEN.pack(token))


class EventKind(enum.IntEnum):
    NOTICE = 0  # from `rank`
    REPORT = 1  # `rank` has lost rank `number`; `data` is a control.Reason, then text
    MISMATCH = 2  # `rank` made the call `data` where this rank started the serial `number`
    ASKED = 3  # a receive has taken the first frame of `rank`'s message with the serial `number`
    ENDED = 4  # nothing more will come over link `rank`
    NO_MEMORY = 5  # this engine could not allocate, and has stopped the link or operation concerned
    CRASHED = 6  # an exception has escaped one of this engine's tasks; `data` describes it
    CALL_FAILED = 7  # one that native code made alone; `data` is for runtime/sequences.py
    WIRES = 8  # one of link `rank` has changed. The native engine tells its mender, and no one else


class Event(NamedTuple):
    kind: int
    rank: int
    number: int
    data: bytes


class Settings(msgspec.Struct, frozen=True):
    rank: int
    links: int  # how many there can be. A link's index is its peer's rank, except on MLX's wire
    timeout: float
    framed: bool = True  # false on MLX's wire, where each link serves its moves strictly in order


class Operation(Protocol):
    @property
    def done(self) -> bool:
        """Whether it has finished or was dropped. Its buffers are then never touched again."""

    @property
    def complete(self) -> bool:
        """Whether it has finished."""

    @property
    def expecting(self) -> bool:
        """Whether some of what it is to receive has not arrived."""

    def poll(self) -> bool:
        """Work on the calling thread for a bounded time, if that may pay. Returns `done`."""

    def poll_any(self) -> None:
        """As `poll`, for one of several that are awaited: it stops when any operation ends."""

    def notify(self, descriptor: int, token: int) -> bool:
        """Have `token` written to `descriptor` (-1 for none) when done. Returns `done`."""

    def supply(self, source: Any, target: Any) -> None:
        """Give it the INPUT and OUTPUT buffers, contiguous or None, and let it run."""

    def withhold(self) -> None:
        """Take those two buffers back. It waits until `supply` brings copies."""

    def allow(self) -> None:
        """Lift its eager limit."""

    def withdraw(self) -> bool:
        """Drop it if it has taken no frame. Returns whether it did."""

    def drop(self) -> None:
        """End it unfinished."""

    def peer_call(self) -> bytes:
        """The call that came with the frames of an operation that has none of its own."""

    def peer_serial(self) -> int:
        """The serial of those frames, from the first one on, done or not. Until then, 0."""

    def take(self, buffer: int) -> Any:
        """The bytes in a SIZED buffer of a complete operation, with a `len`. Works once."""


class Engine(Protocol):
    name: str
    menders: dict[int, Mender]  # of the links over TCP, by index

    def compile(self, program: Program) -> Any:
        """Turn a program into what `enqueue` takes."""

    def template(self, program_at: Callable[[int], Program], counts: range) -> Callable[[int], Any]:
        """A quicker `compile(program_at(count))` for these counts; see `templates.py`."""

    def allocator(self, shape: tuple[int, ...], dtype: DType) -> Callable[[], NDArray]:
        """A function that makes an uninitialised array for a result."""

    def enqueue(
        self,
        compiled: Any,
        serial: int,
        topic: bytes,
        call: bytes,
        note: bytes,
        eager_limit: int,
        buffers: tuple[Any, Any] | None,
        /,
    ) -> Operation:
        """Queue an operation. With no `buffers` it keeps its place until they are supplied.

        With a limit of 0, it asks the peer to report when a receive has taken its first frame.
        """

    def events(self) -> Sequence[tuple[int, int, int, bytes]]:
        """Take the events that have gathered, as the fields of `Event`."""

    def tell(self, peer: int, notice: bytes) -> None:
        """Send a notice to one peer, or with -1 to all ranks.

        It arrives behind every frame that a finished or dropped operation has sent on that link.
        One to all is passed on over every link, so no collective that starts later overtakes it.
        """

    def alarm(self, notice: bytes) -> None:
        """Send a notice to all ranks over the control connections."""

    def pause(self, tag: bytes, paused: bool) -> None:
        """Pause or resume every topic that starts with this tag id. Repeating either is fine."""

    def discard(self, tag: bytes, peer: int, first: int, last: int) -> None:
        """Free a tag's unexpected frames from a peer, with serials from `first` to `last`.

        Only those that have arrived whole by now; a later one is kept as usual.
        """

    def traffic(self, peer: int) -> tuple[int, int]:
        """Bytes sent and received on a link."""

    def unexpected_bytes(self, peer: int) -> int:
        """What the unexpected frames from a peer count for against their limit."""

    def mute(self, peer: int, muted: bool) -> None:
        """Neither read from nor write to a peer, as if the link were cut. For fault injection."""

    # The rest only on the service loop.

    def run(self, on_events: Callable[[], None]) -> None:
        """Start, once the first links are attached. `on_events` is called on the service loop."""

    def attach(self, index: int, link: Link, founding: bool) -> None:
        """Borrow a link's connections. Unless it is a founding one, muting it may be for good."""

    def end_data(self) -> bool:
        """End the data links. Returns whether every peer has confirmed reading it all."""

    def end_control(self) -> bool:
        """End the control connections. Returns whether every peer has confirmed."""

    async def stop(self) -> None:
        """Drop every operation, and let go of the links."""
