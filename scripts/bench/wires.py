"""Times links of unequal wires, and of wires that change or fail: python -m scripts.bench.wires

All but `delay` need root, for network namespaces. Between those, nuvec encrypts, as by default.
"""

import argparse
import contextlib
import math
import signal
import statistics
import threading
import time
from collections.abc import Iterator, Sequence

import numpy as np

from nuvec.cli.local_job import LOOPBACK, reserved_ports
from scripts.bench.case import KIB, MIB, Case
from scripts.bench.delayed import relayed
from scripts.bench.report import targets_table
from scripts.bench.rounds import Settings, compare, run_checked, samples_of
from scripts.bench.shaped import placement, shaped_ring
from scripts.bench.targets import Target
from scripts.bench.team import Placement, Team, formed_team
from tests.support.namespaces import PORT, Machines

_MEGABIT = 1e6 / 8
_PATIENCE_SECONDS = 10
_CHANGING = (400, 200)


def rates(args: argparse.Namespace) -> Iterator[Target]:
    """A large sum's payload over the rates' sum. TCP's headers take 4.5% of that."""
    for ranks in args.ranks:
        for megabits in args.rates:
            yield from _rates(args, ranks, megabits)


def _rates(args: argparse.Namespace, ranks: int, megabits: Sequence[int]) -> Iterator[Target]:
    case, best = Case(args.mib * MIB), megabits.index(max(megabits))
    each_way = case.size * (1 if ranks == 2 else (ranks - 1) / ranks)
    with shaped_ring(megabits, ranks) as machines:

        def rate(name: str, wires: Sequence[int]) -> float:
            with formed_team(name, ranks, placement(machines.names, wires, PORT)) as team:
                _seconds(team, Case(case.size // 4))  # lets TCP find the rate
                return each_way / statistics.median(_seconds(team, case, args.rounds)) / _MEGABIT

        for name in args.contenders:
            what, together = f"{name}, {ranks} ranks, {megabits}", rate(name, range(len(megabits)))
            share = together / sum(megabits)
            if name == "mlx":
                print(f"{what}: {share:.3f} of the rates' sum", flush=True)
                continue
            yield Target(f"{what}: over the rates' sum", share, ">=", 0.9)
            yield Target(f"{what}: over the best alone", together / rate(name, [best]), ">=", 0.97)


def delay(args: argparse.Namespace) -> Iterator[Target]:
    """A 4 KiB sum with a second wire that a relay delays by 20 ms, over the good wire alone."""
    settings = Settings(
        frozenset(), quick=False, rounds=5 * args.rounds, turn_seconds=0.05, link_megabits=0
    )
    for name in _engines(args):
        with contextlib.ExitStack() as stack:
            teams = [stack.enter_context(formed_team(name, 2))]
            for order in (1, -1):
                slow = stack.enter_context(relayed(2, delay_us=20_000)).hostfiles
                good = [f"{LOOPBACK}:{port}" for port in stack.enter_context(reserved_ports(2))]
                files = [[[a, *b][::order] for a, b in zip(good, own, strict=True)] for own in slow]
                teams.append(stack.enter_context(formed_team(name, 2, Placement(files))))
            alone, *others = compare(settings, teams, [Case(4 * KIB)])
        for place, result in zip(("second", "first"), others, strict=True):
            ratio = result.low_us / alone.low_us  # In other turns, two ranks may share a core.
            yield Target(f"{name}, 4 KiB, slow wire {place}: over the good alone", ratio, "<=", 1.1)


def changes(args: argparse.Namespace) -> Iterator[Target]:
    """Seconds until a wire has its share, once its rate has fallen to a tenth or has come back."""
    for name in _engines(args):
        with _pair(name) as (machines, team):
            for wire, usual in enumerate(_CHANGING):
                for megabits in (usual // 10, usual):
                    machines.shape(0, wire, megabits)
                    seconds = _until_share(team, wire, megabits)
                    yield Target(f"{name}, wire {wire} to {megabits} Mbit/s (s)", seconds, "<=", 2)


def faults(args: argparse.Namespace) -> Iterator[Target]:
    """The time that a sum loses when the faster cable fails, and until that is in use again."""
    case = Case(16 * MIB)
    for name in _engines(args):
        with _pair(name) as (machines, team):
            for how in ("pull", "drop", "reset"):
                strike = threading.Timer(0.1, _strike, (machines, how))
                strike.start()
                longest = max(_seconds(team, case, 2))
                strike.join()
                stall = longest - _seconds(team, case)[0]
                yield Target(f"{name}, {how}: longest stall (s)", stall, "<=", 1.5)
                machines.mend()
                machines.ip(0, "link set next0 up")
                seconds = _until_share(team, 0, _CHANGING[0])
                yield Target(f"{name}, {how}: at its share again (s)", seconds, "<=", 5)


def _strike(machines: Machines, how: str) -> None:
    if how == "pull":
        machines.ip(0, "link set next0 down")
    else:
        machines.cut(0, how, [0])


@contextlib.contextmanager
def _pair(name: str) -> Iterator[tuple[Machines, Team]]:
    with (
        shaped_ring(_CHANGING, 2) as machines,
        formed_team(name, 2, placement(machines.names, range(2), PORT)) as team,
    ):
        _seconds(team, Case(16 * MIB), 2)
        yield machines, team


def _until_share(team: Team, wire: int, megabits: int) -> float:
    """Until the end of the first sum of which the wire carries its share, give or take 0.07."""
    started, share = time.monotonic(), megabits / (megabits + _CHANGING[1 - wire])
    while time.monotonic() < started + _PATIENCE_SECONDS:
        before = np.sum(team.ask("bytes_by_wire"), axis=0)
        _seconds(team, Case(8 * MIB))
        sent = np.sum(team.ask("bytes_by_wire"), axis=0) - before
        if abs(sent[wire] / sent.sum() - share) < 0.07:
            return time.monotonic() - started
    return math.inf


def _seconds(team: Team, case: Case, calls: int = 1) -> list[float]:
    return samples_of(case, run_checked(team, case, calls))


def _engines(args: argparse.Namespace) -> list[str]:
    return [name for name in args.contenders if name != "mlx"]


def _numbers(text: str) -> list[int]:
    return [int(word) for word in text.split(",")]


def main() -> None:
    parts = {part.__name__: part for part in (rates, delay, changes, faults)}
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="".join(f"  {name:<8} {part.__doc__}\n" for name, part in parts.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    contenders = ["native", "stream", "mlx"]
    mixes = [[400, 200], [25, 400], [100, 25, 400]]
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--contenders", nargs="+", choices=contenders, default=contenders)
    parser.add_argument("--rates", nargs="+", type=_numbers, default=mixes, metavar="MBITS,MBITS")
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4])
    parser.add_argument("--mib", type=int, default=32, help="the large sum's size (default: 32)")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    for name in args.parts:
        print(targets_table(list(parts[name](args))), flush=True)


if __name__ == "__main__":
    main()
