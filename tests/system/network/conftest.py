import contextlib

import pytest

from tests.support.discovery import Cluster
from tests.support.namespaces import Machines, enter
from tests.support.programs import engine, nursery, start

__all__ = ["engine", "nursery", "start"]


@pytest.fixture
def machines():
    with contextlib.closing(Machines()) as made:
        yield made


@pytest.fixture
def cluster(machines, tmp_path):
    with contextlib.closing(Cluster(machines, tmp_path)) as made:
        yield made


@pytest.fixture
def place(machines, start):
    """`await place(engines)` gives a job with a rank on each machine, not yet formed."""

    async def place_job(engines, **settings):
        job = await start(engines, formed=False, **settings)
        for process, name in zip(job, machines.names, strict=False):
            await process.run(enter, name)
        return job

    return place_job
