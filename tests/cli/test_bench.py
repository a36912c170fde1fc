import asyncio
import dataclasses
import json

import numpy as np
import pytest

import nuvec
from nuvec.arrays import dtypes
from nuvec.cli import main
from nuvec.cli.local_job import reserved_ports
from nuvec.cli.timing import measure
from nuvec.cli.workloads import WORKLOADS
from tests.support.command import run_nuvec


@pytest.fixture
async def groups():
    with reserved_ports(3) as ports:
        hosts = nuvec.hostfile.parse(json.dumps([[f"127.0.0.1:{port}"] for port in ports]))
        groups = await asyncio.gather(*(nuvec.init_with(hosts, rank) for rank in range(3)))
    yield groups
    await asyncio.gather(*(group.aclose() for group in groups))


async def measure_all(groups, workloads):
    rows = await asyncio.gather(*map(measure, groups, workloads, [2] * 3, [lambda _: None] * 3))
    assert rows[0] == rows[1] == rows[2]
    return rows[0]


@pytest.mark.parametrize("operation", WORKLOADS)
async def test_every_operation_gives_the_result_that_is_expected_of_it(groups, operation):
    for name in ("bool", "int8", "bfloat16", "float64"):
        dtype = dtypes.named(name)
        count = 300_001 // dtype.itemsize
        row = await measure_all(groups, [WORKLOADS[operation](g, count, dtype) for g in groups])
        assert (row.wrong, row.iterations) == (0, 2)


async def test_every_op_gives_the_result_that_is_expected_of_it(groups):
    for op in dtypes.REDUCTIONS:
        for name in ("bool", "int8") if op in ("and", "or", "xor") else ("bfloat16", "complex64"):
            workloads = [WORKLOADS["all_reduce"](g, 100, dtypes.named(name), op) for g in groups]
            assert (await measure_all(groups, workloads)).wrong == 0


async def test_a_wrong_element_on_one_rank_is_counted_in_every_call(groups):
    workloads = [WORKLOADS["all_sum"](g, 1 << 17, np.dtype(np.complex64)) for g in groups]
    workloads[2].expected[-1] += 1
    assert (await measure_all(groups, workloads)).wrong == 3  # the warm-up and two timed calls


async def test_a_call_that_writes_nothing_is_wrong_everywhere(groups):
    async def idle(out):
        return out

    workloads = [WORKLOADS["all_sum"](g, 1 << 18, np.dtype(np.float32)) for g in groups]
    idlers = [dataclasses.replace(workload, call=idle) for workload in workloads]
    assert (await measure_all(groups, idlers)).wrong == 3 * 3 << 18


def test_the_table_has_a_row_per_size_and_progress_stays_out_of_it():
    done = run_nuvec("bench", "-n", 2, "--sizes", "100,4KiB", "--iterations", 3, "--progress")
    assert done.returncode == 0
    assert "emulated" not in done.stdout
    rows = [line.split() for line in done.stdout.splitlines() if not line.startswith("#")]
    assert [(row[0], row[1], row[-1]) for row in rows] == [
        ("100", "25", "0"),
        ("4096", "1024", "0"),
    ]
    assert "4 KiB (2 of 2)" in done.stderr


def test_json_is_all_of_the_output_and_follows_nccl_tests():
    done = run_nuvec("bench", "-n", 3, "--sizes=3K", "--iterations=3", "--engine=stream", "--json")
    assert (done.returncode, done.stderr) == (0, "")
    report = json.loads(done.stdout)
    (row,) = report["results"]
    assert (report["ranks"], report["engine"], report["emulated"]) == (3, "stream", False)
    assert report["transports"] == ["tcp"]
    assert row["algbw_gb_s"] == pytest.approx(3072 / row["time_us"] / 1000)
    assert row["busbw_gb_s"] == pytest.approx(row["algbw_gb_s"] * 4 / 3)


def test_figures_from_the_emulated_device_are_labelled():
    done = run_nuvec("bench", "-n", 2, "--emulated", "--sizes=4K", "--iterations=3")
    assert done.returncode == 0, done.stderr
    assert "backend: jaccl" in done.stdout
    assert "emulated" in done.stdout


def test_with_no_job_it_suggests_local_ranks_in_one_plain_message(capsys):
    assert main(["bench"]) == 1
    message = capsys.readouterr().err
    assert message.startswith("nuvec bench: ConfigError: ")
    assert "-n 2" in message


def test_it_times_a_ring_on_mlxs_wire():
    arguments = ("bench", "-n", 2, "--sizes", "4K", "--iterations", 2, "--json")
    result = run_nuvec(*arguments, variables={"NUVEC_DISTRIBUTED_WIRE": "mlx"})
    assert result.returncode == 0, result.stderr
    assert [row["wrong"] for row in json.loads(result.stdout)["results"]] == [0]
