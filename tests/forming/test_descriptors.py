"""Forming in a process that is near its limit on open files."""

import contextlib

import pytest

from nuvec.engines.emulator import Cluster
from tests.support.descriptors import form_again_and_again, form_with_ever_more_to_spare
from tests.support.processes import Job, Nursery, set_variables


@pytest.fixture(scope="module")
def nursery():
    with contextlib.closing(Nursery("tests.support.descriptors")) as started:
        yield started


@pytest.mark.parametrize(
    ("kind", "engine", "short"),
    [
        ("ring", "native", 0),
        ("ring", "stream", 0),
        ("tls", "native", 0),
        ("mlx", "native", 0),
        ("rendezvous", "stream", 0),
        ("rendezvous", "stream", 1),
        ("jaccl", "native", 1),
    ],
)
async def test_with_any_number_to_spare_it_works_or_names_the_limit(nursery, kind, engine, short):
    settings = {"wire": "mlx" if kind == "mlx" else "nuvec", "encrypt": kind == "tls"}
    async with Job(nursery, [engine] * 2, **settings) as job:
        root = f"localhost:{job.hosts[0][0].port}"
        with Cluster(2) as cluster:
            for rank, process in enumerate(job):
                launcher = {"RANK": rank, "WORLD_SIZE": 2, "NUVEC_DISTRIBUTED_RENDEZVOUS": root}
                variables = {
                    "mlx": {"NUVEC_DISTRIBUTED_KEY": None},
                    "rendezvous": {"MLX_HOSTFILE": None, **launcher},
                    "jaccl": {"MLX_HOSTFILE": None, **cluster.environment(rank, root)},
                }
                await process.run(set_variables, variables.get(kind, {}))
            job[1 - short].start(form_again_and_again)
            for _ in ("before the service loop has started", "after"):
                errors = await job[short].run(form_with_ever_more_to_spare)
                assert 3 <= len(errors) <= 20
                for error in errors:
                    assert "limit of 128 open files" in error
                    assert "`ulimit -n`" in error
            assert job[short].output == ""
