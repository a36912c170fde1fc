"""The collectives for objects, and what they share with `recv_object`."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, overload

import msgspec
import numpy as np

from nuvec.api import arguments, results
from nuvec.api.collectives import Started, T, begin, note_from, prepared
from nuvec.api.plan_cache import Collective, checked_size
from nuvec.api.scope import Scope, Scoped
from nuvec.arrays import packing, serialization
from nuvec.arrays.packing import BYTE
from nuvec.errors import MismatchError
from nuvec.net import service
from nuvec.plans.all_gather_list import all_gather_list
from nuvec.plans.broadcast import broadcast
from nuvec.plans.gather import gather
from nuvec.plans.moves import SIZED, Place, Span, end_to_end
from nuvec.plans.scatter import scatter
from nuvec.protocol.calls.requests import Tag
from nuvec.runtime.operations import Source, Transfer
from nuvec.runtime.waiting.call import Call
from nuvec.wire.frames import ProtocolError

# What the other ranks raise for the root's refusal. All that an await raises is a `NuvecError`.


class _RootTypeError(MismatchError, TypeError):
    pass


class _RootValueError(MismatchError, ValueError):
    pass


class Objects(Scoped):
    @overload
    def broadcast_object(
        self,
        obj: Any,
        root: int = 0,
        *,
        type: type[T],
        tag: Tag | None = None,
        timeout: float | None = None,
    ) -> Started[T]: ...
    @overload
    def broadcast_object(
        self,
        obj: Any,
        root: int = 0,
        *,
        type: Any = Any,
        tag: Tag | None = None,
        timeout: float | None = None,
    ) -> Started[Any]: ...
    def broadcast_object(
        self,
        obj: Any,
        root: int = 0,
        *,
        type: Any = Any,
        tag: Tag | None = None,
        timeout: float | None = None,
    ) -> Started[Any]:
        """A copy of the root's object, on the root too: plain data and arrays, nested in any way.

        With `type=`, msgspec converts it to that. If it does not fit, this rank alone raises
        `MismatchError`, and the group stays healthy. If the root's object cannot be sent, the
        other ranks raise the root's `TypeError` or `ValueError` too, at their await.
        """
        return _start_from_root(self._scope, tag, timeout, _prepare_broadcast, obj, root, type)

    @overload
    def all_gather_object(
        self, obj: Any, *, type: type[T], tag: Tag | None = None, timeout: float | None = None
    ) -> Started[list[T]]: ...
    @overload
    def all_gather_object(
        self, obj: Any, *, type: Any = Any, tag: Tag | None = None, timeout: float | None = None
    ) -> Started[list[Any]]: ...
    def all_gather_object(
        self, obj: Any, *, type: Any = Any, tag: Tag | None = None, timeout: float | None = None
    ) -> Started[list[Any]]:
        """Every rank's object, in rank order. `type=` is that of each; see `broadcast_object`."""
        return Call(begin(self._scope, tag, timeout, _prepare_all_gather, obj, type))

    @overload
    def gather_object(
        self,
        obj: Any,
        root: int = 0,
        *,
        type: type[T],
        tag: Tag | None = None,
        timeout: float | None = None,
    ) -> Started[list[T] | None]: ...
    @overload
    def gather_object(
        self,
        obj: Any,
        root: int = 0,
        *,
        type: Any = Any,
        tag: Tag | None = None,
        timeout: float | None = None,
    ) -> Started[list[Any] | None]: ...
    def gather_object(
        self,
        obj: Any,
        root: int = 0,
        *,
        type: Any = Any,
        tag: Tag | None = None,
        timeout: float | None = None,
    ) -> Started[list[Any] | None]:
        """As `all_gather_object` on the root. The other ranks get `None`."""
        return Call(begin(self._scope, tag, timeout, _prepare_gather, obj, root, type))

    @overload
    def scatter_object(
        self,
        objs: Sequence[Any] | None,
        root: int = 0,
        *,
        type: type[T],
        tag: Tag | None = None,
        timeout: float | None = None,
    ) -> Started[T]: ...
    @overload
    def scatter_object(
        self,
        objs: Sequence[Any] | None,
        root: int = 0,
        *,
        type: Any = Any,
        tag: Tag | None = None,
        timeout: float | None = None,
    ) -> Started[Any]: ...
    def scatter_object(
        self,
        objs: Sequence[Any] | None,
        root: int = 0,
        *,
        type: Any = Any,
        tag: Tag | None = None,
        timeout: float | None = None,
    ) -> Started[Any]:
        """A copy of `objs[rank]` of the root's list. The other ranks' `objs` is ignored.

        `type=`, and a list that the root refuses, are as in `broadcast_object`.
        """
        return _start_from_root(self._scope, tag, timeout, _prepare_scatter, objs, root, type)


