"""One collective that takes several transfers, all of which are queued when it is called.

Each has a position of its own, and all have the call's number and deadline. The engine runs them
in order, with or without the caller, so no other call of the tag can come between.
"""

import time
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any

from nuvec.config import thresholds
from nuvec.protocol.calls.requests import Block
from nuvec.runtime.driver import Driver
from nuvec.runtime.operations import CachedPlan, Transfer
from nuvec.runtime.waiting.call import Afterwards
from nuvec.runtime.waiting.waiters import Waker


class FurtherStep(Transfer):
    """`explain` is called under the lock, once the steps before this one have finished."""

    __slots__ = ("_explain",)

    is_further_step = True

    def __init__(
        self, alone: Transfer, suffix: bytes, explain: Callable[[], dict[int, str]]
    ) -> None:
        """`alone` is the step as a call by itself. The ranks must also agree on `suffix`."""
        plan = alone.signature
        plan = CachedPlan(plan.name, plan.call + suffix, plan.compiled)
        super().__init__(
            plan, alone.source, alone.target, alone.size, alone.make_result, alone.note
        )
        self.then, self.fills_out, self._explain = alone.then, alone.fills_out, explain

    def explain_mismatch(self) -> dict[int, str]:
        return self._explain()


class Steps:
    """A `Waitable`. The stats count the first step's name and size, for the whole call."""

    def __init__(
        self, first: Transfer, further: Sequence[FurtherStep], combine: Afterwards, fills_out: bool
    ) -> None:
        """`combine` makes the call's result from a list of those of the further steps."""
        self.transfers = [first, *further]
        self.started: list[Transfer] = []  # all, unless one was refused
        self.end: Callable[[Steps], BaseException | None]  # `end_steps`, under the session's lock
        self.must_yield, self.fills_out = False, fills_out
        self.then: Afterwards | None = partial(_combined, further, combine)

    def poll(self) -> bool:
        limit = time.monotonic() + thresholds.CALLER_LIMIT_SECONDS
        for step in self.started:
            if not (step.operation.done or (time.monotonic() < limit and step.poll())):
                return step.owner.forked
        return True

    def arm(self, waker: Waker) -> bool:
        # The last one ends last, unless it is dropped while an earlier one is given some grace.
        return all(step.operation.done or step.arm(waker) for step in reversed(self.started))

    def result(self) -> None:
        for step in self.started:
            step.wait_for_job()
        if error := self.end(self):
            raise error

    def abandon(self) -> Callable[[], None] | None:
        copies = [copy for step in self.started if (copy := step.abandon())]

        def copy_all() -> None:
            while copies:
                copies.pop(0)()

        return copy_all if copies else None


def _combined(
    further: Sequence[Transfer], combine: Afterwards, _: None
) -> Generator[Any, Any, Any]:
    """Not a method, since a cycle would keep the arrays from the buffer pool."""
    values = []
    for step in further:
        value = step.make_result(step) if step.make_result else step.target
        values.append((yield from step.then(value)) if step.then else value)
    return (yield from combine(values))


def start_further_steps(steps: Steps, driver: Driver, view: Block | None) -> None:
    """Under the same hold of the lock as the start of the first."""
    first, *further = steps.transfers
    communicator = first.communicator
    steps.started.append(first)
    steps.must_yield = first.must_yield
    for step in further:
        step.owner, step.communicator, step.timeout = first.owner, communicator, first.timeout
        communicator.start_collective(step, first.tag, view, None, first.started)
        if step.cause:
            return
        driver.start(step, communicator.eager_limit)
        steps.started.append(step)


def end_steps(now: Callable[[], float], steps: Steps) -> BaseException | None:
    """Under the lock, once all that were started are done. Gives the error to raise, if any."""
    first, started = steps.transfers[0], steps.started
    communicator = first.communicator
    # Asking for a step's error can end an abort, so that is done only for the one that is raised.
    mispaired = [error for step in started if (error := communicator.on_returned(step, True))]
    failed = [step for step in started if not step.operation.complete]
    failed += steps.transfers[len(started) : len(started) + 1]
    if mispaired:
        return mispaired[0]
    if not failed:
        communicator.count(first, now())
        return None
    for step in failed:
        if step.job and step.job.done() and (problem := step.job.exception()):
            communicator.error_for(step)
            return problem
    # A step that aborts its tag ends the others with an `AbortedError`, which says less.
    culprit = min(failed, key=lambda step: not step.cause or step.cause.error == "AbortedError")
    return communicator.error_for(culprit)
