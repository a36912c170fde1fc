"""The collectives for objects, and what they share with `recv_object`."""

import inspect
from functools import partial
from typing import Any, overload

import msgspec

from nuvec.api import arguments, results
from nuvec.api.collectives import Calls, Started, T, begin, note_from, prepared
from nuvec.api.plan_cache import Collective
from nuvec.api.scope import Scope
from nuvec.arrays import serialization
from nuvec.errors import MismatchError
from nuvec.net import service
from nuvec.plans.all_gather_list import all_gather_list
from nuvec.plans.broadcast import broadcast
from nuvec.plans.steps import SIZED, Place
from nuvec.protocol.calls.requests import Tag
from nuvec.runtime.operations import Source, Transfer
from nuvec.runtime.waiting.call import Call
from nuvec.wire.frames import ProtocolError

# What the other ranks raise for the root's refusal. All that an await raises is a `NuvecError`.


class _RootTypeError(MismatchError, TypeError):
    pass


class _RootValueError(MismatchError, ValueError):
    pass


class Objects(Calls):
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
        scope = self._scope
        transfer, refusal = prepared(scope, tag, _prepare_broadcast, obj, root, type)
        call = Call(scope.enqueue(transfer, tag, timeout))
        if refusal:
            call.close()
            raise refusal
        return call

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


def _prepare_broadcast(
    scope: Scope, obj: object, root: object, type: Any
) -> tuple[Transfer, Exception | None]:
    """Only the root's object is looked at, so the others can learn of a refusal only from it."""
    sender = arguments.rank(scope, "root", root)
    plan = scope.plans.get(_broadcast_object, sender)
    make_result = partial(_broadcast_result, scope, sender, checked_type(type))
    try:
        source, size = encoded(obj) if sender == scope.communicator.rank else (b"", 0)
    except (TypeError, ValueError) as error:
        note = f"{'TypeError' if isinstance(error, TypeError) else 'ValueError'} {error}"
        return Transfer(plan, b"", None, 0, None, note[:1000].encode("ascii", "replace")), error
    return Transfer(plan, source, None, size, make_result), None


def _prepare_all_gather(scope: Scope, obj: object, type: Any) -> Transfer:
    plan = scope.plans.get(_all_gather_object)
    make_result = partial(_gather_result, scope, checked_type(type))
    source, size = encoded(obj)
    return Transfer(plan, source, None, size, make_result)


def _broadcast_object(place: Place, root: int) -> Collective:
    return Collective("broadcast_object", f"root={root}", broadcast(place, root))


def _all_gather_object(place: Place) -> Collective:
    return Collective("all_gather_object", "", all_gather_list(place))


def _decode_or_refuse(data: Any) -> Any:
    try:
        return serialization.decode(data)
    except RecursionError:
        raise ProtocolError("it is nested too deeply") from None


def _broadcast_result(scope: Scope, root: int, type: Any, transfer: Transfer) -> Any:
    data = transfer.operation.take(SIZED + transfer.communicator.size)
    if not memoryview(data):
        note = note_from(scope, transfer.note, transfer.operation, root)
        name, _, problem = note.partition(" ")
        error = _RootTypeError if name == "TypeError" else _RootValueError
        raise error(f"rank {root} refused its object: {problem}\nThe group is healthy.")
    return decoded(scope, root, data, type)


def _gather_result(scope: Scope, type: Any, transfer: Transfer) -> list[Any]:
    size, take = transfer.communicator.size, transfer.operation.take
    return [decoded(scope, rank, take(SIZED + size + rank), type) for rank in range(size)]
