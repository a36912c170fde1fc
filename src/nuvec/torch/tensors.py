"""A tensor's elements as a flat NumPy array, which shares its memory where it can.

Calls are flat because ranks need not agree on shapes under gloo. As there, writing a result does
not count as a change for autograd.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from nuvec.arrays.dtypes import NDArray
from nuvec.arrays.torch_tensors import dtype_of, memory_of
from nuvec.torch.errors import left_out

Tensor: TypeAlias = Any

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_STRIDED = torch.strided


def read(tensor: Tensor) -> NDArray:
    """The elements in order, to be read only."""
    return writable(tensor, keep=True)[0]


def writable(tensor: Tensor, keep: bool = False) -> tuple[NDArray, Callable[[Any], None] | None]:
    """An array to write to, and if that is a copy, what to call afterwards, with any argument.

    With `keep`, a copy starts with the tensor's values.
    """
    if type(tensor) not in _PLAIN:
        tensor = _unwrapped(tensor)
    if not tensor.is_cpu:
        raise left_out(f"{tensor.device.type} tensors, only CPU ones")
    if tensor.layout is not _STRIDED or tensor.is_nested or tensor.is_quantized:
        raise left_out("sparse, nested or quantized tensors, only dense ones")
    if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return _alias(tensor), None
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    if keep:
        _copy(copy, tensor)
    return _alias(copy), lambda _: _copy(tensor, copy)


def _copy(target: Tensor, source: Tensor) -> None:
    # The thread that ends a call may be in another mode than the one that made the tensor.
    with torch.inference_mode():
        target = target.data
        # `copy_` refuses an expanded tensor, such as the gradient of a sum.
        for dim, (size, stride) in enumerate(zip(target.shape, target.stride(), strict=True)):
            if size > 1 and not stride:
                target, source = target.narrow(dim, 0, 1), source.narrow(dim, 0, 1)
        target.copy_(source)


def _unwrapped(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    if hasattr(tensor, "trigger_wait"):  # the result of a functional collective
        tensor = tensor.trigger_wait()
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise left_out(f"a {type(tensor).__name__}, which has no memory of its own")
    return tensor


def _alias(tensor: Tensor) -> NDArray:
    try:
        dtype = dtype_of(tensor.dtype)
    except TypeError:
        raise left_out(f"{tensor.dtype}. View the tensor as torch.uint8") from None
    return memory_of(tensor, dtype, (tensor.numel(),))
