"""Every way to start a job, and what installing the backend leaves alone."""

import os
import re
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import nuvec
from nuvec.engines.emulator import Cluster
from nuvec.observe import recordings, tracing
from nuvec.torch.store import TorchStore
from tests.support.forming import KEY
from tests.support.leaks import shared_mappings
from tests.support.processes import hostfile_text, set_variables
from tests.support.programs import usage
from tests.system.pytorch import ranks
from tests.system.pytorch.ranks import outcome

PAGE = Path(__file__).parents[3] / "docs" / "pytorch.md"
SPAWN = """
import sys, torch, torch.distributed as dist, torch.multiprocessing as mp

def main(rank, method):
    dist.init_process_group("nuvec", method, rank=rank, world_size=2)
    dist.all_reduce(x := torch.ones(1))
    assert x.item() == 2
    dist.all_reduce(x, async_op=True)  # It exits with this in flight.

if __name__ == "__main__":
    mp.spawn(main, (sys.argv[1],), 2)
"""
UNUSED = """
import sys, torch.distributed as dist

dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
assert dist.group.WORLD.name() == "gloo"
assert dist.is_backend_available("nuvec")
assert not {"nuvec", "ml_dtypes"} & sys.modules.keys()
"""
WITHOUT_TORCH = """
import sys, nuvec_torch
assert not {"nuvec", "numpy", "torch"} & sys.modules.keys()
import nuvec
assert "torch" not in sys.modules
"""


def python(*arguments):
    loopback = "lo" if sys.platform == "linux" else "lo0"
    variables = os.environ | {"GLOO_SOCKET_IFNAME": loopback}  # One machine needs no key.
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=110)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("program", [UNUSED, WITHOUT_TORCH], ids=["on gloo", "with no torch"])
def test_a_program_that_does_not_use_it_imports_nothing_more(program):
    python("-c", program)


def test_the_documented_example_runs_under_torchrun(tmp_path, ports):
    (example,) = re.findall(r"```py\n(.*?)```", PAGE.read_text(), re.S)
    (tmp_path / "train.py").write_text(example)
    where = ["--master-addr", "127.0.0.1", "--master-port", ports.address().port]
    output = python(
        "-m", "torch.distributed.run", "--nproc-per-node", 2, *where, tmp_path / "train.py"
    )
    assert output.count("loss") == 2


def test_it_runs_under_spawn(tmp_path, ports):
    (tmp_path / "job.py").write_text(SPAWN)
    python(tmp_path / "job.py", f"tcp://{ports.address()}")


async def test_the_same_address_serves_one_group_after_another(start, ports):
    job, address = await start(3, formed=False), ports.address()
    await job.run(set_variables, {"MASTER_ADDR": address.host, "MASTER_PORT": address.port})
    for method in ("env://", f"tcp://{address}", "env://"):
        await job.run(ranks.init, "nuvec", method)
        assert await job.run(ranks.sum_ranks) == [3] * 3
        await job.run(ranks.destroy)


def init_on_store(port):
    store, rank = dist.TCPStore("127.0.0.1", port), int(os.environ["RANK"])
    dist.init_process_group("nuvec", store=store, rank=rank, world_size=2)


async def test_old_entries_in_the_store_mislead_nobody_and_none_has_the_key(start):
    job, store = await start(2, formed=False), dist.TCPStore("127.0.0.1", 0, is_master=True)
    for first in (0, 1, 0):
        job[first].start(init_on_store, store.port)
        await job[1 - first].run(init_on_store, store.port)
        await job[first].reply()
        assert await job.run(ranks.sum_ranks) == [1, 1]
        await job.run(ranks.destroy)
    values = store.multi_get(store.list_keys())
    assert len(values) >= 2
    assert not any(KEY.encode() in value for value in values)


async def test_a_rank_that_does_not_come_is_named(start, tmp_path):
    (alone, _) = await start(2, formed=False)
    kind, cause, text = await alone.run(outcome, ranks.init, "nuvec", f"file://{tmp_path}/s", 0.3)
    assert (kind, cause) == ("DistBackendError", "GroupTimeoutError")
    assert "rank(s) 1." in text


async def test_a_rank_with_another_key_is_refused(start, tmp_path):
    job = await start(2, formed=False, form_timeout=3)
    await job[1].run(set_variables, {"NUVEC_DISTRIBUTED_KEY": KEY[::-1]})
    results = await job.run(outcome, ranks.init, "nuvec", f"file://{tmp_path}/s")
    assert {kind for kind, _, _ in results} == {"DistBackendError"}
    assert "AuthenticationError" in {cause for _, cause, _ in results}


def shares_memory():
    return bool(shared_mappings())


