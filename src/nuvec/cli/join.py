"""Work for the `nuvec serve --machines` that has this machine's key and job name.

It waits for one for as long as that takes, is sent its share of the model, and waits again when
the server ends. The model is only data: a server cannot run code here. Ctrl-C leaves the server,
which goes on if the model fits in the rest.
"""

import argparse
import asyncio
import contextlib
import logging
import os
import sys
from typing import TYPE_CHECKING

from nuvec.cli import machines
from nuvec.cli.awake import kept_awake
from nuvec.cli.running_jobs import announced
from nuvec.cli.serve import add_cache, require_packages
from nuvec.config.environment import RANK, DiscoverySetup
from nuvec.errors import NuvecError

if TYPE_CHECKING:
    from nuvec.forming.discovery.seeker import Seeker
    from nuvec.server.rank import Rank


def add_arguments(parser: argparse.ArgumentParser) -> None:
    machines.add_job(parser)
    add_cache(parser)


def run(args: argparse.Namespace) -> int:
    require_packages()
    variables = dict(os.environ)
    logging.basicConfig(format="%(levelname)s: %(message)s")
    os.environ.pop(RANK, None)
    machines.set_variables(None, args.job)
    options = machines.server_options()
    import uvloop

    from nuvec.server.rank import Rank, Settings

    with kept_awake():
        seeker = machines.wait(DiscoverySetup(0), options)
        print(f"Working as rank {seeker.rank} of {seeker.size}.", file=sys.stderr)
        machines.set_variables(seeker.size, None)
        rank = Rank(Settings("", "auto", None, False, None), args.cache)
        # The loop is not closed, since that would wait for a model that may still be loading.
        with announced(["nuvec", "join"], os.environ):
            uvloop.new_event_loop().run_until_complete(_work(rank, seeker))
    if rank.is_stopping:
        return 0
    # Only a new process gives all of the model's memory back.
    flags = [f"--{name}={value}" for name in ("job", "cache") if (value := getattr(args, name))]
    os.execve(sys.executable, [sys.executable, "-P", "-m", "nuvec", "join", *flags], variables)


async def _work(rank: "Rank", seeker: "Seeker") -> None:
    """Until the server ends or is lost, or this rank has left it."""
    from nuvec.net import service

    async def server_gone() -> None:
        with contextlib.suppress(NuvecError):
            await asyncio.wrap_future(service.spawn(seeker.rank_0_gone()))

    work = asyncio.create_task(rank.work())
    await asyncio.wait([work, asyncio.create_task(server_gone())], return_when="FIRST_COMPLETED")
    if rank.is_stopping:
        await work
    elif work.done() and (error := work.exception()):
        print(f"The server has failed: {error}", file=sys.stderr)
    else:
        print("The server has ended.", file=sys.stderr)
