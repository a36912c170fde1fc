"""Find out why a cluster does not start.

Run it as you would run your job: with the same variables, or under the same launcher. Alone, it
shows what this rank would do, and under discovery whom it finds. With --connect on every rank, it
forms the group and times each wire or cable alone. The exit status is 1 if there is a problem.

With --self-test, it tries each part of nuvec on this machine, and prints a report for a bug report.
"""

import argparse
import sys
import warnings

import msgspec

from nuvec.cli.doctor import discovery_checks, link_checks, local_checks, text
from nuvec.cli.doctor.report import Report
from nuvec.config.environment import DiscoverySetup
from nuvec.config.options import Backend, Options
from nuvec.net import service


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_mode = parser.add_mutually_exclusive_group().add_argument
    add_mode("--connect", action="store_true", help="form the group, and time each of its links")
    add_mode("--self-test", nargs="*", metavar="CHECK", help="run every check, or those named")
    add(
        "--backend",
        choices=[backend.value for backend in Backend],
        default="any",
        help="as in init_backend (default: %(default)s)",
    )
    add("--discover", action="store_true", help="list the nuvec processes on the network")
    add("--json", action="store_true", help="print one line of JSON in place of the text")


def run(args: argparse.Namespace) -> int:
    if args.self_test is not None:
        from nuvec.cli.doctor.self_test import report as self_test

        return self_test.run(args.self_test, as_json=args.json)
    report = Report()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        job = local_checks.run(report, Backend(args.backend), connecting=args.connect)
        is_discovered = job and isinstance(job.setup, DiscoverySetup) and not args.connect
        if (args.discover or is_discovered) and not report.problems:
            service.spawn(discovery_checks.run(report, Options.from_env())).result()
        if not args.json:
            _show(text.of_local_checks(report))
        if args.connect and job:
            if not args.json:
                _show(f"Waiting up to {job.options.form_timeout:g} s for the other ranks.")
            service.spawn(link_checks.run(report, job)).result()
    for warning in caught:
        if warning.category is RuntimeWarning:
            report.add_warning(str(warning.message))
    _show(msgspec.json.encode(report).decode() if args.json else text.of_outcome(report))
    return 1 if report.problems else 0


def _show(lines: str) -> None:
    # In one write, since a launcher merges the ranks' output.
    sys.stdout.write(f"{lines}\n")
    sys.stdout.flush()
