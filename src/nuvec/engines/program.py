"""A plan bound to links and an element type: what both engines run."""

from collections.abc import Sequence

import msgspec

from nuvec.arrays.dtypes import ELEMENT_SIZES, ELEMENTS, Reduction
from nuvec.plans.moves import SIZED, Action, Move, Plan


class Program(msgspec.Struct, frozen=True):
    moves: tuple[Move, ...]  # each one's `peer` is a link's index
    labels: tuple[int, ...]  # each move's number among those with its action and link
    receives: dict[int, list[int]]  # link → its receive moves, by label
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
    moves = tuple(
        move if move.action is Action.LOCAL else move._replace(peer=links[move.peer])
        for move in plan.moves
    )
    queues: dict[Action, dict[int, list[int]]] = {action: {} for action in Action}
    labels = []
    for index, move in enumerate(moves):
        queue = queues[move.action].setdefault(move.peer, [])
        labels.append(len(queue))
        queue.append(index)
    last = max((move.target.buffer for move in moves if move.target), default=0)
    return Program(
        moves=moves,
        labels=tuple(labels),
        receives=queues[Action.RECEIVE],
        sends=queues[Action.SEND],
        locals=tuple(queues[Action.LOCAL].get(-1, ())),
        buffers=max(last + 1, SIZED),
        scratch=plan.scratch,
        reduction=reduction,
        element=element,
    )
