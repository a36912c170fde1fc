"""Times one case under several values of one of nuvec.config.thresholds, interleaved."""

import argparse
import contextlib
import dataclasses

from nuvec.cli.arguments import byte_sizes, format_size, positive_int
from nuvec.config import thresholds
from scripts.bench.case import Case
from scripts.bench.rounds import Settings, compare
from scripts.bench.team import formed_team


def main() -> None:
    args = _arguments()
    is_time = args.threshold.endswith("SECONDS")
    settings = Settings(frozenset(), False, args.rounds, turn_seconds=0.05, link_megabits=0)
    kind = Case(0, args.operation, into=args.into, pacing=args.pacing, tagged=args.tagged)
    with contextlib.ExitStack() as stack:
        teams = [stack.enter_context(formed_team(args.contender, args.ranks)) for _ in args.values]
        for team, value in zip(teams, args.values, strict=True):
            team.ask("close")
            team.ask("tune", args.threshold, float(value) if is_time else byte_sizes(value)[0])
            team.ask("form")
        print(f"{'median us (p99)':<16}", *(f"{value:>16}" for value in args.values))
        for size in args.sizes:
            results = compare(settings, teams, [dataclasses.replace(kind, size=size)])
            cells = (f"{result.median_us:.1f} ({result.p99_us:.0f})" for result in results)
            print(f"{format_size(size):<16}", *(f"{cell:>16}" for cell in cells), flush=True)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m scripts.bench.sweep", description=__doc__)
    add = parser.add_argument
    names = [name for name in vars(thresholds) if name.endswith(("_BYTES", "_SECONDS"))]
    add("threshold", choices=names, metavar="THRESHOLD")
    add("values", nargs="+", metavar="VALUE", help="such as 256K, or 200e-6")
    add("--sizes", type=byte_sizes, required=True, help="such as 4K,1M")
    contenders = ("native", "native-shared", "stream", "jaccl-emulated")
    add("--contender", choices=contenders, default="native")
    add("--ranks", type=positive_int, default=2)
    add("--rounds", type=positive_int, default=15)
    for field in ("operation", "into", "pacing"):
        add(f"--{field}", default=getattr(Case, field), help="see case.py")
    add("--tagged", action="store_true")
    return parser.parse_args()


if __name__ == "__main__":
    main()
