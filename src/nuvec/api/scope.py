"""What a `Group` stands for: a communicator of a session, and for a view, a tag and its block."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, Self, TypeAlias

import msgspec

from nuvec.api.plan_cache import MlxPlanCache, PlanCache
from nuvec.config import thresholds
from nuvec.forming.assemble import Formed
from nuvec.protocol.calls.requests import ALL, Block, Tag
from nuvec.protocol.communicator import Communicator
from nuvec.runtime.operations import Reception, Transfer
from nuvec.runtime.recipes import Recipe, Recipes
from nuvec.runtime.session import Session
from nuvec.runtime.waiting.call import Waitable

# A call as the fast path takes it: its name, its root or peer, `x` and `out`.
Invocation: TypeAlias = tuple[object, object, Any, Any]


def _never(name: object, rank: object, x: object, out: object) -> None:
    return None


class Scope(msgspec.Struct, frozen=True):
    session: Session
    communicator: Communicator
    plans: PlanCache
    default_timeout: float
    tag: Tag | None = None
    block: Block | None = None
    # Starts a call on the fast path, if it can.
    start_fast: Callable[[object, object, Any, Any], Waitable[Any] | None] = _never

    @classmethod
    def of(cls, session: Session, plans: PlanCache) -> Self:
        """The whole job."""
        return cls._untagged(session, session.rank.root, plans)

    @classmethod
    def _untagged(cls, session: Session, communicator: Communicator, plans: PlanCache) -> Self:
        shared = session, communicator, plans, session.options.op_timeout or math.inf
        if session.fast is None:
            return cls(*shared)
        communicator.recipes = communicator.recipes or Recipes()
        return cls(*shared, start_fast=partial(session.fast.start, communicator.recipes.by_key))

    def for_child(self, child: Communicator) -> Self:
        plans = self.plans.for_members(child.rank, child.members)
        return self._untagged(self.session, child, plans)

    def in_block(self, tag: Tag | None, block: Block | None) -> Self:
        shared = self.session, self.communicator, self.plans, self.default_timeout
        return type(self)(*shared, tag, block)

    @property
    def has_fast_path(self) -> bool:
        return self.start_fast is not _never

    def remember(
        self, call: Invocation, started: Any, make: Callable[..., Recipe], *rest: Any
    ) -> None:
        """Let `start_fast(*call)` start the like of it, by the recipe `make(started, *rest)`."""
        fast, recipes = self.session.fast, self.communicator.recipes
        if fast is None or not isinstance(started, Transfer | Reception) or started.tag is not None:
            return
        most = thresholds.INLINE_BYTES if started.peer == ALL else thresholds.EAGER_BYTES
        if started.timeout != self.default_timeout or started.size > most:
            return
        key = fast.key_of(*call)
        if key is not None and key not in recipes.by_key:
            self.session.do(recipes.add, key, make(started, *rest))

    def tag_for(self, given: object) -> Tag | None:
        """The tag that a call with `tag=given` carries. A view refuses any but its own."""
        if given is None:
            return self.tag
        tag = given if type(given) is int or type(given) is str else checked_tag(given)
        if self.tag is not None and tag != self.tag:
            raise ValueError(
                f"this view's calls carry tag {self.tag!r}, so they cannot take {given!r}"
            )
        self.plans.check_tags()
        return tag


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
