"""The ways in which a request can fail."""

from nuvec.errors import NuvecError


class OverloadedError(NuvecError):
    """As many requests as are allowed are running and waiting already."""


class UnavailableError(NuvecError):
    """A rank is missing or hangs, or the service is not running. `__cause__` may say more."""


class HandlerError(NuvecError):
    """The handler or the step failed on `rank`. That rank's traceback is in the notes."""

    def __init__(self, message: str, rank: int = -1) -> None:
        super().__init__(message)
        self.rank = rank


def stalled(why: str) -> UnavailableError:
    return UnavailableError(f"the service is stalled: {why}")


def down(cause: Exception) -> UnavailableError:
    error = UnavailableError(f"the service is down until its group has formed again: {cause}")
    error.__cause__ = cause
    return error
