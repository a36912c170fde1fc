"""Dicts, lists and tuples of arrays: taking one apart, and building one like it."""

import copy
import enum
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeAlias

import numpy as np

from nuvec import arrays
from nuvec.arrays import serialization
from nuvec.arrays.conversion import MAX_DEPTH

MAX_NODES = 1 << 20
CONTAINERS = (dict, list, tuple)
_SIMPLE_KEYS = frozenset((str, int, bytes))  # Like an enum's, equal ones of one class are alike.

# A tree's structure is its nodes, each before its children. A node is `None`, ARRAY, or for a
# container its class and length, and for a dict its keys and their classes, since 1 == True.
ARRAY = "array"
Node: TypeAlias = tuple[type, int, tuple[Any, ...], tuple[Any, ...]] | str | None


class Tree:
    """A snapshot of a tree, whose containers may change once the call has been made."""

    has_other_arrays = False  # than plain NumPy ones
    _uncounted = 1 << 14  # past so many nodes, all are counted before the walk goes on

    def __init__(self, root: object, name: str) -> None:
        """Raises `TypeError` or `ValueError`, in which the tree is called `name`."""
        self.nodes: list[Node] = []
        self.leaves: list[Any] = []  # the arrays
        self._prototypes: list[Any] = []  # one for each container of a subclass of dict or list
        self._keys: list[tuple[Any, ...]] = []  # of each dict that has one that is not simple
        self._name = name
        self._open: dict[int, Any] = {}  # by id, the containers that the walk is inside
        self._add(root)

    def key_forms(self) -> bytes:
        """Tells apart the keys that `nodes` does not, since (1,) == (1.0,)."""
        return serialization.encode_body(self._keys, "this tree")[0] if self._keys else b""

    def like(self, leaves: Iterable[Any]) -> Any:
        """A tree with the same containers, and these in place of its arrays. Works once."""
        nodes = iter(self.nodes)
        return _build(next(nodes), nodes, iter(leaves), iter(self._prototypes))

    def path_of(self, leaf: int) -> str:
        """Where an array is, as `['a'][0]`."""
        rest = iter(self.nodes)
        return next(islice(_paths(next(rest), rest, ""), leaf, None))

    def _add(self, container: Any) -> None:
        kind, nodes, leaves = type(container), self.nodes, self.leaves
        if id(container) in self._open:
            raise ValueError(
                f"{self._path_to(container)} is a {kind.__name__} that contains itself"
            )
        if len(self._open) == MAX_DEPTH:
            raise ValueError(f"{self._name} is over the limit of {MAX_DEPTH} levels of nesting")
        if len(nodes) + len(container) > self._uncounted:
            self._uncounted = MAX_NODES
            if _is_too_large(next(iter(self._open.values()), container)):
                limit = f"{MAX_NODES:,} leaves and containers"
                raise ValueError(f"{self._name} is over the limit of {limit}")
        self._open[id(container)] = container
        keys = tuple(container) if isinstance(container, dict) else ()
        classes = tuple(map(type, keys))
        if not _SIMPLE_KEYS.issuperset(classes) and not all(
            issubclass(each, enum.Enum) for each in set(classes) - _SIMPLE_KEYS
        ):
            self._keys.append(keys)
        nodes.append((kind, len(container), keys, classes))
        if kind not in CONTAINERS and not isinstance(container, tuple):
            self._prototypes.append(_writable_copy(container))
        for child in container.values() if keys else container:
            if type(child) is np.ndarray:
                nodes.append(ARRAY)
                leaves.append(child)
            elif child is None:
                nodes.append(None)
            elif isinstance(child, CONTAINERS):
                self._add(child)
            elif arrays.is_array(child):
                self.has_other_arrays = True
                nodes.append(ARRAY)
                leaves.append(child)
            else:
                raise TypeError(
                    f"{self._path_to(child)} is a {type(child).__name__}, but the leaves of a tree "
                    "are arrays or None. Convert numbers with np.asarray(x, dtype=...), so that "
                    "every rank has the same dtype."
                )
        del self._open[id(container)]

    def _path_to(self, child: object) -> str:
        path, chain = self._name, list(self._open.values())
        for parent, wanted in zip(chain, [*chain[1:], child], strict=True):
            items = parent.items() if isinstance(parent, dict) else enumerate(parent)
            path += f"[{next((key for key, item in items if item is wanted), '?')!r}]"
        return path


def build(nodes: Sequence[Node], leaves: Iterable[Any]) -> Any:
    rest = iter(nodes)
    return _build(next(rest), rest, iter(leaves), iter(()))


def _is_too_large(root: Any) -> bool:
    """Quick however often a container appears, since each level lists it once, with that number."""
    level, total = [(root, 1)], 1
    for _ in range(MAX_DEPTH):
        total += sum(len(container) * times for container, times in level)
        if total > MAX_NODES:
            return True
        below: dict[int, tuple[Any, int]] = {}
        for container, times in level:
            for child in container.values() if isinstance(container, dict) else container:
                if isinstance(child, CONTAINERS):
                    below[id(child)] = child, times + below.get(id(child), (child, 0))[1]
        level = list(below.values())
    return False


def _paths(node: Any, nodes: Iterator[Node], path: str) -> Iterator[str]:
    if node is ARRAY:
        yield path
    elif node:
        for key in node[2] or range(node[1]):
            yield from _paths(next(nodes), nodes, f"{path}[{key!r}]")


def _build(node: Any, nodes: Iterator[Node], leaves: Iterator[Any], spare: Iterator[Any]) -> Any:
    kind, length, keys, _ = node
    result = None if kind in CONTAINERS or issubclass(kind, tuple) else next(spare)
    items = []
    for child in islice(nodes, length):
        if child is ARRAY:
            items.append(next(leaves))
        else:
            items.append(child and _build(child, nodes, leaves, spare))
    if kind is list:
        return items
    if kind is dict:
        return dict(zip(keys, items))  # noqa: B905  `strict=` costs as much as the rest.
    if issubclass(kind, tuple):
        try:
            return tuple.__new__(kind, items)  # whatever its own constructor takes
        except TypeError:  # A class that is written in C, such as torch.return_types.max.
            return kind(items)
    if result is None:
        return kind(dict(zip(keys, items, strict=True)) if issubclass(kind, dict) else items)
    replaced = {}  # by the id of the old item, which is kept so that no other can take that id
    for key, item in zip(keys or range(length), items, strict=True):
        replaced[id(result[key])] = result[key], item
        result[key] = item
    # An attribute that mirrors an item would otherwise keep this rank's input.
    for name, value in list(getattr(result, "__dict__", {}).items()):
        if id(value) in replaced:
            vars(result)[name] = replaced[id(value)][1]
    return result


def _writable_copy(container: Any) -> Any:
    """It keeps a subclass's state, such as a default factory. `None` if the class is immutable."""
    try:
        result = copy.copy(container)
        if getattr(container, "__dict__", None) is container:
            result.__dict__ = result
        for key in islice(result if isinstance(result, dict) else range(len(result)), 1):
            result[key] = result[key]
    except Exception:  # Each such class has an error of its own.
        return None
    return None if result is container else result
