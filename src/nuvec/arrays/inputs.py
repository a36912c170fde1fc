"""What a call knows of its input, whichever library it came from."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nuvec.arrays import dtypes
from nuvec.arrays.dtypes import DType, NDArray
from nuvec.config import thresholds
from nuvec.errors import MismatchError


class NoSuchDTypeError(MismatchError, TypeError):
    """A peer has sent a dtype that the library named by `like=` cannot hold."""


@dataclass(frozen=True, slots=True)
class Kind:
    """An array library. `wrap` hands it a result that nothing else refers to."""

    name: str
    wrap: Callable[[NDArray], Any] = field(repr=False)


NUMPY = Kind("numpy", lambda result: result)


@dataclass(slots=True, eq=False)  # never changed, but a frozen one takes 1 µs longer to make
class Input:
    """A checked input. Its data is C-contiguous, aligned and in native order; never write to it.

    The data is in `array`, or if that is `None`, comes from `produce`, which may block and so
    belongs in a worker thread. `borrows` says that `produce` reads memory that the caller is free
    to overwrite once its await has ended.
    """

    dtype: DType
    shape: tuple[int, ...]
    kind: Kind
    array: NDArray | None
    produce: Callable[[], NDArray]
    borrows: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@functools.lru_cache(maxsize=64)
def native(dtype: DType) -> DType:
    """`dtype` in this machine's byte order; `TypeError` if nuvec cannot carry it."""
    if not dtype.isnative:
        dtype = dtype.newbyteorder("=")
    return dtypes.named(dtypes.name_of(dtype))


def from_numpy(array: NDArray, kind: Kind) -> Input:
    """An alias of `array` if its layout will do, else a copy: now if small, later if large."""
    dtype, flags = native(array.dtype), array.flags
    if not (flags.c_contiguous and flags.aligned and array.dtype.isnative):
        if array.nbytes > thresholds.COPY_BYTES:
            return Input(dtype, array.shape, kind, None, functools.partial(packed, array), True)
        array = packed(array)
    return Input(dtype, array.shape, kind, array, array.view, False)


def packed(array: NDArray) -> NDArray:
    """`array` if it is C-contiguous, aligned and in native order, else a copy that is."""
    flags = array.flags
    if flags.c_contiguous and flags.aligned and array.dtype.isnative:
        return array
    dtype = native(array.dtype)
    if is_numpys_own(dtype):
        return array.astype(dtype, order="C")
    # The types of ml_dtypes copy faster, and swap without fail, as integers of their size.
    bits = np.dtype(f"u{dtype.itemsize}")
    source = array.view(bits if array.dtype.isnative else bits.newbyteorder())
    return source.astype(bits, order="C").view(dtype)


@functools.cache
def is_numpys_own(dtype: DType) -> bool:
    """False for the types that ml_dtypes adds, which other libraries cannot take from NumPy."""
    return dtype.type.__module__ == "numpy"
