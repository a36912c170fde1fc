"""The threads that run the user's blocking code. None of them can keep the process from exiting."""

import asyncio
import contextlib
import contextvars
import inspect
import queue
from collections.abc import Callable, Collection
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar, TypeVarTuple

import anyio

from nuvec.api.internal import Calls, current_activity, in_own_thread
from nuvec.serving.activities import Stopped, Tagged

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Job:
    """Runs once, in whichever thread comes first."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.future: Future[Any] = Future()
        self._function = [function]

    def run(self) -> None:
        try:
            function = self._function.pop()
        except IndexError:
            return
        if self.future.set_running_or_notify_cancel():
            try:
                self.future.set_result(function())
            except BaseException as error:
                self.future.set_exception(error)
                del self, function  # In a cycle with its error, it would wait for the collector.


class OneThread:
    """Runs jobs in turn. Unlike an executor's thread, it is a daemon."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._ended = in_own_thread(self._work, name)

    def submit(self, function: Callable[[], T]) -> Future[T]:
        if self._ended.done():
            self._ended.result()  # It could not start.
        self._jobs.put(job := Job(function))
        return job.future

    async def aclose(self, seconds: float) -> bool:
        """Returns whether it has ended in time."""
        self._jobs.put(None)
        await asyncio.wait([ended := asyncio.wrap_future(self._ended)], timeout=seconds)
        return not ended.cancel()

    def _work(self) -> None:
        while job := self._jobs.get():
            job.run()
            del job


class Request(Tagged):
    """A handler's activity, with the threads that work for it. The loop owns those lists."""

    threads: Collection[asyncio.Future[Any]] = ()  # of `run_sync`
    jobs: Collection[Job] = ()  # for the loop's executor

    def holding(self, calls: Calls) -> list[object] | None:
        if self.threads or self.jobs:
            return calls.threads or None
        return super().holding(calls)

    def add_thread(self, thread: asyncio.Future[Any]) -> None:
        self.threads = threads = self.threads if isinstance(self.threads, set) else set()
        threads.add(thread)
        thread.add_done_callback(threads.discard)

    def add_job(self, job: Job) -> asyncio.Future[Any]:
        self.jobs = jobs = self.jobs if isinstance(self.jobs, dict) else {}
        jobs[job] = None
        result = asyncio.wrap_future(job.future)
        result.add_done_callback(lambda _: jobs.pop(job))
        return result

    @property
    def is_in_executor(self) -> bool:
        return any(job.future.running() for job in self.jobs)


async def run_sync(fn: Callable[[*Args], T], *args: *Args) -> T:
    """Run blocking code in a thread of its own, inside the handler's request, and give its result.

    There, `nuvec.wait` makes calls of this request. A cancel gives the request up on every rank, so
    those calls raise `AbortedError`, and then waits for the thread, until the service has ended.
    """
    if inspect.iscoroutinefunction(fn):
        raise TypeError(f"run_sync takes a plain function. Await {fn.__qualname__}() instead.")
    request = current_activity.get()
    call = partial(contextvars.copy_context().run, partial(_call, fn, *args))
    thread = asyncio.wrap_future(in_own_thread(call, "nuvec-run-sync"))
    if isinstance(request, Request):
        request.add_thread(thread)
    try:
        await asyncio.wait([thread])
        return thread.result()
    except asyncio.CancelledError:
        if isinstance(request, Request):
            request.leave(Stopped())
        await outlast([thread])
        raise
    finally:
        del thread  # In a cycle with its error, the thread's state would wait for the collector.


def _call(fn: Callable[[*Args], T], *args: *Args) -> T:
    try:
        return fn(*args)
    except (StopIteration, SystemExit) as error:  # A future refuses one; the other ends the loop.
        raise RuntimeError(f"the function given to run_sync raised {error!r}") from error


async def outlast(threads: Collection[asyncio.Future[Any]]) -> None:
    """Wait for threads whose results nobody wants, whatever further cancels come.

    Only cancelling a thread's own future ends the wait for it.
    """
    waited = list(threads)
    with anyio.CancelScope(shield=True):
        while not all(each.done() for each in waited):
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait(waited)
    for each in waited:
        each.cancelled() or each.exception()


def keep_requests_in_executors(loop: asyncio.AbstractEventLoop) -> None:
    """`run_in_executor` drops the context, so a handler's calls would pair across requests.

    No loop gives its executor away to be wrapped, so this wraps the method. Outside a handler, it
    changes nothing.
    """
    if not isinstance(plain := loop.run_in_executor, partial):
        loop.run_in_executor = partial(_run_in_executor, plain)  # type: ignore[method-assign, assignment]


def _run_in_executor(
    plain: Callable[..., asyncio.Future[Any]],
    executor: Executor | None,
    func: Callable[..., Any],
    *args: Any,
) -> asyncio.Future[Any]:
    request = current_activity.get()
    if not isinstance(request, Request) or not (executor is None or _has_threads(executor)):
        return plain(executor, func, *args)
    call = partial(contextvars.copy_context().run, func, *args)
    if executor:
        return plain(executor, call)
    plain(None, (job := Job(call)).run)
    return request.add_job(job)


def _has_threads(executor: Executor) -> bool:
    # A pool of interpreters is a subclass, and can take no context.
    return isinstance(executor, ThreadPoolExecutor) and "Interpreter" not in type(executor).__name__


def make_room(request: Request, requests: Collection[Request]) -> None:
    """Give a request a thread of its own, if the executor's are waiting in others' calls.

    The ranks may have filled their executors with different requests, which would never end.
    """
    if not request.jobs or request.is_in_executor:
        return
    if any(each.is_in_executor and each.calls(False).threads for each in requests):
        in_own_thread(next(iter(request.jobs)).run, "nuvec-run-sync")
