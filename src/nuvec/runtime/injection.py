"""The faults of `nuvec.testing`: making a rank fall silent, lag, or end with no goodbye."""

import weakref
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from nuvec.net.mending import Mender
from nuvec.protocol.failure import causes
from nuvec.runtime import process
from nuvec.runtime.session import Session

# A frozen rank wakes this long after its timeout, so that the others have given it up by then.
_OVERSLEEP = 1.0


@dataclass(frozen=True)
class Injector:
    """Those of one session are equal. A `peer` is numbered as in the job."""

    _session: Session

    def is_linked(self, peer: int) -> bool:
        return self._place_of(peer) in self._session.traffic()

    def mender_of(self, peer: int) -> Mender | None:
        return self._session.engine.menders.get(self._place_of(peer))

    def mute(self, peer: int) -> None:
        """Pass nothing to or from that rank, not even a connection's end."""
        self._mute({self._place_of(peer)})

    def note_cut(self) -> None:
        """Believe what the kernel would say at both ends of a link that is really cut."""
        self._session.do(setattr, self._session.driver, "is_cut_off", True)

    def delay(self, seconds: float) -> None:
        """From now on, start each collective and send this long after its call."""
        self._session.do(setattr, self._session.rank.outbox, "delay", seconds)

    def suspend(self) -> None:
        """Neither speak nor notice anything, then wake to find the group gone."""
        session = self._session
        self._fall_silent()
        if session.options.wire != "mlx":  # on MLX's wire the others wait for ever
            seconds = session.options.timeout + _OVERSLEEP
            session.host.call_later(seconds, partial(_wake, weakref.ref(session)))

    def strike(self, how: str) -> None:
        """End as a killed process would. Its own calls raise that it was `how` by the test."""
        rank = self._session.rank
        self._fall_silent(for_good=True)
        self._session.halt(causes.struck(rank.job.rank, rank.root.name, how))

    @staticmethod
    def halt_together(injectors: Iterable["Injector"]) -> list[Future[None]]:
        """Close their groups so that none takes the others' going for a failure."""
        injectors = list(injectors)
        for each in injectors:
            each._fall_silent(for_good=True)
        return [each._session.halt() for each in injectors]

    @staticmethod
    def of_this_process() -> set["Injector"]:
        return set(map(Injector, process.sessions))

    def _place_of(self, peer: int) -> int:
        members = self._session.rank.job_ranks
        return members.index(peer) if peer in members else -1

    def _mute(self, places: set[int]) -> None:
        for link, place in enumerate(self._session.peers):
            if place in places:
                self._session.engine.mute(link, True)

    def _fall_silent(self, for_good: bool = False) -> None:
        session = self._session

        def stop() -> None:
            session.rank.detector.stopped = session.driver.is_suspended = True
            self._mute(set(session.peers) - {session.rank.job.rank})

        session.do(stop)
        if session.healing:
            session.healing.fall_silent()
            if for_good:
                session.healing.halt()


def _wake(sleeper: weakref.ref[Session]) -> None:
    if session := sleeper():
        Injector(session).strike("frozen")
