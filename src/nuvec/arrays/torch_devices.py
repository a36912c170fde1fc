"""PyTorch's tensors on CUDA and MPS."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from nuvec.arrays import torch_tensors
from nuvec.arrays.devices import Device, Position, Ready, Shape
from nuvec.arrays.dtypes import DType, NDArray
from nuvec.arrays.torch_tensors import TORCH


@functools.cache
def device_at(where: Any) -> Device:
    """`where` is a `torch.device`. `TypeError` if nuvec cannot stage from there."""
    if where.type not in _DEVICES:
        raise TypeError(
            f"the tensor is on the {where} device, and nuvec takes those on cpu, cuda and mps. "
            "Pass tensor.cpu(), and move the result back."
        )
    return _DEVICES[where.type](where)


class _Torch(Device):
    library = "torch"

    def __init__(self, where: Any) -> None:
        self._torch, self._where = sys.modules["torch"], where

    def describe(self, array: Any) -> tuple[DType, Shape]:
        dtype, shape, _ = torch_tensors.like(array)
        torch_tensors.check_has_memory(array)
        if array.numel() and not array.untyped_storage().nbytes():  # as FSDP leaves one
            raise TypeError("the tensor's storage has been freed")
        return dtype, shape

    def position_of(self, array: Any) -> Position:
        width = array.itemsize
        strides = tuple(stride * width for stride in array.stride())
        storage, signs = array.untyped_storage().data_ptr(), (array.is_conj(), array.is_neg())
        return Position(storage, array.storage_offset() * width, strides, signs)

    def flat(self, array: Any) -> Any | None:
        is_plain = array.is_contiguous() and not (array.is_conj() or array.is_neg())
        return array.data.view(-1) if is_plain else None

    def empty(self, dtype: DType, shape: Shape) -> Any:
        return self._torch.empty(shape, dtype=torch_tensors.torch_dtype(dtype), device=self._where)

    def will_write(self, array: Any) -> None:
        torch_tensors.check_writable(array)
        torch_tensors.mark_written(array)

    def download(self, array: Any, host: NDArray) -> None:
        with self._copying(is_upload=False):
            TORCH.wrap(host).copy_(array.resolve_conj().resolve_neg())

    def upload(self, host: NDArray, array: Any) -> None:
        with self._copying(is_upload=True):
            array.data.copy_(TORCH.wrap(host))

    def _copying(self, is_upload: bool) -> contextlib.AbstractContextManager[Any]:
        # The tensor may have been made in this mode, and is then written only in it.
        return self._torch.inference_mode()  # type: ignore[no-any-return]


class _Mps(_Torch):
    """Copies go on the default stream, which before 2.15 is the only one. Nothing needs pinning."""

    def mark(self) -> Ready:
        mps = self._torch.mps
        if hasattr(mps, "current_stream") and (stream := mps.current_stream()).stream_id:
            return functools.partial(self._drain, stream)
        return lambda: None

    def _drain(self, stream: Any) -> None:
        # A copy takes the stream's lock. `synchronize` does not, so no other thread may call it.
        host = np.empty(1, np.float32)
        with self._torch.mps.stream(stream):
            self.download(self.empty(host.dtype, host.shape), host)

    def pinned(self, dtype: DType, shape: Shape) -> NDArray:
        return np.empty(shape, dtype)


class _Cuda(_Torch):
    def __init__(self, where: Any) -> None:
        super().__init__(where)
        # One for each direction. Streams come from pools, and programs seldom draw on this one.
        self._streams = [self._torch.cuda.Stream(where, priority=-1) for _ in range(2)]

    def mark(self) -> Ready:
        event = self._torch.cuda.Event(blocking=True)  # Otherwise its waiter spins.
        event.record(self._torch.cuda.current_stream(self._where))
        return event.synchronize  # type: ignore[no-any-return]

    def pinned(self, dtype: DType, shape: Shape) -> NDArray:
        torch, element = self._torch, torch_tensors.torch_dtype(dtype)
        with torch.cuda.device(self._where):
            tensor = torch.empty(shape, dtype=element, device="cpu", pin_memory=True)
        return torch_tensors.memory_of(tensor, dtype, shape)

    @contextlib.contextmanager
    def _copying(self, is_upload: bool) -> Iterator[None]:
        cuda, stream = self._torch.cuda, self._streams[is_upload]
        # A new thread starts on GPU 0, and switching streams from there would make a context on it.
        with super()._copying(is_upload), cuda.device(self._where), cuda.stream(stream):
            try:
                yield
            finally:
                stream.synchronize()  # A copy to a strided tensor ends with a kernel.


_DEVICES = {"cuda": _Cuda, "mps": _Mps}
