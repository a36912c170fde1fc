"""The user's `load`, which runs on every rank after each forming."""

import asyncio
import contextvars
import inspect
import logging
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import nuvec.mlx
from nuvec import Group
from nuvec.api import backends
from nuvec.api.internal import current_activity, has_native_calls, tagger_of
from nuvec.serving import failures
from nuvec.serving.activities import State, Watched
from nuvec.serving.threads import OneThread

logger = logging.getLogger("nuvec")


class Loader:
    """Its thread outlasts the groups, since libraries tie their state to one."""

    def __init__(self, load: Callable[[Group], Any] | None) -> None:
        self._load = load
        self._thread: OneThread | None = None
        self._context = contextvars.copy_context()
        self._group: Group | None = None  # the latest
        self._uses_mlx = False

    def submit(self, work: Callable[[], Any]) -> Future[Any]:
        """Jobs run in turn, so a `load` never overlaps code that is left from an earlier group."""
        self._thread = self._thread or OneThread("nuvec-model")
        return self._thread.submit(partial(self._context.run, work))

    async def load(self, group: Group, activity: Watched) -> Any:
        """What `load` returns. If that is awaitable, it is awaited on the loop."""
        self._uses_mlx |= bool(self._group and has_native_calls(self._group))
        self._group, result = group, None
        try:
            if self._load or self._uses_mlx:
                call = partial(activity.call, tagger_of(group).blocking, self._call_load, group)
                result = await asyncio.wrap_future(self.submit(call))
            if inspect.isawaitable(result):
                backends.request_view.set(group)
                current_activity.set(activity)
                activity.task = asyncio.current_task()
                result = await result
        except asyncio.CancelledError as error:
            if activity.task and not activity.task.cancelling():
                raise RuntimeError("something that load awaited was cancelled") from error
            raise
        except Exception as error:
            if failures.is_consequence(error) and (loss := group.health().error):
                raise loss from error
            raise
        activity.state, activity.task = State.RETURNED, None
        return result

    async def aclose(self, seconds: float) -> None:
        # A cancel must not wait for a `load`, which can take minutes.
        is_cancelled = (task := asyncio.current_task()) and task.cancelling()
        self._group, thread = None, self._thread
        if thread and not await thread.aclose(0 if is_cancelled else seconds) and not is_cancelled:
            logger.error("the service has ended, but its step or its load has not")

    def _call_load(self, group: Group) -> Any:
        backends.request_view.set(group)
        if self._uses_mlx:  # A program under `python -m nuvec.mlx` does not do this by itself.
            nuvec.mlx.init(group)
        try:
            return self._load(group) if self._load else None
        except StopIteration as error:  # A future cannot carry it.
            raise RuntimeError("load raised StopIteration") from error
