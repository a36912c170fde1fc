"""A compact set of tag ids: 12 bytes each, and at most 6 MiB.

1. It never holds an id that was not added, so no tag is refused by mistake.
2. When it is full, it keeps the first quarter of a million and the latest. A rank that is late
   comes to the first ones first, and so is stopped however late it is.
"""

from nuvec.wire.frames import TAG_BYTES

BUCKETS = 2048
PER_BUCKET = 256


class TagSet:
    def __init__(self) -> None:
        self._buckets: dict[int, bytes] = {}  # each has its ids end to end, the oldest first

    def add(self, tag_id: bytes) -> None:
        number = _bucket_of(tag_id)
        ids = self._buckets.get(number, b"")
        if tag_id not in ids:
            if len(ids) == PER_BUCKET * TAG_BYTES:
                middle = PER_BUCKET // 2 * TAG_BYTES
                ids = ids[:middle] + ids[middle + TAG_BYTES :]
            self._buckets[number] = ids + tag_id

    def __contains__(self, tag_id: bytes) -> bool:
        return bool(self._buckets) and tag_id in self._buckets.get(_bucket_of(tag_id), b"")


def _bucket_of(tag_id: bytes) -> int:
    return int.from_bytes(tag_id[:2]) % BUCKETS  # An id is a hash already.
