"""Requests are admitted by their cost."""

import asyncio
import contextlib
import math

import pytest

from nuvec import testing
from nuvec.serving import BatchService, OverBudgetError
from nuvec.serving.scheduler import MAX_UNREAD
from tests.support.values import eventually


def budgeted(batches, budget=10):
    def load(group):
        def step(batch):
            if group.rank == 0:
                batches.append([sequence.args[0] for sequence in batch])
            for sequence in batch:
                sequence.state = (sequence.state or 0) + 1
                for _ in range(sequence.kwargs.get("items", 1)):
                    sequence.emit(sequence.state)
                if sequence.state == sequence.kwargs.get("steps", 3):
                    sequence.finish()

        return step

    def make():
        return BatchService(load, cost=lambda cost, **_: cost, budget=budget)

    return testing.serving(make, 2)


async def test_a_request_waits_until_it_fits_and_no_later_one_overtakes_it():
    batches, costs = [], [4, 5, 10, 1, 2, 7, 3]
    async with budgeted(batches) as service:
        assert await asyncio.gather(*map(service.call, costs)) == [[1, 2, 3]] * len(costs)
    assert max(map(sum, batches)) <= 10 and max(map(len, batches)) > 1
    assert list(dict.fromkeys(cost for batch in batches for cost in batch)) == costs


async def test_a_paused_stream_keeps_its_share_and_a_dropped_one_gives_it_back():
    async with budgeted([]) as service:
        async with contextlib.aclosing(service.stream(6, items=2 * MAX_UNREAD)) as paused:
            await anext(paused)
            assert await service.call(4) == [1, 2, 3]
            waiting = asyncio.create_task(service.call(5))
            await eventually(lambda: service.health().waiting == 2)
            assert service.health().running == 0
        assert await waiting == [1, 2, 3]


async def test_a_request_that_can_never_fit_or_has_no_proper_cost_is_refused():
    async with budgeted([], budget=lambda: 1000) as service:
        with pytest.raises(OverBudgetError, match=r"costs 1,001, .* budget is 1,000"):
            await service.call(1001)
        for cost, kind in [(-1, ValueError), (math.nan, ValueError), ("1", TypeError)]:
            with pytest.raises(kind, match="a request's cost must be"):
                await service.call(cost)
        assert await service.call(1000) == [1, 2, 3]


async def test_wrong_settings_are_named():
    with pytest.raises(ValueError, match="go together"):
        BatchService(print, budget=1)
    with pytest.raises(TypeError, match="budget must be a number, not str"):
        BatchService(print, cost=len, budget="1")
    with pytest.raises(TypeError, match="budget must be a number, not NoneType"):
        async with budgeted([], budget=lambda: None):
            pass
