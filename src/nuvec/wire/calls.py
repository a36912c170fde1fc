"""The call that travels with an operation: a number, then the call as a person would read it.

    7  all_sum float32[2, 1024]

Ranks agree if these bytes are equal, and an error can show both sides as they are. The call of a
tree has its outline on a second line, which is not shown.
"""

import functools
import math
import re
import struct

from nuvec.arrays import dtypes
from nuvec.arrays.dtypes import DType
from nuvec.wire.frames import ProtocolError

NUMBER = struct.Struct("<Q")
OBJECT = "an object"  # in place of an array's description

_MAX_DIMENSIONS = 64
_ARRAY = re.compile(r"(\w+)\[((?:\d{1,19}(?:, \d{1,19})*)?)\]", re.ASCII)


def unpack(call: bytes) -> tuple[int, str]:
    number = int.from_bytes(call[: NUMBER.size], "little")
    return number, call[NUMBER.size :].decode("ascii", "replace")


def shown(text: bytes) -> str:
    return text.partition(b"\n")[0].decode("ascii", "replace")


@functools.lru_cache(maxsize=256)
def describe(dtype: DType, shape: tuple[int, ...]) -> str:
    return f"{dtypes.name_of(dtype)}{list(shape)}"


@functools.lru_cache(maxsize=256)
def read_description(text: str) -> tuple[DType, tuple[int, ...], int]:
    """The dtype, shape and byte count that a peer has described. Raises `ProtocolError`."""
    match = _ARRAY.fullmatch(text)
    if match is None:
        raise ProtocolError(f"{text[:80]!r} describes no array")
    shape = tuple(map(int, match[2].split(", "))) if match[2] else ()
    if len(shape) > _MAX_DIMENSIONS:
        raise ProtocolError(f"an array of {len(shape)} dimensions")
    try:
        dtype = dtypes.named(match[1])
    except ValueError as error:
        raise ProtocolError(str(error)) from None
    return dtype, shape, math.prod(shape) * dtype.itemsize
