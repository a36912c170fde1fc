"""What the ranks must agree on about a tree, and where each of its leaves travels.

A tree's *manifest* is an object like the tree. In place of an array it has its description, or if
that array came before, the number of the leaf where it did. A list starts with `False`, and a tuple
with `True`. Leaves are numbered in the order of the tree itself, which may differ between ranks.
They travel in the *common order*, in which each dict's keys are sorted by their `repr`.
"""

import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from nuvec.arrays import outlines, serialization
from nuvec.arrays.conversion import MAX_DEPTH
from nuvec.arrays.dtypes import DType, NDArray
from nuvec.arrays.outlines import Entry, Path
from nuvec.arrays.trees import ARRAY, Node
from nuvec.config import thresholds
from nuvec.wire import calls
from nuvec.wire.frames import ProtocolError

Shape: TypeAlias = tuple[int, ...]

_CACHED = 16


@dataclass(slots=True)
class Part:
    """Leaves that travel as one array, each at an offset in bytes."""

    is_packed: bool = True  # if not, it is one large leaf
    leaves: list[int] = field(default_factory=list)
    dtypes: list[DType] = field(default_factory=list)
    shapes: list[Shape] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    size: int = 0

    def aliases(self, data: Any) -> Iterator[NDArray]:
        """The leaves, in their packed form."""
        return map(np.ndarray, self.shapes, self.dtypes, itertools.repeat(data), self.offsets)


