"""One script under the real mlx.launch, torchrun and MPICH's mpiexec, all on loopback."""

import contextlib
import itertools
import json
import os
import random
import signal
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from nuvec.config.environment import VARIABLES
from nuvec.engines import verbs
from nuvec.engines.emulator import Cluster
from tests.support.forming import KEY

TOOLS = Path(sysconfig.get_path("scripts"))
JOB = Path(__file__).with_name("job.py")
RENDEZVOUS = "NUVEC_DISTRIBUTED_RENDEZVOUS"
MPIEXEC = [TOOLS / "mpiexec", "-launcher", "fork", "-iface", "lo", "-hosts", "127.0.0.1"]
PLAIN_MLX = """
import mlx.core as mx
mx.distributed.init(strict=True, backend="ring")
total = mx.distributed.all_sum(mx.full(300_000, 2, mx.int64))
print(f"MLX has {total.min().item()} to {total.max().item()}")
"""
SEND_ACROSS = """
import nuvec
nuvec.wait(nuvec.barrier())
across = (mx.distributed.init().rank() + 2) % 4
mx.eval(mx.distributed.send(total, across))
print(mx.distributed.recv_like(total, across).max().item(), "from across")
"""


class Launch:
    """Runs launchers with a key file, and with none of nuvec's other variables."""

    def __init__(self, folder):
        self.folder = folder / "seen"
        self.folder.mkdir()
        self.job = [JOB, self.folder]
        (folder / "key").write_text(f"{KEY}\n")
        self._variables = {name: os.environ[name] for name in os.environ if name not in VARIABLES}
        self._variables["NUVEC_DISTRIBUTED_KEY_FILE"] = str(folder / "key")

    def __call__(self, *commands, **variables):
        """Runs the commands side by side, and returns all that they wrote."""
        with contextlib.ExitStack() as stack:
            processes = [self._start(stack, command, variables) for command in commands]
            output = "".join(process.stdout.read() for process in processes)
            assert {process.wait() for process in processes} == {0}, output
        return output

    def _start(self, stack, command, variables):
        process = subprocess.Popen(
            list(map(str, command)),
            env=self._variables | {name: str(value) for name, value in variables.items()},
            stdin=subprocess.PIPE,  # mlx.launch spins on one that has ended
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        stack.enter_context(process)
        stack.callback(lambda: process.poll() is None and os.killpg(process.pid, signal.SIGTERM))
        return process

    def seen(self):
        """mlx.launch exits with 0 whatever its ranks do, so only this shows that they ran."""
        ranks = [json.loads(path.read_text()) for path in self.folder.iterdir()]
        return sorted(ranks, key=lambda rank: rank["rank"])


@pytest.fixture
def launch(tmp_path):
    return Launch(tmp_path)


def group_of(size, backend="ring", peers=None):
    peers = min(size - 1, 2) if peers is None else peers
    common = {"size": size, "backend": backend, "sums": [sum(range(size + 1))], "peers": peers}
    return [{"rank": rank, **common} for rank in range(size)]


def free_ports(count):
    """The first of a run of ports, below those that the system hands out."""
    while True:
        first = random.randrange(20000, 32000)
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            for port in range(first, first + count):
                held.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first


def mlx_launch(*arguments):
    return [TOOLS / "mlx.launch", "--starting-port", free_ports(8), *arguments]


def on_cluster(cluster, backend, folder, command):
    hosts = [
        {"ssh": "127.0.0.1", "ips": ["127.0.0.1"][rank:], "rdma": [c or None for c in row]}
        for rank, row in enumerate(cluster.matrix)
    ]
    (folder / "hosts.json").write_text(json.dumps({"backend": backend, "hosts": hosts}))
    # Real machines have their own devices; here each rank is shown those of one.
    fabric = cluster.library(0).machine.partition(":")[2]
    as_machine = ["sh", "-c", f'{verbs.EMULATOR}="$MLX_RANK:{fabric}" exec "$@"', "sh"]
    return mlx_launch("--hostfile", folder / "hosts.json", "--", *as_machine, *command)


def torchrun(port, *arguments):
    master = ["--master-addr", "127.0.0.1", "--master-port", port, "--local-addr", "127.0.0.1"]
    return [TOOLS / "torchrun", *master, *arguments]


@pytest.mark.parametrize(("size", "wires"), [(1, 1), (2, 1), (3, 2)])
def test_mlx_launch_starts_a_ring(launch, size, wires):
    shape = ["--backend", "ring", "-n", size, "--connections-per-ip", wires]
    output = launch(mlx_launch(*shape, "--", sys.executable, *launch.job))
    assert launch.seen() == group_of(size), output


@pytest.mark.parametrize(
    ("backend", "shape", "size", "cables", "peers"),
    [("jaccl", "mesh", 4, 1, 3), ("jaccl-ring", "mesh", 4, 1, 2), ("jaccl-ring", "ring", 4, 2, 2)],
)
def test_mlx_launch_starts_jaccl(launch, tmp_path, backend, shape, size, cables, peers):
    with Cluster(size, shape, cables) as cluster:
        output = launch(on_cluster(cluster, backend, tmp_path, [sys.executable, *launch.job]))
        assert launch.seen() == group_of(size, "jaccl", peers), output
        for rank, cable in itertools.product(range(size), range(cables)):
            assert cluster.messages_sent(rank, (rank + 1) % size, cable=cable)


def test_mlx_launch_runs_an_mlx_program_on_nuvecs_ring(launch, tmp_path):
    (program := tmp_path / "plain.py").write_text(PLAIN_MLX)
    command = [sys.executable, "-m", "nuvec.mlx", program]
    output = launch(mlx_launch("--backend", "ring", "-n", 2, "--", *command))
    assert output.count("MLX has 4 to 4") == 2, output


@pytest.mark.parametrize(("backend", "shape"), [("jaccl", "mesh"), ("jaccl-ring", "ring")])
def test_mlx_launch_runs_an_mlx_program_on_nuvecs_jaccl(launch, tmp_path, backend, shape):
    (program := tmp_path / "plain.py").write_text(PLAIN_MLX + SEND_ACROSS)
    with Cluster(4, shape, 1) as cluster:
        command = [sys.executable, "-m", "nuvec.mlx", program]
        output = launch(on_cluster(cluster, backend, tmp_path, command))
    assert output.count("MLX has 8 to 8") == output.count("from across") == 4, output


def test_mlx_launch_starts_a_ring_that_is_shared_with_mlx(launch):
    by_rank = 'if [ "$MLX_RANK" = 1 ]; then exec "$1" -c "$0"; else exec "$@"; fi'
    keyless = ["env", "-u", "NUVEC_DISTRIBUTED_KEY_FILE", "sh", "-c", by_rank, PLAIN_MLX]
    command = mlx_launch("--backend", "ring", "-n", 3, "--", *keyless, sys.executable, *launch.job)
    output = launch(command, NUVEC_DISTRIBUTED_WIRE="mlx")
    assert launch.seen() == group_of(3)[::2], output
    assert "MLX has 6 to 6" in output


def test_the_launchers_own_hostfile_forms_a_ring_on_its_ports(launch, tmp_path):
    network = f"127.{random.randrange(1, 255)}.{random.randrange(255)}"  # the ports are fixed
    hosts = [{"ssh": f"mini-{rank}", "ips": [f"{network}.{rank + 1}"]} for rank in range(2)]
    (tmp_path / "hosts.json").write_text(json.dumps(hosts))
    ranks = [["env", f"MLX_RANK={rank}", sys.executable, *launch.job] for rank in range(2)]
    launch(*ranks, MLX_HOSTFILE=tmp_path / "hosts.json")
    assert launch.seen() == group_of(2)


def test_torchrun_on_two_nodes_starts_one_ring(launch, ports):
    port, shape = free_ports(1), ["--nnodes", 2, "--nproc-per-node", 2]
    nodes = [torchrun(port, *shape, "--node-rank", node, *launch.job) for node in range(2)]
    launch(*nodes, **{RENDEZVOUS: ports.address()})
    assert launch.seen() == group_of(4)


@pytest.mark.parametrize("size", [1, 3])
def test_mpiexec_starts_a_ring(launch, ports, size):
    launch([*MPIEXEC, "-n", size, sys.executable, *launch.job], **{RENDEZVOUS: ports.address()})
    assert launch.seen() == group_of(size)


@pytest.mark.parametrize("launcher", ["torchrun", "mpiexec"])
def test_a_job_on_one_machine_needs_no_key(launch, ports, launcher):
    starts = {
        "torchrun": torchrun(free_ports(1), "--nproc-per-node", 2),
        "mpiexec": [*MPIEXEC, "-n", 2, sys.executable],
    }
    keyless = ["env", "-u", "NUVEC_DISTRIBUTED_KEY_FILE", *starts[launcher], *launch.job]
    launch(keyless, **{RENDEZVOUS: f"localhost:{ports.address().port}"})
    assert launch.seen() == group_of(2)


@pytest.mark.parametrize("launcher", ["torchrun", "mpiexec"])
def test_without_the_rendezvous_each_process_is_alone_and_is_warned(launch, launcher):
    starts = {
        "torchrun": torchrun(free_ports(1), "--nproc-per-node", 2),
        "mpiexec": [*MPIEXEC, "-n", 2, sys.executable],
    }
    output = launch([*starts[launcher], *launch.job])
    assert launch.seen() == group_of(1, "any") * 2
    assert output.count(f"{RENDEZVOUS} is not set") == 2
    assert f"{launcher} set " in output


def test_mlxs_variables_win_over_the_launchers(launch, ports):
    inner = mlx_launch("--backend", "ring", "-n", 2, "--", sys.executable, *launch.job)
    output = launch([*MPIEXEC, "-n", 1, *inner], **{RENDEZVOUS: ports.address()})
    assert launch.seen() == group_of(2), output


def test_the_doctor_connects_under_a_launcher(launch, ports):
    doctor = [sys.executable, "-m", "nuvec", "doctor", "--connect", "--json"]
    output = launch([*MPIEXEC, "-n", 3, *doctor], **{RENDEZVOUS: ports.address()})
    reports = [json.loads(line) for line in output.splitlines()]
    assert [(report["formed"], len(report["links"])) for report in reports] == [(True, 3)] * 3
    assert "MPICH" in reports[0]["why"]
