"""What the families of collectives share, from their arguments to their results."""

from collections.abc import Callable, Coroutine, Hashable
from functools import lru_cache, partial
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from nuvec import arrays
from nuvec.api import pieces, results
from nuvec.api.plan_cache import ArrayPlan, Describe, Shape, checked_size
from nuvec.api.scope import Scope
from nuvec.api.staging import staged
from nuvec.arrays import NUMPY, Input, Kind
from nuvec.arrays.devices import OnDevice
from nuvec.arrays.dtypes import DType, NDArray
from nuvec.arrays.inputs import native
from nuvec.arrays.torch_tensors import TORCH, lend_for_writing
from nuvec.engines.base import Operation
from nuvec.plans.moves import SIZED
from nuvec.protocol.calls.requests import ALL
from nuvec.runtime.operations import Source, Transfer
from nuvec.runtime.waiting.call import Waitable
from nuvec.wire import calls

_ndarray = np.ndarray
T = TypeVar("T")
ArrayT = TypeVar("ArrayT")  # an array of NumPy, PyTorch, MLX, CuPy or JAX
Started: TypeAlias = Coroutine[Any, Any, T]


def begin(
    scope: Scope, tag: object, timeout: object, prepare: Callable[..., Transfer], *given: object
) -> Waitable[Any]:
    """Start the collective that `prepare(scope, *given)` makes."""
    try:
        return scope.enqueue(prepared(scope, tag, prepare, *given), tag, timeout)
    except OnDevice:
        return staged(begin, scope, tag, timeout, prepare, *given)


def prepared(scope: Scope, tag: object, prepare: Callable[..., T], *given: object) -> T:
    try:
        return prepare(scope, *given)
    except OnDevice:
        raise
    except Exception:
        scope.skip(tag)
        raise


def source_of(given: Input) -> Source:
    return given if given.array is None else given.array


def described(x: Any) -> tuple[Source, DType, Kind, int, bytes]:
    """For an input whose shape the receiver does not know: also its size and its description."""
    if type(x) is _ndarray and x.flags.carray and (dtype := x.dtype).isnative:
        dtype, size, description = description_of(dtype, x.shape)
        return x, dtype, NUMPY, size, description
    given = arrays.take(x)
    dtype, size, description = description_of(given.dtype, given.shape)
    return source_of(given), dtype, given.kind, size, description


@lru_cache(maxsize=256)
def description_of(dtype: DType, shape: Shape) -> tuple[DType, int, bytes]:
    dtype = native(dtype)
    return dtype, checked_size(dtype, shape), calls.describe(dtype, shape).encode()


def same_shaped(
    scope: Scope, tag: object, timeout: object, describe: Describe, x: Any, out: Any
) -> Waitable[Any]:
    """Start a collective in which every rank has the same dtype and shape."""
    try:  # `begin`, written out: passing `*given` on twice costs a tenth of a small sum.
        transfer = prepare_same_shaped(scope, describe, x, out)
    except OnDevice:
        if pipeline := prepared(scope, tag, pieces.prepare_from_device, describe, x, out):
            return pipeline.start(scope, tag, timeout)
        return staged(same_shaped, scope, tag, timeout, describe, x, out)
    except Exception:
        scope.skip(tag)
        raise
    if scope.pieces:
        return pieces.start_from_host(scope, tag, timeout, describe, transfer)
    return scope.enqueue(transfer, tag, timeout)


def prepare_same_shaped(
    scope: Scope, describe: Describe, x: Any, out: Any, details: tuple[Hashable, ...] = ()
) -> Transfer:
    source: Source
    if type(x) is _ndarray and x.flags.carray and (dtype := x.dtype).isnative:
        source, shape, kind = x, x.shape, NUMPY
    else:
        given = arrays.take(x)
        source, dtype, shape, kind = source_of(given), given.dtype, given.shape, given.kind
    key = describe, dtype, shape, details
    plan = scope.plans.arrays.get(key) or scope.plans.for_array(*key)
    if out is None:
        make_result, allocate = None if kind is NUMPY else partial(_wrapped, kind), plan.allocate
        return Transfer(plan, source, allocate(), plan.size, make_result, plan.note)
    make_result = then = None
    if type(out) is _ndarray and out.flags.carray and _fits(out, source, plan):
        target = out
    elif out is x and kind is TORCH and plan.in_place and lend_for_writing(x, source):
        target, make_result = cast("NDArray", source), partial(_itself, out)
    else:
        target = array = arrays.take_out(out, plan.dtype, plan.shape)
        make_result = partial(_itself, out)
        shares = isinstance(source, np.ndarray) and np.may_share_memory(source, array)
        if shares and plan.in_place and is_same_memory(source, array):
            source = target
        elif shares or not is_plain(array):
            target, make_result = plan.allocate(), None
            then = partial(results.copy_in_turns, array, out)
    return Transfer(plan, source, target, plan.size, make_result, plan.note, ALL, then, True)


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
    except OnDevice:
        raise
    except TypeError as error:
        raise TypeError(f"like= must be an array of the kind to return: {error}") from None


def is_plain(alias: NDArray) -> bool:
    """Whether an engine can write to it."""
    return alias.flags.carray and alias.dtype.isnative


def is_same_memory(source: Source, alias: NDArray) -> bool:
    if not (isinstance(source, np.ndarray) and is_plain(alias)):
        return False
    return bool(source.__array_interface__["data"][0] == alias.__array_interface__["data"][0])


def note_from(scope: Scope, own_note: bytes, operation: Operation, rank: int) -> str:
    """A rank's description of its array, from buffer SIZED + rank. Works once."""
    note = own_note if rank == scope.communicator.rank else operation.take(SIZED + rank)
    return str(note, "ascii", "replace")


def array_from(scope: Scope, own_note: bytes, operation: Operation, rank: int) -> NDArray:
    """The array that goes with that note, from buffer SIZED + size + rank."""
    group = scope.communicator
    note = own_note if rank == group.rank else operation.take(SIZED + rank)
    data = operation.take(SIZED + group.size + rank)
    return results.array(scope, rank, str(note, "ascii", "replace"), data)


def _fits(out: NDArray, source: Source, plan: ArrayPlan) -> bool:
    """Whether the engine can write the result straight to a plain `out`."""
    if out is source:
        return plan.in_place
    is_like = out.dtype == plan.dtype and out.shape == plan.shape
    return is_like and not (isinstance(source, _ndarray) and np.may_share_memory(source, out))


def _wrapped(kind: Kind, transfer: Transfer) -> Any:
    assert transfer.target is not None
    return kind.wrap(transfer.target)


def _itself(out: object, transfer: Transfer) -> Any:
    return out
