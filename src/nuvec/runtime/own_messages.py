"""The messages that a rank sends to itself. They need no link, so no engine sees them.

Each is copied, and put in the rank's own mailbox, in the order of the sends. No window holds one
back, since the rank that would have to receive it is the one that would wait.
"""

import concurrent.futures
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from nuvec.arrays import Input
from nuvec.config import thresholds
from nuvec.runtime.operations import Source, Transfer, copy_of
from nuvec.runtime.waiting.call import Pending
from nuvec.runtime.waiting.workers import Workers


class OwnSend(Transfer):
    pass


class OwnMessages:
    """Under the session's lock."""

    def __init__(
        self, workers: Workers, locked: Callable[..., None], now: Callable[[], float]
    ) -> None:
        self._workers, self._locked, self._now = workers, locked, now
        self._undelivered: deque[tuple[OwnSend, Future[Any], Future[None]]] = deque()

    def start(self, send: OwnSend) -> Pending[None]:
        """Gives what its caller waits for."""
        source, send.source = send.source, None
        copy: Future[Any] = Future()
        if isinstance(source, Input) or send.size > thresholds.COPY_BYTES:
            copy = self._workers.submit(partial(_copied, source))
        else:
            copy.set_result(_copied(source))
        delivery: Future[None] = Future()
        self._undelivered.append((send, copy, delivery))
        copy.add_done_callback(lambda _: self._locked(self._deliver))
        borrows = not isinstance(source, Input) or source.borrows
        return _Delivery(delivery, copy if borrows else None, send.must_yield)

    def _deliver(self) -> None:
        while self._undelivered and self._undelivered[0][1].done():
            send, copy, delivery = self._undelivered.popleft()
            problem = copy.exception()
            data = None if problem else copy.result()
            if error := send.communicator.deliver_to_self(send, data, self._now()) or problem:
                delivery.set_exception(error)
            else:
                delivery.set_result(None)


class _Delivery(Pending[None]):
    def __init__(self, delivery: Future[None], copy: Future[Any] | None, must_yield: bool) -> None:
        """`copy` is the job that reads the caller's array."""
        super().__init__(delivery)
        self._copy, self.must_yield = copy, must_yield

    def abandon(self) -> Any:
        super().abandon()
        copy, self._copy = self._copy, None
        return partial(concurrent.futures.wait, [copy]) if copy and not copy.done() else None


def _copied(source: Source) -> Any:
    assert source is not None
    if isinstance(source, bytes):
        return source
    return copy_of(source.produce() if isinstance(source, Input) else source)
