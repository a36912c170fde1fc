"""Start the ranks of a job on this machine, or one of them on each machine.

  nuvec launch -n 4 script.py ARGS...    runs a script with this Python
  nuvec launch -n 4 -m module ARGS...    runs a module with this Python
  nuvec launch -n 4 -- COMMAND...        runs any command
  nuvec launch --machines 3 script.py    on each of three machines, which find each other

With -n, the ranks form a ring on free loopback ports, with a fresh key. They also get the variables
that torchrun would set. Each line of their output is prefixed with its rank, and rank 0 gets the
input. When a rank fails and has no restart left, the others are stopped, and the exit status is
that rank's (128 + N for signal N).
"""

import argparse
import contextlib
import os
import shlex
import sys

from nuvec.cli import machines
from nuvec.cli.arguments import UsageError, positive_int, whole_number
from nuvec.cli.local_job import LOOPBACK, Environment, reserved_ports, ring_environments
from nuvec.cli.running_jobs import announced
from nuvec.cli.supervisor import STOP_SECONDS, run_ranks
from nuvec.config import environment
from nuvec.config.addresses import Address
from nuvec.config.options import Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [-h] (-n N | --machines N [--job NAME])\n"
        "                    [--max-restarts N] [--input-to-all] [--grace SECONDS]\n"
        "                    (SCRIPT [ARGS...] | -m MODULE [ARGS...] | -- COMMAND...)"
    )
    where = parser.add_mutually_exclusive_group(required=True).add_argument
    where("-n", "--ranks", type=positive_int, metavar="N", help="how many to start here")
    where("--machines", type=positive_int, metavar="N", help="start one here, and find the rest")
    machines.add_job(parser)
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
    with contextlib.ExitStack() as stack:
        if (size := args.machines or args.ranks) > 1 and args.machines:
            first, environments = _one_machine(size, args.job)
        else:
            store = Address(LOOPBACK, *stack.enter_context(reserved_ports(1)))
            first, ring = 0, stack.enter_context(ring_environments(size))
            environments = [
                each | _for_torch(rank, size, store, is_alone=False)
                for rank, each in enumerate(ring)
            ]
        stack.enter_context(announced(command, environments[0]))
        return run_ranks(
            command,
            environments,
            first=first,
            max_restarts=args.max_restarts,
            input_to_all=args.input_to_all,
            grace=args.grace,
        )


def _one_machine(size: int, job: str | None) -> tuple[int, list[Environment]]:
    """The launchers settle the ranks first, since torch needs its own before it starts."""
    from nuvec.net import service, sockets

    machines.set_variables(size, job)
    seeker = machines.wait(environment.discovery_setup(size), Options.from_env(), launches=True)

    async def free_port_of_rank_0() -> Address:
        sockets.close_all(seeker.take_listeners())
        first = seeker.addresses_of(0)[0]
        return first if seeker.rank else Address(LOOPBACK, first.port)

    store = service.spawn(free_port_of_rank_0()).result()
    own = {environment.RANK: str(seeker.rank), "PYTHONUNBUFFERED": "1"}
    return seeker.rank, [os.environ | own | _for_torch(seeker.rank, size, store, is_alone=True)]


def _for_torch(rank: int, size: int, store: Address, is_alone: bool) -> Environment:
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(size),
        "LOCAL_RANK": "0" if is_alone else str(rank),
        "LOCAL_WORLD_SIZE": "1" if is_alone else str(size),
        "MASTER_ADDR": store.host,
        "MASTER_PORT": str(store.port),
    }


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
