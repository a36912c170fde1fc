"""Telling ranks that wait for a group that their job has ended.

A rank that knows forms once more, for a moment, with `handshake.ENDING` as its instance. No link
comes of that, but any rank that dials it or is dialled by it stops forming.

Workers pass it on, for a little longer than rank 0. So that this cannot end the next job on the
same ports, a rank that was not in the service takes only rank 0's word.
"""

import contextlib
import contextvars
from collections.abc import Iterator

from nuvec.errors import GroupClosedError

is_ending = contextvars.ContextVar("nuvec_is_ending", default=False)
has_served = contextvars.ContextVar("nuvec_has_served", default=False)


class JobEnded(GroupClosedError):
    def __init__(
        self, message: str = "rank 0 has ended this job's service.", told_by: int = 0
    ) -> None:
        super().__init__(message)
        self.told_by = told_by


@contextlib.contextmanager
def forming_with(flag: contextvars.ContextVar[bool], value: bool = True) -> Iterator[None]:
    """Set one of the above for the formings that begin inside."""
    token = flag.set(value)
    try:
        yield
    finally:
        flag.reset(token)
