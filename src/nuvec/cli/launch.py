"""Start the ranks of a job on this machine.

  nuvec launch -n 4 script.py ARGS...    runs a script with this Python
  nuvec launch -n 4 -m module ARGS...    runs a module with this Python
  nuvec launch -n 4 -- COMMAND...        runs any command

The ranks form a ring on free loopback ports, with a fresh key. Each line of their output is
prefixed with its rank, and rank 0 gets the input. When a rank fails and has no restart left, the
others are stopped, and the exit status is that rank's (128 + N for signal N).
"""

import argparse
import os
import shlex
import sys

from nuvec.cli.arguments import UsageError, positive_int, whole_number
from nuvec.cli.local_job import ring_environments
from nuvec.cli.running_jobs import announced
from nuvec.cli.supervisor import STOP_SECONDS, run_ranks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [-h] -n N [--max-restarts N] [--input-to-all] [--grace SECONDS]\n"
        "                    (SCRIPT [ARGS...] | -m MODULE [ARGS...] | -- COMMAND...)"
    )
    parser.add_argument(
        "-n", "--ranks", type=positive_int, required=True, metavar="N", help="how many to start"
    )
    parser.add_argument(
        "--max-restarts",
        type=whole_number,
        default=0,
        metavar="N",
        help="start each failed rank again, up to N times, and leave the others running",
    )
    parser.add_argument(
        "--input-to-all",
        action="store_true",
        help="give every rank a copy of the input, as mlx_lm.chat needs",
    )
    parser.add_argument(
        "--grace",
        type=whole_number,
        default=STOP_SECONDS,
        metavar="SECONDS",
        help="how long the ranks get to end after Ctrl-C or SIGTERM (default: %(default)s)",
    )
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments"
    )
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    command = _command(args.module, args.words)
    with ring_environments(args.ranks) as environments, announced(command, environments[0]):
        return run_ranks(
            command,
            environments,
            max_restarts=args.max_restarts,
            input_to_all=args.input_to_all,
            grace=args.grace,
        )


def _command(module: list[str] | None, words: list[str]) -> list[str]:
    if module is not None:
        if not module or module[0].startswith("-"):
            raise UsageError("-m needs the name of a module, as in: -m package.train")
        # argparse ends an option's words at `--`, and leaves the rest.
        return [sys.executable, "-m", *module, *words]
    if words in ([], ["--"]):
        raise UsageError("nothing to run. Name a Python script, or put -- before a command.")
    if words[0] == "--":
        return words[1:]
    if not os.path.exists(words[0]):
        raise UsageError(
            f"there is no script {words[0]!r}. To run it as a command, "
            f"put -- before it: -- {shlex.join(words)}"
        )
    return [sys.executable, *words]
