"""Records a rank's calls for `nuvec trace`, and compares its clock with its peers'.

A call only appends a tuple. A thread writes those out, so a slow disk delays neither calls nor the
service loop.
"""

import contextlib
import functools
import itertools
import logging
import os
import secrets
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nuvec.config import variables
from nuvec.config.options import TRACE
from nuvec.errors import ConfigError
from nuvec.observe import trace_format
from nuvec.observe.trace_files import TraceFiles
from nuvec.protocol.actions import Tell
from nuvec.protocol.calls.matching import ANYTHING, Receive
from nuvec.protocol.calls.requests import ALL, Request, label
from nuvec.protocol.failure.lifecycle import Phase
from nuvec.runtime.session import Session
from nuvec.wire import notices

logger = logging.getLogger("nuvec")

_PERIOD = 0.5
_CLOCK_MESSAGES = 6  # to and fro with each peer, each period
_BATCH_CALLS = 2048  # so that encoding never keeps the GIL for long
_MAX_UNWRITTEN = 1 << 17  # if the disk falls behind, the oldest are dropped
_MAX_UNFINISHED = 1000
_TIME_TO_FINISH = 5.0
_THREAD = "nuvec-trace"


def record_if_asked(session: Session) -> None:
    """Before the session starts. Raises `ConfigError` if the folder cannot be written."""
    if TRACE not in os.environ:
        return
    folder = Path(variables.path(TRACE)).expanduser().absolute()
    rank = session.rank.job_ranks[session.rank.job.rank]
    header = trace_format.Header(secrets.token_hex(8), rank, socket.gethostname(), *_clock())
    try:
        files = TraceFiles(folder, header)
    except OSError as error:
        problem = f"must name a folder that can be written: {error}"
        raise ConfigError(f"{variables.shown(TRACE)} {problem}") from None
    session.rank.outbox.tracer = Recorder(session, files)


def wait_for_writers() -> None:
    """At exit, once every group has ended."""
    for thread in threading.enumerate():
        if thread.name == _THREAD:
            thread.join(_TIME_TO_FINISH)


class Recorder:
    """A `Tracer`. The session's lock owns it, and its thread owns the files."""

    def __init__(self, session: Session, files: TraceFiles) -> None:
        self._session, self._rank, self._files = session, session.rank, files
        self._calls: deque[Any] = deque(maxlen=_MAX_UNWRITTEN)  # with the fields of `trace.Call`
        self._offsets: dict[int, trace_format.Offset] = {}  # the latest, by peer
        self._ended = threading.Event()
        ending = session.driver.ending_of(session.rank.root)
        ending.add_done_callback(lambda _: self._ended.set())
        session.host.call_later(0, functools.partial(session.locked, self._compare_clocks))
        threading.Thread(target=self._write_until_the_end, name=_THREAD, daemon=True).start()

    def on_returned(self, context: bytes, request: Request, now: float) -> None:
        self._calls.append(_fields(context, request, now, ""))

    def on_ended(self, context: bytes, request: Request, outcome: str) -> None:
        wildcard = getattr(request, "wildcard", None)
        if wildcard and request is not wildcard.chosen:  # It is only one of a call's receives.
            return
        if outcome != "cancelled" or not request.is_further_part:
            self._calls.append(_unsuccessful(context, request, time.monotonic(), outcome))

    def on_clock(self, peer: int, notice: notices.Clock) -> None:
        """The peer read its clock after this rank sent `echo`, and before now."""
        now = time.monotonic()
        if notice.echo is not None:
            new = trace_format.Offset(
                notice.clock, now, notice.sent - now, notice.sent - notice.echo
            )
            old = self._offsets.get(peer)
            if old and now - old.at < _PERIOD / 2:
                new = old._replace(least=max(old.least, new.least), most=min(old.most, new.most))
            self._offsets[peer] = new
        if notice.more > 0:
            self._tell_time(peer, notice.sent, min(notice.more, _CLOCK_MESSAGES) - 1)

    def _compare_clocks(self) -> None:
        if self._session.options.wire != "mlx":  # which carries no notices
            for peer in self._rank.outbox.linked:
                if peer > self._rank.job.rank:
                    self._tell_time(peer, None, _CLOCK_MESSAGES - 1)

    def _tell_time(self, peer: int, echo: float | None, more: int) -> None:
        root = self._rank.root
        if root.life.phase is Phase.OPEN and peer not in root.departures.causes:
            notice = notices.Clock(b"", _clock()[0], time.monotonic(), echo, more)
            self._rank.outbox.add(Tell(peer, notice))

    def _write_until_the_end(self) -> None:
        try:
            with contextlib.closing(self._files):
                is_last = False
                while not is_last:
                    is_last = self._ended.wait(_PERIOD)
                    calls, state = self._session.do(self._take)
                    sync = bool(calls) and not is_last
                    self._files.write(_batches(calls, state.offsets), state, sync)
                    self._session.locked(self._compare_clocks)
        except OSError as error:
            logger.warning("Rank %d has stopped its trace: %s", self._rank.job.rank, error)
        finally:
            self._session.do(setattr, self._rank.outbox, "tracer", None)

    def _take(self) -> tuple[deque[Any], trace_format.State]:
        calls, self._calls = self._calls, deque(maxlen=_MAX_UNWRITTEN)
        now = time.monotonic()
        unfinished: dict[object, Any] = {}  # A call may be several requests.
        for context, request in itertools.islice(self._in_flight(), _MAX_UNFINISHED):
            call = getattr(request, "wildcard", None) or request.started
            unfinished.setdefault(call, _unsuccessful(context, request, now, "unfinished"))
        return calls, trace_format.State(list(unfinished.values()), list(self._offsets.values()))

    def _in_flight(self) -> Iterator[tuple[bytes, Request]]:
        for context, communicator in self._rank.communicators.items():
            for request in communicator.requests.transfers.values():
                if not request.abandoned:
                    yield context, request
            for state in communicator.tags:
                for mailbox in state.mailboxes.values():
                    yield from ((context, receive) for receive in mailbox.waiting)


def _fields(context: bytes, request: Request, now: float, outcome: str) -> Any:
    """A plain tuple, which takes a third of the time of a `trace.Call`."""
    signature, tag = request.signature, request.tag
    return (
        request.started,
        now,
        outcome,
        signature.name,
        signature.call,
        None if tag is None else label(tag),
        request.number if tag is None else request.position,
        request.peer,
        request.size,
        context,
    )


def _unsuccessful(context: bytes, request: Request, now: float, outcome: str) -> trace_format.Call:
    call = trace_format.Call(*_fields(context, request, now, outcome))
    has_no_sender = isinstance(request, Receive) and request.expected == ANYTHING
    return call._replace(peer=ALL) if has_no_sender else call


def _batches(calls: deque[Any], offsets: list[trace_format.Offset]) -> Iterator[trace_format.Batch]:
    rest = iter(calls)
    while some := list(itertools.islice(rest, _BATCH_CALLS)):
        yield trace_format.Batch(some, offsets)


@functools.cache
def _clock() -> tuple[bytes, float]:
    """A name for this process's monotonic clock, and the time of day at which it showed 0."""
    # Being preempted between the two readings can only make the difference smaller.
    return secrets.token_bytes(8), max(time.time() - time.monotonic() for _ in range(5))
