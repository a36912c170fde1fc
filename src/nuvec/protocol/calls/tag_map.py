"""A compact map from tag ids to numbers: 20 bytes each, and at most 10 MiB.

1. It is exact, so no tag is ever taken for another.
2. When it is full, it keeps the first quarter of a million and as many of the latest. A rank that
   is late comes to the first ones first.
"""

import struct
from collections.abc import Iterator

from nuvec.wire.frames import TAG_BYTES

BUCKETS = 2048
PER_BUCKET = 256
_ENTRY = struct.Struct(f"<{TAG_BYTES}sq")


class TagMap:
    def __init__(self) -> None:
        self.size = 0
        self._buckets: dict[int, bytes] = {}  # each has its entries end to end, the oldest first

    def __contains__(self, tag_id: bytes) -> bool:
        return self.size > 0 and tag_id in self._buckets.get(_bucket_of(tag_id), b"")

    def items(self) -> Iterator[tuple[bytes, int]]:
        for entries in self._buckets.values():
            yield from _ENTRY.iter_unpack(entries)

    def add(self, tag_id: bytes, number: int = 1) -> None:
        """The tag must not be in it yet."""
        bucket = _bucket_of(tag_id)
        entries = self._buckets.get(bucket, b"")
        if len(entries) == PER_BUCKET * _ENTRY.size:
            entries = self._without(entries, PER_BUCKET // 2 * _ENTRY.size)
        self._buckets[bucket] = entries + _ENTRY.pack(tag_id, number)
        self.size += 1

    def pop(self, tag_id: bytes) -> int:
        """Gives 0 for a tag that is not in it."""
        bucket = _bucket_of(tag_id)
        entries = self._buckets.get(bucket, b"")
        at = entries.find(tag_id)  # An id is too long to turn up anywhere else by chance.
        if at < 0:
            return 0
        if rest := self._without(entries, at):
            self._buckets[bucket] = rest
        else:
            del self._buckets[bucket]
        number: int = _ENTRY.unpack_from(entries, at)[1]
        return number

    def _without(self, entries: bytes, at: int) -> bytes:
        self.size -= 1
        return entries[:at] + entries[at + _ENTRY.size :]


def _bucket_of(tag_id: bytes) -> int:
    return int.from_bytes(tag_id[:2]) % BUCKETS  # An id is a hash already.
