"""Who else is on the network, and by which wires."""

import contextlib
import dataclasses
from collections.abc import AsyncIterator

import anyio

from nuvec.cli.doctor.report import Report
from nuvec.cli.machines import server_job
from nuvec.config.addresses import Address
from nuvec.config.environment import DiscoverySetup, RingSetup
from nuvec.config.options import Options
from nuvec.errors import ConfigError
from nuvec.net import names, sockets

_SECONDS = 2.5  # A responder that has just spoken answers after a second.


async def run(report: Report, options: Options) -> None:
    """It takes no rank and announces nothing, so it disturbs no job."""
    from nuvec.forming.discovery.seeker import ADVICE, Seeker  # It loads zeroconf.

    options = dataclasses.replace(options, min_size=None)  # or it would pass for `nuvec join`
    with contextlib.ExitStack() as stack:
        try:
            own, servers = (
                stack.enter_context(contextlib.closing(Seeker(DiscoverySetup(0), each)))
                for each in (options, dataclasses.replace(options, job=server_job(options.job)))
            )
        except ConfigError as error:
            return report.add_problem(error)
        await anyio.sleep(_SECONDS)
        found = [*own.found(), *(f"{each} Its job is a server's." for each in servers.found())]
        strangers = own.strangers(servers)
    report.found = [*found, *strangers] or ["nobody"]
    if not found:
        report.add_warning(f"no process of this job is waiting or running elsewhere. {ADVICE}")


@contextlib.asynccontextmanager
async def found_ring(setup: DiscoverySetup, options: Options) -> AsyncIterator[RingSetup]:
    """For `--connect`: what discovery finds, as a hostfile whose wires can be tried one by one."""
    from nuvec.forming.discovery.seeker import Seeker

    with contextlib.closing(Seeker(setup, options)) as seeker:
        await seeker.take_rank(options.form_timeout)
        sockets.close_all(seeker.take_listeners())
        hosts = [seeker.addresses_of(rank) for rank in range(setup.size)]
        hosts[seeker.rank] = [Address(names.every_interface(), hosts[seeker.rank][0].port)]
        yield RingSetup(hosts, seeker.rank)
