"""What is compared with what. The first line of a suite's docstring heads its table."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias, get_args

from scripts.bench.case import GIB, KIB, MIB, Case, Operation
from scripts.bench.delayed import delayed
from scripts.bench.forms import FORMS
from scripts.bench.rounds import (
    Result,
    Settings,
    compare,
    interleave,
    run_checked,
    show_progress,
    summarise,
)
from scripts.bench.shaped import shaped
from scripts.bench.team import formed_team

Suite: TypeAlias = Callable[[Settings], Iterator[Result]]

SIZES = (4 * KIB, 64 * KIB, MIB, 16 * MIB, 64 * MIB)
ENGINES = ("native", "stream")
PEERS = ("mlx", "gloo", "mpich")

OPERATIONS = [
    Case(size, operation)
    for operation in get_args(Operation)
    if operation != "all_sum"
    for size in (4 * KIB, 16 * MIB)
]
MLX_OPERATIONS = ("all_gather", "round_trip")
INVARIANT_RANKS, INVARIANT_SIZES = (2, 4, 8), (4 * KIB, 16 * MIB)
DECODING = Case(2 * 8192, dtype="bfloat16", pacing="decoding")
UNTAGGED, TAGGED = Case(4 * KIB), Case(4 * KIB, tagged=True)
IN_A_ROW, IN_FLIGHT = (
    Case(4 * KIB, pacing="in_a_row"),
    Case(4 * KIB, pacing="in_flight", tagged=True),
)
AWAITED, BLOCKING = "native-shared", "native-blocking"
MPI_FORMS = ("plain", "broadcast_object", "all_gather_object", "round-trip", "large-object")
MEGABYTE = Case(1_000_000, into="new")


def form_case(name: str) -> Case:
    return Case(FORMS[name].size, form=name)


def calls(settings: Settings) -> Iterator[Result]:
    """The forms that a call takes, back to back over shared memory, awaited and blocking."""
    names = dict.fromkeys(settings.forms or FORMS)
    small = ["plain", *(name for name in names if FORMS[name].limit)]
    arrays = ["large-numpy", "large-mlx"] if "large-mlx" in names else []
    for ranks in settings.ranks:
        with settings.teams((AWAITED, BLOCKING, "mpich-shared"), ranks) as teams:
            for chosen in (small, arrays, names.keys() & {"large-object"}):
                entries = [
                    (team, form_case(name))
                    for name in chosen
                    for team in teams
                    if team.name != "mpich-shared" or name in MPI_FORMS
                ]
                yield from interleave(settings, entries)


def megabyte(settings: Settings) -> Iterator[Result]:
    """all_sum of 1 MB over TCP into a new array: by nuvec, by MLX on nuvec, and by MLX's ring."""
    for ranks in settings.ranks:
        with settings.teams(("native", "native-in-mlx", "mlx", "floor"), ranks) as teams:
            entries = [(t, Case(MEGABYTE.size) if t.name == "floor" else MEGABYTE) for t in teams]
            yield from interleave(settings, entries)


def all_sum(settings: Settings) -> Iterator[Result]:
    """float32 all_sum over TCP, in place where the library can."""
    for ranks in settings.ranks:
        yield from _by_size(settings, (*ENGINES, *PEERS, "floor"), lambda s: [Case(s)], ranks)


def shared(settings: Settings) -> Iterator[Result]:
    """The same over shared memory."""
    for ranks in settings.ranks:
        yield from _by_size(settings, ("native-shared", "mpich-shared"), lambda s: [Case(s)], ranks)


def encrypted(settings: Settings) -> Iterator[Result]:
    """The same over TCP, with and without TLS, beside MLX's ring, which has none."""
    return _by_size(settings, ("native", "native-encrypted", "mlx"), lambda size: [Case(size)])


def dtypes(settings: Settings) -> Iterator[Result]:
    """all_sum of the same bytes in each float type."""
    names = ("float32", "float16", "bfloat16")
    return _by_size(settings, ENGINES, lambda size: [Case(size, dtype=name) for name in names])


def allocation(settings: Settings) -> Iterator[Result]:
    """all_sum over its input, into another array, and into a new one."""
    return _by_size(
        settings, ENGINES, lambda size: [Case(size), Case(size, into="out"), Case(size, into="new")]
    )


def loops(settings: Settings) -> Iterator[Result]:
    """all_sum on uvloop and on plain asyncio."""
    names = ("native", "native-asyncio", "stream", "stream-asyncio")
    return _by_size(settings, names, lambda size: [Case(size)])


def operations(settings: Settings) -> Iterator[Result]:
    """The other operations over TCP, for the libraries that have them."""
    with settings.teams((*ENGINES, *PEERS), 2) as teams:
        for case in OPERATIONS:
            able = [t for t in teams if t.name != "mlx" or case.operation in MLX_OPERATIONS]
            yield from compare(settings, able, [case])


