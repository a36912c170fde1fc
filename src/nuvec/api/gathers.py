"""The collectives that bring the ranks' arrays together unchanged, and `barrier`."""

from functools import partial
from typing import Any

from nuvec.api import arguments
from nuvec.api.collectives import (
    ArrayT,
    Started,
    array_from,
    begin,
    described,
    same_shaped,
)
from nuvec.api.plan_cache import Collective, Shape, checked_size
from nuvec.api.scope import Scope, Scoped
from nuvec.arrays import Kind, dtypes
from nuvec.arrays.dtypes import DType
from nuvec.plans import mlx
from nuvec.plans.all_gather import all_gather
from nuvec.plans.all_gather_list import all_gather_list
from nuvec.plans.barrier import barrier
from nuvec.plans.gather import gather
from nuvec.plans.moves import Place
from nuvec.protocol.calls.requests import Tag
from nuvec.runtime.operations import Transfer
from nuvec.runtime.waiting.call import Call


class Gathers(Scoped):
    def all_gather(
        self, x: ArrayT, out: Any = None, *, tag: Tag | None = None, timeout: float | None = None
    ) -> Started[ArrayT]:
        """Every rank's array, joined along axis 0 in rank order; 0-d ones give shape `(size,)`."""
        return Call(same_shaped(self._scope, tag, timeout, describe_all_gather, x, out))

    def all_gather_list(
        self, x: ArrayT, *, tag: Tag | None = None, timeout: float | None = None
    ) -> Started[list[ArrayT]]:
        """One array per rank. Their shapes may differ, but not their dtype."""
        return Call(begin(self._scope, tag, timeout, _prepare_all_gather_list, x))

    def gather(
        self, x: ArrayT, root: int = 0, *, tag: Tag | None = None, timeout: float | None = None
    ) -> Started[list[ArrayT] | None]:
        """On the root, one array per rank; elsewhere `None`. Shapes may differ, dtypes may not."""
        return Call(begin(self._scope, tag, timeout, _prepare_gather, x, root))

    def barrier(self, *, tag: Tag | None = None, timeout: float | None = None) -> Started[None]:
        """Return once every rank has called it."""
        return Call(begin(self._scope, tag, timeout, _prepare_barrier))


def describe_all_gather(
    place: Place, dtype: DType, shape: Shape, name: str = "all_gather"
) -> Collective:
    def joined(shape: Shape) -> Shape:
        return (place.size * shape[0], *shape[1:]) if shape else (place.size,)

    length = checked_size(dtype, joined(shape)) // place.size
    on_mlx = partial(mlx.all_gather, length=length) if name == "all_gather" else None
    return Collective(name, "", all_gather(place, length), reshape=joined, on_mlx=on_mlx)


def _prepare_all_gather_list(scope: Scope, x: object) -> Transfer:
    source, dtype, kind, size, note = described(x)
    plan = scope.plans.get(_all_gather_list, dtype)
    return Transfer(plan, source, None, size, partial(_one_per_rank, scope, kind), note)


def _all_gather_list(place: Place, dtype: DType) -> Collective:
    return Collective("all_gather_list", dtypes.name_of(dtype), all_gather_list(place))


def _prepare_gather(scope: Scope, x: object, root: object) -> Transfer:
    receiver, (source, dtype, kind, size, note) = arguments.rank(scope, "root", root), described(x)
    plan, is_root = scope.plans.get(_gather, dtype, receiver), receiver == scope.communicator.rank
    make_result = partial(_one_per_rank, scope, kind) if is_root else None
    return Transfer(plan, source, None, size, make_result, note)


def _gather(place: Place, dtype: DType, root: int) -> Collective:
    return Collective("gather", f"root={root} {dtypes.name_of(dtype)}", gather(place, root))


def _one_per_rank(scope: Scope, kind: Kind, transfer: Transfer) -> list[Any]:
    note, operation, ranks = transfer.note, transfer.operation, range(scope.communicator.size)
    return [kind.wrap(array_from(scope, note, operation, rank)) for rank in ranks]


def _prepare_barrier(scope: Scope) -> Transfer:
    return Transfer(scope.plans.get(_barrier), None, None, 0)


def _barrier(place: Place) -> Collective:
    return Collective("barrier", "", barrier(place), is_small=True)
