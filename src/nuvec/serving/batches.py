"""How a `BatchService` runs its steps: in one thread on every rank, each under a tag of its own.

A step costs one closing call, which shows that it has returned on every rank, and says whether the
batch changes. If so, rank 0 sends the new line-up down the chain.

A step that raises aborts its tag, and the ranks then gather what happened. But no abort reaches a
*stray* call: one of MLX's, or one outside the step's tag. A rank could wait in it for ever, or a
later step could get its data. So ranks also report failures, and their first stray call, to rank 0,
which closes the group once it has heard of both. Ranks that disagree on one of MLX's calls fail the
group, and that too costs only the batch.
"""

import asyncio
import inspect
import logging
import math
import traceback
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from nuvec import Group, MismatchError, NuvecError, wait
from nuvec.api import backends
from nuvec.api.internal import (
    has_native_calls,
    start_closing,
    tagger_of,
)
from nuvec.serving import failures
from nuvec.serving.activities import Look, State, Stopped, Tagged, Watched
from nuvec.serving.admission import Admission, Ticket
from nuvec.serving.chain import LINEUPS, TAG, Chain
from nuvec.serving.failures import CAUSE_SECONDS, Failure
from nuvec.serving.loading import Loader
from nuvec.serving.packed import Packed, unpack
from nuvec.serving.scheduler import Lineup, Scheduler
from nuvec.serving.sequence import Sequence, take_emitted
from nuvec.serving.watch import LOAD

logger = logging.getLogger("nuvec")

Step = Callable[[list[Sequence]], object]
Load = Callable[[Group], Step]


class Model:
    """A `Workload`."""

    def __init__(self, load: Load, resumes: bool, budget: Callable[[], float]) -> None:
        self.resumes, self._budget = resumes, budget
        self._loader = Loader(load)
        self._last: Batches | None = None

    @property
    def running(self) -> int:
        return len(self._last.batch) if self._last else 0

    def runner_for(self, chain: Chain, admission: Admission | None) -> "Batches":
        self._last = Batches(self._loader, chain, admission, self.resumes, self._budget)
        return self._last

    async def aclose(self, seconds: float) -> None:
        self._last = None
        await self._loader.aclose(seconds)


class _Step(Tagged):
    def __init__(
        self, group: Group, number: int, batch: list[Sequence], on_stray: Callable[[], None]
    ) -> None:
        super().__init__(group, f"{TAG}/step {number}")
        self.number, self.batch, self._on_stray = number, batch, on_stray

    def on_stray(self) -> None:
        self._on_stray()

    def on_split(self, child: Group) -> None:
        super().on_split(child)
        self._on_stray()  # The model may have kept it on only some ranks.


