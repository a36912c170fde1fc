"""A user's program, which `make lint` holds to `mypy --strict`. It is never run."""

from collections.abc import AsyncIterator
from typing import assert_type

import numpy as np
import numpy.typing as npt

import nuvec
from nuvec import all_reduce
from nuvec.serving import BatchService, Sequence, Service, run_sync

Floats = npt.NDArray[np.float32]


class Tensor: ...


async def calls(group: nuvec.Group, x: Floats, tensor: Tensor) -> None:
    assert_type(await all_reduce(x, "mean", group=group), Floats)
    assert_type(await nuvec.all_sum(tensor), Tensor)
    assert_type(await nuvec.reduce(x, "max", 1), Floats | None)
    assert_type(await nuvec.gather(x), list[Floats] | None)
    assert_type(await nuvec.scatter(None, like=tensor), Tensor)
    assert_type(await nuvec.all_to_all_list([x, x]), list[Floats])
    assert_type(await nuvec.broadcast(x if group.rank == 0 else None), Floats)
    assert_type(await group.broadcast(x, out=x), Floats)
    assert_type(await group.broadcast(None, like=tensor), Tensor)
    assert_type(await nuvec.recv_into(x, 0), Floats)
    assert_type(await group.recv_array(0, like=tensor), Tensor)
    assert_type(await nuvec.all_reduce({"weight": x}, "mean"), dict[str, Floats])
    assert_type(nuvec.wait(group.all_sum(x)), Floats)
    assert_type(await nuvec.all_sum(group.rank), int)
    assert_type(await nuvec.gather_object(1, type=int), list[int] | None)
    assert_type(await group.scatter_object(None, type=str), str)
    assert_type(await nuvec.split(0), nuvec.Group)
    assert_type(group.stats()["links"][1]["bytes_sent"], int)
    assert_type(group.stats()["operations"]["all_sum"]["wait_seconds"], float)
    await nuvec.all_reduce(x, "average")  # type: ignore[arg-type]
    await nuvec.barrier(groop=group)  # type: ignore[call-arg]


async def total(group: nuvec.Group, x: Floats) -> Floats:
    return await group.all_sum(x)


async def words(group: nuvec.Group) -> AsyncIterator[str]:
    yield "word"


async def services(x: Floats, any_service: Service) -> None:
    assert_type(await Service(total).call(x), Floats)
    async for word in Service(words).stream():
        assert_type(word, str)
    await any_service.call()
    Service(words).call()  # type: ignore[misc, unused-coroutine]


def step(batch: list[Sequence]) -> None:
    batch[0].emit(nuvec.wait(nuvec.all_sum(batch[0].args[0])))


async def batches(x: Floats) -> None:
    service = BatchService(lambda group: step)
    assert_type(len(await service.call(x)), int)
    assert_type(await run_sync(len, x), int)
    assert_type(nuvec.wait(service.drain()), None)
    assert_type((await nuvec.files.broadcast("model")).bytes_received, int)
