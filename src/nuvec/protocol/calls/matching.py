"""Which receive gets which message, for one sender and one tag.

1. Message k goes to the k-th receive that has not ended, whatever order they are awaited in.
2. A receive claims its message only at the end of its await. One that ends in any other way, by a
   cancel, a timeout or a message of the wrong kind, leaves the message to the next.
3. Nothing is claimed while the ranks settle an abort of the tag, since some messages may be void.
"""

from collections import OrderedDict, deque
from typing import Any

import msgspec

from nuvec.protocol.actions import Collect, Outbox, Wake
from nuvec.protocol.calls.requests import Request, label
from nuvec.wire import calls
from nuvec.wire.notices import Cause

ANYTHING = "*"  # as what a receive expects: an array or an object, from whichever rank


class Message(msgspec.Struct, gc=False):
    arrival: int  # this rank's latest serial when it was reported
    serial: int  # the sender's
    description: str
    size: int
    data: Any


class Receive(Request):
    __slots__ = (
        *(name for name in Request.__annotations__ if name != "is_further_part"),
        *("arrival", "expected", "is_watched", "mailbox", "message"),
    )

    expected: str | None  # a description, or `None` for any array
    mailbox: "Mailbox"  # once it has started
    message: Message | None  # once it is claimed
    is_watched: bool  # somebody has to be told when a message is there for it
    arrival: int  # of the first message that was there for it

    @property
    def is_live(self) -> bool:
        return self.cause is None and self.message is None and not self.abandoned

    def describe(self) -> str:
        tagged = "" if self.tag is None else f" with tag {label(self.tag)}"
        sender = "" if self.expected == ANYTHING else f" from rank {self.peer}"
        return f"{self.signature.name}{sender}{tagged}"

    def accepts(self, description: str) -> bool:
        return self.expected in (description, ANYTHING) or (
            self.expected is None and description != calls.OBJECT
        )


class Mailbox:
    """The receives stand in three queues, in call order. The split keeps each change cheap."""

    def __init__(self, outbox: Outbox, topic: bytes, paused: bool, is_own: bool) -> None:
        self.topic = topic
        self.paused = paused
        self.is_own = is_own  # the sender is this rank, so no engine has any of its messages
        self.end: Cause | None = None  # why no more will come than the engine already has
        self.stopped = False  # and that not even a message that is arriving is waited for
        self._outbox = outbox
        self._matched: dict[Receive, Message] = {}  # checked against their messages
        self._ready: OrderedDict[Receive, None] = OrderedDict()  # one of `_messages` is theirs
        self.waiting: OrderedDict[Receive, None] = OrderedDict()
        self._messages: deque[Message] = deque()

    @property
    def is_empty(self) -> bool:
        return not (self.waiting or self._messages or self._matched)

    def receives(self) -> list[Receive]:
        return [*self._matched, *self._ready, *self.waiting]

    def add(self, receive: Receive) -> None:
        self.waiting[receive] = None
        if self._messages:
            self._promote()

    def has_one_for(self, receive: Receive) -> bool:
        return not self.paused and (receive in self._ready or receive in self._matched)

    def on_message(self, serial: int, description: str, size: int, data: Any) -> None:
        message = Message(self._outbox.serial, serial, description, size, data)
        first = None if self._messages or self.paused else next(iter(self.waiting), None)
        if first is None or not first.accepts(description):
            self._messages.append(message)
            self._promote()
            return
        del self.waiting[first]  # As `_promote` and `match` would, at once.
        self._matched[first], first.arrival = message, message.arrival
        if first.is_watched:
            self._outbox.add(Wake(first))

    def put_back(self, message: Message) -> None:
        while self._matched:
            self._unmatch_last()
        self._messages.appendleft(message)
        self._promote()
        self._collect()

    def match(self, receive: Receive) -> tuple[Receive, Message] | None:
        """Check the receives up to this one. Gives the first whose message is of the wrong kind."""
        while receive in self._ready and not self.paused:
            first, message = next(iter(self._ready)), self._messages[0]
            if not first.accepts(message.description):
                return first, message
            del self._ready[first]
            self._matched[first] = self._messages.popleft()
        return None

    def claim(self, receive: Receive) -> Message | None:
        return None if self.paused else self._matched.pop(receive, None)

    def remove(self, receive: Receive) -> None:
        while receive in self._matched:
            self._unmatch_last()
        self._ready.pop(receive, None)
        self.waiting.pop(receive, None)
        if self._messages:
            self._promote()
        self._collect()

    def discard(self, first: int, last: int) -> None:
        """Drop the messages with these serials."""
        while self._matched:
            self._unmatch_last()
        self._messages = deque(m for m in self._messages if not first <= m.serial <= last)
        while len(self._ready) > len(self._messages):
            receive, _ = self._ready.popitem()
            self.waiting[receive] = None
            self.waiting.move_to_end(receive, last=False)
            self._outbox.add(Wake(receive))

    def resume(self) -> None:
        self.paused = False
        for receive in (*self._matched, *self._ready):
            self._outbox.add(Wake(receive))
        self._collect()

    def close(self, cause: Cause, stopped: bool) -> None:
        self.end, self.stopped = cause, stopped
        self._collect()

    def _collect(self) -> None:
        if not self.is_own:
            self._outbox.add(Collect(self.topic))

    def _promote(self) -> None:
        while self.waiting and len(self._ready) < len(self._messages):
            receive, _ = self.waiting.popitem(last=False)
            receive.arrival = self._messages[len(self._ready)].arrival
            self._ready[receive] = None
            if receive.is_watched:
                self._outbox.add(Wake(receive))

    def _unmatch_last(self) -> None:
        receive, message = self._matched.popitem()
        self._messages.appendleft(message)
        self._ready[receive] = None
        self._ready.move_to_end(receive, last=False)
