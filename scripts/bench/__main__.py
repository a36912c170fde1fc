"""Times nuvec beside its peers, checks every result, and holds the figures to their targets.

The exit status is 1 if a contender failed or was wrong. A missed target is only reported.
"""

import argparse
import importlib.metadata
import os
import signal
import sys
from pathlib import Path

from nuvec.cli.arguments import positive_int
from scripts.bench import report, targets
from scripts.bench.contenders import CONTENDERS
from scripts.bench.forms import FORMS
from scripts.bench.rounds import Result, Settings, show_progress
from scripts.bench.suites import DEFAULT_SUITES, SUITES
from scripts.bench.team import ROOT, BenchmarkError


def main() -> int:
    args = _arguments()
    settings = Settings(
        contenders=frozenset(args.contenders),
        quick=args.quick,
        rounds=args.rounds or (2 if args.quick else 7),
        turn_seconds=0.02 if args.quick else 0.1,
        link_megabits=args.link_megabits,
        ranks=args.ranks,
        forms=args.forms,
    )
    # The contenders are set up here alone; `nuvec bench` is what times a user's own settings.
    for name in [name for name in os.environ if name.startswith("NUVEC_")]:
        del os.environ[name]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up

    run = report.describe_run(settings)
    results: dict[str, list[Result]] = {}
    status = 0
    for name in args.suites or DEFAULT_SUITES:
        try:
            rows = list(SUITES[name](settings))
        except BenchmarkError as error:
            print(f"{name} failed: {error}", file=sys.stderr)
            status = 1
            continue
        show_progress("")
        if rows:
            results[name] = rows
            print(report.suite_table(name, rows), flush=True)

    if results:
        verdicts = targets.evaluate(results)
        print(report.targets_table(verdicts))
        report.write(args.output, run, results, verdicts)
        if "all_sum" in results:
            from scripts.bench import plot  # Only this needs matplotlib.

            plot.draw(results["all_sum"], args.output)
        print(f"Wrote {args.output}")
    return status


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m scripts.bench",
        description=__doc__,
        epilog="suites:\n" + "".join(f"  {n:<11} {s.__doc__}\n" for n, s in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help="default: all but shaped")
    add(
        "--contenders",
        type=lambda text: text.split(","),
        default=list(CONTENDERS),
        metavar="A,B",
        help=f"default: {', '.join(CONTENDERS)}",
    )
    add(
        "--forms",
        type=lambda text: tuple(text.split(",")),
        default=(),
        metavar="A,B",
        help=f"for calls (default: {', '.join(FORMS)})",
    )
    add(
        "--ranks",
        type=lambda text: tuple(map(positive_int, text.split(","))),
        default=(2, 4),
        metavar="A,B",
        help="for all_sum, shared, calls and megabyte (default: 2,4)",
    )
    add("--quick", action="store_true", help="fewer sizes and rounds, to see that it works")
    add("--rounds", type=positive_int, help="turns for each contender and case (default: 7)")
    add("--link-megabits", type=positive_int, default=500, help="for shaped (default: 500)")
    add("--output", type=Path, default=ROOT / "build" / "bench", help="default: build/bench")
    args = parser.parse_args()

    for chosen, known in (
        (args.suites, SUITES),
        (args.contenders, CONTENDERS),
        (args.forms, FORMS),
    ):
        if unknown := [name for name in chosen if name not in known]:
            parser.error(f"there is no {unknown[0]!r}; choose from {', '.join(known)}")
    if odd := [ranks for ranks in args.ranks if ranks < 2 or ranks & (ranks - 1)]:
        parser.error(f"--ranks takes 2, 4, 8 and so on, not {odd[0]}")
    needed = {package for name in args.contenders for package in CONTENDERS[name].packages}
    if "all_sum" in (args.suites or DEFAULT_SUITES):
        needed.add("matplotlib")
    if missing := sorted(package for package in needed if not _is_installed(package)):
        parser.error(f"install {', '.join(missing)}, or leave out what needs it")
    return args


def _is_installed(package: str) -> bool:
    try:
        importlib.metadata.distribution(package)
    except importlib.metadata.PackageNotFoundError:
        return False
    return True


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
