"""MLX arrays, which may not have been computed yet.

Only the thread that built a graph can schedule it, but any thread can wait for it, and does so
without the GIL. MLX has no way to ask whether an array is ready, so the wait is always deferred.
Scheduling itself waits once MLX's queue is full (about 50 operations on the CPU); nothing outside
MLX can move that wait to another thread.
"""

import functools
import sys
from typing import Any

import numpy as np

from nuvec.arrays import dtypes
from nuvec.arrays.dtypes import DType, NDArray
from nuvec.arrays.inputs import Input, Kind, packed


def take(array: Any) -> Input:
    mx = sys.modules["mlx.core"]
    dtype, shape, _ = like(array)
    if array.dtype == mx.bfloat16:  # NumPy cannot read it from a buffer.
        array = array.view(mx.uint16, stream=mx.cpu)
    # An array of our own, which shares the memory if it can. Two threads that wait on the same
    # array crash MLX, and `array += 1` would reuse memory that no other array refers to.
    held = mx.contiguous(array, stream=mx.cpu)
    try:
        mx.async_eval(held)
    except ValueError as error:
        if "transformation" not in str(error):
            raise
        raise ValueError(
            "nuvec's calls cannot be traced, so they cannot take an array inside mx.grad, "
            "mx.compile or mx.vmap. Make the call outside the transformed function, on what that "
            "returns, or use mx.distributed inside it, which nuvec.mlx puts on nuvec."
        ) from None

    def produce() -> NDArray:
        mx.eval(held)  # Raises what went wrong, which taking the buffer cannot.
        return packed(np.asarray(memoryview(held))).view(dtype)

    return Input(dtype, shape, MLX, None, produce, borrows=False)


def like(array: Any) -> tuple[DType, tuple[int, ...], Kind]:
    return dtype_of(array.dtype), tuple(array.shape), MLX


@functools.cache
def dtype_of(mlx_dtype: Any) -> DType:
    try:
        return dtypes.named(str(mlx_dtype).rpartition(".")[2])
    except ValueError:
        raise TypeError(f"nuvec cannot carry {mlx_dtype}. View the array as mx.uint8.") from None


def _wrap(result: NDArray) -> Any:
    mx = sys.modules["mlx.core"]
    name = dtypes.name_of(result.dtype)
    mlx_dtype = getattr(mx, "bool_" if name == "bool" else name, None)
    if mlx_dtype is None:
        raise TypeError(f"MLX has no {name}; pass a NumPy array to receive it")
    # A copy. On Metal, mx.asarray would adopt the buffer, and free it in a stream's callback that
    # takes the GIL. That deadlocks with any call of MLX's that holds the GIL while it waits.
    return mx.array(result, dtype=mlx_dtype)  # Without a dtype, float64 would become float32.


MLX = Kind("mlx", _wrap)
