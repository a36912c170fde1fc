"""Work that each rank does alone, and whose failure on one is the same error on all."""

from collections.abc import Callable
from typing import Any

from nuvec.errors import NuvecError
from nuvec.files.errors import Fault
from nuvec.files.peers import Peers

_KINDS = (ValueError, MemoryError, ImportError, TypeError)
_LONGEST_MESSAGE = 600  # MLX lists every tensor that is missing.


def together(peers: Peers, work: Callable[[], object] | None, type: Any = None) -> list[Any]:
    """Every rank's result, as `type` or `None`.

    Libraries raise all sorts for a model that they cannot read, so any other is a `ValueError`.
    """
    cause: Exception | None = None

    def attempt() -> tuple[object, tuple[int, str] | None]:
        nonlocal cause
        try:
            return work() if work else None, None
        except (Fault, NuvecError):
            raise
        except Exception as error:
            cause = error
            return None, _described(error)

    result: Any = type | None if type else None
    answers = peers.step(attempt, tuple[result, tuple[int, str] | None])
    failures = {rank: failure for rank, (_, failure) in enumerate(answers) if failure}
    if not failures:
        return [value for value, _ in answers]
    rank, (kind, message) = min(failures.items())
    if rank and len(failures) < len(answers):
        message = f"on rank {rank}: {message}"
    peers.has_failed = True
    raise _KINDS[kind % len(_KINDS)](message) from cause


def _described(error: Exception) -> tuple[int, str]:
    message = str(error).encode(errors="backslashreplace").decode()
    if len(message) > _LONGEST_MESSAGE:
        message = f"{message[:_LONGEST_MESSAGE]}..."
    if error.__class__ in _KINDS:
        return _KINDS.index(error.__class__), message
    return int(isinstance(error, MemoryError)), f"{error.__class__.__name__}: {message}"
