"""What can be read on the network between machines, with nothing set but a key."""

import contextlib
import socket

import numpy as np
import pytest

import nuvec
from nuvec import jaccl
from nuvec.engines.emulator import Cluster
from tests.faults.test_encryption import engine_name, hide_pythons_openssl
from tests.support.namespaces import PORT, enter
from tests.support.processes import set_variables
from tests.support.programs import assert_works, form
from tests.system.network.test_addresses import assert_all_linked, meet_at

SECRET = b"the user's own prompt. "
_ALL_PROTOCOLS, _SO_RCVBUFFORCE = 3, 33
_taps = []


def tap():
    """Record the packets of this rank's cable."""
    _taps.append(socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ALL_PROTOCOLS)))
    _taps[0].setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 64 << 20)
    _taps[0].bind(("uplink", _ALL_PROTOCOLS))


def seen(words):
    packets = []
    with _taps.pop() as sock, contextlib.suppress(BlockingIOError):
        while True:
            packets.append(sock.recv(1 << 17, socket.MSG_DONTWAIT))
    return {word for word in words if any(word in packet for packet in packets)}


async def pass_the_secret():
    await nuvec.all_gather_object(SECRET)


def transports():
    return nuvec.default_group().stats()["transports"]


@pytest.mark.parametrize("encrypt", [None, 0])
@pytest.mark.parametrize("meeting", ["hostfile", "rendezvous", "min_size"])
async def test_nothing_of_a_job_can_be_read(machines, place, meeting, encrypt):
    hosts = [[f"{address}:{PORT}"] for address in machines.switch(4)]
    min_size = 3 if meeting == "min_size" else None
    job = await place(["native", "stream"] * 2, hosts=hosts, encrypt=encrypt, min_size=min_size)
    if meeting != "hostfile":
        await meet_at(job, lambda rank: hosts[0][0])
    await job[0].run(tap)
    await assert_all_linked(job)
    await job.run(pass_the_secret)
    # A field of the ring's statuses, and a rank's address, as `nuvec status` and meeting give it.
    words = {SECRET, b"reach", b"10.0.0.4"}
    assert await job[0].run(seen, words) == (set() if encrypt is None else words)


async def form_on_cables(rank, matrix, library):
    config = jaccl.Config(rank, matrix, f"10.0.0.1:{PORT}", _library=library)
    nuvec.set_default_group(await jaccl.init_with(config, nuvec.Options.from_env()))


async def send_across():
    group = nuvec.default_group()
    pair = await group.split(group.rank % 2)
    await pair.all_gather(np.frombuffer(SECRET, np.uint8))
    await group.barrier()


async def close():
    await nuvec.default_group().aclose()


@pytest.mark.parametrize("encrypt", [None, 0])
async def test_nor_can_jaccls_side_channel_or_its_links_over_tcp(machines, place, encrypt):
    machines.switch(4)
    job = await place(["native"] * 4, encrypt=encrypt)
    await job[0].run(tap)
    with Cluster(4, "ring") as cluster:
        for rank, process in enumerate(job):
            process.start(form_on_cables, rank, cluster.matrix, cluster.library(rank))
        await job.replies()
        await job.run(send_across)
        assert await job[0].run(transports) == {1: "rdma", 2: "tcp", 3: "rdma"}
        await job.run(close)
    words = {SECRET, b"values"}
    assert await job[0].run(seen, words) == (set() if encrypt is None else words)


async def test_jaccl_with_no_openssl_gives_both_ways_out(machines, place):
    machines.switch(2)
    job = await place(["native"] * 2)
    await job[1].run(hide_pythons_openssl, True)
    with Cluster(2, "mesh") as cluster:
        for rank, process in enumerate(job):
            process.start(form_on_cables, rank, cluster.matrix, cluster.library(rank))
        lost, refused = await job.failures()
    assert isinstance(lost, nuvec.PeerLostError) and isinstance(refused, nuvec.ConfigError)
    assert "NUVEC_DISTRIBUTED_OPENSSL" in str(refused) and "encrypt=False" in str(refused)


@pytest.mark.parametrize(
    ("homes", "has_openssl", "engine", "transport"),
    [
        ((0, 0, 1), True, "native", "shared_memory"),
        ((0, 0, 0), False, "native", "shared_memory"),
        ((0, 0, 1), False, "stream", "tcp"),
    ],
)
async def test_ranks_on_one_machine_share_memory_unless_only_the_stream_engine_can_encrypt(
    machines, start, homes, has_openssl, engine, transport
):
    addresses = machines.switch(2)
    hosts = [[f"{addresses[home]}:{PORT + rank}"] for rank, home in enumerate(homes)]
    job = await start(["auto"] * 3, formed=False, hosts=hosts, tcp=())
    for process, home in zip(job, homes, strict=True):
        await process.run(enter, machines.names[home])
    if not has_openssl:
        await job[0].run(hide_pythons_openssl, True)
    await job[0].run(tap)
    await job.run(form)
    await job.run(pass_the_secret)
    assert await job.run(engine_name) == [engine, "native", "native"]
    assert (await job[0].run(transports))[1] == transport
    assert not await job[0].run(seen, {SECRET})
    await assert_works(job)


async def test_one_rank_that_refuses_tls_talks_no_other_down(machines, place):
    hosts = [[f"{address}:{PORT}"] for address in machines.switch(2)]
    job = await place(["native"] * 2, hosts=hosts, form_timeout=2)
    await job[1].run(set_variables, {"NUVEC_DISTRIBUTED_ENCRYPT": 0})
    job.start(form)
    for error in await job.failures():
        assert "has encrypt=False" in str(error)