@pytest.mark.parametrize("variables", [{}, {"encrypt": 1}, {"shared_memory": 0}], ids=str)
async def test_links_share_memory_unless_they_are_encrypted_or_told_not_to(start, variables):
    job = await start(2, **variables)
    assert await job.run(ranks.sum_ranks) == [1, 1]
    assert await job.run(shares_memory) == [not variables] * 2


def beside_nuvec():
    """The transport, and sums over the job by nuvec and by a second group of torch's."""
    group = nuvec.wait(nuvec.init_backend(strict=True))
    dist.barrier(dist.new_group())
    if (pair := dist.new_group([0, 2])) != dist.GroupMember.NON_GROUP_MEMBER:
        dist.barrier(pair)
    return group.backend, int(nuvec.wait(group.all_sum(np.array(1)))), ranks.sum_ranks()


def sum_over(members):
    if (group := dist.new_group(members)) != dist.GroupMember.NON_GROUP_MEMBER:
        dist.all_reduce(torch.ones(7), group=group)


async def test_a_subgroup_is_traced_under_the_jobs_numbers(start, tmp_path):
    job = await start(3, trace=tmp_path / "trace")
    await job.run(sum_over, [1, 2])
    await job.run(ranks.destroy)
    await job.run(tracing.wait_for_writers)
    traced = [
        each.header.rank
        for each in recordings.read(tmp_path / "trace")
        if any(b"[7]" in call.call for call in each.calls.values())
    ]
    assert sorted(traced) == [1, 2]


async def test_nuvecs_variables_choose_jaccl(start, tmp_path, ports):
    job, coordinator = await start(3, formed=False), str(ports.address())
    with Cluster(3, "mesh") as cluster:
        for rank, process in enumerate(job):
            await process.run(set_variables, cluster.environment(rank, coordinator))
        await job.run(ranks.init, "nuvec", f"file://{tmp_path}/s")
        assert await job.run(beside_nuvec) == [("jaccl", 3, 3)] * 3
        await job.run(ranks.destroy)


async def test_a_hostfile_serves_one_group_after_another_and_has_to_agree(start, tmp_path, ports):
    job, hostfile = await start(3, formed=False), tmp_path / "hosts.json"
    hostfile.write_text(hostfile_text(ports.hosts(3)))
    for rank, process in enumerate(job):
        await process.run(set_variables, {"MLX_HOSTFILE": hostfile, "MLX_RANK": rank})
    descriptors = []
    for life in range(3):
        await job.run(ranks.init, "nuvec", f"file://{tmp_path}/{life}")
        assert await job.run(beside_nuvec) == [("ring", 3, 3)] * 3
        await job.run(ranks.destroy)
        descriptors.append([each.descriptors for each in await job.run(usage)])
    assert descriptors[1] == descriptors[2]
    await job[0].run(set_variables, {"MLX_RANK": 1})
    result = await job[0].run(outcome, ranks.init, "nuvec", f"file://{tmp_path}/last")
    assert result[:2] == ("DistBackendError", "ConfigError")
    await job[1].run(set_variables, {"NUVEC_DISTRIBUTED_MIN_SIZE": 2})
    result = await job[1].run(outcome, ranks.init, "nuvec", f"file://{tmp_path}/healing")
    assert "cannot go with min_size" in str(result)


def test_a_store_carries_an_advertised_host_but_no_port():
    store = TorchStore(dist.HashStore(), 0, 1, 10, nuvec.Options(advertise="192.0.2.7"))
    assert store.card.advertised == "192.0.2.7"
    with pytest.raises(nuvec.ConfigError, match="Give only the host"):
        TorchStore(dist.HashStore(), 0, 1, 10, nuvec.Options(advertise="192.0.2.7:32323"))


def on_a_machine_whose_name_hangs(name):
    real = socket.getaddrinfo

    def look_up(host, *args, **kwargs):
        return threading.Event().wait() if host == name else real(host, *args, **kwargs)

    socket.gethostname = lambda: name
    socket.getaddrinfo = socket.gethostbyname = look_up


@pytest.mark.parametrize("name", ["Mini.local", "mini.lan"])
async def test_one_machine_needs_no_key_and_never_looks_up_its_name(start, tmp_path, name):
    job = await start(2, formed=False)
    await job.run(set_variables, {"NUVEC_DISTRIBUTED_KEY": None})
    await job.run(on_a_machine_whose_name_hangs, name)
    await job.run(ranks.init, "nuvec", f"file://{tmp_path}/s")
    assert await job.run(ranks.sum_ranks) == [1, 1]


def test_nor_does_it_if_the_store_goes_by_that_name(monkeypatch):
    store = dist.TCPStore("localhost", 0, is_master=True)
    monkeypatch.setattr(socket, "gethostname", lambda: "localhost")
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("it looked it up"))
    assert TorchStore(store, 0, 1, 10, nuvec.Options()).card.is_at_hub
