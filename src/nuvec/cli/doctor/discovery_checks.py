"""Who else is on the network. The doctor takes no rank, so it disturbs no job."""

import contextlib
import dataclasses

import anyio

from nuvec.cli.doctor.report import Report
from nuvec.cli.machines import server_job
from nuvec.config.environment import DiscoverySetup
from nuvec.config.options import Options
from nuvec.errors import ConfigError

_SECONDS = 2.5  # A responder that has just spoken answers after a second.


async def run(report: Report, options: Options) -> None:
    from nuvec.forming.discovery.seeker import ADVICE, Seeker  # It loads zeroconf.

    with contextlib.ExitStack() as stack:
        try:
            own, servers = (
                stack.enter_context(contextlib.closing(Seeker(DiscoverySetup(0), each)))
                for each in (options, dataclasses.replace(options, job=server_job(options.job)))
            )
        except ConfigError as error:
            return report.add_problem(error)
        await anyio.sleep(_SECONDS)
        found = [*own.found(), *(f"{each} It is a server's." for each in servers.found())]
        strangers = own.strangers(servers)
    report.found = [*found, *strangers] or ["nobody"]
    if not found:
        report.add_warning(f"no process of this job is waiting or running elsewhere. {ADVICE}")
