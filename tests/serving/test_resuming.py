"""With `resume`, requests outlive their group."""

import asyncio
import contextlib
from functools import partial

import numpy as np
import pytest

import nuvec
from nuvec import testing
from nuvec.serving import BatchService, HandlerError, OverBudgetError, UnavailableError
from nuvec.serving.scheduler import MAX_UNREAD
from tests.support.values import eventually


def counting(group, deaths=()):
    """A request gets 0, 1 and so on. Rank 1 dies when one that `kills` gets to each of `deaths`."""

    def step(batch):
        for sequence in batch:
            if sequence.state is None:
                sequence.state = len(sequence.emitted)
                assert sequence.emitted == list(range(sequence.state))
            if group.rank == 1 and sequence.kwargs.get("kills") and sequence.state in deaths:
                deaths.remove(sequence.state)
                testing.kill(group)
        agreed = nuvec.wait(group.all_min(np.array([each.state for each in batch])))
        for sequence, first in zip(batch, agreed.tolist(), strict=True):
            sequence.state = first + sequence.kwargs.get("each", 1)
            for item in range(first, sequence.state) if group.rank == 0 else ():
                sequence.emit(item)
            if sequence.state >= sequence.args[0]:
                sequence.finish()

    return step


def resuming(load, size=3, **settings):
    return testing.serving(lambda: BatchService(load, resume=True, **settings), size)


async def collect(stream):
    return [item async for item in stream]


async def test_running_paused_waiting_and_new_requests_lose_and_repeat_nothing():
    async with resuming(partial(counting, deaths=[3, 11]), max_batch=2) as service:
        paused = service.stream(3 * MAX_UNREAD, each=MAX_UNREAD)
        assert await anext(paused) == 0
        requests = asyncio.gather(
            collect(service.stream(20, kills=True)), service.call(30), service.call(5)
        )
        await eventually(lambda: not service.health() or service.health().epoch)
        assert await service.call(2) == [0, 1]
        assert await requests == [list(range(count)) for count in (20, 30, 5)]
        assert await collect(paused) == list(range(1, 3 * MAX_UNREAD))
        assert service.health().epoch == 2


async def test_a_request_that_has_been_in_three_failures_fails_and_one_that_waited_does_not():
    async with resuming(partial(counting, deaths=[2] * 9), 2, max_batch=1) as service:
        poison, behind = service.call(9, kills=True), service.call(2)
        error, items = await asyncio.gather(poison, behind, return_exceptions=True)
        assert isinstance(error, UnavailableError) and items == [0, 1]
        assert "3 failures" in str(error) and "rank 1" in str(error)


async def test_every_rank_gets_the_items_as_they_were_when_emitted():
    seen, was_read = {}, asyncio.Event()

    def load(group):
        def step(batch):
            (sequence,) = batch
            if sequence.emitted:
                seen[group.rank] = sequence.emitted
                sequence.finish()
            elif sequence.state is None:
                sequence.state = sequence.emit({"text": "a", "odds": np.arange(2)}) or "sent"
            elif group.rank and was_read.is_set():
                testing.kill(group)

        return step

    async with resuming(load, 2) as service:
        async for item in service.stream():
            del item["text"]
            was_read.set()
    for rank in (0, 1):
        ((text, odds),) = (each.values() for each in seen[rank])
        assert text == "a" and odds.tolist() == [0, 1]


async def test_an_item_that_could_not_be_resumed_is_refused_when_it_is_emitted():
    async with resuming(lambda group: lambda batch: batch[0].emit(object()), 1) as service:
        with pytest.raises(HandlerError, match="emitted with resume=True") as caught:
            await service.call()
    assert caught.value.type_name == "TypeError"


async def test_the_budget_is_asked_for_again_and_what_no_longer_fits_is_refused():
    budgets = iter([100, 30])
    settings = {"cost": lambda count, **_: count, "budget": lambda: next(budgets)}
    async with resuming(partial(counting, deaths=[5]), 2, **settings) as service:
        requests = service.call(20, kills=True), service.call(40), service.call(25)
        first, error, last = await asyncio.gather(*requests, return_exceptions=True)
        assert (first, last) == (list(range(20)), list(range(25)))
        assert isinstance(error, OverBudgetError)


async def test_a_paused_request_outlives_another_ones_failed_step():
    def load(group):
        def step(batch):
            if batch[0].kwargs.get("fails"):
                nuvec.wait(group.barrier(tag="its own"))
                raise KeyError
            count(batch)

        count = counting(group)
        return step

    async with resuming(load, 2) as service:
        async with contextlib.aclosing(service.stream(6000, each=2000)) as paused:
            await anext(paused)
            with pytest.raises(HandlerError, match="KeyError"):
                await service.call(1, fails=True)
            assert await collect(paused) == list(range(1, 6000))
        assert service.health().epoch == 1
