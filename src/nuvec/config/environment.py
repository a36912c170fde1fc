"""The group that this process's environment describes.

`last_read` is a memo that the caller keeps between formings. It stands in for a file that has
been deleted since it was read, as launchers do once the job is up.
"""

import os
import warnings
from dataclasses import dataclass
from typing import TypeAlias

from nuvec.config import devices, hostfile, launcher_file, launchers, textfile, variables
from nuvec.config.addresses import Address
from nuvec.config.devices import Matrix
from nuvec.config.options import (
    DISCOVER,
    OPENSSL,
    OPTION_VARIABLES,
    TRACE,
    Backend,
    Options,
    checked_discover,
    given,
    with_environment,
)
from nuvec.config.textfile import located
from nuvec.errors import ConfigError

HOSTFILE = "MLX_HOSTFILE"
RANK = "MLX_RANK"
RENDEZVOUS = "NUVEC_DISTRIBUTED_RENDEZVOUS"
# Two spellings each; the first wins.
JACCL_RANK = ("JACCL_RANK", RANK)
JACCL_DEVICES = ("JACCL_IBV_DEVICES", "MLX_IBV_DEVICES")
JACCL_COORDINATOR = ("JACCL_COORDINATOR", "MLX_JACCL_COORDINATOR")
JACCL_RING = ("JACCL_RING", "MLX_JACCL_RING")

_RING_VARIABLES = (HOSTFILE, RANK, RENDEZVOUS, DISCOVER)
_JACCL_VARIABLES = (*JACCL_RANK, *JACCL_DEVICES, *JACCL_COORDINATOR, *JACCL_RING)
_BACKEND_VARIABLES = {
    Backend.RING: _RING_VARIABLES,
    Backend.JACCL: _JACCL_VARIABLES,
    Backend.ANY: tuple(dict.fromkeys(_RING_VARIABLES + _JACCL_VARIABLES)),
}
VARIABLES = (
    *dict.fromkeys((*_BACKEND_VARIABLES[Backend.ANY], *OPTION_VARIABLES)),
    TRACE,
    OPENSSL,
    *launchers.LAUNCHER_VARIABLES,
)


@dataclass(frozen=True)
class RingSetup:
    """A ring from a hostfile. The empty file of a lone rank gives `hosts == [[]]`."""

    hosts: list[list[Address]]
    rank: int

    @property
    def size(self) -> int:
        return len(self.hosts)


@dataclass(frozen=True)
class RendezvousSetup:
    """A ring whose ranks exchange their addresses at `address`, where rank 0 listens."""

    address: Address
    rank: int
    size: int


@dataclass(frozen=True)
class DiscoverySetup:
    """A ring whose processes find each other. Its `rank` is known only if it is claimed."""

    size: int
    rank: int | None = None


@dataclass(frozen=True)
class JacclSetup:
    """A JACCL group: a ring if `ring`, whether by choice or by its cables, else a mesh."""

    rank: int
    devices: Matrix
    coordinator: Address
    ring: bool

    @property
    def size(self) -> int:
        return len(self.devices)


RankedSetup: TypeAlias = RingSetup | RendezvousSetup | JacclSetup
Setup: TypeAlias = RankedSetup | DiscoverySetup


def backend_named(value: object) -> Backend:
    """The backend that a caller named, as a `Backend` or as a string."""
    if isinstance(value, str) and value in tuple(Backend):
        return Backend(value)
    raise ConfigError(f"unknown backend {value!r}; use 'any', 'ring' or 'jaccl'")


def resolve_options(options: Options | None, last_read: dict[str, object] | None = None) -> Options:
    """`options`, with each field that it was not given taken from the environment."""
    if options is None:
        options = Options()
    elif not isinstance(options, Options):
        raise TypeError(f"options must be a nuvec.Options, not a {type(options).__name__}")
    chosen = {name: getattr(options, name) for name in given(options)}
    return Options(**with_environment(chosen, last_read))


def describe(backend: Backend, *, strict: bool, last_read: dict[str, object]) -> Setup | None:
    """What to form for `backend`, or `None` for a group of this process alone.

    Variables that are all set but wrong raise `ConfigError`. Missing ones raise it if `strict`;
    otherwise they give a `RuntimeWarning` where this process seems to be one of several.
    """
    if setup := complete_setup(backend, last_read):
        return setup
    clues = _clues(backend)
    if strict:
        raise ConfigError(" ".join(["no group is described.", *clues, _needs(backend)]))
    if clues:
        warnings.warn(
            " ".join(["this process runs as a group of one.", *clues, _needs(backend)]),
            RuntimeWarning,
            stacklevel=2,
        )
    return None


def jaccl_setup(last_read: dict[str, object] | None = None) -> JacclSetup | None:
    """What JACCL's variables describe; `None` unless all three are set."""
    rank_name = variables.first_set(*JACCL_RANK)
    file_name = variables.first_set(*JACCL_DEVICES)
    coordinator_name = variables.first_set(*JACCL_COORDINATOR)
    if not (rank_name and file_name and coordinator_name):
        return None
    rank, path = variables.whole_number(rank_name), variables.path(file_name)
    with located(variables.shown(file_name)):
        text = textfile.read(path, last_read)
        matrix = devices.parse(text)
        launcher_file.warn_of_options(text, (*OPTION_VARIABLES, *JACCL_RING))
        prefer_ring = bool(variables.first_set(*JACCL_RING)) or launcher_file.asks_for_a_ring(text)
        shape = devices.topology(matrix, prefer_ring)
    with located(f"{variables.shown(rank_name)} with {variables.shown(file_name)}"):
        hostfile.check_rank(rank, len(matrix))
    return JacclSetup(rank, matrix, _address_of_rank_0(coordinator_name, rank), shape == "ring")


