"""Clusters as people wire them: a ring of cables, a switch, and exo's hostfiles."""

import json
import signal
import time

import numpy as np
import pytest

import nuvec
from tests.support.namespaces import PORT
from tests.support.processes import join, set_variables
from tests.support.programs import SOON, TIMEOUT, assert_lost, assert_works, raise_once_failed


async def every_collective():
    group = nuvec.default_group()
    rank, size = group.rank, group.size
    for length in (size, size << 18):
        rows = np.random.default_rng(length).integers(0, 100, (size, length))
        x, share = rows[rank], slice(rank * length // size, (rank + 1) * length // size)
        for tag in (None, "request"):
            for result, expected in (
                (await group.all_sum(x, tag=tag), rows.sum(0)),
                (await group.all_max(x, tag=tag), rows.max(0)),
                (await group.all_min(x, tag=tag), rows.min(0)),
                (await group.all_gather(x, tag=tag), rows.ravel()),
                (await group.sum_scatter(x, tag=tag), rows.sum(0)[share]),
                (await group.all_to_all(x, tag=tag), rows[:, share].ravel()),
                (await group.broadcast(x if rank == 2 else None, 2, tag=tag), rows[2]),
                (await group.all_gather_list(x, tag=tag), rows),
                (await group.all_gather_object(rank, tag=tag), range(size)),
                (await group.broadcast_object(rank, 1, tag=tag), 1),
            ):
                assert np.array_equal(result, expected)
            await group.barrier(tag=tag)
    for way in (1, -1):
        await group.send_object(rank, (rank + way) % size)
        assert await group.recv_object((rank - way) % size) == (rank - way) % size


async def split_and_gather(colors):
    rank = nuvec.default_group().rank
    return await (await nuvec.split(colors[rank])).all_gather_object(rank)


async def send_to(dst):
    await nuvec.send(np.arange(3), dst)


async def receive_from(src):
    return (await nuvec.recv_array(src)).tolist()


async def _assert_no_route(processes):
    by = time.monotonic() + TIMEOUT + SOON
    for error in await processes.failures():
        assert isinstance(error, nuvec.NoRouteError)
        assert error.raised_at < by


@pytest.mark.parametrize("wires", [1, 2])
async def test_neighbours_are_enough_and_what_needs_more_says_so(machines, place, engine, wires):
    job = await place([engine] * 4, hosts=machines.ring(4, wires), timeout=TIMEOUT)
    await job.run(join)
    await job.run(every_collective)

    job.start(split_and_gather, [0, 1, 0, 1])
    await _assert_no_route(job)
    job.start(split_and_gather, [0, 0, 0, 1])  # rank 1 has both its links, but its group has not
    await _assert_no_route(job.without(3))
    assert await job[3].reply() == [3]
    assert await job.run(split_and_gather, [0, 0, 1, 1]) == [[0, 1], [0, 1], [2, 3], [2, 3]]

    job[0].start(send_to, 2)
    job[2].start(receive_from, 0)
    await _assert_no_route(job.without(1, 3))
    await job.run(every_collective)


async def test_a_death_is_known_all_round_a_ring_of_cables(machines, place, engine):
    job = await place([engine] * 6, hosts=machines.ring(6))
    await job.run(join)
    job.start(raise_once_failed)
    job[0].signal(signal.SIGKILL)
    by = time.monotonic() + SOON
    assert_lost(await job.without(0).failures(), (0,), by)


async def test_ranks_on_a_switch_find_each_other_at_a_rendezvous(machines, place, engine):
    addresses = machines.switch(4)
    job = await place([engine] * 4, rendezvous=f"{addresses[0]}:{PORT}")
    for rank, process in enumerate(job):
        launcher = {"MLX_HOSTFILE": None, "MLX_RANK": None, "RANK": rank, "WORLD_SIZE": 4}
        await process.run(set_variables, launcher)
    await job.run(join)
    await job.run(every_collective)
    assert await job.run(split_and_gather, [0, 1, 0, 1]) == [[0, 2], [1, 3]] * 2
    job[3].start(send_to, 1)
    assert await job[1].run(receive_from, 3) == [0, 1, 2]


async def peers():
    return sorted(nuvec.default_group().stats()["links"])


@pytest.mark.parametrize("dropped", [None, "meta length > 1400", "meta length > 0"])
async def test_the_ring_serves_where_non_neighbours_lose_packets(machines, place, dropped):
    addresses = machines.switch(4)
    if dropped:
        machines.block([(f"{addresses[3]} {dropped}", 1)], "drop")
    job = await place(["native"] * 4, hosts=[[f"{address}:{PORT}"] for address in addresses])
    started = time.monotonic()
    await job.run(join)
    assert time.monotonic() < started + SOON + 2
    assert [len(each) for each in await job.run(peers)] == [2 if dropped else 3] * 4
    await job.run(every_collective)


async def close():
    await nuvec.default_group().aclose()


async def test_flat_hostfiles_may_differ_per_rank_and_be_deleted(machines, place, engine):
    hosts = machines.ring(4)
    job = await place([engine] * 4, hosts=hosts, timeout=TIMEOUT)
    for rank in range(4):
        previous, following = (rank - 1) % 4, (rank + 1) % 4
        flat = ["192.0.2.9:0"] * 4
        flat[rank], flat[previous] = f"0.0.0.0:{PORT}", f"10.0.{previous}.1:{PORT}"
        flat[following] = hosts[following][0]
        job.hostfile(rank).write_text(json.dumps(flat))
    await job.run(join)
    for rank in range(4):
        job.hostfile(rank).unlink()
    await job.run(every_collective)
    job[0].start(send_to, 2)
    job[2].start(receive_from, 0)
    await _assert_no_route(job.without(1, 3))

    await job.run(close)
    await job.run(join)
    await assert_works(job)
