"""JACCL: groups whose arrays travel by RDMA over Thunderbolt 5."""

import asyncio
import contextvars
import inspect
import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

import anyio

from nuvec.api.forming import check, form, formed
from nuvec.api.group import Group
from nuvec.config import descriptors, environment, hostfile
from nuvec.config import devices as matrices
from nuvec.config.addresses import Address
from nuvec.config.environment import JacclSetup
from nuvec.config.options import Backend, Options, checked_options
from nuvec.engines import verbs
from nuvec.engines.verbs import Library
from nuvec.errors import ConfigError, GroupTimeoutError
from nuvec.forming.addresses import Card, meet
from nuvec.net import service, sockets
from nuvec.runtime.waiting import ctrl_c
from nuvec.runtime.waiting.blocking import may_block, this_thread
from nuvec.runtime.waiting.call import Call, Pending, wait

__all__ = ["Config", "devices", "init_with", "is_available", "load_devices"]

_Gathered: TypeAlias = Sequence[bytes] | bytes
_AllGather: TypeAlias = Callable[[bytes], _Gathered | Awaitable[_Gathered]]

_CARD_BYTES = 1024  # for all alike, since many all-gathers need equal lengths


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
    options = Options() if options is None else checked_options(options)
    check(Backend.JACCL, options)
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


class _CallersStore:
    def __init__(self, config: Config, all_gather: _AllGather, seconds: float) -> None:
        self.size, self.card = config.size, Card.with_no_hub(config.rank)
        self._all_gather, self._seconds = all_gather, seconds

    async def all_gather(self, data: bytes) -> Any:
        gathered = await _gather(self._all_gather, data.ljust(_CARD_BYTES), self._seconds)
        if isinstance(gathered, bytes | bytearray | memoryview):
            whole = bytes(gathered)
            return [whole[at : at + _CARD_BYTES] for at in range(0, len(whole), _CARD_BYTES)]
        return gathered


async def _introduce_and_form(config: Config, options: Options, all_gather: _AllGather) -> Group:
    """Only the coordinator is chosen so. TCP alone can show that a rank or a cable is lost."""
    with descriptors.limit_named("form a group"):
        store = _CallersStore(config, all_gather, options.form_timeout)
    _, ((first, *others), *_), listeners = await meet(store, options, listens=config.rank == 0)
    try:
        if not first.port:
            raise ConfigError(
                "all_gather returned the values of its first call for its second too."
            )
        setup, library = _setup(config, first), config._library
        return await formed(form(setup, options, listeners, library=library, fallbacks=others))
    finally:
        service.call_soon(sockets.close_all, listeners)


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
