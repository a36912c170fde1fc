"""`broadcast`. Only the root has to know the dtype and shape, so they travel as notes."""

from functools import partial
from typing import Any, overload

import numpy as np

from nuvec import arrays
from nuvec.api import arguments, results, tree_broadcast
from nuvec.api.collectives import (
    ArrayT,
    Calls,
    Started,
    begin,
    is_plain,
    is_same_memory,
    kind_like,
    source_of,
)
from nuvec.api.plan_cache import Collective, checked_size
from nuvec.api.scope import Scope
from nuvec.arrays import Kind
from nuvec.arrays.dtypes import NDArray
from nuvec.arrays.trees import CONTAINERS
from nuvec.plans.broadcast import broadcast
from nuvec.plans.steps import SIZED, WHOLE, Place
from nuvec.protocol.calls.requests import Tag
from nuvec.runtime.operations import Source, Transfer
from nuvec.runtime.waiting.call import Call
from nuvec.wire import calls


class Broadcast(Calls):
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
    sender, kind = arguments.rank(scope, "root", root), kind_like(like)
    source: Source = None
    is_root = sender == scope.communicator.rank
    if isinstance(out if x is None and not is_root else x, CONTAINERS):
        plan_for = partial(scope.plans.get, _broadcast, sender)
        return tree_broadcast.prepare(scope, plan_for, x, sender, out)
    if is_root:
        given = arrays.take(x)
        source, dtype, shape, kind = source_of(given), given.dtype, given.shape, given.kind
    elif x is not None or out is not None:
        dtype, shape, kind = arrays.like(out if x is None else x)
    else:
        plan = scope.plans.get(_broadcast, sender, WHOLE)
        return Transfer(plan, None, None, 0, partial(_new_array, scope, sender, kind))
    length, note = checked_size(dtype, shape), calls.describe(dtype, shape).encode()
    size = 0 if source is None else length
    if out is None:
        plan = scope.plans.get(_broadcast, sender, WHOLE)
        return Transfer(plan, source, None, size, partial(_new_array, scope, sender, kind), note)

    view = arrays.take_out(out, dtype, shape)
    target: NDArray | None = view
    then = None
    if source is not None and (out is x or is_same_memory(source, view)):
        target, length = None, 0  # The root has nothing to write.
    elif not is_plain(view) or _may_overlap(source, view):
        target = scope.session.engine.allocator(shape, dtype)()
        then = partial(results.copy_in_turns, view, out)
    make_result = partial(_checked, scope, sender, target if then else out)
    plan = scope.plans.get(_broadcast, sender, length)
    transfer = Transfer(plan, source, target, size, make_result, note)
    transfer.then, transfer.fills_out = then, target is not None
    return transfer


def _broadcast(place: Place, root: int, output: int) -> Collective:
    return Collective("broadcast", f"root={root}", broadcast(place, root, output))


def _may_overlap(source: Source, view: NDArray) -> bool:
    # An input that is still to be produced is a copy by the time that anything is written.
    return isinstance(source, np.ndarray) and np.may_share_memory(source, view)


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
