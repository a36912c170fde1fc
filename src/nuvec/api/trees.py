"""A reduction of a tree, as one call of several transfers.

    manifests   every rank to every rank
    parts       one reduction for each large leaf, and for each bucket of small ones

No part waits for the manifests to be read. The call of each part has the tree's digest in it, so
trees that differ stop at their first part, and only then are the manifests read, to say where.

The first call has the start of the tree's outline in it. If that is the whole outline, and the
leaves fit in one bucket, the bucket is the only transfer.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, TypeAlias

import numpy as np

from nuvec.api import results
from nuvec.api.collectives import prepared
from nuvec.api.plan_cache import Collective, checked_size
from nuvec.api.scope import Scope
from nuvec.api.staging import staged
from nuvec.arrays import NUMPY, Input, layout, packing
from nuvec.arrays.devices import OnDevice
from nuvec.arrays.dtypes import NDArray
from nuvec.arrays.layout import Layout, Part
from nuvec.arrays.leaves import Leaves, take_out
from nuvec.arrays.outlines import first_difference
from nuvec.arrays.packing import BYTE
from nuvec.config import thresholds
from nuvec.plans import patterns
from nuvec.plans.moves import NOTE, SIZED, WHOLE, At, Place, Plan
from nuvec.runtime.operations import CachedPlan, Transfer
from nuvec.runtime.parts import FurtherPart, Parts
from nuvec.runtime.waiting import waiters
from nuvec.runtime.waiting.call import Afterwards, Waitable
from nuvec.wire import calls
from nuvec.wire.frames import ProtocolError

Prepare: TypeAlias = Callable[[Any, Any], Transfer]  # the same call, for an array and its `out`

_CACHE_LINE = 64


def begin(
    scope: Scope,
    tag: object,
    timeout: object,
    prepare: Callable[..., Transfer | Parts],
    *given: object,
) -> Waitable[Any]:
    """Start the call that `prepare(scope, *given)` makes."""
    try:
        call = prepared(scope, tag, prepare, *given)
    except OnDevice:
        return staged(begin, scope, tag, timeout, prepare, *given)
    if isinstance(call, Transfer):
        return scope.enqueue(call, tag, timeout)
    return scope.enqueue(call.transfers[0], tag, timeout, call.start_rest)


def sides_of(
    call: str, layouts: dict[int, Layout], reference: int, may_untie: bool = False
) -> dict[int, str]:
    """For a `MismatchError`: two ranks' words on the first place where any tree differs."""
    entries = layouts[reference].entries
    found = [
        (difference, rank)
        for rank, each in layouts.items()
        if (difference := first_difference(entries, each.entries, may_untie))
    ]
    if not found:
        return {}
    first, rank = min(found, key=lambda pair: (pair[0].place, pair[0].path, pair[1]))
    return dict(zip((reference, rank), first.in_words(call), strict=True))


def fill(pairs: Iterable[tuple[NDArray, NDArray]]) -> Generator[Any, Any, None]:
    """Copy the second of each pair to the first, in turns of the loop."""
    copied = 0
    for alias, value in pairs:
        if (size := value.nbytes) > thresholds.COPY_BYTES:
            yield from results.copy_in_turns(alias, None, value)
            continue
        alias[...] = value
        if (copied := copied + size) > thresholds.PACK_BYTES:
            copied = 0
            yield from waiters.checkpoint()


def prepare_reduction(
    scope: Scope, prepare: Prepare, x: object, out: object, has_result: bool = True
) -> Transfer | Parts:
    given = Leaves(x, "x")
    tree, fill_out = given.layout, None
    targets: Sequence[NDArray] | dict[int, NDArray] | None = None
    if has_result and out is not None:
        taken, targets = take_out(out, given)
        if taken.layout.order != tree.order:
            targets = [targets[leaf] for leaf in tree.matching(taken.layout)]
        fill_out = partial(_fill_out, given, taken, targets)
    if (bucket := tree.only_bucket) and scope.communicator.has_headers:
        return _prepare_only_bucket(prepare, given, bucket, fill_out)
    if has_result and not fill_out:
        targets = _allocate_large(scope, tree)
    # A tree with no array still needs a part, in which to show its digest.
    alone = _prepare_parts(prepare, given, targets, bool(fill_out)) or [_prepare_nothing(prepare)]
    name, call = alone[0].signature.name, _call_of(alone[0].signature.call, tree.outline)
    plan = CachedPlan(name, call, scope.plans.get(_manifests, calls.shown(call)).compiled)
    first = Transfer(plan, None, None, tree.size, None, tree.manifest)
    explain, suffix = cache(partial(_explain, first)), f" in tree {tree.digest}".encode()
    further = [FurtherPart.of(each, suffix, explain) for each in alone]
    return Parts(first, further, fill_out or partial(_new_tree, given), bool(fill_out))


