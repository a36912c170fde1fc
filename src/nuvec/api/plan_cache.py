"""From a call's description to the program that an engine runs for it, cached."""

import math
from bisect import bisect_right
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from nuvec.arrays import dtypes
from nuvec.arrays.dtypes import DType, NDArray, Reduction
from nuvec.arrays.inputs import native
from nuvec.engines.base import Engine
from nuvec.engines.program import Program, bind
from nuvec.engines.templates import stretches
from nuvec.errors import ConfigError
from nuvec.plans import direct, message, mlx
from nuvec.plans.moves import Place, Plan
from nuvec.runtime.operations import CachedPlan
from nuvec.wire import calls
from nuvec.wire.frames import MAX_ARRAY

Shape = tuple[int, ...]
T = TypeVar("T")

_CACHED = 512
_LARGEST_FROM_TEMPLATE = 64 << 20  # bytes. Past that, planning is no part of the time.


@dataclass(frozen=True, slots=True)
class Collective:
    """All that the cache has to know of a call."""

    name: str
    detail: str  # what else the ranks must agree on, as an error would show it
    plan: Plan
    reduction: Reduction = Reduction.SUM
    element: int = 0
    # Gives the result's shape, if that is not the input's. Raises for an input's that will not do.
    reshape: Callable[[Shape], Shape] | None = None
    scales: bool = True  # its plan depends on the input's shape only through the count
    in_place: bool = False  # the output may be the input
    on_mlx: Callable[[Place, int], Plan] | None = None  # its plan for so many of MLX's wires
    is_small: bool = False  # it may take the direct route


# Takes a `Place`, then the arguments that the cache was given. Raises for ones that will not do.
Describe: TypeAlias = Callable[..., Collective]


class ArrayPlan(CachedPlan, frozen=True):
    """For a call that decides the shape of its result."""

    dtype: DType
    shape: Shape
    allocate: Callable[[], NDArray]
    size: int  # of the input
    note: bytes
    in_place: bool


def checked_size(dtype: DType, shape: Shape, growth: int = 1) -> int:
    """`growth` is how many times larger the array is on its way."""
    size = math.prod(shape) * dtype.itemsize
    if size * growth > MAX_ARRAY:
        limit = MAX_ARRAY // growth >> 30
        raise ValueError(f"{calls.describe(dtype, shape)} is over the limit of {limit} GiB")
    return size


class _Family:
    """The calls that differ only in their length. The first has a plan; the rest, templates."""

    def __init__(self, call: Collective, stretches: list[range]) -> None:
        self.call, self.text, self.stretches = call, _text(call), stretches
        self.starts = [stretch.start for stretch in stretches]
        self.templates: dict[tuple[int, int], Callable[[int], Any]] = {}  # by stretch and phase


