"""Frames on a data link. `src/native/transport/wire.h` says the same in C.

A link is one byte stream, which goes over its wires in pieces (`pieces.py`). It carries frames: a
header, then `call_length` bytes of call, then `length` bytes of payload.
"""

import enum
import functools
import hashlib
import struct
from typing import NamedTuple

MAX_PAYLOAD = 256 << 10
MAX_CALL = 1 << 10
MAX_ARRAY = 256 << 30
MAX_UNEXPECTED = 4 << 30  # per link, of frames that no operation has claimed yet
UNEXPECTED_OVERHEAD = 128  # counted for each such frame, so that empty ones are bounded too
MAX_EARLY_NOTICES = 1024  # that wait for an earlier one. Any more still come over the first links

# A frame that does not end its step holds a multiple of this, so it never splits an element.
GRAIN = 16

TAG_BYTES = 12


class Kind(enum.IntEnum):
    DATA = 1
    NOTICE = 2
    END = 3


ASKS = 1  # a flag: the sender wants to be told when an operation has taken this frame

HEADER = struct.Struct("<16sQQIIHBB4x")


class Header(NamedTuple):
    topic: bytes  # which queue of operations the frame is for
    total: int  # the length of its step; for a notice, its number, or 0 if it is not passed on
    serial: int  # of the operation that sent it
    label: int  # which of the receives from this link; for a notice, the rank it started at
    length: int
    call_length: int  # a call comes with an operation's first frame on each link
    kind: int
    flags: int


class ProtocolError(Exception):
    """A peer sent something that no nuvec rank sends."""


def parse(data: bytes | bytearray | memoryview) -> Header:
    header = Header._make(HEADER.unpack_from(data))
    if not Kind.DATA <= header.kind <= Kind.END or header.flags > ASKS:
        raise ProtocolError("a frame of an unknown kind")
    if header.length > MAX_PAYLOAD or header.call_length > MAX_CALL:
        raise ProtocolError("a frame over the size limit")
    if header.kind == Kind.DATA and header.total > MAX_ARRAY:
        raise ProtocolError("an array over the size limit")
    return header


@functools.lru_cache(maxsize=256)
def tag_id(context: bytes, tag: str | int | None) -> bytes:
    """Name a tag of the group that `context` names. Topics start with this."""
    text = f"{'s' if isinstance(tag, str) else 'n'}{tag}".encode(errors="surrogatepass")
    return hashlib.blake2s(context + text, digest_size=TAG_BYTES).digest()


def strand_id(context: bytes) -> bytes:
    """Stands in for a tag in the calls that native code makes on that group."""
    return hashlib.blake2s(context + b"c", digest_size=TAG_BYTES).digest()


def collective_topic(tag: bytes) -> bytes:
    return tag + bytes(4)


@functools.lru_cache(maxsize=256)
def message_topic(tag: bytes, sender: int, receiver: int) -> bytes:
    return tag + struct.pack("<HH", sender + 1, receiver + 1)
