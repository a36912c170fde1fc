"""From the bytes that a peer sent to an array, checked before use."""

from collections.abc import Generator
from typing import Any

import numpy as np

from nuvec.api.scope import Scope
from nuvec.arrays.dtypes import NDArray
from nuvec.config import thresholds
from nuvec.protocol.failure import causes
from nuvec.runtime.waiting import waiters
from nuvec.wire import calls
from nuvec.wire.frames import ProtocolError


def array(scope: Scope, sender: int, description: str, data: Any) -> NDArray:
    try:
        dtype, shape, size = calls.read_description(description)
        if size != len(data):
            raise ProtocolError(f"too many or too few bytes for {description}")
        return np.ndarray(shape, dtype, data)
    except (ProtocolError, ValueError) as error:
        raise garbled(scope, sender, f"an array that cannot be read: {error}") from None


def copy_in_turns(alias: NDArray, out: object, result: NDArray) -> Generator[Any, Any, object]:
    """Fill an `out` that the engine could not write to, through its `alias`."""
    if result.nbytes <= thresholds.COPY_BYTES:
        alias[...] = result
        return out
    axis = int(np.argmax(result.shape))
    alias, result = np.moveaxis(alias, axis, 0), np.moveaxis(result, axis, 0)
    rows = max(1, thresholds.COPY_BYTES * len(result) // result.nbytes)
    for start in range(0, len(result), rows):
        alias[start : start + rows] = result[start : start + rows]
        yield from waiters.checkpoint()
    return out


def garbled(scope: Scope, sender: int, problem: str) -> Exception:
    """Fail the group, since a peer has sent what no rank sends. Gives the error to raise."""
    cause = causes.garbled(sender, scope.communicator.name, problem)
    scope.session.fail(scope.communicator, cause)
    return causes.to_error(cause)
