"""What rank 0 hands to every rank: the body of an object, whose arrays follow once it is needed."""

from dataclasses import dataclass
from typing import Any

from nuvec import Group, arrays
from nuvec.api.internal import may_block
from nuvec.arrays import serialization


@dataclass(frozen=True, slots=True)
class Packed:
    data: bytes
    libraries: list[str]  # one per array
    arrays: list[Any] | None = None  # on rank 0


def pack(obj: object, subject: str) -> Packed:
    """Raises `TypeError` or `ValueError`, naming the `subject`, for what cannot be sent."""
    data, found = serialization.encode_body(obj, subject)
    return Packed(data, [arrays.like(each)[2].name for each in found], found)


@may_block
async def unpack(packed: Packed, view: Group) -> Any:
    """Broadcast the arrays, and give every rank an equal copy of everything, rank 0 too."""
    copies = []
    for index, library in enumerate(packed.libraries):
        if packed.arrays:
            copies.append(await view.broadcast(packed.arrays[index]))
        else:
            copies.append(arrays.as_kind_named(library, await view.broadcast(None)))
    remaining = iter(copies)
    return serialization.decode_body(packed.data, (lambda _: next(remaining)) if copies else None)
