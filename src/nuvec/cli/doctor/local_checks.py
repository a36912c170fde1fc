"""What one rank can find out without the others."""

import difflib
import os
import platform
import stat
import warnings
from dataclasses import dataclass

import anyio

from nuvec import __version__
from nuvec.api.forming import check
from nuvec.cli.doctor import macos_checks
from nuvec.cli.doctor.report import Device, Endpoint, Engine, Report, Topology, printable
from nuvec.config import devices, environment, keys, launchers, variables
from nuvec.config.addresses import Address
from nuvec.config.environment import (
    DiscoverySetup,
    JacclSetup,
    RankedSetup,
    RendezvousSetup,
    RingSetup,
    Setup,
)
from nuvec.config.keys import KEY, KEY_FILE, USER_FILE
from nuvec.config.options import ADVERTISE, DISCOVER, Backend, Options, keeps_to_loopback
from nuvec.engines import verbs
from nuvec.engines.choice import choose_engine, lacks_openssl
from nuvec.errors import ConfigError
from nuvec.forming import rendezvous, tcp
from nuvec.net import loopback, macos, names, native_tls, service, shared_memory, sockets

_VARIABLES = (*environment.VARIABLES, *verbs.VARIABLES)
_RESOLVER_TIMEOUT = 10.0


@dataclass(frozen=True)
class Job:
    """What `init_backend` would form."""

    setup: Setup
    options: Options


def run(report: Report, backend: Backend, *, connecting: bool) -> Job | None:
    """Fill in `report`. Returns the job, unless there is none or its settings are wrong."""
    report.version, report.python = __version__, platform.python_version()
    report.system = f"{platform.system()} {platform.release()} {platform.machine()}"
    _read_variables(report)
    setup = _choose_backend(report, backend, strict=connecting or backend != Backend.ANY)
    options = _read_options(report, setup)
    _list_devices(report, setup)
    if options and options.key is not None:
        report.key = variables.first_set(KEY_FILE, KEY) or USER_FILE
        if report.key != KEY:
            _check_privacy(
                variables.path(KEY_FILE) if report.key == KEY_FILE else USER_FILE, report
            )
    if setup is None:
        return None
    report.topology = _topology(setup)
    if isinstance(setup, DiscoverySetup):
        return Job(setup, options) if options else None
    if isinstance(setup, RingSetup):
        _check_hostfile(report, setup)
    if options and options.advertise and not isinstance(setup, RendezvousSetup):
        report.add_warning(f"{ADVERTISE} is set, but counts only under a rendezvous.")
    is_open = options and options.key is None and not keeps_to_loopback(options)
    if is_open and setup.size > 1 and not all(each.is_loopback for each in _addresses(setup)):
        report.add_warning("this job has no key, so whoever can reach a rank can join it.")
    if setup.size > 1 and macos.is_this_machine():
        for warning in macos_checks.warnings_for(_addresses(setup)):
            report.add_warning(warning)
    # With --connect, forming checks the addresses, and a neighbour might dial a trial listener.
    if setup.size > 1 and not (connecting and options):
        service.spawn(_check_addresses(report, setup, options or _key_alone())).result()
    return Job(setup, options) if options else None


def _read_variables(report: Report) -> None:
    report.variables = {name: _shown(name) for name in _VARIABLES if name in os.environ}
    for name in sorted(os.environ):
        if name.startswith(("NUVEC_", "MLX_", "JACCL_")) and name not in _VARIABLES:
            # MLX has many variables of its own, so only a near miss of those counts.
            likeness = 0.7 if name.startswith("NUVEC_") else 0.9
            for meant in difflib.get_close_matches(name, _VARIABLES, 1, likeness):
                report.add_warning(
                    f"{name} is set, but nuvec does not read it. Did you mean {meant}?"
                )


def _shown(name: str) -> str:
    value = os.environ[name]
    # A key file's name that matches no file may be the key itself, put in the wrong variable.
    is_path = name == KEY_FILE and os.path.exists(os.path.expanduser(value.strip()))
    return "<hidden>" if name in (KEY, KEY_FILE) and not is_path else printable(value)


