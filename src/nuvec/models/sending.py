"""Filling each rank's parts of the tensors, from its cache or else from rank 0.

1. Each worker says which pieces it has kept. It reads them, while rank 0 hashes its own of the same
   boxes: as with files, what is right is decided by content.
2. Each worker says which boxes it still lacks.
3. Rank 0 reads the tensors one at a time, takes its own parts, and scatters what is lacking.
"""

import errno
import math
from collections.abc import Container, Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol

import ml_dtypes  # noqa: F401 (It gives NumPy its bfloat16.)
import msgspec
import numpy as np
from numpy.typing import NDArray

from nuvec.api.internal import Started
from nuvec.files import blocks, pipeline
from nuvec.files.background import Progress
from nuvec.files.errors import Fault
from nuvec.files.peers import Peers
from nuvec.files.pipeline import Bytes
from nuvec.models import boxes
from nuvec.models.boxes import Box
from nuvec.models.cache import Cache, Piece, key_of
from nuvec.models.steps import together

Pieces = dict[str, list[Piece]]  # by the tensor's name
Boxes = dict[str, list[Box]]

# A chunk holds two pieces. Those of a small model are small, so that buffers add little to it.
_LEAST_PIECE_BYTES, _MOST_PIECE_BYTES = 1 << 18, blocks.CHUNK_BYTES // 2
_PIECES = 256


class Header(msgspec.Struct, frozen=True, array_like=True):
    shape: tuple[int, ...]
    dtype: str

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    def bytes_in(self, box: Box) -> int:
        return boxes.size_of(box) * self.itemsize


class Source(Protocol):
    """Rank 0's tensors."""

    def read(self, names: list[str], own: Container[str]) -> Iterator[NDArray[Any]]:
        """One at a time. On the way, rank 0 takes its parts of those in `own`."""


class Target(Protocol):
    """A worker's parts."""

    def paste(self, name: str, box: Box, data: NDArray[Any]) -> None:
        """Take what this rank needs of `data`, which is this box of the tensor."""


class _Lack(NamedTuple):
    boxes: Boxes
    cache: str


class _Parcel(NamedTuple):
    rank: int
    name: str
    box: Box
    size: int


