"""One rank's protocol and engine, shared by a group and those that are split from it."""

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

from nuvec.config import thresholds
from nuvec.config.options import Backend, Options
from nuvec.engines.base import Engine
from nuvec.engines.native import NativeEngine
from nuvec.net.network import Link
from nuvec.protocol.calls.matching import Message
from nuvec.protocol.calls.requests import Block, Tag
from nuvec.protocol.communicator import Communicator
from nuvec.protocol.failure import causes
from nuvec.protocol.rank import Rank
from nuvec.runtime.driver import Driver
from nuvec.runtime.exiting import is_crashing
from nuvec.runtime.fast_path import FastPath
from nuvec.runtime.healing import Healing
from nuvec.runtime.host import Host
from nuvec.runtime.operations import Reception, Transfer
from nuvec.runtime.sequences import NativeSequence
from nuvec.runtime.splitting import Splitting
from nuvec.runtime.steps import Steps, end_steps, start_further_steps
from nuvec.runtime.waiting import collector
from nuvec.runtime.waiting.call import Pending, Refusal, Waitable
from nuvec.runtime.waiting.waiters import Waker, current_task
from nuvec.wire.notices import Cause

T = TypeVar("T")

# How much longer closing goes on once it is told to hurry.
_HURRY_SECONDS = 0.25


