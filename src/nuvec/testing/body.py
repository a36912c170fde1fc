"""One rank's run of a test's function, in a task or in a thread."""

import contextvars
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import anyio

from nuvec import Group
from nuvec.testing.outcomes import describe, where_it_waits
from nuvec.testing.rank import Rank
from nuvec.testing.threads import RankThread

Function: TypeAlias = Callable[[Group], Any]

# A thread that is in a nuvec call ends as soon as its group closes. One that is still running after
# this long is stuck elsewhere, and is left behind.
_TIME_TO_END = 1.0

current_body: contextvars.ContextVar["Body"] = contextvars.ContextVar("nuvec_body")


class Body:
    def __init__(
        self,
        function: Function,
        blocking: bool,
        rank: Rank,
        returned: Callable[[Any], None],
        raised: Callable[[BaseException], None],
    ) -> None:
        """A function may call `raised` itself, before a cleanup that needs the other ranks."""
        self._function, self._blocking, self._rank = function, blocking, rank
        self._returned, self.raised = returned, raised
        self.awaited: object = None
        self.thread: RankThread | None = None

    async def run(self) -> None:
        """Report how the function ends, unless this is cancelled."""
        __tracebackhide__ = True
        current_body.set(self)
        try:
            with self._rank.entered():
                result = await self._call()
        except anyio.get_cancelled_exc_class() as cancel:
            if anyio.current_effective_deadline() == -math.inf:
                raise
            failure = RuntimeError("the rank was cancelled, or awaited a task that was")
            failure.__cause__ = cancel
            self.raised(failure)
        except BaseException as error:  # pytest's skip and fail are not Exceptions
            self.raised(error)
        else:
            self._returned(result)
        finally:
            if self.thread:
                with anyio.move_on_after(_TIME_TO_END, shield=True):
                    await self.thread.join()

    async def in_thread(self, function: Callable[[], Any]) -> Any:
        """Call `function` in this rank's thread, which is the same one each time."""
        __tracebackhide__ = True
        self.thread = self.thread or RankThread(f"nuvec-rank-{self._rank.number}")
        return await self.thread.call(function)

    def where(self) -> str:
        """The lines of the test's code at which the rank waits."""
        frames = self.thread.frames() if self.thread else []
        return describe(frames) if frames else where_it_waits(self.awaited)

    async def _call(self) -> Any:
        __tracebackhide__ = True
        call = functools.partial(self._function, self._rank.default())
        if self._blocking:
            try:
                result = await self.in_thread(call)
            except RuntimeError as error:
                if "no running event loop" in str(error):
                    error.add_note("If the function needs the loop, pass blocking=False to run().")
                raise
        else:
            result = call()
        if not inspect.isawaitable(result):
            return result
        self.awaited = result
        return await result
