"""Run the protocol under seeded faults. On a failure, print a short trace and exit with 1."""

import argparse
import concurrent.futures
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from scripts.simulation import healing, wires
from scripts.simulation.checks import small_limits, violation_in
from scripts.simulation.mutants import HEALING_MUTANTS, MUTANTS, RARE_MUTANTS, WIRE_MUTANTS
from scripts.simulation.scenario import generate
from scripts.simulation.shrink import report, shrink

_BATCH = 500


def first_failure(seeds: range) -> int | None:
    with small_limits():
        return next((seed for seed in seeds if violation_in(generate(seed))), None)


def _shrunk(seed: int) -> str:
    with small_limits():
        return report(shrink(generate(seed)))


@dataclass(frozen=True)
class _Part:
    first_failure: Callable[[range], int | None]
    report: Callable[[int], str | None]
    mutants: Sequence[Callable[[], AbstractContextManager[Any]]]
    cost: int  # it runs one seed for this many that are asked for


_PARTS = {
    "calls": _Part(first_failure, _shrunk, [*MUTANTS, *RARE_MUTANTS], 1),
    "healing": _Part(healing.first_failure, healing.report, HEALING_MUTANTS, 50),
    "wires": _Part(wires.first_failure, wires.report, WIRE_MUTANTS, 50),
}


def _search(name: str, seeds: range, jobs: int) -> int:
    part, started = _PARTS[name], time.monotonic()
    step = _BATCH // part.cost
    batches = [seeds[at : at + step] for at in range(0, len(seeds), step)]
    with concurrent.futures.ProcessPoolExecutor(jobs) as pool:
        failures = (each for each in pool.map(part.first_failure, batches) if each is not None)
        seed = next(failures, None)
        pool.shutdown(cancel_futures=True)
    if seed is None:
        print(f"{name}: {len(seeds):,} seeds passed in {time.monotonic() - started:.0f} s")
        return 0
    print(f"{name}: seed {seed} fails.\n{part.report(seed)}")
    return 1


def _hunt_mutants(part: _Part, seeds: range) -> int:
    missed = 0
    for mutant in part.mutants:
        with mutant():
            seed = part.first_failure(seeds)
        missed += seed is None
        outcome = "NOT FOUND" if seed is None else f"found in {seed - seeds.start + 1} seeds"
        print(f"{mutant.__name__.replace('_', ' ')}: {outcome}")
    return int(missed > 0)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.simulation", description=__doc__)
    parser.add_argument(
        "--seeds",
        type=int,
        default=100_000,
        help="default: 100,000; healing and wires run 1 in 50",
    )
    parser.add_argument("--only", choices=_PARTS, help="run one part, with all the seeds")
    parser.add_argument("--first", type=int, default=0, help="the seed to start from")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes at once")
    parser.add_argument("--mutants", action="store_true", help="put known faults in, and find them")
    arguments = parser.parse_args()
    if min(arguments.seeds, arguments.jobs) < 1:
        parser.error("--seeds and --jobs must be positive")
    status = 0
    for name in [arguments.only] if arguments.only else _PARTS:
        count = arguments.seeds if arguments.only else -(-arguments.seeds // _PARTS[name].cost)
        seeds = range(arguments.first, arguments.first + count)
        if arguments.mutants:
            status |= _hunt_mutants(_PARTS[name], seeds)
        else:
            status |= _search(name, seeds, arguments.jobs)
    return status


if __name__ == "__main__":
    sys.exit(main())
