"""A group's calls in flight, which end whether or not anybody waits for them."""

import math
import queue
import threading
import time
from collections.abc import Callable

from nuvec.net import service
from nuvec.torch.tensors import Tensor
from nuvec.torch.work import Part, Work

# How long the caller has to wait for a call itself, before the background takes it over. Handing
# every call over at once would cost two thread switches, which is more than a small call takes.
_GRACE_SECONDS = 0.02


class Threads:
    """As many as there are functions running, since a future's callback may wait for another."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()  # owns the rest
        self._threads: list[threading.Thread] = []
        self._idle = 0
        self._is_closed = False

    def submit(self, function: Callable[[], None]) -> None:
        with self._lock:
            if self._idle:
                self._idle -= 1
            else:
                thread = threading.Thread(target=self._serve, name="nuvec-torch", daemon=True)
                try:
                    thread.start()
                    self._threads.append(thread)
                except RuntimeError:  # as while the interpreter exits
                    service.call_soon(function)
                    return
            self._queue.put(function)
            if self._is_closed:  # A call on a group that has been destroyed still has to fail.
                self._threads.clear()
                self._queue.put(None)

    def close(self, seconds: float) -> None:
        with self._lock:
            threads, self._threads, self._idle, self._is_closed = self._threads, [], 0, True
            for _ in threads:
                self._queue.put(None)
        deadline = time.monotonic() + seconds
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))

    def _serve(self) -> None:
        while function := self._queue.get():
            function()
            del function  # It holds tensors.
            with self._lock:
                self._idle += threading.current_thread() in self._threads


class Progress:
    """Any thread may use it: each change is one operation on a dict or a flag."""

    def __init__(self) -> None:
        self._works: dict[Work, str] = {}  # each with its kind
        self._threads = Threads()
        self._will_sweep = False

    def add(
        self, kind: str, parts: list[Part], outputs: list[Tensor], patience: float = math.inf
    ) -> Work:
        work = Work(parts, outputs, self._threads.submit, self._forget, patience)
        self._works[work] = kind
        if not self._will_sweep:
            self._will_sweep = True
            service.call_soon(service.loop().call_later, _GRACE_SECONDS, self._sweep)
        return work

    def in_flight(self, *kinds: str) -> list[Work]:
        return [work for work, kind in self._works.copy().items() if kind in kinds]

    def close(self, seconds: float) -> None:
        """Once the group is closed, which has made every call ready."""
        join_all(list(self._works.copy()), seconds)
        self._threads.close(seconds)

    def _forget(self, work: Work) -> None:
        self._works.pop(work, None)

    def _sweep(self) -> None:
        self._will_sweep = False
        for work in self._works.copy():
            work.drive_in_background()


def join_all(works: list[Work], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for work in works:
        work.join(max(0.0, deadline - time.monotonic()))
