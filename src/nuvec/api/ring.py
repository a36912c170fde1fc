"""Forming a TCP ring."""

import functools
import socket
import warnings
from collections.abc import Sequence

from nuvec.api import assemble, healing
from nuvec.api.forming import formed
from nuvec.api.group import Group
from nuvec.api.scope import Scope
from nuvec.config import hostfile
from nuvec.config.environment import RendezvousSetup, RingSetup
from nuvec.config.options import Backend, Options, check_complete
from nuvec.engines.choice import check_engine
from nuvec.forming.forming import naming_the_descriptor_limit
from nuvec.forming.member import Attempt
from nuvec.forming.mlx import form_mlx_ring
from nuvec.forming.rendezvous import form_ring_at
from nuvec.forming.ring import form_ring
from nuvec.net import names
from nuvec.runtime.waiting import ctrl_c
from nuvec.runtime.waiting.blocking import may_block


@may_block
@ctrl_c.protected_async
async def init_with(
    hosts: Sequence[Sequence[str]], rank: int, options: Options | None = None
) -> Group:
    """`nuvec.init_with`, once all is loaded."""
    if options is None:
        options = Options()
    elif not isinstance(options, Options):
        raise TypeError(f"options must be a nuvec.Options, not a {type(options).__name__}")
    setup = RingSetup(hostfile.checked(hosts, rank), int(rank))
    check(options)
    healing.check_min_size(options, setup.size)
    if setup.size == 1 and len(setup.hosts[0]) < 2:
        return Group(assemble.alone(options, Backend.RING))
    return await formed(form(setup, options))


def check(options: Options) -> None:
    check_complete(options)
    check_engine(options)


async def warn_of_missing_brackets(setup: RingSetup | RendezvousSetup) -> None:
    """A lone rank never listens, so nothing else would notice that its wires are other machines."""
    wires = setup.hosts[0] if isinstance(setup, RingSetup) else []
    if len({address.host for address in wires}) < 2:
        return
    if foreign := [str(address) for address in wires if not await names.is_local(address)]:
        warnings.warn(
            "this process runs as a group of one: the hosts are one rank's addresses, and not all "
            f"are on this machine ({', '.join(foreign)}). {hostfile.ONE_RANK}",
            RuntimeWarning,
            stacklevel=1,
        )


@naming_the_descriptor_limit
async def form(
    setup: RingSetup | RendezvousSetup,
    options: Options,
    listeners: list[socket.socket] | None = None,
    members: Sequence[int] = (),
) -> Group:
    """On the service loop. `listeners` are bound sockets to use for this rank's addresses.

    If the group is a part of a job, `members` has the job's number for each rank.
    """
    healing.check_min_size(options, setup.size)
    if setup.size == 1:
        await warn_of_missing_brackets(setup)
        return Group(assemble.alone(options, Backend.RING))
    if options.min_size is not None:
        form_view = functools.partial(_form_view, options)
        return await healing.form(setup, options, form_view, listeners or [])
    await healing.vacate(setup)
    if isinstance(setup, RendezvousSetup):
        network = await form_ring_at(setup.address, setup.rank, setup.size, options)
    else:
        form_links = form_mlx_ring if options.wire == "mlx" else form_ring
        network = await form_links(setup.hosts, setup.rank, options, listeners=listeners)
    if members:
        healing.number_in_job(network, members)
    return Group(assemble.on_ring(network, options))


async def _form_view(options: Options, attempt: Attempt) -> Scope:
    if len(attempt.hosts) == 1:
        return assemble.alone(options, Backend.RING)
    network = await form_ring(attempt.hosts, attempt.rank, options, loan=attempt.loan)
    healing.number_in_job(network, attempt.view.members)
    return assemble.on_ring(network, options)
