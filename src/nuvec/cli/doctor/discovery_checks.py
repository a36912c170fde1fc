"""Who else is on the network. The doctor takes no rank, so it disturbs no job."""

import anyio

from nuvec.cli.doctor.report import Report
from nuvec.config.environment import DiscoverySetup
from nuvec.config.options import Options
from nuvec.errors import ConfigError

_SECONDS = 2.5  # A responder that has just spoken answers after a second.


async def run(report: Report, options: Options) -> None:
    from nuvec.forming.discovery.seeker import ADVICE, Seeker  # It loads zeroconf.

    try:
        seeker = Seeker(DiscoverySetup(0), options)
    except ConfigError as error:
        return report.add_problem(error)
    try:
        await anyio.sleep(_SECONDS)
        found, strangers = seeker.found(), seeker.strangers()
    finally:
        seeker.close()
    report.found = [*found, *strangers] or ["nobody"]
    if not found:
        report.add_warning(f"no process of this job is waiting or running elsewhere. {ADVICE}")
