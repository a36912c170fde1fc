"""The pieces that a link's byte stream is cut into, so that any of its wires can carry any part.

A wire's data connection carries a header, that many bytes, the next header, and so on. Each header
is also a receipt. `src/native/transport/wire.h` says the same in C.
"""

import heapq
import struct
from typing import NamedTuple

from nuvec.wire.frames import ProtocolError

WINDOW = 16 << 20  # how far a sender may be ahead of what is confirmed
MAX_PIECE = 2 << 20
PROBE = (1 << 64) - 1  # as a position: the bytes mean nothing, and the receipt is due at once
MAX_PROBE = 32 << 10

# A receipt goes with whatever is sent next, and on its own only after so much. A sender with
# several wires needs them to measure each; one with a single wire, only to free its memory.
RECEIPT_BYTES = 16 << 10
RECEIPT_BYTES_ALONE = 1 << 20
RECEIPT_PIECES = 64

# Repeats and bookkeeping can take more than the window, but not this much.
_MOST_EARLY = 8 * WINDOW
_EARLY_OVERHEAD = 32

HEADER = struct.Struct("<QQQII")


class Header(NamedTuple):
    position: int  # of the piece, in the sender's stream
    confirmed: int  # how much of the other stream the sender has got, by any wire
    arrived_at: int  # when the last piece came over this connection, in µs on the sender's clock
    arrived: int  # how many have, modulo 2**32
    length: int  # 0 for a receipt alone, which is no piece


def check(position: int, length: int, received: int) -> None:
    """Raise `ProtocolError` unless a peer may send this piece to one who has `received` bytes."""
    if length > (MAX_PROBE if position == PROBE else MAX_PIECE):
        raise ProtocolError("a piece over the size limit")
    if position + length > received + WINDOW and position != PROBE:
        raise ProtocolError("a piece beyond the window")


class EarlyBytes:
    """Those that have overtaken others on another wire. They may overlap."""

    def __init__(self) -> None:
        self.heap: list[tuple[int, bytes]] = []  # by position
        self._weight = 0

    def add(self, position: int, data: bytes) -> None:
        if self._weight > _MOST_EARLY:
            raise ProtocolError("too many pieces out of order")
        self._weight += len(data) + _EARLY_OVERHEAD
        heapq.heappush(self.heap, (position, data))

    def read(self, position: int, buffer: memoryview) -> int:
        """Copy bytes from `position` on, if they are here, and forget those before it."""
        while self.heap and self.heap[0][0] <= position:
            start, data = self.heap[0]
            if part := memoryview(data)[position - start :][: len(buffer)]:
                buffer[: len(part)] = part
                return len(part)
            heapq.heappop(self.heap)
            self._weight -= len(data) + _EARLY_OVERHEAD
        return 0
