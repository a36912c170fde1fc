"""A service whose ranks are all in the test's own process."""

import asyncio
import contextlib

from nuvec.net.farewell import is_ending
from nuvec.serving import Service
from tests.support.clusters import running
from tests.support.internals import busy_tags
from tests.support.values import eventually


class Served:
    def __init__(self, groups, handler, kind=Service, **settings):
        def connect_to(group):
            async def connect():
                if is_ending.get():
                    raise ConnectionError  # Nobody would hear the farewell.
                if not group.health():
                    await asyncio.Event().wait()  # the missing rank never comes back
                return group

            return connect

        self.groups = groups
        self.services = [kind(handler, connect=connect_to(g), **settings) for g in groups]
        self.front = self.services[0]
        self.call, self.stream, self.health = self.front.call, self.front.stream, self.front.health
        self.workers = [asyncio.create_task(service.work()) for service in self.services[1:]]

    async def settled(self):
        """Wait until no rank holds anything of any request."""
        await eventually(lambda: not any(service.health().running for service in self.services))
        for group in self.groups:
            # Ranks are waiting for their next order or report.
            await eventually(lambda group=group: busy_tags(group) == (group.size > 1))


@contextlib.asynccontextmanager
async def serving(transport, size, handler, options=None, **settings):
    """At its end no request may have left anything behind, and the workers must exit."""
    async with unopened(transport, size, handler, options, **settings) as served:
        async with served.front:
            yield served
            await served.settled()
        await asyncio.gather(*served.workers)


@contextlib.asynccontextmanager
async def unopened(transport, size, handler, options=None, **settings):
    """The workers are at work, and rank 0 is left to the test."""
    async with running(transport, size, **(options or {})) as groups:
        served = Served(groups, handler, **settings)
        try:
            yield served
        finally:
            for worker in served.workers:
                worker.cancel()
            await asyncio.gather(*served.workers, return_exceptions=True)


async def for_ever():
    await asyncio.Event().wait()
