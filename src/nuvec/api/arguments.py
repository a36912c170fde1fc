"""Checks of the arguments that several calls share. They raise before anything is sent."""

import operator
from collections.abc import Iterable
from typing import Any

from nuvec.api.scope import Scope


def integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    return operator.index(value)


def rank(scope: Scope, name: str, value: object) -> int:
    checked = value if type(value) is int else integer(name, value)
    size = scope.communicator.size
    if not 0 <= checked < size:
        raise ValueError(f"{name}={checked} is no rank of this group, which has {size}")
    return checked


def shape(value: object) -> tuple[int, ...]:
    lengths = value if isinstance(value, Iterable) else (value,)
    checked = tuple(integer("each length of a shape", length) for length in lengths)
    if any(length < 0 for length in checked):
        raise ValueError(f"shape {checked} has a negative length")
    return checked
