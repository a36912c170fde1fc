"""A set of tag ids that takes the same memory however many it holds: a Bloom filter.

It never misses an id that was added. With a million in it, it takes fewer than one in a billion
others for one of them; with two million, one in five million; with four million, one in 2,400.
"""

from collections.abc import Iterator

BITS = 1 << 26
_PROBES = 16


class TagFilter:
    def __init__(self) -> None:
        self._bits = bytearray()  # Most groups never add one.

    def add(self, tag_id: bytes) -> None:
        self._bits = self._bits or bytearray(BITS // 8)
        for byte, bit in _places(tag_id):
            self._bits[byte] |= 1 << bit

    def __contains__(self, tag_id: bytes) -> bool:
        if not self._bits:
            return False
        return all(self._bits[byte] >> bit & 1 for byte, bit in _places(tag_id))


def _places(tag_id: bytes) -> Iterator[tuple[int, int]]:
    """An id is a hash already, so its thirds serve as the coefficients."""
    a, b, c = (int.from_bytes(tag_id[at : at + 4]) for at in (0, 4, 8))
    return (divmod((a + b * n + c * n * n) % BITS, 8) for n in range(_PROBES))
