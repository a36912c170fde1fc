"""The collectives that give each rank a part of its own."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, overload

import numpy as np

from nuvec.api import arguments, results
from nuvec.api.collectives import (
    ArrayT,
    Started,
    array_from,
    begin,
    described,
    equal_share,
    kind_like,
    same_shaped,
)
from nuvec.api.plan_cache import Collective, Shape, checked_size
from nuvec.api.scope import Scope, Scoped
from nuvec.arrays import NUMPY, Input, Kind, dtypes
from nuvec.arrays.dtypes import DType, NDArray
from nuvec.config import thresholds
from nuvec.engines.base import Operation
from nuvec.plans.all_to_all import all_to_all
from nuvec.plans.all_to_all_list import all_to_all_list
from nuvec.plans.moves import SIZED, Place, end_to_end
from nuvec.plans.scatter import scatter
from nuvec.protocol.calls.requests import Tag
from nuvec.runtime.operations import CachedPlan, Source, Transfer
from nuvec.runtime.waiting.call import Call

Lengths = tuple[int, ...]


class Scatters(Scoped):
    @overload
    def scatter(
        self,
        parts: Sequence[Any] | None,
        root: int = 0,
        *,
        like: None = None,
        tag: Tag | None = None,
        timeout: float | None = None,
    ) -> Started[NDArray]: ...
    @overload
    def scatter(
        self,
        parts: Sequence[Any] | None,
        root: int = 0,
        *,
        like: ArrayT,
        tag: Tag | None = None,
        timeout: float | None = None,
    ) -> Started[ArrayT]: ...
    def scatter(
        self,
        parts: Sequence[Any] | None,
        root: int = 0,
        *,
        like: Any = None,
        tag: Tag | None = None,
        timeout: float | None = None,
    ) -> Started[Any]:
        """`parts[rank]` of the root's list, whose shapes may differ. The others pass `None`.

        It comes as a NumPy array, or as the same kind of array as `like`.
        """
        return Call(begin(self._scope, tag, timeout, _prepare_scatter, parts, root, like))

    def all_to_all(
        self, x: ArrayT, *, tag: Tag | None = None, timeout: float | None = None
    ) -> Started[ArrayT]:
        """Cut axis 0 into `size` equal parts, send part j to rank j, and join those that come."""
        return Call(same_shaped(self._scope, tag, timeout, _all_to_all, x, None))

    def all_to_all_list(
        self, parts: Sequence[ArrayT], *, tag: Tag | None = None, timeout: float | None = None
    ) -> Started[list[ArrayT]]:
        """Send `parts[j]` to rank j, and give what came, by rank.

        Shapes may differ, and be empty, but dtypes may not.
        """
        return Call(begin(self._scope, tag, timeout, _prepare_all_to_all_list, parts))


class _Parts:
    """A checked list with one array per rank, laid end to end as the engine's one input."""

    def __init__(self, scope: Scope, parts: object) -> None:
        size = scope.communicator.size
        if type(parts) is not list and (
            not isinstance(parts, Sequence) or isinstance(parts, str | bytes)
        ):
            raise TypeError(f"parts must be a list of {size} arrays, not {type(parts).__name__}")
        if len(parts) != size:
            raise ValueError(f"parts has {len(parts)} arrays, but the group has {size} ranks")
        self._sources, self.dtypes, self.kinds, self.lengths, self._notes = zip(
            *map(described, parts), strict=True
        )
        self.note_lengths = tuple(map(len, self._notes))

    def transfer(
        self, scope: Scope, plan: CachedPlan, make_result: Callable[[Transfer], Any]
    ) -> Transfer:
        """Its target is for this rank's own part."""
        rank, size = scope.communicator.rank, sum(self.lengths)
        target = scope.session.engine.allocator(self._sources[rank].shape, self.dtypes[rank])()
        source = self._source(scope, size)
        return Transfer(plan, source, target, size, make_result, b"".join(self._notes))

    def _source(self, scope: Scope, size: int) -> Source:
        sources = self._sources
        if Input not in map(type, sources):
            if size <= thresholds.COPY_BYTES:
                return b"".join([part.tobytes() for part in sources])
            if (whole := _as_one_array(list(sources))) is not None:
                return whole
        dtype, shape = np.dtype(np.uint8), (size,)
        allocate = scope.session.engine.allocator(shape, dtype)

        def join() -> NDArray:
            ready = (each.produce() if isinstance(each, Input) else each for each in sources)
            return np.concatenate([np.frombuffer(part, dtype) for part in ready], out=allocate())

        return Input(dtype, shape, NUMPY, None, join, borrows=True)


