"""What a rank tells rank 0 when the user's code has raised, and the error that comes of it."""

import traceback
from collections.abc import Iterable
from typing import NamedTuple

from nuvec import AbortedError, GroupTimeoutError, MismatchError, PeerLostError
from nuvec.serving.errors import HandlerError

RETURNED_EARLY = "returned while another rank's was still making calls"
# How long rank 0 waits for the other ranks' word of a failure, in which the real cause may be.
CAUSE_SECONDS = 1.0
_MAX_TEXT = 8000


class Failure(NamedTuple):
    """In this order, so that the least is the likeliest cause of the others."""

    is_consequence: bool
    is_mismatch: bool
    rank: int
    summary: str
    trace: str = ""
    is_timeout: bool = False
    type_name: str = ""  # of what was raised

    @classmethod
    def found(cls, rank: int, summary: str) -> "Failure":
        """One that was seen from outside, with nothing raised."""
        return cls(False, False, rank, _sendable(summary))


class ReturnedEarly(Exception):
    """This rank's closing call met another rank's ordinary one."""


def describe(error: BaseException, rank: int) -> Failure:
    if isinstance(error, ReturnedEarly):
        summary, type_name = RETURNED_EARLY, ""
    else:
        type_name = _sendable(type(error).__name__)
        summary = f"raised {''.join(traceback.format_exception_only(error)).strip()}"
    trace = "".join(traceback.format_exception(error))
    return Failure(
        is_consequence(error),
        isinstance(error, MismatchError),
        rank,
        _sendable(summary[:_MAX_TEXT]),
        _sendable(trace[-_MAX_TEXT:]),
        isinstance(error, GroupTimeoutError),
        type_name,
    )


def is_consequence(error: BaseException | None, depth: int = 16) -> bool:
    """Whether it follows from trouble on another rank, however the user's code has wrapped it."""
    if error is None or not depth:
        return False
    if isinstance(error, BaseExceptionGroup):
        return all(is_consequence(each, depth - 1) for each in error.exceptions)
    if isinstance(error, RuntimeError) and str(error).startswith("nuvec.PeerLostError"):
        return True  # MLX passes on only the text.
    behind = error.__cause__ or error.__context__
    # A rank that fails also leaves the groups that it has split off.
    return isinstance(error, AbortedError | PeerLostError) or is_consequence(behind, depth - 1)


def to_error(what: str, failures: Iterable[Failure], own: BaseException | None) -> HandlerError:
    """The likeliest cause, for rank 0's caller. `what` failed, and raised `own` on rank 0."""
    first = min(failures)
    text = f"{what} on rank {first.rank} {first.summary}"
    error = HandlerError(text, first.rank, first.type_name or None)
    if first.trace:
        error.add_note(f"On rank {first.rank}:\n{first.trace.rstrip()}")
    error.__cause__ = own if first.rank == 0 else None
    return error


def cause_of_outage(known: Exception | None, latest: Exception) -> Exception:
    """The later error, unless it only follows from the earlier one."""
    still_missing = isinstance(latest, GroupTimeoutError) and isinstance(known, PeerLostError)
    is_echo = isinstance(known, HandlerError) and is_consequence(latest)
    return known if known and (still_missing or is_echo) else latest


def _sendable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