class Batches:
    """A `Runner`."""

    kind, places = "the step", 1

    def __init__(
        self,
        loader: Loader,
        chain: Chain,
        admission: Admission | None,
        resumes: bool,
        budget: Callable[[], float],
    ) -> None:
        self.group, self._chain, self._loader = chain.group, chain, loader
        self._admission, self._budget = admission, budget
        self._scheduler = Scheduler(admission, resumes) if admission else None
        self._keeps_items = resumes and admission is not None
        self._blocking = tagger_of(chain.group).blocking
        # Owned by the loop
        self._is_forming_again = self._is_halted = False
        self._loop = asyncio.get_running_loop()
        self._failures: list[Failure] = []
        self._own_error: BaseException | None = None
        self._last_recovered = -1  # the number of a step
        self._has_any_strayed = False
        self._loaded: Step | None = None  # until the thread has it
        self._new_budget = math.inf
        # Owned by the thread. The loop reads the first three.
        self._loading = Watched(chain.group)
        self._current: _Step | None = None
        self._next_number = 0
        self._has_strayed = False  # Any thread may set it.
        self._sequences: dict[int, Sequence] = {}
        self.batch: list[Sequence] = []

    # On the loop

    @property
    def needs_new_group(self) -> bool:
        return self._is_forming_again or isinstance(self.group.health().error, MismatchError)

    async def load(self) -> None:
        step = await self._loader.load(self.group, self._loading)
        if not callable(step):
            raise TypeError(f"load must return the step function, not {type(step).__name__}")
        check_blocking("the step", step)
        self._loaded = step
        if self._admission:
            self._new_budget = await asyncio.wrap_future(self._loader.submit(self._budget))

    def begin(self) -> None:
        step, self._loaded = self._loaded, None
        assert step is not None
        if self._admission:
            self._admission.set_budget(self._new_budget)
        self._loader.submit(partial(self._run, step))

    def start(self, ticket: Ticket) -> None:
        assert self._scheduler is not None
        self._scheduler.start(ticket)

    def on_message(self, message: list[Any], own_error: BaseException | None = None) -> None:
        if message[0] == "stop":
            if (step := self._current) and step.number == message[1]:
                step.leave(Stopped())
        elif not self._scheduler:
            self._chain.up(*message)
        elif message == ["strayed"]:
            self._has_any_strayed = True
            self._form_again_if_needed()
        elif message[1] > self._last_recovered:
            self._failures.append(Failure(*message[2]))
            self._own_error = self._own_error or own_error
            self._loop.call_later(CAUSE_SECONDS, self._answer, message[1])
            self._form_again_if_needed()

    def numbers(self) -> Collection[int]:
        return [step.number] if (step := self._current) else []

    def look(self, number: int) -> Look:
        if number == LOAD:
            return self._loading.look()
        if (step := self._current) and step.number == number:
            return step.look()
        return Look(State.RETURNED if number < self._next_number else State.BUSY)

    def give_up(self, number: int, failure: Failure, is_stuck: bool) -> None:
        if number not in self.numbers():
            return
        # Another rank's timeout says less than who is late. Any other error says more.
        known = [each for each in self._failures if not (each.is_timeout or each.is_consequence)]
        self._answer(number, known or [failure])
        if is_stuck:
            self._failures = known or [failure]
            self._chain.down(order := ["stop", number])
            self.on_message(order)
            self._form_again_if_needed()

    def form_again(self) -> None:
        if self._failures and self.group.health() and not self._is_halted:
            self._fail_stuck_step()
            start_closing(self.group)

    def halt(self) -> None:
        if self._scheduler:
            if isinstance(loss := self.group.health().error, MismatchError):
                self._failures.append(failures.describe(loss, 0))
                self._fail_stuck_step()
            self._scheduler.halt()
        self._is_halted, self._loaded = True, None  # Two models must never be in memory at once.

    def _answer(self, number: int, causes: list[Failure] | None = None) -> None:
        """End the callers' wait, although the step has yet to end on some rank."""
        step, causes = self._current, causes or self._failures
        if self._scheduler and step and step.number == number and causes and not self._is_halted:
            error = partial(failures.to_error, "the step", causes, self._own_error)
            self._scheduler.fail({sequence.id for sequence in step.batch}, error)

    def _on_recovered(self, number: int) -> None:
        self._failures, self._own_error, self._last_recovered = [], None, number

    def _form_again_if_needed(self) -> None:
        if self._failures and (self._has_any_strayed or has_native_calls(self.group)):
            first = min(self._failures)
            is_cause_known = not (first.is_consequence or first.is_timeout)
            self._loop.call_later(0 if is_cause_known else CAUSE_SECONDS, self.form_again)

    def _fail_stuck_step(self) -> None:
        if self._scheduler and not self._is_forming_again:
            logger.warning("a step has failed in a way that needs the group to be formed again")
            self._is_forming_again = True
            error = partial(failures.to_error, "the step", self._failures, self._own_error)
            self._scheduler.fail_stuck_step(error)

    # In the thread

    def _on_stray_call(self) -> None:
        if not self._has_strayed:
            self._has_strayed = True
            self._loop.call_soon_threadsafe(self.on_message, ["strayed"])

    def _run(self, step: Step) -> None:
        try:
            self._run_steps(step)
        except BaseException as error:
            if self.group.health():  # Otherwise the loop has seen why.
                unforeseen = not isinstance(error, NuvecError)
                logger.error("the service cannot go on: %s", error, exc_info=unforeseen)
                start_closing(self.group)
        finally:
            self._keep_only([])
            self.batch = []

    def _run_steps(self, step: Step) -> None:
        changes = True
        while True:
            joining: dict[int, list[Packed]] = {}
            while changes:
                if (lineup := self._next_lineup()) is None:
                    return
                joining, changes = lineup.joining, not lineup.batch
            number = self._next_number
            activity = self._current = _Step(self.group, number, self.batch, self._on_stray_call)
            try:
                changes = self._take_step(step, activity, joining)
            except BaseException as error:
                activity.leave(error)
                activity.state, changes = State.FAILED, True
                if not self._recover(number, error):
                    return
            self._next_number, self._current = number + 1, None

    def _next_lineup(self) -> Lineup | None:
        if self._scheduler:
            if (lineup := self._scheduler.next_lineup()) is None:
                return None
            joining = [
                (number, [(each.data, each.libraries) for each in packed])
                for number, packed in lineup.joining.items()
            ]
            message = lineup.batch, lineup.paused, joining
        else:
            message = batch, paused, joining = wait(self._chain.next_order(LINEUPS))
            joined = {number: [Packed(*each) for each in packed] for number, packed in joining}
            lineup = Lineup(batch, paused, joined)
        self._chain.down(message, LINEUPS)
        self._sequences |= {n: Sequence(n, self._keeps_items) for n in lineup.joining}
        self._keep_only(lineup.batch + lineup.paused)
        self.batch = [self._sequences[number] for number in lineup.batch]
        return lineup

    def _keep_only(self, numbers: list[int]) -> None:
        for number in self._sequences.keys() - set(numbers):
            self._sequences.pop(number).state = None

    def _take_step(self, step: Step, activity: Tagged, joining: dict[int, list[Packed]]) -> bool:
        """Returns whether a line-up follows."""
        scheduler = self._scheduler
        backends.request_view.set(activity.view)
        for number, (arguments, *emitted) in joining.items():
            sequence = self._sequences[number]
            args, sequence.kwargs = wait(unpack(arguments, activity.view))
            sequence.args = tuple(args)
            sequence.emitted = [wait(unpack(each, activity.view)) for each in emitted]
        activity.call(self._blocking, step, list(self.batch))
        changes = wait(activity.close(bool(scheduler and scheduler.will_change(self.batch))))
        if scheduler:
            scheduler.on_step(self.batch)
        else:
            for sequence in self.batch:
                take_emitted(sequence)
        return changes

    def _recover(self, number: int, error: BaseException) -> bool:
        """Returns whether this group can take more steps."""
        group = self.group
        failure = failures.describe(error, group.rank)
        if not group.health():
            return False
        if not failure.is_consequence:
            logger.error("step %d failed on rank %d", number, group.rank, exc_info=error)
        traceback.clear_frames(error.__traceback__)  # The error may be kept; the model's state not.
        if has_native_calls(group):
            self._on_stray_call()
        self._loop.call_soon_threadsafe(self.on_message, ["failed", number, failure], error)
        if self._has_strayed:
            return False
        gathered = wait(group.all_gather_object(failure, tag=TAG, timeout=math.inf))
        if self._scheduler:
            self._loop.call_soon_threadsafe(self._on_recovered, number)
            every = [Failure(*each) for each in gathered]
            self._scheduler.on_failed_step(partial(failures.to_error, "the step", every, error))
        return True


def check_blocking(name: str, function: object) -> None:
    kinds = inspect.iscoroutinefunction, inspect.isasyncgenfunction, inspect.isgeneratorfunction
    if any(is_kind(function) for is_kind in kinds):
        raise TypeError(
            f"{name} runs in a thread, so it must be a plain function that neither awaits nor "
            "yields. Use nuvec.wait for calls, and sequence.emit for results."
        )