class Sending:
    def __init__(
        self,
        peers: Peers,
        cache: Cache | None,
        headers: dict[str, Header],
        needs: list[Boxes],
        source: Source | None,
        target: Target,
    ) -> None:
        """Workers have a `cache`, and rank 0 has the `source`. It reads in `headers`' order."""
        self._peers, self._cache, self._headers = peers, cache, headers
        self._needs, self._source, self._target = needs, source, target
        self._own = needs[peers.view.rank]
        self._keys = {n: key_of(n, headers[n].shape, headers[n].dtype) for n in self._own}
        size = sum(each.bytes_in(boxes.whole(each.shape)) for each in headers.values())
        self._piece_bytes = min(max(size // _PIECES, _LEAST_PIECE_BYTES), _MOST_PIECE_BYTES)
        self._lacking: Boxes = {}
        self._used: Pieces = {}

    def run(self, progress: Progress) -> None:
        peers, is_worker = self._peers, self._cache is not None
        offers = together(peers, self._offer if is_worker else None, Pieces)
        own = offers[peers.view.rank]
        work = partial(self._fill, own) if is_worker else partial(self._outdated, offers[1:])
        outdated = together(peers, work, Pieces)[0]
        lacks = together(peers, partial(self._refill, own, outdated) if is_worker else None, _Lack)
        parcels = list(self._parcels(lacks))
        together(peers, partial(self._make_room, parcels, lacks) if is_worker else None)
        total = sum(
            self._headers[name].bytes_in(box)
            for need in self._needs[1:]
            for name, wanted in need.items()
            for box in wanted
        )
        self._send(parcels, total, progress)

    def _offer(self) -> Pieces:
        assert self._cache
        kept = self._cache.pieces(set(self._keys.values()))
        return {
            name: [
                piece
                for piece in kept.get(self._keys[name], ())
                if len(piece.box) == len(self._headers[name].shape)
                and self._headers[name].bytes_in(piece.box) <= _MOST_PIECE_BYTES
                and any(boxes.overlap(piece.box, box) is not None for box in wanted)
            ]
            for name, wanted in self._own.items()
        }

    def _outdated(self, offers: list[Pieces]) -> Pieces:
        assert self._source
        names = [name for name in self._headers if any(each.get(name) for each in offers)]
        tensors = self._source.read(names, ())
        outdated = {}
        for name in names:
            offered = {piece for each in offers for piece in each.get(name, ())}
            right = set(self._hashed(name, next(tensors), {piece.box for piece in offered}))
            outdated[name] = sorted(offered - right)
        next(tensors, None)  # so that it runs to its end
        return outdated

    def _hashed(self, name: str, tensor: NDArray[Any], held: set[Box]) -> Iterator[Piece]:
        for chunk in _chunks([self._parcel(0, name, box) for box in held], self._piece_bytes):
            self._peers.check()
            views = [_bytes_of(_part(tensor, each.box)).data for each in chunk]
            yield from map(Piece, (each.box for each in chunk), blocks.digests(views))

    def _fill(self, pieces: Pieces) -> None:
        assert self._cache
        buffer = np.empty(_MOST_PIECE_BYTES, np.uint8)
        for name, kept in pieces.items():
            lacking, self._used[name] = self._own[name], []
            for piece in kept:
                self._peers.check()
                data = buffer[: self._headers[name].bytes_in(piece.box)]
                left = boxes.without(lacking, piece.box)
                if left != lacking and self._cache.read(self._keys[name], piece, data.data):
                    self._paste(name, piece.box, data)
                    self._used[name].append(piece)
                    lacking = left
            self._lacking[name] = lacking

    def _refill(self, pieces: Pieces, outdated: Pieces) -> _Lack:
        """Start again with each tensor that has had a piece of another version of it."""
        assert self._cache
        for name, wrong in outdated.items():
            if set(wrong) & set(self._used.get(name, ())):
                self._fill({name: [piece for piece in pieces[name] if piece not in wrong]})
        return _Lack(self._lacking, self._cache.identity)

    def _parcels(self, lacks: list[_Lack]) -> Iterator[_Parcel]:
        for name, header in self._headers.items():
            for rank, lack in enumerate(lacks[1:], 1):
                for box in lack.boxes.get(name, ()):
                    for each in boxes.cut(box, self._piece_bytes // header.itemsize):
                        yield self._parcel(rank, name, each)

    def _parcel(self, rank: int, name: str, box: Box) -> _Parcel:
        return _Parcel(rank, name, box, self._headers[name].bytes_in(box))

    def _make_room(self, parcels: list[_Parcel], lacks: list[_Lack]) -> None:
        assert self._cache
        own = sum(each.size for each in parcels if each.rank == self._peers.view.rank)
        total = sum(each.size for each in parcels if lacks[each.rank].cache == self._cache.identity)
        self._cache.make_room(own, total)

    def _send(self, parcels: list[_Parcel], total: int, progress: Progress) -> None:
        peers, view = self._peers, self._peers.view
        reader = self._reader(parcels) if self._source else None
        done = total - sum(parcel.size for parcel in parcels)

        def start(chunk: list[_Parcel], buffer: Bytes) -> tuple[Started[Any], list[bytes] | None]:
            parts = digests = None
            if reader:
                digests = peers.attempt(partial(self._pack, reader, chunk, buffer))
                sizes = [sum(p.size for p in chunk if p.rank == rank) for rank in range(view.size)]
                parts = np.split(buffer, np.cumsum(sizes))[:-1]
            peers.check_caller()
            return view.scatter(parts, timeout=math.inf), digests

        def finish(chunk: list[_Parcel], data: Bytes, digests: list[bytes]) -> None:
            nonlocal done
            peers.attempt(partial(self._unpack, chunk, data, digests))
            progress(done := done + sum(parcel.size for parcel in chunk), total)

        progress(done, total)
        pipeline.flow(peers, 0, _chunks(parcels, self._piece_bytes), start, finish, depth=2)
        together(peers, partial(next, reader, None) if reader else None)

    def _reader(self, parcels: list[_Parcel]) -> Iterator[NDArray[Any]]:
        """The data of each parcel in turn. On the way, and after the last, it takes rank 0's."""
        assert self._source
        wanted: Boxes = {}
        for parcel in parcels:
            wanted.setdefault(parcel.name, []).append(parcel.box)
        names = [name for name in self._headers if name in wanted or name in self._own]
        tensors = self._source.read(names, self._own)
        for name in names:
            self._peers.check()
            yield from map(partial(_part, next(tensors)), wanted.get(name, ()))
        next(tensors, None)  # so that it runs to its end

    def _pack(self, reader: Iterator[Any], chunk: list[_Parcel], buffer: Bytes) -> list[bytes]:
        """A chunk's buffer has its parcels in the order of their ranks."""
        order = sorted(range(len(chunk)), key=lambda number: chunk[number].rank)
        places = dict(zip(order, _places([chunk[n] for n in order], buffer), strict=True))
        for number, parcel in enumerate(chunk):
            self._typed(parcel.name, parcel.box, places[number])[...] = next(reader)
        return blocks.digests([places[number].data for number in range(len(chunk))])

    def _unpack(self, chunk: list[_Parcel], data: Bytes, digests: list[bytes]) -> None:
        rank = self._peers.view.rank
        own = [pair for pair in zip(chunk, digests, strict=True) if pair[0].rank == rank]
        places = _places([parcel for parcel, _ in own], data)
        found = blocks.digests([place.data for place in places])
        for ((_, name, box, _), sent), place, digest in zip(own, places, found, strict=True):
            if digest != sent:
                raise Fault("load", name.encode(), errno.EIO, "it was damaged on its way here")
            assert self._cache
            self._paste(name, box, place)
            self._cache.keep(self._keys[name], Piece(box, digest), place.data)

    def _paste(self, name: str, box: Box, data: Bytes) -> None:
        self._target.paste(name, box, self._typed(name, box, data))

    def _typed(self, name: str, box: Box, data: Bytes) -> NDArray[Any]:
        return data.view(self._headers[name].dtype).reshape(boxes.shape_of(box))


def _chunks(parcels: list[_Parcel], piece_bytes: int) -> Iterator[list[_Parcel]]:
    chunk: list[_Parcel] = []
    used = 0
    for parcel in parcels:
        if chunk and (used + parcel.size > 2 * piece_bytes or len(chunk) == blocks.CHUNK_BLOCKS):
            yield chunk
            chunk, used = [], 0
        chunk.append(parcel)
        used += parcel.size
    if chunk:
        yield chunk


def _places(parcels: list[_Parcel], buffer: Bytes) -> list[Bytes]:
    return np.split(buffer, np.cumsum([parcel.size for parcel in parcels], dtype=int))[:-1]


def _part(tensor: NDArray[Any], box: Box) -> NDArray[Any]:
    return np.asarray(tensor[boxes.index(box, boxes.whole(tensor.shape))])


def _bytes_of(array: NDArray[Any]) -> Bytes:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
