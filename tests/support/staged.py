"""Runs the conformance suite's cases with the arrays of every other rank on a device."""

import contextlib
import re
from functools import partial

import numpy as np

from tests.conformance import test_moves, test_reductions, test_trees, test_values
from tests.support import clusters
from tests.support.clusters import MIXED, NATIVE

_CALLS = re.compile(
    r"(?!.*object)(all_\w+|reduce|\w*scatter|gather|broadcast|send|recv_(like|into))"
)
_SUITES = test_moves, test_reductions, test_trees, test_values

# The cases that do not look at an array before their wait, nor at its address.
CASES = {
    "collectives": partial(test_values.test_every_collective_is_right_at_every_length, MIXED, 3),
    "dtypes": partial(test_values.test_every_dtype_reduces_as_numpy_does, NATIVE, 33),
    "moved dtypes": partial(test_values.test_any_numeric_dtype_can_be_moved, NATIVE),
    "bits": partial(test_values.test_every_rank_and_engine_gives_the_same_bits, 2),
    "large": partial(test_values.test_a_large_sum_in_place, NATIVE, 2),
    "plans": partial(test_reductions.test_every_plan_is_right_at_every_length, MIXED, 4),
    "parts": partial(test_moves.test_every_part_reaches_its_rank_at_any_size, MIXED, 2),
    "trees": partial(test_trees.test_every_call_gives_what_it_would_for_each_leaf, NATIVE),
    "tree mismatches": partial(
        test_trees.test_trees_that_differ_raise_on_every_rank_and_name_the_leaf, NATIVE
    ),
}


class StagedGroup:
    """Takes NumPy arrays, makes the call with copies on a device, and gives NumPy arrays."""

    def __init__(self, group, to_device, to_host):
        """Each function gives `None` for what it cannot move."""
        self._group, self._to_device, self._to_host = group, to_device, to_host

    def __getattr__(self, name):
        found = getattr(self._group, name)
        return (
            (lambda *given, **named: self._start(found, given, named))
            if _CALLS.fullmatch(name)
            else found
        )

    def _start(self, method, given, named):
        moved, on_host = {}, []  # by id: an array or a container, and its copy

        def move(value):
            if id(value) not in moved:
                if type(value) is not np.ndarray:
                    moved[id(value)] = value, _mapped(move, value)
                elif value.dtype.isnative and (copy := self._to_device(value)) is not None:
                    moved[id(value)] = value, copy
                else:
                    on_host.append(value)
            return moved.get(id(value), (value, value))[1]

        counts = {"counts": named.pop("counts")} if "counts" in named else {}
        call = method(*move(given), **move(named), **counts)
        has_input = any(type(value) is np.ndarray for value, _ in moved.values())
        may_be_on_host = on_host or not has_input or method.__name__ == "scatter"
        return self._finish(call, moved.values(), may_be_on_host)

    async def _finish(self, call, moved, may_be_on_host):
        def back(value):
            assert may_be_on_host or type(value) is not np.ndarray, "left on the host"
            host = self._to_host(value)
            result = _mapped(back, value) if host is None else host
            original = next((each for each, copy in moved if copy is value), result)
            if host is not None:
                original[...] = host
            return original

        return back(await call)


def _mapped(function, value):
    if type(value) is dict:
        return {key: function(item) for key, item in value.items()}
    return type(value)(map(function, value)) if type(value) in (list, tuple) else value


def stage_the_suites(monkeypatch, to_device, to_host):
    @contextlib.asynccontextmanager
    async def running(*given, **settings):
        async with clusters.running(*given, pieces=True, **settings) as ranks:
            yield clusters.Ranks(
                each if each.rank % 2 else StagedGroup(each, to_device, to_host) for each in ranks
            )

    async def run(transport, body, size, **settings):
        async with running(transport, size, **settings) as ranks:
            return await ranks.each(body)

    monkeypatch.setattr(clusters.Transport, "run", run)
    for suite in _SUITES:
        monkeypatch.setattr(suite, "running", running)
