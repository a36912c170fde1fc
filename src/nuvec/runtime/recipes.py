"""What the native engine needs to make a call like an earlier one alone; see fast_path.py."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from nuvec.arrays.dtypes import NDArray
from nuvec.config import thresholds
from nuvec.engines.base import UNLIMITED, Operation
from nuvec.protocol.calls.matching import Message
from nuvec.protocol.calls.requests import ALL
from nuvec.runtime.operations import CachedPlan, Reception, Transfer

Read: TypeAlias = Callable[[str, Any], Any]  # makes an array of a description and its bytes

_MOST_RECIPES = 512
_MOST_PEERS = 8  # for messages, since each opening of the fast path looks at them all


class Role(enum.IntEnum):
    COLLECTIVE = 0
    SEND = 1
    RECEIVE = 2


@dataclass(frozen=True, slots=True)
class Ordinary:
    """What it takes to make the ordinary call."""

    plan: CachedPlan
    peer: int
    timeout: float
    make_result: Callable[..., Any] | None  # takes `out` first, if the call has one


class Recipe(NamedTuple):
    """In the order in which src/native/python/fast_call.c reads it."""

    ordinary: Ordinary
    role: Role
    compiled: Any
    topic: bytes
    call: bytes
    note: bytes  # for a receive, the description that it expects, if any
    eager_limit: int
    size: int
    reads_x: bool = False
    fills_out: bool = False
    allocate: Callable[[], NDArray] | None = None  # makes the target
    root: int = 0  # whose note describes the result
    notes: int = 0  # how many ranks' notes must agree with that
    data: int = 0  # which buffer from SIZED on `read` is given
    read: Read | None = None
    collect: Callable[[Operation], Any] | None = None  # makes a result of several arrays
    put_back: Callable[[int, str, Any], None] | None = None  # takes a serial, and what `read` does


def for_transfer(
    transfer: Transfer,
    allocate: Callable[[], NDArray] | None = None,
    make_result: Callable[..., Any] | None = None,
    root: int | None = None,
    read: Read | None = None,
) -> Recipe:
    """The recipe of a call that has just started. A broadcast has a `root`."""
    plan, size = transfer.signature, transfer.communicator.size
    is_send = transfer.peer != ALL
    return Recipe(
        Ordinary(plan, transfer.peer, transfer.timeout, make_result),
        Role.SEND if is_send else Role.COLLECTIVE,
        plan.compiled,
        transfer.topic,
        plan.call,
        transfer.note,
        UNLIMITED if is_send else thresholds.EAGER_BYTES,
        transfer.size,
        reads_x=transfer.source is not None,
        fills_out=transfer.fills_out,
        allocate=allocate,
        root=root or 0,
        notes=0 if root is None else size,
        data=size,
        read=read,
    )


def for_reception(receive: Reception, read: Read) -> Recipe:
    plan, expected = receive.signature, (receive.expected or "").encode()
    ordinary = Ordinary(plan, receive.peer, receive.timeout, read)
    start = plan.compiled, receive.topic, b"", expected, UNLIMITED
    owner, communicator, sender = receive.owner, receive.communicator, receive.peer

    def put_back(serial: int, description: str, data: Any) -> None:
        message = Message(0, serial, description, memoryview(data).nbytes, data)
        owner.put_back(communicator, sender, message)

    return Recipe(ordinary, Role.RECEIVE, *start, size=0, read=read, put_back=put_back)


class Recipes:
    """One communicator's."""

    def __init__(self) -> None:
        self.by_key: dict[object, Recipe] = {}
        self.destinations: set[int] = set()
        self.sources: dict[int, bytes] = {}  # with the topic of each

    def add(self, key: object, recipe: Recipe) -> None:
        """Under the session's lock."""
        peer = recipe.ordinary.peer
        if len(self.by_key) >= _MOST_RECIPES:
            self.by_key.clear()
        if recipe.role is Role.SEND:
            if peer not in self.destinations and len(self.destinations) >= _MOST_PEERS:
                return
            self.destinations.add(peer)
        elif recipe.role is Role.RECEIVE:
            if peer not in self.sources and len(self.sources) >= _MOST_PEERS:
                return
            self.sources[peer] = recipe.topic
        self.by_key[key] = recipe