class Layout:
    """Never changed once it is made, since it is cached."""

    def __init__(self, manifest: bytes) -> None:
        """Raises `ProtocolError`."""
        self.manifest = manifest
        self.nodes: list[Node] = []  # with plain containers, and keys as an object's would arrive
        # These five have an item per leaf.
        self.dtypes: list[DType] = []
        self.shapes: list[Shape] = []
        self.sizes: list[int] = []
        self.paths: list[Path] = []
        self.first: list[int] = []  # the leaf that travels in its place, if that is not itself
        found: list[tuple[Path, str, int]] = []
        root = serialization.decode_body(manifest)
        if not isinstance(root, dict | list):
            raise ProtocolError("a manifest that is no tree")
        self._read(root, (), found)
        found.sort()
        self.order = [leaf for _, _, leaf in found if leaf >= 0]  # the common one
        earliest: dict[int, int] = {}
        for leaf in self.order:
            earliest.setdefault(self.first[leaf], leaf)
        self.first = [earliest[each] for each in self.first]
        self.distinct = list(earliest.values())  # the leaves that travel, in the common order
        self.size = sum(self.sizes[leaf] for leaf in self.distinct)
        self.entries = [Entry(path, what, self._same_as(leaf)) for path, what, leaf in found]

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.blake2s(repr(self.entries).encode(), digest_size=12).hexdigest()

    @functools.cached_property
    def outline(self) -> bytes:
        return outlines.write(self.entries)

    @functools.cached_property
    def only_bucket(self) -> Part | None:
        """For a reduction: the bucket that has every leaf, if the outline is complete too."""
        is_one = len(self.parts) == 1 and self.parts[0].is_packed
        return self.parts[0] if is_one and outlines.is_complete(self.outline) else None

    @functools.cached_property
    def places_in_bucket(self) -> list[int]:
        """For each leaf, its place among those of the only bucket."""
        return list(map(self.parts[0].leaves.index, self.first))

    @functools.cached_property
    def parts(self) -> list[Part]:
        """For a reduction: each large leaf alone, and the small ones of each dtype in buckets."""
        parts: list[Part] = []
        buckets: dict[DType, Part] = {}
        for leaf in self.distinct:
            size, bucket = self.sizes[leaf], buckets.get(self.dtypes[leaf])
            if size > thresholds.SMALL_LEAF_BYTES:
                parts.append(bucket := Part(is_packed=False))
            elif bucket is None or bucket.size + size > thresholds.BUCKET_BYTES:
                parts.append(bucket := Part())
                buckets[self.dtypes[leaf]] = bucket
            self._add(bucket, leaf)
        return parts

    @functools.cached_property
    def whole(self) -> Part:
        """For a broadcast. With the widest elements first, all are aligned with no padding."""
        part = Part()
        for leaf in sorted(self.distinct, key=lambda leaf: -self.dtypes[leaf].itemsize):
            self._add(part, leaf)
        return part

    def matching(self, other: "Layout") -> Sequence[int]:
        """For each leaf, the number of the one at the same place in a tree that agrees."""
        if self.order == other.order:
            return range(len(self.order))
        return [theirs for _, theirs in sorted(zip(self.order, other.order, strict=True))]

    def _add(self, part: Part, leaf: int) -> None:
        part.leaves.append(leaf)
        part.dtypes.append(self.dtypes[leaf])
        part.shapes.append(self.shapes[leaf])
        part.offsets.append(part.size)
        part.size += self.sizes[leaf]

    def _same_as(self, leaf: int) -> Path | None:
        return None if leaf < 0 or self.first[leaf] == leaf else self.paths[self.first[leaf]]

    def _read(self, item: Any, path: Path, found: list[tuple[Path, str, int]]) -> None:
        kind, leaf = type(item), len(self.paths)
        if len(path) > MAX_DEPTH:
            raise ProtocolError("a tree that is nested too deeply")
        if item is None:
            self.nodes.append(None)
            found.append((path, "None", -1))
        elif kind is dict:
            self.nodes.append((dict, len(item), tuple(item), ()))
            found.append((path, "a dict", -1))
            if len(set(map(repr, item))) < len(item):
                raise ProtocolError("a dict whose keys cannot be told apart")
            for key, child in item.items():
                self._read(child, (*path, repr(key)), found)
        elif kind is list and item and type(item[0]) is bool:
            self.nodes.append((tuple if item[0] else list, len(item) - 1, (), ()))
            found.append((path, "a list or a tuple", -1))
            for index, child in enumerate(item[1:]):
                self._read(child, (*path, index), found)
        elif kind is str or (kind is int and 0 <= item < leaf):
            if kind is str:
                (dtype, shape, size), first = calls.read_description(item), leaf
            else:
                first = self.first[item]
                dtype, shape, size = self.dtypes[first], self.shapes[first], self.sizes[first]
            self.nodes.append(ARRAY)
            self.dtypes.append(dtype)
            self.shapes.append(shape)
            self.sizes.append(size)
            self.paths.append(path)
            self.first.append(first)
            found.append((path, calls.describe(dtype, shape), leaf))
        else:
            raise ProtocolError("a manifest that is no tree")


read = functools.lru_cache(maxsize=_CACHED)(Layout)


@functools.lru_cache(maxsize=_CACHED)
def layout_of(
    nodes: tuple[Node, ...],
    key_forms: bytes,  # only for the cache
    dtypes: tuple[DType, ...],
    shapes: tuple[Shape, ...],
    ties: tuple[int, ...] | None,
) -> Layout:
    """`ties` has, for each leaf, the first that is the same array. `None` if all are distinct."""
    items: list[int | str] = list(map(calls.describe, dtypes, shapes))
    for leaf, first in enumerate(ties or ()):
        if first != leaf:
            items[leaf] = first
    rest = iter(nodes)
    manifest, _ = serialization.encode_body(_manifest(next(rest), rest, iter(items)), "this tree")
    try:
        return read(manifest)
    except ProtocolError as error:
        raise TypeError(f"cannot send this tree: it has {error}") from None


def _manifest(node: Any, nodes: Iterator[Node], items: Iterator[int | str]) -> Any:
    if not isinstance(node, tuple):
        return node and next(items)
    kind, length, keys, _ = node
    children: list[Any] = []
    for child in itertools.islice(nodes, length):
        children.append(_manifest(child, nodes, items))
    if issubclass(kind, dict):
        return dict(zip(keys, children, strict=True))
    return [issubclass(kind, tuple), *children]
