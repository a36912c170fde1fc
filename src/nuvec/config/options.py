"""The settings of a group: `Backend` and `Options`."""

import enum
import hmac
import math
import numbers
import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import InitVar, dataclass
from typing import Any, Literal, Self, TypeAlias, get_args

from nuvec.config import keys, variables
from nuvec.config.addresses import Address
from nuvec.config.keys import KEY, KEY_FILE
from nuvec.config.textfile import located
from nuvec.errors import ConfigError

Engine: TypeAlias = Literal["auto", "native", "stream"]
Wire: TypeAlias = Literal["nuvec", "mlx"]

SHORTEST_SAFE_KEY = 16
MAX_DISCOVER = 32  # each process links to every other
_LONGEST_JOB = 100  # bytes; it is announced

TIMEOUT = "NUVEC_DISTRIBUTED_TIMEOUT"
FORM_TIMEOUT = "NUVEC_DISTRIBUTED_FORM_TIMEOUT"
ADVERTISE = "NUVEC_DISTRIBUTED_ADVERTISE"
INSECURE = "NUVEC_DISTRIBUTED_INSECURE"
ENGINE = "NUVEC_DISTRIBUTED_ENGINE"
WIRE = "NUVEC_DISTRIBUTED_WIRE"
ENCRYPT = "NUVEC_DISTRIBUTED_ENCRYPT"
INVARIANT = "NUVEC_DISTRIBUTED_INVARIANT"
MIN_SIZE = "NUVEC_DISTRIBUTED_MIN_SIZE"
SHARED_MEMORY = "NUVEC_DISTRIBUTED_SHARED_MEMORY"
EXTRA_LINKS = "NUVEC_DISTRIBUTED_EXTRA_LINKS"
PIECES = "NUVEC_DISTRIBUTED_PIECES"
DISCOVER = "NUVEC_DISTRIBUTED_DISCOVER"
JOB = "NUVEC_DISTRIBUTED_JOB"
PEERS = "NUVEC_DISTRIBUTED_PEERS"
OPTION_VARIABLES = (
    TIMEOUT,
    FORM_TIMEOUT,
    KEY,
    KEY_FILE,
    INSECURE,
    ENGINE,
    WIRE,
    ENCRYPT,
    INVARIANT,
    ADVERTISE,
    MIN_SIZE,
    SHARED_MEMORY,
    EXTRA_LINKS,
    PIECES,
    DISCOVER,
    JOB,
    PEERS,
)

# For the whole process, so they are no fields of `Options`.
TRACE = "NUVEC_DISTRIBUTED_TRACE"
OPENSSL = "NUVEC_DISTRIBUTED_OPENSSL"

HOW_TO_GET_A_KEY = (
    "Run `nuvec pair` on one machine, and the line that it prints on another. Or run "
    f"`nuvec keygen {keys.USER_FILE}` and copy that file to every machine, or give every rank the "
    f"same {KEY} or {KEY_FILE}. init_with reads those only if it is given Options.from_env()."
)


class Backend(enum.StrEnum):
    """How ranks are linked: a TCP ring, RDMA over Thunderbolt, or whichever is set up."""

    ANY = "any"
    RING = "ring"
    JACCL = "jaccl"


