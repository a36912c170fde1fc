"""What a rank does until its group fails: random calls, some cancelled, the rest checked."""

import asyncio
import contextlib
import random
import signal
import time
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import nuvec
from nuvec.arrays.dtypes import NDArray
from tests.support.processes import join

LEAVE = signal.SIGUSR2  # makes a rank close its group, whatever it is doing

_DTYPES = ["int8", "uint16", "int32", "int64", "float16", ml_dtypes.bfloat16, "float32", "float64"]
_LONGEST = 1 << 20  # elements
# Values so small that every dtype holds their sums exactly, in any order.
_POOL = np.random.default_rng(0).integers(0, 16, 2 * _LONGEST, np.uint8)
_SCRIBBLE = 99
_CANCELLED_SHARE = 0.15
_COLLECTIVES = (
    "all_sum", "all_sum in place", "all_max", "all_min", "all_gather", "sum_scatter", "all_to_all",
    "all_gather_list", "broadcast", "barrier", "broadcast_object", "all_gather_object",
    "all_reduce", "reduce", "reduce_scatter", "gather", "scatter", "all_to_all_list",
    "broadcast in place",
)  # fmt: skip
_UNEVEN = ("all_gather_list", "gather", "scatter", "all_to_all_list")
_REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter")
_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add, "mean": np.add, "product": np.multiply, "max": np.maximum, "min": np.minimum,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
}  # fmt: skip
_CANCELLED = object()

Call = Coroutine[Any, Any, Any]


@dataclass
class Report:
    """How a round ended on one rank. Times are `time.monotonic()`, which processes share."""

    checked: int = 0
    cancelled: int = 0
    wrong: list[str] = field(default_factory=list)
    raised: nuvec.NuvecError | None = None  # by a call
    raised_at: float = 0.0
    part: list[int] | None = None  # if that call was on a split group, its ranks
    verdict: nuvec.NuvecError | None = None  # the group's
    ended_at: float = 0.0


class _GivenUp(Exception):
    pass


async def play(
    seed: int, steps: int, one_leaves: bool, hostfile: Path, hosts: str
) -> AsyncIterator[Report | None]:
    """Yields once the group has formed, and its report once it has failed."""
    hostfile.write_text(hosts)
    await join()
    group = nuvec.default_group()
    told_to_leave = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(LEAVE, told_to_leave.set)
    leaving = asyncio.create_task(_leave(group, told_to_leave))
    yield None
    player = Player(seed, group.rank, one_leaves)
    report = player.report
    try:
        for _ in range(steps):
            await player.step(group)
    except nuvec.NuvecError as error:
        report.raised, report.raised_at = error, time.monotonic()
    report.verdict = await group.wait_failed()
    report.ended_at = time.monotonic()
    leaving.cancel()
    yield report


async def retire() -> None:
    """After the last round. A receive from a live rank would rightly wait for ever."""
    await nuvec.default_group().aclose()


async def _leave(group: nuvec.Group, told: asyncio.Event) -> None:
    await told.wait()
    await group.aclose()


