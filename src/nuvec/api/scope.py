"""What a `Group` stands for: a communicator of a session, and for a view, a tag and its block."""

import contextlib
import math
import numbers
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, Self

import msgspec

from nuvec.api.plan_cache import MlxPlanCache, PlanCache
from nuvec.forming.assemble import Formed
from nuvec.protocol.calls.requests import ALL, Block, Request, Tag
from nuvec.protocol.communicator import Communicator
from nuvec.runtime.operations import Reception, Transfer
from nuvec.runtime.queue import Queue
from nuvec.runtime.session import Session
from nuvec.runtime.waiting.call import Waitable


class Tagger(Protocol):
    def tag(
        self, communicator: Communicator, call: Request | None, tag: Tag | None, view: Block | None
    ) -> tuple[Tag | None, Block | None]: ...


@dataclass(slots=True)
class Services:
    """What the services of a job add to each call on any of its groups; see `activity.py`."""

    tagger: Tagger | None = None


class Scope(msgspec.Struct, frozen=True):
    session: Session
    communicator: Communicator
    queue: Queue
    plans: PlanCache
    services: Services
    default_timeout: float
    pieces: bool  # see `pieces.py`
    tag: Tag | None = None
    block: Block | None = None

    @classmethod
    def of(cls, session: Session, plans: PlanCache) -> Self:
        """The whole job."""
        root, timeout = session.rank.root, float(session.options.op_timeout or math.inf)
        pieces = session.options.pieces and root.has_headers
        return cls(session, root, Queue(session, root), plans, Services(), timeout, pieces)

    def for_child(self, child: Communicator) -> Self:
        queue, plans = Queue(self.session, child), self.plans.for_members(child.rank, child.members)
        return msgspec.structs.replace(
            self, communicator=child, queue=queue, plans=plans, tag=None, block=None
        )

    def in_block(self, tag: Tag | None, block: Block | None) -> Self:
        return msgspec.structs.replace(self, tag=tag, block=block)

    def enqueue(
        self,
        request: Transfer | Reception,
        tag: object,
        timeout: object,
        rest: Callable[[], Waitable[Any]] | None = None,
    ) -> Waitable[Any]:
        """Start a call, with its `tag=` and `timeout=` as they were given."""
        try:
            checked = self.tag if tag is None else self.tag_for(tag)
            seconds = self.default_timeout if timeout is None else checked_timeout(timeout)
        except Exception:
            if request.peer == ALL:
                self.skip(tag)
            raise
        view = self.block
        if tagger := self.services.tagger:
            checked, view = tagger.tag(self.communicator, request, checked, view)
        return self.queue.enqueue(request, checked, view, seconds, rest)

    def skip(self, tag: object) -> None:
        """A collective was refused for its arguments. It still uses up its number, so that this
        shows as a mismatch if other ranks go ahead.
        """
        checked, view = self.tag, self.block
        with contextlib.suppress(Exception):  # The tag may be what was refused.
            checked = self.tag_for(tag)
        if tagger := self.services.tagger:
            checked, view = tagger.tag(self.communicator, None, checked, view)
        self.session.do(self.communicator.skip, checked, view)

    def tag_for(self, given: object) -> Tag | None:
        """The tag that a call with `tag=given` carries. A view refuses any but its own."""
        if given is None:
            return self.tag
        tag = given if type(given) is int or type(given) is str else checked_tag(given)
        if self.tag is not None and tag != self.tag:
            raise ValueError(
                f"this view's calls carry tag {self.tag!r}, so they cannot take {given!r}"
            )
        self.plans.check_carries("a tag")
        return tag


class Scoped:
    """A `Group`, for the modules that it is made of."""

    _scope: Scope


def scope_for(formed: Formed) -> Scope:
    session, place = formed.session, formed.place
    if formed.mlx_wires:
        return Scope.of(session, MlxPlanCache(session.engine, place, formed.mlx_wires))
    return Scope.of(session, PlanCache(session.engine, place, range(place.size), formed.is_direct))


def checked_tag(tag: object) -> Tag:
    if isinstance(tag, str):
        return str.__str__(tag)
    if isinstance(tag, bool) or not hasattr(tag, "__index__"):
        raise TypeError(f"a tag must be a str or an int, not {type(tag).__name__}")
    return operator.index(tag)


def checked_timeout(timeout: Any) -> float:
    is_plain = type(timeout) is float or type(timeout) is int  # Asking `numbers` is slow.
    if not is_plain and (isinstance(timeout, bool) or not isinstance(timeout, numbers.Real)):
        raise TypeError(f"timeout must be a number of seconds, not {type(timeout).__name__}")
    if not (seconds := float(timeout)) >= 0:
        raise ValueError(f"timeout must not be {timeout!r}; use math.inf for none")
    return seconds
