"""Every way to wait for a rank that has returned or raised, from every kind of code."""

import pytest

from tests.serving.conftest import impatient, nothing_leaks
from tests.serving.test_stuck import WAITS, WAYS, fail_under_own_tag, return_early

__all__ = ["impatient", "nothing_leaks"]

pytestmark = [pytest.mark.usefixtures("impatient"), pytest.mark.parametrize("way", WAYS)]


@pytest.mark.parametrize("call", WAITS)
@pytest.mark.parametrize("gone", range(3))
async def test_a_wait_for_a_rank_that_has_returned_fails_that_request_alone(way, call, gone):
    await return_early(way, call, gone)


@pytest.mark.parametrize("fault", ["returns", "raises"])
@pytest.mark.parametrize("call", ["sum", "message"])
async def test_a_call_under_a_tag_of_ones_own_never_pairs_with_a_failed_requests(way, fault, call):
    await fail_under_own_tag(way, fault, call)
