"""What is inside a container or a record, and what it has beside that, which would not arrive."""

import contextlib
import dataclasses
import enum
import functools
import sys
from collections import OrderedDict
from types import MemberDescriptorType
from typing import Any

import msgspec
import numpy as np

_CONTAINERS = (dict, list, tuple, set, frozenset)
_HOOKS = ("__post_init__", "__attrs_post_init__")


def parts_of(value: Any) -> dict[Any, Any] | list[Any] | None:
    """The entries or items of a container or a record. `None` for anything else."""
    if isinstance(value, dict):
        # `items` may hide some of what a subclass holds, unless that keeps its items elsewhere.
        asks = isinstance(value, OrderedDict) or len(value) != dict.__len__(value)
        return dict(value.items() if asks else dict.items(value))
    if isinstance(value, _CONTAINERS):
        return list(value)
    if isinstance(value, msgspec.Struct):
        return list(msgspec.structs.astuple(value))
    kind: type = type(value)
    if (names := _fields_of(kind)) is None or isinstance(value, enum.Enum):
        return None
    fields = {name: getattr(value, name, msgspec.UNSET) for name in names}
    return {name: field for name, field in fields.items() if field is not msgspec.UNSET}


def is_model(kind: Any) -> bool:
    """Whether it is a model of Pydantic's. Whoever has one has imported that."""
    base = getattr(sys.modules.get("pydantic.main"), "BaseModel", None)
    return isinstance(base, type) and isinstance(kind, type) and issubclass(kind, base)


def text_in_model(value: Any) -> str | None:
    """The string that Pydantic makes of a path, a URL and the like. A secret's would be stars."""
    if hasattr(value, "get_secret_value"):
        return None
    text = sys.modules["pydantic_core"].to_jsonable_python(value, fallback=lambda _: None)
    return text if type(text) is str else None


def lost_attribute(value: Any, parts: dict[Any, Any] | list[Any] | None) -> str | None:
    """An attribute of a container, a record or a NumPy array that `parts` does not cover."""
    kind: type = type(value)
    attributes = _attributes(value, kind)
    if not attributes or isinstance(value, enum.Enum):
        return None
    if isinstance(value, _CONTAINERS):
        # Private ones are how such a class works, and many mirror their items as attributes.
        items = set(map(id, parts.values() if isinstance(parts, dict) else parts or ()))
        names = [
            name
            for name, each in attributes.items()
            if not (name.startswith("_") or each is None or callable(each) or id(each) in items)
        ]
    elif isinstance(value, np.ndarray):
        names = [] if kind.__module__.partition(".")[0] == "numpy" else list(attributes)
    elif any(hasattr(kind, hook) for hook in _HOOKS):
        return None  # `type=` runs it again, and it makes them.
    else:
        names = list(attributes)
    for name in names:
        is_cache = isinstance(getattr(kind, name, None), functools.cached_property)
        if not (is_cache or name.startswith(("__", "_attrs_"))):
            return name
    return None


@functools.lru_cache(maxsize=256)
def _fields_of(kind: Any) -> tuple[str, ...] | None:
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    if hasattr(kind, "__attrs_attrs__"):
        return tuple(field.name for field in kind.__attrs_attrs__)
    return kind.__struct_fields__ if issubclass(kind, msgspec.Struct) else None


def _attributes(value: Any, kind: type) -> dict[str, Any]:
    """Those that are not the fields of a record."""
    own, found = getattr(value, "__dict__", None), {}
    if own and own is not value:
        fields = () if isinstance(value, _CONTAINERS) else _fields_of(kind) or ()
        if tuple(own) != fields:
            found = {k: each for k, each in own.items() if isinstance(k, str) and k not in fields}
    for name, slot in _slots_of(kind):
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(value)
    return found


@functools.lru_cache(maxsize=256)
def _slots_of(kind: type) -> list[tuple[str, Any]]:
    """Those that are no fields. A class of attrs also keeps each cached property in a slot."""
    fields = _fields_of(kind) or ()
    return [
        (name, slot)
        for base in kind.__mro__
        if "__slots__" in vars(base) and "__attrs_attrs__" not in vars(base)
        for name, slot in vars(base).items()
        if isinstance(slot, MemberDescriptorType) and name not in fields
    ]
