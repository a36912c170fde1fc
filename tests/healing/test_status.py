"""The status of a job whose listeners outlast its groups."""

import asyncio

import pytest

from nuvec import Options, testing
from nuvec.api.internal import status_at
from nuvec.forming.directory import known_addresses
from tests.support.forming import KEY, until
from tests.support.status import no_patience

__all__ = ["no_patience"]


@pytest.mark.parametrize(
    ("way", "size"), [("hostfile", 3), ("rendezvous", 3), ("mesh", 3), ("tls", 3), ("hostfile", 2)]
)
async def test_it_follows_a_group_that_shrinks_and_grows(start, way, size):
    job, lost = await start(size, way), size - 1
    addresses = known_addresses(job.job.places[0].setup)[0]

    async def summary():
        status = await status_at(addresses, Options(key=KEY))
        assert status["summary"] == (await job[0].status())["summary"]
        return status["summary"]

    assert await summary() == f"All {size} ranks are well."
    testing.kill(job[lost])
    await job.heal(*range(lost))
    assert await summary() == f"The group goes on without rank {lost} of the job."
    returning = job.ask(lost)
    await until(lambda: job[0].joining)
    assert (await summary()).endswith(f" A regroup() would let in rank {lost}.")
    await asyncio.gather(*(job[rank].regroup() for rank in range(lost)), returning)
    assert await summary() == f"All {size} ranks are well."


async def test_a_shrunk_group_that_has_failed_is_not_said_to_go_on(start):
    job = await start(4)
    testing.kill(job[3])
    await job.heal(0, 1, 2)
    testing.kill(job[2])
    await job[0].wait_failed()
    summary = (await job[0].status())["summary"]
    assert "is lost" in summary and "goes on" not in summary
