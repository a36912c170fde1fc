"""A broadcast is blocking code in a thread of its own, which any loop, or none, can wait for."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from nuvec.api.internal import Defaults, Started, Waker, ctrl_c, in_own_thread, wait

T = TypeVar("T")
Opening = TypeVar("Opening")
Progress = Callable[[int, int], object]


class Background(Defaults, Generic[T]):
    """A `Waitable`. The thread owns `_has_begun` and `_latest`, and the waiter owns the rest."""

    must_yield = True

    def __init__(
        self,
        opening: Started[Opening],
        work: Callable[[Opening, threading.Event, Progress], T],
        progress: Progress | None,
    ) -> None:
        """`work` gets the result of `opening`, an event that a cancel sets, and a `Progress`."""
        self._progress = progress
        self._cancelled = threading.Event()
        self._has_begun = False
        self._waker: Waker | None = None
        self._latest: tuple[int, int] | None = None
        self._shown: tuple[int, int] | None = None

        def run() -> T:
            # Even after a cancel, since only the opening says how to tell the other ranks of it.
            opened = wait(opening)
            self._has_begun = True
            return work(opened, self._cancelled, self._report)

        self._future = in_own_thread(run, "nuvec-files")
        self._future.add_done_callback(lambda _: self._wake())

    def poll(self) -> bool:
        return False  # `arm` has the last progress to show.

    def arm(self, waker: Waker) -> bool:
        self._waker = waker
        self._show()
        if is_done := self._future.done():
            self._show()
        return is_done

    def result(self) -> T:
        self._waker = None
        return self._future.result()

    def abandon(self) -> Callable[[], None] | None:
        """The cancel ends once the thread has let go of the files."""
        self._waker = None
        self._cancelled.set()
        return self._join if self._has_begun else None

    def _join(self) -> None:
        self._future.exception()

    def _show(self) -> None:
        latest = self._latest
        if self._progress and latest and latest != self._shown:
            self._shown = latest
            ctrl_c.interruptible(self._progress, *latest)

    def _report(self, done: int, total: int) -> None:
        if self._progress:
            self._latest = max(self._latest or (0, 0), (done, total))
            self._wake()

    def _wake(self) -> None:
        if waker := self._waker:
            waker.wake()
