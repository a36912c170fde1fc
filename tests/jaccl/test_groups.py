"""What is particular to JACCL groups. tests/conformance holds them to a ring's promises too."""

import asyncio
import contextlib
import itertools

import numpy as np
import pytest

from nuvec import AuthenticationError, Backend, Options, PeerLostError, jaccl
from nuvec.cli.doctor.self_test import operations
from nuvec.engines.emulator import Cluster
from tests.support.forming import FORM_TIMEOUT, KEY, until

TIMEOUT = 0.6


def join(cluster, coordinator, rank, **options):
    library, ring = cluster.library(rank), cluster.shape == "ring"
    config = jaccl.Config(rank, cluster.matrix, coordinator, ring, _library=library)
    return jaccl.init_with(config, Options(**{"key": KEY, **options}))


@contextlib.asynccontextmanager
async def groups_on(cluster, coordinator, **options):
    """Afterwards every resource must be back."""
    options = {"form_timeout": FORM_TIMEOUT, **options}
    formings = (join(cluster, coordinator, rank, **options) for rank in range(cluster.size))
    groups = await asyncio.gather(*formings)
    try:
        yield groups
    finally:
        await asyncio.gather(*(group.aclose() for group in groups))
    assert cluster.resources() == {}


async def sums(groups, count):
    calls = (group.all_sum(np.arange(count) + group.rank) for group in groups)
    return await asyncio.gather(*calls, return_exceptions=True)


def is_right(result, size):
    return np.array_equal(result, np.arange(len(result)) * size + sum(range(size)))


async def failures(groups):
    errors = await asyncio.wait_for(asyncio.gather(*(g.wait_failed() for g in groups)), 30)
    assert [type(error) for error in errors] == [PeerLostError] * len(groups)
    return errors


@pytest.mark.parametrize(
    ("size", "shape", "cables"),
    [
        (2, "mesh", 4),
        (3, "mesh", 3),
        (8, "mesh", 1),
        (2, "ring", 1),
        (4, "ring", 2),
        (9, "ring", 1),
    ],
)
async def test_every_operation_is_right_and_every_cable_is_used(coordinator, size, shape, cables):
    with Cluster(size, shape, cables) as cluster:
        async with groups_on(cluster, coordinator) as groups:
            assert {(g.backend, g.engine) for g in groups} == {(Backend.JACCL, "native")}
            allocated = cluster.resources()
            await asyncio.gather(*(operations.check(g, [0, 4, 600_000]) for g in groups))
            assert cluster.resources() == allocated
        for rank, peer in itertools.permutations(range(size), 2):
            for k in range(len(cluster.matrix[rank][peer])):
                assert cluster.messages_sent(rank, peer, cable=k) > 10


async def test_a_mac_on_26_2_works_with_newer_ones(coordinator):
    with Cluster(3) as cluster:
        for peer in 0, 2:
            cluster.set(1, peer, "largest_buffer", 4096)
        async with groups_on(cluster, coordinator) as groups:
            assert all(is_right(result, 3) for result in await sums(groups, 100_000))


async def test_an_array_over_apples_largest_message_goes_through(coordinator):
    with Cluster(2) as cluster:
        async with groups_on(cluster, coordinator) as groups:
            assert all(is_right(result, 2) for result in await sums(groups, 5_000_000))


async def test_a_matrix_of_one_is_a_group_of_one(coordinator):
    with Cluster(2) as cluster:
        config = jaccl.Config(0, [[None]], coordinator, _library=cluster.library(0))
        async with await jaccl.init_with(config) as group:
            assert (group.size, await group.all_sum(np.array(3))) == (1, 3)


async def test_a_rank_with_another_key_never_joins(coordinator):
    with Cluster(2) as cluster:
        hub = asyncio.ensure_future(join(cluster, coordinator, 0))
        with pytest.raises(AuthenticationError):
            await join(cluster, coordinator, 1, key=KEY[::-1])
        assert cluster.resources() == {}
        hub.cancel()
        await asyncio.wait([hub])


@pytest.mark.parametrize(("busy", "shown"), [(False, True), (True, True), (True, False)])
async def test_a_pulled_cable_fails_every_rank_and_a_new_group_forms_after(
    coordinator, busy, shown
):
    with Cluster(3, cables=2) as cluster:
        for end in (1, 2), (2, 1):
            cluster.set(*end, "shows_pull", shown, cable=1)
        async with groups_on(cluster, coordinator, timeout=TIMEOUT) as groups:
            cluster.pull(1, 2, cable=1)
            if busy:
                assert {type(each) for each in await sums(groups, 500_000)} == {PeerLostError}
            for error in await failures(groups):
                assert sorted(error.ranks) == [1, 2]
                assert "rdma_en5" in str(error)
            put_off = {"context": 2, "protection domain": 2} if shown else {}
            await until(lambda: cluster.resources() == put_off)  # without waiting to be closed
            cluster.pull(1, 2, cable=1, pulled=False)
            await until(lambda: not cluster.resources())
        async with groups_on(cluster, coordinator) as groups:
            assert all(is_right(result, 3) for result in await sums(groups, 10))


