"""One rank of one contender: `python -m scripts.bench.worker ADAPTER LOOP SOCKET`.

It runs the methods of `Worker` that the driver names, and sleeps in a read between them.
"""

import asyncio
import importlib
import resource
import sys
import time
from dataclasses import dataclass
from multiprocessing.connection import Client
from typing import Any

import numpy as np
import uvloop

from nuvec.arrays.dtypes import NDArray
from nuvec.config import thresholds
from scripts.bench import form_timing
from scripts.bench.adapters import Adapter
from scripts.bench.case import Case
from scripts.bench.inputs import Inputs
from scripts.bench.pacing import PACINGS, calls_per_batch


@dataclass(frozen=True)
class Reply:
    samples: list[float]
    wrong: int
    extra_memory: int  # how far the process's peak has risen since the arrays were made


class Batch:
    """The arrays and calls of one case, kept from round to round."""

    def __init__(self, adapter: Adapter, case: Case) -> None:
        self.inputs = Inputs(case, adapter.rank, adapter.size)
        self.arrays = []
        for _ in range(calls_per_batch(case)):
            x: NDArray = np.empty(self.inputs.given.count, self.inputs.dtype)
            if case.pacing == "decoding":
                x = x.reshape(1, -1)
            in_place = case.into == "input" and case.operation in ("all_sum", "broadcast")
            out = x if in_place else np.empty(self.inputs.result_count, x.dtype)
            self.arrays.append((x, out))
        self.reset()
        self.calls = [adapter.bind(case, x, out) for x, out in self.arrays]
        self.peak_memory_before = _peak_memory()

    def reset(self) -> None:
        for x, out in self.arrays:
            if out is not x:
                out.view(np.uint8).fill(0xFF)  # NaN, so that a call which writes nothing shows
            self.inputs.given.fill(x.reshape(-1))


class Worker:
    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._batches: dict[Case, Batch] = {}

    async def tune(self, threshold: str, value: float) -> None:
        """For the groups that are formed from now on."""
        setattr(thresholds, threshold, value)

    async def form(self) -> float:
        start = time.perf_counter()
        await self._adapter.form()
        return time.perf_counter() - start

    async def close(self) -> None:
        await self.release()
        await self._adapter.close()

    async def release(self) -> None:
        self._batches.clear()

    async def bytes_sent(self) -> int:
        return self._adapter.bytes_sent()

    async def bytes_by_wire(self) -> list[int]:
        """What a rank of a pair has sent."""
        (link,) = self._adapter.group.stats()["links"].values()
        return [wire["bytes_sent"] for wire in link["wires"]]

    async def cpu_seconds(self) -> float:
        return time.process_time()

    async def run(self, case: Case, batches: int) -> Reply:
        adapter = self._adapter
        if case.form:
            return Reply(*await form_timing.run(adapter, case.form, batches), 0)
        if case not in self._batches:
            self._batches[case] = Batch(adapter, case)
        batch = self._batches[case]
        samples, wrong = [], 0
        for _ in range(batches):
            batch.reset()
            await adapter.barrier()
            seconds, results = await PACINGS[case.pacing](adapter, batch.calls)
            await adapter.barrier()  # Checking must not take a core from a rank still being timed.
            samples += seconds
            while results:
                wrong += batch.inputs.count_wrong(adapter.to_numpy(results.pop(), case))
        return Reply(samples, wrong, _peak_memory() - batch.peak_memory_before)


def _peak_memory() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


async def serve(adapter_name: str, socket_path: str) -> None:
    module: Any = importlib.import_module(f"scripts.bench.adapters.{adapter_name}")
    worker = Worker(module.ADAPTER())
    with Client(socket_path) as driver:
        while True:
            try:
                method, arguments = driver.recv()
            except EOFError:
                return
            driver.send(await getattr(worker, method)(*arguments))


if __name__ == "__main__":
    # By its importable name, so that the driver can unpickle a Reply.
    from scripts.bench import worker

    adapter_name, loop, socket_path = sys.argv[1:]
    runs = {"uvloop": uvloop.run, "asyncio": asyncio.run, "none": form_timing.without_a_loop}
    runs[loop](worker.serve(adapter_name, socket_path))
