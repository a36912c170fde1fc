"""The ways in which a request can fail."""

from nuvec.errors import NuvecError


class OverloadedError(NuvecError):
    """As many requests as are allowed are running and waiting already."""


class OverBudgetError(OverloadedError, ValueError):
    """The request costs more than the whole budget, so it could never run."""


class UnavailableError(NuvecError):
    """A rank is missing or hangs, or the service is not running. `__cause__` may say more."""


class HandlerError(NuvecError):
    """The handler, the step or `load` failed on `rank`. That rank's traceback is in the notes.

    `type_name` is the class of what was raised, such as `"KeyError"`, or `None` if nothing was.
    """

    def __init__(self, message: str, rank: int = -1, type_name: str | None = None) -> None:
        super().__init__(message)
        self.rank, self.type_name = rank, type_name


def stalled(why: str) -> UnavailableError:
    return UnavailableError(f"the service is stalled: {why}")


def down(cause: Exception) -> UnavailableError:
    error = UnavailableError(f"the service is down until its group has formed again: {cause}")
    error.__cause__ = cause
    return error
