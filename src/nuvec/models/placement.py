"""Which rank holds what: a pure function of a model's sizes, the machines and their links.

Floats are added with `math.fsum`, since `sum` rounds differently from one Python to the next.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import msgspec

from nuvec.files.bar import in_units

_CACHE_TOKENS = (8192, 1024)  # Room is left for the first, or failing that for the second.
_ATTEMPTS = 60  # at moving weights off a machine that is too full
_PROMPT_TIME = 0.5  # in a typical request on one machine, over the time of its answer
_AMPLE_TOKENS = 32768  # A fast machine takes a slow one's layers only if it keeps room for these.


class Machine(msgspec.Struct, frozen=True, array_like=True):
    """What one rank has measured. Ranks with the same `name` share one `memory`."""

    name: str
    memory: int  # free bytes
    allowed: int | None  # the bytes that its user gives this rank, in place of a part of those
    speed: float  # bytes of weights a second, in multiplying one token's state by them
    delay: float  # seconds for an `all_sum` of one token's state


class Sizes(NamedTuple):
    bytes_of: Callable[[Any], tuple[int, int]]  # a share's weights, and those that a token reads
    token_bytes: int  # of the whole model's cache, for each token
    context: int  # the most tokens that the model reads


@dataclass(frozen=True)
class Holding:
    """What one rank holds."""

    summary: str  # such as "layers 0-14"
    bytes: int  # of its weights
    memory: int  # the bytes that it may use, for weights and caches
    speed: float  # over the fastest rank's
    reason: str  # why it has this much


@dataclass(frozen=True)
class Placement:
    """What each rank holds, and why. It is equal on every rank, and `str` gives a table."""

    split: str  # "layers" or "tensor"
    reason: str  # why that split
    shares: tuple[Holding, ...]  # by rank
    cache_tokens: int  # how many tokens' keys and values fit beside the weights, on every rank

    def __str__(self) -> str:
        rows = [
            f"  rank {rank}: {each.summary}; {in_units(each.bytes)} of {in_units(each.memory)}, "
            f"speed {each.speed:.2f}; {each.reason}"
            for rank, each in enumerate(self.shares)
        ]
        room = f"  room for {self.cache_tokens:,} tokens of cache"
        return "\n".join([f"split by {self.split}: {self.reason}", *rows, room])


class _Pool(NamedTuple):
    ranks: tuple[int, ...]
    memory: int


class _Fit(NamedTuple):
    shares: list[Any]
    pool: _Pool  # the fullest
    load: int  # the bytes that it needs
    total: int  # those that all the ranks need
    crowded: frozenset[int]  # the ranks that were given less, for want of memory
    spared: frozenset[int] = frozenset()  # those that were given the least, for being slow

    @property
    def fullness(self) -> float:
        return self.load / max(self.pool.memory, 1)


def place(
    splits: Sequence[str],
    divide: Callable[[str], Any],
    sizes: Sizes,
    machines: list[Machine],
    weights: Sequence[float] | None,
) -> tuple[Placement, list[Any]]:
    """The quickest of `splits` that fits, and each rank's `Share` by it.

    `divide` gives a split's `Division`. If none is left, this raises `MemoryError` if any split
    was possible, and otherwise `ValueError`.
    """
    fits: dict[str, _Fit] = {}
    seconds: dict[str, float] = {}
    errors: dict[str, Exception] = {}
    for split in splits:
        try:
            division = divide(split)
            fits[split] = _fit(split, division, sizes, machines, weights)
            time_of = partial(_seconds, division.sums, sizes, machines)
            if len(splits) > 1 and not weights and not division.sums:
                fits[split] = min([fits[split], *_sparing(division, sizes, machines)], key=time_of)
            seconds[split] = time_of(fits[split])
        except (ValueError, MemoryError) as error:
            errors[split] = error
    if not fits:
        kind = MemoryError if MemoryError in map(type, errors.values()) else ValueError
        raise kind("\n".join(map(str, errors.values())))
    best = min(seconds, key=seconds.__getitem__)
    if len(machines) == 1:
        reason = "there is one rank"
    elif len(splits) == 1:
        reason = "as asked"
    elif errors:
        reason = "; ".join(map(str, errors.values()))
    else:
        times = " and ".join(f"{1e3 * time:.1f} ms by {split}" for split, time in seconds.items())
        reason = f"with its part of a prompt, a token should take {times}"
    return _described(best, reason, fits[best], sizes, machines, weights), fits[best].shares


def _fit(
    split: str,
    division: Any,
    sizes: Sizes,
    machines: list[Machine],
    weights: Sequence[float] | None,
) -> _Fit:
    for tokens in sorted({min(each, sizes.context) for each in _CACHE_TOKENS}, reverse=True):
        tried = []
        for fit in _attempts(division, sizes, machines, weights, tokens):
            if fit.fullness <= 1:
                return fit
            tried.append(fit)
    _, (ranks, memory), load, total, *_ = min(tried, key=lambda fit: fit.fullness)
    who = f"ranks {', '.join(map(str, ranks))} need" if ranks[1:] else f"rank {ranks[0]} needs"
    raise MemoryError(
        f"split by {split}, and with a cache of {tokens:,} tokens, the model needs {total:,} bytes "
        f"and the ranks have {_total(machines):,} free: {who} {load:,} on a machine with {memory:,}"
    )


def _attempts(
    division: Any,
    sizes: Sizes,
    machines: list[Machine],
    weights: Sequence[float] | None,
    tokens: int,
) -> Iterator[_Fit]:
    """Shares by speed. Then, each time, less for the ranks of the machine that is fullest."""
    parts = list(weights or (machine.speed for machine in machines))
    crowded: frozenset[int] = frozenset()
    for _ in range(_ATTEMPTS):
        shares = division.shares(parts)
        needs = [
            sizes.bytes_of(share)[0] + math.ceil(share.cache * sizes.token_bytes * tokens)
            for share in shares
        ]
        fits = [
            _Fit(shares, pool, sum(needs[rank] for rank in pool.ranks), sum(needs), crowded)
            for pool in _pools(machines)
        ]
        yield (fit := max(fits, key=lambda fit: fit.fullness))
        # Other shares change the total only by what is held twice, such as a key-value head.
        if weights or len(fit.pool.ranks) == len(machines) or fit.total > 1.2 * _total(machines):
            return
        crowded |= set(fit.pool.ranks)
        # At most by half, or it could skip all that fits. At least by 5%, as shares are whole.
        factor = min(max(1 / fit.fullness, 0.5), 0.95)
        parts = [part * factor if r in fit.pool.ranks else part for r, part in enumerate(parts)]


def _sparing(division: Any, sizes: Sizes, machines: list[Machine]) -> Iterator[_Fit]:
    """Shares that leave the slowest ranks almost nothing, since a token waits for every stage."""
    order = sorted(range(len(machines)), key=lambda rank: machines[rank].speed)
    for spared in (frozenset(order[:count]) for count in range(1, len(order))):
        parts = [each.speed * (1e-6 if r in spared else 1) for r, each in enumerate(machines)]
        fit = next(_attempts(division, sizes, machines, parts, _AMPLE_TOKENS))
        if fit.fullness <= 1:
            yield fit._replace(spared=spared)


def _pools(machines: list[Machine]) -> list[_Pool]:
    """The ranks that share each memory."""
    sharing = defaultdict(list)
    for rank, machine in enumerate(machines):
        sharing[machine.name if machine.allowed is None else rank].append(rank)
    return [
        _Pool(tuple(ranks), min(_memory_of(machines[rank]) for rank in ranks))
        for ranks in sharing.values()
    ]


def _memory_of(machine: Machine) -> int:
    return machine.memory if machine.allowed is None else machine.allowed


def _total(machines: list[Machine]) -> int:
    return sum(pool.memory for pool in _pools(machines))


def _seconds(sums: int, sizes: Sizes, machines: list[Machine], fit: _Fit) -> float:
    """A request's time for each token of its answer.

    For a token, stages take turns, with a hop after each, and the ranks of a tensor split work
    together. For a prompt, all work together either way.
    """
    working = [sizes.bytes_of(s)[1] / m.speed for s, m in zip(fit.shares, machines, strict=True)]
    delay = max(machine.delay for machine in machines)
    token = max(working) + sums * delay if sums else math.fsum(working) + len(machines) * delay
    return token + _PROMPT_TIME * max(working)


def _described(
    split: str,
    reason: str,
    fit: _Fit,
    sizes: Sizes,
    machines: list[Machine],
    weights: Sequence[float] | None,
) -> Placement:
    held = [sizes.bytes_of(share)[0] for share in fit.shares]
    fastest = max(machine.speed for machine in machines)
    tokens = min(
        (memory - sum(held[rank] for rank in ranks)) / part
        for ranks, memory in _pools(machines)
        if (part := sizes.token_bytes * math.fsum(fit.shares[rank].cache for rank in ranks))
    )

    def why(rank: int) -> str:
        if weights:
            return f"by the weight {weights[rank]:g}"
        if rank in fit.spared:
            return "the least, since it would slow every token"
        return "by its memory" if rank in fit.crowded else "by its speed"

    holdings = [
        Holding(share.summary, held[rank], _memory_of(machine), machine.speed / fastest, why(rank))
        for rank, (share, machine) in enumerate(zip(fit.shares, machines, strict=True))
    ]
    return Placement(split, reason, tuple(holdings), int(tokens))
