"""Times trees against one array of their total size: python -m scripts.bench.trees

The turns of the two alternate, and each call's time is that of its slowest rank. Exits with 1 if
a tree misses its target.
"""

import argparse
import asyncio
import sys
import time
from functools import partial
from typing import Any

import numpy as np

from nuvec import Group, Options, testing
from nuvec.cli.arguments import format_size, positive_int
from nuvec.config.thresholds import KIB, MIB

# The number of leaves, the bytes of each, the calls in a turn, and the most that the ratio may be.
TREES = [(200, 4 * KIB, 20, 3.0), (8, 4 * MIB, 2, 1.15), (32, MIB, 2, 1.15)]


async def measure(
    operation: str, rounds: int, group: Group
) -> list[tuple[str, float, float, float]]:
    call, rows = getattr(group, operation), []
    for count, size, calls, target in TREES:
        for in_place in (False, True):
            whole = np.zeros(count * size // 4, np.float32)
            tree = {f"layer{n}.weight": np.zeros(size // 4, np.float32) for n in range(count)}
            seconds = np.empty((2, rounds + 1, calls))
            for turn in range(rounds + 1):
                for side, x in enumerate((whole, tree)):
                    await group.barrier()
                    for index in range(calls):
                        seconds[side, turn, index] = await _timed(call, x, in_place)
            slowest = await group.all_max(seconds[:, 1:])  # The first round warms up.
            one, many = np.median(slowest, axis=(1, 2)) * 1e6
            name = f"{count} x {format_size(size)}{', in place' if in_place else ''}"
            rows.append((name, one, many, target))
    return rows


async def _timed(call: Any, x: object, in_place: bool) -> float:
    start = time.perf_counter()
    await call(x, out=x if in_place else None)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.bench.trees", description=__doc__)
    parser.add_argument("--ranks", type=positive_int, default=2)
    parser.add_argument("--rounds", type=positive_int, default=15)
    parser.add_argument("--engine", choices=("native", "stream"), default="native")
    parser.add_argument(
        "--operation", choices=("all_sum", "reduce", "broadcast"), default="all_sum"
    )
    args = parser.parse_args()
    body = partial(measure, args.operation, args.rounds)
    options = Options(engine=args.engine, shared_memory=False)
    rows = asyncio.run(testing.run(body, args.ranks, options=options, processes=True))[0]
    print(f"{'median us':<24}{'one array':>12}{'tree':>12}{'ratio':>8}{'target':>8}")
    for name, one, many, target in rows:
        print(f"{name:<24}{one:>12.0f}{many:>12.0f}{many / one:>8.2f}{target:>8.2f}")
    sys.exit(any(many > one * target for _, one, many, target in rows))


if __name__ == "__main__":
    main()
