"""One plan for a whole range of lengths, so that a new length needs no planning.

Plans cut arrays into at most `period` equal segments, and choose their moves by a few thresholds.
So between two thresholds, adding `period` to the count adds a fixed amount to each offset and
length:

    plan(first + n * period) = plan(first) + n * growth

A template holds the first plan and that growth. It gives exactly the plan that the function
would, and knows nothing of the algorithm. `src/native/core/template.c` evaluates it.
"""

import array
from collections.abc import Callable
from itertools import pairwise

from nuvec.config import thresholds
from nuvec.engines.program import Program

_NOWHERE = (-1, 0)


def stretches(size: int, itemsize: int, limit: int) -> list[range]:
    """The counts up to `limit`, cut wherever a plan for `size` ranks may change its moves."""
    lengths = {
        0,
        thresholds.EXCHANGE_BYTES // max(size - 1, 1),
        thresholds.EXCHANGE_BYTES,
        thresholds.SQUARE_EXCHANGE_BYTES,
        thresholds.PAIR_EXCHANGE_BYTES,
    }
    lasts = sorted({min(length // itemsize, limit) for length in lengths} | {-1, limit})
    return [range(before + 1, last + 1) for before, last in pairwise(lasts)]


def template(program_at: Callable[[int], Program], counts: range) -> bytes:
    """For every `period`-th count of one stretch. Templates may be joined end to end."""
    first = rows_of(program_at(counts[0]))
    second = rows_of(program_at(counts[1])) if len(counts) > 1 else first
    growth = [after - before for before, after in zip(first, second, strict=True)]
    head = counts.start, counts.stop, counts.step, len(first)
    return array.array("q", [*head, *first, *growth]).tobytes()


def rows_of(program: Program) -> list[int]:
    """Its moves, each as an nv_move."""
    rows: list[int] = []
    for move, label in zip(program.moves, program.labels, strict=True):
        rows += move.action, move.length, move.peer, label
        for at in (move.source, move.target, move.operand):
            rows += at or _NOWHERE
        rows += move.follows, move.lead, *move.weights, move.conversion, move.expected
    return rows
