"""`split`, from its arguments to the new group. `protocol/split.py` has its rules."""

import secrets
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, TypeVar

import numpy as np

from nuvec.api import activity, arguments, collectives
from nuvec.api.gathers import describe_all_gather
from nuvec.api.scope import Scope, Scoped
from nuvec.protocol.communicator import Communicator
from nuvec.runtime.operations import Transfer
from nuvec.runtime.splitting import start_split
from nuvec.runtime.waiting.call import Waitable

T = TypeVar("T", bound=Scoped)

_PROBLEM_BYTES = 1024  # the room for a rank to say why it could not make a link


def split(
    scope: Scope,
    color: object,
    key: object,
    tag: object,
    timeout: object,
    make_group: Callable[[Scope], T],
) -> Waitable[Any]:
    def wrapped(child: Communicator) -> Generator[Any, Any, T]:
        yield from ()
        activity.on_split(made := make_group(scope.for_child(child)))
        return made

    gather, confirm = collectives.prepared(scope, tag, _prepare, color, key)
    started = scope.enqueue(
        gather, tag, timeout, partial(start_split, scope.session, gather, confirm)
    )
    started.then = wrapped
    return started


def _prepare(scope: Scope, color: object, key: object) -> tuple[Transfer, Transfer]:
    values = [arguments.integer("color", color), arguments.integer("key", key)]
    if any(abs(value) >= 1 << 63 for value in values):
        raise ValueError("color and key must fit in 64 bits")
    if values[1] < 0:
        values[1] = scope.communicator.rank
    row = np.array([[*values, secrets.randbits(63)]], np.int64)
    problem = np.zeros((1, _PROBLEM_BYTES), np.uint8)
    return (
        collectives.prepare_same_shaped(scope, describe_all_gather, row, None, ("split",)),
        collectives.prepare_same_shaped(scope, describe_all_gather, problem, None, ("split",)),
    )