def encoded(obj: object) -> tuple[Source, int]:
    """What to send, and its size."""
    data = serialization.encode(obj)
    return data, len(data) if isinstance(data, bytes) else data.nbytes


def checked_type(type: Any) -> Any:
    if type is not Any:
        serialization.check_type(type)
    return type


def decoded(scope: Scope, sender: int, data: Any, type: Any, advice: str = "") -> Any:
    """A wrong `type` is this rank's own affair, so its `MismatchError` leaves the group healthy."""
    try:
        try:
            obj = serialization.decode(data)
        except RecursionError:  # The caller may be deep in its stack. A new thread is not.
            obj = service.in_own_thread(partial(_decode_or_refuse, data), "nuvec-decode").result()
    except ProtocolError as error:
        raise results.garbled(scope, sender, f"an object that cannot be read: {error}") from None
    if type is Any:
        return obj
    try:
        return serialization.to_type(obj, type)
    except msgspec.ValidationError as error:
        name = type.__name__ if inspect.isclass(type) else repr(type)
        raise MismatchError(
            f"the object from rank {sender} does not fit type={name}: {error}.\n"
            f"The group is healthy{advice}."
        ) from error


def _start_from_root(
    scope: Scope,
    tag: object,
    timeout: object,
    prepare: Callable[..., tuple[Transfer, Exception | None]],
    *given: object,
) -> Started[Any]:
    """Only the root's object is looked at, so the others can learn of a refusal only from it."""
    transfer, refusal = prepared(scope, tag, prepare, *given)
    call = Call(scope.enqueue(transfer, tag, timeout))
    if refusal:
        call.close()
        raise refusal
    return call


def _note_of(refusal: Exception) -> bytes:
    note = f"{'TypeError' if isinstance(refusal, TypeError) else 'ValueError'} {refusal}"
    return note[:1000].encode("ascii", "replace")


def _refusal(root: int, note: str) -> MismatchError:
    name, _, problem = note.partition(" ")
    error = _RootTypeError if name == "TypeError" else _RootValueError
    return error(f"rank {root} refused its object: {problem}\nThe group is healthy.")


def _prepare_broadcast(
    scope: Scope, obj: object, root: object, type: Any
) -> tuple[Transfer, Exception | None]:
    sender = arguments.rank(scope, "root", root)
    plan = scope.plans.get(_broadcast_object, sender)
    make_result = partial(_broadcast_result, scope, sender, checked_type(type))
    try:
        source, size = encoded(obj) if sender == scope.communicator.rank else (b"", 0)
    except (TypeError, ValueError) as error:
        return Transfer(plan, b"", None, 0, None, _note_of(error)), error
    return Transfer(plan, source, None, size, make_result), None