async def test_a_lost_last_message_is_noticed(coordinator):
    with Cluster(3) as cluster:
        async with groups_on(cluster, coordinator, timeout=TIMEOUT) as groups:
            cluster.set(1, 2, "fault_from_size", 20_000)  # so no probe follows it in its lane
            cluster.set(1, 2, "lose_message", 1)
            await groups[1].send(np.zeros(2000), 2)
            with pytest.raises(PeerLostError):
                await groups[2].recv_array(1)
            assert {frozenset(error.ranks) for error in await failures(groups)} == {
                frozenset({1, 2})
            }


@pytest.mark.parametrize(
    "fault", ["lose_message", "lose_frame", "fail_send", "fail_receive", "cut_receive"]
)
async def test_a_fault_in_a_sum_fails_every_rank_with_both_ends(coordinator, fault):
    with Cluster(3) as cluster:
        async with groups_on(cluster, coordinator, timeout=2) as groups:
            cluster.set(1, 2, "fault_from_size", 200_000)
            cluster.set(1, 2, fault, 2)
            for result in await sums(groups, 1_000_000):
                assert isinstance(result, PeerLostError) or is_right(result, 3)
            for error in await failures(groups):
                assert sorted(error.ranks) == [1, 2]
                assert "rdma_en3" in str(error)


async def test_probes_keep_an_idle_group_healthy(coordinator):
    with Cluster(3, cables=2) as cluster:
        async with groups_on(cluster, coordinator, timeout=TIMEOUT) as groups:
            await until(lambda: cluster.messages_sent(1, 2, cable=1) > 10)  # past TIMEOUT
            assert all(group.health() for group in groups)
            assert all(is_right(result, 3) for result in await sums(groups, 10))


async def test_the_others_carry_on_between_themselves_once_the_coordinator_has_left(coordinator):
    with Cluster(3) as cluster:
        async with groups_on(cluster, coordinator) as (hub, one, two):
            farewell = np.arange(1_000_000)
            await hub.send(farewell, 1)
            await hub.aclose()
            assert cluster.resources(0) == {}
            assert np.array_equal(await one.recv_array(0), farewell)
            await asyncio.gather(one.send(farewell, 2), two.send(farewell, 1))
            assert np.array_equal(await two.recv_array(1), farewell)
            with pytest.raises(PeerLostError) as caught:
                await two.recv_array(0)
            assert caught.value.ranks == (0,)


async def test_a_ring_uses_tcp_where_it_has_no_cable_and_says_so(coordinator):
    def transports(group):
        return group.stats()["transports"]

    with Cluster(5, "ring") as cluster:
        async with groups_on(cluster, coordinator, shared_memory=False) as groups:
            assert transports(groups[0]) == {1: "rdma", 4: "rdma"}
            data = np.arange(300_000)
            for sender, receiver in (0, 2), (3, 0), (1, 4):
                await groups[sender].send(data, receiver)
                assert np.array_equal(await groups[receiver].recv_array(sender), data)
            assert transports(groups[0]) == {1: "rdma", 2: "tcp", 3: "tcp", 4: "rdma"}
            evens = (await asyncio.gather(*(g.split(g.rank % 2) for g in groups)))[::2]
            assert all(is_right(result, 3) for result in await sums(evens, 100_000))
            assert transports(evens[0]) == {1: "tcp", 2: "rdma"}


async def test_a_rings_tcp_link_outlives_the_coordinator(coordinator):
    with Cluster(4, "ring") as cluster:
        async with groups_on(cluster, coordinator, shared_memory=False) as (hub, one, _, three):
            await hub.aclose()
            await one.send(np.arange(5), 3)
            assert np.array_equal(await three.recv_array(1), np.arange(5))


async def test_cancelling_while_a_cable_is_being_proved_frees_everything(coordinator):
    with Cluster(2) as cluster:
        cluster.set(0, 1, "lose_all", 1)
        formings = asyncio.gather(*(join(cluster, coordinator, rank) for rank in range(2)))
        await until(lambda: cluster.messages_sent(0, 1))
        assert cluster.resources()
        formings.cancel()
        with pytest.raises(asyncio.CancelledError):
            await formings
        await until(lambda: not cluster.resources())
