"""MLX arrays, which may not have been computed yet.

Only the thread that built a graph can schedule it, but any thread can wait for it, and does so
without the GIL. So an array that is not computed is scheduled at the call, and waited for in a
worker. Scheduling itself waits once MLX's queue is full (about 50 operations on the CPU); nothing
outside MLX can move that wait to another thread.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from nuvec.arrays import dtypes
from nuvec.arrays.dtypes import DType, NDArray
from nuvec.arrays.inputs import Input, Kind, NoSuchDTypeError, from_numpy, packed


def take(array: Any) -> Input:
    mx, dtype, shape = sys.modules["mlx.core"], dtype_of(array.dtype), array.shape
    # A reference of our own, since `array += 1` would reuse memory that has no other.
    held = array.__copy__()
    try:
        is_computed = _readiness_test(mx)(held)
    except RuntimeError as error:
        return Input(dtype, shape, MLX, None, functools.partial(_raise, error), False)
    if is_computed:
        _schedule(mx, held)  # It refuses one that is being traced.
        if (memory := memoryview(held)).c_contiguous:
            return from_numpy(np.ndarray(shape, dtype, memory), MLX)
    # A new array, which shares the memory if it can. Two threads that wait on one crash MLX.
    held = mx.contiguous(held, stream=mx.cpu)
    _schedule(mx, held)

    def produce() -> NDArray:
        mx.eval(held)  # Raises what went wrong, which taking the buffer cannot.
        return packed(np.ndarray(shape, dtype, memoryview(held)))

    return Input(dtype, shape, MLX, None, produce, False)


def like(array: Any) -> tuple[DType, tuple[int, ...], Kind]:
    return dtype_of(array.dtype), array.shape, MLX


@functools.cache
def dtype_of(mlx_dtype: Any) -> DType:
    try:
        return dtypes.named(str(mlx_dtype).rpartition(".")[2])
    except ValueError:
        raise TypeError(f"nuvec cannot carry {mlx_dtype}. View the array as mx.uint8.") from None


@functools.cache
def _readiness_test(mx: Any) -> Callable[[Any], bool]:
    """Only MLX's C++ can tell whether an array is computed. Without that, none counts as such."""
    try:
        native = importlib.import_module("nuvec._mlx")
    except ImportError:
        return lambda array: False
    lacks = native.bind(mx.__file__.encode(errors="surrogateescape"))
    if lacks or not native.finds_array(mx.array(0), mx.array.__basicsize__):
        return lambda array: False
    return native.is_computed  # type: ignore[no-any-return]


def _schedule(mx: Any, array: Any) -> None:
    try:
        mx.async_eval(array)
    except ValueError as error:
        if "transformation" not in str(error):
            raise
        raise ValueError(
            "nuvec's calls cannot be traced, so they cannot take an array inside mx.grad, "
            "mx.compile or mx.vmap. Make the call outside the transformed function, on what that "
            "returns, or use mx.distributed inside it, which nuvec.mlx puts on nuvec."
        ) from None


def _raise(error: Exception) -> NoReturn:
    raise error


def _wrap(result: NDArray) -> Any:
    mx = sys.modules["mlx.core"]
    name = dtypes.name_of(result.dtype)
    mlx_dtype = getattr(mx, "bool_" if name == "bool" else name, None)
    if mlx_dtype is None:
        raise NoSuchDTypeError(f"MLX has no {name}; pass a NumPy array to receive it")
    # A copy. On Metal, mx.asarray would adopt the buffer, and free it in a stream's callback that
    # takes the GIL. That deadlocks with any call of MLX's that holds the GIL while it waits.
    return mx.array(result, mlx_dtype)  # Without a dtype, float64 would become float32.


MLX = Kind("mlx", _wrap)
