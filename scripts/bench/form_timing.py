"""Times one of `forms` on one rank, and checks each result."""

import asyncio
import functools
import itertools
import os
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any

import numpy as np

import nuvec
from scripts.bench.adapters import Adapter
from scripts.bench.case import KIB
from scripts.bench.forms import FORMS, Form

_CALLS = 64  # in a sample, of a small call
_LEAST_IN_A_SERVICE = 20  # batches
_batches = itertools.count()


async def run(adapter: Adapter, name: str, batches: int) -> tuple[list[float], int]:
    """The mean seconds of a call in each batch, and the number of wrong results."""
    form, group = FORMS[name], adapter.group
    # Freeing this has glibc keep more. A batch's results would otherwise fault in fresh pages, in
    # some runs and not in others, which takes as long as the plain call.
    np.empty(4096 * KIB, np.uint8)
    if form.place == "service":
        serve = _in_a_handler if adapter.is_async else _in_a_step
        # Starting a service fills most of a turn, which would leave only its first, cold batches.
        return await serve(adapter, form, max(batches, _LEAST_IN_A_SERVICE))
    return await _time(adapter, form, group, batches)


async def _time(adapter: Adapter, form: Form, group: Any, batches: int) -> tuple[list[float], int]:
    async def complete(call: Any) -> Any:
        return await call if adapter.is_async else adapter.wait(call)

    async def drive(program: Generator[Any, Any, list[Any]]) -> Any:
        send, wait, result = program.send, adapter.wait, None
        try:
            if adapter.is_async:
                while True:
                    result = await send(result)
            while True:
                result = wait(send(result))
        except StopIteration as end:
            return end.value

    samples, wrong, rank, size = [], 0, adapter.rank, adapter.size
    for _ in range(batches):
        counts, subject = _counts(form), _torch_backend(adapter) if form.place == "torch" else group
        if form.lengths == "new":  # A new group, which has seen only shorter arrays.
            subject = await complete(group.split(0))
            await drive(form.program(subject, [form.given(rank, n) for n in range(496, 512)]))
        inputs = [form.given(rank, count) for count in counts]
        if form.is_split:
            inputs = [[part.copy() for part in np.array_split(x, size)] for x in inputs]
        await complete(group.barrier())
        start = time.perf_counter()
        results = await drive(form.program(subject, inputs))
        samples.append((time.perf_counter() - start) / len(inputs))
        await complete(group.barrier())  # Checking must not take a core from a rank being timed.
        for count, x, result in zip(counts, inputs, results, strict=True):
            is_of_its_library = not hasattr(x, "dtype") or type(result) is type(x)
            wrong += not (is_of_its_library and same(result, form.expected(rank, size, count)))
        del results, result
        if form.lengths == "new":
            await complete(subject.aclose())
    return samples, wrong


def _counts(form: Form) -> list[int]:
    count = form.size // 4
    if form.lengths == "repeated":
        return [count] * (_CALLS if form.size <= 64 * KIB else 1)
    if form.lengths == "varied":
        return [count - 7 * 8 + 15 * (call % 8) for call in range(_CALLS)]
    return [count // 2 + next(_batches) * 17 % count for _ in range(_CALLS)]


def same(result: Any, expected: Any) -> bool:
    if isinstance(expected, np.ndarray):
        result = np.asarray(result)
        return result.dtype == expected.dtype and np.array_equal(result, expected)
    if isinstance(expected, list) and isinstance(expected[0], np.ndarray):
        return len(result) == len(expected) and all(map(same, result, expected))
    if isinstance(expected, dict) and "bias" in expected:
        return list(result) == list(expected) and same([*result.values()], [*expected.values()])
    return bool(result == expected)


def _torch_backend(adapter: Adapter) -> Any:
    import torch.distributed as dist

    if not dist.is_initialized():
        store = Path(os.environ["MLX_HOSTFILE"]).with_name("torch-store").as_uri()
        dist.init_process_group("nuvec", store, rank=adapter.rank, world_size=adapter.size)
    return dist


async def _in_a_handler(adapter: Adapter, form: Form, batches: int) -> Any:
    from nuvec.serving import Service

    figures = []

    async def handler(group: nuvec.Group) -> None:
        figures.append(await _time(adapter, form, group, batches))

    await _serve_once(Service(handler, connect=functools.partial(adapter.group.split, 0)), adapter)
    return figures[0]


async def _in_a_step(adapter: Adapter, form: Form, batches: int) -> Any:
    from nuvec.serving import BatchService

    figures = []

    def step(group: nuvec.Group, batch: Any) -> None:
        figures.append(without_a_loop(_time(adapter, form, group, batches)))
        batch[0].finish()

    service = BatchService(
        lambda group: functools.partial(step, group),
        connect=functools.partial(adapter.group.split, 0),
    )
    asyncio.run(_serve_once(service, adapter))
    return figures[0]


async def _serve_once(service: Any, adapter: Adapter) -> None:
    if adapter.rank:
        await service.work()
    else:
        async with service:
            await service.call()


def without_a_loop(coroutine: Any) -> Any:
    """Runs a coroutine that blocks, and never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise RuntimeError("a blocking contender awaited something")
