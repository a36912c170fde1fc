"""A few seeds of the membership protocol's simulation, and proof that it can fail."""

import pytest

from scripts.simulation import healing, mutants


def test_every_promise_holds_under_seeded_faults():
    assert [healing.report(seed) for seed in range(15)] == [None] * 15


@pytest.mark.parametrize(
    ("mutant", "seed", "violation"),
    [
        (mutants.any_half_is_a_quorum, 14, "both work"),
        (mutants.survivors_are_not_awaited, 0, "all reach each other"),
        (mutants.a_ticket_is_good_for_ever, 0, "an old roster"),
        (mutants.a_restarted_rank_stays_outdated, 11, "all reach each other"),
    ],
)
def test_a_fault_in_the_protocol_is_found(mutant, seed, violation):
    with mutant():
        assert violation in healing.report(seed).splitlines()[-1]
