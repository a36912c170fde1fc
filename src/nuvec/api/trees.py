"""A reduction of a tree, as one call of several steps.

    manifests   every rank to every rank
    parts       one reduction for each large leaf, and for each bucket of small ones

No step waits for the manifests to be read. The call of each part has the tree's digest in it, so
trees that differ stop at their first part, and only then are the manifests read, to say where.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np

from nuvec.api import results
from nuvec.api.collectives import prepared
from nuvec.api.plan_cache import Collective, checked_size
from nuvec.api.scope import Scope
from nuvec.arrays import NUMPY, Input, layout, packing
from nuvec.arrays.dtypes import NDArray
from nuvec.arrays.layout import Layout
from nuvec.arrays.leaves import Leaves, take_out
from nuvec.arrays.packing import BYTE
from nuvec.config import thresholds
from nuvec.plans import patterns
from nuvec.plans.steps import NOTE, SIZED, WHOLE, At, Place, Plan
from nuvec.runtime.operations import Transfer
from nuvec.runtime.parts import FurtherPart, Parts
from nuvec.runtime.waiting import waiters
from nuvec.runtime.waiting.call import Waitable
from nuvec.wire.frames import ProtocolError

Prepare: TypeAlias = Callable[[Any, Any], Transfer]  # the same call, for an array and its `out`

_SHOWN_PATH = 400  # characters
_CACHE_LINE = 64


def begin(
    scope: Scope, tag: object, timeout: object, prepare: Callable[..., Parts], *given: object
) -> Waitable[Any]:
    """Start the call that `prepare(scope, *given)` makes."""
    parts = prepared(scope, tag, prepare, *given)
    return scope.enqueue(parts.transfers[0], tag, timeout, parts.start_rest)


def sides_of(
    call: str, layouts: dict[int, Layout], reference: int, may_untie: bool = False
) -> dict[int, str]:
    """For a `MismatchError`: two ranks' words on the first place where any tree differs."""
    found = [
        (difference, rank)
        for rank, each in layouts.items()
        if (difference := layout.first_difference(layouts[reference], each, may_untie))
    ]
    if not found:
        return {}
    first, rank = min(found, key=lambda pair: (pair[0].place, pair[0].path, pair[1]))
    where = f"{call} in which x{layout.text_of(first.path)[-_SHOWN_PATH:]} is"
    return {
        reference: f"{where} {first.one[:_SHOWN_PATH]}",
        rank: f"{where} {first.other[:_SHOWN_PATH]}",
    }


def fill(pairs: Iterable[tuple[NDArray, NDArray]]) -> Generator[Any, Any, None]:
    """Copy the second of each pair to the first, in turns of the loop."""
    copied = 0
    for view, value in pairs:
        if (size := value.nbytes) > thresholds.COPY_BYTES:
            yield from results.copy_in_turns(view, None, value)
            continue
        view[...] = value
        if (copied := copied + size) > thresholds.PACK_BYTES:
            copied = 0
            yield from waiters.checkpoint()


def prepare_reduction(
    scope: Scope, prepare: Prepare, x: object, out: object, has_result: bool = True
) -> Parts:
    given = Leaves(x, "x")
    targets: Sequence[NDArray] | dict[int, NDArray] | None
    if fills_out := has_result and out is not None:
        taken, views = take_out(out, given)
        if taken.layout.order != given.layout.order:
            views = [views[leaf] for leaf in given.layout.matching(taken.layout)]
        targets, combine = views, partial(_fill_out, given, taken, views)
    else:
        targets = _allocate_large(scope, given.layout) if has_result else None
        combine = partial(_new_tree, given)
    # A tree with no array still needs a part, in which to show its digest.
    alone = _prepare_parts(prepare, given, targets, fills_out) or [_prepare_nothing(prepare)]
    name, call = alone[0].signature.name, alone[0].signature.call.decode()
    detail = " ".join((*call.partition("[")[0].split()[1:-1], "of a tree"))
    plan = scope.plans.get(_manifests, name, detail)
    first = Transfer(plan, None, None, given.layout.size, None, given.layout.manifest)
    explain, suffix = cache(partial(_explain, first)), f" in tree {given.layout.digest}".encode()
    further = [FurtherPart(each, suffix, explain) for each in alone]
    return Parts(first, further, combine, fills_out)


