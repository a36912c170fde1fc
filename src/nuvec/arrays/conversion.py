"""From an object to the values that MessagePack holds, with nothing lost on the way.

msgspec converts most of this by itself, but it merges keys that become equal, stops at 64 bits,
and has no limit but the stack's.
"""

import copy
import datetime
import enum
import gc
import math
from collections.abc import Iterable
from operator import length_hint
from typing import Any

import msgspec
import numpy as np

from nuvec import arrays
from nuvec.arrays import records
from nuvec.wire.frames import MAX_ARRAY

MAX_DEPTH = 256
MAX_VALUES = 1 << 28

_NUMBERS = frozenset((type(None), bool, int, float, complex))
_CONTAINERS = frozenset((list, tuple, dict))
_PLAIN = _NUMBERS | _CONTAINERS | {str, bytes}
_TIMES = (datetime.datetime, datetime.time)
_LEAST_INT, _MOST_INT = -(1 << 63), (1 << 64) - 1

_QUICK_DEPTH = 32  # how far `is_plain` looks
_FEW, _MANY = 32, 1 << 19  # items in one level of an object

_LARGE = 256  # bytes, from which the conversion of a value is kept for its next appearance


class BigInt(int):
    """An integer of more than 64 bits. msgspec passes a subclass to the encoder's hook."""


class Boxed:
    """For the encoder's hook: an array, an extension of the caller's, or a time with `fold`."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


def is_plain(obj: object) -> bool:
    """Whether a quick look shows that it needs no conversion, unless for an integer's size."""
    level: list[Any] = [obj]
    budget = MAX_VALUES  # for the containers' items and the strings' characters
    for _ in range(_QUICK_DEPTH):
        below: list[Any] = []
        if len(level) > _FEW:
            below, budget = _below(level, budget)
            level = []
        for value in level:
            if (kind := type(value)) in _NUMBERS:
                continue
            if kind not in _PLAIN or (budget := budget - len(value)) < 0:
                return False
            if kind in _CONTAINERS:
                below += value
                if kind is dict:
                    below += value.values()
        if budget < 0 or not below:
            return budget >= 0
        level = below
    return False


