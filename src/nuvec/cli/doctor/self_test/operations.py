"""Checks a group's results against NumPy's: every collective, dtype and size of message."""

import asyncio
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import nuvec
from nuvec.cli.doctor.self_test.verdicts import FailedError

DTYPES: list[np.dtype[Any]] = [
    np.dtype(name)
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", ml_dtypes.bfloat16, "float32", "float64", "complex64", "complex128"),
    )
]
# Bytes: around a frame and each size of message, then enough to reuse every buffer many times.
SIZES = [0, 4, 4 << 10, 8 << 10, (16 << 10) + 4, 64 << 10, (256 << 10) + 4, 3 << 20, 32 << 20]


def expect(what: str, got: object, wanted: object) -> None:
    got, wanted = np.asarray(got), np.asarray(wanted)
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape) or got.tobytes() != wanted.tobytes():
        raise FailedError(f"{what} of {wanted.dtype}{list(wanted.shape)} is wrong")


def inputs(size: int, count: int, dtype: np.dtype[Any], seed: int = 0) -> NDArray[Any]:
    """Every rank's array. The values are whole and small, so that any order sums them exactly."""
    top = max(2, 256 // size)
    return np.random.default_rng([count, seed]).integers(0, top, (size, count), "u1").astype(dtype)


async def check_reductions(group: nuvec.Group, count: int, dtype: np.dtype[Any]) -> None:
    every = inputs(group.size, count, dtype)
    own = every[group.rank]
    expect("all_sum", await group.all_sum(own), every.sum(axis=0, dtype=dtype))
    if dtype.kind != "c":
        expect("all_max", await group.all_max(own), every.max(axis=0))
        expect("all_min", await group.all_min(own), every.min(axis=0))


async def check_size(group: nuvec.Group, byte_count: int) -> None:
    rank, size = group.rank, group.size
    count = byte_count // 4
    await check_reductions(group, count, np.dtype("float32"))
    share = -(-count // size)
    every = inputs(size, share * size, np.dtype("float32"))
    own, shares = every[rank], every.reshape(size, size, share)
    expect("all_gather", await group.all_gather(shares[rank, 0]), shares[:, 0].ravel())
    expect("sum_scatter", await group.sum_scatter(own), shares[:, rank].sum(axis=0))
    expect("all_to_all", await group.all_to_all(own), shares[:, rank].ravel())
    expect("broadcast", await group.broadcast(own, root=size - 1), every[-1])
    for peer, got in enumerate(await group.all_gather_list(own[: share + rank])):
        expect("all_gather_list", got, every[peer, : share + peer])
    await group.send(own, (rank + 1) % size)
    expect("send", await group.recv_array((rank - 1) % size), every[rank - 1])


async def check_tags(group: nuvec.Group) -> None:
    """Requests that each rank makes in another order."""
    requests = [inputs(group.size, 1 + 3000 * tag, np.dtype("int32"), tag) for tag in range(12)]
    order = np.random.default_rng(group.rank).permutation(len(requests)).tolist()
    totals = await asyncio.gather(*(group.all_sum(requests[n][group.rank], tag=n) for n in order))
    for tag, total in zip(order, totals, strict=True):
        expect("a tagged all_sum", total, requests[tag].sum(axis=0, dtype="int32"))


async def check_cancelling(group: nuvec.Group) -> None:
    """A rank that cancels and overwrites its array still counts for the others."""
    every = inputs(group.size, 200_000, np.dtype("float32"))
    own = every[group.rank].copy()
    call = asyncio.ensure_future(group.all_sum(own))
    if group.rank == 0:
        call.cancel()
        await asyncio.wait([call])
        own[:] = -1
    else:
        expect("an all_sum that rank 0 cancelled", await call, every.sum(axis=0))


async def check_waking(group: nuvec.Group) -> None:
    for late in range(group.size):
        if group.rank == late:
            await asyncio.sleep(0.05)  # long enough for the others' engines to fall asleep
        expect("all_gather_object", await group.all_gather_object(group.rank), range(group.size))


async def check(group: nuvec.Group, sizes: Sequence[int] = SIZES) -> None:
    """Raises `FailedError`, or whatever the group does."""
    for dtype in DTYPES:
        await check_reductions(group, 3001, dtype)
    for byte_count in sizes:
        await check_size(group, byte_count)
    await check_tags(group)
    await check_cancelling(group)
    await check_waking(group)
    await group.barrier()
