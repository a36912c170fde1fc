"""gloo, through torch.distributed, on tensors that share the arrays' memory."""

import functools
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from nuvec import hostfile
from nuvec.arrays.dtypes import NDArray
from scripts.bench.adapters import Adapter, Call
from scripts.bench.case import Case


class Gloo(Adapter):
    async def form(self) -> None:
        path = Path(os.environ["MLX_HOSTFILE"])
        self.rank, self.size = int(os.environ["MLX_RANK"]), len(hostfile.load(path))
        store = path.with_name("gloo-store").as_uri()
        dist.init_process_group("gloo", init_method=store, rank=self.rank, world_size=self.size)

    async def close(self) -> None:
        dist.destroy_process_group()

    async def barrier(self) -> None:
        dist.barrier()

    def bind(self, case: Case, x: NDArray, out: NDArray) -> Call:
        dtype = getattr(torch, case.dtype)
        given, result = (_tensor(a, dtype) for a in (x, out))
        operation = {
            "all_sum": functools.partial(dist.all_reduce, given),
            "all_gather": functools.partial(dist.all_gather_single, result, given),
            "sum_scatter": functools.partial(dist.reduce_scatter_single, result, given),
            "broadcast": functools.partial(dist.broadcast, given, 0),
            "reduce": functools.partial(dist.reduce, given, 0),
            "gather": functools.partial(dist.gather, given, self._parts_on_root(result)),
            "scatter": functools.partial(dist.scatter, result, self._parts_on_root(given)),
            "all_to_all": functools.partial(dist.all_to_all_single, result, given),
            "round_trip": functools.partial(self._round_trip, given, result),
        }[case.operation]

        if case.operation == "reduce" and self.rank == 0:  # It only works in place.
            out = x

        def call() -> NDArray:
            operation()
            return out

        return call

    def _parts_on_root(self, whole: Any) -> list[Any] | None:
        return None if self.rank else list(whole.chunk(self.size))

    def _round_trip(self, x: Any, out: Any) -> None:
        if self.rank == 0:
            dist.send(x, 1)
        dist.recv(out, 1 - self.rank)
        if self.rank == 1:
            dist.send(out, 0)


def _tensor(array: NDArray, dtype: Any) -> Any:
    return torch.from_numpy(array.view(np.uint8)).view(dtype) if array.size else None


ADAPTER = Gloo
