"""A few hundred seeds of `make simulate`, and proof that it can fail."""

import math

import pytest

from scripts.simulation import mutants
from scripts.simulation.__main__ import first_failure
from scripts.simulation.checks import small_limits, violation_in
from scripts.simulation.host import TIMEOUT
from scripts.simulation.scenario import Fault, Loss, Scenario, Step, Task, generate
from scripts.simulation.shrink import report, shrink


@pytest.mark.parametrize("first", [0, 100, 200])
def test_every_promise_holds_under_seeded_faults(first):
    assert first_failure(range(first, first + 100)) is None


def test_a_seed_repeats_exactly():
    with small_limits():
        assert all(report(generate(seed)) == report(generate(seed)) for seed in range(5))


@pytest.mark.parametrize("mutant", mutants.MUTANTS, ids=lambda mutant: mutant.__name__)
def test_a_fault_in_the_protocol_is_found(mutant):
    with mutant():
        assert first_failure(range(1000)) is not None


def test_a_failure_shrinks_to_a_short_trace():
    with small_limits():
        with mutants.abort_hits_the_open_block():
            small = (s for s in map(generate, range(1000)) if s.size == 2 and len(s.tasks) == 1)
            short = shrink(next(scenario for scenario in small if violation_in(scenario)))
            trace = report(short)
        assert violation_in(short) is None
    assert "VIOLATION: None" not in trace and len(trace.splitlines()) < 40


CLOSER = mutants.closer_is_blamed_for_a_silent_rank
DIALLER = mutants.silent_rank_is_taken_for_a_missing_route
LATE_AND_CANCELLED = Step("collective", 0, (), (Fault("sleep", 2, 60), Fault("cancel", 0, 0)))
LEAVE = Step("nothing", 1, (), (Fault("leave", 0, 0),))


@pytest.mark.parametrize(
    ("mutant", "steps", "loss"),
    [
        (CLOSER, (Step("split", 0, (0,) * 5),), Loss("freeze", 2, math.inf)),
        (CLOSER, (Step("split", 0, (0,) * 5),), Loss("cut", 1, math.inf)),
        (CLOSER, (LATE_AND_CANCELLED, LEAVE), Loss("freeze", 2, 0.9 * TIMEOUT)),
        (DIALLER, (Step("message", 0, (0, 2)),), Loss("freeze", 2, 0)),
    ],
    ids=["silent rank", "silent link", "late and then silent", "dial"],
)
def test_a_flush_or_dial_that_runs_out_before_the_verdict_blames_nobody(mutant, steps, loss):
    tasks = (Task("untagged", (steps,)),)
    scenarios = [Scenario(5, tasks, (), (), (loss,), False, timing) for timing in range(5)]
    with small_limits():
        assert not any(map(violation_in, scenarios))
        with mutant():
            assert any("wrong blame" in (violation_in(each) or "") for each in scenarios)
