"""From a failing scenario to a short one that fails in the same way."""

import re
from collections.abc import Iterator
from typing import TypeVar

from scripts.simulation.checks import violation_in
from scripts.simulation.scenario import Scenario, Step

T = TypeVar("T")

_TIMINGS = 30  # Removing a step moves every later delay, so each candidate gets several tries.


def shrink(scenario: Scenario) -> Scenario:
    wanted = _kind(violation_in(scenario))
    while True:
        tries = (
            smaller._replace(timing=smaller.timing + change)
            for smaller in _smaller(scenario)
            for change in range(_TIMINGS)
        )
        found = next((each for each in tries if _kind(violation_in(each)) == wanted), None)
        if found is None:
            return scenario
        scenario = found


def report(scenario: Scenario) -> str:
    trace: list[str] = []
    violation = violation_in(scenario, trace)
    return "\n".join([repr(scenario), *trace, f"VIOLATION: {violation}"])


def _kind(violation: str | None) -> str | None:
    return violation and re.sub(r"[^a-z]", "", violation.split(":")[0].split("[")[0])


def _without_one(items: tuple[T, ...]) -> Iterator[tuple[T, ...]]:
    return (items[:at] + items[at + 1 :] for at in range(len(items)))


def _with(items: tuple[T, ...], at: int, item: T) -> tuple[T, ...]:
    return (*items[:at], item, *items[at + 1 :])


def _smaller(scenario: Scenario) -> Iterator[Scenario]:
    if scenario.losses:
        yield scenario._replace(losses=())
    if scenario.keys:
        yield scenario._replace(keys=())
    if scenario.is_direct:
        yield scenario._replace(is_direct=False)
    if scenario.isolated:
        yield scenario._replace(isolated=())
    yield from (scenario._replace(tasks=tasks) for tasks in _without_one(scenario.tasks))
    for number, task in enumerate(scenario.tasks):
        variants = list(_without_one(task.blocks))
        for index, block in enumerate(task.blocks):
            variants += [_with(task.blocks, index, steps) for steps in _smaller_block(block)]
        for blocks in variants:
            tasks = _with(scenario.tasks, number, task._replace(blocks=blocks))
            yield scenario._replace(tasks=tasks)
    steps = [step for task in scenario.tasks for block in task.blocks for step in block]
    last = scenario.size - 1
    if last > 1 and not any(
        step.kind in ("message", "prelude") and last in step.ranks for step in steps
    ):
        losses = tuple(loss for loss in scenario.losses if max(loss.rank, loss.distance) < last)
        yield scenario._replace(size=last, keys=scenario.keys[:last], losses=losses)


def _smaller_block(block: tuple[Step, ...]) -> Iterator[tuple[Step, ...]]:
    def has_collective(steps: tuple[Step, ...]) -> bool:
        return any(step.kind in ("collective", "split") for step in steps)

    yield from (s for s in _without_one(block) if has_collective(s) == has_collective(block))
    for at, step in enumerate(block):
        for faults in _without_one(step.faults):
            yield _with(block, at, step._replace(faults=faults))