class PlanCache:
    """The plans of nuvec's own wire. `links[rank]` is the engine's link to each rank.

    With `is_direct`, the ranks have links to their partners, which small collectives take.
    """

    def __init__(
        self, engine: Engine, place: Place, links: Sequence[int], is_direct: bool = False
    ) -> None:
        self._engine, self._place, self._links = engine, place, links
        self._is_direct = is_direct
        self.arrays: dict[tuple[Any, ...], ArrayPlan] = {}
        self._others: dict[tuple[Any, ...], CachedPlan] = {}
        self._families: dict[tuple[Any, ...], _Family] = {}
        self._messages: dict[tuple[Callable[[int], Plan], int], Any] = {}
        self._period = place.period

    @property
    def place(self) -> Place:
        return self._place

    def for_members(self, rank: int, members: Sequence[int]) -> "PlanCache":
        """The cache of a group that is split from this one."""
        place = self._place._replace(rank=rank, size=len(members))
        is_direct = self._is_direct and direct.serves(members, self._links)
        return PlanCache(self._engine, place, members, is_direct)

    def get(self, describe: Describe, *details: Hashable) -> CachedPlan:
        """A barrier, or a collective whose lengths the senders decide."""
        key = (describe, *details)
        if cached := self._others.get(key):
            return cached
        call = self._describe(describe, *details)
        compiled = self._compile(self._plan_of(call, None), call.reduction, call.element)
        cached = CachedPlan(call.name, _text(call).encode(), compiled)
        return _keep(self._others, key, cached)

    def for_array(
        self, describe: Describe, dtype: DType, shape: Shape, details: tuple[Hashable, ...] = ()
    ) -> ArrayPlan:
        """A collective in which every rank has the same dtype and shape."""
        key = describe, dtype, shape, details
        if cached := self.arrays.get(key):
            return cached
        dtype, count = native(dtype), math.prod(shape)
        size, family = count * dtype.itemsize, self._families.get((describe, dtype, details))
        if family and size <= _LARGEST_FROM_TEMPLATE:
            call, text, note = family.call, family.text, b""
            result = shape if call.reshape is None else call.reshape(shape)
            compiled = self._scaled(family, count, lambda n: (describe, dtype, (n,), *details))
        else:
            call = self._describe(describe, dtype, shape, *details)
            result = shape if call.reshape is None else call.reshape(shape)
            plan, text = self._plan_of(call, dtype), _text(call)
            compiled, note = self._compile(plan, call.reduction, call.element), plan.note
            self._found_family((describe, dtype, details), call, dtype.itemsize)
        cached = ArrayPlan(
            call.name,
            f"{text} {calls.describe(dtype, shape)}".encode(),
            compiled,
            dtype,
            result,
            self._engine.allocator(result, dtype),
            checked_size(dtype, shape) if size > MAX_ARRAY else size,
            note,
            call.in_place,
        )
        return _keep(self.arrays, key, cached)

    def for_length(self, describe: Describe, detail: Hashable, length: int) -> CachedPlan:
        """As `get`, where the last detail is a length in bytes."""
        key = describe, detail, length
        if cached := self._others.get(key):
            return cached
        family = self._families.get((describe, detail))
        if family and length <= _LARGEST_FROM_TEMPLATE:
            compiled = self._scaled(family, length, lambda n: (describe, detail, n))
            cached = CachedPlan(family.call.name, family.text.encode(), compiled)
            return _keep(self._others, key, cached)
        cached = self.get(*key)
        self._found_family((describe, detail), self._describe(*key), 1)
        return cached

    def for_send(self, name: str, peer: int, description: bytes) -> CachedPlan:
        key = (name, peer, description)
        return self._others.get(key) or _keep(
            self._others,
            key,
            CachedPlan(name, description, self._send_program(peer, description.decode())),
        )

    def for_receive(self, name: str, peer: int, description: str | None) -> CachedPlan:
        """`description` is what is expected, if anything is."""
        return self._others.get((name, peer)) or _keep(
            self._others,
            (name, peer),
            CachedPlan(name, b"", self._message_program(message.receive, peer)),
        )

    def check_carries(self, what: str) -> None:
        """Raise if this wire has only the bytes of arrays."""

    def _found_family(self, key: tuple[Any, ...], call: Collective, itemsize: int) -> None:
        if call.scales:
            counts = stretches(self._place.size, itemsize, _LARGEST_FROM_TEMPLATE // itemsize)
            _keep(self._families, key, _Family(call, counts))

    def _scaled(self, family: _Family, count: int, key_at: Callable[[int], tuple[Any, ...]]) -> Any:
        """`key_at` gives the arguments of `_describe` for a count."""
        index, period = bisect_right(family.starts, count) - 1, self._period
        phase = (count - family.starts[index]) % period
        if (template := family.templates.get((index, phase))) is None:

            def program_at(count: int) -> Program:
                call = self._describe(*key_at(count))
                return bind(call.plan, self._links, call.reduction, call.element)

            template = self._engine.template(program_at, family.stretches[index][phase::period])
            family.templates[index, phase] = template
        return template(count)

    def _describe(self, describe: Describe, *details: Hashable) -> Collective:
        call = describe(self._place, *details)
        if call.is_small and self._is_direct:
            return describe(self._place._replace(direct=True), *details)
        return call

    def _send_program(self, peer: int, description: str) -> Any:
        return self._message_program(message.send, peer)

    def _message_program(self, plan_for: Callable[[int], Plan], peer: int) -> Any:
        """No engine sees a message that a rank sends to itself."""
        if (plan_for, peer) not in self._messages and peer != self._place.rank:
            self._messages[plan_for, peer] = self._compile(plan_for(peer))
        return self._messages.get((plan_for, peer))

    def _plan_of(self, call: Collective, dtype: DType | None) -> Plan:
        return call.plan

    def _compile(self, plan: Plan, reduction: Reduction = Reduction.SUM, element: int = 0) -> Any:
        return self._engine.compile(bind(plan, self._links, reduction, element))


class MlxPlanCache(PlanCache):
    """The plans of MLX's wire, which carries nothing but the bytes of arrays."""

    _DTYPES = frozenset(dtypes.ELEMENTS) - {"complex128"}

    def __init__(self, engine: Engine, place: Place, wires: int) -> None:
        super().__init__(engine, place, range(2 * wires))
        self._wires = wires

    def for_receive(self, name: str, peer: int, description: str | None) -> CachedPlan:
        if description is None or description == calls.OBJECT:
            raise _cannot_carry("a message of unknown shape (recv_array, recv_object)")
        key = (name, peer, description)
        if cached := self._others.get(key):
            return cached
        from_right = self._is_right(peer) and self._place.size > 2
        plan = mlx.receive(from_right, self._wires, self._length(description))
        return _keep(self._others, key, CachedPlan(name, description.encode(), self._compile(plan)))

    def check_carries(self, what: str) -> None:
        raise _cannot_carry(what)

    def _send_program(self, peer: int, description: str) -> Any:
        if description == calls.OBJECT:
            raise _cannot_carry("send_object")
        return self._compile(mlx.send(self._is_right(peer), self._wires, self._length(description)))

    def _found_family(self, key: tuple[Any, ...], call: Collective, itemsize: int) -> None:
        """MLX cuts its arrays by other rules, so each length is planned."""

    def _plan_of(self, call: Collective, dtype: DType | None) -> Plan:
        if call.on_mlx is None or dtype is None:
            raise _cannot_carry(_text(call))
        self._check_dtype(dtype)
        return call.on_mlx(self._place, self._wires)

    def _length(self, description: str) -> int:
        dtype, _, length = calls.read_description(description)
        self._check_dtype(dtype)
        return length

    def _check_dtype(self, dtype: DType) -> None:
        if dtypes.name_of(dtype) not in self._DTYPES:
            raise TypeError(f'MLX has no dtype {dtype}, so wire="mlx" cannot carry it')

    def _is_right(self, peer: int) -> bool:
        if peer not in (self._place.around(1), self._place.around(-1)):
            raise _cannot_carry(
                f"a message between non-neighbours, such as rank {peer} and this one"
            )
        return peer == self._place.around(1)


def _keep(cache: dict[Any, T], key: object, cached: T) -> T:
    if len(cache) >= _CACHED:
        cache.clear()
    cache[key] = cached
    return cached


def _text(call: Collective) -> str:
    return f"{call.name} {call.detail}".rstrip()


def _cannot_carry(what: str) -> ConfigError:
    return ConfigError(
        f'wire="mlx" cannot carry {what}: it has only all_sum, all_max, all_min, all_reduce with '
        "those three operations, all_gather, and send and recv between neighbours. Use "
        'wire="nuvec" once every rank runs nuvec.'
    )
