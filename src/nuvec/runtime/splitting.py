"""Runs the two parts of a split to their end, whatever the caller does: the others need them."""

import math
from concurrent.futures import Future
from functools import partial

from nuvec.protocol.communicator import Communicator
from nuvec.protocol.split import Split
from nuvec.runtime.operations import Transfer
from nuvec.runtime.session import Session
from nuvec.runtime.waiting.call import Pending


def start_split(session: Session, gather: Transfer, confirm: Transfer) -> Pending[Communicator]:
    """The `rest` of `gather`. `confirm` gets its input once the links are made, in bounded time."""
    confirm.holds = 1
    gather.owner.enqueue_further(confirm, gather, math.inf)
    splitting = _Splitting(session, gather, confirm)
    return Pending(splitting.outcome, partial(session.unless_forked, splitting.abandon))


class _Splitting:
    """Under the session's lock. Both parts gather one row from each rank into their `target`."""

    def __init__(self, session: Session, gather: Transfer, confirm: Transfer) -> None:
        self.outcome: Future[Communicator] = Future()
        self._rank, self._driver, self._now = session.rank, session.driver, session.host.now
        self._gather, self._confirm, self._parent = gather, confirm, gather.communicator
        self._split = Split(self._parent, gather, confirm)
        self._is_wanted = True
        self._rank.on_split(self._split)
        self._driver.when_done(gather, self._on_gathered)

    def abandon(self) -> None:
        """Nobody here will have the new group, so the others see this rank leave it."""
        self._is_wanted = False
        self._parent.on_abandoned(self._gather, flush=False)
        if self.outcome.done():
            self._close_child()

    def _close_child(self) -> None:
        if self._split.child:
            self._rank.close(self._split.child, self._now())

    def _on_gathered(self) -> None:
        gather, confirm = self._gather, self._confirm
        error = self._parent.on_returned(gather, gather.operation.complete)
        if error or confirm.cause:
            self._rank.on_gathered(self._split, None, self._now())
            self.outcome.set_exception(error or self._parent.error_for(confirm))
        else:
            assert gather.target is not None
            self._parent.count(gather, self._now())
            self._rank.on_gathered(self._split, gather.target.tolist(), self._now())
            self._driver.perform()
            self._driver.when_done(confirm, self._on_confirmed)

    def _on_confirmed(self) -> None:
        confirm, split, problems = self._confirm, self._split, None
        if confirm.operation.complete and confirm.target is not None:
            problems = [bytes(row).rstrip(b"\0").decode(errors="replace") for row in confirm.target]
        self._rank.on_confirmed(split, problems)
        error = self._parent.on_returned(confirm, problems is not None and not confirm.cause)
        if error or not self._is_wanted:
            self._close_child()
        if error:
            self.outcome.set_exception(error)
        else:
            assert split.child is not None
            self.outcome.set_result(split.child)
