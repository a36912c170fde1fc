"""The variables and files that make N processes of this machine one job."""

import contextlib
import json
import os
import socket
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from nuvec.cli.keygen import new_key
from nuvec.config.devices import MAX_MESH

Environment: TypeAlias = dict[str, str]

LOOPBACK = "127.0.0.1"

# Left over from another job, these would describe another group.
DESCRIBING = frozenset(
    {
        "JACCL_COORDINATOR",
        "JACCL_IBV_DEVICES",
        "JACCL_RANK",
        "JACCL_RING",
        "MLX_HOSTFILE",
        "MLX_IBV_DEVICES",
        "MLX_JACCL_COORDINATOR",
        "MLX_JACCL_RING",
        "MLX_RANK",
        "NUVEC_DISTRIBUTED_DISCOVER",
        "NUVEC_DISTRIBUTED_RENDEZVOUS",
    }
)
_CONFLICTING = DESCRIBING | {
    "NUVEC_DISTRIBUTED_KEY",
    "NUVEC_DISTRIBUTED_KEY_FILE",
    "NUVEC_DISTRIBUTED_JOB",
}


@contextlib.contextmanager
def ring_environments(size: int) -> Iterator[list[Environment]]:
    """One environment per rank of a ring on loopback, good until the block ends."""
    with (
        reserved_ports(size) as ports,
        json_file([[f"{LOOPBACK}:{port}"] for port in ports]) as hostfile,
    ):
        yield rank_environments(size, MLX_HOSTFILE=hostfile)


@contextlib.contextmanager
def emulated_jaccl_environments(size: int) -> Iterator[list[Environment]]:
    """The same for JACCL on the emulated RDMA device: a mesh if it can be one, else a ring."""
    from nuvec.engines.emulator import Cluster  # It loads NumPy, which `nuvec launch` can spare.

    with (
        reserved_ports(1) as (port,),
        Cluster(size, "mesh" if size <= MAX_MESH else "ring") as cluster,
    ):
        yield [
            environment | cluster.environment(rank, f"{LOOPBACK}:{port}")
            for rank, environment in enumerate(rank_environments(size))
        ]


def rank_environments(size: int, **variables: str) -> list[Environment]:
    """This process's environment for each rank, with its number, a fresh key and `variables`."""
    shared = {name: value for name, value in os.environ.items() if name not in _CONFLICTING}
    shared.update(variables, PYTHONUNBUFFERED="1")
    # MLX's wire has no authentication, and refuses a key.
    if shared.get("NUVEC_DISTRIBUTED_WIRE", "").strip().lower() != "mlx":
        shared["NUVEC_DISTRIBUTED_KEY"] = new_key()
    return [{**shared, "MLX_RANK": str(rank)} for rank in range(size)]


@contextlib.contextmanager
def json_file(value: object) -> Iterator[str]:
    """The path of a temporary file that holds `value`."""
    with tempfile.TemporaryDirectory(prefix="nuvec-") as directory:
        path = Path(directory, "job.json")
        path.write_text(json.dumps(value))
        yield str(path)


@contextlib.contextmanager
def reserved_ports(count: int) -> Iterator[list[int]]:
    """Free loopback ports, for listeners that set SO_REUSEADDR.

    Linux lets such a listener share a port with a socket that is only bound, and gives that port
    to nobody who asks for a free one. Elsewhere the ports must be closed before they can be used.
    """
    with contextlib.ExitStack() as holders:
        ports = []
        for _ in range(count):
            holder = holders.enter_context(socket.socket())
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind((LOOPBACK, 0))
            ports.append(holder.getsockname()[1])
        if sys.platform != "linux":
            holders.close()
        yield ports
