"""Asking every rank for its snapshot, and answering. None of it needs the program's loop.

Questions and answers travel as alarms, on the control connections. So they queue behind no data,
and the native engine passes them on even while its rank's Python cannot run.
"""

import logging
import os
import socket
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

import msgspec

from nuvec.engines.base import Engine
from nuvec.observe import snapshot
from nuvec.observe.snapshot import NativeCalls
from nuvec.protocol.failure.lifecycle import Phase
from nuvec.protocol.rank import Rank
from nuvec.runtime.host import Host
from nuvec.wire import control, notices, status
from nuvec.wire.notices import StatusAnswer, StatusQuery
from nuvec.wire.status import Reply, Snapshot, Survey

logger = logging.getLogger("nuvec")

# The second gives a rank that could not run during the first the time to read what has come.
_WAITS = (0.5, 0.1)
WAIT_SECONDS = sum(_WAITS)
_PIECE_BYTES = control.MAX_PAYLOAD - 256


@dataclass
class _Round:
    futures: list[Future[Survey]]
    replies: dict[int, Reply]
    asked_at: float
    missing: set[int]
    pieces: dict[int, bytes] = field(default_factory=lambda: defaultdict(bytes))


class Surveys:
    """Under the session's lock. One runs at a time, so that polling cannot flood the links."""

    def __init__(
        self,
        rank: Rank,
        engine: Engine,
        host: Host,
        locked: Callable[..., None],
        refresh: Callable[[], dict[bytes, NativeCalls]],
    ) -> None:
        """`refresh` tells the protocol what has finished, and gives native code's calls."""
        self._rank, self._engine, self._host = rank, engine, host
        self._locked, self._refresh = locked, refresh
        self._round: _Round | None = None
        self._number = 0
        self._next: list[Future[Survey]] = []

    def start(self, everyone: bool) -> Future[Survey]:
        future: Future[Survey] = Future()
        future.set_running_or_notify_cancel()
        if not (everyone and self._can_speak):
            future.set_result(Survey(self._rank.job.addresses, [self._own_reply()], False))
        else:
            self._next.append(future)
            if self._round is None:
                self._begin()
        return future

    def on_notice(self, sender: int, notice: StatusQuery | StatusAnswer, now: float) -> None:
        try:
            if isinstance(notice, StatusQuery):
                self._answer(sender, notice.number)
            else:
                self._on_answer(sender, notice, now)
        except Exception:  # Looking at a job must never end it.
            logger.exception("a status from or for rank %d is lost", sender)

    def _on_answer(self, sender: int, notice: StatusAnswer, now: float) -> None:
        round = self._round
        if round and (notice.asker, notice.number) == (self._rank.job.rank, self._number):
            round.pieces[sender] += notice.piece
            if notice.is_last:
                theirs = status.unpack(round.pieces.pop(sender))
                round.replies[sender] = Reply(theirs, round.asked_at, now - notice.seconds)
                round.missing.discard(sender)
                if not round.missing:
                    self._end()

    @property
    def _can_speak(self) -> bool:
        return self._rank.root.life.phase in (Phase.OPEN, Phase.CLOSING)

    def _take(self) -> tuple[Snapshot, float]:
        native, now = self._refresh(), self._host.now()
        process = socket.gethostname(), os.getpid(), self._engine.name
        wires = {peer: mender.status() for peer, mender in list(self._engine.menders.items())}
        taken = snapshot.take(self._rank, native, process, now)
        return msgspec.structs.replace(taken, wires=wires), now

    def _own_reply(self) -> Reply:
        own, now = self._take()
        return Reply(own, now, now)

    def _answer(self, asker: int, number: int) -> None:
        if self._can_speak:
            own, taken_at = self._take()
            data = status.pack(own)
            for start in range(0, len(data), _PIECE_BYTES):
                end, seconds = start + _PIECE_BYTES, self._host.now() - taken_at
                answer = StatusAnswer(
                    b"", asker, number, seconds, end >= len(data), data[start:end]
                )
                self._engine.alarm(notices.encode(answer))

    def _begin(self) -> None:
        root = self._rank.root
        missing = set(range(root.size)) - {root.rank, *root.departures.causes}
        replies = {root.rank: self._own_reply()}
        self._round, self._next = _Round(self._next, replies, self._host.now(), missing), []
        self._number += 1
        if missing and self._can_speak:
            self._engine.alarm(notices.encode(StatusQuery(b"", self._number)))
            self._wait(self._number, _WAITS)
        else:
            self._end()

    def _wait(self, number: int, waits: tuple[float, ...]) -> None:
        if self._round and number == self._number:
            if waits:
                self._host.call_later(waits[0], lambda: self._locked(self._wait, number, waits[1:]))
            else:
                self._end()

    def _end(self) -> None:
        round, self._round = self._round, None
        assert round is not None
        if round.missing:  # It may have learnt why meanwhile.
            round.replies[self._rank.job.rank] = self._own_reply()
        survey = Survey(self._rank.job.addresses, list(round.replies.values()), self._can_speak)
        for future in round.futures:
            future.set_result(survey)
        if self._next and self._round is None:
            self._begin()
