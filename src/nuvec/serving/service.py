"""The two kinds of service: a handler for each request, or one step for a whole batch."""

import math
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from nuvec import Group, init_backend
from nuvec.serving.base import BaseService, check_callable, check_number
from nuvec.serving.batches import Load, Model, check_blocking
from nuvec.serving.member import Connect
from nuvec.serving.packed import Packed, pack
from nuvec.serving.requests import Handlers

T = TypeVar("T")
# What calling the handler gives. With a default, a bare `Service` stays a whole annotation.
if TYPE_CHECKING:
    import typing_extensions

    Started = typing_extensions.TypeVar("Started", covariant=True, default=Any)
else:
    Started = TypeVar("Started", covariant=True)


class Service(BaseService, Generic[Started]):
    """Runs `handler(group, *args, **kwargs)` on every rank for each request. Needs asyncio.

    Every rank makes one. Rank 0 enters it with `async with`, and the others await `work()`.

    handler:        an async function, for `call`, or an async generator, for `stream`. Its `group`
                    is that request's own view, which is also the default group inside it
    load:           `load(group)` runs on every rank after each forming, before any request. It may
                    be async, or else runs in a thread
    max_running:    how many requests run at once
    max_waiting:    how many more wait for their turn
    drain_timeout:  the seconds that requests get to finish at shutdown
    connect:        forms the group, at first and after each failure. The service closes it
    """

    def __init__(
        self,
        handler: Callable[..., Started],
        *,
        load: Callable[[Group], object] | None = None,
        max_running: int = 32,
        max_waiting: int = 128,
        drain_timeout: float = 30.0,
        connect: Connect = init_backend,
    ) -> None:
        check_callable("handler", handler, "an async function")
        if load is not None:
            check_callable("load", load, "a function")
        limit, workload = ("max_running", max_running), partial(Handlers, handler, load)
        super().__init__(workload, limit, max_waiting, drain_timeout, connect)

    def call(self: "Service[Awaitable[T]]", /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, T]:
        """What the handler returns on rank 0, once it has returned on every rank.

        The arguments are plain data and arrays, nested in any way; anything else is a `TypeError`
        at the call. The await raises `OverloadedError`, `UnavailableError` or `HandlerError`.
        Cancelling cancels the handler on every rank.
        """
        return self._call(_pack(args, kwargs))

    def stream(
        self: "Service[AsyncIterator[T]]", /, *args: Any, **kwargs: Any
    ) -> AsyncGenerator[T, None]:
        """What the handler yields on rank 0, where it goes on only when the next item is asked for.

        The request is made when the first item is asked for. Arguments and errors are as for
        `call`. Closing or cancelling the generator cancels the handler on every rank.
        """
        return self._stream(_pack(args, kwargs))


class BatchService(BaseService):
    """Continuous batching: every rank runs one `step(batch)` for all the requests. Needs asyncio.

    Every rank makes one. Rank 0 enters it with `async with`, and the others await `work()`.

    load:           `load(group)` gives the step, after each forming. Both are blocking code, and
                    run in one thread. `step` gets the same list of `Sequence`s on every rank
    max_batch:      how many requests a step gets at most
    max_waiting:    how many more wait for their turn, or are paused
    resume:         requests outlive a failure of the group. Each joins again with no `state`, and
                    its earlier items in `emitted`. One that has been in three failures fails
    cost, budget:   `cost(*args, **kwargs)` is a request's share of `budget`, and it waits until
                    that is free. If `budget` is a function, rank 0 calls it after each `load`
    drain_timeout:  the seconds that requests get to finish at shutdown
    connect:        forms the group, at first and after each failure. The service closes it
    """

    def __init__(
        self,
        load: Load,
        *,
        max_batch: int = 32,
        max_waiting: int = 128,
        resume: bool = False,
        cost: Callable[..., float] | None = None,
        budget: float | Callable[[], float] | None = None,
        drain_timeout: float = 30.0,
        connect: Connect = init_backend,
    ) -> None:
        check_callable("load", load, "a function")
        check_blocking("load", load)
        if (cost is None) != (budget is None):
            raise ValueError("cost and budget go together: give both, or neither")
        if cost is not None:
            check_callable("cost", cost, "a function")
        if not callable(budget):
            _budget_of(budget)
        self._cost = cost
        workload = partial(Model, load, resume, partial(_budget_of, budget))
        super().__init__(workload, ("max_batch", max_batch), max_waiting, drain_timeout, connect)

    def call(self, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, list[Any]]:
        """All that rank 0's steps emit for this request, once one of them has finished it.

        The arguments are plain data and arrays, nested in any way; anything else is a `TypeError`
        at the call. The await raises `OverloadedError`, `UnavailableError` or `HandlerError`.
        Cancelling takes the request out of the batch, after the step that is running.
        """
        return self._call(_pack(args, kwargs), self._cost_of(args, kwargs))

    def stream(self, /, *args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        """The same items, step by step. With 1,024 of them unread, the request pauses.

        The request is made when the first item is asked for. Arguments and errors are as for
        `call`. Closing or cancelling the generator takes the request out of the batch.
        """
        return self._stream(_pack(args, kwargs), self._cost_of(args, kwargs))

    def _cost_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> float:
        return check_number("a request's cost", self._cost(*args, **kwargs)) if self._cost else 0


def _pack(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Packed:
    return pack((args, kwargs), "a request's arguments")


def _budget_of(budget: float | Callable[[], float] | None) -> float:
    if budget is None:
        return math.inf
    return check_number("budget", budget() if callable(budget) else budget)
