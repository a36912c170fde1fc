"""CuPy's arrays."""

import functools
import math
import sys
from typing import Any

import numpy as np

from nuvec.arrays.devices import Device, Position, Ready, Shape
from nuvec.arrays.dtypes import DType, NDArray
from nuvec.arrays.inputs import native


@functools.cache
def device_at(number: int) -> Device:
    return _CuPy(number)


class _CuPy(Device):
    library = "cupy"

    def __init__(self, number: int) -> None:
        self._cupy = cupy = sys.modules["cupy"]
        # Threads cannot share one `Device` as a context, since it remembers what to go back to.
        self._selected = functools.partial(cupy.cuda.Device, number)
        with self._selected():
            self._down, self._up = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))

    def describe(self, array: Any) -> tuple[DType, Shape]:
        if not array.dtype.isnative:
            raise TypeError(f"a CuPy array must be in native byte order, not {array.dtype.str}")
        return native(array.dtype), array.shape

    def position_of(self, array: Any) -> Position:
        return Position(array.data.mem.ptr, array.data.ptr - array.data.mem.ptr, array.strides)

    def flat(self, array: Any) -> Any | None:
        return array.reshape(-1) if array.flags.c_contiguous else None

    def empty(self, dtype: DType, shape: Shape) -> Any:
        with self._selected():
            return self._cupy.empty(shape, dtype)

    def mark(self) -> Ready:
        cuda = self._cupy.cuda
        with self._selected():
            event = cuda.Event(block=True, disable_timing=True)
            event.record(cuda.get_current_stream())
        return event.synchronize  # type: ignore[no-any-return]

    def pinned(self, dtype: DType, shape: Shape) -> NDArray:
        with self._selected():
            memory = self._cupy.cuda.alloc_pinned_memory(math.prod(shape) * dtype.itemsize)
        return np.ndarray(shape, dtype, memory)

    def download(self, array: Any, host: NDArray) -> None:
        with self._selected():
            array.get(self._down, out=host)
            self._down.synchronize()

    def upload(self, host: NDArray, array: Any) -> None:
        with self._selected(), self._up:
            # `set` takes only a contiguous array.
            packed = array if array.flags.c_contiguous else self._cupy.empty(host.shape, host.dtype)
            try:
                packed.set(host)
                if packed is not array:
                    array[...] = packed
            finally:
                self._up.synchronize()
