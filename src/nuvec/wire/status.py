"""What a rank says of itself when it is asked for its status, as MessagePack.

Ranks are numbered as in the job. Ages are in seconds before the snapshot.
"""

import zlib
from typing import Literal

import msgspec

from nuvec.wire.frames import ProtocolError

MAX_SNAPSHOT = 16 << 20
MAX_SURVEY = 256 << 20

# What a client sends after its handshake: whom the rank is to answer for.
EVERYONE, ITSELF = b"A", b"1"


class _Record(msgspec.Struct, frozen=True, array_like=True):
    pass


class Call(_Record, frozen=True):
    name: str
    text: str  # as an error would describe it
    tag: str | int | None
    age: float
    # "full" is a send that does not fit the window, and "idle" a wait that is no sign of trouble.
    kind: Literal["collective", "send", "full", "receive", "idle", "disk"]
    peer: int | None
    tag_id: bytes
    position: int  # of a collective, as on the wire


class Sent(_Record, frozen=True):
    """The messages to one peer that it has not credited. It may have received some of them."""

    count: int
    size: int
    oldest: list[tuple[int, float, str | int | None]]  # serial, age and tag


class Part(_Record, frozen=True):
    """One communicator."""

    members: tuple[int, ...]
    trims: int
    counts: dict[bytes, int]  # collectives made, per tag that is in use or has been lately
    calls: list[Call]  # the oldest
    call_count: int
    sent: dict[int, Sent]
    uncredited: dict[int, tuple[list[int], int]]  # per sender: the serials received, and their size
    # The latest collectives: a key that all ranks share, and the ages of the call and of its end.
    arrivals: list[tuple[bytes, float, float]]


class WireStatus(_Record, frozen=True):
    addresses: tuple[str, str]  # this rank's IP address and the peer's; "" until it has been up
    state: str  # "up", "silent" or "down"
    rate: float  # bytes a second from this rank. This and the next are 0 until they are measured
    delay: float  # half of the shortest recent round trip, in seconds
    bytes_sent: int
    bytes_received: int
    encrypted: bool


class Snapshot(_Record, frozen=True):
    rank: int
    host: str
    pid: int
    engine: str
    phase: Literal["open", "closing", "closed", "failed"]
    error: str | None
    left: list[int]
    lost: list[int]
    parts: dict[bytes, Part]  # by context
    wires: dict[int, list[WireStatus]] = {}  # by peer


class Reply(_Record, frozen=True):
    """A snapshot, and between which times on the asker's clock it was taken."""

    snapshot: Snapshot
    earliest: float
    latest: float


class Survey(_Record, frozen=True):
    """All that one rank has gathered."""

    addresses: tuple[str, ...]
    replies: list[Reply]
    has_asked: bool  # a rank whose group has ended cannot
    left_out: tuple[int, ...] = ()  # with `min_size`, the job's ranks that are not in the group
    joining: tuple[int, ...] = ()  # those of them that wait to be let in


def pack(snapshot: Snapshot) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(snapshot), 1)


def unpack(data: bytes) -> Snapshot:
    try:
        plain = zlib.decompressobj().decompress(data, MAX_SNAPSHOT)
        return msgspec.msgpack.decode(plain, type=Snapshot)
    except (zlib.error, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ProtocolError(f"a malformed status ({error})") from None