def _below(level: list[Any], budget: int) -> tuple[list[Any], int]:
    """A turn of `is_plain` with every loop in C. The budget comes back negative if it gives up."""
    if not (kinds := set(map(type, level))) <= _PLAIN:
        return [], -1
    budget -= 0 if kinds <= _NUMBERS else sum(map(length_hint, level))
    if budget < 0 or kinds.isdisjoint(_CONTAINERS):
        return [], budget
    if len(kinds) > 1:
        level = [value for value in level if type(value) in _CONTAINERS]
    # A container that appears twice is walked twice, which can multiply the work at each level.
    items = sum(map(len, level))
    if items > _MANY and items > 2 * sum(map(len, {id(each): each for each in level}.values())):
        return [], -1
    # `get_referents` gives all that they hold, except perhaps keys that are strings.
    dicts = level if kinds == {dict} else [value for value in level if type(value) is dict]
    keys = set().union(*dicts)
    longest = max((len(key) for key in keys if type(key) is str), default=0)
    return gc.get_referents(*level), budget - items * (longest // 16)


def convert(obj: object, subject: str) -> tuple[Any, int]:
    """`obj` as the encoder takes it, and about how many bytes its strings and arrays have.

    `subject` names it in a `TypeError` or a `ValueError`.
    """
    # A `Raw` is decoded, and many may show one buffer, so at first only their bytes are counted.
    converter = _Converter(subject, opens_raw=False)
    converted = converter.value(obj, 0)
    if converter.has_raw:
        converted = (converter := _Converter(subject, opens_raw=True)).value(obj, 0)
    return converted, converter.size


class _Converter:
    def __init__(self, subject: str, opens_raw: bool) -> None:
        self._subject, self._opens_raw, self.has_raw = subject, opens_raw, False
        self._values = self.size = self._deepest = 0
        self._is_in_model = False
        self._open: set[int] = set()  # the ids of the containers that the walk is inside
        # By id: a container or a large value, its conversion, and its values, bytes and depth. With
        # these, parts that are shared take no time, however large they make the object.
        self._done: dict[int, tuple[object, Any, int, int, int]] = {}

    def value(self, value: Any, depth: int) -> Any:
        """It takes one frame of the stack for each level, so it has loops and no comprehensions."""
        kind = type(value)
        if kind is bytes or (kind is str and value.isascii()):
            self.size += len(value)
            return value
        if kind is str and len(value) < _LARGE:
            self.size += len(value.encode())
            return value
        if kind in _NUMBERS and (kind is not int or _LEAST_INT <= value <= _MOST_INT):
            return value
        if known := self._done.get(id(value)):
            self._count(known[2], known[3], depth + known[4])
            return known[1]
        parts = value if kind in _CONTAINERS else records.parts_of(value)
        if parts is None:
            return self._single(value, depth)
        if kind not in _CONTAINERS:
            self._refuse_lost_attribute(value, parts)
        if id(value) in self._open:
            raise ValueError(f"cannot send {self._subject}: a {kind.__name__} contains itself")

        values, size, deepest, self._deepest = self._values, self.size, self._deepest, 0
        self._open.add(id(value))
        self._count(len(parts), 0, depth + 1)
        items = parts.values() if isinstance(parts, dict) else parts
        result: Any = items
        is_struct = kind not in _CONTAINERS and isinstance(value, msgspec.Struct)
        if not _are_small_numbers(items):
            result = []
            for item in items:
                is_unset = item is msgspec.UNSET and is_struct and not _is_array_like(value)
                result.append(item if is_unset else self.value(item, depth + 1))
        if isinstance(parts, dict):
            result = dict(zip(self._keys(parts, depth + 1), result, strict=True))
        if is_struct:
            self.size += sum(map(len, value.__struct_encode_fields__))
            result = _with_fields(value, result)
        self._open.remove(id(value))
        height = self._deepest - depth
        self._done[id(value)] = value, result, self._values - values, self.size - size, height
        self._count(0, 0, deepest)
        return result

    def _keys(self, keys: Iterable[Any], depth: int) -> Iterable[Any]:
        if {str}.issuperset(map(type, keys)) and all(map(str.isascii, keys)):
            self.size += sum(map(len, keys))
            return keys
        given: dict[Any, Any] = {}  # by what arrives
        for key in keys:
            arriving = self._hashable(self.value(key, depth), key)
            if (first := given.setdefault(arriving, key)) is not key:
                raise TypeError(
                    f"cannot send {self._subject}: the keys {first!r} and {key!r} would both "
                    f"arrive as {arriving!r}, so one entry would be lost"
                )
        return given

    def _hashable(self, converted: Any, key: object) -> Any:
        if isinstance(converted, list | tuple):
            return tuple(self._hashable(item, key) for item in converted)
        if isinstance(converted, Boxed) and isinstance(converted.value, _TIMES):
            return converted
        if isinstance(converted, dict | msgspec.Struct | Boxed):
            if _is_array_like(converted):
                return self._hashable(self.value(msgspec.to_builtins(converted), 0), key)
            raise ValueError(
                f"cannot send {self._subject}, since it would not decode: "
                f"a {type(key).__name__} is the key of a dict"
            )
        return converted

    def _single(self, value: Any, depth: int) -> Any:
        """A value that is no container, though an enum or a `Raw` may stand for one."""
        values, size, deepest, self._deepest = self._values, self.size, self._deepest, depth
        result = self._other(value, depth)
        if self.size - size >= _LARGE or self._values > values:
            counts = self._values - values, self.size - size, self._deepest - depth
            self._done[id(value)] = value, result, *counts
        self._count(0, 0, deepest)
        return result

    def _other(self, value: Any, depth: int) -> Any:
        if (kind := type(value)) is str:
            self.size += len(value.encode())
            return value
        if kind is int:
            self.size += value.bit_length() // 8
            return BigInt(value)
        if kind is bytearray or (kind is memoryview and value.c_contiguous):
            self.size += memoryview(value).nbytes
            return value
        if isinstance(value, enum.Enum):
            return self.value(value.value, depth)
        if records.is_model(kind):
            was_in_model, self._is_in_model = self._is_in_model, True
            result = self.value(value.model_dump(round_trip=True, by_alias=False), depth)
            self._is_in_model = was_in_model
            return result
        if isinstance(value, msgspec.Raw):
            if self._opens_raw:
                return self.value(self._round_trip(value), depth)
            self.has_raw = True
            self.size += len(value)
            return value
        if isinstance(value, msgspec.msgpack.Ext):
            self.size += memoryview(value.data).nbytes
            return Boxed(value)
        if isinstance(value, datetime.time) and value.tzinfo:
            offset = value.utcoffset()
            if offset is None or offset % datetime.timedelta(minutes=1):
                raise TypeError(
                    f"cannot send {self._subject}: {value!r} would lose its time zone, which is no "
                    "fixed number of minutes. Pass a datetime."
                )
        # `datetime.now()` sets it in the hour that repeats, so a refusal would strike once a year.
        if kind in _TIMES and value.fold and not value.tzinfo:
            return Boxed(value)
        if isinstance(value, np.generic):
            if value.dtype.kind in "mM":
                raise TypeError(
                    f"cannot send {self._subject}: a NumPy {value.dtype} would lose its unit. "
                    "Pass str(value), or a datetime or a timedelta."
                )
            if type(item := value.item()) in (bool, int, float, str, bytes):
                return self.value(item, depth)
        if arrays.is_array(value):
            if arrays.is_on_device(value):
                raise TypeError(
                    f"cannot send {self._subject}: an array in it is on a device, and would arrive "
                    "on the host. Copy it there, or send it as an array or in a tree."
                )
            dtype, shape, _ = arrays.like(value)
            if kind is not np.ndarray and isinstance(value, np.ndarray):
                self._refuse_lost_attribute(value, None)
            self.size += math.prod(shape) * dtype.itemsize
            return Boxed(value)
        arriving = self._round_trip(value)
        self.size += length_hint(arriving)
        return arriving

    def _refuse_lost_attribute(self, value: object, parts: Any) -> None:
        if name := records.lost_attribute(value, parts):
            raise TypeError(
                f"cannot send {self._subject}: a {type(value).__name__} would lose its attribute "
                f"{name!r}. Make that a field of a dataclass, or pass plain data."
            )

    def _round_trip(self, value: object) -> Any:
        """What msgspec makes of a date, a UUID, a Decimal and the like."""
        try:
            return msgspec.msgpack.decode(msgspec.msgpack.encode(value))
        except TypeError:
            if self._is_in_model and (text := records.text_in_model(value)) is not None:
                return text
            name = type(value).__name__
            raise TypeError(
                f"cannot send a {name}: {self._subject} cannot hold a {name}. Use arrays, None, "
                "bools, numbers, strings, bytes, lists, dicts, dataclasses and Pydantic models."
            ) from None
        except (msgspec.MsgspecError, BufferError, OverflowError) as error:
            raise ValueError(f"cannot send {self._subject}: {error}") from None

    def _count(self, values: int, size: int, depth: int) -> None:
        self._values += values
        self.size += size
        if depth > self._deepest:
            self._deepest = depth
        if depth > MAX_DEPTH:
            limit = f"{MAX_DEPTH} levels of nesting"
        elif self._values > MAX_VALUES:
            limit = f"{MAX_VALUES:,} values"
        elif self.size > MAX_ARRAY:
            limit = "256 GiB"
        else:
            return
        raise ValueError(f"cannot send {self._subject}: it is over the limit of {limit}")


def _is_array_like(value: object) -> bool:
    return isinstance(value, msgspec.Struct) and value.__struct_config__.array_like


def _with_fields(struct: msgspec.Struct, fields: list[Any]) -> msgspec.Struct:
    """A copy with converted fields, so that msgspec still applies the class's names and tag."""
    result = copy.copy(struct)
    names, defaults = struct.__struct_fields__, struct.__struct_defaults__
    omitted = dict(zip(reversed(names), reversed(defaults), strict=False))
    for name, field in zip(names, fields, strict=True):
        value = getattr(struct, name)
        # msgspec also omits an empty list, set or dict whose default is a factory of one.
        is_empty = type(value) in (list, set, dict) and not value
        is_default = name in omitted and (is_empty or value is omitted[name])
        if not (is_default and struct.__struct_config__.omit_defaults):
            msgspec.structs.force_setattr(result, name, field)
    return result


def _are_small_numbers(items: Any) -> bool:
    """Spares a long list of tokens or scores the walk."""
    if len(items) < 16:
        return False
    kinds = set(map(type, items))
    if kinds == {int}:
        return bool(min(items) >= _LEAST_INT and max(items) <= _MOST_INT)
    return int not in kinds and kinds <= _NUMBERS
