"""A request, as the step of a `BatchService` sees it."""

from typing import Any

from nuvec.serving.packed import Packed, pack


class Sequence:
    """One request in a batch. It is the same object from step to step.

    id:            its number, the same on every rank. Later requests have higher ones
    args, kwargs:  this rank's copy of the request's arguments
    state:         yours, such as a KV cache. It starts as `None`, and is dropped when it leaves
    emitted:       with `resume`, this rank's copy of all that was emitted before it joined this
                   group. It is empty for a new request
    """

    def __init__(self, id: int, keeps_items: bool) -> None:
        """Not for users."""
        self.id, self._keeps_items = id, keeps_items
        self.args: tuple[Any, ...] = ()
        self.kwargs: dict[str, Any] = {}
        self.state: Any = None
        self.emitted: list[Any] = []
        self._items: list[Any] = []  # of this step
        self._packed: list[Packed] = []  # the same, safe from a caller that changes one
        self._is_finished = False

    def __repr__(self) -> str:
        return f"<Sequence {self.id}>"

    def emit(self, item: Any) -> None:
        """Give the caller an item, once this step has returned on every rank. Rank 0's count.

        With `resume`, it must be plain data and arrays. Anything else is a `TypeError`.
        """
        if self._keeps_items:
            self._packed.append(pack(item, "an item that is emitted with resume=True"))
        self._items.append(item)

    def finish(self) -> None:
        """End the request after this step. Only rank 0's call counts."""
        self._is_finished = True


def is_finished(sequence: Sequence) -> bool:
    return sequence._is_finished


def count_emitted(sequence: Sequence) -> int:
    return len(sequence._items)


def take_emitted(sequence: Sequence) -> tuple[list[Any], list[Packed]]:
    taken = sequence._items, sequence._packed
    sequence._items, sequence._packed = [], []
    return taken
