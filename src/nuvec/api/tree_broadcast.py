"""A broadcast of a tree: one transfer of its packed leaves, whose notes are manifests.

A rank that passes `None` cannot know of a tree, and so could not queue more parts for one.
"""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any, TypeAlias

from nuvec.api import results
from nuvec.api.plan_cache import checked_size
from nuvec.api.scope import Scope
from nuvec.api.trees import fill, sides_of
from nuvec.arrays import Kind, layout, packing, trees
from nuvec.arrays.dtypes import NDArray
from nuvec.arrays.layout import Layout
from nuvec.arrays.leaves import Leaves, take_out
from nuvec.arrays.packing import BYTE
from nuvec.plans.moves import SIZED, WHOLE
from nuvec.runtime.operations import CachedPlan, Transfer
from nuvec.wire.frames import ProtocolError

# The root's layout, and the array of each leaf that has travelled.
Received: TypeAlias = tuple[Layout, dict[int, NDArray]]


def is_manifest(note: bytes) -> bool:
    """An array's description starts with a letter, and no MessagePack container does."""
    return note[:1] >= b"\x80"


def prepare(
    scope: Scope, plan_for: Callable[[int], CachedPlan], x: object, root: int, out: object
) -> Transfer:
    """`plan_for` takes the length of this rank's output."""
    is_root = root == scope.communicator.rank
    # On another rank, leaves that are only examples may be the same array with no meaning.
    given = Leaves(out, "out") if x is None else Leaves(x, "x", is_root or out is not None)
    taken, outs = (given, None) if out is None else take_out(out, given)
    if is_root:
        part = given.layout.whole
        allocate = scope.session.engine.allocator((checked_size(BYTE, (part.size,)),), BYTE)
        source = packing.placed(given.pieces(part.leaves), part.offsets, part.size, allocate)
        transfer = Transfer(plan_for(0), source, None, part.size, None, given.layout.manifest)
    else:
        transfer = Transfer(plan_for(WHOLE), None, None, 0, None, taken.layout.manifest)
    transfer.make_result = partial(_received, scope, root)
    transfer.then = partial(_deliver, taken, None if is_root and out is x else outs, out)
    transfer.fills_out = out is not None and not (is_root and out is x)
    return transfer


def agreed_note(scope: Scope, root: int, transfer: Transfer) -> bytes:
    """The root's description or manifest, once the others are seen to fit it. Works once."""
    group, take = transfer.communicator, transfer.operation.take
    notes = [
        transfer.note if rank == group.rank else bytes(take(SIZED + rank))
        for rank in range(group.size)
    ]
    others = [rank for rank, note in enumerate(notes) if note and note != notes[root]]
    # Every rank has all the notes, and so comes to the same end by itself.
    if others and (sides := _sides(scope, root, others, notes)):
        raise scope.session.disagree(transfer, sides)
    return notes[root]


def new_tree(scope: Scope, root: int, kind: Kind, transfer: Transfer, manifest: bytes) -> Any:
    """For a rank that passed `None`."""
    sent, values = _unpacked(scope, root, transfer, manifest)
    wrapped = {leaf: kind.wrap(values[leaf]) for leaf in sent.distinct}
    return trees.build(sent.nodes, map(wrapped.__getitem__, sent.first))


def _sides(scope: Scope, root: int, others: list[int], notes: list[bytes]) -> dict[int, str]:
    """Empty if the notes differ only in what is each rank's own, such as the order of keys."""
    call = f"broadcast root={root}"
    for rank in others:
        if not (is_manifest(notes[rank]) and is_manifest(notes[root])):
            return {each: f"{call} {_shown(notes[each])}" for each in (root, rank)}
    layouts = {rank: _read(scope, rank, notes[rank]) for rank in (root, *others)}
    return sides_of(f"{call} of a tree", layouts, root, may_untie=True)


def _shown(note: bytes) -> str:
    return "of a tree" if is_manifest(note) else note[:200].decode("ascii", "replace")


def _read(scope: Scope, sender: int, manifest: bytes) -> Layout:
    try:
        return layout.read(manifest)
    except ProtocolError as error:
        raise results.garbled(scope, sender, f"a tree that cannot be read: {error}") from None


def _received(scope: Scope, root: int, transfer: Transfer) -> Received:
    return _unpacked(scope, root, transfer, agreed_note(scope, root, transfer))


def _unpacked(scope: Scope, root: int, transfer: Transfer, manifest: bytes) -> Received:
    sent, group = _read(scope, root, manifest), transfer.communicator
    data: Any = (
        transfer.source if root == group.rank else transfer.operation.take(SIZED + group.size)
    )
    scope.session.trace_received(transfer, sent.size)
    try:
        if memoryview(data).nbytes != sent.size:
            raise ValueError("too many or too few bytes")
        return sent, dict(zip(sent.whole.leaves, sent.whole.aliases(data), strict=True))
    except ValueError as error:
        raise results.garbled(scope, root, f"a tree that cannot be read: {error}") from None


def _deliver(
    own: Leaves, outs: list[NDArray] | None, out: object, received: Received
) -> Generator[Any, Any, Any]:
    sent, values = received
    first = [sent.first[leaf] for leaf in own.layout.matching(sent)]
    if out is None:
        return own.like(values, first)
    if outs:
        yield from fill((outs[leaf], values[first[leaf]]) for leaf in own.layout.distinct)
    return out
