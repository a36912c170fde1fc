"""nuvec, on whichever engine and backend the environment names."""

import itertools
from typing import Any

import numpy as np

import nuvec
from nuvec.arrays.dtypes import NDArray
from scripts.bench.adapters import Adapter, Call
from scripts.bench.case import Case


class Nuvec(Adapter):
    is_async = True

    async def form(self) -> None:
        self.group = await nuvec.init_backend(strict=True)
        self.rank, self.size = self.group.rank, self.group.size
        self._tags = itertools.count()

    async def close(self) -> None:
        await self.group.aclose()

    async def barrier(self) -> None:
        await self.group.barrier()

    def bind(self, case: Case, x: NDArray, out: NDArray) -> Call:
        group = self.group
        if case.operation == "broadcast":
            return lambda: group.broadcast(x, out=None if case.into == "new" else out)
        if case.operation == "round_trip":
            return lambda: self._round_trip(x)
        if case.operation == "scatter":
            parts = None if self.rank else np.split(x, self.size)
            return lambda: group.scatter(parts)
        if case.operation == "reduce" and self.rank:
            return lambda: group.reduce(x)
        method = getattr(group, case.operation)
        if case.into == "new" or case.operation in ("gather", "all_to_all"):
            return lambda: method(x)
        if case.tagged:
            return lambda: method(x, out=out, tag=next(self._tags))
        return lambda: method(x, out=out)

    async def _round_trip(self, x: NDArray) -> NDArray:
        if self.rank == 0:
            await self.group.send(x, 1)
        received: NDArray = await self.group.recv_like(x, 1 - self.rank)
        if self.rank == 1:
            await self.group.send(received, 0)
        return received

    def to_numpy(self, result: Any, case: Case) -> NDArray:
        if result is None:
            return np.empty(0)
        return np.concatenate(result) if case.operation == "gather" else np.asarray(result)

    def bytes_sent(self) -> int:
        return sum(link["bytes_sent"] for link in self.group.stats()["links"].values())


ADAPTER = Nuvec
