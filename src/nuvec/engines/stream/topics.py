"""Matches frames with operations, with no I/O: rules 1, 3, 5 and 6 of `engines/base.py`.

`src/native/core/topics.c` does the same in C.
"""

from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from nuvec.engines.base import EventKind
from nuvec.engines.stream.operation import StreamOperation
from nuvec.wire import frames
from nuvec.wire.frames import TAG_BYTES, Header, ProtocolError

Claim: TypeAlias = tuple[StreamOperation, int]  # the operation and move that take a frame
Emit: TypeAlias = Callable[[EventKind, int, int, bytes], None]


class Frame(NamedTuple):
    header: Header
    call: bytes
    payload: bytes

    @property
    def weight(self) -> int:
        return len(self.payload) + len(self.call) + frames.UNEXPECTED_OVERHEAD


class _Backlog:
    """A topic's unexpected frames from one link, in the order of their arrival."""

    __slots__ = ("_ascending", "frames")

    def __init__(self) -> None:
        self.frames: deque[Frame] = deque()
        self._ascending = True  # no frame has a lower serial than the one before it

    def append(self, frame: Frame) -> None:
        if self.frames and frame.header.serial < self.frames[-1].header.serial:
            self._ascending = False
        self.frames.append(frame)

    def remove(self, first: int, last: int) -> list[Frame]:
        """Take out the frames with serials from `first` to `last`."""
        kept, removed = self.frames, []
        if self._ascending:
            start = bisect_left(kept, first, key=lambda frame: frame.header.serial)
            kept.rotate(-start)
            while kept and first <= kept[0].header.serial <= last:
                removed.append(kept.popleft())
            kept.rotate(start)
        else:
            self.frames = deque()
            for frame in kept:
                (removed if first <= frame.header.serial <= last else self.frames).append(frame)
        return removed


class _Topic:
    """Exists only while it has an operation or an unexpected frame."""

    __slots__ = ("backlogs", "first", "later")

    def __init__(self) -> None:
        self.first: StreamOperation | None = None
        self.later: OrderedDict[StreamOperation, None] = OrderedDict()
        self.backlogs: dict[int, _Backlog] = {}  # by link; none is empty


class Topics:
    def __init__(
        self,
        links: int,
        schedule: Callable[[StreamOperation], None],
        emit: Emit,
        fail_link: Callable[[int, Exception], None],
    ) -> None:
        """`fail_link` is called if an operation cannot take a frame that was kept for it."""
        self.unexpected_bytes = [0] * links
        self._schedule, self._emit, self._fail_link = schedule, emit, fail_link
        self._topics: dict[bytes, _Topic] = {}
        self._by_tag: dict[bytes, dict[bytes, _Topic]] = {}
        self._paused: set[bytes] = set()

    def add(self, operation: StreamOperation) -> None:
        topic = self._ensure(operation.topic)
        if topic.first:
            topic.later[operation] = None
        else:
            topic.first = operation
            self._activate(topic)

    def remove(self, operation: StreamOperation) -> None:
        topic = self._topics[operation.topic]
        if topic.first is not operation:
            del topic.later[operation]
        elif topic.later:
            topic.first, _ = topic.later.popitem(last=False)
            self._activate(topic)
        else:
            topic.first = None
            self._forget_if_empty(operation.topic, topic)

    def claim(self, link: int, header: Header, call: bytes) -> Claim | None:
        """Find the move that takes a frame. None means that the frame is unexpected."""
        topic = self._topics.get(header.topic)
        operation = topic.first if topic else None
        if not operation or not operation.active or not operation.progress.expected.get(link):
            return None
        progress = operation.progress
        serial = progress.peer_serials.get(link)
        if serial is None:
            if operation.call and call != operation.call:
                operation.active = False
                self._emit(EventKind.MISMATCH, link, operation.serial, call)
                return None
            operation.received_call = call
        elif serial != header.serial:
            return None
        move = progress.accept(link, header)
        if header.flags & frames.ASKS:
            self._emit(EventKind.ASKED, link, header.serial, call)
        return operation, move

    def keep_unexpected(self, link: int, frame: Frame) -> None:
        total = self.unexpected_bytes[link] + frame.weight
        if total > frames.MAX_UNEXPECTED:
            raise ProtocolError("more unclaimed data than the limit")
        backlogs = self._ensure(frame.header.topic).backlogs
        if link not in backlogs:
            backlogs[link] = _Backlog()
        backlogs[link].append(frame)
        self.unexpected_bytes[link] = total

    def discard(self, tag: bytes, link: int, first: int, last: int) -> None:
        for key, topic in list(self._by_tag.get(tag, {}).items()):
            if backlog := topic.backlogs.get(link):
                self.unexpected_bytes[link] -= sum(f.weight for f in backlog.remove(first, last))
                if not backlog.frames:
                    del topic.backlogs[link]
                    self._forget_if_empty(key, topic)

    def pause(self, tag: bytes, paused: bool) -> None:
        if paused:
            self._paused.add(tag)
        elif tag in self._paused:
            self._paused.remove(tag)
            for topic in self._by_tag.get(tag, {}).values():
                self._activate(topic)

    def clear(self) -> list[StreamOperation]:
        """Forget everything. Returns the operations that there were."""
        operations = [o for t in self._topics.values() if t.first for o in (t.first, *t.later)]
        self._topics, self._by_tag, self._paused = {}, {}, set()
        self.unexpected_bytes = [0] * len(self.unexpected_bytes)
        return operations

    def _ensure(self, key: bytes) -> _Topic:
        topic = self._topics.get(key)
        if topic is None:
            topic = self._topics[key] = _Topic()
            self._by_tag.setdefault(key[:TAG_BYTES], {})[key] = topic
        return topic

    def _forget_if_empty(self, key: bytes, topic: _Topic) -> None:
        if not topic.first and not topic.backlogs:
            tag = key[:TAG_BYTES]
            del self._topics[key], self._by_tag[tag][key]
            if not self._by_tag[tag]:
                del self._by_tag[tag]

    def _activate(self, topic: _Topic) -> None:
        """Let a topic's first operation begin, unless it has already, or its tag is paused."""
        operation = topic.first
        if not operation or operation.begun:
            return
        if self._paused and operation.topic[:TAG_BYTES] in self._paused:
            return
        operation.begun = operation.active = True
        for link in list(topic.backlogs) if topic.backlogs else ():
            kept = topic.backlogs[link].frames
            try:
                self._offer(link, kept)
            except (ProtocolError, MemoryError) as error:
                operation.active = False
                self._fail_link(link, error)
            if not kept:
                del topic.backlogs[link]
        self._schedule(operation)

    def _offer(self, link: int, kept: deque[Frame]) -> None:
        # A peer sends one operation's frames before the next one's, so a refusal ends the search.
        while kept and (claim := self.claim(link, kept[0].header, kept[0].call)):
            frame = kept.popleft()
            self.unexpected_bytes[link] -= frame.weight
            claim[0].progress.deliver_later(claim[1], frame.payload)