class _Default:
    """Marks an argument that the caller left out, and shows its value in signatures."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __repr__(self) -> str:
        return repr(self.value)


_DEFAULTS: dict[str, Any] = {
    "timeout": _Default(30.0),
    "key": _Default(None),
    "op_timeout": _Default(None),
    "engine": _Default("auto"),
    "wire": _Default("nuvec"),
    "encrypt": _Default(None),
    "advertise": _Default(None),
    "form_timeout": _Default(None),
    "invariant": _Default(False),
    "min_size": _Default(None),
    "shared_memory": _Default(True),
    "extra_links": _Default(True),
    "insecure": _Default(False),
    "discover": _Default(None),
    "job": _Default(None),
    "peers": _Default(()),
    "pieces": _Default(False),
}


_ITSELF: Any = property(lambda self: self)


@dataclass(frozen=True, init=False, repr=False)
class Options:
    """How a group is formed and run.

    In `init_backend`, a field that is not given here comes from the environment.

    timeout:       seconds that a peer may be silent
    key:           the shared secret of every connection; with none, a rank keeps to loopback
    op_timeout:    seconds that a call may wait, unless it has a `timeout=` of its own
    engine:        "native" (C), "stream" (Python), or "auto" for the first that will do
    wire:          "nuvec", or "mlx" to share a ring with unmodified MLX ranks
    encrypt:       TLS on every link, on none, or by default with a key, on those between machines
    advertise:     under a rendezvous, the `host` or `host:port` at which the others reach this rank
    form_timeout:  seconds that forming may take; `timeout` if it is left out or `None`
    invariant:     add floats in rank order, so that an element's sum depends on nothing around it
    min_size:      go on without lost ranks, while at least this many and a quorum are left
    shared_memory: use it in place of TCP with ranks on this host, unless `encrypt` is true
    extra_links:   let a TCP ring dial ranks that are not neighbours, for quicker small collectives
    insecure:      go beyond loopback with no key, so that whoever can reach a rank can join
    discover:      form a ring of this many with the processes that have the same key and `job`
    job:           a name that keeps this job apart from others with its key
    peers:         with `discover`, hosts to ask directly, where multicast does not pass
    pieces:        reduce large arrays piece by piece, so that copies from a GPU overlap the network
    """

    timeout: float
    key: str | bytes | None
    op_timeout: float | None
    engine: Engine
    wire: Wire
    encrypt: bool | None
    advertise: str | None
    form_timeout: float
    invariant: bool
    min_size: int | None
    shared_memory: bool
    extra_links: bool
    insecure: bool
    pieces: bool
    discover: int | None
    job: str | None
    peers: tuple[str, ...]
    # `dataclasses.replace` passes every field, and through this also the original. A field that
    # was left out there stays left out, so the copy still takes the environment's key, say.
    _original: InitVar["Options | None"] = _ITSELF

    def __init__(
        self,
        *,
        timeout: float = _DEFAULTS["timeout"],
        key: str | bytes | None = _DEFAULTS["key"],
        op_timeout: float | None = _DEFAULTS["op_timeout"],
        engine: Engine = _DEFAULTS["engine"],
        wire: Wire = _DEFAULTS["wire"],
        encrypt: bool | None = _DEFAULTS["encrypt"],
        advertise: str | None = _DEFAULTS["advertise"],
        form_timeout: float | None = _DEFAULTS["form_timeout"],
        invariant: bool = _DEFAULTS["invariant"],
        min_size: int | None = _DEFAULTS["min_size"],
        shared_memory: bool = _DEFAULTS["shared_memory"],
        extra_links: bool = _DEFAULTS["extra_links"],
        insecure: bool = _DEFAULTS["insecure"],
        pieces: bool = _DEFAULTS["pieces"],
        discover: int | None = _DEFAULTS["discover"],
        job: str | None = _DEFAULTS["job"],
        peers: str | Sequence[str] | None = _DEFAULTS["peers"],
        _original: "Options | None" = None,
    ) -> None:
        arguments = {
            "timeout": timeout,
            "key": key,
            "op_timeout": op_timeout,
            "engine": engine,
            "wire": wire,
            "encrypt": encrypt,
            "advertise": advertise,
            "form_timeout": form_timeout,
            "invariant": invariant,
            "min_size": min_size,
            "shared_memory": shared_memory,
            "extra_links": extra_links,
            "insecure": insecure,
            "discover": discover,
            "job": job,
            "peers": peers,
            "pieces": pieces,
        }
        chosen = frozenset(
            name for name, argument in arguments.items() if _is_given(name, argument, _original)
        )
        for name, argument in arguments.items():
            value = _checked(name, argument) if name in chosen else _DEFAULTS[name].value
            object.__setattr__(self, name, value)
        if vars(self)["form_timeout"] is None:
            chosen -= {"form_timeout"}
            # A new float object, so that `_is_given` can tell it from an equal one of the caller's.
            object.__setattr__(self, "form_timeout", self.timeout + 0.0)
        object.__setattr__(self, "_given", chosen)

    @classmethod
    def from_env(cls) -> Self:
        """The options that the `NUVEC_DISTRIBUTED_*` variables and the user's key file give."""
        return cls(**with_environment({}, last_read=None))

    def __repr__(self) -> str:
        key = None if self.key is None else "<hidden>"
        return (
            f"Options(timeout={self.timeout}, key={key}, op_timeout={self.op_timeout}, "
            f"advertise={self.advertise!r}, "
            f"engine={self.engine!r}, wire={self.wire!r}, encrypt={self.encrypt}, "
            f"form_timeout={self.form_timeout}, invariant={self.invariant}, "
            f"min_size={self.min_size}, shared_memory={self.shared_memory}, "
            f"extra_links={self.extra_links}, insecure={self.insecure}, pieces={self.pieces}, "
            f"discover={self.discover}, job={self.job!r}, peers={self.peers})"
        )