class Session:
    """Its lock owns the protocol and the driver, and is taken before the engine's own.

    No other class takes it, and it is never held across a wait.
    """

    def __init__(
        self,
        rank: Rank,
        engine: Engine,
        host: Host,
        options: Options,
        backend: Backend,
        peers: Sequence[int] = (),
    ) -> None:
        """`peers` has the rank at the far end of each of the engine's links."""
        self.rank, self.engine, self.host = rank, engine, host
        self.options, self.backend = options, backend
        self.forked = False
        self.healing: Healing | None = None  # with `min_size`
        # JACCL's first links are its cables. Any that come later are TCP.
        self.cabled = frozenset(rank.outbox.linked if backend is Backend.JACCL else ())
        self.sharing: set[int] = set()  # the peers whose links use shared memory
        # A service's, which gives each call its tag and view; see `api/activity.py`.
        self.tagger: Callable[..., tuple[Tag | None, Block | None]] | None = None
        self.driver = Driver(rank, engine, host, self.locked)
        self._lock: AbstractContextManager[object] = (lock := threading.RLock())
        self._peers = peers
        self._actions = rank.outbox.actions
        self._now = host.now
        self._yield_at = 0.0
        rank.give_up_at = host.patience
        self.fast: FastPath | None = None
        if isinstance(engine, NativeEngine) and rank.root.has_headers:
            self.fast = FastPath(self, rank, engine, self.driver, host.now, lock)
            self._lock = self.fast.closing

    def locked(self, step: Callable[..., object], *arguments: object) -> None:
        """Run a step for one of nuvec's own threads, which has nobody to raise to."""
        with self._lock:
            try:
                step(*arguments)
                self.driver.perform()
            except Exception as error:
                self.crash(error)

    def start(self) -> None:
        """On the service loop, once the first links are attached."""
        self.engine.run(partial(self.locked, self.driver.take_events))
        self.locked(self.driver.tick)

    def on_link(self, link: Link) -> None:
        with self._lock:
            if self.rank.takes_links:
                self.engine.attach(link.peer, link, founding=False)
                if link.memory:
                    self.sharing.add(link.peer)
                self.do(self.rank.on_link, link.peer)

    def crash(self, error: BaseException) -> None:
        with self._lock:
            was_stopped = self.rank.root.life.stopped
            try:
                self.driver.crash(error)
            finally:
                if was_stopped:  # Not even winding down works.
                    self.halt(was_stopped)
                else:  # The timer may have been lost with the step.
                    self.host.set_timer(self._now(), partial(self.locked, self.driver.tick))

    # Starting calls. `view` is the block whose view a call came through.

    def start_collective(
        self,
        communicator: Communicator,
        transfer: Transfer,
        tag: Tag | None,
        view: Block | None,
        timeout: float,
    ) -> Waitable[Any]:
        task = current_task()
        if self.tagger:
            tag, view = self.tagger(communicator, transfer, tag, view)
        transfer.owner, transfer.communicator, transfer.timeout = self, communicator, timeout
        with self._lock:
            if tag is not None:
                self._catch_up()
            elif id(task) != communicator.guard.owner_id:
                # Tasks that are ready to run get their turn, so that an overlap cannot slip by.
                self._yield_at = 0.0
            now = self._now()
            communicator.start_collective(transfer, tag, view, task, now)
            if transfer.cause:
                return self._refusal(transfer)
            self.driver.start(transfer, communicator.eager_limit)
            if now >= self._yield_at:
                transfer.must_yield = self._is_time_to_yield(now)
            if self._actions:
                self.driver.perform()
        return transfer

    def start_send(
        self,
        communicator: Communicator,
        send: Transfer,
        tag: Tag | None,
        view: Block | None,
        timeout: float,
    ) -> Waitable[None]:
        if self.tagger:
            tag, view = self.tagger(communicator, send, tag, view)
        send.owner, send.communicator, send.timeout = self, communicator, timeout
        with self._lock:
            if tag is not None:
                self._catch_up()
            now = self._now()
            fits = communicator.start_send(send, tag, view, now)
            if send.cause:
                return self._refusal(send)
            self.driver.start(send, None if fits else 0)
            send.must_yield = self._is_time_to_yield(now)
            if self._actions:
                self.driver.perform()
        return send

    def start_receive(
        self,
        communicator: Communicator,
        receive: Reception,
        tag: Tag | None,
        view: Block | None,
        timeout: float,
    ) -> Waitable[Any]:
        if self.tagger:
            tag, view = self.tagger(communicator, receive, tag, view)
        receive.owner, receive.communicator, receive.timeout = self, communicator, timeout
        with self._lock:
            if tag is not None:
                self._catch_up()
            now = self._now()
            mailbox = communicator.start_receive(receive, tag, view, now)
            if mailbox is None:
                return self._refusal(receive)
            try:
                self.driver.listen(receive, mailbox)
            except BaseException:
                self.cancel_receive(receive)
                raise
            receive.must_yield = self._is_time_to_yield(now)
            if self._actions:
                self.driver.perform()
        return receive

    def start_split(
        self,
        communicator: Communicator,
        steps: tuple[Transfer, Transfer],
        tag: Tag | None,
        view: Block | None,
        timeout: float,
    ) -> Waitable[Communicator]:
        """The second step gets its input once the links are made, which bounds its own wait."""
        gather, confirm = steps
        confirm.owner, confirm.communicator, confirm.timeout = self, communicator, math.inf
        confirm.holds = 1
        with self._lock:
            started = self.start_collective(communicator, gather, tag, view, timeout)
            if started is not gather:
                return started
            communicator.start_collective(confirm, gather.tag, view, None, self._now())
            if not confirm.cause:
                self.driver.start(confirm, communicator.eager_limit)
            splitting = self.do(Splitting, self.rank, self.driver, self._now, gather, confirm)
        return Pending(splitting.outcome, partial(self._unless_forked, splitting.abandon))

    def add_sequence(self, communicator: Communicator, sequence: NativeSequence) -> None:
        self.do(self.driver.sequences.add, communicator, sequence)

    def start_steps(
        self,
        communicator: Communicator,
        steps: Steps,
        tag: Tag | None,
        view: Block | None,
        timeout: float,
    ) -> Waitable[Any]:
        first = steps.transfers[0]
        with self._lock:
            started = self.start_collective(communicator, first, tag, view, timeout)
            if started is not first:
                return started
            steps.end = partial(self.do, end_steps, self._now)
            self.do(start_further_steps, steps, self.driver, view)
        return steps

    def skip(self, communicator: Communicator, tag: Tag | None, view: Block | None) -> None:
        if self.tagger:
            tag, view = self.tagger(communicator, None, tag, view)
        self.do(communicator.skip, tag, view)

    def enter(self, communicator: Communicator, tag: Tag) -> Block:
        with self._lock:
            self._catch_up()
            return self.do(communicator.enter, tag)

    def exit(self, communicator: Communicator, tag: Tag, block: Block, error: str | None) -> None:
        if not collector.postpones(self.exit, communicator, tag, block, error):
            self.do(communicator.exit, tag, block, error)

    def _catch_up(self) -> None:
        """After a barrier, say, every notice that was sent before it has arrived. A tag's next use
        must not go ahead of those only because the service loop has yet to read them.
        """
        if not self.forked and (events := self.engine.events()):
            self.locked(self.driver.handle, events)

    def _is_time_to_yield(self, now: float) -> bool:
        """Calls that finish inline would otherwise keep the loop to themselves."""
        if now < self._yield_at:
            return False
        self._yield_at = now + thresholds.YIELD_SECONDS
        return True

    def _open_fast_path(self, communicator: Communicator) -> None:
        if self.fast and communicator.recipes and not self.tagger:
            self.fast.open(communicator, self.options.op_timeout or math.inf, self._yield_at)

    def _refusal(self, request: Transfer | Reception) -> Refusal:
        return Refusal(self.do(request.communicator.error_for, request))

    # Ending calls. These are an `Owner`'s.

    def finish(self, transfer: Transfer) -> None:
        communicator = transfer.communicator
        with self._lock:
            error = communicator.on_returned(transfer, transfer.operation.complete)
            if error is None:
                communicator.count(transfer, self._now())
            if self._actions:
                self.driver.perform()
            if transfer.tag is None:
                self._open_fast_path(communicator)
        if error:
            job = transfer.job
            raise (job and job.done() and job.exception()) or error

    def trace_received(self, transfer: Transfer, size: int) -> None:
        """A finished broadcast's size, which `stats()` counts on its root only."""
        if (tracer := self.rank.outbox.tracer) and transfer.size != size:
            with self._lock:
                transfer.size = size
                tracer.on_returned(transfer.communicator.context, transfer, self._now())

    def abandon(self, transfer: Transfer) -> Callable[[], None] | None:
        """Let it go on, for the other ranks' sake, with copies of the caller's arrays."""
        with self._lock:
            if self.forked or not self.do(self.driver.adopt, transfer):
                return None
            source = transfer.source

        def copy() -> None:
            try:
                transfer.stop_borrowing(source)
            except BaseException as error:
                self.do(self.driver.crash, error, f"in copying a cancelled {transfer.describe()}")
                self.do(transfer.communicator.life.give_up_all)
                if not isinstance(error, Exception):
                    raise
            else:
                self.locked(self.driver.release_hold, transfer)

        size = max(transfer.size, getattr(transfer.target, "nbytes", 0))
        if transfer.job or size > thresholds.COPY_BYTES:
            return copy  # Too slow for the loop.
        copy()
        return None

    def claim(self, receive: Reception, waker: Waker | None) -> bool:
        with self._lock:
            receive.waker, receive.is_watched = waker, waker is not None
            self.driver.collect(receive.topic)
            if has_ended := receive.communicator.claim(receive):
                receive.waker = None
                if receive.tag is not None:
                    self.driver.tidy(receive.topic)
            if self._actions:
                self.driver.perform()
            return has_ended

    def finish_receive(self, receive: Reception) -> Message:
        with self._lock:
            if receive.message is None:
                raise self.do(receive.communicator.error_for, receive)
            receive.communicator.count(receive, self._now())
            if receive.tag is None:
                self._open_fast_path(receive.communicator)
            return receive.message

    def cancel_receive(self, receive: Reception) -> None:
        receive.waker = None
        self._unless_forked(receive.communicator.on_abandoned, receive)

    def put_back(self, communicator: Communicator, sender: int, message: Message) -> None:
        self._unless_forked(communicator.put_back, sender, message)

    def disagree(self, transfer: Transfer, sides: dict[int, str]) -> Exception:
        """A finished collective has shown that the ranks disagree. Gives the error to raise."""
        with self._lock:
            transfer.communicator.disagree(transfer, sides, self._now())
            return self.do(transfer.communicator.error_for, transfer)

    def fail(self, communicator: Communicator, cause: Cause) -> None:
        self.do(communicator.fail, cause, self._now())

    # Looking

    def watch(self, communicator: Communicator, old: Waker | None, new: Waker | None) -> None:
        """Have `new` woken when the communicator becomes unhealthy, and `old` no longer."""
        with self._lock:
            watchers = self.driver.watchers.pop(communicator.context, set())
            watchers.discard(old)
            if new and not communicator.life.error:
                watchers.add(new)
            if watchers:
                self.driver.watchers[communicator.context] = watchers

    def is_dialling(self, communicator: Communicator) -> bool:
        with self._lock:
            return not self.rank.outbox.dialling.isdisjoint(communicator.members)

    def children(self, communicator: Communicator) -> list[Communicator]:
        with self._lock:
            return list(communicator.children.values())

    def totals(self, communicator: Communicator) -> dict[str, dict[str, Any]]:
        with self._lock:
            return {name: asdict(totals) for name, totals in communicator.totals.items()}

    def traffic(self) -> dict[int, tuple[int, int]]:
        """Bytes sent and received, per peer that this rank has a link to."""
        totals: dict[int, tuple[int, int]] = {}
        with self._lock:
            for link, peer in enumerate(() if self.forked else self._peers):
                if peer in self.rank.outbox.linked:
                    (sent, received), before = self.engine.traffic(link), totals.get(peer, (0, 0))
                    totals[peer] = before[0] + sent, before[1] + received
        return dict(sorted(totals.items()))

    # The end

    def close(self, communicator: Communicator) -> tuple[Future[None], bool]:
        """Stop at once, then flush and say goodbye in the background.

        Gives the future of that, and whether there is anything to flush.
        """
        with self._lock:
            self.driver.sweep(communicator)
            must_flush = bool(communicator.requests.transfers)
            self.do(self.rank.close, communicator, self._now(), is_crashing())
            return self.driver.ending_of(communicator), must_flush

    def hurry(self) -> None:
        """Cut short whatever closing still waits for."""
        with self._lock:
            self.rank.give_up_at = min(self.rank.give_up_at, self._now() + _HURRY_SECONDS)

    def halt(self, cause: Cause = causes.CLOSED) -> Future[None]:
        """End every call at once, and free everything with no word to the peers."""
        with self._lock:
            try:
                self.do(self.rank.halt, cause)
            finally:
                self.driver.release(None)
            return self.driver.ending_of(self.rank.root)

    def after_fork(self) -> None:
        """In the child, which has closed its copies of the sockets, and has no threads."""
        self._lock, self.forked = threading.RLock(), True
        if self.fast:
            self.fast.after_fork(self._lock)
        for communicator in self.rank.communicators.values():
            life = communicator.life
            life.stopped, life.error = causes.FORKED, causes.to_error(causes.FORKED)

    # Fault injection

    def mute(self, peers: Iterable[int]) -> None:
        """Pass nothing to or from these ranks, not even a connection's end."""
        muted = set(peers)
        for link, peer in enumerate(self._peers):
            if peer in muted:
                self.engine.mute(link, True)

    def fall_silent(self) -> None:
        """Neither speak nor notice anything, as a suspended process."""
        with self._lock:
            self.rank.detector.stopped = self.driver.is_suspended = True
            self.mute(set(self._peers) - {self.rank.job.rank})
        if self.healing:
            self.healing.fall_silent()

    def strike(self, how: str) -> None:
        """End as a killed process would. Its own calls raise that it was `how` by the test."""
        self.fall_silent()
        if self.healing:
            self.healing.halt()
        self.halt(causes.struck(self.rank.job.rank, self.rank.root.name, how))

    def note_cut(self) -> None:
        """Believe what the kernel would say at both ends of a link that is really cut."""
        with self._lock:
            self.driver.is_cut_off = True

    def set_delay(self, seconds: float) -> None:
        """From now on, start each collective and send this long after its call."""
        with self._lock:
            self.driver.delay = seconds

    def do(self, step: Callable[..., T], *arguments: object) -> T:
        """Run a step for a caller, who gets its result or its exception."""
        with self._lock:
            result = step(*arguments)
            if self._actions and not self.forked:
                self.driver.perform()
            return result

    def _unless_forked(self, step: Callable[..., object], *arguments: object) -> None:
        if not self.forked:
            self.do(step, *arguments)
