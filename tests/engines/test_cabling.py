import asyncio
import contextlib
import errno
import re

import pytest

from nuvec.engines import cabling
from nuvec.engines.emulator import Cluster
from nuvec.errors import ConfigError, PeerLostError
from nuvec.forming.star import Purpose, form_star
from tests.support.cables import End, carry
from tests.support.forming import Ports, formed, on_service_loop, options, until

DATA = bytes(range(251)) * 2500


@pytest.fixture(autouse=True)
def short_proof(monkeypatch):
    monkeypatch.setattr(cabling, "LONGEST_PROOF", 0.02)  # emulated greetings arrive at once


async def stars_for(size):
    with contextlib.closing(Ports()) as ports:
        hub = ports.address()
        return await formed(
            *(form_star(hub, r, size, options(), purpose=Purpose.JACCL) for r in range(size))
        )


def bring_up(cluster, star, matrix=None, shape=None, all_gather=None):
    matrix, shape = matrix or cluster.matrix, shape or cluster.shape
    library = cluster.library(star.rank)
    return cabling.bring_up(star.rank, matrix, shape, library, all_gather or star.all_gather, 20)


async def outcomes(cluster, last=None, **changes):
    """`changes` apply to every rank, and `last` to the last one."""
    with await stars_for(cluster.size) as stars:
        each = [changes] * (cluster.size - 1) + [last or changes]
        formings = (bring_up(cluster, star, **own) for star, own in zip(stars, each, strict=True))
        return await asyncio.gather(*formings, return_exceptions=True)


async def assert_cabled(cluster, **changes):
    ranks = await outcomes(cluster, **changes)
    for rank, cables in enumerate(ranks):
        for peer in cables:
            assert carry(End(cables[peer]), End(ranks[peer][rank]), DATA) == DATA
    for cables in ranks:
        for each in cables.values():
            each.close()
    assert cluster.resources() == {}
    return [sorted(cables) for cables in ranks]


async def shared_error(cluster, **changes):
    """The one ConfigError that every rank raises, having freed everything."""
    errors = await outcomes(cluster, **changes)
    assert [type(error) for error in errors] == [ConfigError] * cluster.size
    assert cluster.resources() == {}
    (message,) = set(map(str, errors))
    return message


def with_cell(matrix, row, column, names):
    rows = [list(each) for each in matrix]
    rows[row][column] = names
    return tuple(map(tuple, rows))


@pytest.mark.parametrize(("size", "cables"), [(2, 4), (3, 2), (8, 1)])
@on_service_loop
async def test_a_mesh_joins_every_pair(size, cables):
    with Cluster(size, "mesh", cables) as cluster:
        peers = await assert_cabled(cluster)
        assert peers == [[p for p in range(size) if p != rank] for rank in range(size)]


@on_service_loop
async def test_a_ring_leaves_the_other_cables_of_a_mesh_alone():
    with Cluster(4) as cluster:
        cluster.pull(0, 2)
        assert await assert_cabled(cluster, shape="ring") == [[1, 3], [0, 2], [1, 3], [0, 2]]


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("gid_index", 0),
        ("gid_index", 6),
        ("largest_buffer", 4096),
        ("max_qp", 3),
        ("max_qp", 2),
        ("max_qp", 1),
        ("lose_first", 1),
        ("lose_first", 2),
        ("lose_message", 2),
    ],
)
@on_service_loop
async def test_both_ends_fit_in_with_an_unusual_port_at_one(setting, value):
    with Cluster(3, cables=2) as cluster:
        cluster.set(1, 2, setting, value, cable=1)
        await assert_cabled(cluster)


@pytest.mark.parametrize(
    ("setting", "value", "complaint"),
    [
        ("active", 0, "the port of rdma_en3 is down"),
        ("gid_index", -1, "rdma_en3 has no IPv4 GID"),
        ("listed", 0, "names rdma_en3, but this machine has no such RDMA device. It has rdma_en2"),
        ("max_contexts", 0, "rdma_en3 cannot be opened"),
        ("max_pd", 0, "rdma_en3 gave no protection domain.*used up"),
        ("max_cq", 0, "rdma_en3 gave no completion queue.*used up"),
        ("max_qp", 0, "rdma_en3 gave no queue pair.*used up"),
        ("max_mr", 0, "rdma_en3 gave no memory region.*used up"),
        ("rtr_errno", errno.ETIMEDOUT, "rdma_en3 cannot move .* to RTR.*ping.*restart both"),
        ("fail_receive", 1, "a receive on rdma_en3 failed with status 21"),
    ],
)
@on_service_loop
async def test_a_problem_on_one_rank_is_raised_on_all(setting, value, complaint):
    with Cluster(3) as cluster:
        cluster.set(1, 2, setting, value)
        assert re.match(f"on rank 1, .*{complaint}", await shared_error(cluster))


