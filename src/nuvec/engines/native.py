"""The native engine: the C extension, behind the `Engine` interface."""

import array
import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from nuvec.arrays.dtypes import DType, NDArray
from nuvec.config import thresholds
from nuvec.engines.base import EventKind, Settings
from nuvec.engines.program import Program
from nuvec.engines.templates import rows_of, template
from nuvec.errors import ConfigError
from nuvec.net import service
from nuvec.net.mending import Connections, Mender, WireReport
from nuvec.net.network import Link
from nuvec.net.stream import Loan
from nuvec.wire.control import heartbeat_interval

try:
    from nuvec import _native
except ImportError as error:
    _IMPORT_ERROR: str | None = str(error)
else:
    _IMPORT_ERROR = None

_NO_LOAN: Loan = (-1, None)


def is_built() -> bool:
    return _IMPORT_ERROR is None


def require_built() -> None:
    if not is_built():
        raise ConfigError(
            f'engine="native" needs the C extension, which cannot be loaded ({_IMPORT_ERROR}). '
            "Install a C compiler (on macOS: xcode-select --install) and install nuvec again, "
            'or use engine="stream".'
        )


def kernels() -> str:
    """The instruction set that reductions use on this CPU."""
    return _native.kernels()


def watch_interrupts(raises: bool) -> None:
    """Let Ctrl-C end a strand's calls. `raises` if SIGINT's handler stops the program."""
    _native.watch_interrupts(raises)


def _tuning() -> tuple[float, ...]:
    """In the order of nv_tuning in src/native/core/state.h."""
    return (
        thresholds.INLINE_BYTES,
        thresholds.FORWARD_BYTES,
        thresholds.BATCH_BYTES,
        thresholds.CALLER_SPIN_SECONDS,
        thresholds.CALLER_LIMIT_SECONDS,
        thresholds.THREAD_SPIN_SECONDS,
        thresholds.STANDBY_SECONDS,
        thresholds.RDMA_SPIN_SECONDS,
        thresholds.POOL_LEAST_BYTES,
        thresholds.POOL_TOTAL_BYTES,
        thresholds.POOL_SECONDS,
    )


class NativeEngine:
    name = "native"

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._events_descriptor = -1
        self.menders: dict[int, Mender] = {}
        interval = heartbeat_interval(settings.timeout)
        engine = _native.Engine(
            settings.rank, settings.links, settings.framed, settings.timeout, interval, _tuning()
        )
        self._engine = engine
        # Bound directly: `enqueue` is on the hot path.
        self.enqueue = engine.enqueue
        self.open_strand = engine.open_strand
        self.queue = partial(_native.Queue, engine, thresholds.YIELD_SECONDS)
        self.tell = engine.tell
        self.alarm = engine.alarm
        self.pause = engine.pause
        self.discard = engine.discard
        self.traffic = engine.traffic
        self.unexpected_bytes = engine.unexpected_bytes
        self.stop_awaiting = engine.stop_awaiting
        self.end_data = engine.end_data
        self.end_control = engine.end_control

    def compile(self, program: Program) -> Any:
        rows = array.array("q", rows_of(program)).tobytes()
        return _native.Program(rows, self._settings.links, program.reduction, program.element)

    def template(self, program_at: Callable[[int], Program], counts: range) -> Callable[[int], Any]:
        program_at = cache(program_at)
        first, links = program_at(counts[0]), self._settings.links
        rows = template(program_at, counts)
        return partial(_native.Program, rows, links, first.reduction, first.element)

    def allocator(self, shape: tuple[int, ...], dtype: DType) -> Callable[[], NDArray]:
        size, allocate = math.prod(shape) * dtype.itemsize, self._engine.allocate
        if size < thresholds.POOL_LEAST_BYTES:
            return partial(np.empty, shape, dtype)
        return lambda: np.ndarray(shape, dtype, allocate(size))

    def attach(self, index: int, link: Link, founding: bool) -> None:
        interval = heartbeat_interval(link.peer_timeout)
        if link.mender:
            self._engine.attach_wires(index, len(link.mender.wires), founding, interval)
            self.menders[index] = link.mender
            link.mender.start(self)
            return
        if link.memory:
            waker = link.data[0].socket.fileno()
            self._engine.attach_memory(index, link.memory, waker, founding, interval)
        elif link.data:
            self._engine.attach_socket(index, link.data[0].socket.fileno(), founding, interval)
        for stream in link.control:
            self._engine.attach_control(index, stream.lend(), interval)

    def set_wire(self, peer: int, wire: int, connections: Connections | None) -> None:
        data, control = [each.lend() for each in connections] if connections else [_NO_LOAN] * 2
        self._engine.set_wire(peer, wire, data, control)

    def wire_report(self, peer: int, wire: int) -> WireReport:
        return WireReport(*self._engine.wire_report(peer, wire))

    def events(self) -> list[tuple[int, int, int, bytes]]:
        events = self._engine.events()
        for peer in {event[1] for event in events if event[0] == EventKind.WIRES}:
            service.call_soon(self.menders[peer].review)
        return [event for event in events if event[0] != EventKind.WIRES]

    def mute(self, peer: int, muted: bool) -> None:
        self._engine.mute(peer, muted)
        if peer in self.menders:
            self.menders[peer].is_muted = muted

    def attach_cables(self, peer: int, transport: object) -> None:
        """Borrow the RDMA cables to a peer, given as a capsule."""
        self._engine.attach_cables(peer, transport, heartbeat_interval(self._settings.timeout))

    def run(self, on_events: Callable[[], None]) -> None:
        self._events_descriptor = self._engine.run()
        service.loop().add_reader(self._events_descriptor, on_events)

    async def stop(self) -> None:
        for mender in self.menders.values():
            await mender.stop()
        if self._events_descriptor >= 0:
            service.loop().remove_reader(self._events_descriptor)
            self._events_descriptor = -1
        self._engine.stop()
