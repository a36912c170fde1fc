"""Arrays of NumPy, PyTorch, MLX, CuPy and JAX in; plain NumPy arrays out, and back again.

Whoever holds an array has imported its library already. So only `as_kind_named` imports one,
for an array that a peer has sent.

An *alias* is a NumPy array over the memory of another array, from whichever library.

conversion.py, serialization.py   objects to plain values, and those to bytes and back
records.py                        what is in a container, a dataclass and the like
trees.py, leaves.py               a tree's containers; its arrays, checked as an input or as `out`
layout.py, overlap.py             where each leaf travels; which leaves share memory
outlines.py                       where two trees differ
packing.py                        many arrays into one buffer
devices.py                        arrays on a GPU, for torch_devices.py and cupy_arrays.py
"""

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from nuvec.arrays import (
    cupy_arrays,
    devices,
    dtypes,
    jax_arrays,
    mlx_arrays,
    torch_devices,
    torch_tensors,
)
from nuvec.arrays.devices import Device
from nuvec.arrays.dtypes import DType, NDArray
from nuvec.arrays.inputs import NUMPY, Input, Kind, from_numpy, native

__all__ = [
    "NUMPY",
    "Input",
    "Kind",
    "alias_of",
    "as_kind_named",
    "device_of",
    "dtype_of",
    "is_array",
    "is_on_device",
    "like",
    "take",
    "take_out",
]

_LIBRARIES = {
    "numpy": ("numpy", NUMPY),
    "torch": ("torch", torch_tensors.TORCH),
    "mlx": ("mlx.core", mlx_arrays.MLX),
}


def take(x: Any) -> Input:
    """`x` as an input to a call, without blocking; `TypeError` if nuvec cannot carry it."""
    library = _library_of(type(x))
    if library is np:
        return from_numpy(x if type(x) is np.ndarray else _plain(x), NUMPY)
    if device := device_of(x):
        return devices.staging().take(device, x)
    if library:
        return library.take(x)  # type: ignore[no-any-return]
    if isinstance(x, Input):
        return x
    raise _not_an_array(x)


def like(x: Any) -> tuple[DType, tuple[int, ...], Kind]:
    """The dtype, shape and kind that `take(x)` would have, with nothing copied or computed."""
    library = _library_of(type(x))
    if library is np:
        return native(_plain(x).dtype), x.shape, NUMPY
    if device := device_of(x):
        return devices.staging().like(device, x)
    if library:
        return library.like(x)  # type: ignore[no-any-return]
    if isinstance(x, Input):
        return x.dtype, x.shape, x.kind
    raise _not_an_array(x)


def is_array(x: object) -> bool:
    return _library_of(type(x)) is not None


def is_on_device(x: object) -> bool:
    return _library_of(type(x)) is jax_arrays or device_of(x) is not None


def device_of(x: Any) -> Device | None:
    """The device from which an array has to be staged, if any."""
    library = _library_of(type(x))
    if library is torch_tensors:
        return None if x.is_cpu else torch_devices.device_at(x.device)
    return cupy_arrays.device_at(x.device.id) if library is cupy_arrays else None


def alias_of(x: Any) -> NDArray | None:
    """The memory of an array that `like` accepts, as it lies. `None` if the values need work.

    For one that is staged it is the mirror, which does not have the values.
    """
    library = _library_of(type(x))
    if library is np:
        return _plain(x)
    if device := device_of(x):
        return devices.staging().mirror_of(device, x)
    return torch_tensors.alias_of(x) if library is torch_tensors else None


def as_kind_named(name: str, array: NDArray) -> Any:
    """It stays NumPy's if that library is missing here, or lacks the dtype."""
    if name not in _LIBRARIES:
        raise ValueError(f"unknown array library {name[:80]!r}")
    module, kind = _LIBRARIES[name]
    try:
        importlib.import_module(module)
        return kind.wrap(array)
    except (ImportError, TypeError):
        return array


