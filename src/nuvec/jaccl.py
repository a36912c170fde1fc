"""JACCL: groups whose arrays travel by RDMA over Thunderbolt 5.

The ranks meet over TCP at the coordinator, and those connections stay as the side channel, for
heartbeats and for waking a sleeping peer.
"""

import asyncio
import contextvars
import functools
import inspect
import math
import os
import socket
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Self, TypeAlias

import anyio
import msgspec

from nuvec.api import assemble, healing
from nuvec.api.forming import formed
from nuvec.api.group import Group
from nuvec.api.scope import Scope
from nuvec.config import descriptors, environment, hostfile
from nuvec.config import devices as matrices
from nuvec.config.addresses import Address
from nuvec.config.environment import JacclSetup
from nuvec.config.options import Backend, Options, check_complete
from nuvec.engines import cabling, native, verbs
from nuvec.engines.verbs import Library
from nuvec.errors import ConfigError, GroupTimeoutError, NuvecError
from nuvec.forming import introduction, status_port
from nuvec.forming.forming import LEAST_DESCRIPTORS, naming_the_descriptor_limit
from nuvec.forming.member import Attempt
from nuvec.forming.rendezvous import with_direct_links
from nuvec.forming.star import Purpose, Star, form_star
from nuvec.net import service, sockets
from nuvec.runtime.waiting import ctrl_c
from nuvec.runtime.waiting.blocking import may_block, this_thread
from nuvec.runtime.waiting.call import Call, Pending, wait

__all__ = ["Config", "devices", "init_with", "is_available", "load_devices"]

_Gathered: TypeAlias = Sequence[bytes] | bytes
_AllGather: TypeAlias = Callable[[bytes], _Gathered | Awaitable[_Gathered]]

# How long a rank that cannot take part waits to tell the others why, in seconds.
_TIME_TO_TELL = 3.0


@dataclass(frozen=True)
class Config:
    """One rank's place in a JACCL group. A wrong value raises `ConfigError`.

    rank:        this process's row of `devices`
    devices:     row i, column j is what rank i uses to reach rank j: `None`, a device's name, or
                 a list of names, one per cable, in the same order at both ends
    coordinator: rank 0's `host:port`, or `None` if `init_with` is given an `all_gather`
    ring:        form a ring even if there are cables for a mesh
    """

    rank: int
    devices: Sequence[Sequence[str | Sequence[str] | None]]
    coordinator: str | None = None
    ring: bool = False
    _library: Library = field(default=Library(), kw_only=True, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "devices", _checked_matrix(self))
        if self.coordinator is not None:
            _coordinator(self)

    @property
    def size(self) -> int:
        return len(self.devices)

    @classmethod
    def from_env(cls) -> Self | None:
        """The config that JACCL's variables describe, or `None` unless all three are set."""
        setup = environment.jaccl_setup()
        if setup is None:
            return None
        coordinator, library = str(setup.coordinator), Library.from_env()
        return cls(setup.rank, setup.devices, coordinator, setup.ring, _library=library)


def devices() -> list[str]:
    """The names of this machine's RDMA devices; empty without the library or the native part."""
    try:
        return verbs.device_names(Library.from_env())
    except ConfigError:
        return []


def load_devices(path: str | os.PathLike[str]) -> matrices.Matrix:
    """The device matrix in a file, for `Config`: bare JSON, or a hostfile for `mlx.launch`.

    Each cell is a tuple of names, one per cable. A wrong file raises `ConfigError`.
    """
    return matrices.load(path)


def is_available() -> bool:
    """Whether the native part is built and the RDMA library lists a device."""
    return bool(devices())


@may_block
@ctrl_c.protected_async
async def init_with(
    config: Config, options: Options | None = None, *, all_gather: _AllGather | None = None
) -> Group:
    """Form a JACCL group. It is neither cached nor made the default, and no variable is read.

    `all_gather` takes the place of the config's coordinator. It is called twice, with 1 KiB of
    bytes, and returns every rank's in rank order: as a list, or joined. An async one, or a group's
    call, runs in the caller's task, and any other in a thread. The ranks must still reach rank 0 by
    TCP.

    A wrong device, a port that is down or crossed cables on any rank raise `ConfigError` on every
    rank; a rank that does not come raises `GroupTimeoutError`. Cancelling frees all that was made.
    """
    if not isinstance(config, Config):
        hint = ": JACCL's variables are not set" if config is None else ""
        raise TypeError(f"config must be a jaccl.Config, not {type(config).__name__}{hint}")
    if options is None:
        options = Options()
    elif not isinstance(options, Options):
        raise TypeError(f"options must be a nuvec.Options, not a {type(options).__name__}")
    check_options(options)
    check_complete(options)
    if all_gather is None:
        setup = _setup(config, _coordinator(config))
        return await formed(form(setup, options, library=config._library))
    if not callable(all_gather):
        raise TypeError(f"all_gather must be a function, not {type(all_gather).__name__}")
    if config.coordinator is not None:
        raise ConfigError("give either a coordinator in the Config or an all_gather, not both")
    if options.min_size is not None:
        raise ConfigError(
            "min_size needs a coordinator, since an all_gather cannot go on without a lost rank"
        )
    return await _introduce_and_form(config, options, all_gather)


