"""Who takes part, and how each is set up."""

import sys
from dataclasses import dataclass, field

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


@dataclass(frozen=True)
class Contender:
    adapter: str  # a module in adapters/
    variables: dict[str, str] = field(default_factory=dict)
    packages: tuple[str, ...] = ()
    loop: str = "uvloop"  # or "asyncio", or "none"
    python: tuple[str, ...] = ()  # the words between `python` and the worker


# Left to themselves, nuvec and MPICH use shared memory between the ranks of one machine.
OVER_TCP = {"NUVEC_DISTRIBUTED_SHARED_MEMORY": "0"}
_NATIVE = {"NUVEC_DISTRIBUTED_ENGINE": "native"} | OVER_TCP
_STREAM = {"NUVEC_DISTRIBUTED_ENGINE": "stream"}
_INVARIANT = {"NUVEC_DISTRIBUTED_INVARIANT": "1"}
_MPICH_OVER_TCP = {
    "MPIR_CVAR_NOLOCAL": "1",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": LOOPBACK_INTERFACE,
    "UCX_TLS": "tcp",
    "UCX_NET_DEVICES": LOOPBACK_INTERFACE,
}

CONTENDERS = {
    "native": Contender("nuvec_group", _NATIVE),
    "stream": Contender("nuvec_group", _STREAM),
    "native-asyncio": Contender("nuvec_group", _NATIVE, loop="asyncio"),
    "stream-asyncio": Contender("nuvec_group", _STREAM, loop="asyncio"),
    "native-invariant": Contender("nuvec_group", _NATIVE | _INVARIANT),
    "stream-invariant": Contender("nuvec_group", _STREAM | _INVARIANT),
    "native-shared": Contender("nuvec_group", {"NUVEC_DISTRIBUTED_ENGINE": "native"}),
    "native-blocking": Contender(
        "nuvec_blocking", {"NUVEC_DISTRIBUTED_ENGINE": "native"}, loop="none"
    ),
    "native-in-mlx": Contender("mlx_ring", _NATIVE, ("mlx",), python=("-m", "nuvec.mlx")),
    "native-encrypted": Contender(
        "nuvec_group", _NATIVE | {"NUVEC_DISTRIBUTED_ENCRYPT": "1"}, ("cryptography",)
    ),
    "jaccl-emulated": Contender("nuvec_group", _NATIVE),
    "mlx": Contender("mlx_ring", packages=("mlx",)),
    "gloo": Contender("gloo", {"GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE}, ("torch",)),
    "mpich": Contender("mpich", _MPICH_OVER_TCP, ("mpi4py", "mpich")),
    "mpich-shared": Contender("mpich", packages=("mpi4py", "mpich")),
    "floor": Contender("floor"),
}
