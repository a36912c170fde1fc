"""`nuvec doctor --connect`, with a process for each rank."""

import asyncio
import json
import os
import time

import numpy as np
import pytest

from nuvec.cli.doctor import text
from nuvec.cli.doctor.link_checks import check_sum
from nuvec.cli.doctor.report import Link, Report, mark_outliers
from nuvec.config.environment import VARIABLES
from nuvec.engines.emulator import Cluster
from tests.support.clusters import NATIVE, running
from tests.support.command import NUVEC
from tests.support.forming import KEY, Proxy, on_service_loop


async def connect(ranks, **common):
    """Each rank's report, given each rank's variables."""

    async def run(variables):
        clean = {name: value for name, value in os.environ.items() if name not in VARIABLES}
        process = await asyncio.create_subprocess_exec(
            *(*NUVEC, "doctor", "--connect", "--json"),
            env=clean | common | variables,
            stdout=asyncio.subprocess.PIPE,
        )
        report = json.loads((await process.communicate())[0])
        assert process.returncode == (1 if report["problems"] else 0)
        return report

    return await asyncio.gather(*map(run, ranks))


@pytest.fixture
def ring(tmp_path):
    """Each rank's variables, given each rank's hostfile."""

    def variables(*files):
        for rank, hosts in enumerate(files):
            (tmp_path / f"{rank}.json").write_text(json.dumps(hosts, default=str))
            yield {"MLX_HOSTFILE": f"{tmp_path}/{rank}.json", "MLX_RANK": str(rank)}

    return variables


def links(report):
    assert all(link["latency_us"] > 0 < link["bandwidth_gb_s"] for link in report["links"])
    return [(*link["ranks"], link["number"], link["via"]) for link in report["links"]]


@pytest.mark.parametrize(
    ("settings", "transport"),
    [({"NUVEC_DISTRIBUTED_KEY": KEY}, "shared_memory"), ({"NUVEC_DISTRIBUTED_WIRE": "mlx"}, "tcp")],
)
async def test_every_rank_gets_a_row_for_each_wire_of_each_link(ring, ports, settings, transport):
    hosts = ports.hosts(3, 2)
    expected = [
        (rank, (rank + 1) % 3, wire, str(hosts[(rank + 1) % 3][wire]))
        for rank in range(3)
        for wire in range(2)
    ]
    reports = await connect(ring(*[hosts] * 3), **settings)
    for report in reports:
        assert (report["formed"], report["problems"], links(report)) == (True, [], expected)
        assert report["links"] == reports[0]["links"]
        assert {link["transport"] for link in report["links"]} == {transport}


async def test_each_cable_is_timed_alone(ports):
    coordinator = str(ports.address())
    with Cluster(3, "mesh", cables=2) as cluster:
        reports = await connect([cluster.environment(rank, coordinator) for rank in range(3)])
        assert not cluster.resources()
    expected = [
        (a, b, k, f"{cluster.matrix[a][b][k]} to {cluster.matrix[b][a][k]}")
        for a, b in ((0, 1), (0, 2), (1, 2))
        for k in range(2)
    ]
    for report in reports:
        assert (report["formed"], report["problems"], links(report)) == (True, [], expected)


async def test_a_port_that_is_down_is_named_once_on_every_rank(ports):
    coordinator = str(ports.address())
    with Cluster(2, cables=2) as cluster:
        cluster.set(1, 0, "active", 0, cable=1)
        reports = await connect([cluster.environment(rank, coordinator) for rank in range(2)])
    for report in reports:
        (problem,) = report["problems"]
        assert "on rank 1, the port of rdma_en3 is down" in problem and report["formed"] is False


@on_service_loop
async def test_a_slow_wire_is_marked_and_is_a_warning(ring, ports):
    hosts, detour, way_back = ports.hosts(2, 2), ports.address(), ports.address()
    async with Proxy(detour, hosts[1][1]) as there, Proxy(way_back, hosts[0][1]) as back:
        there.tamper = back.tamper = lambda data: time.sleep(0.005 + len(data) / 5e6) or data
        files = [hosts[0], [hosts[1][0], detour]], [[hosts[0][0], way_back], hosts[1]]
        reports = await connect(ring(*files), NUVEC_DISTRIBUTED_SHARED_MEMORY="0")
    for report in reports:
        assert [link["odd"] for link in report["links"]] == [False, True]
        assert str(detour) in report["warnings"][0] and not report["problems"]


