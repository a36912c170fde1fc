"""Arrays in a GPU's memory, which a call *stages*: it copies them to the host and its result back.

Checking such an array raises `OnDevice`, so that calls on the host pay nothing for devices. The
call is then prepared again inside a `Staging`, where an array on a device looks like any other:

an input       is downloaded by a worker, while the call holds its place
an `out`       has a *mirror* on the host, which the call fills
a new result   is allocated on the device

The last two are left as uploads, for the end of the wait. Every copy begins only after the work
that was queued when its array was met, and has ended before the wait does. So the caller's streams
never have to wait for one.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.lib.stride_tricks import as_strided

from nuvec.arrays import overlap
from nuvec.arrays.dtypes import DType, NDArray
from nuvec.arrays.inputs import Input, Kind
from nuvec.config import thresholds

T = TypeVar("T")
Shape: TypeAlias = tuple[int, ...]
Ready: TypeAlias = Callable[[], object]  # blocks until some work on a device has ended

_ORIGIN = np.empty(1, np.uint8)


class OnDevice(TypeError):
    pass


class Position(NamedTuple):
    """Where an array's elements lie, in bytes."""

    storage: Hashable
    offset: int
    strides: tuple[int, ...]
    signs: Hashable = None  # whatever else changes their values, such as a pending conjugation


class Device(ABC):
    """One GPU, as one library sees it. Only `pinned`, `download` and `upload` may block."""

    library: str

    @abstractmethod
    def describe(self, array: Any) -> tuple[DType, Shape]:
        """`TypeError` if nuvec cannot carry it."""

    @abstractmethod
    def position_of(self, array: Any) -> Position: ...

    @abstractmethod
    def flat(self, array: Any) -> Any | None:
        """Its memory as one axis that can be sliced, if it is contiguous."""

    @abstractmethod
    def empty(self, dtype: DType, shape: Shape) -> Any: ...

    @abstractmethod
    def mark(self) -> Ready:
        """For the work that has been queued on this thread's current stream."""

    @abstractmethod
    def pinned(self, dtype: DType, shape: Shape) -> NDArray:
        """Host memory for quick copies, which the library uses again once it is dropped."""

    @abstractmethod
    def download(self, array: Any, host: NDArray) -> None:
        """It returns when the copy has ended. It may overtake work on the caller's stream."""

    @abstractmethod
    def upload(self, host: NDArray, array: Any) -> None:
        """As `download`."""

    def will_write(self, array: Any) -> None:  # noqa: B027  Most libraries need not be told.
        """`ValueError` if it cannot be an `out`."""


class Upload(NamedTuple):
    device: Device
    ready: Ready
    host: NDArray
    array: Any

    def run(self) -> None:
        if self.host.size:
            self.ready()
            self.device.upload(self.host, self.array)


class Staging:
    """What one call stages. It belongs to the thread that prepares the call."""

    def __init__(self) -> None:
        self.outs: dict[int, Upload] = {}  # by the id of the mirror
        self.results: list[Upload] = []  # filled when the call makes its result
        self._marks: dict[Device, Ready] = {}
        self._kinds: dict[Device, Kind] = {}
        self._mirrors: dict[Hashable, NDArray] = {}
        self._pinned_bytes = 0

    def run(self, prepare: Callable[..., T], *arguments: object) -> T:
        token = _current.set(weakref.ref(self))
        try:
            return prepare(*arguments)
        finally:
            _current.reset(token)

    def like(self, device: Device, array: Any) -> tuple[DType, Shape, Kind]:
        if device not in self._kinds:
            wrap = partial(_new_result, self.results, device)
            self._kinds[device] = Kind(device.library, wrap)
        return *device.describe(array), self._kinds[device]

    def take(self, device: Device, array: Any) -> Input:
        dtype, shape, kind = self.like(device, array)
        self._pinned_bytes += array.nbytes
        may_pin = self._pinned_bytes <= thresholds.PINNED_BYTES
        produce = partial(downloaded, device, self._mark(device), array, may_pin)
        return Input(dtype, shape, kind, None, produce, borrows=True)

    def mirror_of(self, device: Device, array: Any) -> NDArray:
        """Without its values. Arrays with the same elements, such as tied weights, share one."""
        dtype, shape = device.describe(array)
        key = device, device.position_of(array), dtype, shape
        if key not in self._mirrors:
            # A view, since the leaves of a tree that own their memory are not checked for overlap.
            self._mirrors[key] = np.empty(shape, dtype)[...]
        return self._mirrors[key]

    def take_out(self, device: Device, array: Any) -> NDArray:
        mirror = self.mirror_of(device, array)
        device.will_write(array)
        self.outs[id(mirror)] = Upload(device, self._mark(device), mirror, array)
        return mirror

    def _mark(self, device: Device) -> Ready:
        if device not in self._marks:
            self._marks[device] = device.mark()
        return self._marks[device]


# A weak reference, since any timer that the call sets keeps a copy of the context.
_current: ContextVar[Callable[[], Staging | None]] = ContextVar("staging", default=lambda: None)


def is_staging() -> bool:
    return _current.get()() is not None


def staging() -> Staging:
    if found := _current.get()():
        return found
    raise OnDevice("the array is on a GPU, so it has to be staged")


def downloaded(device: Device, ready: Ready, array: Any, may_pin: bool = True) -> NDArray:
    """Blocks."""
    host = host_buffer(device, *device.describe(array), may_pin)
    if host.size:
        ready()
        device.download(array, host)
    return host


def host_buffer(device: Device, dtype: DType, shape: Shape, may_pin: bool = True) -> NDArray:
    """Blocks."""
    plain = np.empty(shape, dtype)
    is_pinned = may_pin and 0 < plain.nbytes <= thresholds.PINNED_BYTES
    return device.pinned(dtype, shape) if is_pinned else plain


def shadow_of(device: Device, array: Any) -> NDArray:
    """It overlaps just where the array does, within a storage. It has no memory: never read it."""
    (dtype, shape), position = device.describe(array), device.position_of(array)
    first = as_strided(_ORIGIN, (position.offset + dtype.itemsize,), (1,))[position.offset :]
    return as_strided(first.view(f"V{dtype.itemsize}"), shape, position.strides)


def first_clash(arrays: Sequence[tuple[Device | None, Any]]) -> tuple[int, int] | None:
    """Two that share memory on a device, the lower index first."""
    by_storage: dict[Hashable, dict[int, NDArray]] = {}
    for index, (device, array) in enumerate(arrays):
        if device:
            storage = device, device.position_of(array).storage
            by_storage.setdefault(storage, {})[index] = shadow_of(device, array)
    for shadows in by_storage.values():
        places = [shadow.ctypes.data for shadow in shadows.values()]
        if clash := overlap.first_clash([*shadows.values()], places, [None] * len(shadows)):
            return [*shadows][clash[0]], [*shadows][clash[1]]
    return None


def _new_result(results: list[Upload], device: Device, host: NDArray) -> Any:
    array = device.empty(host.dtype, host.shape)
    # Work that is still queued may use the memory that the library has just handed out again.
    results.append(Upload(device, device.mark(), host, array))
    return array