def dtype_of(spec: object) -> DType:
    """The native-order dtype that `spec` names in NumPy, PyTorch or MLX."""
    if _is(type(spec), "torch", "dtype"):
        return torch_tensors.dtype_of(spec)
    if _is(type(spec), "mlx.core", "Dtype"):
        return mlx_arrays.dtype_of(spec)
    # NumPy takes None for float64, which no caller means.
    dtype = None if spec is None else dtypes.parsed(spec)
    if dtype is None:
        raise TypeError(f'{spec!r} is not a dtype; pass one such as np.float32 or "bfloat16"')
    return native(dtype)


def take_out(out: object, dtype: DType, shape: tuple[int, ...]) -> NDArray:
    """An alias of `out` to write a result into, in whatever layout and byte order `out` has."""
    device = None
    if isinstance(out, np.ndarray):
        alias = _plain(out)
    elif device := device_of(out):
        alias = devices.staging().take_out(device, out)
    elif _library_of(type(out)) is torch_tensors:
        alias = torch_tensors.writable_alias(out)
    elif _library_of(type(out)) is jax_arrays:
        raise TypeError("out cannot be a JAX array, which never changes. Use the result.")
    elif _library_of(type(out)) is mlx_arrays:
        raise TypeError(
            "out cannot be an MLX array, since its copies share its memory. "
            "Leave out= off and use the result."
        )
    else:
        raise TypeError(
            f"out must be a NumPy array, a tensor or a CuPy array, not {type(out).__name__}"
        )
    if alias.dtype != dtype and (alias.dtype.isnative or alias.dtype.newbyteorder() != dtype):
        raise TypeError(f"out has dtype {alias.dtype}, but the result has dtype {dtype}")
    if alias.shape != tuple(shape):
        raise ValueError(f"out has shape {alias.shape}, but the result has shape {tuple(shape)}")
    if _may_overlap_itself(devices.shadow_of(device, out) if device else alias):
        raise ValueError(
            "out has elements that overlap in memory, as after broadcasting or expand(). "
            "Pass a copy of it."
        )
    if not alias.flags.writeable:
        raise ValueError("out is read-only. Pass a writable array, or leave out= off.")
    if not (device or isinstance(out, np.ndarray)):
        torch_tensors.mark_written(out)
    return alias


def _find_library(kind: type) -> ModuleType | None:
    """NumPy, or the module here that takes arrays of that class."""
    if issubclass(kind, np.ndarray | np.generic):
        return np
    if _is(kind, "torch", "Tensor"):
        return torch_tensors
    if _is(kind, "cupy", "ndarray"):
        return cupy_arrays
    if _is(kind, "jax", "Array") or _is(kind, "jax.core", "Tracer"):
        return jax_arrays
    return mlx_arrays if _is(kind, "mlx.core", "array") else None


_library_of: Callable[[type], ModuleType | None] = functools.lru_cache(256)(_find_library)


def _is(kind: type, module_name: str, class_name: str) -> bool:
    module: ModuleType | None = sys.modules.get(module_name)
    # The class is missing while another thread is still importing the module.
    cls = getattr(module, class_name, None)
    return isinstance(cls, type) and issubclass(kind, cls)


def _plain(x: NDArray | np.generic) -> NDArray:
    if type(x) is not np.ndarray and _is(type(x), "numpy.ma", "MaskedArray"):
        raise TypeError("a masked array would lose its mask. Pass x.filled(value) or x.data.")
    return np.asarray(x)


def _not_an_array(x: object) -> TypeError:
    return TypeError(
        f"expected an array of NumPy, PyTorch, MLX, CuPy or JAX, not {type(x).__name__}. "
        "Convert it with np.asarray(x, dtype=...), so that every rank has the same dtype."
    )


def _may_overlap_itself(array: NDArray) -> bool:
    """False for whatever slicing and transposing can make; only hand-made strides are in doubt."""
    if array.flags.forc:
        return False
    span = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < span:
            return True
        span += stride * (length - 1)
    return False
