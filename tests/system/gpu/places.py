"""Where a test's arrays lie: on a real device with `--device`, and otherwise on a stand-in."""

import contextlib
import importlib
import sys
import time
from functools import partial

import torch
import torch.distributed as dist

from nuvec.arrays import dtypes, torch_devices, torch_tensors
from tests.support import gpus

STAND_INS = ["stand-in-cuda", "stand-in-mps"]


class OnTorch:
    def __init__(self, device):
        self.device = torch.device(device, 0)

    def put(self, tensor):
        return tensor.to(self.device)

    def get(self, tensor):
        assert tensor.device == self.device
        return tensor.cpu()

    def late(self, tensor):
        """As `put`, but it gets its values only after work that takes a while."""
        result, x = self.put(-tensor), torch.ones(4096, 4096, device=self.device)
        for _ in range(8):
            x = x @ x / 4096
        return result.neg_()

    def another_stream(self):
        module = getattr(torch, self.device.type)  # MPS has streams from PyTorch 2.15.
        return (
            module.stream(module.Stream())
            if hasattr(module, "Stream")
            else contextlib.nullcontext()
        )

    def to_device(self, values):
        return self.put(torch_tensors.TORCH.wrap(values.copy()))

    def to_host(self, value):
        if isinstance(value, torch.Tensor):
            return torch_tensors.take(self.get(value)).produce().copy()
        return None


class OnStandIn(OnTorch):
    """Tensors in host memory that claim another device, and whose copies go through its streams."""

    def __init__(self, device, patch):
        super().__init__(device)
        self.gpu = gpu = gpus.Gpu()
        self.pinned_bytes = 0
        self._empty, self._class = torch.empty, _tensor_class(gpu, self.device)
        patch.setattr(torch, "empty", self._allocate)
        # Otherwise torch's collectives would treat them as plain tensors, for having a class.
        patch.setattr(dist.distributed_c10d, "has_torch_function", lambda _: False, raising=False)
        streams = {
            "Stream": lambda device=None, priority=0: gpus.Stream(gpu),
            "current_stream": lambda device=None: gpu.current,
            "stream": gpu.using,
        }
        for name, function in streams.items():
            patch.setattr(getattr(torch, device), name, function, raising=False)
        if device == "cuda":
            patch.setattr(torch.cuda, "device_count", lambda: 1)
            patch.setattr(torch.cuda, "Event", gpus.Event)
            patch.setattr(torch.cuda, "device", contextlib.nullcontext)

    def put(self, tensor):
        memory = torch.ones_like(tensor)
        self.gpu.current.submit(memory.data.copy_, tensor.clone())
        return memory.as_subclass(self._class)

    def get(self, tensor):
        """It waits for no stream."""
        assert tensor.device == self.device
        return tensor.as_subclass(torch.Tensor).clone()

    def late(self, tensor):
        self.gpu.current.submit(time.sleep, 0.05)
        return self.put(tensor)

    def _allocate(self, *shape, device=None, pin_memory=False, **rest):
        if device != self.device:
            memory = self._empty(*shape, device=device, **rest)
            self.pinned_bytes += pin_memory * memory.nbytes
            return memory
        memory = self._empty(*shape, **rest)
        self.gpu.current.submit(memory.data.view(-1).view(torch.uint8).fill_, 0x55)
        return memory.as_subclass(self._class)


def _tensor_class(gpu, where):
    class Elsewhere(torch.Tensor):
        is_cpu, device = False, where

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is torch.Tensor.resolve_conj and args[0].is_conj():
                gpu.current.synchronize()  # On a device, this is a kernel.
            if function is not torch.Tensor.copy_:
                return super().__torch_function__(function, types, args, kwargs)
            target, source = (each.as_subclass(torch.Tensor) for each in args)
            gpu.uploads += type(args[0]) is cls
            is_inference = torch.is_inference_mode_enabled()
            done = gpu.current.submit(torch.inference_mode(is_inference)(target.copy_), source)
            if where.type == "mps":  # On CUDA, a strided copy can outlast the call.
                gpus.wait_for(done)
            return args[0]

    return Elsewhere


class OnCuPy:
    def __init__(self):
        cupy = importlib.import_module("cupy")
        self.to_device = partial(cupy.array, order="C")

    def to_host(self, value):
        return value.get() if isinstance(value, sys.modules["cupy"].ndarray) else None


@contextlib.contextmanager
def place_named(name, patch):
    if name not in STAND_INS:
        yield OnCuPy() if name == "cupy" else OnTorch(name)
        return
    place = OnStandIn(name.removeprefix("stand-in-"), patch)
    yield place
    place.gpu.close()
    torch_devices.device_at.cache_clear()


def can_hold(name, dtype):
    lacking = {"mps": ["float64", "complex128"], "cupy": ["bfloat16"]}.get(name, [])
    return dtype.name in dtypes.ELEMENTS and dtype.name not in lacking
