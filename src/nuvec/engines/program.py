"""A plan bound to links and an element type: what both engines run."""

from collections.abc import Sequence

import msgspec

from nuvec.arrays.dtypes import ELEMENT_SIZES, ELEMENTS, Reduction
from nuvec.plans.steps import SIZED, Action, Plan, Step


class Program(msgspec.Struct, frozen=True):
    steps: tuple[Step, ...]  # each one's `peer` is a link's index
    labels: tuple[int, ...]  # each step's number among those with its action and link
    receives: dict[int, list[int]]  # link → its receive steps, by label
    sends: dict[int, list[int]]
    locals: tuple[int, ...]
    buffers: int
    scratch: int
    reduction: Reduction
    element: int

    @property
    def itemsize(self) -> int:
        return ELEMENT_SIZES[ELEMENTS[self.element]]


def bind(
    plan: Plan, links: Sequence[int], reduction: Reduction = Reduction.SUM, element: int = 0
) -> Program:
    """`links[peer]` is the index of the link to each of the plan's peers."""
    steps = tuple(
        step if step.action is Action.LOCAL else step._replace(peer=links[step.peer])
        for step in plan.steps
    )
    queues: dict[Action, dict[int, list[int]]] = {action: {} for action in Action}
    labels = []
    for index, step in enumerate(steps):
        queue = queues[step.action].setdefault(step.peer, [])
        labels.append(len(queue))
        queue.append(index)
    last = max((step.target.buffer for step in steps if step.target), default=0)
    return Program(
        steps=steps,
        labels=tuple(labels),
        receives=queues[Action.RECEIVE],
        sends=queues[Action.SEND],
        locals=tuple(queues[Action.LOCAL].get(-1, ())),
        buffers=max(last + 1, SIZED),
        scratch=plan.scratch,
        reduction=reduction,
        element=element,
    )
