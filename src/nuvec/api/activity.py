"""Which calls belong to a piece of code that a service runs: `load`, a step, or a handler."""

import contextvars
import math
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

from nuvec.api.scope import Scoped
from nuvec.net import service
from nuvec.protocol.calls.matching import Receive
from nuvec.protocol.calls.requests import ALL, Block, Request, Tag, label
from nuvec.protocol.communicator import Communicator
from nuvec.protocol.failure import causes
from nuvec.runtime.session import Session
from nuvec.runtime.waiting.waiters import Waker, running_loop, sleeper_of

# What the descriptions of native code's calls start with, here and in the job's status.
NATIVE = "MLX's"

# How a tag has been used. The last is for messages of code that is no activity's.
_SENDS, _RECEIVES, _COLLECTIVES, _OUTSIDE = 1, 2, 4, 8
_MOST_STRAYS = 256
_ENDED = "the request that made its calls has ended"

current_activity: contextvars.ContextVar["Activity | None"] = contextvars.ContextVar(
    "nuvec_activity", default=None
)


class Calls(NamedTuple):
    """An activity's calls on this rank, at one moment."""

    made: int
    are_moving: bool  # a message is on its way in or out
    # By who waits, as in `sleeper_of`, or `NATIVE`: its calls that have no timeout of their own.
    awaited: dict[object, list[str]]

    @property
    def threads(self) -> list[object]:
        """Those that wait in a call."""
        return [each for each in self.awaited if isinstance(each, int | str)]


class Activity:
    """Its code makes calls in a context where it is the `current_activity`, from any thread.

    They get its tag if they have none, on whichever group of the job. A call is a *stray* if an
    abort of that tag would miss it.
    """

    made = 0
    is_shared = False  # a thread outside its context has made calls meanwhile

    def __init__(self, group: Scoped) -> None:
        """`group` is its view, unless the code has no tag."""
        self.scope = group._scope
        self.strays: dict[tuple[bytes, Tag | None], int] = {}  # the latest, by context and tag

    def on_stray(self) -> None:
        """In the caller's thread, perhaps under the lock."""

    def on_split(self, child: Any) -> None:
        """Close the new group once nothing refers to it."""
        scope = child._scope
        closing = scope.session.close, scope.communicator
        weakref.finalize(scope.plans, service.call_soon, *closing).atexit = False

    def note_stray(self, communicator: Communicator, call: Request | None, tag: Tag | None) -> None:
        key, ways = (communicator.context, tag), _COLLECTIVES
        if call and call.peer != ALL:
            ways = _RECEIVES if isinstance(call, Receive) else _SENDS
        if ways & ~self.strays.get(key, 0):
            # A new one each time, since other threads read it.
            strays = dict(list(self.strays.items())[-_MOST_STRAYS:])
            self.strays = strays | {key: ways | strays.get(key, 0)}
            self.on_stray()

    def calls(self, with_native: bool) -> Calls:
        """Native code's calls have no tag, so the caller has to say whether they are this one's."""
        return self.scope.session.do(self._calls, with_native)

    def end_awaited_calls(self) -> None:
        """They raise `AbortedError`, strays too."""
        self.scope.session.do(self._end_awaited_calls)

    def _calls(self, with_native: bool) -> Calls:
        driver, usual = self.scope.session.driver, (self.scope.default_timeout, math.inf)
        made, are_moving = self.made, False
        awaited: dict[object, list[str]] = {}
        for communicator, request in self._in_flight():
            if isinstance(request, Receive):
                inbox = driver.inboxes.get(request.topic)
                are_moving |= bool(inbox and inbox.is_arriving)
            elif request.peer != ALL:
                are_moving |= not communicator.requests.window.is_blocked(request)
            if waker := _waker_of(request):
                endless = awaited.setdefault(sleeper_of(waker), [])
                if request.timeout in usual:
                    endless.append(request.describe())
        for native in driver.strands.look().values() if with_native else ():
            made += native.collectives
            if native.waiting:
                awaited[NATIVE] = [NATIVE]
        return Calls(made, are_moving, awaited)

    def _end_awaited_calls(self) -> None:
        for communicator, request in self._in_flight():
            if _waker_of(request) and communicator.requests.is_live(request):
                cause = causes.aborted(communicator.rank, label(request.tag), _ENDED)
                if isinstance(request, Receive):
                    communicator.requests.end([request], cause)
                else:
                    communicator.give_up(request, cause, self.scope.session.host.now())

    def _in_flight(self) -> list[tuple[Communicator, Request]]:
        session, own = self.scope.session, self.scope.tag
        session.driver.sweep(session.rank.root)
        return [
            (communicator, request)
            for communicator in session.rank.communicators.values()
            for request in _requests_of(communicator)
            if request.tag == own or (communicator.context, request.tag) in self.strays
            # Another thread's untagged receive may well be one that listens in the background.
            if request.tag is not None or own is None or request.peer == ALL
        ]


