"""The wait for a receive from any rank. `protocol/calls/wildcard.py` has its rules."""

from collections.abc import Callable
from typing import Any, cast

from nuvec.protocol.calls.wildcard import Wildcard
from nuvec.protocol.communicator import Communicator
from nuvec.runtime.operations import Reception
from nuvec.runtime.session import Session
from nuvec.runtime.waiting.call import Defaults, Waitable
from nuvec.runtime.waiting.waiters import Waker


class AnyReception(Defaults):
    """A `Waitable`, started at once. The session's lock owns it."""

    def __init__(
        self,
        session: Session,
        communicator: Communicator,
        make_receives: Callable[[], list[Reception]],
        enqueue: Callable[[Reception], Waitable[Any]],
    ) -> None:
        """`make_receives` gives one per rank."""
        self._session, self._communicator = session, communicator
        self._make_receives, self._enqueue = make_receives, enqueue
        self._receives: list[Reception] = []
        session.do(self._start)
        self.must_yield = self._receives[0].must_yield

    def poll(self) -> bool:
        if self._session.forked:
            return True
        firsts = [receive.first for receive in self._receives if receive.first is not None]
        if firsts and not self._wildcard.chosen and not any(first.done for first in firsts):
            firsts[0].poll_any()
        return self._session.do(self._claim, None)

    def arm(self, waker: Waker) -> bool:
        return self._session.do(self._claim, waker)

    def result(self) -> Any:
        return cast(Reception, self._wildcard.chosen or self._receives[0]).result()

    def abandon(self) -> None:
        if not self._session.forked:
            self._session.do(self._wildcard.abandon)
            self._session.do(self._unlink)

    def _unlink(self) -> None:
        """The circle would keep its message until the collector came."""
        for receive in self._receives:
            receive.wildcard = None

    def _start(self) -> None:
        self._receives = self._make_receives()
        self._wildcard = wildcard = Wildcard(self._communicator, self._receives)
        for receive in self._receives:
            if self._enqueue(receive) is not receive:  # Whatever refuses one refuses the first.
                wildcard.chosen = receive
                return
            if receive.first is not None and receive.first.done:
                self._session.driver.collect(receive.topic)
        for receive in self._receives:  # Only now, so that all the messages that are in compete.
            receive.wildcard, receive.is_watched = wildcard, True
        wildcard.choose()

    def _claim(self, waker: Waker | None) -> bool:
        if self._wildcard.has_lost_its_message:
            self._wildcard.withdraw()
            self._start()
        wildcard, driver = self._wildcard, self._session.driver
        for receive in () if wildcard.chosen else self._receives:
            receive.waker = waker
            driver.collect(receive.topic)
        driver.perform()
        chosen = cast("Reception | None", wildcard.chosen)
        if chosen is not None:
            self._unlink()
        return chosen is not None and chosen.owner.claim(chosen, waker)
