"""Parts of tensors. A box is a start and a stop on each axis."""

import math
from collections.abc import Iterable, Iterator

Box = tuple[tuple[int, int], ...]


def whole(shape: Iterable[int]) -> Box:
    return tuple((0, length) for length in shape)


def along(box: Box, axis: int, start: int, stop: int) -> Box:
    return (*box[:axis], (start, stop), *box[axis + 1 :])


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def size_of(box: Box) -> int:
    return math.prod(shape_of(box))


def overlap(one: Box, other: Box) -> Box | None:
    both = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other, strict=True))
    return both if all(start < stop for start, stop in both) else None


def index(box: Box, within: Box) -> tuple[slice, ...]:
    """Where `box` lies in an array that holds `within`."""
    return tuple(
        slice(a - first, b - first) for (a, b), (first, _) in zip(box, within, strict=True)
    )


def without(boxes: Iterable[Box], taken: Box) -> list[Box]:
    """What is left of `boxes`. What is cut from one is up to two slabs for each axis."""
    left = []
    for box in boxes:
        if (both := overlap(box, taken)) is None:
            left.append(box)
            continue
        for axis, (start, stop) in enumerate(both):
            for first, last in ((box[axis][0], start), (stop, box[axis][1])):
                if first < last:
                    left.append(along(box, axis, first, last))
            box = along(box, axis, start, stop)
    return left


def cut(box: Box, most: int, axis: int = 0) -> Iterator[Box]:
    """Boxes of at most `most` elements, which are cut along the first axes."""
    if (size := size_of(box)) <= most:
        yield box
        return
    start, stop = box[axis]
    step = max(1, most // (size // (stop - start)))
    for first in range(start, stop, step):
        yield from cut(along(box, axis, first, min(first + step, stop)), most, axis + 1)
