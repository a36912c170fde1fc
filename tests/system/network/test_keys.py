"""No key, no network, between machines that can reach each other."""

import os
import socket
import subprocess

import pytest

import nuvec
from nuvec.cli import main
from tests.support.namespaces import PORT, enter
from tests.support.processes import set_variables
from tests.support.programs import form
from tests.system.network.test_addresses import assert_all_linked, meet_at, resolve_as

LONG = 3600  # A rank that waited this long, and did not refuse, would fail the test.


def listening():
    """The IP addresses of this machine's TCP and UDP listeners."""
    rows = subprocess.check_output(["ss", "-Hlntu"], text=True).splitlines()
    return {row.split()[4].rpartition(":")[0] for row in rows}


def packets_sent():
    with open("/proc/thread-self/net/snmp") as file:
        rows = [line.split() for line in file if line.startswith(("Tcp:", "Udp:"))]
    counts = dict(zip(rows[0] + rows[2], rows[1] + rows[3], strict=True))
    return int(counts["OutSegs"]) + int(counts["OutDatagrams"])


def make_key(home):
    os.environ["HOME"] = str(home)
    assert main(["keygen", "~/.config/nuvec/key"]) == 0


def call_this_machine(name):
    socket.gethostname = lambda: name


@pytest.fixture(params=["hostfile", "rendezvous"])
def across(request, machines, place):
    """`await across()` gives four ranks with no key, each on a machine of its own."""

    async def place_job(**settings):
        addresses = machines.switch(4)
        hosts = [[f"{address}:{PORT}"] for address in addresses]
        job = await place(["native", "stream"] * 2, hosts=hosts, key=None, **settings)
        if request.param == "rendezvous":
            await meet_at(job, lambda rank: hosts[0][0])
        return job

    return place_job


@pytest.mark.parametrize("min_size", [None, 3])
async def test_with_no_key_every_rank_refuses_and_sends_nothing(across, min_size):
    job = await across(timeout=LONG, min_size=min_size)
    job.start(form)
    for error in await job.failures():
        assert isinstance(error, nuvec.ConfigError) and "nuvec keygen" in str(error)
    assert await job.run(main, ["status"]) == [1] * 4
    assert await job.run(packets_sent) == [0] * 4
    assert await job.run(listening) == [set()] * 4


async def test_insecure_lets_them_form(across):
    await assert_all_linked(await across(insecure=1))


async def test_so_does_the_users_key_file(across, tmp_path):
    job = await across()
    await job[0].run(make_key, tmp_path)
    await job.run(set_variables, {"HOME": tmp_path})
    await assert_all_linked(job)
    await job[1].run(set_variables, {"HOME": tmp_path / "other", "NUVEC_DISTRIBUTED_INSECURE": 1})
    assert await job[1].run(main, ["status"]) == 1


@pytest.mark.parametrize("ips", [["127.0.1.1"], ["10.0.0.1", "127.0.0.1"]], ids=str)
async def test_a_job_under_its_machines_name_listens_only_on_loopback(machines, start, ips):
    machines.switch(1)
    job = await start(["native", "stream"] * 2, formed=False, key=None)
    await job.run(enter, machines.names[0])
    await job.run(call_this_machine, "head.test")
    await job.run(resolve_as, "head.test", ips)
    await meet_at(job, lambda rank: f"head.test:{PORT}")
    await assert_all_linked(job)
    assert {ip.partition(".")[0] for ip in await job[0].run(listening)} == {"127"}