def _is_given(name: str, argument: object, original: Options | None) -> bool:
    if original is None:
        return not isinstance(argument, _Default)
    return name in given(original) or argument is not getattr(original, name)


def checked_options(options: object) -> Options:
    if not isinstance(options, Options):
        raise TypeError(f"options must be a nuvec.Options, not a {type(options).__name__}")
    return options


def given(options: Options) -> frozenset[str]:
    """The names of the fields that were passed to `Options`, even with their default values."""
    names: frozenset[str] = vars(options)["_given"]
    return names


def key_bytes(options: Options) -> bytes | None:
    """Text as UTF-8, bytes as they are."""
    return _encoded(options.key) if isinstance(options.key, str) else options.key


def job_key(options: Options) -> bytes | None:
    """What a handshake proves. It depends on `job`, so no connection can join two jobs."""
    key = key_bytes(options)
    return (
        hmac.digest(key, f"job\0{options.job}".encode(), "sha256") if key and options.job else key
    )


def keeps_to_loopback(options: Options) -> bool:
    """Whether a rank must neither listen on nor dial any other address."""
    return options.key is None and not options.insecure and options.wire != "mlx"


def with_environment(chosen: dict[str, Any], last_read: dict[str, object] | None) -> dict[str, Any]:
    """Arguments for `Options`: `chosen`, whose variables are not read, and what else is set."""
    fields = dict(chosen)
    if "timeout" not in chosen and TIMEOUT in os.environ:
        fields["timeout"] = variables.seconds(TIMEOUT)
    if "form_timeout" not in chosen and FORM_TIMEOUT in os.environ:
        fields["form_timeout"] = variables.seconds(FORM_TIMEOUT)
    if "advertise" not in chosen and ADVERTISE in os.environ:
        fields["advertise"] = _advertised(ADVERTISE, os.environ[ADVERTISE])
    if "engine" not in chosen and ENGINE in os.environ:
        fields["engine"] = variables.choice(ENGINE, get_args(Engine))
    if "wire" not in chosen and WIRE in os.environ:
        fields["wire"] = variables.choice(WIRE, get_args(Wire))
    for name, variable in (
        ("insecure", INSECURE),
        ("encrypt", ENCRYPT),
        ("invariant", INVARIANT),
        ("shared_memory", SHARED_MEMORY),
        ("extra_links", EXTRA_LINKS),
        ("pieces", PIECES),
    ):
        if name not in chosen and variable in os.environ:
            fields[name] = variables.flag(variable)
    if "min_size" not in chosen and MIN_SIZE in os.environ:
        fields["min_size"] = _min_size(variables.whole_number(MIN_SIZE), MIN_SIZE)
    if "discover" not in chosen and DISCOVER in os.environ:
        fields["discover"] = checked_discover(variables.whole_number(DISCOVER), DISCOVER)
    if "job" not in chosen and JOB in os.environ:
        fields["job"] = _job(os.environ[JOB], JOB)
    if "peers" not in chosen and PEERS in os.environ:
        fields["peers"] = _peers(os.environ[PEERS], PEERS)
    if "key" not in chosen:
        key = keys.from_variables(last_read)
        if key is None and fields.get("wire") != "mlx":
            key = keys.from_user_file(last_read)
        if key is not None:
            fields["key"] = key
    return fields


