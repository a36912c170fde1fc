"""From the description of a JACCL group to a running session.

The ranks meet over TCP at the coordinator, and those connections stay as the side channel, for
heartbeats and for waking a sleeping peer.
"""

import functools
import math
import socket
from collections.abc import Sequence

import anyio

from nuvec.config import descriptors
from nuvec.config import devices as matrices
from nuvec.config.addresses import Address
from nuvec.config.environment import JacclSetup
from nuvec.config.options import Backend, Options
from nuvec.engines import cabling, verbs
from nuvec.engines.choice import check_links
from nuvec.engines.verbs import Library
from nuvec.errors import ConfigError, NuvecError
from nuvec.forming import assemble, healing, status_port
from nuvec.forming.assemble import Formed
from nuvec.forming.forming import LEAST_DESCRIPTORS, naming_the_descriptor_limit
from nuvec.forming.member import Attempt
from nuvec.forming.rendezvous import with_direct_links
from nuvec.forming.star import Purpose, Star, form_star

# How long a rank that cannot take part waits to tell the others why, in seconds.
_TIME_TO_TELL = 3.0


@naming_the_descriptor_limit
async def form(
    setup: JacclSetup,
    options: Options,
    listeners: list[socket.socket],
    library: Library | None = None,
    fallbacks: Sequence[Address] = (),
) -> Formed:
    """`library` defaults to what the environment asks for."""
    check(options)
    library, listener = library or Library.from_env(), listeners[0] if listeners else None
    healing.check_min_size(options, setup.size)
    if options.min_size is None or setup.size == 1:
        await healing.vacate(setup)
        return await _form(setup, options, library, listener, fallbacks)
    if setup.ring:
        raise ConfigError(
            "a JACCL ring cannot go with min_size, since it has no cable past a lost rank. "
            f"Use a mesh, with a cable between every two of at most {matrices.MAX_MESH} ranks and "
            "without JACCL_RING, or use the TCP ring."
        )
    form_roster = functools.partial(_form_roster, setup, options, library)
    return await healing.form(setup, options, form_roster, listeners)


async def _form_roster(
    job: JacclSetup, options: Options, library: Library, attempt: Attempt
) -> Formed:
    """The group's first rank is its coordinator."""
    members = attempt.roster.members
    if len(members) == 1:
        return assemble.alone(options, Backend.JACCL)
    matrix = tuple(tuple(job.devices[rank][peer] for peer in members) for rank in members)
    setup = JacclSetup(attempt.rank, matrix, attempt.hosts[0][0], ring=False)
    return await _form(setup, options, library, None, (), attempt)


async def _form(
    setup: JacclSetup,
    options: Options,
    library: Library,
    listener: socket.socket | None,
    fallbacks: Sequence[Address],
    attempt: Attempt | None = None,
) -> Formed:
    shape = matrices.topology(setup.devices, setup.ring)
    deadline = anyio.current_time() + options.form_timeout
    star = await _meet(setup, options, library, listener, fallbacks, deadline, attempt)
    all_gather = functools.partial(star.all_gather, deadline=deadline)
    cables: dict[int, verbs.Cables] = {}
    network = star.network()
    try:
        check_links(network.links, "JACCL's side channel")
        descriptors.require(LEAST_DESCRIPTORS)
        cables = await cabling.bring_up(
            setup.rank,
            setup.devices,
            shape,
            library,
            all_gather,
            deadline - anyio.current_time(),
            attempt.no_cable if attempt else None,
        )
        if len(cables) < setup.size - 1:
            network = await with_direct_links(star, options, deadline)
        if attempt:
            healing.number_in_job(network, attempt.roster.members)
        elif listener is None:  # Otherwise no variable names the port.
            await status_port.serve(network, star.met_at, options)
        return assemble.on_cables(network, options, cables, mesh=shape == "mesh")
    except BaseException:
        for each in cables.values():
            each.close()
        network.close()
        raise


async def _meet(
    setup: JacclSetup,
    options: Options,
    library: Library,
    listener: socket.socket | None,
    fallbacks: Sequence[Address],
    deadline: float,
    attempt: Attempt | None,
) -> Star:
    """Join the coordinator. A rank with the wrong devices tries briefly, to tell the others."""
    used = matrices.in_use(setup.devices, matrices.topology(setup.devices, setup.ring))
    obstacle = None
    descriptors.require(LEAST_DESCRIPTORS)  # or the library would seem to have no devices
    try:
        verbs.require_devices(library, [name for names in used[setup.rank] for name in names])
    except ConfigError as error:
        obstacle = ConfigError(f"on rank {setup.rank}, {error}")
    with anyio.move_on_after(_TIME_TO_TELL if obstacle else math.inf):
        try:
            return await form_star(
                setup.coordinator,
                setup.rank,
                setup.size,
                options,
                purpose=Purpose.JACCL,
                listener=listener,
                deadline=deadline,
                fallbacks=fallbacks,
                loan=attempt.loan if attempt else None,
            )
        except NuvecError:
            if obstacle is None:
                raise
    assert obstacle is not None
    raise obstacle


def check(options: Options) -> None:
    verbs.require_built()
    if options.encrypt:
        raise ConfigError(
            "JACCL cannot encrypt what goes over its cables. Drop encrypt=True, or use the ring."
        )
    if options.engine == "stream":
        raise ConfigError(
            'JACCL runs only on the native engine. Drop engine="stream", or use the ring.'
        )
    if options.wire == "mlx":
        raise ConfigError(
            'a JACCL group cannot be shared with MLX ranks. Drop wire="mlx", or use the ring.'
        )
