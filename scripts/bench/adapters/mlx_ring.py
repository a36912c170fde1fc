"""MLX's ring. Its results are always new arrays, and are computed by `mx.eval`."""

from typing import Any

import mlx.core as mx
import numpy as np

from nuvec.arrays import dtypes
from nuvec.arrays.dtypes import NDArray
from scripts.bench.adapters import Adapter, Call
from scripts.bench.case import Case


class Mlx(Adapter):
    async def form(self) -> None:
        mx.set_default_device(mx.cpu)
        group = mx.distributed.init(strict=True, backend="ring")
        self.rank, self.size = group.rank(), group.size()

    async def close(self) -> None:
        """MLX keeps its group until the process exits."""

    async def barrier(self) -> None:
        mx.eval(mx.distributed.all_sum(mx.array(0)))

    def bind(self, case: Case, x: NDArray, out: NDArray) -> Call:
        array = _evaluated(mx.array(x.view(np.uint8)).view(getattr(mx, case.dtype)))
        if case.operation == "round_trip":
            return lambda: self._round_trip(array)
        operation = getattr(mx.distributed, case.operation)
        return lambda: _evaluated(operation(array))

    def _round_trip(self, x: Any) -> Any:
        if self.rank == 0:
            mx.eval(mx.distributed.send(x, 1))
            return _evaluated(mx.distributed.recv_like(x, 1))
        return _evaluated(mx.distributed.send(mx.distributed.recv_like(x, 0), 0))

    def to_numpy(self, result: Any, case: Case) -> NDArray:
        return np.asarray(result.view(mx.uint8)).view(dtypes.named(case.dtype))


def _evaluated(array: Any) -> Any:
    mx.eval(array)
    return array


ADAPTER = Mlx
