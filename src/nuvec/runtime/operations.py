"""The protocol's requests, with what the runtime adds: arrays, an engine's operation, a waiter."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Callable
from typing import Any, Protocol

import msgspec
import numpy as np

from nuvec.arrays import Input
from nuvec.arrays.dtypes import NDArray
from nuvec.engines.base import Operation
from nuvec.protocol.calls.matching import Message, Receive
from nuvec.protocol.calls.requests import ALL, Block, Request, Tag
from nuvec.protocol.calls.wildcard import Wildcard
from nuvec.protocol.communicator import Communicator
from nuvec.runtime.waiting.call import Afterwards
from nuvec.runtime.waiting.waiters import Waker
from nuvec.wire.notices import Cause

Source = NDArray | bytes | Input | None  # an Input's array is still to be produced


class CachedPlan(msgspec.Struct, frozen=True):
    name: str
    call: bytes  # as every rank must make it
    compiled: Any


class Owner(Protocol):
    """What a waiter needs of its `Queue`."""

    @property
    def session(self) -> Any: ...
    def enqueue_further(self, part: Transfer, first: Transfer, timeout: float) -> None: ...
    def finish(self, transfer: Transfer, /) -> None: ...
    def abandon(self, transfer: Transfer) -> Callable[[], None] | None: ...
    def claim(self, receive: Reception, waker: Waker | None) -> bool: ...
    def finish_receive(self, receive: Reception) -> Message: ...
    def cancel_receive(self, receive: Reception) -> None: ...


_LATER: Any = None  # for what a call is given as it starts


class Transfer(msgspec.Struct, Request, eq=False):
    """A collective or a send, as a `Waitable`. The session's lock owns it."""

    signature: CachedPlan
    source: Source
    target: NDArray | None
    size: int
    make_result: Callable[[Transfer], Any] | None = None  # Without it, the result is `target`.
    note: bytes = b""
    peer: int = ALL
    then: Afterwards | None = None
    fills_out: bool = False

    must_yield: bool = False
    abandoned: bool = False
    holds: int = 0  # the reasons for which the engine may not have the arrays yet
    job: concurrent.futures.Future[NDArray] | None = None  # produces the input
    waker: Waker | None = None  # once it has slept. This keeps the descriptor open for the engine

    owner: Owner = _LATER
    communicator: Communicator = _LATER
    operation: Operation = _LATER
    timeout: float = _LATER
    cause: Cause | None = None
    tag: Tag | None = None
    block: Block | None = None
    topic: bytes = _LATER
    number: int = _LATER
    position: int = _LATER
    serial: int = _LATER
    started: float = _LATER

    __repr__ = object.__repr__

    def poll(self) -> bool:
        if self.owner.session.forked:
            return True
        return self.operation.poll() and (self.job is None or not self.reader)

    def arm(self, waker: Waker) -> bool:
        self.waker = waker
        if not self.operation.notify(waker.descriptor, waker.token):
            return False
        if reader := self.reader:
            reader.add_done_callback(lambda _: waker.wake())
        return not reader

    def result(self) -> Any:
        self.owner.finish(self)
        if self.peer != ALL:
            self.let_go()
        make_result = self.make_result
        return self.target if make_result is None else make_result(self)

    def abandon(self) -> Callable[[], None] | None:
        return self.owner.abandon(self)

    @property
    def reader(self) -> concurrent.futures.Future[NDArray] | None:
        """The job, while it reads the caller's array. It may outlast an operation that fails."""
        job, source = self.job, self.source
        is_reading = job and isinstance(source, Input) and source.borrows and not job.done()
        return job if is_reading else None

    def wait_for_job(self) -> None:
        if reader := self.reader:
            concurrent.futures.wait([reader])

    def let_go(self) -> None:
        """A send is remembered until its receiver says that it has it. Its array need not be."""
        self.source = self.job = None
        self.operation.withhold()

    @property
    def borrows_source(self) -> bool:
        source = self.source
        return isinstance(source, np.ndarray) or (isinstance(source, Input) and source.borrows)

    @property
    def borrows_target(self) -> bool:
        return self.fills_out and self.then is None

    def stop_borrowing(self, source: Source) -> None:
        """Move to copies of the caller's arrays, while the engine does not have them.

        `source` is what that was when they were taken back, since a job may replace it meanwhile.
        """
        if isinstance(source, np.ndarray):
            self.source = copy_of(source)
        else:
            self.wait_for_job()
        if self.borrows_target and self.target is not None:
            self.target = self.source if self.target is source else copy_of(self.target)  # type: ignore[assignment]


class Reception(Receive):
    """A receive, as a `Waitable`. The session's lock owns it."""

    __slots__ = (
        "_make_result",
        "communicator",
        "fills_out",
        "first",
        "must_yield",
        "owner",
        "then",
        "waker",
        "wildcard",
    )

    signature: CachedPlan
    owner: Owner
    communicator: Communicator

    def __init__(
        self,
        plan: CachedPlan,
        peer: int,
        expected: str | None,
        make_result: Callable[[str, Any], Any],
    ) -> None:
        self.signature = plan
        self.peer = peer
        self.size = 0
        self.abandoned = False
        self.expected = expected
        self.message = None
        self.is_watched = False
        self.fills_out = False
        self.must_yield = False
        self.then: Afterwards | None = None
        self.first: Operation | None = None  # the engine's receive that has to end first
        self.waker: Waker | None = None
        self.wildcard: Wildcard | None = None  # if it is one of a receive from any rank
        self._make_result = make_result

    def poll(self) -> bool:
        if self.owner.session.forked:
            return True
        first, self.first = self.first, None
        return (first is None or first.poll()) and self.owner.claim(self, None)

    def arm(self, waker: Waker) -> bool:
        return self.owner.claim(self, waker)

    def result(self) -> Any:
        message = self.owner.finish_receive(self)
        return self._make_result(message.description, message.data)

    def abandon(self) -> None:
        self.owner.cancel_receive(self)


class RefusingReception(Reception):
    """If `make_result` raises, the message is left for the next receive."""

    __slots__ = ()

    def result(self) -> Any:
        value = None
        if message := self.message:
            try:
                value = self._make_result(message.description, message.data)
            except Exception:
                self.abandon()
                raise
        self.owner.finish_receive(self)
        return value


def copy_of(array: NDArray) -> NDArray:
    # As bytes, which NumPy copies without the GIL whatever the dtype.
    return np.frombuffer(array, np.uint8).copy()
