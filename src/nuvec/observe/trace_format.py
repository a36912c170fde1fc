"""The bytes of a rank's trace files.

A file is `MAGIC`, a `Header`, any number of `Batch`es, and a `State`. Each record is MessagePack
after its length and CRC-32, so that a reader stops cleanly where a crash has cut it short. Times
are seconds on the writer's monotonic clock.
"""

import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import msgspec

SUFFIX = ".nuvec-trace"
MAGIC = b"nuvec trace 1\n"

_FRAME = struct.Struct("<II")


class Call(NamedTuple):
    started: float  # also tells calls apart: of two records with the same, the later one holds
    ended: float
    outcome: str  # empty for success, else an error's name, "cancelled" or "unfinished"
    name: str
    call: bytes  # as the ranks have to agree on it
    tag: str | None  # as messages show it
    number: int  # as messages show it
    peer: int  # -1 for a collective
    size: int
    context: bytes  # empty, unless the group was split from another


class Offset(NamedTuple):
    """At the time `at`, another clock was ahead of this one by `least` to `most`."""

    clock: bytes
    at: float
    least: float
    most: float


class Header(msgspec.Struct, frozen=True, array_like=True, tag=True):
    recording: str  # one rank's time in one group, which may take several files
    rank: int
    host: str
    clock: bytes  # names the process's monotonic clock
    epoch: float  # the time of day at which that clock showed 0


class Batch(msgspec.Struct, frozen=True, array_like=True, tag=True):
    calls: list[Call]
    offsets: list[Offset]


class State(msgspec.Struct, frozen=True, array_like=True, tag=True):
    """How things stood at the last write, which overwrote the one before."""

    unfinished: list[Call]
    offsets: list[Offset]


Record: TypeAlias = Header | Batch | State
_decoder: msgspec.msgpack.Decoder[Record] = msgspec.msgpack.Decoder(Record)


def pack(record: Record) -> bytes:
    data = msgspec.msgpack.encode(record)
    return _FRAME.pack(len(data), zlib.crc32(data)) + data


def unpack(data: bytes) -> Iterator[Record]:
    """A file's records, up to the first that is damaged. Raises `ValueError` if it is foreign."""
    if not MAGIC.startswith(data[: len(MAGIC)]):
        raise ValueError("it is not a trace of this version of nuvec")
    start = len(MAGIC)
    while start + _FRAME.size <= len(data):
        length, checksum = _FRAME.unpack_from(data, start)
        start += _FRAME.size + length
        record = data[start - length : start]
        if not length or start > len(data) or zlib.crc32(record) != checksum:
            return
        try:
            yield _decoder.decode(record)
        except msgspec.DecodeError as error:
            raise ValueError(f"it holds a malformed record ({error})") from None
