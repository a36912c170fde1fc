"""A stand-in for a GPU, and CuPy's interface to it.

Each stream is a thread that does its work in order, but late, so streams overtake each other.
"""

import asyncio
import contextlib
import random
import threading
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np


def wait_for(future):
    assert asyncio._get_running_loop() is None, "the loop waits for the GPU"
    future.result(30)


class Gpu:
    def __init__(self):
        self.random, self.streams = random.Random(0), []
        self.pinned_now = self.pinned_most = self.uploads = 0
        self.on_copy = lambda is_upload: None  # called by whoever asks for a copy
        self.default = Stream(self)
        self._thread, self._lock = threading.local(), threading.RLock()

    @property
    def current(self):
        return getattr(self._thread, "stream", self.default)

    @contextlib.contextmanager
    def using(self, stream):
        before, self._thread.stream = self.current, stream
        try:
            yield
        finally:
            self._thread.stream = before

    def allocate(self, shape, dtype):
        """Work that is still queued writes to it, as when a library hands memory out again."""
        memory = np.empty(shape, dtype)
        self.current.submit(memory.reshape(-1).view(np.uint8).fill, 0x55)
        return memory

    def pin(self, size):
        memory = np.full(size, 0x66, np.uint8)
        self._count(size)
        weakref.finalize(memory, self._count, -size)
        return memory

    def copy(self, stream, target, source, is_upload):
        assert (target.dtype, target.shape) == (source.dtype, source.shape)
        self.on_copy(is_upload)
        self.uploads += is_upload
        return stream.submit(np.copyto, target, source)

    def close(self):
        for stream in self.streams:
            stream.close()

    def _count(self, size):
        with self._lock:
            self.pinned_now += size
            self.pinned_most = max(self.pinned_most, self.pinned_now)


class Stream:
    def __init__(self, gpu):
        self._gpu, self._thread, self._gates = gpu, ThreadPoolExecutor(1), []
        self._entered = threading.local()
        self.stream_id = len(gpu.streams)
        gpu.streams.append(self)

    def submit(self, work=int, *arguments):
        delay = self._gpu.random.choice([0, 0, 0, 0.0005])

        def run():
            time.sleep(delay)
            work(*arguments)

        return self._thread.submit(run)

    def stall(self):
        """Later work waits until the event that this gives is set."""
        self._gates.append(gate := threading.Event())
        self.submit(gate.wait)
        return gate

    def synchronize(self):
        wait_for(self.submit())

    def close(self):
        for gate in self._gates:
            gate.set()
        self._thread.shutdown()

    def __enter__(self):
        self._entered.use = self._gpu.using(self)
        self._entered.use.__enter__()

    def __exit__(self, *error):
        self._entered.use.__exit__(*error)


class Event:
    def __init__(self, **flags):
        self._done = None

    def record(self, stream):
        self._done = stream.submit()

    def synchronize(self):
        wait_for(self._done)


class Array:
    """`cupy.ndarray`. `memory` is the GPU's, which a test reads to see it as it is right now."""

    device = types.SimpleNamespace(id=0)

    def __init__(self, gpu, memory):
        self.gpu, self.memory = gpu, memory
        for name in ("dtype", "shape", "strides", "flags", "nbytes"):
            setattr(self, name, getattr(memory, name))
        whole = memory.base if isinstance(memory.base, np.ndarray) else memory
        block = types.SimpleNamespace(ptr=whole.ctypes.data)
        self.data = types.SimpleNamespace(ptr=memory.ctypes.data, mem=block)

    @classmethod
    def of(cls, gpu, values):
        """Its values arrive late, on the current stream."""
        array = cls(gpu, gpu.allocate(values.shape, values.dtype))
        gpu.current.submit(np.copyto, array.memory, values.copy())
        return array

    def reshape(self, shape):
        assert self.memory.flags.c_contiguous, "this would be a copy"
        return Array(self.gpu, self.memory.reshape(shape))

    def __getitem__(self, index):
        return Array(self.gpu, self.memory[index])

    def __setitem__(self, index, other):
        self.gpu.current.submit(np.copyto, self.memory[index], other.memory)

    def get(self, stream, out):
        wait_for(self.gpu.copy(stream, out, self.memory, False))

    def set(self, host):
        if not self.flags.c_contiguous:
            raise RuntimeError("Cannot set to non-contiguous array")
        self.gpu.copy(self.gpu.current, self.memory, host, True)


def cupy_on(gpu):
    cupy = types.ModuleType("cupy")
    cupy.ndarray = Array
    cupy.empty = lambda shape, dtype: Array(gpu, gpu.allocate(shape, dtype))
    cupy.cuda = types.SimpleNamespace(
        Device=contextlib.nullcontext,
        Stream=lambda non_blocking: Stream(gpu),
        Event=Event,
        get_current_stream=lambda: gpu.current,
        alloc_pinned_memory=gpu.pin,
    )
    return cupy