async def _introduce_and_form(config: Config, options: Options, all_gather: _AllGather) -> Group:
    async def swap(own: introduction.Card) -> list[introduction.Card]:
        gathered = await _gather(all_gather, own.encode(), options.form_timeout)
        return introduction.read_cards(gathered, config.size)

    with descriptors.limit_named("form a group"):
        card = introduction.Card.of(config.rank, native.ipv4_interfaces())
    cards = await swap(card)
    introduction.check_machines(cards, options)
    listener = introduction.listen(cards, options) if config.rank == 0 else None
    try:
        port = listener.getsockname()[1] if listener else 0
        cards = await swap(msgspec.structs.replace(card, port=port))
        first, *others = introduction.coordinators(cards, config.rank)
        setup, library = _setup(config, first), config._library
        return await formed(
            form(setup, options, library=library, listener=listener, fallbacks=others)
        )
    finally:
        if listener:
            service.call_soon(sockets.close_all, [listener])


async def _gather(all_gather: _AllGather, data: bytes, seconds: float) -> object:
    """Call the caller's function without blocking the loop, and wait at most `seconds` for it."""
    late = GroupTimeoutError(
        f"the group did not form within {seconds:g} s: all_gather has not returned. Check that "
        "every rank has called init_with, or raise form_timeout."
    )
    has_loop = not this_thread.blocks
    context = contextvars.copy_context()

    def call() -> tuple[object, BaseException | None]:
        try:
            result = context.run(all_gather, data)
            if not has_loop and inspect.isawaitable(result):
                result = wait(result)  # type: ignore[arg-type]  # It refuses what needs a loop.
        except BaseException as error:  # Raised on the service loop, a SystemExit would stop that.
            return None, error
        return result, None

    async def call_in_a_thread() -> tuple[object, BaseException | None]:
        with anyio.move_on_after(seconds):
            return await asyncio.wrap_future(service.in_own_thread(call, "nuvec-all-gather"))
        return None, late

    # A group's call never blocks, and from a thread it would race the caller's other calls.
    is_a_call = str(getattr(all_gather, "__module__", "")).startswith("nuvec.")
    if has_loop and (is_a_call or inspect.iscoroutinefunction(all_gather)):
        result: object = all_gather(data)
    else:
        future = service.spawn(call_in_a_thread())
        result, error = await Call(Pending(future, future.cancel))
        if error is not None:
            raise error
    if not inspect.isawaitable(result):
        return result
    with anyio.move_on_after(seconds):
        return await result
    raise late


@naming_the_descriptor_limit
async def form(
    setup: JacclSetup,
    options: Options,
    *,
    library: Library | None = None,
    listener: socket.socket | None = None,
    fallbacks: Sequence[Address] = (),
) -> Group:
    """Internal, for the service loop. `library` defaults to what the environment asks for."""
    check_options(options)
    library = library or Library.from_env()
    healing.check_min_size(options, setup.size)
    if options.min_size is None or setup.size == 1:
        await healing.vacate(setup)
        return Group(await _form(setup, options, library, listener, fallbacks))
    if setup.ring:
        raise ConfigError(
            "a JACCL ring cannot go with min_size, since it has no cable past a lost rank. "
            f"Use a mesh, with a cable between every two of at most {matrices.MAX_MESH} ranks and "
            "without JACCL_RING, or use the TCP ring."
        )
    form_view = functools.partial(_form_view, setup, options, library)
    return await healing.form(setup, options, form_view, [listener] if listener else [])


async def _form_view(
    job: JacclSetup, options: Options, library: Library, attempt: Attempt
) -> Scope:
    """The group's first rank is its coordinator."""
    members = attempt.view.members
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
) -> Scope:
    shape = matrices.topology(setup.devices, setup.ring)
    deadline = anyio.current_time() + options.form_timeout
    star = await _meet(setup, options, library, listener, fallbacks, deadline, attempt)
    all_gather = functools.partial(star.all_gather, deadline=deadline)
    cables: dict[int, verbs.Cables] = {}
    network = star.network()
    try:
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
            healing.number_in_job(network, attempt.view.members)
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


def check_options(options: Options) -> None:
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


def _checked_matrix(config: Config) -> matrices.Matrix:
    matrix = matrices.checked(config.devices)
    if isinstance(config.rank, bool) or not isinstance(config.rank, int):
        raise ConfigError(f"rank must be a whole number, not {config.rank!r}")
    hostfile.check_rank(config.rank, len(matrix))
    if not isinstance(config.ring, bool):
        raise ConfigError(f"ring must be True or False, not {config.ring!r}")
    matrices.topology(matrix, config.ring)
    return matrix


def _coordinator(config: Config) -> Address:
    if config.coordinator is None:
        raise ConfigError(
            "the ranks have no way to meet. Give the Config a coordinator, or init_with an "
            "all_gather."
        )
    if not isinstance(config.coordinator, str):
        raise ConfigError(f'coordinator must be "host:port", not {config.coordinator!r}')
    address = Address.parse(config.coordinator)
    if address.port == 0 or (address.is_wildcard and config.rank != 0):
        raise ConfigError(
            f"the coordinator cannot be dialled at {address}. Give an address of rank 0's machine "
            "and a port other than 0."
        )
    return address


def _setup(config: Config, address: Address) -> JacclSetup:
    matrix = matrices.checked(config.devices)
    return JacclSetup(
        config.rank, matrix, address, matrices.topology(matrix, config.ring) == "ring"
    )
