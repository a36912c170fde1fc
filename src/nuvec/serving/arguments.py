"""A request's arguments: the body of an object, whose arrays follow once the request runs."""

from dataclasses import dataclass
from typing import Any

from nuvec import Group, arrays
from nuvec.api.internal import may_block
from nuvec.arrays import serialization


@dataclass(frozen=True)
class Arguments:
    data: bytes
    libraries: list[str]  # one per array
    arrays: list[Any] | None = None  # on rank 0


def pack(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """Raises `TypeError` or `ValueError` for what cannot be sent."""
    data, found = serialization.encode_body((args, kwargs), "a request's arguments")
    return Arguments(data, [arrays.like(each)[2].name for each in found], found)


@may_block
async def unpack(arguments: Arguments, view: Group) -> tuple[list[Any], dict[str, Any]]:
    """Broadcast the arrays, and give every rank an equal copy of everything, rank 0 too."""
    copies = []
    for index, library in enumerate(arguments.libraries):
        if arguments.arrays:
            copies.append(await view.broadcast(arguments.arrays[index]))
        else:
            copies.append(arrays.kind_named(library).wrap(await view.broadcast(None)))
    remaining = iter(copies)
    next_array = (lambda _: next(remaining)) if copies else None
    args, kwargs = serialization.decode_body(arguments.data, next_array)
    return args, kwargs
