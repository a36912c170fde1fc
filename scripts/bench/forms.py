"""The forms that a call takes in users' programs, each with its inputs and its exact results.

A program yields each call and is sent its result, so one text serves awaiting and blocking.
"""

import functools
import itertools
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from scripts.bench.case import KIB, MIB

Program = Callable[[Any, list[Any]], Generator[Any, Any, list[Any]]]
_tags = itertools.count()


# Inputs and expected results are made once. Large temporaries would have the timed calls fault in
# fresh pages.


@functools.lru_cache(256)
def array(rank: int, count: int) -> Any:
    return (np.arange(count, dtype=np.int32) % 251 + rank + count % 7).astype(np.float32)


@functools.lru_cache(256)
def total(rank: int, size: int, count: int) -> Any:
    return array(0, count) * size + size * (size - 1) // 2


def tensor(rank: int, count: int) -> Any:
    import torch

    return torch.tensor(array(rank, count))


@functools.lru_cache(256)
def mlx_array(rank: int, count: int) -> Any:
    import mlx.core as mx

    mx.eval(x := mx.array(array(rank, count)))
    return x


def halves(x: Any) -> dict[str, Any]:
    return {"weight": x[: len(x) // 2].copy(), "bias": x[len(x) // 2 :].copy()}


def record(rank: int, count: int) -> dict[str, Any]:
    return {"rank": rank, "step": count, "loss": count / 8, "state": "running"}


@functools.cache
def records(count: int) -> list[dict[str, Any]]:
    return [record(0, number) for number in range(count)]


def each(call: Callable[[Any, Any], Any]) -> Program:
    def program(group: Any, inputs: list[Any]) -> Generator[Any, Any, list[Any]]:
        results = []
        for x in inputs:
            results.append((yield call(group, x)))
        return results

    return program


sums = each(lambda group, x: group.all_sum(x))


def on_a_view(group: Any, inputs: list[Any]) -> Generator[Any, Any, list[Any]]:
    with group.tagged("view") as view:
        return (yield from sums(view, inputs))


def in_new_blocks(group: Any, inputs: list[Any]) -> Generator[Any, Any, list[Any]]:
    results = []
    for x in inputs:
        with group.tagged(next(_tags)) as view:
            results.append((yield view.all_sum(x)))
    return results


def through_torch(dist: Any, inputs: list[Any]) -> Generator[Any, Any, list[Any]]:
    for x in inputs:
        dist.all_reduce(x)
    return inputs
    yield


def broadcasts(group: Any, inputs: list[Any]) -> Generator[Any, Any, list[Any]]:
    """The root takes turns. Or it would run ahead, and this would time only its sending."""
    results, size = [], group.size
    for x in inputs:
        results.append((yield group.broadcast_object(x, x["step"] % size)))
    return results


def round_trips(group: Any, inputs: list[Any]) -> Generator[Any, Any, list[Any]]:
    results, peer = [], group.rank ^ 1
    for x in inputs:
        if peer % 2:
            yield group.send_object(x, peer)
        results.append((yield group.recv_object(peer)))
        if not peer % 2:
            yield group.send_object(x, peer)
    return results


def round_trips_from_any(group: Any, inputs: list[Any]) -> Generator[Any, Any, list[Any]]:
    results, peer = [], group.rank ^ 1
    for x in inputs:
        if peer % 2:
            yield group.send_object(x, peer)
        results.append((yield group.recv_any()))
        if not peer % 2:
            yield group.send_object(x, peer)
    return results


@dataclass(frozen=True)
class Form:
    limit: float | None  # the most of the plain call's time that it may take
    program: Program = sums
    given: Callable[[int, int], Any] = array  # of the rank and a count of elements
    expected: Callable[[int, int, int], Any] = total  # of the rank, the group's size and the count
    lengths: Literal["repeated", "varied", "new"] = "varied"
    place: Literal["group", "service", "torch"] = "group"
    size: int = 4 * KIB
    is_split: bool = False  # whether `given` is cut into a part for each rank


FORMS = {
    "plain": Form(None, lengths="repeated"),
    "tag": Form(1.3, each(lambda group, x: group.all_sum(x, tag="a tag"))),
    "timeout": Form(1.3, each(lambda group, x: group.all_sum(x, timeout=60))),
    "view": Form(1.3, on_a_view),
    "service": Form(1.3, place="service"),
    "new-length": Form(2, lengths="new"),
    "torch": Form(2, given=tensor),
    "strided": Form(2, given=lambda rank, count: np.repeat(array(rank, count), 2)[::2]),
    "mlx": Form(3.5, given=mlx_array),
    "dist.all_reduce": Form(3.5, through_torch, tensor, place="torch"),
    "new-block": Form(3.5, in_new_blocks),
    "all_to_all_list": Form(
        3.5,
        each(lambda group, parts: group.all_to_all_list(parts)),
        expected=lambda rank, size, count: [
            np.array_split(array(peer, count), size)[rank] for peer in range(size)
        ],
        is_split=True,
    ),
    "dict": Form(
        3.5,
        given=lambda rank, count: halves(array(rank, count)),
        expected=lambda rank, size, count: halves(total(rank, size, count)),
    ),
    "broadcast_object": Form(
        2, broadcasts, record, lambda rank, size, count: record(count % size, count)
    ),
    "all_gather_object": Form(
        2,
        each(lambda group, x: group.all_gather_object(x)),
        record,
        lambda rank, size, count: [record(peer, count) for peer in range(size)],
    ),
    "round-trip": Form(3, round_trips, record, lambda rank, size, count: record(rank ^ 1, count)),
    "recv_any": Form(
        3,
        round_trips_from_any,
        record,
        lambda rank, size, count: (rank ^ 1, record(rank ^ 1, count)),
    ),
    "large-object": Form(
        None,
        each(lambda group, x: group.broadcast_object(x)),
        lambda rank, count: None if rank else records(count),
        lambda rank, size, count: records(count),
        lengths="repeated",
        size=4 * 100_000,  # so 100,000 dicts
    ),
    "large-numpy": Form(None, lengths="repeated", size=16 * MIB),
    "large-mlx": Form(None, given=mlx_array, lengths="repeated", size=16 * MIB),
}