def _allocate_large(scope: Scope, tree: Layout) -> dict[int, NDArray]:
    """The results of the large leaves, in one block: the buffer pool keeps only a few."""
    offsets, size = {}, 0
    for part in tree.parts:
        if not part.is_packed:
            offsets[part.leaves[0]] = size
            size += part.size + -part.size % _CACHE_LINE
    if not offsets:
        return {}
    block = scope.session.engine.allocator((checked_size(BYTE, (size,)),), BYTE)()
    return {
        leaf: np.ndarray(tree.shapes[leaf], tree.dtypes[leaf], block, offset)
        for leaf, offset in offsets.items()
    }


def _prepare_parts(
    prepare: Prepare,
    given: Leaves,
    targets: Sequence[NDArray] | dict[int, NDArray] | None,
    are_callers: bool,
) -> list[Transfer]:
    transfers, budget = [], thresholds.PACK_BYTES
    for part in given.layout.parts:
        leaf, dtype = part.leaves[0], part.dtypes[0]
        try:
            pieces = given.pieces(part.leaves)
            if part.is_packed:
                now = packing.is_quick(pieces, part.size, budget)
                budget -= part.size * now
                piece = packing.joined(pieces, dtype, part.size // dtype.itemsize, now)
                transfers.append(prepare(piece, piece if now else None))
            else:
                transfers.append(prepare(_as_numpy(pieces[0]), targets[leaf] if targets else None))
                transfers[-1].fills_out &= are_callers
        except (TypeError, ValueError) as error:
            raise given.named(leaf, error) from None
    return transfers


def _as_numpy(piece: packing.Piece) -> packing.Piece:
    if not isinstance(piece, Input):
        return piece
    return Input(piece.dtype, piece.shape, NUMPY, piece.array, piece.produce, piece.borrows)


def _prepare_nothing(prepare: Prepare) -> Transfer:
    try:
        return prepare(np.empty(0, np.float32), None)
    except TypeError:  # The operation is one for integers.
        return prepare(np.empty(0, np.int32), None)


def _manifests(place: Place, name: str, detail: str) -> Collective:
    plan = Plan()
    patterns.exchange(plan, place, At(NOTE), lambda rank: At(SIZED + rank), WHOLE)
    return Collective(name, detail, plan)


def _explain(first: Transfer) -> dict[int, str]:
    group, operation = first.communicator, first.operation
    # An engine lets the next step begin just before it marks this one. Polling waits for that.
    if not (operation.poll() and operation.complete):
        return {}
    try:
        layouts = {
            rank: layout.read(
                first.note if rank == group.rank else bytes(operation.take(SIZED + rank))
            )
            for rank in range(group.size)
        }
    except (ProtocolError, RecursionError):
        return {}
    return sides_of(first.signature.call.decode(), layouts, 0)


def _new_tree(given: Leaves, reduced: list[Any]) -> Generator[Any, Any, Any]:
    yield from ()
    if reduced[0] is None:  # This is not the root of a `reduce`.
        return None
    values: dict[int, NDArray] = {}
    for part, data in zip(given.layout.parts, reduced, strict=False):
        values.update(zip(part.leaves, part.views(data) if part.is_packed else [data], strict=True))
    return given.like(values, given.layout.first)


def _fill_out(
    given: Leaves, out: Leaves, views: Sequence[NDArray], reduced: list[Any]
) -> Generator[Any, Any, Any]:
    """The steps of the large leaves have filled theirs. `views` are in the order of `given`."""
    copied = 0
    for part, data in zip(given.layout.parts, reduced, strict=False):
        if part.is_packed:
            if (copied := copied + part.size) > thresholds.PACK_BYTES:
                copied = part.size
                yield from waiters.checkpoint()
            for leaf, value in zip(part.leaves, part.views(data), strict=True):
                views[leaf][...] = value
    if len(out.layout.distinct) > len(given.layout.distinct):  # `out` unties some leaves.
        first, own_leaf = given.layout.first, out.layout.matching(given.layout)
        leaves = [own_leaf[each] for each in out.layout.distinct]
        yield from fill((views[leaf], views[first[leaf]]) for leaf in leaves if first[leaf] != leaf)
    return out.root
