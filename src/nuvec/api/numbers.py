"""A Python number as the input of a reduction.

It travels as a 0-d array. But the kernels wrap an integer sum or product, so for those each rank
fills its own slot of a vector, and Python combines the slots exactly.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from nuvec.api.scope import Scope
from nuvec.errors import NuvecError
from nuvec.runtime.operations import CachedPlan, Transfer

DTYPES = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}

_EXACT: dict[str, tuple[int, Callable[..., int]]] = {"sum": (0, sum), "product": (1, math.prod)}
_INT64 = range(-(1 << 63), 1 << 63)


class _InputOverflowError(OverflowError, ValueError):
    pass


class _ResultOverflowError(OverflowError, NuvecError):
    pass


def prepare(
    scope: Scope, prepare_array: Callable[[Any, Any], Transfer], op: str, x: Any, out: object
) -> Transfer:
    """`prepare_array` is the same call, for an array and its `out`."""
    scope.plans.check_carries("a Python number, which MLX's ranks give another dtype")
    if out is not None:
        raise TypeError(f"out cannot go with a Python {type(x).__name__}. Use the result.")
    if type(x) is int and x not in _INT64:
        raise _InputOverflowError("x does not fit in a signed integer of 64 bits. Pass float(x).")
    if op == "mean" and isinstance(x, int):
        x = float(x)
    if type(x) is not int or op not in _EXACT:
        transfer = prepare_array(np.array(x, DTYPES[type(x)]), None)
        transfer.make_result = _item
        return transfer
    slots = np.full(scope.communicator.size, _EXACT[op][0], np.int64)
    slots[scope.communicator.rank] = x
    transfer = prepare_array(slots, None)
    plan = transfer.signature  # It must not pair with a real array of that shape.
    call = plan.call.rpartition(b" ")[0] + b" of a Python int"
    transfer.signature = CachedPlan(plan.name, call, plan.compiled)
    transfer.make_result = partial(_exact, op)
    return transfer


def _item(transfer: Transfer) -> Any:
    return None if transfer.target is None else transfer.target.item()


def _exact(op: str, transfer: Transfer) -> int | None:
    if transfer.target is None:  # This is not the root of a `reduce`.
        return None
    if (result := _EXACT[op][1](transfer.target.tolist())) not in _INT64:
        raise _ResultOverflowError(
            f"the {op} of the ranks' integers takes {result.bit_length() + 1} bits, and the most "
            "is 64. Pass float(x), or use all_gather_object.\nThe group is healthy."
        )
    return result
