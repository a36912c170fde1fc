"""MPICH, through mpi4py's calls on buffers."""

import functools

import numpy as np
from mpi4py import MPI

from nuvec.arrays.dtypes import NDArray
from scripts.bench.adapters import Adapter, Call
from scripts.bench.case import Case

WORLD = MPI.COMM_WORLD


class World:
    """mpi4py under the names of nuvec's calls."""

    rank, size = WORLD.rank, WORLD.size
    barrier, broadcast_object, all_gather_object = WORLD.Barrier, WORLD.bcast, WORLD.allgather
    send_object = WORLD.send

    def all_sum(self, x: NDArray) -> NDArray:
        WORLD.Allreduce(x, total := np.empty_like(x))
        return total

    def recv_object(self, src: int) -> object:
        return WORLD.recv(source=src)


class Mpich(Adapter):
    group = World()

    async def form(self) -> None:
        self.rank, self.size = WORLD.rank, WORLD.size

    async def close(self) -> None:
        MPI.Finalize()

    async def barrier(self) -> None:
        WORLD.Barrier()

    def bind(self, case: Case, x: NDArray, out: NDArray) -> Call:
        operation = {
            "all_sum": functools.partial(WORLD.Allreduce, MPI.IN_PLACE if out is x else x, out),
            "all_gather": functools.partial(WORLD.Allgather, x, out),
            "sum_scatter": functools.partial(WORLD.Reduce_scatter_block, x, out),
            "broadcast": functools.partial(WORLD.Bcast, x),
            "reduce": functools.partial(WORLD.Reduce, x, None if self.rank else out),
            "gather": functools.partial(WORLD.Gather, x, None if self.rank else out),
            "scatter": functools.partial(WORLD.Scatter, None if self.rank else x, out),
            "all_to_all": functools.partial(WORLD.Alltoall, x, out),
            "round_trip": functools.partial(self._round_trip, x, out),
        }[case.operation]

        def call() -> NDArray:
            operation()
            return out

        return call

    def _round_trip(self, x: NDArray, out: NDArray) -> None:
        if self.rank == 0:
            WORLD.Send(x, 1)
        WORLD.Recv(out, 1 - self.rank)
        if self.rank == 1:
            WORLD.Send(out, 0)


ADAPTER = Mpich
