"""One operation of the stream engine: its place in a topic, and how it ends."""

import threading
from collections.abc import Callable
from typing import Any, Protocol

from nuvec.engines.base import UNLIMITED, wake
from nuvec.engines.stream.progress import Progress


class Owner(Protocol):
    """The engine, as an operation needs it: callers act on an operation directly."""

    lock: threading.RLock

    @property
    def schedule(self) -> Callable[["StreamOperation"], None]: ...
    def retire(self, operation: "StreamOperation") -> None: ...
    def drive(self, operation: "StreamOperation") -> None: ...
    def delegate(self, operation: "StreamOperation") -> None: ...
    def give_back(self, operation: "StreamOperation") -> None: ...
    def pump(self) -> None: ...


class StreamOperation:
    """An `Operation`. The owner's lock guards all of it."""

    def __init__(
        self, owner: Owner, progress: Progress, serial: int, topic: bytes, call: bytes
    ) -> None:
        self.progress = progress
        self.serial, self.topic, self.call = serial, topic, call
        self.received_call = b""
        self.begun = False  # it has been first in its topic while its tag was not paused
        self.active = False  # begun, and not stopped by a mismatch or an error
        self.done = False
        self.complete = False
        self._owner = owner
        self._waker: tuple[int, int] | None = None  # a descriptor, and the token to write

    @property
    def expecting(self) -> bool:
        return any(self.progress.expected.values())

    def poll(self) -> bool:
        if not self.done:
            self._owner.drive(self)
        return self.done

    def poll_any(self) -> None:
        """It leaves the work to the service loop, which sees to all operations alike."""

    def notify(self, descriptor: int, token: int) -> bool:
        with self._owner.lock:
            self._waker = (descriptor, token) if descriptor >= 0 else None
            if not self.done:
                self._owner.delegate(self)
            return self.done

    def supply(self, source: Any, target: Any) -> None:
        with self._owner.lock:
            if not self.done:
                self.progress.set_buffers(source, target, supplied=True)
                self._resume()

    def withhold(self) -> None:
        with self._owner.lock:
            self._owner.give_back(self)
            self.progress.set_buffers(None, None, supplied=False)

    def allow(self) -> None:
        with self._owner.lock:
            self.progress.eager_limit = UNLIMITED
            self._resume()

    def withdraw(self) -> bool:
        with self._owner.lock:
            untouched = not self.progress.peer_serials
            if untouched:
                self.drop()
            return untouched

    def drop(self) -> None:
        with self._owner.lock:
            if not self.done:
                self._owner.retire(self)
                self._owner.pump()

    def peer_call(self) -> bytes:
        return self.received_call

    def peer_serial(self) -> int:
        return self.progress.peer_serial

    def take(self, buffer: int) -> Any:
        taken = self.progress.buffers[buffer]
        self.progress.buffers[buffer] = memoryview(b"")
        return taken

    def end(self) -> None:
        self.progress.set_buffers(None, None, supplied=False)
        self.active = False
        self.complete = not self.progress.unfinished
        self.done = True
        if self._waker:
            wake(*self._waker)

    def _resume(self) -> None:
        self._owner.schedule(self)
        self._owner.pump()
