"""Kill, stop and cut ranks at random. Exits with 1 after a hang, a wrong result or the like."""

import argparse
import asyncio
import contextlib
import sys

from scripts.chaos import healing, rounds
from scripts.chaos.tally import Tally
from tests.support.processes import Nursery

_FAULTS_PER_JOB = 10


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m scripts.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=100, help="how many (default: 100)")
    parser.add_argument("--seed", type=int, default=0, help="fixes the jobs, calls and faults")
    parser.add_argument("--jobs", type=int, default=4, help="groups at once (default: 4)")
    parser.add_argument("--timeout", type=float, default=1.0, help="the groups' (default: 1 s)")
    parser.add_argument("--only", type=int, metavar="JOB", help="run just this job of the seed")
    parser.add_argument(
        "--healing", choices=["half", "all", "none"], default="half", help="the jobs with min_size"
    )
    parser.add_argument("--wires", action="store_true", help="precede each fault with 8 of a wire")
    arguments = parser.parse_args()
    if min(arguments.faults, arguments.jobs, arguments.timeout) <= 0:
        parser.error("--faults, --jobs and --timeout must be positive")
    return arguments


async def _run(arguments: argparse.Namespace) -> Tally:
    tally = Tally(arguments.timeout)
    shares = [
        min(_FAULTS_PER_JOB, arguments.faults - done)
        for done in range(0, arguments.faults, _FAULTS_PER_JOB)
    ]
    jobs = iter(
        enumerate(shares) if arguments.only is None else [(arguments.only, _FAULTS_PER_JOB)]
    )

    async def take_jobs(nursery: Nursery) -> None:
        for number, faults in jobs:
            heals = number % 2 if arguments.healing == "half" else arguments.healing == "all"
            job = nursery, f"{arguments.seed}/{number}", faults, arguments.timeout, tally
            if heals and not arguments.wires:
                await healing.run_job(*job)
            else:
                await rounds.run_job(*job, only_wires=arguments.wires)

    with contextlib.closing(Nursery("scripts.chaos.healing", "cryptography.x509")) as nursery:
        async with asyncio.TaskGroup() as tasks:
            watching = tasks.create_task(tally.watch_relays())
            takers = [tasks.create_task(take_jobs(nursery)) for _ in range(arguments.jobs)]
            await asyncio.wait(takers)
            watching.cancel()
    return tally


if __name__ == "__main__":
    result = asyncio.run(_run(_parse()))
    print(result.summary())
    sys.exit(1 if result.problems else 0)
