"""The speed that nuvec aims for, as limits on figures from one run.

A target is listed only if that run measured everything that it needs.
"""

import itertools
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from nuvec.cli.arguments import format_size
from scripts.bench import delayed, suites
from scripts.bench.case import KIB, MIB, Case
from scripts.bench.forms import FORMS
from scripts.bench.rounds import Result

# The native engine's time over each one's, on 2 ranks: below 1 MiB, at it, and above.
_PAIR_LIMITS = {
    "mlx": (0.5, 0.5, 0.7),
    "gloo": (0.3, 0.3, 0.8),
    "mpich": (0.7, 1.1, 1.1),
    "floor": (1.5, 1.15, 1.15),
}
_FLAT = 1.2  # how far time per byte may rise and still count as flat
_RELATIONS = {"<": operator.lt, "<=": operator.le, ">=": operator.ge}


@dataclass(frozen=True)
class Target:
    name: str
    value: float
    relation: str
    limit: float
    floor_is_met: bool = False  # Nothing over TCP can go much below the floor, so that will do.
    is_of_a_form: bool = False

    @property
    def verdict(self) -> str:
        if _RELATIONS[self.relation](self.value, self.limit):
            return "met"
        return "met by the floor" if self.floor_is_met else "MISSED"


class _Medians:
    """One suite's medians. Ratios are only taken within a suite, whose turns were interleaved.

    Against MLX, a ratio is of the fastest calls. Its threads spin, so on a few cores most of its
    calls may wait out a time slice, which says nothing of a machine that has more.
    """

    def __init__(self, results: list[Result]) -> None:
        self._results = {(r.contender, r.ranks, r.case): r for r in results}

    def ratio(
        self, top: tuple[str, Case], bottom: tuple[str, Case], ranks: int = 2
    ) -> float | None:
        a, b = (self._results.get((name, ranks, case)) for name, case in (top, bottom))
        if not (a and b):
            return None
        return a.min_us / b.min_us if b.contender == "mlx" else a.median_us / b.median_us


def evaluate(results: Mapping[str, list[Result]]) -> list[Target]:
    checks = {
        "all_sum": _against_peers,
        "shared": _shared,
        "calls": _calls,
        "megabyte": _megabyte,
        "encrypted": _encrypted,
        "dtypes": _dtypes,
        "allocation": _allocation,
        "loops": _loops,
        "operations": _operations,
        "invariant": _invariant,
        "decoding": _decoding,
        "tags": _tags,
        "ticker": _ticker,
        "growth": _growth,
        "scaling": _scaling,
        "delayed": _delayed,
        "shaped": _shaped,
    }
    return [target for name, check in checks.items() for target in check(results.get(name, []))]


def _target(
    name: str, value: float | None, relation: str, limit: float, floor_is_met: bool = False
) -> Iterator[Target]:
    if value is not None:
        yield Target(name, value, relation, limit, floor_is_met)


def _against_peers(results: list[Result]) -> Iterator[Target]:
    ratio = _Medians(results).ratio
    for size in suites.SIZES:
        case, at = Case(size), format_size(size)
        column = (size >= MIB) + (size > MIB)
        over_floor = ratio(("native", case), ("floor", case))
        floor_is_met = over_floor is not None and over_floor <= _PAIR_LIMITS["floor"][column]
        for peer, limits in _PAIR_LIMITS.items():
            value = ratio(("native", case), (peer, case))
            yield from _target(f"native / {peer}, {at}", value, "<=", limits[column], floor_is_met)
        value = ratio(("stream", case), ("mlx", case))
        yield from _target(f"stream / mlx, {at}", value, "<=", 2.0 if size < MIB else 1.15)
        for peer in suites.PEERS:
            value = ratio(("native", case), (peer, case), ranks=4)
            yield from _target(f"native / {peer}, {at}, 4 ranks", value, "<", 1)


def _shared(results: list[Result]) -> Iterator[Target]:
    ratio = _Medians(results).ratio
    for ranks, size in itertools.product((2, 4), suites.SIZES):
        value = ratio(("native-shared", Case(size)), ("mpich-shared", Case(size)), ranks)
        name = f"native / mpich, shared memory, {format_size(size)}, {ranks} ranks"
        yield from _target(name, value, "<=", 1 if size < 64 * KIB else 0.8)


def _calls(results: list[Result]) -> Iterator[Target]:
    ratio, case = _Medians(results).ratio, suites.form_case
    ways = {"awaited": suites.AWAITED, "blocking": suites.BLOCKING}
    for ranks, (way, ours) in itertools.product(_ranks_in(results), ways.items()):
        rows = [(name, ours, "plain", form.limit) for name, form in FORMS.items() if form.limit]
        rows += [
            ("plain", "mpich-shared", "plain", 0.8),
            ("large-object", "mpich-shared", "large-object", 0.5),
            ("large-mlx", ours, "large-numpy", 1.3),
        ]
        for name, other, base, limit in rows:
            value = ratio((ours, case(name)), (other, case(base)), ranks)
            over = base if other == ours else "mpich"
            if value is not None:
                label = f"{name} / {over}, {way}, {ranks} ranks"
                yield Target(label, value, "<=", limit, is_of_a_form=True)


def _megabyte(results: list[Result]) -> Iterator[Target]:
    ratio, case = _Medians(results).ratio, suites.MEGABYTE
    for ranks, name in itertools.product(_ranks_in(results), ("native", "native-in-mlx")):
        value = ratio((name, case), ("mlx", case), ranks)
        yield from _target(f"{name} / mlx, 1 MB, {ranks} ranks", value, "<=", 0.5)
        value = ratio((name, case), ("floor", Case(case.size)), ranks)
        yield from _target(f"{name} / floor, 1 MB, {ranks} ranks", value, "<=", 1.15)


