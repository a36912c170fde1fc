"""Files are compared, checked and resumed in blocks, and travel in chunks of several blocks."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from nuvec.api.internal import in_own_thread

# All ranks must agree on these three.
BLOCK_BYTES = 1 << 20
CHUNK_BYTES = 8 * BLOCK_BYTES
CHUNK_BLOCKS = 512  # so that a chunk of small files takes about as long as any other

_HASHING_THREADS = min(4, os.cpu_count() or 1)  # One hashes more slowly than RDMA sends.


class Block(NamedTuple):
    file: int  # its place in the manifest
    start: int
    end: int


def chunks(spans: Iterable[tuple[int, int, int]]) -> Iterator[list[Block]]:
    """Cut each `(file, start, end)` into blocks, and pack those. An empty span is one block."""
    chunk: list[Block] = []
    used = 0
    for file, start, end in spans:
        for offset in range(start, end, BLOCK_BYTES) or [start]:
            length = min(BLOCK_BYTES, end - offset)
            if used + length > CHUNK_BYTES or len(chunk) == CHUNK_BLOCKS:
                yield chunk
                chunk, used = [], 0
            chunk.append(Block(file, offset, offset + length))
            used += length
    if chunk:
        yield chunk


def views(chunk: Sequence[Block], buffer: memoryview) -> list[memoryview]:
    """Where each block lies in a chunk's buffer."""
    found, used = [], 0
    for block in chunk:
        found.append(buffer[used : (used := used + block.end - block.start)])
    return found


def read_into(view: memoryview, descriptor: int, offset: int) -> bool:
    """Returns whether the file had that much."""
    os.lseek(descriptor, offset, os.SEEK_SET)
    while view and (count := os.readv(descriptor, [view])):
        view = view[count:]
    return not view


def digests(blocks: Sequence[memoryview]) -> list[bytes]:
    if sum(map(len, blocks)) < 2 * BLOCK_BYTES:
        return _digests(blocks)
    step = -(-len(blocks) // _HASHING_THREADS)
    others = [
        in_own_thread(partial(_digests, blocks[first : first + step]), "nuvec-hash")
        for first in range(step, len(blocks), step)
    ]
    return _digests(blocks[:step]) + [digest for each in others for digest in each.result()]


def _digests(blocks: Sequence[memoryview]) -> list[bytes]:
    return [hashlib.sha256(block).digest() for block in blocks]
