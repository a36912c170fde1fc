"""A reduction to all ranks, as a row of pieces that are each reduced by themselves.

With `Options.pieces`, every rank cuts a large array alike, wherever its own lies. Otherwise there
is one piece. From a GPU, a thread passes them through two pinned buffers in turn:

    buffer A    down 0 | reduce 0 | up 0, down 2 | reduce 2     | up 2
    buffer B           | down 1   | reduce 1     | up 1, down 3 | reduce 3 | up 3
"""

import concurrent.futures
import math
from collections.abc import Callable, Generator
from concurrent.futures import Future
from functools import partial
from typing import Any, NoReturn

import numpy as np

from nuvec import arrays
from nuvec.api.plan_cache import ArrayPlan, Describe
from nuvec.api.scope import Scope
from nuvec.arrays import NUMPY, Input, devices
from nuvec.arrays.devices import Device
from nuvec.arrays.dtypes import NDArray
from nuvec.config import thresholds
from nuvec.net import service
from nuvec.runtime.operations import CachedPlan, Source, Transfer
from nuvec.runtime.parts import FurtherPart, Parts
from nuvec.runtime.waiting.call import Afterwards, Pending, Waitable
from nuvec.runtime.waiting.waiters import Waker, block_for

_SUFFIX = b" in pieces"


def start_from_host(
    scope: Scope, tag: object, timeout: object, describe: Describe, whole: Transfer
) -> Waitable[Any]:
    """Start a call that has been prepared as one transfer, in pieces if it has any."""
    plan, source, target = whole.signature, whole.source, whole.target
    assert isinstance(plan, ArrayPlan)
    if len(spans := _spans(scope, plan)) == 1:
        return scope.enqueue(whole, tag, timeout)
    assert target is not None
    parts = _parts(scope, describe, plan, spans, partial(_result_of, whole), whole.fills_out)
    flat, produced = target.reshape(-1), Future[NDArray]()
    for part, span in zip(parts.transfers, spans, strict=True):
        part.target, part.fills_out = flat[span], whole.borrows_target
        part.source = part.target if source is target else _piece_of(source, produced, span)
    return scope.enqueue(parts.transfers[0], tag, timeout, parts.start_rest)


def _spans(scope: Scope, plan: ArrayPlan) -> list[slice]:
    count = math.prod(plan.shape)
    step = thresholds.PIECE_BYTES // plan.dtype.itemsize
    if not (scope.pieces and plan.in_place and count > step):
        return [slice(0, count)]
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def _parts(
    scope: Scope,
    describe: Describe,
    whole: ArrayPlan,
    spans: list[slice],
    combine: Afterwards,
    fills_out: bool,
) -> Parts:
    """With no arrays yet. Each has the call of the whole, so a mismatch shows as it would there."""
    transfers = []
    for span in spans:
        own = scope.plans.for_array(describe, whole.dtype, (span.stop - span.start,))
        call = whole.call + _SUFFIX * (len(spans) > 1)
        plan = CachedPlan(whole.name, call, own.compiled)
        transfers.append(Transfer(plan, None, None, own.size, None, own.note))
    first, *further = transfers
    first.size = whole.size
    return Parts(first, [FurtherPart.of(each, b"", dict) for each in further], combine, fills_out)


def _piece_of(source: Source, produced: Future[NDArray], span: slice) -> Source:
    if isinstance(source, np.ndarray):
        return source.reshape(-1)[span]
    assert isinstance(source, Input)

    def produce() -> NDArray:
        if not span.start:  # Workers take their jobs in order, so the others never wait in vain.
            try:
                produced.set_result(source.produce())
            except Exception as error:
                produced.set_exception(error)
        return produced.result().reshape(-1)[span]

    return Input(source.dtype, (span.stop - span.start,), NUMPY, None, produce, source.borrows)


def _result_of(whole: Transfer, _: object) -> Generator[Any, Any, Any]:
    value = whole.make_result(whole) if whole.make_result else whole.target
    return (yield from whole.then(value)) if whole.then else value


def prepare_from_device(scope: Scope, describe: Describe, x: Any, out: Any) -> "Pipeline | None":
    """`None` for any call but a reduction of a contiguous array, into one like it on its device."""
    if not (device := arrays.device_of(x)):
        return None
    like = device.describe(x)
    plan, source = scope.plans.for_array(describe, *like), device.flat(x)
    if source is None or not (plan.in_place and plan.size):
        return None
    if out is None:
        result = device.empty(*like)
    elif out is x or _can_take_result(device, x, out):
        device.will_write(result := out)
    else:
        return None
    spans = _spans(scope, plan)
    parts = _parts(scope, describe, plan, spans, partial(_given, result), out is not None)
    return Pipeline(parts, plan, spans, device, source, device.flat(result))