class Player:
    def __init__(self, seed: int, rank: int, one_leaves: bool = False) -> None:
        self.report = Report()
        self._one_leaves = one_leaves
        self._shared = random.Random(seed)  # draws the same on every rank
        self._own = random.Random(f"{seed}/{rank}")

    async def step(self, group: nuvec.Group) -> None:
        kinds = [self._collective, self._requests, self._messages, self._abort, self._split]
        (kind,) = self._shared.choices([*kinds, self._tree], [12, 3, 4, 1, 1, 2])
        await kind(group, self._shared.getrandbits(48))

    async def _collective(self, group: nuvec.Group, seed: int, tag: int | None = None) -> None:
        draw = random.Random(seed)
        name, root = draw.choice(_COLLECTIVES), draw.randrange(group.size)
        dtype, inputs = _draw_arrays(draw, group.size, uneven=name in _UNEVEN)
        if name in _REDUCTIONS:
            return await self._reduction(group, name, draw, root, dtype, inputs, tag)
        x = inputs[group.rank].astype(dtype)
        if name == "barrier":
            call: Call = group.barrier(tag=tag)
        elif name == "broadcast":
            call = group.broadcast(x if group.rank == root else None, root, tag=tag)
        elif name == "broadcast in place":
            call = group.broadcast(x, root, out=x, tag=tag)
        elif name == "gather":
            call = group.gather(x, root, tag=tag)
        elif name == "scatter":
            call = group.scatter(_cut(x, group.size) if group.rank == root else None, root, tag=tag)
        elif name == "all_to_all_list":
            call = group.all_to_all_list(_cut(x, group.size), tag=tag)
        elif name == "broadcast_object":
            call = group.broadcast_object(_object(inputs[group.rank]), root, tag=tag)
        elif name == "all_gather_object":
            call = group.all_gather_object(_object(inputs[group.rank]), tag=tag)
        elif name == "all_sum in place":
            call = group.all_sum(x, out=x, tag=tag)
        else:
            call = getattr(group, name)(x, tag=tag)
        result = await self._wait_or_cancel(call)
        if result is _CANCELLED:
            x.fill(_SCRIBBLE)
        else:
            self._check(f"{name} {seed}", result, _expected(name, inputs, group.rank, root), dtype)

    async def _reduction(
        self,
        group: nuvec.Group,
        name: str,
        draw: random.Random,
        root: int,
        dtype: Any,
        inputs: list[NDArray],
        tag: int | None,
    ) -> None:
        unfit = ["mean"] if np.dtype(dtype).kind in "iu" else ["and", "or", "xor"]
        op: Any = draw.choice([op for op in _UFUNCS if op not in unfit])
        if op == "product":
            inputs = [values % 3 for values in inputs]
        x = inputs[group.rank].astype(dtype)
        expected: Any = _UFUNCS[op].reduce(inputs)
        if op == "mean":
            expected = expected / group.size
        if name == "all_reduce":
            call: Call = group.all_reduce(x, op, draw.choice([x, None]), tag=tag)
        elif name == "reduce":
            call = group.reduce(x, op, root, draw.choice([x, None]), tag=tag)
            expected = expected if group.rank == root else None
        else:
            counts = [len(part) for part in _cut(x, group.size)]
            call = group.reduce_scatter(x, op, counts=counts, tag=tag)
            expected = _cut(expected, group.size)[group.rank]
        result = await self._wait_or_cancel(call)
        if result is _CANCELLED:
            x.fill(_SCRIBBLE)
        else:
            self._check(f"{name} {op}", result, expected, dtype)

    async def _requests(self, group: nuvec.Group, seed: int) -> None:
        """Tagged collectives, started in another order on each rank."""
        tags = self._own.sample(range(seed, seed + 4), 4)
        await _all(*(self._collective(group, tag, tag) for tag in tags))

    async def _messages(self, group: nuvec.Group, seed: int) -> None:
        """Each rank sends an array and an object to one further on, neighbour or not."""
        draw = random.Random(seed)
        distance, tag = draw.randrange(1, group.size), draw.choice([None, seed])
        dtype, inputs = _draw_arrays(draw, group.size, uneven=True)
        dst, src = (group.rank + distance) % group.size, (group.rank - distance) % group.size
        x = inputs[group.rank].astype(dtype)
        await self._wait_or_cancel(group.send(x, dst, tag=tag))
        x.fill(_SCRIBBLE)
        await group.send_object(_object(inputs[group.rank]), dst, tag=tag)
        way = self._own.choice(["array", "into", "array" if tag is None else "any"])
        if way == "any" and self._one_leaves:
            call: Call = _any_while_healthy(group, tag)
        elif way == "any":
            call = group.recv_any(tag=tag)
        elif way == "into":
            call = group.recv_into(np.empty(inputs[src].shape, dtype), src, tag=tag)
        else:
            call = group.recv_array(src, tag=tag)
        result = await self._wait_or_cancel(call)
        if way == "any" and result is not _CANCELLED:
            self._check(f"recv_any {seed}", result[0], src, None)
            result = result[1]
        if result is _CANCELLED:
            result = await group.recv(inputs[src].shape, dtype, src, tag=tag)
        self._check(f"recv {seed}", result, inputs[src], dtype)
        received = await group.recv_object(src, tag=tag)
        self._check(f"recv_object {seed}", received, _object(inputs[src]), dtype)

    async def _abort(self, group: nuvec.Group, seed: int) -> None:
        """One rank gives a block up, so the others' call in it must not return. The next works."""
        with contextlib.suppress(_GivenUp, nuvec.AbortedError):
            async with group.tagged(seed) as view:
                await self._collective(view, seed)
                if group.rank == seed % group.size:
                    raise _GivenUp
                await view.barrier()
                self.report.wrong.append(f"barrier {seed} returned without one rank")
        async with group.tagged(seed) as view:
            await self._collective(view, seed + 1)

    async def _tree(self, group: nuvec.Group, seed: int) -> None:
        draw = random.Random(seed)
        leaves = {name: _draw_arrays(draw, group.size, uneven=False) for name in "abc"}
        tree = {name: inputs[group.rank].astype(dtype) for name, (dtype, inputs) in leaves.items()}
        name, out = draw.choice(["all_sum", "all_max", "broadcast"]), draw.choice([tree, None])
        result = await self._wait_or_cancel(getattr(group, name)(tree, out=out))
        for key, (dtype, inputs) in leaves.items():
            if result is _CANCELLED:
                tree[key].fill(_SCRIBBLE)
            else:
                expected = _expected(name, inputs, group.rank, 0)
                self._check(f"{name} of a tree {seed}", result[key], expected, dtype)

    async def _split(self, group: nuvec.Group, seed: int) -> None:
        draw = random.Random(seed)
        colors = [draw.randrange(2) for _ in range(group.size)]
        part = await group.split(colors[group.rank])
        members = [rank for rank, color in enumerate(colors) if color == colors[group.rank]]
        try:
            self._check(f"split {seed}", await part.all_gather_object(group.rank), members, None)
            await self._collective(part, seed)
        except nuvec.NuvecError:
            self.report.part = members
            raise
        await part.aclose()

    async def _wait_or_cancel(self, call: Call) -> Any:
        if self._own.random() >= _CANCELLED_SHARE:
            return await call
        task = asyncio.ensure_future(call)
        if self._own.random() < 0.7:  # or else, before its first step
            await asyncio.wait([task], timeout=self._own.choice([0, 0.001, 0.003]))
        task.cancel()
        await asyncio.wait([task])
        self.report.cancelled += task.cancelled()
        return _CANCELLED if task.cancelled() else task.result()

    def _check(self, what: str, result: Any, expected: Any, dtype: Any) -> None:
        self.report.checked += 1
        if not _same(result, expected, dtype):
            self.report.wrong.append(f"{what}: {result!r:.200} is not {expected!r:.200}")


