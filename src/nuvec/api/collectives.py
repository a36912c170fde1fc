"""What the families of collectives share, from their arguments to their results.

All of them check first. A refusal uses up the call's number, so that it shows as a mismatch if
other ranks go ahead.
"""

from collections.abc import Callable, Coroutine, Hashable
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np

from nuvec import arrays
from nuvec.api import arguments, results
from nuvec.api.plan_cache import ArrayPlan, Describe, Shape
from nuvec.api.scope import Scope
from nuvec.arrays import NUMPY, Input, Kind
from nuvec.arrays.dtypes import NDArray
from nuvec.engines.base import Operation
from nuvec.plans.steps import SIZED
from nuvec.protocol.calls.requests import Tag
from nuvec.runtime.operations import Source, Transfer
from nuvec.runtime.recipes import for_transfer
from nuvec.runtime.waiting.call import Waitable

_ndarray = np.ndarray
T = TypeVar("T")
ArrayT = TypeVar("ArrayT")  # a NumPy array, a PyTorch CPU tensor or an MLX array
Started: TypeAlias = Coroutine[Any, Any, T]


class Calls:
    """A family of `Group`'s methods."""

    _scope: Scope


def prepared(
    scope: Scope, tag: object, timeout: object, prepare: Callable[..., T], *given: object
) -> tuple[Tag | None, float, T]:
    """A collective's checked tag and timeout, and what `prepare(scope, *given)` makes."""
    checked = scope.tag
    try:
        checked = checked if tag is None else scope.tag_for(tag)
        seconds = scope.default_timeout if timeout is None else arguments.seconds(scope, timeout)
        return checked, seconds, prepare(scope, *given)
    except Exception:
        scope.session.skip(scope.communicator, checked, scope.block)
        raise


def begin(
    scope: Scope, tag: object, timeout: object, prepare: Callable[..., Transfer], *given: object
) -> Waitable[Any]:
    """Start the collective that `prepare(scope, *given)` makes."""
    checked, seconds, transfer = prepared(scope, tag, timeout, prepare, *given)
    session = scope.session
    return session.start_collective(scope.communicator, transfer, checked, scope.block, seconds)


def source_of(given: Input) -> Source:
    return given if given.array is None else given.array


def same_shaped(
    scope: Scope, tag: object, timeout: object, describe: Describe, x: Any, out: Any
) -> Waitable[Any]:
    """Start a collective in which every rank has the same dtype and shape."""
    if tag is timeout is None and (fast := scope.start_fast(describe, None, x, out)):
        return fast
    # The short way, for a call like an earlier one. Only native dtypes are ever cached, so a hit
    # means that `x` can be used as it is.
    if type(x) is _ndarray and x.flags.carray:
        plan = scope.plans.arrays.get((describe, x.dtype, x.shape))
        if plan and (plan.in_place if out is x else out is None or _fits(out, x, plan)):
            checked, seconds, session = scope.tag, scope.default_timeout, scope.session
            try:
                checked = checked if tag is None else scope.tag_for(tag)
                seconds = seconds if timeout is None else arguments.seconds(scope, timeout)
                target = plan.allocate() if out is None else out
            except Exception:
                session.skip(scope.communicator, checked, scope.block)
                raise
            transfer = Transfer(plan, x, target, plan.size, None, plan.note)
            transfer.fills_out = out is not None
            group = scope.communicator
            started = session.start_collective(group, transfer, checked, scope.block, seconds)
            if checked is None:
                allocate = plan.allocate if out is None else None
                scope.remember((describe, None, x, out), started, for_transfer, allocate)
            return started
    return begin(scope, tag, timeout, prepare_same_shaped, describe, x, out)


def prepare_same_shaped(
    scope: Scope, describe: Describe, x: Any, out: Any, *details: Hashable
) -> Transfer:
    given = arrays.take(x)
    plan = scope.plans.for_array(describe, given.dtype, given.shape, *details)
    source, then = source_of(given), None
    if out is None:
        target = plan.allocate()
        make_result = None if given.kind is NUMPY else partial(_wrapped, given.kind)
    else:
        target = view = arrays.take_out(out, given.dtype, plan.shape)
        make_result = partial(_itself, out)
        shares = isinstance(source, np.ndarray) and np.may_share_memory(source, view)
        if shares and plan.in_place and is_same_memory(source, view):
            source = target
        elif shares or not is_plain(view):
            target, make_result = plan.allocate(), None
            then = partial(results.copy_in_turns, view, out)
    transfer = Transfer(plan, source, target, plan.size, make_result, plan.note)
    transfer.then, transfer.fills_out = then, out is not None
    return transfer


def equal_share(name: str, shape: Shape, size: int) -> int:
    """The rows that each of `size` ranks gets."""
    if not shape:
        raise ValueError(f"{name} cuts axis 0, so it cannot take a 0-d array")
    if shape[0] % size:
        raise ValueError(
            f"{name} cuts axis 0 into equal parts, but its length, {shape[0]}, does not divide "
            f"by the group's size, {size}"
        )
    return shape[0] // size


def kind_like(like: object) -> Kind:
    try:
        return NUMPY if like is None else arrays.like(like)[2]
    except TypeError as error:
        raise TypeError(f"like= must be an array of the kind to return: {error}") from None


def is_plain(view: NDArray) -> bool:
    """Whether an engine can write to it."""
    return view.flags.carray and view.dtype.isnative


def is_same_memory(source: Source, view: NDArray) -> bool:
    if not (isinstance(source, np.ndarray) and is_plain(view)):
        return False
    return bool(source.__array_interface__["data"][0] == view.__array_interface__["data"][0])


def note_from(scope: Scope, own_note: bytes, operation: Operation, rank: int) -> str:
    """A rank's description of its array, from buffer SIZED + rank. Works once."""
    note = own_note if rank == scope.communicator.rank else operation.take(SIZED + rank)
    return str(note, "ascii", "replace")


def array_from(scope: Scope, own_note: bytes, operation: Operation, rank: int) -> NDArray:
    """The array that goes with that note, from buffer SIZED + size + rank."""
    data = operation.take(SIZED + scope.communicator.size + rank)
    return results.array(scope, rank, note_from(scope, own_note, operation, rank), data)


def _fits(out: Any, x: NDArray, plan: ArrayPlan) -> bool:
    return (
        type(out) is np.ndarray
        and out.dtype == x.dtype
        and out.shape == plan.shape
        and out.flags.carray
        and not np.may_share_memory(x, out)
    )


def _wrapped(kind: Kind, transfer: Transfer) -> Any:
    assert transfer.target is not None
    return kind.wrap(transfer.target)


def _itself(out: object, transfer: Transfer) -> Any:
    return out
