"""The one way of a call into the engine, and out of it again.

A call is *good* while its group is healthy, its tag is not being aborted, and it comes from the
task that made the last. All that a good collective or send needs is its number, its deadline and
its line in the totals. The native engine has that much of `enqueue` and `finish` in C, in
`src/native/python/queue.c`. That works on the same objects under the same lock, and passes any
other call to the methods here before it has changed anything.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from nuvec.config import thresholds
from nuvec.engines.base import UNLIMITED
from nuvec.engines.native import NativeEngine
from nuvec.protocol.calls.matching import Message
from nuvec.protocol.calls.requests import ALL, Block, Tag
from nuvec.protocol.calls.tags import TagState
from nuvec.protocol.communicator import Communicator, Totals
from nuvec.runtime.operations import CachedPlan, Reception, Transfer
from nuvec.runtime.own_messages import OwnSend
from nuvec.runtime.session import Session
from nuvec.runtime.waiting.call import Refusal, Waitable
from nuvec.runtime.waiting.waiters import Waker, current_task, running_loop


class Queue:
    """One group's. It keeps nothing itself, so a group may have several."""

    def __init__(self, session: Session, communicator: Communicator) -> None:
        self.session, self.communicator = session, communicator
        self._driver, self._now = session.driver, session.host.now
        self._actions = session.rank.outbox.actions
        if isinstance(session.engine, NativeEngine) and communicator.has_headers:
            kinds = Transfer, CachedPlan, TagState, Block, Totals
            tasks = running_loop, asyncio.current_task, current_task
            native = session.engine.queue(self, kinds, tasks)
            self.enqueue, self.finish = native.enqueue, native.finish  # type: ignore[method-assign]

    # `view` is the block whose view a call came through.

    def enqueue(
        self,
        request: Transfer | Reception,
        tag: Tag | None,
        view: Block | None,
        timeout: float,
        rest: Callable[[], Waitable[Any]] | None,
        /,
    ) -> Waitable[Any]:
        """Give a call its place and hand it to the engine. Gives what to wait for.

        If `request` is only the first part of a call, `rest` starts the others, and gives that.
        """
        session, communicator, driver = self.session, self.communicator, self._driver
        guard = communicator.guard
        request.owner, request.communicator, request.timeout = self, communicator, timeout
        with session.lock:
            if tag is not None:
                session.catch_up()
            now = self._now()
            if isinstance(request, Reception):
                communicator.start_receive(request, tag, view, now)
            elif isinstance(request, OwnSend):
                communicator.start_send_to_self(request, tag, view, now)
            elif request.peer != ALL:
                limit = UNLIMITED if communicator.start_send(request, tag, view, now) else 0
            else:
                task, limit = tag is not None or current_task(), communicator.eager_limit
                if tag is None and id(task) != guard.owner_id:
                    guard.yield_at = 0.0  # Ready tasks get a turn, so that no overlap slips by.
                communicator.start_collective(request, tag, view, task, now)
            if request.cause:
                return Refusal(session.do(communicator.error_for, request))
            if isinstance(request, Reception):
                driver.listen(request)
            elif isinstance(request, OwnSend):
                rest = partial(driver.own_messages.start, request)
            else:
                driver.start(request, limit)
            if now >= guard.yield_at:
                request.must_yield, guard.yield_at = True, now + thresholds.YIELD_SECONDS
            if self._actions:
                driver.perform()
            return session.do(rest) if rest else request

    def enqueue_further(self, part: Transfer, first: Transfer, timeout: float) -> None:
        """For a `rest`. The part has a `cause` afterwards if it is refused."""
        communicator = self.communicator
        part.owner, part.communicator, part.timeout = self, communicator, timeout
        communicator.start_collective(part, first.tag, None, None, first.started)
        if not part.cause:
            self._driver.start(part, communicator.eager_limit)

    # Collectives and sends

    def finish(self, transfer: Transfer, /) -> None:
        """Its wait is over. Raises if it has failed."""
        communicator = self.communicator
        with self.session.lock:
            error = communicator.on_returned(transfer, transfer.operation.complete)
            if error is None:
                communicator.count(transfer, self._now())
            if self._actions:
                self._driver.perform()
        if error:
            job = transfer.job
            raise (job and job.done() and job.exception()) or error

    def abandon(self, transfer: Transfer) -> Callable[[], None] | None:
        """Let it go on, for the other ranks' sake, with copies of the caller's arrays."""
        session, driver = self.session, self._driver
        with session.lock:
            if session.forked:
                return None
            if not session.do(driver.adopt, transfer):
                return transfer.wait_for_job if transfer.reader else None
            source = transfer.source

        def copy() -> None:
            try:
                transfer.stop_borrowing(source)
            except BaseException as error:
                session.do(driver.crash, error, f"in copying a cancelled {transfer.describe()}")
                session.do(self.communicator.life.give_up_all)
                if not isinstance(error, Exception):
                    raise
            else:
                session.locked(driver.release_hold, transfer)

        size = max(transfer.size, getattr(transfer.target, "nbytes", 0))
        if transfer.job or size > thresholds.COPY_BYTES:
            return copy  # Too slow for the loop.
        copy()
        return None

    # Receives

    def claim(self, receive: Reception, waker: Waker | None) -> bool:
        """Whether it has ended. If not, `waker` is used when it may have."""
        with self.session.lock:
            receive.waker, receive.is_watched = waker, waker is not None
            self._driver.collect(receive.topic)
            if has_ended := self.communicator.claim(receive):
                receive.waker = None
                if receive.tag is not None:
                    self._driver.tidy(receive.topic)
            if self._actions:
                self._driver.perform()
            return has_ended

    def finish_receive(self, receive: Reception) -> Message:
        with self.session.lock:
            if receive.message is None:
                raise self.session.do(self.communicator.error_for, receive)
            self.communicator.count(receive, self._now())
            return receive.message

    def cancel_receive(self, receive: Reception) -> None:
        receive.waker = None
        self.session.unless_forked(self.communicator.on_abandoned, receive)
