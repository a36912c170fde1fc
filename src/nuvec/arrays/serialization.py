"""Objects to bytes and back. Nothing is pickled, and no length that a peer gives is trusted.

An object with no array is one MessagePack value, its *body*. One with arrays is

    0xC1 | the body's length, in 8 bytes | the body | each array, from a multiple of 16 on

In a body, extension 78 holds one letter and then: for `i`, an integer in little-endian two's
complement; for `c`, a complex number as two little-endian doubles; for `a`, the library and
description of the next array, as `torch float32[2, 3]`; for `d` and `t`, a naive `datetime` or
`time` whose `fold` is 1, in ISO 8601; and for `x` and `y`, the data of an extension 78 or -1 that
the caller had in the object.
"""

import datetime
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import numpy as np
from msgspec.msgpack import Ext

from nuvec import arrays
from nuvec.arrays import Input, conversion, packing, records
from nuvec.arrays.dtypes import NDArray
from nuvec.wire import calls
from nuvec.wire.frames import MAX_ARRAY, ProtocolError

_EXTENSION = 78
_ESCAPED = {b"x": _EXTENSION, b"y": -1}  # msgspec would round -1 to a `datetime`.
_FOLDED: dict[bytes, Any] = {b"d": datetime.datetime, b"t": datetime.time}
_LETTERS = {meaning: letter for letter, meaning in (_ESCAPED | _FOLDED).items()}
_HAS_ARRAYS = 0xC1  # the one byte that starts no MessagePack value
_HEAD = struct.Struct("<BQ")
_COMPLEX = struct.Struct("<dd")
_ALIGNMENT = 16
# Out of memory, msgspec's `encode` crashes. `encode_into` raises `MemoryError`, but costs a copy.
_VAST = 1 << 30


def encode(obj: object) -> bytes | NDArray | Input:
    """The bytes to send, or an `Input` that will make them. `TypeError` or `ValueError` if none."""
    body, found = encode_body(obj, "this object")
    if not found:
        return body
    head = np.frombuffer(_HEAD.pack(_HAS_ARRAYS, len(body)) + body, np.uint8)
    pieces = [head, *(packing.piece_of(each, arrays.alias_of(each)) for each in found)]
    offsets, end = [], 0
    for piece in pieces:
        offsets.append(_aligned(end))
        end = offsets[-1] + piece.nbytes
    if end > MAX_ARRAY:
        raise ValueError("cannot send this object: it is over the limit of 256 GiB")
    return packing.placed(pieces, offsets, end, partial(np.zeros, end, np.uint8))


def encode_body(obj: object, subject: str) -> tuple[bytes, list[Any]]:
    """An object's body, and its arrays in order. `subject` names it in an error."""
    found: list[Any] = []
    try:
        if conversion.is_plain(obj):
            try:
                return _encode_plain(obj), found
            except OverflowError:  # It has an integer of more than 64 bits.
                pass
        converted, size = conversion.convert(obj, subject)
        hook = partial(_to_extension, found)
        if size < _VAST:
            return msgspec.msgpack.encode(converted, enc_hook=hook), found
        msgspec.msgpack.Encoder(enc_hook=hook).encode_into(converted, body := bytearray())
        return bytes(body), found
    except (RecursionError, msgspec.EncodeError) as error:
        raise ValueError(f"cannot send {subject}: {error}") from None


def decode(data: Any) -> Any:
    """The inverse of `encode`. Its arrays lie in `data`.

    Raises `ProtocolError`, or `RecursionError` if the object is too deep for this thread's stack.
    """
    memory = memoryview(data)
    if not memory or memory[0] != _HAS_ARRAYS:
        return decode_body(memory)
    if len(memory) < _HEAD.size or (end := _HEAD.size + _HEAD.unpack_from(memory)[1]) > len(memory):
        raise ProtocolError("its body is cut short")

    def next_array(text: str) -> Any:
        nonlocal end
        library, _, description = text.partition(" ")
        dtype, shape, size = calls.read_description(description)
        start = _aligned(end)
        if (end := start + size) > len(memory):
            raise ProtocolError(f"too few bytes for {description}")
        return arrays.as_kind_named(library, np.ndarray(shape, dtype, data, start))

    obj = decode_body(memory[_HEAD.size : end], next_array)
    if end != len(memory):
        raise ProtocolError("it has bytes that belong to no array")
    return obj


def decode_body(body: Any, next_array: Callable[[str], Any] | None = None) -> Any:
    """The inverse of `encode_body`. `next_array` is given each one's library and description."""
    decoder = _without_arrays
    if next_array:
        decoder = msgspec.msgpack.Decoder(ext_hook=partial(_from_extension, next_array))
    try:
        return decoder.decode(body)
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError, struct.error) as error:
        raise ProtocolError(str(error)) from None


def check_type(type: Any) -> None:
    """`TypeError` unless `to_type` can take it."""
    try:
        msgspec.msgpack.Decoder(type)
    except (TypeError, NameError) as error:
        raise TypeError(f"type={type!r} is not one that msgspec can decode to: {error}") from None


def to_type(obj: Any, type: Any) -> Any:
    """A decoded object as `type`. Raises `msgspec.ValidationError`."""
    # Without `builtin_types`, a string would be taken for bytes in base 64.
    kept = bytes, bytearray, memoryview
    return msgspec.convert(obj, type, builtin_types=kept, dec_hook=_to_model)


def _to_model(kind: Any, obj: Any) -> Any:
    """msgspec checks the class of whatever else it does not know, such as an array."""
    if not records.is_model(kind):
        return obj
    return kind.model_validate(obj, strict=False, by_alias=False, by_name=True)


def _to_extension(found: list[Any], value: complex | conversion.Boxed) -> Ext:
    if isinstance(value, int):
        digits = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
        return Ext(_EXTENSION, b"i" + digits)
    if not isinstance(value, conversion.Boxed):
        return Ext(_EXTENSION, b"c" + _COMPLEX.pack(value.real, value.imag))
    if isinstance(inner := value.value, Ext):
        letter = _LETTERS.get(inner.code)
        return Ext(_EXTENSION, letter + bytes(inner.data)) if letter else inner
    if letter := _LETTERS.get(type(inner)):
        return Ext(_EXTENSION, letter + inner.isoformat().encode())
    dtype, shape, kind = arrays.like(inner)
    found.append(inner)
    return Ext(_EXTENSION, f"a{kind.name} {calls.describe(dtype, shape)}".encode())


def _from_extension(next_array: Callable[[str], Any], code: int, data: memoryview) -> Any:
    whole = bytes(data)  # With msgspec 0.19, a slice of `data` runs on past its end.
    if code != _EXTENSION:
        return Ext(code, whole)
    letter, rest = whole[:1], whole[1:]
    if letter == b"i":
        return int.from_bytes(rest, "little", signed=True)
    if letter == b"c":
        return complex(*_COMPLEX.unpack(rest))
    if letter == b"a":
        return next_array(rest.decode("ascii"))
    if letter in _ESCAPED:
        return Ext(_ESCAPED[letter], rest)
    if letter in _FOLDED:
        return _FOLDED[letter].fromisoformat(rest.decode("ascii")).replace(fold=1)
    raise ProtocolError("an extension of an unknown kind")


def _no_array(text: str) -> Any:
    raise ProtocolError("it names an array, and has none")


def _aligned(offset: int) -> int:
    return offset + -offset % _ALIGNMENT


_encode_plain = msgspec.msgpack.Encoder(enc_hook=partial(_to_extension, [])).encode
_without_arrays = msgspec.msgpack.Decoder(ext_hook=partial(_from_extension, _no_array))
