"""The wait for a receive from any rank. `protocol/calls/wildcard.py` has its rules."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from nuvec.engines.base import Operation
from nuvec.protocol.calls.wildcard import Wildcard
from nuvec.protocol.communicator import Communicator
from nuvec.runtime.operations import Reception
from nuvec.runtime.session import Session
from nuvec.runtime.waiting.call import Defaults, Waitable
from nuvec.runtime.waiting.waiters import Waker

_is_done = attrgetter("done")


class AnyReception(Defaults):
    """A `Waitable`, started at once. The session's lock owns it."""

    def __init__(
        self,
        session: Session,
        communicator: Communicator,
        make_receive: Callable[[int], Reception],
        enqueue: Callable[[Reception], Waitable[Any]],
    ) -> None:
        self._session, self._communicator = session, communicator
        self._make_receive, self._enqueue = make_receive, enqueue
        session.do(self._start)

    def poll(self) -> bool:
        if self._session.forked:
            return True
        firsts = self._firsts
        if firsts and not self._wildcard.chosen and not any(map(_is_done, firsts)):
            firsts[0].poll_any()
        return self._session.do(self._claim, None)

    def arm(self, waker: Waker) -> bool:
        return self._session.do(self._claim, waker)

    def result(self) -> Any:
        chosen: Any = self._wildcard.chosen or self._receives[0]
        return chosen.result()

    def abandon(self) -> None:
        if not self._session.forked:
            self._session.do(self._wildcard.abandon)
            self._session.do(self._unlink)

    def _unlink(self) -> None:
        """The circle would keep its message until the collector came."""
        for receive in self._receives:
            receive.wildcard = None

    def _start(self) -> None:
        self._receives: list[Reception] = []
        self._firsts: list[Operation] = []
        self._wildcard = wildcard = Wildcard(self._communicator, self._receives)
        for peer in range(self._communicator.size):
            receive = self._make_receive(peer)
            started = self._enqueue(receive)
            self._receives.append(receive)
            self.must_yield |= started.must_yield
            if started is not receive:  # It is refused.
                return wildcard.keep_only(receive)
            if first := receive.first:
                self._firsts.append(first)
                if first.done:
                    self._session.driver.collect(receive.topic)
        for receive in self._receives:  # Only now, so that all the messages that are in compete.
            receive.wildcard, receive.is_watched = wildcard, True
        wildcard.choose()

    def _claim(self, waker: Waker | None) -> bool:
        wildcard = self._wildcard
        if wildcard.chosen and wildcard.has_lost_its_message:
            wildcard.keep_only(None)
            self._unlink()
            self._start()
            wildcard = self._wildcard
        if not wildcard.chosen:
            driver = self._session.driver
            for receive in self._receives:
                receive.waker, receive.is_watched = waker, False  # It chooses by itself, below.
                driver.collect(receive.topic)
                receive.is_watched = True
            driver.perform()  # Earlier calls choose first, or this one could overtake a message.
            wildcard.choose()
        chosen: Any = wildcard.chosen
        if chosen is None:
            return False
        self._unlink()
        return bool(chosen.owner.claim(chosen, waker))
