"""Ranks that listen on every interface, on a machine that has none but loopback."""

import pytest

from nuvec.config.addresses import Address
from tests.cli.test_doctor import doctor, env
from tests.cli.test_status import assert_rank_0s_address_is_enough, status
from tests.config.test_hostfile_rings import sum_over
from tests.forming import test_rendezvous, test_ring, test_star
from tests.support.checked_ports import ports
from tests.support.forming import KEY, assert_ring, formed, on_service_loop
from tests.support.namespaces import visiting
from tests.support.status import no_patience

__all__ = ["doctor", "env", "no_patience", "ports", "status", "sum_over"]


@pytest.fixture(autouse=True)
def alone(machines):
    machines.add()
    with visiting(machines.names[0]):
        yield


@on_service_loop
async def test_files_may_differ_and_hold_wildcards_names_and_placeholders(ports):
    real = [ports.address(), ports.address("::1"), ports.address(), ports.address()]
    real[2] = Address("localhost", real[2].port)

    def file_of(rank):
        hosts = [[Address("127.0.0.1", 0)] for _ in real]
        hosts[rank] = [Address("::" if rank < 2 else "0.0.0.0", real[rank].port)]
        hosts[(rank + 1) % 4] = [real[(rank + 1) % 4]]
        return hosts

    with await formed(*(test_ring.join(file_of(rank), rank) for rank in range(4))) as networks:
        await assert_ring(networks)


@on_service_loop
async def test_rank_0_may_be_given_a_wildcard_and_frees_its_port(ports):
    root = ports.address()
    anywhere = Address("0.0.0.0", root.port)
    with (
        await formed(test_star.join(anywhere, 0, 2), test_star.join(root, 1, 2)),
        await test_star.star(root, 2) as again,
    ):
        assert [each.rank for each in again] == [1, 0]


@on_service_loop
async def test_ranks_are_found_where_they_advertise(ports):
    address, other = ports.address(), ports.address().port
    advertised = [str(address), f"localhost:{other}", "::1"]
    joins = (
        test_rendezvous.join(address, rank, 3, advertise=advertised[rank]) for rank in range(3)
    )
    with await formed(*joins) as networks:
        await assert_ring(networks)
        for network in networks:
            assert network.addresses[:2] == advertised[:2]
            assert network.addresses[2].startswith("[::1]:")


@on_service_loop
async def test_flat_files_differ_per_rank_and_have_placeholders(sum_over, ports):
    addresses = [ports.address() for _ in range(4)]
    files = [list(map(str, addresses)) for _ in range(4)]
    for rank, file in enumerate(files):
        file[rank], file[(rank + 2) % 4] = f"0.0.0.0:{addresses[rank].port}", "127.0.0.1:0"
    assert await sum_over(files) == [True] * 4


def test_it_warns_of_missing_brackets_and_of_an_address_that_is_not_advertised(env, doctor):
    env(MLX_HOSTFILE=[["0.0.0.0:32323", "203.0.113.2:32323"]], MLX_RANK=0)
    env(NUVEC_DISTRIBUTED_ADVERTISE="mini-1")
    advertise, brackets = doctor()["warnings"]
    assert "only under a rendezvous" in advertise and "one pair of brackets" in brackets


def test_a_rank_that_advertises_needs_only_its_ports(env, doctor, ports):
    hub, own = ports.address().port, ports.address().port
    env(NUVEC_DISTRIBUTED_RENDEZVOUS=f"203.0.113.1:{hub}", RANK=0, WORLD_SIZE=2)
    env(NUVEC_DISTRIBUTED_ADVERTISE=f"203.0.113.1:{own}", NUVEC_DISTRIBUTED_KEY=KEY)
    report = doctor()
    assert not report["problems"]
    assert {int(each["address"].rpartition(":")[2]) for each in report["addresses"]} == {hub, own}


@pytest.mark.parametrize("way", ["wildcard", "advertise"])
async def test_rank_0s_address_is_enough_for_the_status(status, ports, way):
    await assert_rank_0s_address_is_enough(status, ports, way)
