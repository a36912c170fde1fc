"""From the description of a TCP ring to a running session."""

import functools
import socket
import warnings
from collections.abc import Sequence

from nuvec.config import hostfile
from nuvec.config.environment import DiscoverySetup, RendezvousSetup, RingSetup, Setup
from nuvec.config.options import Backend, Options
from nuvec.forming import assemble, healing
from nuvec.forming.assemble import Formed
from nuvec.forming.forming import naming_the_descriptor_limit
from nuvec.forming.member import Attempt
from nuvec.forming.mlx import form_mlx_ring
from nuvec.forming.rendezvous import form_ring_at
from nuvec.forming.ring import form_ring
from nuvec.net import names
from nuvec.net.farewell import is_ending


async def warn_of_missing_brackets(setup: Setup) -> None:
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
    setup: RingSetup | RendezvousSetup | DiscoverySetup,
    options: Options,
    listeners: list[socket.socket],
    members: Sequence[int] = (),
) -> Formed:
    """If the group is a part of a job, `members` has the job's number for each rank."""
    healing.check_min_size(options, setup.size)
    if setup.size == 1:
        await warn_of_missing_brackets(setup)
        return assemble.alone(options, Backend.RING)
    if isinstance(setup, DiscoverySetup):
        return await _form_by_discovery(setup, options)
    if options.min_size is not None:
        form_roster = functools.partial(_form_roster, options)
        return await healing.form(setup, options, form_roster, listeners)
    await healing.vacate(setup)
    if isinstance(setup, RendezvousSetup):
        network = await form_ring_at(setup.address, setup.rank, setup.size, options)
    else:
        form_links = form_mlx_ring if options.wire == "mlx" else form_ring
        network = await form_links(setup.hosts, setup.rank, options, listeners=listeners)
    if members:
        healing.number_in_job(network, members)
    return assemble.on_ring(network, options)


async def _form_roster(options: Options, attempt: Attempt) -> Formed:
    if len(attempt.hosts) == 1:
        return assemble.alone(options, Backend.RING)
    network = await form_ring(attempt.hosts, attempt.rank, options, loan=attempt.loan)
    healing.number_in_job(network, attempt.roster.members)
    return assemble.on_ring(network, options)


async def _form_by_discovery(setup: DiscoverySetup, options: Options) -> Formed:
    from nuvec.forming.discovery import seeker as seekers  # It loads zeroconf.

    if (old := seekers.healing.get(options.job)) and old.has_rank:
        await healing.vacate(old.ring, keep_for=None if is_ending.get() else options)
    if old and (old.size != setup.size or options.min_size is None or is_ending.get()):
        old.close()
    seeker = seekers.healing.get(options.job) or seekers.Seeker(setup, options)
    try:
        await seeker.take_rank(options.form_timeout)
        if options.min_size is None:
            hosts = [seeker.addresses_of(rank) for rank in range(setup.size)]
            bound = seeker.take_listeners()
            network = await form_ring(hosts, seeker.rank, options, listeners=bound)
            network.on_stop_listening = seeker.close
            return assemble.on_ring(network, options)
    except BaseException:
        seeker.close()
        raise
    form_one = functools.partial(_form_roster, options)
    return await healing.form(seeker.ring, options, form_one, seeker.take_listeners(), seeker)
