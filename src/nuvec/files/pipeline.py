"""The pass that moves the data. While one chunk is on the wire, others are read and written.

Each chunk is one `broadcast`, followed by the ranks' answers: the root's digests, and any fault.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nuvec.api.internal import Started
from nuvec.files import blocks
from nuvec.files.blocks import Block
from nuvec.files.errors import FileError
from nuvec.files.peers import Peers
from nuvec.files.writer import Writer

Reader = Callable[[Block, memoryview], None]
ChunkReader = Callable[[list[Block], list[memoryview]], list[bytes]]  # gives the digests

_DEPTH = 3  # chunks in flight


class _InFlight(NamedTuple):
    chunk: list[Block]
    views: list[memoryview]
    data: Started[Any]
    answers: Started[list[bytes]]


def send(
    peers: Peers,
    root: int,
    chunks: Iterable[list[Block]],
    read: ChunkReader | None,
    writer: Writer | None,
    on_chunk: Callable[[int], None],
) -> None:
    """The root has `read`. A rank with no `writer` only passes the data on."""
    buffers = itertools.cycle([np.zeros(blocks.CHUNK_BYTES, np.uint8) for _ in range(_DEPTH)])
    flying: deque[_InFlight] = deque()

    def finish_oldest() -> None:
        chunk, views, data, answers = flying[0]
        peers.wait(data)
        flying.popleft()
        digests = peers.answers(answers, list[bytes])[root]
        if writer:
            peers.attempt(partial(_write, writer, chunk, views, digests))
        on_chunk(sum(map(len, views)))

    try:
        for chunk, buffer in zip(chunks, buffers, strict=False):
            if len(flying) == _DEPTH:
                finish_oldest()
            views = blocks.views(chunk, buffer.data)
            digests = peers.attempt(partial(read, chunk, views)) if read else None
            x = buffer[: sum(map(len, views))]
            peers.check_caller()
            data = peers.view.broadcast(x, root, out=x, timeout=math.inf)
            flying.append(_InFlight(chunk, views, data, peers.answer(digests)))
        while flying:
            peers.check_caller()
            finish_oldest()
    except FileError:
        for each in flying:  # Every rank has made these, and will make no more.
            peers.wait(each.data)
            peers.wait(each.answers)
        raise
    finally:
        for each in flying:
            each.data.close()
            each.answers.close()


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
