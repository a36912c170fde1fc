"""One run of `load`, a step or a handler: where it has got to, its tag, and its closing call."""

import asyncio
import contextlib
import enum
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from nuvec import AbortedError, Group, MismatchError, NuvecError
from nuvec.api.internal import (
    NATIVE,
    Activity,
    Calls,
    Tag,
    abort_plain_calls,
    context_of,
    current_activity,
    may_block,
    message_balance,
    splits_of,
)
from nuvec.serving.awaits import ends_of
from nuvec.serving.failures import ReturnedEarly

T = TypeVar("T")

_NO_BALANCE = np.iinfo(np.int64).min


class Stopped(Exception):
    """The caller or another rank ended the request."""


class State(enum.IntEnum):
    """Where one rank is in `load`, a step or a handler."""

    BUSY = 0  # in the user's own code, or moving data
    BLOCKED = 1  # waiting in a call
    PAUSED = 2  # waiting for the reader of its stream
    RETURNED = 3
    FAILED = 4  # or stopped, and its code has ended


class Look(NamedTuple):
    """What a rank tells rank 0 of one activity. It changes whenever that gets any further."""

    state: int
    progress: int = 0
    calls: list[str] = []  # noqa: RUF012 (if it is blocked: those that may never end)
    is_held: bool = False  # its own code is in those, and not just a task or a thread beside it
    is_alone: bool = False  # nothing else on this rank could make a call for it

    @property
    def is_done(self) -> bool:
        return self.state >= State.RETURNED


class Watched(Activity):
    state = State.BUSY  # never `BLOCKED`, which only a look can tell
    thread = 0  # the one that runs its code, if that is blocking
    task: asyncio.Task[Any] | None = None  # while its code runs, if that is async

    def call(
        self, blocking: dict[object, Activity], function: Callable[[Any], T], argument: object
    ) -> T:
        """Run blocking code as this activity, in this thread. `blocking` is the tagger's."""
        current_activity.set(self)
        self.thread, blocking[self] = threading.get_ident(), self
        try:
            return function(argument)
        finally:
            del blocking[self]
            current_activity.set(None)

    def holding(self, calls: Calls) -> list[object] | None:
        """The sleepers that its own code cannot get past, or `None` if that is known to be busy."""
        if self.task:
            return [*ends_of(self.task, calls.awaited), *calls.awaited.keys() & {NATIVE}]
        return [each for each in (self.thread, NATIVE) if each in calls.awaited]

    def look(self, with_native: bool = True) -> Look:
        calls, state = self.calls(with_native), self.state
        if calls.are_moving and state is not State.PAUSED:
            return Look(State.BUSY, calls.made)
        awaited = calls.awaited
        if state is not State.BUSY or not awaited or (holding := self.holding(calls)) is None:
            return Look(state, calls.made if state is State.BUSY else 0)
        endless = {call for each in holding or awaited for call in awaited.get(each, ())}
        is_shared = self.strays or self.is_shared or NATIVE in endless
        is_alone = self.thread in holding and not is_shared
        return Look(State.BLOCKED, calls.made, sorted(endless), bool(holding), is_alone)


class Tagged(Watched):
    """An activity in a `tagged` block on the group and on its splits. Any thread may leave it."""

    def __init__(self, group: Group, tag: str) -> None:
        self._tag = tag
        self._open = [each.tagged(tag) for each in (group, *splits_of(group))]
        self._views = [block.__enter__() for block in self._open]
        self._has_left = self._is_aborted = False
        self.view = self._views[0]
        super().__init__(self.view)

    def on_split(self, child: Group) -> None:
        super().on_split(child)
        block = child.tagged(self._tag)
        self._views.append(block.__enter__())
        self._open.append(block)
        if self._has_left:
            self.leave(Stopped() if self._is_aborted else None)

    def leave(self, error: BaseException | None = None) -> None:
        """With an error, this aborts the blocks on every rank. Only the first call counts."""
        self._has_left, self._is_aborted = True, self._is_aborted or error is not None
        while self._open:
            try:
                block = self._open.pop()
            except IndexError:  # Another thread is leaving too.
                break
            block.__exit__(None if error is None else type(error), error, None)
        del self._views[1:]  # These kept its split groups open.

    @may_block
    async def close(self, flag: bool = False) -> bool:
        """Leave, once the user's code has returned on every rank. Gives whether any set `flag`."""
        view = self.view
        # The shape is unlike any of the user's, so that it cannot pair with a call of theirs.
        mine = np.empty((view.size + 1, 1, 1, 1, 1, 1, 1), np.int64)
        mine.fill(_NO_BALANCE)
        mine[view.rank], mine[-1] = sum(map(message_balance, self._views)), flag
        self.state = State.RETURNED
        try:
            await view.all_max(mine, out=mine, timeout=math.inf)  # `watch.py` bounds this.
        except MismatchError as error:
            raise ReturnedEarly from error
        *balances, flagged = mine.ravel().tolist()
        if sum(balances):
            # An abort drops the unread messages, which would fill the window that all tags share.
            # The barrier keeps it from hitting a rank that is still in the call above.
            with contextlib.suppress(AbortedError):
                await view.barrier(timeout=math.inf)
            self.leave(Stopped())
        self.leave()
        return bool(flagged)


async def settle(group: Group, context: bytes, tag: Tag) -> None:
    """On every rank: reset a tag of the user's, which a stopped request has made calls under.

    The ranks may have made different calls under it, which the next request's would pair with.
    A collective that is like no other aborts those, and passes only once none is left.
    """
    current_activity.set(None)
    for each in (group, *splits_of(group)):
        if context_of(each) == context:
            abort_plain_calls(each, tag)
            while each.health():
                with contextlib.suppress(NuvecError), each.tagged(tag) as view:
                    await view.all_min(np.zeros((1,) * 8, np.int8), timeout=math.inf)
                    break
                await asyncio.sleep(0.001)
