"""Which of a tree's leaves are the same array, and which share some memory."""

import contextlib
import ctypes
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from nuvec.arrays.dtypes import NDArray

_MAX_WORK = 100_000  # for NumPy's exact test, which is a search
_FEW = 8  # So many views are compared in pairs, which costs nothing per element.

_Span = tuple[int, int, int]  # where the memory of a view starts and ends, and its index


def places_of(views: Sequence[NDArray | None], leaves: Sequence[object]) -> list[int] | None:
    """The address of each, or for one with no view, its id. `None` if all own their memory."""
    if all(view is not None and view.base is None for view in views):
        return None
    return [
        id(leaf) if view is None else address_of(view)
        for view, leaf in zip(views, leaves, strict=True)
    ]


def address_of(view: NDArray) -> int:
    try:  # This is three times as fast, where it works.
        return ctypes.addressof(ctypes.c_char.from_buffer(view))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return view.ctypes.data


def ties_of(views: Sequence[NDArray | None], places: list[int] | None) -> tuple[int, ...] | None:
    """For each, the first that is the same array. `None` if all are distinct, as empty ones are."""
    places = places or list(map(id, views))
    if len(set(places)) == len(places):
        return None
    seen: dict[object, int] = {}
    ties = []
    for index, (view, place) in enumerate(zip(views, places, strict=True)):
        if view is None:
            ties.append(seen.setdefault(place, index))
        else:
            key = place, view.dtype, view.shape, view.flags.c_contiguous or view.strides
            ties.append(seen.setdefault(key, index) if view.size else index)
    return tuple(ties)


def first_clash(
    views: Sequence[NDArray], places: list[int] | None, own_inputs: Sequence[int | None]
) -> tuple[int, int] | None:
    """Two views that share memory but must not, the lower index first.

    The first `len(own_inputs)` are written, and the rest are read. One that is written may share
    memory only with the view that `own_inputs` gives for it.
    """
    if places is None and len(set(map(id, views))) == len(views):
        return None
    places = places or list(map(address_of, views))
    spans = [
        (*_span(view, place), index)
        for index, (view, place) in enumerate(zip(views, places, strict=True))
        if view.size
    ]
    for cluster in _clusters(spans):
        for group in _clusters(_within_a_row(views, cluster)):
            indices = sorted(index for _, _, index in group)
            if indices[0] >= len(own_inputs):
                continue
            search = _by_pairs(views, indices, own_inputs)
            if len(indices) > _FEW:
                with contextlib.suppress(MemoryError):  # They may lie in a map of a vast file.
                    search = _by_marks(_shadows(views, places, indices), own_inputs)
            if found := next(search, None):
                return found
    return None


def _span(view: NDArray, place: int) -> tuple[int, int]:
    if view.flags.forc:
        return place, place + view.nbytes
    steps = [(length - 1) * stride for length, stride in _axes(view)]
    below = sum(step for step in steps if step < 0)
    return place + below, place + sum(steps) - below + view.itemsize


def _axes(view: NDArray) -> list[tuple[int, int]]:
    """The length and stride of each axis that leads to other memory."""
    return [(n, step) for n, step in zip(view.shape, view.strides, strict=True) if n > 1 and step]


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


def _within_a_row(views: Sequence[NDArray], spans: list[_Span]) -> list[_Span]:
    """The spans with all rows laid on one. That parts columns and tiles, however long."""
    axes = [_axes(views[index]) for _, _, index in spans]
    row = math.gcd(*(max((abs(step) for _, step in each), default=0) for each in axes))
    folded = []
    for (start, _, index), each in zip(spans, axes, strict=True):
        offset = (start - spans[0][0]) % row if row else 0
        width = sum((length - 1) * abs(step) for length, step in each if step % row)
        if (end := offset + width + views[index].itemsize) > row:
            return spans
        folded.append((offset, end, index))
    return folded


def _by_pairs(
    views: Sequence[NDArray], indices: list[int], own_inputs: Sequence[int | None]
) -> Iterator[tuple[int, int]]:
    for one, other in itertools.combinations(indices, 2):
        if one < len(own_inputs) and own_inputs[one] != other and _share(views[one], views[other]):
            yield one, other


def _share(one: NDArray, other: NDArray) -> bool:
    """For hand-made strides, whether they may."""
    try:
        return bool(np.shares_memory(one, other, _MAX_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _shadows(views: Sequence[NDArray], places: list[int], indices: list[int]) -> dict[int, NDArray]:
    """Views of one array of `False`, which share an element just where these share memory."""
    starts, ends = zip(*(_span(views[index], places[index]) for index in indices), strict=True)
    low, axes = min(starts), {index: _axes(views[index]) for index in indices}
    unit = math.gcd(
        *(start - low for start in starts),
        *(views[index].itemsize for index in indices),
        *(step for each in axes.values() for _, step in each),
    )
    marks = np.zeros((max(ends) - low) // unit, bool)
    shadows = {}
    for index, each in axes.items():
        shape = [*(length for length, _ in each), views[index].itemsize // unit]
        strides = [*(step // unit for _, step in each), 1]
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
