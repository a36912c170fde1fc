"""What becomes of open groups when the process exits or forks."""

import concurrent.futures
import contextlib
import os
import sys
from collections.abc import Iterator

from nuvec.forming.member import members
from nuvec.net import service
from nuvec.observe import tracing
from nuvec.runtime import exiting
from nuvec.runtime.session import Session


class _Sessions:
    """Those with links open. Added to and removed from on the service loop."""

    def __init__(self) -> None:
        self._open: set[Session] = set()
        self._hooked = False

    def __iter__(self) -> Iterator[Session]:
        return iter(list(self._open))

    def add(self, session: Session) -> None:
        self._open.add(session)
        ending = session.driver.ending_of(session.rank.root)
        ending.add_done_callback(lambda _: self._open.discard(session))
        util = sys.modules.get("multiprocessing.util")
        if util and not self._hooked:
            # A child of multiprocessing may end in os._exit, which skips atexit.
            self._hooked = True
            util.Finalize(None, _close_all, exitpriority=0)

    def after_fork(self) -> None:
        for session in self:
            session.after_fork()
        self._open, self._hooked = set(), False


sessions = _Sessions()


def _close_all() -> None:
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    closings = []
    for session in sessions:
        closings.append(session.close(session.rank.root)[0])
        if interrupted:
            session.hurry()
    with contextlib.suppress(KeyboardInterrupt):
        concurrent.futures.wait(closings)
        tracing.wait_for_writers()
        # They would keep the service loop at work while the interpreter is taken apart.
        for member in list(members):
            service.call_soon(member.close)
            concurrent.futures.wait([member.ended])


exiting.handlers.append(_close_all)
os.register_at_fork(after_in_child=sessions.after_fork)
