"""PyTorch CPU tensors, which share their memory with NumPy in both directions."""

import ctypes
import functools
import sys
from typing import Any

import numpy as np

from nuvec.arrays import dtypes
from nuvec.arrays.dtypes import DType, NDArray
from nuvec.arrays.inputs import Input, Kind, NoSuchDTypeError, from_numpy, is_numpys_own, packed
from nuvec.config import thresholds


def take(tensor: Any) -> Input:
    dtype, shape, _ = like(tensor)
    if not (tensor.is_conj() or tensor.is_neg()):
        return from_numpy(_alias(tensor, dtype, shape), TORCH)

    def resolved() -> NDArray:
        return _alias(tensor.resolve_conj().resolve_neg(), dtype, shape)

    if tensor.nbytes <= thresholds.COPY_BYTES:
        return from_numpy(resolved(), TORCH)
    return Input(dtype, shape, TORCH, None, lambda: packed(resolved()), borrows=True)


def like(tensor: Any) -> tuple[DType, tuple[int, ...], Kind]:
    if tensor.is_nested:
        raise TypeError("a nested tensor has no one shape. Pass its parts, from tensor.unbind().")
    if tensor.layout is not sys.modules["torch"].strided:
        raise TypeError(f"the tensor has the layout {tensor.layout}. Pass tensor.to_dense().")
    if tensor.requires_grad:
        raise TypeError(
            "the tensor requires a gradient, and none flows through nuvec. Pass tensor.detach()."
        )
    return dtype_of(tensor.dtype), tuple(tensor.shape), TORCH


def alias_of(tensor: Any) -> NDArray | None:
    if tensor.is_conj() or tensor.is_neg():
        return None
    return _alias(tensor, dtype_of(tensor.dtype), tensor.shape)


def mark_written(tensor: Any) -> None:
    """Tell autograd, which then refuses to use the values that it had saved."""
    if not tensor.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(tensor)


def writable_alias(tensor: Any) -> NDArray:
    dtype, shape, _ = like(tensor)
    check_writable(tensor)
    return _alias(tensor, dtype, shape)


def lend_for_writing(tensor: Any, source: object) -> bool:
    """Whether what `take` gave is the tensor's own memory. If so, it may now be written."""
    memory = getattr(source, "base", None)
    if type(memory) is not _Memory or ctypes.addressof(memory) != tensor.data_ptr():
        return False
    mark_written(tensor)
    return True


def check_writable(tensor: Any) -> None:
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError(
            "out is a conjugated or negated view of another tensor. "
            "Pass out.resolve_conj().resolve_neg()."
        )


@functools.cache
def dtype_of(element: Any) -> DType:
    try:
        return dtypes.named(str(element).removeprefix("torch."))
    except ValueError:
        raise TypeError(
            f"nuvec cannot carry {element}. Convert the tensor, or view it as torch.uint8."
        ) from None


class _Memory(ctypes.c_char * (1 << 48)):  # type: ignore[misc]
    """Shows NumPy the memory from an address on.

    `tensor.numpy()` would forbid resizing the storage for ever, and FSDP resizes it.
    """

    __slots__ = ("storage",)


def memory_of(
    tensor: Any, dtype: DType, shape: tuple[int, ...], strides: list[int] | None = None
) -> NDArray:
    """An alias that keeps the storage alive. `RuntimeError` if that is too small."""
    if 0 in shape:
        return np.empty(shape, dtype)
    storage, start, itemsize = tensor.untyped_storage(), tensor.data_ptr(), dtype.itemsize
    extent = tensor.nbytes
    if strides:
        extent = itemsize + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    if not start or tensor.storage_offset() * itemsize + extent > storage.nbytes():
        raise RuntimeError("the tensor's storage has been freed, or is smaller than its shape")
    memory = _Memory.from_address(start)
    memory.storage = storage
    return np.ndarray(shape, dtype, memory, 0, strides)


def _alias(tensor: Any, dtype: DType, shape: tuple[int, ...]) -> NDArray:
    check_has_memory(tensor)
    try:
        if tensor.is_contiguous():
            return memory_of(tensor, dtype, shape)
        return memory_of(
            tensor, dtype, shape, [stride * dtype.itemsize for stride in tensor.stride()]
        )
    except RuntimeError as error:
        raise _no_memory(tensor, error) from None


def check_has_memory(tensor: Any) -> None:
    if type(tensor).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__:
        raise _no_memory(tensor, "its class handles its own operations")


def _no_memory(tensor: Any, reason: object) -> TypeError:
    return TypeError(
        f"this {type(tensor).__name__} has no memory of its own to read ({reason}). "
        "Pass a plain tensor."
    )


def _wrap(result: NDArray) -> Any:
    # PyTorch has no read-only tensors.
    return _adopter(result.dtype)(result if result.flags.writeable else result.copy())


def torch_dtype(dtype: DType) -> Any:
    torch, name = sys.modules["torch"], dtypes.name_of(dtype)
    if not hasattr(torch, name):
        raise NoSuchDTypeError(f"PyTorch has no {name}; pass a NumPy array to receive it")
    return getattr(torch, name)


@functools.cache
def _adopter(dtype: DType) -> Any:
    torch, element = sys.modules["torch"], torch_dtype(dtype)
    if is_numpys_own(dtype):
        return torch.from_numpy
    bits = np.dtype(f"i{dtype.itemsize}")
    return lambda result: torch.from_numpy(result.view(bits)).view(element)


TORCH = Kind("torch", _wrap)
