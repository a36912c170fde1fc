"""A tree as an input to a call, and as its `out`. Both raise `TypeError` or `ValueError`."""

from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

from nuvec import arrays
from nuvec.arrays import Kind, devices, dtypes, overlap, packing
from nuvec.arrays.dtypes import NDArray
from nuvec.arrays.layout import Layout, layout_of
from nuvec.arrays.outlines import first_difference, text_of
from nuvec.arrays.packing import Piece
from nuvec.arrays.trees import CONTAINERS, Tree

_dtype, _shape, _is_writable = attrgetter("dtype"), attrgetter("shape"), attrgetter("flags.carray")


class Leaves:
    """A checked tree, with nothing copied or computed. The lists have an item per array."""

    __slots__ = ("aliases", "is_numpy", "kinds", "layout", "name", "places", "root", "tree")

    kinds: Sequence[Kind]  # unless `is_numpy`

    def __init__(self, root: object, name: str, with_ties: bool = True) -> None:
        tree = Tree(root, name)
        self.root, self.name, self.tree, leaves = root, name, tree, tree.leaves
        self.aliases: Sequence[NDArray | None] = leaves
        # Whether all are plain NumPy arrays in native order, which need no work one by one.
        self.is_numpy = is_numpy = not tree.has_other_arrays
        if is_numpy:
            elements, shapes = tuple(map(_dtype, leaves)), tuple(map(_shape, leaves))
            self.is_numpy = is_numpy = dtypes.are_named(elements)
        if not is_numpy:
            described = map(self._describe, range(len(leaves)))
            elements, shapes, self.kinds, self.aliases = zip(*described, strict=True)
        self.places = overlap.places_of(self.aliases, leaves) if with_ties else None
        ties = overlap.ties_of(self.aliases, self.places) if with_ties else None
        self.layout: Layout = layout_of(tuple(tree.nodes), tree.key_forms(), elements, shapes, ties)

    def pieces(self, indices: Iterable[int]) -> list[Piece]:
        """What to read those leaves from."""
        leaves = self.tree.leaves
        if self.is_numpy:
            return list(map(leaves.__getitem__, indices))
        return [packing.piece_of(leaves[index], self.aliases[index]) for index in indices]

    def like(self, values: Mapping[int, NDArray] | Sequence[NDArray], first: Sequence[int]) -> Any:
        """A tree like this one. Leaves with the same item in `first` get the same array."""
        if self.is_numpy:
            return self.tree.like(map(values.__getitem__, first))
        wanted = list(zip(first, self.kinds, strict=True))
        wrapped = {(index, kind): kind.wrap(values[index]) for index, kind in set(wanted)}
        return self.tree.like(map(wrapped.__getitem__, wanted))

    def named(self, index: int, error: Exception) -> Exception:
        """An error about one leaf, with its path."""
        if type(error) not in (TypeError, ValueError):
            return error
        return type(error)(f"at {self.name}{self.tree.path_of(index)}: {error}")

    def _describe(self, index: int) -> tuple[Any, ...]:
        leaf = self.tree.leaves[index]
        try:
            return *arrays.like(leaf), arrays.alias_of(leaf)
        except TypeError as error:
            raise self.named(index, error) from None


def take_out(out: object, given: Leaves) -> tuple[Leaves, list[NDArray]]:
    """`out` for a result like `given`, and an alias to write to for each of its leaves."""
    if not isinstance(out, CONTAINERS):
        raise TypeError(f"out must be a tree, as {given.name} is, not {type(out).__name__}")
    taken = given if out is given.root else Leaves(out, "out")
    _check_structure(given.layout, taken.layout)
    aliases = taken.tree.leaves
    if not (taken.is_numpy and all(map(_is_writable, aliases))):
        aliases = [_writable_alias(taken, index) for index in range(len(aliases))]
    _check_overlap(given, taken, aliases)
    return taken, aliases


def _check_structure(result: Layout, out: Layout) -> None:
    if found := first_difference(result.entries, out.entries, may_untie=True):
        where = f"out{text_of(found.path)}"
        if found.one.partition("]")[0] == found.other.partition("]")[0]:
            raise ValueError(f"{where} is {found.other}, but leaves of out must not overlap")
        dtype_names = {side.partition("[")[0] for side in (found.one, found.other) if "[" in side}
        error = TypeError if len(dtype_names) == 2 else ValueError
        raise error(f"{where} is {found.other}, but in the result it is {found.one}")


def _writable_alias(out: Leaves, index: int) -> NDArray:
    layout = out.layout
    try:
        return arrays.take_out(out.tree.leaves[index], layout.dtypes[index], layout.shapes[index])
    except (TypeError, ValueError) as error:
        raise out.named(index, error) from None


def _check_overlap(given: Leaves, out: Leaves, aliases: list[NDArray]) -> None:
    """A leaf of `out` may share memory only with the input at its own place."""
    if out.places is None and given.places is None and given is out:
        return
    written, first = out.layout.distinct, given.layout.first
    own = out.layout.matching(given.layout)
    memory = [aliases[index] for index in written]
    places = out.places and [out.places[index] for index in written]
    read: list[int] = []
    if given is not out:
        in_place = {first[own[i]] for i in written if aliases[i] is given.aliases[own[i]]}
        for index in given.layout.distinct:
            if index not in in_place and (alias := given.aliases[index]) is not None:
                read.append(index)
                memory.append(alias)
        if read and (out.places or given.places):
            places = list(map(overlap.address_of, memory))
    position = {index: len(written) + number for number, index in enumerate(read)}
    own_inputs = [position.get(first[own[i]]) for i in written] if read else [None] * len(written)
    clash = overlap.first_clash(memory, places, own_inputs)
    if not clash and devices.is_staging():  # Mirrors do not overlap where their arrays do.
        leaves = [out.tree.leaves[index] for index in written]
        clash = devices.first_clash([(arrays.device_of(leaf), leaf) for leaf in leaves])
    if clash:
        one, other = clash
        if other < len(written):
            second = f"out{out.tree.path_of(written[other])}"
        else:
            second = f"{given.name}{given.tree.path_of(read[other - len(written)])}"
        raise ValueError(
            f"out{out.tree.path_of(written[one])} and {second} overlap in memory, so one result "
            "would spoil the other. Pass a copy of one of them."
        )