def _prepare_only_bucket(
    prepare: Prepare, given: Leaves, bucket: Part, fill_out: Afterwards | None
) -> Transfer:
    try:
        pieces = given.pieces(bucket.leaves)
        now = packing.is_quick(pieces, bucket.size)
        transfer = prepare(packing.joined(pieces, bucket.dtypes[0], bucket.size, now), None)
    except (TypeError, ValueError) as error:
        raise given.named(bucket.leaves[0], error) from None
    plan = transfer.signature
    call = _call_of(plan.call, given.layout.outline)
    transfer.signature = CachedPlan(plan.name, call, plan.compiled)
    if fill_out:
        transfer.then, transfer.fills_out = lambda data: fill_out([data]), True
    elif transfer.target is not None:
        transfer.make_result = partial(_from_bucket, given, bucket)
    return transfer


@lru_cache(maxsize=64)
def _call_of(of_a_part: bytes, outline: bytes) -> bytes:
    """The call that a part makes, with the tree in place of its dtype and shape."""
    return b"%b of a tree\n%b" % (of_a_part.partition(b"[")[0].rpartition(b" ")[0], outline)


def _allocate_large(scope: Scope, tree: Layout) -> dict[int, NDArray]:
    """The results of the large leaves, in one buffer: the buffer pool keeps only a few."""
    offsets, size = {}, 0
    for part in tree.parts:
        if not part.is_packed:
            offsets[part.leaves[0]] = size
            size += part.size + -part.size % _CACHE_LINE
    if not offsets:
        return {}
    buffer = scope.session.engine.allocator((checked_size(BYTE, (size,)),), BYTE)()
    return {
        leaf: np.ndarray(tree.shapes[leaf], tree.dtypes[leaf], buffer, offset)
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
        leaf = part.leaves[0]
        try:
            pieces = given.pieces(part.leaves)
            if part.is_packed:
                now = packing.is_quick(pieces, part.size, budget)
                budget -= part.size * now
                piece = packing.joined(pieces, part.dtypes[0], part.size, now)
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


def _manifests(place: Place, call: str) -> Collective:
    plan = Plan()
    patterns.exchange(plan, place, At(NOTE), lambda rank: At(SIZED + rank), WHOLE)
    return Collective(call, "", plan)


def _explain(first: Transfer) -> dict[int, str]:
    group, operation = first.communicator, first.operation
    # An engine lets the next part begin just before it marks this one. Polling waits for that.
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
    return sides_of(calls.shown(first.signature.call), layouts, 0)


def _from_bucket(given: Leaves, bucket: Part, transfer: Transfer) -> Any:
    return given.like([*bucket.aliases(transfer.target)], given.layout.places_in_bucket)


def _new_tree(given: Leaves, reduced: list[Any]) -> Generator[Any, Any, Any]:
    yield from ()
    if reduced[0] is None:  # This is not the root of a `reduce`.
        return None
    values: dict[int, NDArray] = {}
    for part, data in zip(given.layout.parts, reduced, strict=False):
        values.update(
            zip(part.leaves, part.aliases(data) if part.is_packed else [data], strict=True)
        )
    return given.like(values, given.layout.first)


def _fill_out(
    given: Leaves, out: Leaves, aliases: Sequence[NDArray], reduced: list[Any]
) -> Generator[Any, Any, Any]:
    """The parts of the large leaves have filled theirs. `aliases` are in the order of `given`."""
    copied = 0
    for part, data in zip(given.layout.parts, reduced, strict=False):
        if part.is_packed:
            if (copied := copied + part.size) > thresholds.PACK_BYTES:
                copied = part.size
                yield from waiters.checkpoint()
            for leaf, value in zip(part.leaves, part.aliases(data), strict=True):
                aliases[leaf][...] = value
    if len(out.layout.distinct) > len(given.layout.distinct):  # `out` unties some leaves.
        first, own_leaf = given.layout.first, out.layout.matching(given.layout)
        leaves = [own_leaf[each] for each in out.layout.distinct]
        yield from fill(
            (aliases[leaf], aliases[first[leaf]]) for leaf in leaves if first[leaf] != leaf
        )
    return out.root
