"""Sends and receives, from their arguments to their results."""

from collections.abc import Callable
from functools import partial
from typing import Any

from nuvec import arrays
from nuvec.api import arguments, objects, results
from nuvec.api.collectives import described, kind_like
from nuvec.api.scope import Scope
from nuvec.api.staging import staged
from nuvec.arrays import NUMPY, Kind
from nuvec.arrays.devices import OnDevice
from nuvec.arrays.dtypes import DType
from nuvec.protocol.calls.matching import ANYTHING
from nuvec.runtime.operations import Reception, RefusingReception, Source, Transfer
from nuvec.runtime.own_messages import OwnSend
from nuvec.runtime.waiting.any_reception import AnyReception
from nuvec.runtime.waiting.call import Waitable
from nuvec.wire import calls

_OBJECT = calls.OBJECT.encode()


def send(scope: Scope, x: object, dst: object, tag: object, timeout: object) -> Waitable[None]:
    try:
        source, _, _, size, description = described(x)
    except OnDevice:
        return staged(send, scope, x, dst, tag, timeout)
    return _send(scope, "send", source, size, description, dst, tag, timeout)


def send_object(
    scope: Scope, obj: object, dst: object, tag: object, timeout: object
) -> Waitable[None]:
    source, size = objects.encoded(obj)
    return _send(scope, "send_object", source, size, _OBJECT, dst, tag, timeout)


def recv(
    scope: Scope,
    like: tuple[DType, tuple[int, ...], Kind],
    src: object,
    tag: object,
    timeout: object,
) -> Waitable[Any]:
    dtype, shape, kind = like
    return _receive_array(scope, src, calls.describe(dtype, shape), kind, tag, timeout)


def recv_like(scope: Scope, x: object, src: object, tag: object, timeout: object) -> Waitable[Any]:
    try:
        dtype, shape, kind = arrays.like(x)
    except OnDevice:
        return staged(recv_like, scope, x, src, tag, timeout)
    return _receive_array(scope, src, calls.describe(dtype, shape), kind, tag, timeout)


def recv_array(
    scope: Scope, src: object, like: object, tag: object, timeout: object
) -> Waitable[Any]:
    try:
        kind = kind_like(like)
    except OnDevice:
        return staged(recv_array, scope, src, like, tag, timeout)
    return _receive_array(scope, src, None, kind, tag, timeout)


def recv_into(
    scope: Scope, out: object, src: object, tag: object, timeout: object
) -> Waitable[Any]:
    """The message is copied into `out` once it is whole, so a cancel can leave it to the next."""
    try:
        dtype, shape, _ = arrays.like(out)
    except OnDevice:
        return staged(recv_into, scope, out, src, tag, timeout)
    alias = arrays.take_out(out, dtype, shape)
    peer, expected = arguments.rank(scope, "src", src), calls.describe(dtype, shape)
    read = partial(results.array, scope, peer)
    started = _receive(scope, "recv", expected, read, peer, tag, timeout)
    if isinstance(started, Reception):
        started.then, started.fills_out = partial(results.copy_in_turns, alias, out), True
    return started


def recv_any(scope: Scope, like: object, tag: object, timeout: object) -> Waitable[Any]:
    try:
        kind, group = kind_like(like), scope.communicator
    except OnDevice:
        return staged(recv_any, scope, like, tag, timeout)

    def make_receive(peer: int) -> Reception:
        plan = scope.plans.for_receive("recv_any", peer, None)
        return _reception_for(kind)(plan, peer, ANYTHING, partial(_anything, scope, peer, kind))

    def enqueue(receive: Reception) -> Waitable[Any]:
        return scope.enqueue(receive, tag, timeout)

    return AnyReception(scope.session, group, make_receive, enqueue)


def recv_object(
    scope: Scope, src: object, type: Any, tag: object, timeout: object
) -> Waitable[Any]:
    peer = arguments.rank(scope, "src", src)
    make_result = partial(_object, scope, peer, objects.checked_type(type))
    kind = Reception if type is Any else RefusingReception
    return _receive(scope, "recv_object", calls.OBJECT, make_result, peer, tag, timeout, kind)


def _send(
    scope: Scope,
    name: str,
    source: Source,
    size: int,
    description: bytes,
    dst: object,
    tag: object,
    timeout: object,
) -> Waitable[None]:
    peer = arguments.rank(scope, "dst", dst)
    kind = OwnSend if peer == scope.communicator.rank else Transfer
    plan = scope.plans.for_send(name, peer, description)
    return scope.enqueue(kind(plan, source, None, size, None, b"", peer), tag, timeout)


def _receive_array(
    scope: Scope, src: object, expected: str | None, kind: Kind, tag: object, timeout: object
) -> Waitable[Any]:
    peer = arguments.rank(scope, "src", src)
    read, reception = partial(_array, scope, peer, kind), _reception_for(kind)
    return _receive(scope, "recv", expected, read, peer, tag, timeout, reception)


def _reception_for(kind: Kind) -> type[Reception]:
    """Only NumPy has every dtype that may come."""
    return Reception if kind is NUMPY else RefusingReception


def _receive(
    scope: Scope,
    name: str,
    expected: str | None,
    make_result: Callable[[str, Any], Any],
    peer: int,
    tag: object,
    timeout: object,
    kind: type[Reception] = Reception,
) -> Waitable[Any]:
    receive = kind(scope.plans.for_receive(name, peer, expected), peer, expected, make_result)
    return scope.enqueue(receive, tag, timeout)


def _anything(scope: Scope, peer: int, kind: Kind, description: str, data: Any) -> tuple[int, Any]:
    if description == calls.OBJECT:
        return peer, _object(scope, peer, Any, description, data)
    return peer, _array(scope, peer, kind, description, data)


def _array(scope: Scope, peer: int, kind: Kind, description: str, data: Any) -> Any:
    return kind.wrap(results.array(scope, peer, description, data))


def _object(scope: Scope, peer: int, type: Any, description: str, data: Any) -> Any:
    return objects.decoded(scope, peer, data, type, ", and the message is still there")
