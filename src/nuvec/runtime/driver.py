"""Gives the protocol an engine's events, and carries out the protocol's actions."""

import logging
import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, cast

import numpy as np

from nuvec.arrays import Input
from nuvec.config import launch_report
from nuvec.engines.base import Engine, EventKind, Operation
from nuvec.net import service
from nuvec.observe.snapshot import NativeCalls
from nuvec.observe.surveys import Surveys
from nuvec.protocol import actions
from nuvec.protocol.calls.requests import Request
from nuvec.protocol.communicator import Communicator
from nuvec.protocol.failure import causes
from nuvec.protocol.rank import Rank
from nuvec.runtime.host import Host
from nuvec.runtime.inbox import Inbox
from nuvec.runtime.operations import Reception, Transfer
from nuvec.runtime.own_messages import OwnMessages
from nuvec.runtime.strands import Strands
from nuvec.runtime.waiting.waiters import Waker
from nuvec.runtime.waiting.workers import Workers
from nuvec.wire import calls, frames, notices
from nuvec.wire.frames import ProtocolError

logger = logging.getLogger("nuvec")

Locked = Callable[..., None]  # runs a function with its arguments under the lock, then `perform`
_LEAST_WAIT_SECONDS = 0.01
_pack_number = calls.NUMBER.pack


