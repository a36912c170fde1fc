"""The handle of a call that has started.

One party *drives* it: the first thread to wait, since that is fastest, or else the background.
The driver ends it, and everyone else waits for that.
"""

import copy
import math
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

import nuvec
from nuvec.api.internal import (
    Started,
    Waker,
    block_for,
    ctrl_c,
    give_up,
    on_service_loop,
    waitable_of,
)
from nuvec.torch.errors import left_out, translated
from nuvec.torch.tensors import Tensor

# A call of nuvec's, and what puts its result into torch's tensors.
Part: TypeAlias = tuple[Started[Any], Callable[[Any], Any] | None]


def run(parts: list[Part]) -> Any:
    """Wait for all of them. Gives what the last one's function does."""
    value = None
    try:
        for call, store in parts:
            result = nuvec.wait(call)
            value = store(result) if store else None
    except BaseException as error:
        for call, _ in parts:
            call.close()
        if isinstance(error, nuvec.NuvecError):
            raise translated(error) from error
        raise
    return value


class Finished(dist.Work):  # type: ignore[misc]
    """A call that has ended, as a synchronous one has when it returns."""

    _error: Exception | None = None

    def __init__(self, outputs: list[Tensor]) -> None:
        super().__init__()
        self._outputs = outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def result(self) -> list[Tensor]:
        if not self.is_completed():
            raise RuntimeError("the work has not completed. Call wait() before result().")
        return _outcome(self._outputs, self._error)

    def get_future(self) -> Any:
        promise, future = _new_future(self._outputs)
        promise.set_result((self._outputs, None))
        return future

    def get_future_result(self) -> Any:
        raise left_out("Work.get_future_result")