async def _any_while_healthy(group: nuvec.Group, tag: int | None) -> Any:
    """`recv_any` rightly outlasts a sender that leaves, so the rest could wait for each other."""
    while not group.health().error:
        with contextlib.suppress(nuvec.GroupTimeoutError):
            return await group.recv_any(tag=tag, timeout=0.2)
    return _CANCELLED


async def _all(*calls: Call) -> None:
    for outcome in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome


def _draw_arrays(draw: random.Random, size: int, uneven: bool) -> tuple[Any, list[NDArray]]:
    """A dtype, and every rank's values. Most are short, some are empty, a few take 8 MiB."""

    def length() -> int:
        return int(_LONGEST ** (draw.random() ** 1.5)) // size * size

    lengths = [length() for _ in range(size)] if uneven else [length()] * size
    return draw.choice(_DTYPES), [_POOL[draw.randrange(_LONGEST) :][:n] for n in lengths]


def _cut(values: NDArray, size: int) -> list[NDArray]:
    """Views of uneven lengths, the first of them empty if there are several."""
    return np.split(values, [len(values) * rank**2 // size**2 for rank in range(size - 1)])


def _object(values: NDArray) -> dict[str, Any]:
    return {"length": len(values), "bytes": values.tobytes()}


def _expected(name: str, inputs: list[NDArray], rank: int, root: int) -> Any:
    def share(values: NDArray) -> NDArray:
        return np.split(values, len(inputs))[rank]

    return {
        "all_sum": lambda: sum(inputs),
        "all_sum in place": lambda: sum(inputs),
        "all_max": lambda: np.max(inputs, axis=0),
        "all_min": lambda: np.min(inputs, axis=0),
        "all_gather": lambda: np.concatenate(inputs),
        "sum_scatter": lambda: sum(map(share, inputs)),
        "all_to_all": lambda: np.concatenate([share(values) for values in inputs]),
        "all_gather_list": lambda: inputs,
        "broadcast": lambda: inputs[root],
        "broadcast in place": lambda: inputs[root],
        "gather": lambda: inputs if rank == root else None,
        "scatter": lambda: _cut(inputs[root], len(inputs))[rank],
        "all_to_all_list": lambda: [_cut(values, len(inputs))[rank] for values in inputs],
        "barrier": lambda: None,
        "broadcast_object": lambda: _object(inputs[root]),
        "all_gather_object": lambda: [_object(values) for values in inputs],
    }[name]()


def _same(result: Any, expected: Any, dtype: Any) -> bool:
    if isinstance(expected, list):
        return len(result) == len(expected) and all(
            _same(one, other, dtype) for one, other in zip(result, expected, strict=True)
        )
    if isinstance(expected, np.ndarray):
        return (result.dtype, result.shape) == (np.dtype(dtype), expected.shape) and (
            result.tobytes() == expected.astype(dtype).tobytes()
        )
    return bool(result == expected)
