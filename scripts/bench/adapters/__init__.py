"""One module per library, each with its best ordinary use. It names its class `ADAPTER`."""

import abc
from collections.abc import Callable
from typing import Any, TypeAlias

from nuvec.arrays.dtypes import NDArray
from scripts.bench.case import Case

Call: TypeAlias = Callable[[], Any]


class Adapter(abc.ABC):
    is_async = False  # whether what a `Call` returns must be awaited
    rank: int
    size: int
    group: Any  # what `forms` call: nuvec's, or one that looks like it

    @staticmethod
    def wait(call: Any) -> Any:
        """The result of one of `group`'s calls, unless `is_async`."""
        return call

    @abc.abstractmethod
    async def form(self) -> None:
        """Joins the other ranks, and sets `rank` and `size`."""

    @abc.abstractmethod
    async def close(self) -> None: ...

    @abc.abstractmethod
    async def barrier(self) -> None: ...

    @abc.abstractmethod
    def bind(self, case: Case, x: NDArray, out: NDArray) -> Call:
        """A call that runs the case on `x` and returns the result, in `out` if the library can.

        `out` may be `x`. In a round trip, rank 0 sends and rank 1 sends back what it got.
        """

    def to_numpy(self, result: Any, case: Case) -> NDArray:
        array: NDArray = result
        return array

    def own_timing(self) -> float | None:
        """The last call's seconds, where timing it from Python would be unfair."""
        return None

    def bytes_sent(self) -> int:
        raise TypeError(f"{type(self).__name__} does not count its bytes")