def _prepare_scatter(
    scope: Scope, objs: object, root: object, type: Any
) -> tuple[Transfer, Exception | None]:
    sender, group = arguments.rank(scope, "root", root), scope.communicator
    make_result = partial(_scatter_result, scope, sender, checked_type(type))
    if sender != group.rank:
        plan = scope.plans.get(_scatter_object, sender, 0, ())
        return Transfer(plan, None, None, 0, make_result), None
    try:
        pieces = _encoded_for_each(objs, group.size)
        lengths = tuple(piece.nbytes for piece in pieces)
        size = checked_size(BYTE, (sum(lengths),))
    except (TypeError, ValueError) as error:
        plan = scope.plans.get(_scatter_object, sender, len(_note_of(error)), (0,) * group.size)
        return Transfer(plan, b"", np.empty(0, BYTE), 0, None, _note_of(error)), error
    source = packing.joined(pieces, BYTE, size, packing.is_quick(pieces, size))
    plan = scope.plans.get(_scatter_object, sender, 0, lengths)
    return Transfer(plan, source, np.empty(lengths[sender], BYTE), size, make_result), None


def _encoded_for_each(objs: object, size: int) -> list[packing.Piece]:
    if not isinstance(objs, Sequence) or isinstance(objs, str | bytes):
        raise TypeError(f"objs must be a list of {size} objects, not {type(objs).__name__}")
    if len(objs) != size:
        raise ValueError(f"objs has {len(objs)} objects, but the group has {size} ranks")
    each = map(serialization.encode, objs)
    return [np.frombuffer(data, BYTE) if isinstance(data, bytes) else data for data in each]


def _prepare_gather(scope: Scope, obj: object, root: object, type: Any) -> Transfer:
    receiver = arguments.rank(scope, "root", root)
    plan = scope.plans.get(_gather_object, receiver)
    make_result = partial(_gather_result, scope, checked_type(type))
    source, size = encoded(obj)
    is_root = receiver == scope.communicator.rank
    return Transfer(plan, source, None, size, make_result if is_root else None)


def _prepare_all_gather(scope: Scope, obj: object, type: Any) -> Transfer:
    plan = scope.plans.get(_all_gather_object)
    make_result = partial(_gather_result, scope, checked_type(type))
    source, size = encoded(obj)
    return Transfer(plan, source, None, size, make_result)


def _broadcast_object(place: Place, root: int) -> Collective:
    return Collective("broadcast_object", f"root={root}", broadcast(place, root))


def _all_gather_object(place: Place) -> Collective:
    return Collective("all_gather_object", "", all_gather_list(place))


def _gather_object(place: Place, root: int) -> Collective:
    return Collective("gather_object", f"root={root}", gather(place, root))


def _scatter_object(place: Place, root: int, note: int, lengths: tuple[int, ...]) -> Collective:
    """Every rank is sent the same note. Only the root knows its length, and the objects'."""
    plan = scatter(place, root, [Span(0, note)] * len(lengths), end_to_end(lengths))
    return Collective("scatter_object", f"root={root}", plan)


def _decode_or_refuse(data: Any) -> Any:
    try:
        return serialization.decode(data)
    except RecursionError:
        raise ProtocolError("it is nested too deeply") from None


def _broadcast_result(scope: Scope, root: int, type: Any, transfer: Transfer) -> Any:
    data = transfer.operation.take(SIZED + transfer.communicator.size)
    if not memoryview(data):
        raise _refusal(root, note_from(scope, transfer.note, transfer.operation, root))
    return decoded(scope, root, data, type)


def _scatter_result(scope: Scope, root: int, type: Any, transfer: Transfer) -> Any:
    group, take = transfer.communicator, transfer.operation.take
    data: Any = transfer.target if group.rank == root else take(SIZED + group.size + group.rank)
    if not memoryview(data):
        raise _refusal(root, str(take(SIZED + group.rank), "ascii", "replace"))
    return decoded(scope, root, data, type)


def _gather_result(scope: Scope, type: Any, transfer: Transfer) -> list[Any]:
    size, take = transfer.communicator.size, transfer.operation.take
    return [decoded(scope, rank, take(SIZED + size + rank), type) for rank in range(size)]
