"""The pass that moves the data. While one chunk is on the wire, others are read and written.

Each chunk is one collective, followed by the ranks' answers: the root's digests, and any fault.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from nuvec.api.internal import Started
from nuvec.files import blocks
from nuvec.files.blocks import Block
from nuvec.files.errors import FileError
from nuvec.files.peers import Peers
from nuvec.files.writer import Writer

Chunk = TypeVar("Chunk")
Bytes = NDArray[np.uint8]
Reader = Callable[[Block, memoryview], None]
ChunkReader = Callable[[list[Block], list[memoryview]], list[bytes]]  # gives the digests

_DEPTH = 3  # chunks in flight


def flow(
    peers: Peers,
    root: int,
    chunks: Iterable[Chunk],
    start: Callable[[Chunk, Bytes], tuple[Started[Any], list[bytes] | None]],
    finish: Callable[[Chunk, Bytes, list[bytes]], None],
    depth: int = _DEPTH,
) -> None:
    """`start` gets a buffer, and gives its call and the root's digests. `finish` gets what came."""
    buffers = itertools.cycle([np.zeros(blocks.CHUNK_BYTES, np.uint8) for _ in range(depth)])
    flying: deque[tuple[Chunk, Started[Any], Started[list[bytes]]]] = deque()

    def finish_oldest() -> None:
        chunk, data, answers = flying[0]
        received = peers.wait(data)
        flying.popleft()
        finish(chunk, received, peers.answers(answers, list[bytes])[root])

    try:
        for chunk, buffer in zip(chunks, buffers, strict=False):
            if len(flying) == depth:
                finish_oldest()
            data, digests = start(chunk, buffer)
            flying.append((chunk, data, peers.answer(digests)))
        while flying:
            peers.check_caller()
            finish_oldest()
    except FileError:
        for _, data, answers in flying:  # Every rank has made these, and will make no more.
            peers.wait(data)
            peers.wait(answers)
        raise
    finally:
        for _, data, answers in flying:
            data.close()
            answers.close()


def send(
    peers: Peers,
    root: int,
    chunks: Iterable[list[Block]],
    read: ChunkReader | None,
    writer: Writer | None,
    on_chunk: Callable[[int], None],
) -> None:
    """The root has `read`. A rank with no `writer` only passes the data on."""

    def start(chunk: list[Block], buffer: Bytes) -> tuple[Started[Any], list[bytes] | None]:
        views = blocks.views(chunk, buffer.data)
        digests = peers.attempt(partial(read, chunk, views)) if read else None
        x = buffer[: sum(map(len, views))]
        peers.check_caller()
        return peers.view.broadcast(x, root, out=x, timeout=math.inf), digests

    def finish(chunk: list[Block], data: Bytes, digests: list[bytes]) -> None:
        if writer:
            peers.attempt(partial(_write, writer, chunk, blocks.views(chunk, data.data), digests))
        on_chunk(len(data))

    flow(peers, root, chunks, start, finish)


def read_chunk(read: Reader, chunk: list[Block], views: list[memoryview]) -> list[bytes]:
    """Gives the digests of its blocks."""
    for block, view in zip(chunk, views, strict=True):
        read(block, view)
    return blocks.digests(views)


def hash_files(
    lengths: dict[int, int], read: ChunkReader, check: Callable[[], None]
) -> dict[int, list[bytes]]:
    """The digests of the blocks in so many bytes from the start of each file."""
    buffer = np.empty(blocks.CHUNK_BYTES, np.uint8).data
    found: dict[int, list[bytes]] = {file: [] for file in lengths}
    for chunk in blocks.chunks((file, 0, length) for file, length in lengths.items()):
        check()
        for block, digest in zip(chunk, read(chunk, blocks.views(chunk, buffer)), strict=True):
            found[block.file].append(digest)
    return found


def _write(
    writer: Writer, chunk: list[Block], views: list[memoryview], digests: list[bytes]
) -> None:
    wanted = [number for number, block in enumerate(chunk) if writer.wants(block)]
    for number, digest in zip(wanted, blocks.digests([views[n] for n in wanted]), strict=True):
        writer.write(chunk[number], views[number], digest == digests[number])