@on_service_loop
async def test_a_machine_without_rdma_is_named():
    with Cluster(2) as cluster:
        cluster.set(1, 0, "listed", 0)
        assert (await shared_error(cluster)).startswith("on rank 1, RDMA is not enabled")


@on_service_loop
async def test_crossed_cables_that_carry_nothing_are_named_by_both_ports():
    with Cluster(3) as cluster:
        cluster.cross(0, (1, 0), (2, 0))
        message = await shared_error(cluster)
        assert "on rank 0, rdma_en2 hears nothing from rdma_en2 of rank 1" in message
        assert "on rank 2, rdma_en2 hears nothing from rdma_en3 of rank 0" in message
        assert "rdma_en3 of rank 1" not in message


@on_service_loop
async def test_crossed_cables_that_deliver_are_told_where_they_lead():
    with Cluster(2, cables=2) as cluster:
        cluster.cross(0, (1, 0), (1, 1))
        for k in range(2):
            cluster.set(0, 1, "checks_gid", 0, cable=k)
            cluster.set(1, 0, "checks_gid", 0, cable=k)
        expected = "on rank 0, rdma_en2 is cabled to rdma_en3 of rank 1, not to rdma_en2 of rank 1"
        assert expected in await shared_error(cluster)


@on_service_loop
async def test_a_cable_that_carries_only_small_messages_is_not_proved():
    with Cluster(2) as cluster:
        cluster.set(0, 1, "fault_from_size", 100_000)
        cluster.set(0, 1, "lose_all", 1)
        assert "on rank 1, rdma_en2 hears nothing" in await shared_error(cluster)


@on_service_loop
async def test_groups_share_a_device_until_its_last_queue_pair_is_taken():
    with Cluster(2) as cluster:
        held = [await outcomes(cluster) for _ in range(3)]
        assert cluster.resources(0)["queue pair"] == 9  # and the device claims to have 11
        one, other = await outcomes(cluster)
        assert carry(End(one[1]), End(other[0]), DATA) == DATA
        for error in await outcomes(cluster):
            assert re.search(f"no queue pair .errno {errno.EBUSY}.*used up", str(error))
        for ranks in (*held, (one, other)):
            ranks[0][1].close()
            ranks[1][0].close()


@on_service_loop
async def test_matrices_that_differ_are_refused_before_anything_is_allocated():
    with Cluster(3) as cluster:
        cluster.set(0, 1, "max_contexts", 0)
        other = with_cell(cluster.matrix, 1, 2, ("rdma_en9",))
        message = await shared_error(cluster, last={"matrix": other})
        assert "row 1, column 2 is rdma_en3 on rank 0 and rdma_en9 on rank 2" in message


@on_service_loop
async def test_a_ring_on_one_rank_only_is_refused():
    with Cluster(4) as cluster:
        message = await shared_error(cluster, last={"shape": "ring"})
        assert "rank 0 forms a mesh and rank 3 a ring" in message


@pytest.mark.parametrize("exchanges", range(6))
@on_service_loop
async def test_a_rank_cancelled_at_any_step_is_named_and_all_is_freed(exchanges):
    with Cluster(3) as cluster, await stars_for(3) as stars:
        calls = []

        async def stalling_gather(value):
            calls.append(value)
            if len(calls) > exchanges:
                await asyncio.Event().wait()
            return await stars[2].all_gather(value)

        others = [asyncio.create_task(bring_up(cluster, star)) for star in stars[:2]]
        quitter = asyncio.create_task(bring_up(cluster, stars[2], all_gather=stalling_gather))
        await until(lambda: len(calls) > exchanges)
        quitter.cancel()
        stars[2].close()
        *errors, _ = await asyncio.gather(*others, quitter, return_exceptions=True)
        assert [(type(error), error.rank) for error in errors] == [(PeerLostError, 2)] * 2
        assert cluster.resources() == {}
