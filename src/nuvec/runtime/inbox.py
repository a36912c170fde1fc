"""The engine's receives for one mailbox: one for each receive that still lacks a message.

The engine puts each message in memory of its own, whatever was expected, so neither a cancel nor a
wrong shape can lose one. An inbox outlives its mailbox while a message is partly in.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, cast

import msgspec
import numpy as np

from nuvec.engines.base import UNLIMITED, Engine, Operation
from nuvec.plans.moves import SIZED
from nuvec.protocol.calls.matching import Mailbox
from nuvec.protocol.communicator import Communicator
from nuvec.runtime.operations import CachedPlan, Reception
from nuvec.runtime.waiting.waiters import Waker
from nuvec.wire import calls

_NUMBER_BYTES = calls.NUMBER.size


class _Slot(msgspec.Struct, gc=False):
    operation: Operation
    # On MLX's wire these are fixed beforehand, since a message does not describe itself.
    description: str
    data: Any


class Inbox:
    """Under the session's lock."""

    communicator: Communicator
    mailbox: Mailbox
    plan: CachedPlan  # of the latest receive
    is_tagged: bool  # An untagged one is kept when it is empty, since there is one per rank.

    def __init__(self, engine: Engine, waker_for: Callable[[bytes], Waker]) -> None:
        """`waker_for` gives a waker that has a topic's inbox refreshed."""
        self.slots: deque[_Slot] = deque()
        self._engine, self._waker_for = engine, waker_for
        self._own_waker: Waker | None = None
        self._waker: Waker | None = None  # keeps the descriptor open that the engine writes to

    @property
    def is_arriving(self) -> bool:
        return bool(self.slots) and not self.slots[0].operation.expecting

    def refresh(self) -> None:
        """Report the messages that are in, and see that somebody is woken by the next."""
        mailbox, slots = self.mailbox, self.slots
        while mailbox.waiting:
            if len(slots) < len(mailbox.waiting) and not mailbox.stopped:
                self.post()
            elif slots and slots[0].operation.complete:
                self._report(slots.popleft())
            elif mailbox.stopped or (mailbox.end and not mailbox.paused and not self.is_arriving):
                self.communicator.requests.on_starved(mailbox)
            elif not (self._watch() and slots[0].operation.complete):
                return self._withdraw()
        if mailbox.stopped:
            self.communicator.requests.on_starved(mailbox)
            self.discard(0, UNLIMITED)
        if self._own_waker or slots:
            self._cancel_waker()
            self._withdraw()

    def discard(self, first: int, last: int) -> None:
        """Drop the slots that have taken a message with one of these serials."""
        kept: deque[_Slot] = deque()
        for slot in reversed(self.slots):
            serial = slot.operation.peer_serial()
            if self.mailbox.stopped or (serial and first <= serial <= last):
                slot.operation.drop()
            else:
                kept.appendleft(slot)
        self.slots.clear()
        self.slots.extend(kept)

    def post(self) -> Operation:
        description, data = self.plan.call.decode(), None
        if description:
            data = np.empty(calls.read_description(description)[2], np.uint8)
        operation = self._engine.enqueue(
            self.plan.compiled, 0, self.mailbox.topic, b"", b"", UNLIMITED, (None, data)
        )
        self.slots.append(_Slot(operation, description, data))
        return operation

    def _report(self, slot: _Slot) -> None:
        operation, description, data = slot.operation, slot.description, slot.data
        if data is None:
            description = operation.peer_call()[_NUMBER_BYTES:].decode("ascii", "replace")
            data = operation.take(SIZED)
        self.mailbox.on_message(operation.peer_serial(), description, len(data), data)

    def _withdraw(self) -> None:
        # On MLX's wire a slot must stay, or its bytes would be taken for a later call's.
        slots = self.slots
        while len(slots) > len(self.mailbox.waiting) and slots[-1].data is None:
            if not slots[-1].operation.withdraw():
                break
            slots.pop()

    def _watch(self) -> bool:
        """Returns whether the first slot is done already.

        A lone receive is woken directly. Of several, any may be waiting on a loop that is busy or
        not be awaited at all, so the service loop looks after them.
        """
        self._cancel_waker()
        waker = cast(Reception, next(iter(self.mailbox.waiting))).waker
        if len(self.mailbox.waiting) > 1:
            waker = self._own_waker = self._waker_for(self.mailbox.topic)
        elif waker is None:
            return False
        self._waker = waker
        return self.slots[0].operation.notify(waker.descriptor, waker.token)

    def _cancel_waker(self) -> None:
        if self._own_waker:
            self._own_waker.cancel()
            self._own_waker = None
