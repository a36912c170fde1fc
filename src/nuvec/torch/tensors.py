"""A tensor's elements as a flat NumPy array, which shares its memory where it can.

Calls are flat because ranks need not agree on shapes under gloo. As there, writing a result does
not count as a change for autograd.

A tensor on a GPU is copied whole, by the thread that makes the call and by the one that ends it.
One that is `among` several in a list has only its share of what a call may pin.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from nuvec.arrays import devices, torch_devices
from nuvec.arrays.dtypes import DType, NDArray
from nuvec.arrays.inputs import packed
from nuvec.arrays.torch_tensors import dtype_of, memory_of
from nuvec.config import thresholds
from nuvec.torch.errors import left_out

Tensor: TypeAlias = Any

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_STRIDED = torch.strided


def read(tensor: Tensor, among: int = 1) -> NDArray:
    """The elements in order, to be read only."""
    return writable(tensor, True, among)[0]


def read_each(tensors: Sequence[Tensor]) -> list[NDArray]:
    return [read(tensor, len(tensors)) for tensor in tensors]


def writable(
    tensor: Tensor, keep: bool = False, among: int = 1
) -> tuple[NDArray, Callable[[Any], None] | None]:
    """An array to write to, and if that is a copy, what to call afterwards, with any argument.

    With `keep`, a copy starts with the tensor's values.
    """
    tensor = _dense(tensor)
    if not tensor.is_cpu:
        return _staged(tensor.data, keep, among)
    if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return _alias(tensor), None
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    if keep:
        _copy(copy, tensor)
    return _alias(copy), lambda _: _copy(tensor, copy)


def flat_on_device(tensor: Tensor) -> Tensor | None:
    """If it is contiguous on a GPU, an alias that nuvec's own calls can stage in the background."""
    if not isinstance(tensor, torch.Tensor) or tensor.is_cpu:
        return None
    tensor = _dense(tensor)
    return _device_of(tensor).flat(tensor)


def dtype_for(tensor: Tensor) -> DType:
    try:
        return dtype_of(tensor.dtype)
    except TypeError:
        raise left_out(f"{tensor.dtype}. View the tensor as torch.uint8") from None


def _staged(tensor: Tensor, keep: bool, among: int) -> tuple[NDArray, Callable[[Any], None]]:
    device, dtype = _device_of(tensor), dtype_for(tensor)
    ready, distinct = device.mark(), _distinct(tensor)
    may_pin = among * tensor.nbytes <= thresholds.PINNED_BYTES
    if keep:
        host = devices.downloaded(device, ready, tensor, may_pin)
    else:
        host = devices.host_buffer(device, dtype, tuple(tensor.shape), may_pin)

    def write_back(_: object) -> None:
        devices.Upload(device, ready, packed(host[distinct]), tensor[distinct]).run()

    return host.reshape(-1), write_back


def _device_of(tensor: Tensor) -> devices.Device:
    try:
        return torch_devices.device_at(tensor.device)
    except TypeError:
        raise left_out(f"{tensor.device.type} tensors, only CPU, CUDA and MPS ones") from None


def _distinct(tensor: Tensor) -> tuple[Any, ...]:
    """An index for each element once. `copy_` refuses an expanded tensor, as a sum's gradient."""
    return *(slice(None) if stride else slice(1) for stride in tensor.stride()), ...


def _copy(target: Tensor, source: Tensor) -> None:
    # The thread that ends a call may be in another mode than the one that made the tensor.
    with torch.inference_mode():
        distinct = _distinct(target)
        target.data[distinct].copy_(source[distinct])


def _dense(tensor: Tensor) -> Tensor:
    if type(tensor) not in _PLAIN:
        tensor = _unwrapped(tensor)
    if tensor.layout is not _STRIDED or tensor.is_nested or tensor.is_quantized:
        raise left_out("sparse, nested or quantized tensors, only dense ones")
    return tensor


def _unwrapped(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    if hasattr(tensor, "trigger_wait"):  # the result of a functional collective
        tensor = tensor.trigger_wait()
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise left_out(f"a {type(tensor).__name__}, which has no memory of its own")
    return tensor


def _alias(tensor: Tensor) -> NDArray:
    return memory_of(tensor, dtype_for(tensor), (tensor.numel(),))