def check_complete(options: Options) -> None:
    """Refuse final options that can never work together, and warn of a short key."""
    key = key_bytes(options)
    if options.wire == "mlx" and (key is not None or options.encrypt):
        raise ConfigError(
            'wire="mlx" has no handshake, so it cannot use a key or encrypt=True. Pass key=None '
            f'or unset {KEY}, {KEY_FILE} and {ENCRYPT}, or use wire="nuvec" on every rank.'
        )
    if options.wire == "mlx" and options.invariant:
        raise ConfigError(
            'wire="mlx" adds in the order that MLX does, so it cannot go with invariant=True. '
            f'Pass invariant=False or unset {INVARIANT}, or use wire="nuvec" on every rank.'
        )
    if options.wire == "mlx" and options.min_size is not None:
        raise ConfigError(
            'wire="mlx" cannot go with min_size, since MLX ranks cannot form again. '
            f'Pass min_size=None or unset {MIN_SIZE}, or use wire="nuvec" on every rank.'
        )
    if options.encrypt and key is None:
        raise ConfigError(f"encrypt=True needs a key. {HOW_TO_GET_A_KEY}")
    if key is not None and len(key) < SHORTEST_SAFE_KEY:
        warnings.warn(
            f"the key is under {SHORTEST_SAFE_KEY} bytes long, so it can be guessed. "
            "Make a better one with `nuvec keygen`.",
            RuntimeWarning,
            stacklevel=2,
        )


def _checked(name: str, value: object) -> object:
    """The value to store in the field `name`; `ConfigError` if it can take no such value."""
    match name:
        case "timeout":
            return _seconds(name, value, may_be_infinite=False)
        case "form_timeout":
            return None if value is None else _seconds(name, value, may_be_infinite=False)
        case "op_timeout":
            return None if value is None else _seconds(name, value, may_be_infinite=True)
        case "advertise":
            return None if value is None else _advertised(name, value)
        case "encrypt":
            if not isinstance(value, bool | None):
                raise ConfigError(f"encrypt must be True, False or None, not {value!r}")
            return value
        case "key":
            return _key(value)
        case "min_size":
            return None if value is None else _min_size(value, name)
        case "discover":
            return None if value is None else checked_discover(value, name)
        case "job":
            return None if value is None else _job(value, name)
        case "peers":
            return () if value is None else _peers(value, name)
        case "engine" | "wire":
            choices = get_args(Engine if name == "engine" else Wire)
            if not isinstance(value, str) or value not in choices:
                raise ConfigError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
            return str(value)
        case _:
            if not isinstance(value, bool):
                raise ConfigError(f"{name} must be True or False, not {value!r}")
            return value


def _seconds(name: str, value: object, *, may_be_infinite: bool) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        try:
            seconds = float(value)
        except OverflowError:
            seconds = math.nan
        if seconds > 0 and (may_be_infinite or math.isfinite(seconds)):
            return seconds
    kind = "positive" if may_be_infinite else "positive, finite"
    raise ConfigError(f"{name} must be a {kind} number of seconds, not {value!r}")


def _advertised(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise ConfigError(f'{name} must be "host", "host:port" or None, not {value!r}')
    with located(name):
        Address.parse_advertised(value)
    return value.strip()


def _min_size(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ConfigError(f"{name} must be a whole number of ranks, 1 or more, not {value!r}")
    return int(value)


def checked_discover(value: object, name: str) -> int:
    if (size := _min_size(value, name)) > MAX_DISCOVER:
        raise ConfigError(
            f"{name} is {size}, but discovery is for at most {MAX_DISCOVER} ranks. For more, use a "
            "hostfile or a rendezvous."
        )
    return size


def _job(value: object, name: str) -> str | None:
    is_text = isinstance(value, str) and value.strip().isprintable()
    if not is_text or len(str(value).strip().encode()) > _LONGEST_JOB:
        raise ConfigError(
            f"{name} must be printable text of at most {_LONGEST_JOB} bytes, not {value!r:.120}"
        )
    return str(value).strip() or None


def _peers(value: object, name: str) -> tuple[str, ...]:
    hosts = re.split(r"[,\s]+", value) if isinstance(value, str) else value
    if not isinstance(hosts, list | tuple) or not all(isinstance(host, str) for host in hosts):
        raise ConfigError(f"{name} must be hosts, in a list or with commas, not {value!r}")
    return tuple(dict.fromkeys(_advertised(name, host) for host in hosts if host.strip()))


def _key(key: object) -> str | bytes | None:
    if key is None:
        return None
    if not isinstance(key, str | bytes):
        raise ConfigError(f"key must be a str, bytes or None, not a {type(key).__name__}")
    if not key:
        raise ConfigError("the key is empty. Make one with `nuvec keygen`, or pass key=None.")
    if isinstance(key, str) and _encoded(key) is None:
        raise ConfigError("the key is not valid Unicode text; pass it as bytes")
    return key


def _encoded(key: str) -> bytes | None:
    try:
        return key.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:  # Never chained: it holds the key.
        return None
