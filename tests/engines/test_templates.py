"""A template gives exactly the plan that Python would write, at every length."""

import random
from functools import partial

import numpy as np
import pytest

from nuvec.api import broadcast, gathers, reductions, scatters
from nuvec.api.plan_cache import PlanCache
from nuvec.api.reductions import describe_all_reduce
from nuvec.api.strand import COLLECTIVES, MAX_COUNT, definitions
from nuvec.config import thresholds
from nuvec.engines.program import bind
from nuvec.engines.templates import rows_of, template
from nuvec.plans.all_gather import all_gather
from nuvec.plans.moves import Place
from tests.support.elements import REDUCIBLE

PLACES = [
    Place(size // 2, size, mesh, invariant)
    for size, invariant in [(2, False), (3, True), (4, False), (4, True), (5, False), (8, False)]
    for mesh in (False, True)
]
# Each with its details, and whether it cuts axis 0 into equal shares.
CALLS = [
    (reductions._ALL_SUM, (), False),
    (reductions._ALL_REDUCE["mean"], (), False),
    (reductions._reduce, ("sum", 0), False),
    (reductions._reduce, ("mean", 1), False),
    (reductions._REDUCE_SCATTER, ("mean", None), True),
    (gathers.describe_all_gather, (), False),
    (scatters._all_to_all, (), True),
]


def scaled(templates, count):
    words = np.frombuffer(templates, np.int64)
    while True:
        first, stop, period, length = map(int, words[:4])
        base, growth, words = np.split(words[4:], [length, 2 * length])
        if count in range(first, stop, period):
            return (base + (count - first) // period * growth).tolist()


def counts(size, itemsize, bits):
    edges = [thresholds.PAIR_EXCHANGE_BYTES, thresholds.SQUARE_EXCHANGE_BYTES]
    edges += [thresholds.EXCHANGE_BYTES, thresholds.EXCHANGE_BYTES // (size - 1)]
    near = [edge // itemsize + step for edge in edges for step in (0, 1)]
    return [0, 1, 2 * size - 1, *near, *(int(2 ** random.uniform(0, bits)) for _ in range(6))]


class Recorder:
    """An engine whose compiled programs can be compared."""

    def compile(self, program):
        return rows_of(program), program.reduction, program.element

    def template(self, program_at, counts):
        rows, first = template(program_at, counts), program_at(counts[0])
        return lambda count: (scaled(rows, count), first.reduction, first.element)

    def allocator(self, shape, dtype):
        return shape, dtype


@pytest.mark.parametrize("place", PLACES, ids=str)
def test_mlxs_templates_are_the_plans(place):
    random.seed(str(place))
    links = tuple(reversed(range(place.size)))
    for kind, number, templates, scale, *_ in definitions(place, links):
        op, dtype = COLLECTIVES[kind], REDUCIBLE[number]
        if dtype.name not in ("int8", "float16", "complex64"):
            continue
        for count in [MAX_COUNT, *counts(place.size, dtype.itemsize, 31)]:
            if op == "gather":
                plan = all_gather(place, count * dtype.itemsize)
            else:
                plan = describe_all_reduce(op, place, dtype, count).plan
            expected = rows_of(bind(plan, links))
            assert scaled(templates, count * scale) == expected, (op, dtype, count)


@pytest.mark.parametrize("place", PLACES, ids=str)
def test_a_call_has_the_same_plan_whichever_lengths_came_before(place):
    random.seed(str(place))
    is_direct = not place.mesh and (place.size > 4 or (place.size == 4 and place.invariant))
    new_cache = partial(PlanCache, Recorder(), place, range(place.size), is_direct)
    used, dtype = new_cache(), np.dtype(np.float16)
    for count in counts(place.size, dtype.itemsize, 26):
        for describe, details, is_shared in CALLS:
            shape = (place.size, count // place.size) if is_shared else (count,)
            key = describe, dtype, shape, details
            assert used.for_array(*key) == new_cache().for_array(*key), key
        for root in range(place.size):
            key = broadcast._broadcast, root, count
            assert used.for_length(*key) == new_cache().get(*key), key