class Driver:
    """Under the session's lock. Whatever it has called back later goes through `locked`."""

    def __init__(self, rank: Rank, engine: Engine, host: Host, locked: Locked) -> None:
        self.is_suspended = False  # it ignores events and ticks; for `testing.freeze`
        self.is_cut_off = False  # for `testing.cut`, which the kernel knows nothing of
        self.inboxes: dict[bytes, Inbox] = {}  # by topic
        self.watchers: dict[bytes, set[Waker]] = {}  # per context, for when it becomes unhealthy
        self.strands = Strands(rank)
        self.surveys = Surveys(rank, engine, host, locked, self._catch_up)
        self._rank, self._engine, self._host, self._locked = rank, engine, host, locked
        self._actions = rank.outbox.actions
        self._enqueue = engine.enqueue
        self._workers = Workers()
        self.own_messages = OwnMessages(self._workers, locked, host.now)
        self._abandoned: deque[Transfer] = deque()
        self._endings: dict[bytes, Future[None]] = {b"": _running_future()}  # per context
        self._is_performing = False

    # Collectives and sends

    def start(self, transfer: Transfer, eager_limit: int) -> None:
        """Hand one that the protocol has admitted to the engine."""
        plan, source, delay = transfer.signature, transfer.source, self._rank.outbox.delay
        transfer.holds += (type(source) is Input) + bool(delay)
        try:
            transfer.operation = self._enqueue(
                plan.compiled,
                transfer.serial,
                transfer.topic,
                _pack_number(transfer.number) + plan.call,
                transfer.note,
                eager_limit,
                None if transfer.holds else (source, transfer.target),
            )
        except BaseException as error:  # It has taken its place, so the others would wait for it.
            self.crash(error, f"in starting {transfer.describe()}")
            raise
        if type(source) is Input:
            job = transfer.job = transfer.job or self._workers.submit(source.produce)
            job.add_done_callback(partial(self._locked, self._on_produced, transfer))
        if delay:
            transfer.communicator.postpone(transfer, delay)
            self._host.call_later(delay, partial(self._locked, self._on_arrived, transfer))

    def release_hold(self, transfer: Transfer) -> None:
        transfer.holds -= 1
        if not (transfer.holds or transfer.operation.done):
            transfer.operation.supply(transfer.source, transfer.target)

    def adopt(self, transfer: Transfer) -> bool:
        """Look after one that nobody waits for. Returns whether its arrays must be copied."""
        transfer.communicator.on_abandoned(transfer)
        is_done = transfer.operation.notify(-1, 0)
        needs_copies = not is_done and (transfer.borrows_source or transfer.borrows_target)
        if needs_copies:
            transfer.holds += 1
            transfer.operation.withhold()
        self._abandoned.append(transfer)
        while self._abandoned and self._abandoned[0].operation.done:
            self._on_done(self._abandoned.popleft())
        return needs_copies

    def when_done(self, transfer: Transfer, callback: Callable[[], None]) -> None:
        """Call back under the lock: now, if it is done already."""
        if not transfer.operation.done:
            again = partial(self._locked, self.when_done, transfer, callback)
            if not transfer.arm(waker := self._host.waker(again)):
                return
            waker.cancel()
        callback()

    def sweep(self, communicator: Communicator) -> None:
        """Tell it and its children of every transfer that has finished, awaited or not."""
        for request in list(communicator.requests.transfers.values()):
            self._refresh(request)
        for child in communicator.children.values():
            self.sweep(child)

    def _on_done(self, transfer: Transfer) -> None:
        transfer.communicator.requests.on_finished(transfer)
        transfer.communicator.trimmer.review()
        if transfer.abandoned and not transfer.holds:
            transfer.let_go()

    def _on_produced(self, transfer: Transfer, job: Future[Any]) -> None:
        communicator = transfer.communicator
        if (error := job.exception()) is None:
            # The job refers back to the transfer, which would keep the arrays until a collection.
            transfer.source, transfer.job = job.result(), None
            self.release_hold(transfer)
        elif not transfer.operation.done:
            cause = causes.no_input(communicator.rank, transfer.describe(), error)
            communicator.give_up(transfer, cause, self._host.now())

    def _on_arrived(self, transfer: Transfer) -> None:
        transfer.communicator.late.discard(transfer)
        self.release_hold(transfer)

    # Receives

    def listen(self, receive: Reception) -> None:
        mailbox = receive.mailbox
        if mailbox.is_own:
            if self._rank.root.size == 1 and receive.timeout < math.inf:
                self._time_alone(receive)
            return
        if (inbox := self.inboxes.get(receive.topic)) is None:
            inbox = self.inboxes[receive.topic] = Inbox(self._engine, self._waker_for)
        inbox.communicator, inbox.mailbox = receive.communicator, mailbox
        inbox.plan, inbox.is_tagged = receive.signature, receive.tag is not None
        try:
            if len(mailbox.waiting) == 1 and not (inbox.slots or mailbox.end):
                first: Operation | None = inbox.post()
            else:
                inbox.refresh()
                first = inbox.slots[0].operation if inbox.slots else None
        except BaseException:
            receive.communicator.on_abandoned(receive)
            self.perform()
            raise
        if receive in mailbox.waiting:
            receive.first = first

    def _time_alone(self, receive: Reception) -> None:
        """A group of one has no timer, until it waits for a message from itself."""
        if receive.communicator.requests.is_live(receive):
            left = max(receive.started + receive.timeout - self._host.now(), _LEAST_WAIT_SECONDS)
            service.call_soon(service.loop().call_later, left, self._locked, self._on_due, receive)

    def _on_due(self, receive: Reception) -> None:
        self.tick()
        self._time_alone(receive)

    def collect(self, topic: bytes) -> None:
        if inbox := self.inboxes.get(topic):
            inbox.refresh()
            if inbox.is_tagged or inbox.mailbox.stopped:
                self.tidy(topic)

    def tidy(self, topic: bytes) -> None:
        if (inbox := self.inboxes.get(topic)) and not inbox.slots and inbox.mailbox.is_empty:
            del self.inboxes[topic]

    def _waker_for(self, topic: bytes) -> Waker:
        return self._host.waker(partial(self._locked, self.collect, topic))

    # Events

    def take_events(self) -> None:
        self.handle(self._engine.events())

    def handle(self, events: Sequence[tuple[int, int, int, bytes]]) -> None:
        if events and not self.is_suspended:
            now = self._host.now()
            for kind, rank, number, data in events:
                try:
                    self._handle(kind, rank, number, data, now)
                except ProtocolError as error:
                    self._rank.on_garbled(rank, error, now)
                self.perform()
            self._detect(now)
            self.strands.review()

    def tick(self) -> None:
        rank = self._rank
        if self.is_suspended:
            return
        self.take_events()
        now = self._host.now()
        self._detect(now)
        if rank.needs_sweep(now):
            self.sweep(rank.root)
            self._abandoned = deque(each for each in self._abandoned if not each.operation.done)
        for communicator, request in rank.take_due(now):
            rank.timeouts.on_due(communicator, request, self._refresh(request), now)
        rank.tick(now)

    def crash(self, error: BaseException, doing: str = "in its own work") -> None:
        """An exception has escaped nuvec's own code, so its state cannot be trusted."""
        root = self._rank.root
        if isinstance(error, MemoryError):
            cause = causes.out_of_memory(root.rank, root.name, doing)
        else:
            logger.error("an error %s", doing, exc_info=error)
            cause = causes.crashed(root.rank, root.name, causes.summary(error))
        root.fail(cause, self._host.now())
        self.perform()

    def _handle(self, kind: int, peer: int, number: int, data: bytes, now: float) -> None:
        rank, root = self._rank, self._rank.root
        if kind == EventKind.NOTICE:
            notice = notices.decode(data)
            if isinstance(notice, notices.StatusQuery | notices.StatusAnswer):
                self.surveys.on_notice(peer, notice, now)
            else:
                rank.on_notice(peer, notice, now)
        elif kind == EventKind.REPORT:
            rank.on_report(peer, number, data, now)
        elif kind == EventKind.MISMATCH:
            rank.on_mismatch(peer, number, data, now)
        elif kind == EventKind.ASKED:
            rank.on_asked(peer, number)
        elif kind == EventKind.ENDED:
            rank.on_ended(peer)
        elif kind == EventKind.CALL_FAILED:
            self.strands.on_call_failed(data, now)
        elif kind == EventKind.NO_MEMORY:
            root.fail(causes.out_of_memory(root.rank, root.name, "for an array in transit"), now)
        else:
            root.fail(causes.crashed(root.rank, root.name, data.decode(errors="replace")), now)

    def _detect(self, now: float) -> None:
        is_due = now >= self._rank.detector.decide_at
        self._rank.detect(now, is_due and (self.is_cut_off or self._host.is_unacknowledged()))

    def _catch_up(self) -> dict[bytes, NativeCalls]:
        """Before a snapshot, since a program that is blocked does not look at its calls."""
        self.sweep(self._rank.root)
        for topic in list(self.inboxes):
            self.collect(topic)
        return self.strands.look()

    def _refresh(self, request: Request) -> bool:
        """Bring the protocol up to date on it. Returns whether a receive's message is arriving."""
        if isinstance(request, Transfer):
            if request.operation.done:
                self._on_done(request)
            return False
        self.collect(request.topic)
        return request.topic in self.inboxes and self.inboxes[request.topic].is_arriving

    # Actions

    def perform(self) -> None:
        """Carry out the actions that have gathered, and those that they lead to."""
        if self._is_performing:
            return
        self._is_performing = True
        try:
            while self._actions:
                batch = deque(self._actions)
                self._actions.clear()
                try:
                    while batch:
                        self._perform(batch.popleft())
                finally:
                    self._actions[:0] = batch
        finally:
            self._is_performing = False

    def ending_of(self, communicator: Communicator) -> Future[None]:
        """Done once the communicator has ended; the job's own, once everything is released."""
        context = communicator.context
        if context in self._endings:
            return self._endings[context]
        future = _running_future()
        if context in self._rank.communicators and not self._endings[b""].done():
            self._endings[context] = future
        else:
            future.set_result(None)
        return future

    def release(self, deadline: Callable[[], float] | None) -> None:
        self._host.release(deadline, partial(self._locked, self._on_released))

    def _perform(self, action: actions.Action) -> None:
        engine, host, rank = self._engine, self._host, self._rank
        match action:
            case actions.Wake():
                receive = cast(Reception, action.request)
                if receive.wildcard:
                    receive.wildcard.choose()
                if receive.waker:
                    receive.waker.wake()
            case actions.Collect():
                self.collect(action.topic)
            case actions.Tell():
                engine.tell(action.peer, notices.encode(action.notice))
            case actions.Alarm():
                engine.alarm(notices.encode(action.notice))
            case actions.Drop():
                if operation := getattr(action.request, "operation", None):
                    operation.drop()
            case actions.Allow():
                cast(Transfer, action.request).operation.allow()
            case actions.Pause():
                engine.pause(action.tag, action.paused)
            case actions.Discard():
                self._discard(*action)
            case actions.Dial():
                host.dial(action.peer, partial(self._locked, self._on_dialled, action.peer))
            case actions.Confirm():
                confirm = cast(Transfer, action.request)
                row = np.array(action.problem.encode(), f"S{confirm.size}")
                confirm.source = np.frombuffer(row.tobytes(), np.uint8)
                self.release_hold(confirm)
            case actions.Unhealthy():
                self.strands.review()
                if not action.context:
                    host.stop_waiting_for_forming()
                cause = action.cause
                lost = self._rank.in_job(cause.ranks)
                launch_report.record(cause.error, lost, is_split=bool(action.context))
                for waker in self.watchers.pop(action.context, ()):
                    waker.wake()
            case actions.Seal():
                host.seal(action.wait, partial(self._locked, self._on_sealed))
            case actions.Forget():
                for topic, inbox in list(self.inboxes.items()):  # with messages for no receive
                    if inbox.communicator.context == action.context:
                        self.inboxes.pop(topic).discard(0, actions.LAST_SERIAL)
                if ending := self._endings.pop(action.context, None):
                    ending.set_result(None)
            case actions.Release():
                self.release(lambda: min(rank.root.life.deadline, rank.give_up_at))
            case actions.SetTimer():
                host.set_timer(action.at, partial(self._locked, self.tick))
            case actions.Log():
                logger.log(action.level, "%s", action.text)

    def _discard(self, tag: bytes, peer: int, first: int, last: int) -> None:
        self._engine.discard(tag, peer, first, last)
        topic = frames.message_topic(tag, peer, self._rank.job.rank)
        if inbox := self.inboxes.get(topic):
            inbox.discard(first, last)
            self._actions.append(actions.Collect(topic))

    def _on_dialled(self, peer: int, problem: notices.Cause | None) -> None:
        self._rank.on_dialled(peer, problem, self._host.now())
        self.strands.on_dialled(peer, problem)

    def _on_sealed(self) -> None:
        self._rank.on_sealed()
        self.tick()

    def _on_released(self) -> None:
        self.inboxes.clear()
        self._abandoned.clear()
        self._workers.close()
        for ending in self._endings.values():
            if not ending.done():
                ending.set_result(None)


def _running_future() -> Future[None]:
    """One that those who wait for it cannot cancel."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    return future
