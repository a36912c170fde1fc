"""The PyTorch backend between machines, with a key and without."""

import contextlib

import pytest

from tests.support.namespaces import PORT
from tests.support.processes import Nursery, set_variables
from tests.system.network.test_keys import LONG, listening
from tests.system.pytorch import ranks


@pytest.fixture(scope="module")
def nursery():
    with contextlib.closing(Nursery(ranks.__name__)) as started:
        yield started


def connect_to_store(host, rank):
    """It outlives a forming that fails, so that no rank's error is the store's."""
    ranks.store = ranks.dist.TCPStore(host, PORT, is_master=rank == 0)


def init_on_the_store(rank, size=2):
    ranks.dist.init_process_group("nuvec", store=ranks.store, rank=rank, world_size=size)


@pytest.fixture
def two_machines(machines, place):
    async def place_job(**settings):
        addresses = machines.switch(2)
        job = await place(["native"] * 2, form_timeout=LONG, **settings)
        for rank, process in enumerate(job):
            variables = {"MLX_HOSTFILE": None, "MLX_RANK": None, "RANK": rank, "WORLD_SIZE": 2}
            await process.run(set_variables, variables)
        return job, addresses

    return place_job


@pytest.mark.parametrize("store", ["tcp", "file"])
@pytest.mark.parametrize("settings", [{}, {"key": None, "insecure": 1}, {"key": None}], ids=str)
async def test_ranks_on_two_machines_need_a_key_or_insecure(
    two_machines, tmp_path, store, settings
):
    job, addresses = await two_machines(**settings)
    for rank, process in enumerate(job):
        if store == "tcp":
            await process.run(connect_to_store, addresses[0], rank)
            process.start(ranks.outcome, init_on_the_store, rank)
        else:
            process.start(ranks.outcome, ranks.init, "nuvec", f"file://{tmp_path}/store")
    outcomes = await job.replies()
    if settings == {"key": None}:
        assert all(cause == "ConfigError" and "nuvec keygen" in text for _, cause, text in outcomes)
        assert await job[1].run(listening) == set()
    else:
        assert await job.run(ranks.sum_ranks) == [1, 1]


async def test_ranks_may_meet_at_a_link_local_store(machines, place):
    machines.link_local(3)
    job = await place(["native"] * 3)
    for rank, process in enumerate(job):
        variables = {"MLX_HOSTFILE": None, "MLX_RANK": None, "RANK": rank, "WORLD_SIZE": 3}
        await process.run(set_variables, variables)
        await process.run(connect_to_store, f"fe80::1%en{rank}", rank)
        process.start(init_on_the_store, rank, 3)
    await job.replies()
    assert await job.run(ranks.sum_ranks) == [3] * 3