class Work(Finished):
    def __init__(
        self,
        parts: list[Part],
        outputs: list[Tensor],
        submit: Callable[[Callable[[], None]], None],
        on_end: Callable[["Work"], object],
        patience: float = math.inf,
    ) -> None:
        """`submit` runs a function in a thread that may block.

        `patience` bounds a wait that has no timeout, and then cancels the call. It is for receives,
        whose time starts at the wait, as under gloo.
        """
        super().__init__(outputs)
        self._submit, self._on_end, self._patience = submit, on_end, patience
        self._lock = threading.Lock()  # owns the next six
        self._parts = parts  # empty once someone has begun to end it
        self._is_driven = False
        self._waitables = [waitable_of(call) for call, _ in parts]  # until a wait has returned
        self._waker: Waker | None = None  # while the background drives
        self._promise: Any = None
        self._has_outcome = False
        self._future: Any = None
        self._source: int | None = None
        self._ending_thread = 0
        self._has_ended = False
        self._unended = threading.Lock()  # held until then; much cheaper than an Event
        self._unended.acquire()
        ctrl_c.hold(self)  # `wait` cannot protect its own first instruction.

    @ctrl_c.protected
    def wait(self, timeout: timedelta | None = None) -> bool:
        """With a `timeout` that runs out, it raises, and the call goes on. Ctrl-C cancels it."""
        seconds = timeout.total_seconds() if timeout else 0.0
        try:
            has_ended = self.join(seconds if seconds > 0 else self._patience)
        except BaseException:
            self.interrupt()
            raise
        if not has_ended:
            if seconds > 0:
                text = f"Work.wait timed out after {seconds:g} s. The call goes on."
                raise translated(nuvec.GroupTimeoutError(text))
            text = f"no message came in {self._patience:g} s."
            self.cancel(translated(nuvec.GroupTimeoutError(text)))
            self.join(math.inf)
        waitables, self._waitables = self._waitables, []
        _outcome(self._outputs, self._error)
        ctrl_c.undo_with(self._take_back, waitables)
        return True

    def is_completed(self) -> bool:
        if not self._has_outcome:
            self.drive_in_background()
        return self._has_outcome

    @ctrl_c.protected
    def get_future(self) -> Any:
        with self._lock:
            is_late = self._future is None and self._has_outcome
            if self._future is None:
                self._promise, self._future = _new_future(self._outputs)
        if is_late:
            self._promise.set_result((self._outputs, self._error))
        self.drive_in_background()
        return self._future

    def _source_rank(self) -> int:
        if self._source is None:
            raise RuntimeError("only a receive that has completed has a source rank")
        return self._source

    source_rank = _source_rank

    # For the process group

    @ctrl_c.protected
    def join(self, seconds: float) -> bool:
        """Wait for the end, good or bad. Returns whether it came in time."""
        if self._has_ended or self._ending_thread == threading.get_ident():
            return True
        if parts := self._claim():
            return self._drive(parts, seconds)
        ctrl_c.sleep(self._wait_for_driver, time.monotonic() + seconds)
        return self._has_ended

    def drive_in_background(self) -> None:
        """Unless it has a driver."""
        if not self._is_driven:
            self._hand_to_background()

    def interrupt(self) -> None:
        """Ctrl-C is a cancel: the tensors are the caller's again, and a message stays."""
        self.cancel(_interrupted())
        self.join(math.inf)
        self._take_back(self._waitables)

    def cancel(self, error: Exception) -> None:
        """End it now, unless its end has begun. The background must be its driver."""
        if parts := self._take_parts():
            for call, _ in parts:
                call.close()
            self._end(error)

    def _take_back(self, waitables: list[Any]) -> None:
        if waitables and self._error is None and self._future is None:
            self._error = _interrupted()
            for waitable in waitables:
                give_up(waitable)

    @ctrl_c.protected
    def _hand_to_background(self) -> None:
        if self._claim():
            self._watch()

    def _wait_for_driver(self, seconds: float) -> bool:
        if not self._has_ended and self._unended.acquire(timeout=seconds):
            self._unended.release()
        return self._has_ended

    def _claim(self) -> list[Part] | None:
        with self._lock:
            was_driven, self._is_driven = self._is_driven, True
            return None if was_driven else self._parts

    def _drive(self, parts: list[Part], seconds: float) -> bool:
        deadline, is_ready = time.monotonic() + seconds, False
        try:
            is_ready = all(
                waitable.poll() or block_for(waitable.arm, deadline - time.monotonic())
                for waitable in (waitable_of(call) for call, _ in parts)
            )
        finally:
            if not is_ready:  # after Ctrl-C too
                self._watch()
        if is_ready:
            self._finish()
        return is_ready or self._has_ended  # Another thread's wait may have cancelled a receive.

    def _watch(self) -> None:
        with self._lock:
            if not self._parts:
                return
            waker = self._waker = on_service_loop(self._watch)
            if not all(waitable_of(call).arm(waker) for call, _ in self._parts):
                return
            waker.cancel()
        self._submit(self._finish)

    def _take_parts(self) -> list[Part]:
        with self._lock:
            parts, self._parts = self._parts, []
            if self._waker:
                self._waker.cancel()
            return parts

    def _finish(self) -> None:
        if not (parts := self._take_parts()):
            return
        try:
            self._source = run(parts)
        except Exception as error:
            self._end(error)
        except BaseException:
            self._end(RuntimeError("the call was interrupted while its result was being stored"))
            raise
        else:
            self._end(None)

    def _end(self, error: Exception | None) -> None:
        with self._lock:
            self._error, self._has_outcome, promise = error, True, self._promise
        try:
            if promise:
                self._ending_thread = threading.get_ident()  # Its callbacks may wait for this work.
                promise.set_result((self._outputs, error))
        finally:
            self._has_ended = True
            self._unended.release()
            ctrl_c.release(self)
            self._on_end(self)


def _interrupted() -> RuntimeError:
    return RuntimeError("the call was cancelled by Ctrl-C")


def _new_future(outputs: list[Tensor]) -> tuple[Any, Any]:
    """A promise that takes the outputs and an error, and the future that gives or raises them."""
    # With its devices, a future makes a waiter's stream wait for what its callbacks have queued.
    devices = list({tensor.device for tensor in outputs if tensor.is_cuda})
    # C++ sees a failure only where a callback raised. It would take the error given to
    # `set_exception` for tensors, and crash.
    promise = torch.futures.Future(devices=devices)
    return promise, promise.then(lambda done: _outcome(*done.value()))


def _outcome(outputs: list[Tensor], error: Exception | None) -> list[Tensor]:
    if error:
        # A copy, whose traceback makes no cycle with the work that holds the original.
        raise copy.copy(error) from error.__cause__
    return outputs
