"""Making a rank's session fall silent, or end with no goodbye."""

import concurrent.futures
import weakref
from collections.abc import Iterable
from functools import partial

from nuvec.api.internal import Session

# A frozen rank wakes this long after its timeout, so that the others have given it up by then.
_OVERSLEEP = 1.0


def suspend(session: Session) -> None:
    """Neither speak nor notice anything, then wake to find the group gone."""
    session.fall_silent()
    if session.options.wire != "mlx":  # on MLX's wire the others wait for ever
        seconds = session.options.timeout + _OVERSLEEP
        session.host.call_later(seconds, partial(_wake, weakref.ref(session)))


def halt_together(sessions: Iterable[Session]) -> list[concurrent.futures.Future[None]]:
    """Close them so that none takes the others' going for a failure."""
    sessions = list(sessions)
    for session in sessions:
        session.fall_silent()
        if session.healing:
            session.healing.halt()
    return [session.halt() for session in sessions]


def _wake(sleeper: weakref.ref[Session]) -> None:
    if session := sleeper():
        session.strike("frozen")