def _check_privacy(key_file: str, report: Report) -> None:
    if os.stat(os.path.expanduser(key_file)).st_mode & stat.S_IROTH:
        report.add_warning(f"every user may read {printable(key_file)}. Run `chmod 600` on it.")


def _choose_backend(report: Report, backend: Backend, strict: bool) -> Setup | None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "this process runs as a group of one")
            setup = environment.describe(backend, strict=strict, last_read={})
    except (ConfigError, RuntimeWarning) as error:
        report.add_problem(error)
        report.why = "the variables describe no group that can form"
        return None
    if setup:
        report.backend = Backend.JACCL if isinstance(setup, JacclSetup) else Backend.RING
    report.why = _why(setup, backend)
    return setup


def _why(setup: Setup | None, asked: Backend) -> str:
    if setup is None:
        return "no variable describes a group, so init_backend() gives a group of one"
    if isinstance(setup, DiscoverySetup):
        return f"{DISCOVER} is set, so the ranks find each other"
    if isinstance(setup, RendezvousSetup):
        launcher = launchers.detect()
        assert launcher is not None
        return f"{environment.RENDEZVOUS} is set, and {launcher.name} gave the rank and size"
    lower_priority = [environment.RENDEZVOUS, DISCOVER]
    if isinstance(setup, JacclSetup):
        spellings = environment.JACCL_RANK, environment.JACCL_DEVICES, environment.JACCL_COORDINATOR
        why = "{}, {} and {} are set".format(*(variables.first_set(*each) for each in spellings))
    else:
        why = f"{environment.HOSTFILE} and {environment.RANK} are set"
        lower_priority += environment.JACCL_DEVICES
    ignored = variables.first_set(*lower_priority)
    return f"{why}, and win over {ignored}" if ignored and asked == Backend.ANY else why


def _read_options(report: Report, setup: Setup | None) -> Options | None:
    try:
        service.require_gil()
        options = environment.resolve_options(None)
        check(Backend.JACCL if isinstance(setup, JacclSetup) else Backend.RING, options)
        if isinstance(setup, RendezvousSetup) and setup.size > 1:
            rendezvous.check_wire(options)
    except ConfigError as error:
        report.add_problem(error)
        _describe_engine(report, Options())
        return None
    _describe_engine(report, options)
    return options


def _describe_engine(report: Report, options: Options) -> None:
    choice = choose_engine(options)
    report.engine = Engine(choice.name, choice.kernels, choice.why)
    if choice.name == "native" and lacks_openssl(options, spans_machines=True):
        warnings.warn(
            f"links between machines are encrypted, and {native_tls.problem()}. So such a job runs "
            "on the slower stream engine, and JACCL and nuvec.mlx refuse it. "
            + native_tls.WAYS_OUT,
            RuntimeWarning,
            stacklevel=1,
        )
    why = shared_memory.why_unwanted(options) or shared_memory.why_unavailable()
    report.why_no_shared_memory = why


def _topology(setup: Setup) -> Topology:
    if isinstance(setup, DiscoverySetup):
        return Topology("ring", setup.rank, setup.size, None, [])
    if isinstance(setup, RendezvousSetup):
        return Topology("ring", setup.rank, setup.size, str(setup.address), [])
    if isinstance(setup, RingSetup):
        addresses = [[str(address) for address in host] for host in setup.hosts]
        return Topology("ring", setup.rank, setup.size, None, addresses)
    cables = [
        [f"{name} to rank {peer}" for peer, names in enumerate(row) for name in names]
        for row in cables_in_use(setup)
    ]
    shape = "ring" if setup.ring else "mesh"
    return Topology(shape, setup.rank, setup.size, str(setup.coordinator), cables)


def cables_in_use(setup: JacclSetup) -> devices.Matrix:
    return devices.in_use(setup.devices, "ring" if setup.ring else "mesh")