class Tagger:
    """A job's `Services.tagger`."""

    def __init__(self, session: Session) -> None:
        self._session = weakref.ref(session)
        self._loop = running_loop()  # the service's, whose own calls are no step's
        # Per service, its step or `load`. What other threads call meanwhile may be on its behalf.
        self.blocking: dict[object, Activity] = {}
        # The latest, as in `Activity.strays`. Any thread may add one.
        self.outside: OrderedDict[tuple[bytes, Tag | None], int] = OrderedDict()
        session.do(self._note_listeners, session)

    def _note_listeners(self, session: Session) -> None:
        for communicator in session.rank.communicators.values():
            for request in _requests_of(communicator):
                self._note_outside(communicator, request, request.tag)

    def _note_outside(
        self, communicator: Communicator, call: Request | None, tag: Tag | None
    ) -> None:
        if tag is not None and call and call.peer != ALL:
            self.outside[communicator.context, tag] = _OUTSIDE
            if len(self.outside) > _MOST_STRAYS:
                self.outside.popitem(last=False)

    def tag(
        self, communicator: Communicator, call: Request | None, tag: Tag | None, view: Block | None
    ) -> tuple[Tag | None, Block | None]:
        if tag in communicator.uncounted:  # the service's own
            return tag, view
        activity = current_activity.get()
        if activity and activity.scope.session is self._session():
            activity.made += 1
            own = activity.scope.tag
            if tag is None and own is not None:
                return own, activity.scope.block
            if tag != own:
                activity.note_stray(communicator, call, tag)
            if own is not None:
                return tag, view
        else:
            self._note_outside(communicator, call, tag)
        for other in () if running_loop() is self._loop else list(self.blocking.values()):
            if other is not activity:
                other.is_shared = True
                if tag is None:
                    other.made += 1
                    other.note_stray(communicator, call, None)
        return tag, view


def on_split(child: Scoped) -> None:
    """In the context of the code that has awaited the split. Those of `load` end with the job's."""
    activity, session = current_activity.get(), child._scope.session
    if activity and activity.scope.session is session and activity.scope.tag is not None:
        activity.on_split(child)


def is_askew(ways: int) -> bool:
    """Whether a stopped request may have left calls under a tag that the next would pair with.

    If messages have an end outside the handlers, that code goes on, and its calls have to stay.
    """
    return bool(ways & _COLLECTIVES) or ways == _SENDS | _RECEIVES


def abort_plain_calls(group: Scoped, tag: Tag) -> None:
    """Give up this rank's calls under the tag that were made in no block."""

    def abort(communicator: Communicator) -> None:
        if not communicator.life.stopped:
            state = communicator.tags.open(tag)
            if (block := state.block) and block.plain and not block.cause and block.requests:
                communicator.tagging.abort(state, block, tag, _ENDED)
            communicator.tags.tidy(state)

    group._scope.session.do(abort, group._scope.communicator)


def _requests_of(communicator: Communicator) -> Iterator[Request]:
    yield from communicator.requests.transfers.values()
    for state in communicator.tags.busy.values():
        for mailbox in state.mailboxes.values():
            yield from mailbox.waiting


def _waker_of(request: Request) -> Waker | None:
    """If somebody is waiting for it."""
    return None if request.abandoned else getattr(request, "waker", None)