def invariant(settings: Settings) -> Iterator[Result]:
    """all_sum in rank order, beside the default."""
    for ranks in (4,) if settings.quick else INVARIANT_RANKS:
        for engine in ENGINES:
            with settings.teams((engine, f"{engine}-invariant"), ranks) as teams:
                for size in (4 * KIB, MIB) if settings.quick else INVARIANT_SIZES:
                    yield from compare(settings, teams, [Case(size), Case(size, dtype="bfloat16")])


def decoding(settings: Settings) -> Iterator[Result]:
    """Time lost per token: 64 all_sum calls of bfloat16[1, 8192], each after 200 us of compute."""
    with settings.teams((*ENGINES, "mlx", "gloo"), 2) as teams:
        yield from compare(settings, teams, [DECODING])


def tags(settings: Settings) -> Iterator[Result]:
    """Time per all_sum with and without tags: one by one, and over 64 in a row or in flight."""
    with settings.teams(ENGINES, 2) as teams:
        yield from compare(settings, teams, [UNTAGGED, TAGGED, IN_A_ROW, IN_FLIGHT])


def ticker(settings: Settings) -> Iterator[Result]:
    """How late a 1 ms ticker on the same loop is, during a large all_sum."""
    case = Case((32 if settings.quick else 256) * MIB, pacing="ticker")
    with settings.teams(ENGINES, 2) as teams:
        for result in compare(settings, teams, [case]):
            yield result.plus(longest_gap_ms=1 + result.max_us / 1000)


def growth(settings: Settings) -> Iterator[Result]:
    """Time per byte and extra memory of an in-place all_sum, as the array grows."""
    sizes = (64 * MIB, 128 * MIB) if settings.quick else (64 * MIB, 256 * MIB, GIB)
    for engine in (name for name in ENGINES if name in settings.contenders):
        with contextlib.ExitStack() as stack:
            # New processes for each size, since a peak of memory cannot be reset.
            entries = [(stack.enter_context(formed_team(engine, 2)), Case(s)) for s in sizes]
            for (team, case), result in zip(entries, interleave(settings, entries), strict=True):
                extra = max(reply.extra_memory for reply in run_checked(team, case, 0))
                yield result.plus(
                    ns_per_byte=result.median_us * 1000 / case.size, extra_memory_mib=extra / MIB
                )


def scaling(settings: Settings) -> Iterator[Result]:
    """Time to form a group, and the most bytes that a rank sends in a 16 MiB all_sum."""
    case = Case(16 * MIB)
    for ranks in (2, 4, 8) if settings.quick else (2, 4, 8, 16, 32):
        show_progress(f"{ranks} ranks")
        for engine in ENGINES:
            with settings.teams([engine], ranks) as teams:
                for team in teams:
                    rounds = []
                    for _ in range(settings.rounds):
                        team.ask("close")
                        rounds.append([max(team.ask("form"))])
                    run_checked(team, case, 1)
                    sent = max(team.ask("bytes_sent"))  # all that this new group has sent
                    optimum = 2 * (ranks - 1) / ranks * case.size
                    result = summarise(team, None, rounds)
                    yield result.plus(bytes_sent=sent, sent_over_optimum=sent / optimum)


def jaccl(settings: Settings) -> Iterator[Result]:
    """The engine's cost per message and per byte on an EMULATED device; no hardware's speed."""
    small, large = Case(4), Case(16 * MIB)
    with settings.teams(["jaccl-emulated"], 2) as teams:
        for team in teams:
            # On two ranks, a small all_sum is one message each way.
            message, bulk = compare(settings, [team], [small, large])
            yield message.plus(us_per_message=message.median_us)
            yield bulk.plus(ns_per_byte=(bulk.median_us - message.median_us) * 1000 / large.size)


def _by_size(
    settings: Settings, names: Sequence[str], cases: Callable[[int], list[Case]], ranks: int = 2
) -> Iterator[Result]:
    with settings.teams(names, ranks) as teams:
        for size in (4 * KIB, MIB) if settings.quick else SIZES:
            yield from compare(settings, teams, cases(size))


_ORDINARY: tuple[Suite, ...] = (
    *(
        all_sum,
        shared,
        calls,
        megabyte,
        encrypted,
        dtypes,
        allocation,
        loops,
        operations,
        invariant,
    ),
    *(decoding, tags, ticker, growth, scaling, delayed, jaccl),
)
DEFAULT_SUITES = [suite.__name__ for suite in _ORDINARY]
SUITES: dict[str, Suite] = {suite.__name__: suite for suite in (*_ORDINARY, shaped)}