def _list_devices(report: Report, setup: Setup | None) -> None:
    """A device's trouble is a problem only if this rank is to use that device."""
    report.emulated = verbs.is_emulated()
    needed = []
    if isinstance(setup, JacclSetup):
        needed = [name for names in cables_in_use(setup)[setup.rank] for name in names]
    try:
        library = verbs.Library.from_env()
        for port in verbs.ports(library):
            gid = port.address and f"::ffff:{port.address}"
            report.devices.append(Device(port.name, port.active, gid, port.gid_index))
            if setup and port.name in needed and port.problem:
                report.add_problem(f"on rank {setup.rank}, {port.problem}")
        verbs.require_devices(library, needed)
    except ConfigError as error:
        if not report.devices:
            report.why_no_devices = printable(str(error))
        if isinstance(setup, JacclSetup):
            report.add_problem(f"on rank {setup.rank}, {error}")


def _addresses(setup: RankedSetup) -> list[Address]:
    if isinstance(setup, RingSetup):
        return [address for host in setup.hosts for address in host if address.port]
    return [setup.coordinator if isinstance(setup, JacclSetup) else setup.address]


def _check_hostfile(report: Report, setup: RingSetup) -> None:
    if setup.hosts == [[]]:
        report.add_warning(
            "the hostfile is empty, which means a group of one. For more, list each rank."
        )
    elif setup.size == 1:
        service.spawn(tcp.warn_of_missing_brackets(setup)).result()
    real = [a for host in setup.hosts for a in host if a.port and not a.is_wildcard]
    inside, outside = ([a for a in real if a.is_loopback == wanted] for wanted in (True, False))
    if inside and outside:
        report.add_warning(
            f"the hostfile has both {inside[0]}, which no other machine can reach, and "
            f"{outside[0]}. If the ranks are on several machines, use no loopback address."
        )


def _key_alone() -> Options:
    """For checking addresses though some other setting is wrong."""
    try:
        return Options(key=keys.from_variables(None) or keys.from_user_file(None))
    except ConfigError:
        return Options()


async def _check_addresses(report: Report, setup: RankedSetup, options: Options) -> None:
    if isinstance(setup, RingSetup):
        peer = (setup.rank + 1) % setup.size
        own, dialled = setup.hosts[setup.rank], setup.hosts[peer]
    else:
        peer = 0
        own, dialled = ([], _addresses(setup)) if setup.rank else (_addresses(setup), [])
        if isinstance(setup, RendezvousSetup) and options.advertise:
            behind = {
                Address(loopback.host_behind(address, options), address.port)
                for address in (*own, Address.parse_advertised(options.advertise))
            }
            own = sorted((address for address in behind if address.port), key=lambda a: a.port)
    for use, addresses in (("listen", own), ("dial", dialled)):
        for address in addresses:
            try:
                with anyio.fail_after(_RESOLVER_TIMEOUT):
                    if use == "listen":
                        sockets.close_all(await sockets.listen(address, setup.rank, options))
                    else:
                        await loopback.to_dial(address, options)
            except (ConfigError, OSError) as error:
                whose = setup.rank if use == "listen" else peer
                report.add_problem(_explained(error, address, whose))
                report.addresses.append(Endpoint(str(address), use, False))
            else:
                report.addresses.append(Endpoint(str(address), use, True))
    if all(endpoint.ok for endpoint in report.addresses):
        try:
            await loopback.check_job(_addresses(setup), options, isinstance(setup, RendezvousSetup))
        except ConfigError as error:
            report.add_problem(error)


def _explained(error: ConfigError | OSError, address: Address, rank: int) -> str:
    if isinstance(error, ConfigError):
        return str(error)
    if isinstance(error, names.ZoneError):
        return f"rank {rank}'s address, {address}, cannot be dialled: {error}."
    return (
        f"the name in rank {rank}'s address, {address}, does not resolve here "
        f"({sockets.explain(error)}). Check its spelling, or give an IP address."
    )