def several_ranks() -> bool:
    """Whether this process seems to be one rank of several. In doubt it is; this never raises."""
    if not variables.first_set(*_BACKEND_VARIABLES[Backend.ANY]):
        return _launcher_of_several() is not None
    try:
        setup = complete_setup(Backend.ANY, None)
        return setup.size > 1 if setup else _parts_suggest_several()
    except (ConfigError, RuntimeWarning):
        return True


def complete_setup(backend: Backend, last_read: dict[str, object] | None) -> Setup | None:
    """What the variables describe; `None`, with no warning, unless that is a whole group."""
    if backend == Backend.JACCL:
        return jaccl_setup(last_read)
    setup = (
        _ring_setup(last_read)
        or (jaccl_setup(last_read) if backend == Backend.ANY else None)
        or _rendezvous_setup()
    )
    if setup is None and DISCOVER in os.environ:
        return discovery_setup(checked_discover(variables.whole_number(DISCOVER), DISCOVER))
    return setup


def discovery_setup(size: int) -> DiscoverySetup:
    """`MLX_RANK` claims a rank, and so does a launcher's, if its job is of this size."""
    if RANK in os.environ:
        with located(f"{variables.shown(RANK)} with discover={size}"):
            hostfile.check_rank(rank := variables.whole_number(RANK), size)
        return DiscoverySetup(size, rank)
    rank, launched = launcher.rank_and_size() if (launcher := launchers.detect()) else (0, 0)
    return DiscoverySetup(size, rank if launched == size else None)


def _ring_setup(last_read: dict[str, object] | None) -> RingSetup | None:
    if HOSTFILE not in os.environ or RANK not in os.environ:
        return None
    rank, path = variables.whole_number(RANK), variables.path(HOSTFILE)
    with located(variables.shown(HOSTFILE)):
        text = textfile.read(path, last_read)
        hosts = hostfile.parse(text)
        launcher_file.warn_of_options(text, OPTION_VARIABLES)
    with located(f"{variables.shown(RANK)} with {variables.shown(HOSTFILE)}"):
        return RingSetup(hostfile.checked(hosts, rank), rank)


def _rendezvous_setup() -> RendezvousSetup | None:
    if RENDEZVOUS not in os.environ or (launcher := launchers.detect()) is None:
        return None
    rank, size = launcher.rank_and_size()
    return RendezvousSetup(_address_of_rank_0(RENDEZVOUS, rank), rank, size)


def _address_of_rank_0(name: str, rank: int) -> Address:
    with located(name):
        address = Address.parse(os.environ[name])
        if address.port == 0:
            raise ConfigError(f"{address} has port 0; choose a port, for the others to dial")
        if address.is_wildcard and rank != 0:
            raise ConfigError(
                f"rank {rank} cannot dial {address}. Give it the address of rank 0's machine, or "
                "127.0.0.1 if that is this one."
            )
    return address


def _launcher_of_several() -> launchers.Launcher | None:
    launcher = launchers.detect()
    if launcher is None or os.environ[launcher.size_variable].strip() == "1":
        return None
    return launcher


def _parts_suggest_several() -> bool:
    """What can be told from variables that describe no whole group."""
    if _launcher_of_several():
        return True
    if (rank_name := variables.first_set(*JACCL_RANK)) and variables.whole_number(rank_name) > 0:
        return True
    if HOSTFILE in os.environ:
        return len(hostfile.load(variables.path(HOSTFILE))) > 1
    if file_name := variables.first_set(*JACCL_DEVICES):
        return len(devices.load(variables.path(file_name))) > 1
    return variables.first_set(RENDEZVOUS, *JACCL_COORDINATOR) is not None


def _clues(backend: Backend) -> list[str]:
    """Sentences on each sign that this process was meant to join a group."""
    clues = []
    if present := [name for name in _BACKEND_VARIABLES[backend] if name in os.environ]:
        missing = ", ".join(_missing(backend))
        clues.append(f"Set: {', '.join(present)}. Missing: {missing}.")
    if launcher := _launcher_of_several():
        lack = (
            "JACCL does not read them" if backend == Backend.JACCL else f"{RENDEZVOUS} is not set"
        )
        clues.append(
            f"{launcher.name} set {launcher.rank_variable} and {launcher.size_variable}, "
            f"but {lack}."
        )
    return clues


def _missing(backend: Backend) -> list[str]:
    """What would complete the setup that seems to have been meant."""
    jaccl_only = [name for name in _JACCL_VARIABLES if name != RANK]
    if backend == Backend.JACCL or (backend == Backend.ANY and variables.first_set(*jaccl_only)):
        needed = (JACCL_RANK, JACCL_DEVICES, JACCL_COORDINATOR)
        return [" or ".join(names) for names in needed if not variables.first_set(*names)]
    if RENDEZVOUS in os.environ and HOSTFILE not in os.environ:
        return ["a rank and a size from torchrun, mpiexec or srun"]
    return [name for name in (HOSTFILE, RANK) if name not in os.environ]


def _needs(backend: Backend) -> str:
    ring = (
        f"The ring needs {HOSTFILE} and {RANK}, which `nuvec launch` and mlx.launch set, or under "
        f"torchrun, mpiexec or srun, rank 0's host:port in {RENDEZVOUS}. Or set {DISCOVER} to "
        "the number of ranks."
    )
    jaccl = "JACCL needs {}, {}, and {}.".format(
        *(" or ".join(names) for names in (JACCL_RANK, JACCL_DEVICES, JACCL_COORDINATOR))
    )
    return {Backend.RING: ring, Backend.JACCL: jaccl, Backend.ANY: f"{ring} {jaccl}"}[backend]
