import asyncio
import contextlib
import dataclasses

import msgspec
import numpy as np
import pytest

from nuvec.config.environment import RendezvousSetup
from tests.support.clusters import JACCL_MESH, MIXED, NATIVE, TLS
from tests.support.forming import until
from tests.support.leaks import nothing_leaks

__all__ = ["nothing_leaks"]

WAYS = {"hostfile": NATIVE, "rendezvous": NATIVE, "mesh": JACCL_MESH, "wires": MIXED, "tls": TLS}


class Healing:
    """A job in this process. `job[r]` is the latest group of the job's rank r."""

    def __init__(self, job):
        self.job = job

    def __getitem__(self, rank):
        return self.job.ranks[rank].default()

    def ask(self, rank):
        return asyncio.ensure_future(self.job.ranks[rank].group())

    def set_form_timeout(self, seconds, *ranks):
        """A short one from the start would be too short for a loaded machine."""
        for rank in ranks:
            state = self.job.ranks[rank].injectors[-1]._session.healing.member._state
            state._rules = msgspec.structs.replace(state._rules, form_timeout=seconds)

    async def heal(self, *ranks):
        await asyncio.gather(*(self[rank].wait_failed() for rank in ranks))
        await self.check(await asyncio.gather(*map(self.ask, ranks)), ranks)

    async def take_back(self, members, *newcomers):
        waits = [self.ask(rank) for rank in newcomers]
        await until(lambda: all(self[rank].joining == newcomers for rank in members))
        await asyncio.gather(*(self[rank].regroup() for rank in members), *waits)
        everyone = sorted((*members, *newcomers))
        await self.check([self[rank] for rank in everyone], everyone)

    @staticmethod
    async def check(groups, members):
        assert {(group.members, group.size) for group in groups} == {(tuple(members), len(members))}
        assert [group.rank for group in groups] == list(range(len(members)))
        assert len({group.epoch for group in groups}) == 1
        calls = [group.all_sum(np.array(10 ** group.members[group.rank])) for group in groups]
        assert set(map(int, await asyncio.gather(*calls))) == {sum(10**rank for rank in members)}


@pytest.fixture
def start():
    """The timeouts are so long that a test which waits for one fails."""
    with contextlib.ExitStack() as stack:

        async def start_job(size, way="hostfile", **settings):
            settings = {"min_size": 1, "timeout": 600, **settings}
            job = stack.enter_context(WAYS[way].job(size, **settings))
            for rank, place in enumerate(job.places if way == "rendezvous" else ()):
                setup = RendezvousSetup(place.setup.hosts[0][0], rank, size)
                job.places[rank] = dataclasses.replace(place, setup=setup)
                job.listeners[rank] = job.listeners[rank] if rank == 0 else []
            await job.form()
            return Healing(job)

        yield start_job
