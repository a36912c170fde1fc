"""Copies many arrays into one buffer, at once if that is quick, and otherwise in a worker."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from nuvec import arrays
from nuvec.arrays import NUMPY, Input
from nuvec.arrays.dtypes import DType, NDArray
from nuvec.arrays.inputs import packed
from nuvec.config import thresholds

# An array's own memory, in native byte order and any layout, or an input that is yet to be made.
Piece: TypeAlias = NDArray | Input

BYTE = np.dtype(np.uint8)


def piece_of(x: object, alias: NDArray | None) -> Piece:
    """`alias` is `arrays.alias_of(x)`."""
    if alias is not None and alias.dtype.isnative and not arrays.device_of(x):
        return alias
    given = arrays.take(x)
    return given if given.array is None else given.array


def is_quick(pieces: Sequence[Piece], size: int, budget: int = thresholds.PACK_BYTES) -> bool:
    """Whether these, of `size` bytes in all, may be copied on the caller's loop."""
    return size <= budget and Input not in map(type, pieces)


def joined(pieces: Sequence[Piece], dtype: DType, size: int, now: bool) -> Piece:
    """The `size` bytes of pieces of one dtype, end to end."""
    if now:
        return _join(pieces, dtype)
    shape = (size // dtype.itemsize,)
    return Input(dtype, shape, NUMPY, None, partial(_join, pieces, dtype), borrows=True)


def _join(pieces: Sequence[Piece], dtype: DType) -> NDArray:
    try:
        data = bytearray().join(pieces)  # type: ignore[arg-type]
    except TypeError:  # Not all of them are contiguous arrays.
        data = bytearray().join([packed(_array_of(piece)) for piece in pieces])  # type: ignore[misc]
    return np.frombuffer(data, dtype)


def placed(
    pieces: Sequence[Piece], offsets: Sequence[int], size: int, allocate: Callable[[], NDArray]
) -> Piece:
    """The `size` bytes that `allocate` gives, with each piece at its offset."""

    def produce() -> NDArray:
        buffer = allocate()
        for piece, offset in zip(pieces, offsets, strict=True):
            np.ndarray(piece.shape, piece.dtype, buffer, offset)[...] = _array_of(piece)
        return buffer

    if is_quick(pieces, size):
        return produce()
    return Input(BYTE, (size,), NUMPY, None, produce, borrows=True)


def _array_of(piece: Piece) -> NDArray:
    return piece.produce() if isinstance(piece, Input) else piece
