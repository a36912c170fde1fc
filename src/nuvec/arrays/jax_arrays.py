"""JAX's arrays, on any one device.

They never change, and JAX orders their copies and keeps the buffers for those itself. So they need
no `Staging`: a worker waits for an input, and a result is handed back with its upload under way.
"""

import functools
import sys
from typing import Any

import numpy as np

from nuvec.arrays.dtypes import DType, NDArray
from nuvec.arrays.inputs import Input, Kind, NoSuchDTypeError, native, packed


def take(array: Any) -> Input:
    dtype, shape, kind = like(array)
    if array.is_deleted():
        raise ValueError("the JAX array has been deleted, or donated to a function")
    # It borrows, since the caller may donate the array once the wait is over.
    return Input(dtype, shape, kind, None, lambda: packed(np.asarray(array)), borrows=True)


def like(array: Any) -> tuple[DType, tuple[int, ...], Kind]:
    if isinstance(array, sys.modules["jax"].core.Tracer):
        raise TypeError(
            "nuvec's calls cannot be traced, so they cannot take an array inside jax.jit, jax.grad "
            "or jax.vmap. Make the call outside the transformed function, on what that returns."
        )
    if len(devices := array.sharding.device_set) != 1:
        raise TypeError(
            f"the JAX array lies on {len(devices)} devices, and nuvec takes one that lies on one. "
            "Pass jax.device_put(x, device)."
        )
    if not isinstance(array.dtype, np.dtype):
        raise TypeError(f"nuvec cannot carry {array.dtype}. Pass jax.random.key_data(x).")
    return native(array.dtype), array.shape, _kind_on(*devices)


@functools.cache
def _kind_on(device: Any) -> Kind:
    return Kind("jax", functools.partial(_wrap, device))


def _wrap(device: Any, result: NDArray) -> Any:
    jax = sys.modules["jax"]
    if jax.dtypes.canonicalize_dtype(result.dtype) != result.dtype:
        raise NoSuchDTypeError(
            f"JAX would cut the {result.dtype} that came to 32 bits. Set jax_enable_x64, or pass a "
            "NumPy array to receive it."
        )
    return jax.device_put(result, device)
