"""A service on every rank of a test's job."""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

from nuvec.config.options import Backend, Options
from nuvec.testing.job import Job
from nuvec.testing.rank import Rank

if TYPE_CHECKING:
    from nuvec.serving.base import BaseService

ServiceT = TypeVar("ServiceT", bound="BaseService")


@contextlib.asynccontextmanager
async def serving(
    make_service: Callable[[], ServiceT | Awaitable[ServiceT]],
    size: int,
    *,
    backend: Backend | str = "ring",
    options: Options | None = None,
) -> AsyncIterator[ServiceT]:
    """Rank 0's service, entered, with its workers running in this process. Needs asyncio.

    `make_service()` is called once in each rank, and may be async. Entering raises what that or
    the first `load` does, on any rank. Leaving drains the service, or after an error, cancels it.
    """
    front: asyncio.Future[ServiceT] = asyncio.get_running_loop().create_future()
    is_over = asyncio.Event()

    # Each rank has a task, since a fixture may enter and leave this block in different ones.
    async def serve(rank: Rank) -> None:
        with rank.entered():
            made = make_service()
            service = await made if inspect.isawaitable(made) else made
            if rank.number:
                return await service.work()
            async with service:
                front.set_result(service)
                await is_over.wait()

    with Job.checked(size, backend, options) as job:
        await job.form()
        ranks = [asyncio.create_task(serve(each), name=f"rank {each.number}") for each in job.ranks]
        everyone = asyncio.gather(*ranks)
        try:
            either: list[asyncio.Future[object]] = [front, everyone]  # type: ignore[list-item]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not front.done():
                await everyone
            yield front.result()
            is_over.set()
            await everyone
        finally:
            for task in ranks:
                task.cancel()
            await asyncio.gather(everyone, *ranks, return_exceptions=True)
