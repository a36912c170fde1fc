"""PyTorch CPU tensors, which share their memory with NumPy in both directions."""

import functools
import sys
from typing import Any

import numpy as np

from nuvec.arrays import dtypes
from nuvec.arrays.dtypes import DType, NDArray
from nuvec.arrays.inputs import Input, Kind, from_numpy, is_numpys_own, packed
from nuvec.config import thresholds


def take(tensor: Any) -> Input:
    dtype, shape, _ = like(tensor)
    if not (tensor.is_conj() or tensor.is_neg()):
        return from_numpy(_view(tensor, dtype), TORCH)

    def resolved() -> NDArray:
        return _view(tensor.resolve_conj().resolve_neg(), dtype)

    if tensor.nbytes <= thresholds.COPY_BYTES:
        return from_numpy(resolved(), TORCH)
    return Input(dtype, shape, TORCH, None, lambda: packed(resolved()), borrows=True)


def like(tensor: Any) -> tuple[DType, tuple[int, ...], Kind]:
    if not tensor.is_cpu:
        raise TypeError(
            f"the tensor is on the {tensor.device} device, and nuvec takes only CPU tensors. "
            "Pass tensor.cpu(), and move the result back."
        )
    if tensor.is_nested:
        raise TypeError("a nested tensor has no one shape. Pass its parts, from tensor.unbind().")
    if tensor.layout != sys.modules["torch"].strided:
        raise TypeError(f"the tensor has the layout {tensor.layout}. Pass tensor.to_dense().")
    if tensor.requires_grad:
        raise TypeError(
            "the tensor requires a gradient, and none flows through nuvec. Pass tensor.detach()."
        )
    return dtype_of(tensor.dtype), tuple(tensor.shape), TORCH


def view_of(tensor: Any) -> NDArray | None:
    return None if tensor.is_conj() or tensor.is_neg() else _view(tensor, dtype_of(tensor.dtype))


def mark_written(tensor: Any) -> None:
    """Tell autograd, which then refuses to use the values that it had saved."""
    if not tensor.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(tensor)


def writable_view(tensor: Any) -> NDArray:
    dtype, _, _ = like(tensor)
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError(
            "out is a conjugated or negated view of another tensor. "
            "Pass out.resolve_conj().resolve_neg()."
        )
    return _view(tensor, dtype)


@functools.cache
def dtype_of(torch_dtype: Any) -> DType:
    try:
        return dtypes.named(str(torch_dtype).removeprefix("torch."))
    except ValueError:
        raise TypeError(
            f"nuvec cannot carry {torch_dtype}. Convert the tensor, or view it as torch.uint8."
        ) from None


class _Memory:
    """Shows NumPy a tensor's memory. `tensor.numpy()` would forbid resizing it, for ever."""

    __slots__ = ("__array_interface__", "storage")

    def __init__(self, tensor: Any, itemsize: int) -> None:
        self.storage, start = tensor.untyped_storage(), tensor.data_ptr()
        shape, strides, extent = tuple(tensor.shape), None, tensor.nbytes
        if not tensor.is_contiguous():
            strides = tuple(stride * itemsize for stride in tensor.stride())
            extent = itemsize + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        if not start or tensor.storage_offset() * itemsize + extent > self.storage.nbytes():
            raise RuntimeError("its storage has been freed, or is smaller than its shape")
        self.__array_interface__ = {
            "version": 3,
            "data": (start, False),
            "typestr": f"|V{itemsize}",
            "shape": shape,
            "strides": strides,
        }


def _view(tensor: Any, dtype: DType) -> NDArray:
    try:
        if type(tensor).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__:
            raise RuntimeError("its class handles its own operations")
        if not tensor.numel():
            return np.empty(tuple(tensor.shape), dtype)
        return np.asarray(_Memory(tensor, dtype.itemsize)).view(dtype)
    except RuntimeError as error:
        raise TypeError(
            f"this {type(tensor).__name__} has no memory of its own to read ({error}). "
            "Pass a plain tensor."
        ) from None


def _wrap(result: NDArray) -> Any:
    torch = sys.modules["torch"]
    torch_dtype = _torch_dtype(dtypes.name_of(result.dtype))
    if not result.flags.writeable:  # PyTorch has no read-only tensors.
        result = result.copy()
    if is_numpys_own(result.dtype):
        return torch.from_numpy(result)
    return torch.from_numpy(result.view(f"i{result.itemsize}")).view(torch_dtype)


def _torch_dtype(name: str) -> Any:
    try:
        return getattr(sys.modules["torch"], name)
    except AttributeError:
        raise TypeError(f"PyTorch has no {name}; pass a NumPy array to receive it") from None


TORCH = Kind("torch", _wrap)
