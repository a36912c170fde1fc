"""Threads for work that would block the caller's loop."""

import concurrent.futures
from collections.abc import Callable
from typing import TypeVar

from nuvec.net import service

T = TypeVar("T")


class Workers:
    """Under the session's lock."""

    def __init__(self) -> None:
        self._pool: concurrent.futures.ThreadPoolExecutor | None = None

    def submit(self, function: Callable[[], T]) -> concurrent.futures.Future[T]:
        """It never raises. If no thread can start, the future holds that error."""
        try:
            if self._pool is None:
                self._pool = concurrent.futures.ThreadPoolExecutor(thread_name_prefix="nuvec-input")
            return self._pool.submit(function)
        except RuntimeError:
            # Pools end with the main thread, though a loop in another thread may go on.
            return service.in_own_thread(function, "nuvec-input")

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(wait=False)
