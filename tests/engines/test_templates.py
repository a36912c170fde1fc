"""A template gives exactly the plan that Python would write, at every length."""

import random

import numpy as np
import pytest

from nuvec.api.reductions import describe_all_reduce
from nuvec.api.sequence import COLLECTIVES, MAX_COUNT, definitions
from nuvec.config import thresholds
from nuvec.engines.native import rows_of
from nuvec.engines.program import bind
from nuvec.plans.all_gather import all_gather
from nuvec.plans.steps import Place
from tests.support.elements import REDUCIBLE

PLACES = [
    Place(size // 2, size, mesh, invariant)
    for size, invariant in [(2, False), (3, True), (4, False), (4, True), (5, False), (8, False)]
    for mesh in (False, True)
]


def scaled(templates, count):
    words = np.frombuffer(templates, np.int64)
    while True:
        first, last, period, length = map(int, words[:4])
        rows, words = np.split(words[4:], [(period + 1) * length])
        if count <= last:
            growth, *bases = rows.reshape(-1, length)
            periods, phase = divmod(count - first, period)
            return (bases[phase] + periods * growth).tobytes()


def counts(size, itemsize):
    edges = [thresholds.PAIR_EXCHANGE_BYTES, thresholds.SQUARE_EXCHANGE_BYTES]
    edges.append(thresholds.EXCHANGE_BYTES // (size - 1))
    near = [edge // itemsize + step for edge in edges for step in (0, 1)]
    return [0, 1, MAX_COUNT, *near, *(int(2 ** random.uniform(0, 31)) for _ in range(6))]


@pytest.mark.parametrize("place", PLACES, ids=str)
def test_a_scaled_template_is_the_plan(place):
    random.seed(str(place))
    links = tuple(reversed(range(place.size)))
    for kind, number, templates, scale, *_ in definitions(place, links):
        op, dtype = COLLECTIVES[kind], REDUCIBLE[number]
        if kind and dtype.name not in ("int8", "float16", "complex64"):
            continue
        for count in counts(place.size, dtype.itemsize):
            if op == "gather":
                plan = all_gather(place, count * dtype.itemsize)
            else:
                plan = describe_all_reduce(op, place, dtype, count).plan
            assert scaled(templates, count * scale) == rows_of(bind(plan, links)), (
                op,
                dtype,
                count,
            )
