"""Hands a group's plans to C, for calls that are made with no Python."""

import functools
import time
from collections.abc import Callable

from nuvec.api.reductions import describe_all_reduce
from nuvec.api.scope import Scope
from nuvec.arrays import dtypes
from nuvec.arrays.dtypes import Reduction
from nuvec.config import thresholds
from nuvec.engines.native import NativeEngine
from nuvec.engines.program import bind
from nuvec.engines.templates import stretches, template
from nuvec.plans.all_gather import all_gather
from nuvec.plans.moves import Place, Plan
from nuvec.protocol.calls.flow_control import WINDOW
from nuvec.runtime.strands import Strand
from nuvec.wire import frames

COLLECTIVES = ("sum", "max", "min", "gather")  # in the order of nv_call_kind

MAX_COUNT = (1 << 31) - 1
_LARGEST_ELEMENT = 16
# Links that take longer are still made, but only while the program lets Python run.
_LINKING_SECONDS = 2.0

Links = tuple[int, ...]


def open_strand(scope: Scope) -> Strand:
    """Blocks while links are made. Once per group, which needs the native engine and two ranks."""
    session, communicator = scope.session, scope.communicator
    assert isinstance(session.engine, NativeEngine)
    strand = session.engine.open_strand(
        frames.strand_id(communicator.context),
        communicator.rank,
        [(link, communicator.name(rank)) for rank, link in enumerate(communicator.members)],
        (thresholds.EAGER_BYTES, WINDOW, scope.default_timeout),
    )
    session.add_strand(communicator, strand)
    for definition in definitions(scope.plans.place, communicator.members):
        strand.define(*definition)
    deadline = time.monotonic() + _LINKING_SECONDS
    while session.is_dialling(communicator) and time.monotonic() < deadline:
        time.sleep(0.002)
    return strand


@functools.lru_cache(maxsize=64)
def definitions(place: Place, links: Links) -> list[tuple[int, int, bytes, int, int, int]]:
    """Per collective and dtype: both numbers, then the fields of an `nv_collective`."""

    def templates(plan_at: Callable[[int], Plan], itemsize: int, limit: int) -> bytes:
        return b"".join(
            template(lambda count: bind(plan_at(count), links), stretch[phase :: place.period])
            for stretch in stretches(place.size, itemsize, limit)
            for phase in range(min(place.period, len(stretch)))
        )

    gathering = templates(functools.partial(all_gather, place), 1, MAX_COUNT * _LARGEST_ELEMENT)
    reducing: dict[object, bytes] = {}

    def reduction(op: str, name: str) -> tuple[bytes, int, int, int]:
        if name == "bfloat16" and not place.invariant:  # without the slow import of ml_dtypes
            return *reduction(op, "float16")[:3], dtypes.ELEMENTS.index(name)
        dtype = dtypes.named(name)
        describe = functools.partial(describe_all_reduce, op, place, dtype)
        # Only an invariant sum's plan depends on more than the size of an element.
        is_special = place.invariant and dtypes.rounds(dtype, dtypes.REDUCTIONS[op])
        key = dtype.name if is_special else dtype.itemsize
        if key not in reducing:
            reducing[key] = templates(lambda count: describe(count).plan, dtype.itemsize, MAX_COUNT)
        call = describe(0)
        return reducing[key], 1, call.reduction, call.element

    return [
        (kind, number, gathering, size, Reduction.SUM, 0)
        if op == "gather"
        else (kind, number, *reduction(op, name))
        for kind, op in enumerate(COLLECTIVES)
        for number, (name, size) in enumerate(dtypes.ELEMENT_SIZES.items())
        if size <= 8
    ]
