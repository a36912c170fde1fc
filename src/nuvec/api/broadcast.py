"""`broadcast`. Only the root has to know the dtype and shape, so they travel as notes."""

from functools import partial
from typing import Any, cast, overload

import numpy as np

from nuvec import arrays
from nuvec.api import arguments, results, tree_broadcast
from nuvec.api.collectives import (
    ArrayT,
    Started,
    begin,
    description_of,
    is_plain,
    is_same_memory,
    kind_like,
    source_of,
)
from nuvec.api.plan_cache import Collective
from nuvec.api.scope import Scope, Scoped
from nuvec.arrays import NUMPY, Kind
from nuvec.arrays.dtypes import NDArray
from nuvec.arrays.trees import CONTAINERS
from nuvec.plans.broadcast import broadcast
from nuvec.plans.moves import SIZED, WHOLE, Place
from nuvec.protocol.calls.requests import ALL, Tag
from nuvec.runtime.operations import Source, Transfer
from nuvec.runtime.waiting.call import Call


class Broadcast(Scoped):
    @overload
    def broadcast(
        self,
        x: None,
        root: int = 0,
        *,
        out: None = None,
        like: None = None,
        tag: Tag | None = None,
        timeout: float | None = None,
    ) -> Started[Any]: ...
    @overload
    def broadcast(
        self,
        x: ArrayT | None,
        root: int = 0,
        *,
        out: ArrayT | None = None,
        like: ArrayT | None = None,
        tag: Tag | None = None,
        timeout: float | None = None,
    ) -> Started[ArrayT]: ...
    def broadcast(
        self,
        x: Any,
        root: int = 0,
        *,
        out: Any = None,
        like: Any = None,
        tag: Tag | None = None,
        timeout: float | None = None,
    ) -> Started[Any]:
        """The root's array or tree. The other ranks pass `None`, or one like it.

        With `out=x`, a contiguous array is neither copied nor allocated. A rank that passes `None`
        and no `out` gets a NumPy array, or the same kind of array as `like`.
        """
        return Call(begin(self._scope, tag, timeout, prepare_broadcast, x, root, out, like))


def prepare_broadcast(scope: Scope, x: object, root: object, out: object, like: object) -> Transfer:
    sender, kind = arguments.rank(scope, "root", root), NUMPY if like is None else kind_like(like)
    is_root, given = sender == scope.communicator.rank, out if x is None else x
    source: Source = None
    if type(given) is np.ndarray and given.flags.carray and given.dtype.isnative:
        dtype, shape, kind = given.dtype, given.shape, NUMPY
        source = given if is_root and x is not None else None
    elif isinstance(x if is_root else given, CONTAINERS):
        plan_for = partial(scope.plans.get, _broadcast, sender)
        return tree_broadcast.prepare(scope, plan_for, x, sender, out)
    elif given is None and not is_root:
        plan = scope.plans.get(_broadcast, sender, WHOLE)
        return Transfer(plan, None, None, 0, partial(_new_array, scope, sender, kind))
    elif not is_root:
        dtype, shape, kind = arrays.like(given)
    if is_root and source is None:
        taken = arrays.take(x)
        source, dtype, shape, kind = source_of(taken), taken.dtype, taken.shape, taken.kind
    dtype, length, note = description_of(dtype, shape)
    size = length if is_root else 0
    if out is None:
        plan = scope.plans.get(_broadcast, sender, WHOLE)
        return Transfer(plan, source, None, size, partial(_new_array, scope, sender, kind), note)

    is_checked = out is given and type(out) is np.ndarray and is_plain(out)
    array = cast(NDArray, out) if is_checked else arrays.take_out(out, dtype, shape)
    target: NDArray | None = array
    then = None
    if is_root and (out is x or is_same_memory(source, array)):
        target, length = None, 0  # The root has nothing to write.
    elif not is_checked and (not is_plain(array) or _may_overlap(source, array)):
        target = scope.session.engine.allocator(shape, dtype)()
        then = partial(results.copy_in_turns, array, out)
    make_result = partial(_checked, scope, sender, target if then else out)
    plan = scope.plans.for_length(_broadcast, sender, length)
    return Transfer(plan, source, target, size, make_result, note, ALL, then, target is not None)


def _broadcast(place: Place, root: int, output: int) -> Collective:
    return Collective("broadcast", f"root={root}", broadcast(place, root, output))


def _may_overlap(source: Source, array: NDArray) -> bool:
    # An input that is still to be produced is a copy by the time that anything is written.
    return isinstance(source, np.ndarray) and np.may_share_memory(source, array)


def _new_array(scope: Scope, root: int, kind: Kind, transfer: Transfer) -> Any:
    note = tree_broadcast.agreed_note(scope, root, transfer)
    if tree_broadcast.is_manifest(note):
        return tree_broadcast.new_tree(scope, root, kind, transfer, note)
    data = transfer.operation.take(SIZED + transfer.communicator.size)
    array = results.array(scope, root, note.decode("ascii", "replace"), data)
    scope.session.trace_received(transfer, array.nbytes)
    return kind.wrap(array)


def _checked(scope: Scope, root: int, result: object, transfer: Transfer) -> Any:
    tree_broadcast.agreed_note(scope, root, transfer)
    if transfer.target is not None:
        scope.session.trace_received(transfer, transfer.target.nbytes)
    return result