def _can_take_result(device: Device, x: Any, out: Any) -> bool:
    if arrays.device_of(out) is not device or device.describe(out) != device.describe(x):
        return False
    is_same = device.position_of(out) == device.position_of(x)
    is_safe = is_same or not devices.first_clash([(device, x), (device, out)])
    return is_safe and device.flat(out) is not None


def _given(result: object, _: object) -> Generator[Any, Any, Any]:
    yield from ()
    return result


def _never() -> NoReturn:
    raise AssertionError("a piece has a job of its own")


class Pipeline:
    """A `Waitable`. Its thread ends each piece's `job`, and so hands it to the engine.

    That is no worker, since it waits for other ranks, whose calls may need all of their workers.
    """

    def __init__(
        self,
        parts: Parts,
        plan: ArrayPlan,
        spans: list[slice],
        device: Device,
        source: Any,
        target: Any,
    ) -> None:
        self.must_yield, self.then, self.fills_out = False, parts.then, parts.fills_out
        self._parts, self._spans, self._dtype = parts, spans, plan.dtype
        self._device, self._source, self._target = device, source, target
        self._ready = device.mark()
        self._jobs = [Future[NDArray]() for _ in spans]
        for part, job in zip(parts.transfers, self._jobs, strict=True):
            part.source, part.job = Input(plan.dtype, (), NUMPY, None, _never, borrows=False), job
        # The waiter sets the first and then reads the second; the thread does the reverse.
        self._is_abandoned = False
        self._waker: Waker | None = None

    def start(self, scope: Scope, tag: object, timeout: object) -> Waitable[Any]:
        parts = self._parts
        if (started := scope.enqueue(parts.transfers[0], tag, timeout, parts.start_rest)) is parts:
            self.must_yield = parts.must_yield
            self._thread = service.in_own_thread(self._run, "nuvec-staging")
            self._thread.add_done_callback(partial(_fail_the_rest, self._jobs))
            self._ending = Pending(self._thread)
            return self
        return started

    def poll(self) -> bool:
        is_forked = self._parts.transfers[0].owner.session.forked
        return is_forked or (self._ending.poll() and self._parts.poll())

    def arm(self, waker: Waker) -> bool:
        self._parts.started[-1].waker = waker  # A service tells by this who waits for the call.
        return self._ending.arm(waker) and self._parts.arm(waker)

    def result(self) -> None:
        self._parts.result()
        self._thread.result(timeout=0)

    def abandon(self) -> Callable[[], None] | None:
        copy, self._is_abandoned = self._parts.abandon(), True
        if waker := self._waker:
            waker.wake()
        if self._parts.transfers[0].owner.session.forked or (self._thread.done() and not copy):
            return None

        def let_go() -> None:
            concurrent.futures.wait([self._thread])
            if copy:
                copy()

        return let_go

    def _run(self) -> None:
        device, started = self._device, self._parts.started
        shape = (self._spans[0].stop,)
        buffers = [devices.host_buffer(device, self._dtype, shape) for _ in started[:2]]
        self._ready()
        for index, buffer in enumerate(buffers):
            self._download(index, buffer)
        for index, part in enumerate(started):
            if not part.poll():
                block_for(partial(self._arm, part), math.inf)
            if self._is_abandoned:
                part.operation.notify(-1, 0)  # This thread's pipe is about to close.
                # The others still need the rest, and the caller is about to have the array again.
                for later in range(index + 2, len(started)):
                    self._download(later, np.empty(shape, self._dtype))
                return
            if not part.operation.complete:
                return
            span, buffer = self._spans[index], buffers[index % 2]
            device.upload(buffer[: span.stop - span.start], self._target[span])
            if index + 2 < len(started):
                self._download(index + 2, buffer)

    def _arm(self, part: Transfer, waker: Waker) -> bool:
        self._waker = waker
        return self._is_abandoned or part.operation.notify(waker.descriptor, waker.token)

    def _download(self, index: int, buffer: NDArray) -> None:
        part, span = self._parts.started[index], self._spans[index]
        if not part.operation.done:
            part.target = host = buffer[: span.stop - span.start]
            self._device.download(self._source[span], host)
            self._jobs[index].set_result(host)


def _fail_the_rest(jobs: list[Future[NDArray]], thread: Future[None]) -> None:
    """This tells the other ranks, who would otherwise wait for those pieces."""
    if error := thread.exception():
        for job in jobs:
            if not job.done():
                job.set_exception(error)
    jobs.clear()  # They hold the buffers, and the future keeps this callback.
