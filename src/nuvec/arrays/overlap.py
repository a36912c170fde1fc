"""Which of a tree's leaves are the same array, and which share some memory."""

import contextlib
import ctypes
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from nuvec.arrays.dtypes import NDArray

_MAX_WORK = 100_000  # for NumPy's exact test, which is a search
_FEW = 8  # So many aliases are compared in pairs, which costs nothing per element.

_Span = tuple[int, int, int]  # where the memory of an alias starts and ends, and its index


def places_of(aliases: Sequence[NDArray | None], leaves: Sequence[object]) -> list[int] | None:
    """The address of each, or for one with no alias, its id. `None` if all own their memory."""
    for alias in aliases:
        if alias is None or alias.base is not None:
            break
    else:
        return None
    return [
        id(leaf) if alias is None else address_of(alias)
        for alias, leaf in zip(aliases, leaves, strict=True)
    ]


def address_of(alias: NDArray) -> int:
    try:  # This is three times as fast, where it works.
        return ctypes.addressof(ctypes.c_char.from_buffer(alias))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return alias.ctypes.data


def ties_of(aliases: Sequence[NDArray | None], places: list[int] | None) -> tuple[int, ...] | None:
    """For each, the first that is the same array. `None` if all are distinct, as empty ones are."""
    if len(set(places or map(id, aliases))) == len(aliases):
        return None
    places = places or list(map(id, aliases))
    seen: dict[object, int] = {}
    ties = []
    for index, (alias, place) in enumerate(zip(aliases, places, strict=True)):
        if alias is None:
            ties.append(seen.setdefault(place, index))
        else:
            key = place, alias.dtype, alias.shape, alias.flags.c_contiguous or alias.strides
            ties.append(seen.setdefault(key, index) if alias.size else index)
    return tuple(ties)


def first_clash(
    aliases: Sequence[NDArray], places: list[int] | None, own_inputs: Sequence[int | None]
) -> tuple[int, int] | None:
    """Two aliases that share memory but must not, the lower index first.

    The first `len(own_inputs)` are written, and the rest are read. One that is written may share
    memory only with the alias that `own_inputs` gives for it.
    """
    if places is None and len(set(map(id, aliases))) == len(aliases):
        return None
    places = places or list(map(address_of, aliases))
    spans = [
        (*_span(alias, place), index)
        for index, (alias, place) in enumerate(zip(aliases, places, strict=True))
        if alias.size
    ]
    for cluster in _clusters(spans):
        for group in _clusters(_within_a_row(aliases, cluster)):
            indices = sorted(index for _, _, index in group)
            if indices[0] >= len(own_inputs):
                continue
            search = _by_pairs(aliases, indices, own_inputs)
            if len(indices) > _FEW:
                with contextlib.suppress(MemoryError):  # They may lie in a map of a vast file.
                    search = _by_marks(_shadows(aliases, places, indices), own_inputs)
            if found := next(search, None):
                return found
    return None


def _span(alias: NDArray, place: int) -> tuple[int, int]:
    if alias.flags.forc:
        return place, place + alias.nbytes
    reaches = [(length - 1) * stride for length, stride in _axes(alias)]
    below = sum(reach for reach in reaches if reach < 0)
    return place + below, place + sum(reaches) - below + alias.itemsize


def _axes(alias: NDArray) -> list[tuple[int, int]]:
    """The length and stride of each axis that leads to other memory."""
    return [
        (n, stride)
        for n, stride in zip(alias.shape, alias.strides, strict=True)
        if n > 1 and stride
    ]


def _clusters(spans: list[_Span]) -> Iterator[list[_Span]]:
    """Each run of two or more in which every span starts before an earlier one has ended."""
    spans.sort()
    first = reach = 0
    for number, (start, end, _) in enumerate(spans):
        if start >= reach:
            if number - first > 1:
                yield spans[first:number]
            first = number
        reach = max(reach, end)
    if len(spans) - first > 1:
        yield spans[first:]


def _within_a_row(aliases: Sequence[NDArray], spans: list[_Span]) -> list[_Span]:
    """The spans with all rows laid on one. That parts columns and tiles, however long."""
    axes = [_axes(aliases[index]) for _, _, index in spans]
    row = math.gcd(*(max((abs(stride) for _, stride in each), default=0) for each in axes))
    folded = []
    for (start, _, index), each in zip(spans, axes, strict=True):
        offset = (start - spans[0][0]) % row if row else 0
        width = sum((length - 1) * abs(stride) for length, stride in each if stride % row)
        if (end := offset + width + aliases[index].itemsize) > row:
            return spans
        folded.append((offset, end, index))
    return folded


def _by_pairs(
    aliases: Sequence[NDArray], indices: list[int], own_inputs: Sequence[int | None]
) -> Iterator[tuple[int, int]]:
    for one, other in itertools.combinations(indices, 2):
        if (
            one < len(own_inputs)
            and own_inputs[one] != other
            and _share(aliases[one], aliases[other])
        ):
            yield one, other


def _share(one: NDArray, other: NDArray) -> bool:
    """For hand-made strides, whether they may."""
    try:
        return bool(np.shares_memory(one, other, _MAX_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _shadows(
    aliases: Sequence[NDArray], places: list[int], indices: list[int]
) -> dict[int, NDArray]:
    """Views of one array of `False`, which share an element just where these share memory."""
    starts, ends = zip(*(_span(aliases[index], places[index]) for index in indices), strict=True)
    low, axes = min(starts), {index: _axes(aliases[index]) for index in indices}
    unit = math.gcd(
        *(start - low for start in starts),
        *(aliases[index].itemsize for index in indices),
        *(stride for each in axes.values() for _, stride in each),
    )
    marks = np.zeros((max(ends) - low) // unit, bool)
    shadows = {}
    for index, each in axes.items():
        shape = [*(length for length, _ in each), aliases[index].itemsize // unit]
        strides = [*(stride // unit for _, stride in each), 1]
        shadows[index] = np.ndarray(shape, bool, marks, (places[index] - low) // unit, strides)
    return shadows


def _by_marks(
    shadows: dict[int, NDArray], own_inputs: Sequence[int | None]
) -> Iterator[tuple[int, int]]:
    """Marks what is written, in time proportional to the elements. Gives one pair at most."""
    outputs: dict[int | None, set[int]] = {}  # by their input
    for index, shadow in shadows.items():
        own = outputs.get(index, ())
        for each in own:
            shadows[each][...] = False
        if shadow.any():
            shadow[...] = False  # Whichever has a gap now is the other.
            others = (each for each in shadows if each not in own)
            yield next(each for each in others if not shadows[each].all()), index
            return
        for each in own:
            shadows[each][...] = True
        if index < len(own_inputs):
            shadow[...] = True
            outputs.setdefault(own_inputs[index], set()).add(index)