def _ranks_in(results: list[Result]) -> list[int]:
    return sorted({result.ranks for result in results})


def _encrypted(results: list[Result]) -> Iterator[Target]:
    ratio = _Medians(results).ratio
    for size in suites.SIZES:
        value = ratio(("native-encrypted", Case(size)), ("native", Case(size)))
        name = f"encrypted / plain, {format_size(size)}"
        yield from _target(name, value, "<=", 1.5 if size <= 64 * KIB else 2)
        value = ratio(("native-encrypted", Case(size)), ("mlx", Case(size)))
        yield from _target(f"encrypted / mlx, {format_size(size)}", value, "<=", 1)


def _dtypes(results: list[Result]) -> Iterator[Target]:
    ratio = _Medians(results).ratio
    for dtype in ("float16", "bfloat16"):
        for size in suites.SIZES:
            value = ratio(("native", Case(size, dtype=dtype)), ("native", Case(size)))
            yield from _target(f"native, {dtype} / float32, {format_size(size)}", value, "<=", 1.15)


def _allocation(results: list[Result]) -> Iterator[Target]:
    ratio = _Medians(results).ratio
    for engine in suites.ENGINES:
        for size in suites.SIZES:
            value = ratio((engine, Case(size, into="new")), (engine, Case(size, into="out")))
            yield from _target(f"{engine}, new / out=, {format_size(size)}", value, "<=", 1.3)


def _loops(results: list[Result]) -> Iterator[Target]:
    ratio = _Medians(results).ratio
    for engine in suites.ENGINES:
        for size in suites.SIZES:
            value = ratio((f"{engine}-asyncio", Case(size)), (engine, Case(size)))
            yield from _target(f"{engine}, asyncio / uvloop, {format_size(size)}", value, "<=", 1.2)


def _operations(results: list[Result]) -> Iterator[Target]:
    ratio = _Medians(results).ratio
    for case in suites.OPERATIONS:
        ratios = filter(None, (ratio(("native", case), (peer, case)) for peer in suites.PEERS))
        name = f"native / the best peer, {case.operation}, {format_size(case.size)}"
        yield from _target(name, max(ratios, default=None), "<=", 1)


def _invariant(results: list[Result]) -> Iterator[Target]:
    ratio = _Medians(results).ratio
    for engine, ranks, size in itertools.product(
        suites.ENGINES, suites.INVARIANT_RANKS, suites.INVARIANT_SIZES
    ):
        value = ratio((f"{engine}-invariant", Case(size)), (engine, Case(size)), ranks)
        name = f"{engine}, invariant / default, {format_size(size)}, {ranks} ranks"
        yield from _target(name, value, "<=", 1.5)


def _decoding(results: list[Result]) -> Iterator[Target]:
    value = _Medians(results).ratio(("native", suites.DECODING), ("mlx", suites.DECODING))
    return _target("native / mlx, time lost while decoding", value, "<=", 0.5)


def _tags(results: list[Result]) -> Iterator[Target]:
    ratio = _Medians(results).ratio
    for engine in suites.ENGINES:
        value = ratio((engine, suites.TAGGED), (engine, suites.UNTAGGED))
        yield from _target(f"{engine}, tagged / untagged", value, "<=", 2.5)
        value = ratio((engine, suites.IN_FLIGHT), (engine, suites.IN_A_ROW))
        yield from _target(f"{engine}, 64 tagged in flight / untagged in a row", value, "<=", 1)


def _ticker(results: list[Result]) -> Iterator[Target]:
    for result in results:
        yield Target(f"{result.contender}, ticker late at p99 (ms)", result.p99_us / 1000, "<", 5)


def _growth(results: list[Result]) -> Iterator[Target]:
    for engine in suites.ENGINES:
        if figures := [result.extra for result in results if result.contender == engine]:
            rise = max(f["ns_per_byte"] for f in figures[1:]) / figures[0]["ns_per_byte"]
            yield Target(f"{engine}, time per byte, larger arrays / 64 MiB", rise, "<=", _FLAT)
            memory = max(f["extra_memory_mib"] for f in figures)
            yield Target(f"{engine}, extra memory (MiB)", memory, "<", 64)


def _scaling(results: list[Result]) -> Iterator[Target]:
    for result in results:
        name = f"{result.contender}, bytes sent / optimum, {result.ranks} ranks"
        yield Target(name, result.extra["sent_over_optimum"], "<=", 1.01)


def _delayed(results: list[Result]) -> Iterator[Target]:
    for result in results:
        if result.contender == "native" and result.ranks in delayed.RANKS:
            how = "in a row" if result.case == delayed.IN_A_ROW else "slowest rank"
            name = f"native, 4 KiB / the links' delay, {result.ranks} ranks, {how}"
            yield Target(name, result.extra["over_delay"], "<=", 1.5)


def _shaped(results: list[Result]) -> Iterator[Target]:
    for engine in suites.ENGINES:
        by_wires = {r.extra["wires"]: r for r in results if r.contender == engine}
        for wires, result in by_wires.items():
            name = f"{engine}, least used direction of any link, wires: {wires}"
            yield Target(
                name, result.extra["least_used"], ">=", 0.95 if engine == "native" else 0.9
            )
        if len(by_wires) == 2:
            gain = by_wires[1].median_us / by_wires[2].median_us
            yield Target(f"{engine}, speed of two wires / one", gain, ">=", 1.8)
