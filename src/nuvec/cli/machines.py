"""What `launch --machines`, `serve --machines` and `join` share: waiting for the other machines."""

import argparse
import logging
import math
import os
import sys
from typing import TYPE_CHECKING

from nuvec.cli.local_job import DESCRIBING
from nuvec.config.environment import RANK, DiscoverySetup
from nuvec.config.options import (
    DISCOVER,
    JOB,
    MAX_DISCOVER,
    MIN_SIZE,
    Options,
    check_complete,
    checked_discover,
    given,
)

if TYPE_CHECKING:
    from nuvec.forming.discovery.seeker import Seeker


def add_job(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--job", metavar="NAME", help="keeps it apart from others with the key")


def set_variables(size: int | None, job: str | None) -> None:
    """Make this process's variables say what its flags do."""
    if job is not None:
        os.environ[JOB] = job
    if size is not None:
        for name in DESCRIBING - {RANK}:
            os.environ.pop(name, None)
        os.environ[DISCOVER] = str(checked_discover(size, "--machines"))


def server_job(name: str | None) -> str:
    """A server's job has a name of its own, so that `nuvec join` joins nothing else."""
    return f"serve/{name}" if name else "serve"


def server_options() -> Options:
    os.environ[JOB] = server_job(Options.from_env().job)
    os.environ.setdefault(MIN_SIZE, "1")
    return Options.from_env()


def wait(setup: DiscoverySetup, options: Options, *, launches: bool = False) -> "Seeker":
    """Until this process has a rank, saying whom it finds. A size of 0 follows any server."""
    from nuvec.forming import healing
    from nuvec.forming.discovery.seeker import Seeker, check
    from nuvec.net import service

    async def take_rank() -> Seeker:
        seeker = Seeker(setup, options, launches)
        if not setup.size:
            await seeker.follow_rank_0()
            return seeker
        is_limited = launches and "form_timeout" in given(options)
        await seeker.take_rank(options.form_timeout if is_limited else math.inf)
        if not launches and seeker.rank == 0:
            await seeker.everyone_seated()
        return seeker

    check_complete(options)
    check(options)
    healing.check_min_size(options, setup.size or MAX_DISCOVER)
    logger, handler = logging.getLogger("nuvec.discovery"), logging.StreamHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logging.getLogger("zeroconf").setLevel(logging.ERROR)  # It warns of each unplugged interface.
    whom = f"{setup.size - 1} more machine(s)" if setup.size else "`nuvec serve --machines`"
    print(f"Waiting for {whom}. If none is found, see `nuvec doctor --discover`.", file=sys.stderr)
    seeker = service.spawn(take_rank()).result()
    logger.disabled = launches  # The output is the program's from here on.
    return seeker