async def test_a_dead_wire_is_named_and_the_others_are_still_timed(ring, ports):
    hosts, dead = ports.hosts(3, 2), ports.address()
    hosts[2].pop()  # so the ranks have different numbers of addresses, too
    first = [hosts[0], [dead, hosts[1][1]], hosts[2]]
    for report in await connect(ring(first, hosts, hosts), NUVEC_DISTRIBUTED_SHARED_MEMORY="0"):
        (problem,) = report["problems"]
        assert problem.startswith("on wire 0, rank 0 has no answer from rank 1")
        rows = [(*row["ranks"], row["number"], row["latency_us"] > 0) for row in report["links"]]
        assert rows == [(0, 1, 0, 0), (0, 1, 1, 1), (1, 2, 0, 1), (2, 0, 0, 1), (2, 0, 1, 1)]
        assert [link["state"] for link in report["links"]] == ["down", *["up"] * 4]


async def test_a_pair_with_cables_out_tries_no_group_on_those(ring, ports):
    hosts = ports.hosts(2, 3)
    dead = [[ports.address(), host[1], ports.address()] for host in hosts]
    files = [hosts[0], dead[1]], [dead[0], hosts[1]]
    for report in await connect(ring(*files), NUVEC_DISTRIBUTED_SHARED_MEMORY="0"):
        assert [problem.partition(" from")[0] for problem in report["problems"]] == [
            f"on wire {wire}, rank {rank} has no answer" for wire in (0, 2) for rank in (1, 0)
        ]
        assert [link["number"] for link in report["links"] if link["state"] == "up"] == [1]


async def test_a_pair_with_different_numbers_of_addresses_has_each_timed(ring, ports):
    hosts = ports.hosts(2, 2)
    hosts[1].pop()
    for report in await connect(ring(hosts, hosts), NUVEC_DISTRIBUTED_SHARED_MEMORY="0"):
        assert links(report) == [(0, 1, 0, str(hosts[1][0])), (0, 1, 1, str(hosts[0][1]))]
        assert not report["problems"]


async def test_a_rank_that_never_comes_is_named(ring, ports):
    hosts = ports.hosts(2)
    (report,) = await connect(ring(hosts), NUVEC_DISTRIBUTED_TIMEOUT="0.3")
    (problem,) = report["problems"]
    assert f"rank 1 ({hosts[1][0]})" in problem and report["formed"] is False


async def test_a_wrong_sum_is_a_problem():
    report = Report()
    async with running(NATIVE, 2) as (doctor, other):
        await asyncio.gather(check_sum(report, doctor), other.all_sum(np.ones(1 << 20, np.int64)))
    assert "wrong in 1048575 of 1048576" in report.problems[0]


@pytest.mark.parametrize(
    ("figures", "odd"),
    [
        ([(50, 1.0)], []),
        ([(50, 1.0), (60, 0.7), (40, 1.2)], []),
        ([(50, 1.0), (50, 0.1)], [1]),
        ([(50, 1.0), (3000, 1.0), (50, 1.0)], [1]),
        ([(10, 1.0), (100, 1.0), (10, 1.0)], []),
        ([(5, 9.0, "shared_memory"), (5, 9.0, "shared_memory"), (50, 1.0)], []),
        ([(50, 5.0), (50, 1.0), (50, 1.0), (50, 1.0)], []),
    ],
)
def test_only_a_link_far_worse_than_the_rest_is_marked_in_the_table(figures, odd):
    timed = [Link((0, 1), number, f"end{number}", *each) for number, each in enumerate(figures)]
    table = text.of_outcome(Report(links=mark_outliers(timed)))
    assert [n for n in range(len(timed)) if f"end{n}  <-- the odd one out" in table] == odd