def _as_one_array(parts: list[NDArray]) -> NDArray | None:
    """Their bytes with no copy, if they follow each other in one array, as `np.split` gives."""
    parts = [part for part in parts if part.size] or parts  # An empty array may point anywhere.
    whole = parts[0].base
    if not (type(whole) is np.ndarray and whole.flags.c_contiguous):
        return None
    start = end = parts[0].ctypes.data
    for part in parts:
        if part.base is not whole or part.ctypes.data != end:
            return None
        end += part.nbytes
    return np.frombuffer(whole, np.uint8, end - start, start - whole.ctypes.data)


def _prepare_scatter(scope: Scope, parts: object, root: object, like: object) -> Transfer:
    sender = arguments.rank(scope, "root", root)
    make_result = partial(_scattered, scope, sender, kind_like(like))
    if sender != scope.communicator.rank:
        if parts is not None:
            raise ValueError(f"only the root, rank {sender}, passes parts. The others pass None.")
        return Transfer(scope.plans.get(_scatter, sender, (), ()), None, None, 0, make_result)
    given = _Parts(scope, parts)
    plan = scope.plans.get(_scatter, sender, given.note_lengths, given.lengths)
    return given.transfer(scope, plan, make_result)


def _scatter(place: Place, root: int, notes: Lengths, parts: Lengths) -> Collective:
    plan = scatter(place, root, end_to_end(notes), end_to_end(parts))
    return Collective("scatter", f"root={root}", plan)


def _scattered(scope: Scope, root: int, kind: Kind, transfer: Transfer) -> Any:
    own = transfer.target
    return kind.wrap(_received(scope, root, transfer.operation) if own is None else own)


def _received(scope: Scope, root: int, operation: Operation) -> NDArray:
    group, take = scope.communicator, operation.take
    note = str(take(SIZED + group.rank), "ascii", "replace")
    return results.array(scope, root, note, take(SIZED + group.size + group.rank))


def _all_to_all(place: Place, dtype: DType, shape: Shape) -> Collective:
    def same(shape: Shape) -> Shape:
        equal_share("all_to_all", shape, place.size)
        return shape

    plan = all_to_all(place, checked_size(dtype, same(shape)))
    return Collective("all_to_all", "", plan, reshape=same)


def _prepare_all_to_all_list(scope: Scope, parts: object) -> Transfer:
    given = _Parts(scope, parts)
    dtype = given.dtypes[0]
    for rank, each in enumerate(given.dtypes):
        if each != dtype:
            raise TypeError(
                f"parts[0] has dtype {dtype} and parts[{rank}] {each}, but all need the same"
            )
    plan = scope.plans.get(_all_to_all_list, dtype, given.note_lengths, given.lengths)
    make_result = partial(_exchanged, scope, given.kinds)
    return given.transfer(scope, plan, make_result)


def _all_to_all_list(place: Place, dtype: DType, notes: Lengths, parts: Lengths) -> Collective:
    plan = all_to_all_list(place, end_to_end(notes), end_to_end(parts))
    return Collective("all_to_all_list", dtypes.name_of(dtype), plan)


def _exchanged(scope: Scope, kinds: Sequence[Kind], transfer: Transfer) -> list[Any]:
    assert transfer.target is not None
    own = transfer.communicator.rank
    read = partial(array_from, scope, transfer.note, transfer.operation)
    return [
        kind.wrap(transfer.target if rank == own else read(rank)) for rank, kind in enumerate(kinds)
    ]
