"""Telling ranks that wait for a group that their job has ended.

A rank that knows forms once more, for a moment, with `handshake.ENDING` as its instance. No link
comes of that, but any rank that dials it or is dialled by it stops forming.
"""

import contextlib
import contextvars
from collections.abc import Iterator

from nuvec.errors import GroupClosedError

is_ending = contextvars.ContextVar("nuvec_is_ending", default=False)


class JobEnded(GroupClosedError):
    def __init__(self, message: str = "rank 0 has ended this job's service.") -> None:
        super().__init__(message)


@contextlib.contextmanager
def ending_the_job() -> Iterator[None]:
    """A forming that begins inside is such a farewell."""
    token = is_ending.set(True)
    try:
        yield
    finally:
        is_ending.reset(token)
