"""Small untagged calls that the native engine starts, numbers and ends with no Python.

1. The path opens when an ordinary call has gone well and left the protocol nothing to do. It is
   given the protocol's counters, and how far it may move them.
2. It takes only calls like an earlier one, whose *recipe* it has, and only one at a time.
3. Taking the session's lock closes it. The protocol is then told of the calls that have ended, and
   one that has not becomes an ordinary call. So the protocol never sees a state that is out of
   date, and alone decides what anything that goes wrong means.
4. A call that has to sleep, is given up or goes wrong takes that lock.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol, TypeAlias

from nuvec.config import thresholds
from nuvec.engines.base import UNLIMITED, Operation
from nuvec.engines.native import NativeEngine
from nuvec.protocol.calls.requests import ALL
from nuvec.protocol.communicator import Communicator
from nuvec.protocol.failure import causes
from nuvec.protocol.rank import Rank
from nuvec.runtime.driver import Driver
from nuvec.runtime.operations import Owner, Reception, Transfer
from nuvec.runtime.recipes import Recipe, Recipes, Role
from nuvec.runtime.waiting.call import Refusal, Waitable
from nuvec.runtime.waiting.waiters import cancels_of, current_task

# A recipe, when its call started and ended, a received message's serial, and the array's size.
Ended: TypeAlias = tuple[Recipe, float, float, int, int]


class Mutex(Protocol):
    def acquire(self) -> object: ...
    def release(self) -> None: ...


class FastPath:
    """Under the session's lock, which `closing` takes and releases."""

    _communicator: Communicator  # for which it was last opened

    def __init__(
        self,
        owner: Owner,
        rank: Rank,
        engine: NativeEngine,
        driver: Driver,
        now: Callable[[], float],
        mutex: Mutex,
    ) -> None:
        self._owner, self._rank, self._driver = owner, rank, driver
        callbacks = now, current_task, cancels_of, self._catch_up, self._resume
        self._native = native = engine.fast_path(*callbacks, mutex.acquire, mutex.release)
        self.closing: AbstractContextManager[object] = native
        self.start, self.key_of = native.start, native.key_of

    def open(self, communicator: Communicator, timeout: float, yield_at: float) -> None:
        """`timeout` is that of a call that names none."""
        recipes: Recipes = communicator.recipes
        outbox, guard = self._rank.outbox, communicator.guard
        if communicator.life.error or guard.awaited or self._driver.delay:
            return
        if outbox.tick_at > yield_at + timeout:  # Only a tick looks at a call that is not awaited.
            return
        to_send = to_receive = UNLIMITED
        for peer in recipes.destinations:
            to_send = min(to_send, communicator.room_to_send(peer))
        for peer, topic in recipes.sources.items():
            is_idle = topic in self._driver.inboxes and not self._driver.inboxes[topic].slots
            to_receive = min(to_receive, communicator.room_to_receive(peer) if is_idle else 0)
        self._communicator = communicator
        counters = guard.owner_id, outbox.serial, communicator.tags.untagged.number
        yields = yield_at, thresholds.YIELD_SECONDS
        self._native.open(recipes.by_key, *counters, to_send, to_receive, *yields)

    def after_fork(self, lock: AbstractContextManager[object]) -> None:
        self.closing = lock
        self._native.take_log()

    def _catch_up(self) -> None:
        try:
            ended, call = self._native.take_log()
            self._report(ended)
            if call:
                call.hand_over(self._take_over)
            self._driver.perform()
        except Exception as error:
            self._driver.crash(error)

    def _resume(self, call: Any) -> Waitable[Any]:
        """The ordinary call that stands for a fast one from now on."""
        with self.closing:
            request: Waitable[Any] | None = call.request
            return request or Refusal(
                causes.to_error(self._rank.root.life.stopped or causes.CLOSED)
            )

    def _report(self, ended: list[Ended]) -> None:
        communicator, tracer = self._communicator, self._rank.outbox.tracer
        for recipe, started, now, their_serial, size in ended:
            plan, peer = recipe.ordinary.plan, recipe.ordinary.peer
            if tracer:
                number = communicator.tags.untagged.number if peer == ALL else 0
                tracer.on_fast_call(communicator.context, plan, number, peer, size, started, now)
            if peer == ALL:
                communicator.on_fast_collective(plan, recipe.size, started, now)
            elif recipe.role is Role.SEND:
                send = Transfer(plan, None, None, size)
                send.peer, send.topic = peer, recipe.topic
                communicator.on_fast_send(send, started, now)
            else:
                communicator.on_fast_receive(plan, peer, their_serial, size, now - started)

    def _take_over(
        self,
        recipe: Recipe,
        operation: Operation,
        x: Any,
        out: Any,
        target: Any,
        started: float,
        task: object,
        cancels: int,
    ) -> Transfer | Reception:
        """Start the ordinary call, around the operation that the engine has already."""
        communicator, ordinary = self._communicator, recipe.ordinary
        common = self._owner, communicator, ordinary.timeout
        if recipe.read and recipe.role is Role.RECEIVE:
            expected = recipe.note.decode() or None
            receive = Reception(ordinary.plan, ordinary.peer, expected, recipe.read)
            receive.owner, receive.communicator, receive.timeout = common
            mailbox = communicator.start_receive(receive, None, None, started)
            assert mailbox is not None
            self._driver.inboxes[receive.topic].adopt(operation)
            self._driver.listen(receive, mailbox)
            return receive
        make_result, source = ordinary.make_result, x if recipe.reads_x else None
        if make_result and out is not None:
            make_result = partial(make_result, out)
        transfer = Transfer(ordinary.plan, source, target, recipe.size, make_result, recipe.note)
        transfer.owner, transfer.communicator, transfer.timeout = common
        transfer.peer, transfer.fills_out = ordinary.peer, recipe.fills_out
        transfer.operation = operation
        if recipe.role is Role.SEND:
            communicator.start_send(transfer, None, None, started)
        else:
            communicator.start_collective(transfer, None, None, task, started)
            communicator.guard.cancels = cancels
        return transfer
