"""One collective that takes several transfers, all of which are queued when it is called.

Each has a position of its own, and all have the call's number and deadline. The engine runs them
in order, with or without the caller, so no other call of the tag can come between.
"""

import time
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any, ClassVar, Self

from nuvec.config import thresholds
from nuvec.runtime.operations import CachedPlan, Transfer
from nuvec.runtime.waiting.call import Afterwards
from nuvec.runtime.waiting.waiters import Waker


class FurtherPart(Transfer):
    """`explain` is called under the lock, once the parts before this one have finished."""

    explain: Callable[[], dict[int, str]] = dict
    is_further_part: ClassVar[bool] = True

    @classmethod
    def of(cls, alone: Transfer, suffix: bytes, explain: Callable[[], dict[int, str]]) -> Self:
        """`alone` is the part as a call by itself. The ranks must also agree on `suffix`."""
        plan = alone.signature
        plan = CachedPlan(plan.name, plan.call + suffix, plan.compiled)
        given = alone.source, alone.target, alone.size, alone.make_result, alone.note
        return cls(plan, *given, then=alone.then, fills_out=alone.fills_out, explain=explain)

    def explain_mismatch(self) -> dict[int, str]:
        return self.explain()


class Parts:
    """A `Waitable`. The stats count the first part's name and size, for the whole call."""

    def __init__(
        self, first: Transfer, further: Sequence[FurtherPart], combine: Afterwards, fills_out: bool
    ) -> None:
        """`combine` makes the call's result from a list of those of the further parts."""
        self.transfers = [first, *further]
        self.started: list[Transfer] = []  # all, unless one was refused
        self.end: Callable[[Parts], BaseException | None]  # `_end`, under the session's lock
        self.must_yield, self.fills_out = False, fills_out
        self.then: Afterwards | None = partial(_combined, further, combine)

    def start_rest(self) -> Self:
        """The `rest` of the first part."""
        first, *further = self.transfers
        self.started.append(first)
        session = first.owner.session
        self.must_yield, self.end = first.must_yield, partial(session.do, _end, session.host.now)
        for part in further:
            first.owner.enqueue_further(part, first, first.timeout)
            if part.cause:
                break
            self.started.append(part)
        return self

    def poll(self) -> bool:
        limit = time.monotonic() + thresholds.CALLER_LIMIT_SECONDS
        for part in self.started:
            if not (_has_ended(part) or (time.monotonic() < limit and part.poll())):
                return bool(part.owner.session.forked)
        return True

    def arm(self, waker: Waker) -> bool:
        # The last one ends last, unless it is dropped while an earlier one is given some grace.
        return all(_has_ended(part) or part.arm(waker) for part in reversed(self.started))

    def result(self) -> None:
        if error := self.end(self):
            raise error

    def abandon(self) -> Callable[[], None] | None:
        copies = [copy for part in self.started if (copy := part.abandon())]

        def copy_all() -> None:
            while copies:
                copies.pop(0)()

        return copy_all if copies else None


def _has_ended(part: Transfer) -> bool:
    return part.operation.done and (part.job is None or not part.reader)


def _combined(
    further: Sequence[Transfer], combine: Afterwards, _: None
) -> Generator[Any, Any, Any]:
    """Not a method, since a cycle would keep the arrays from the buffer pool."""
    values = []
    for part in further:
        value = part.make_result(part) if part.make_result else part.target
        values.append((yield from part.then(value)) if part.then else value)
    return (yield from combine(values))


def _end(now: Callable[[], float], parts: Parts) -> BaseException | None:
    """Under the lock, once all that were started are done. Gives the error to raise, if any."""
    first, started = parts.transfers[0], parts.started
    communicator = first.communicator
    # Asking for a part's error can end an abort, so that is done only for the one that is raised.
    mispaired = [error for part in started if (error := communicator.on_returned(part, True))]
    failed = [part for part in started if not part.operation.complete]
    failed += parts.transfers[len(started) : len(started) + 1]
    if mispaired:
        return mispaired[0]
    if not failed:
        communicator.count(first, now())
        return None
    for part in failed:
        if part.job and part.job.done() and (problem := part.job.exception()):
            communicator.error_for(part)
            return problem
    # A part that aborts its tag ends the others with an `AbortedError`, which says less.
    culprit = min(failed, key=lambda part: not part.cause or part.cause.error == "AbortedError")
    return communicator.error_for(culprit)
