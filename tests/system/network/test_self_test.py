"""The whole self-test, whose checks of finding each other need a network of their own."""

import json
import os
import subprocess

import pytest

from nuvec.cli.local_job import emulated_jaccl_environments
from tests.support.command import NUVEC


def start(machines, *names, variables=os.environ):
    command = ["ip", "netns", "exec", machines.names[0], *NUVEC, "doctor", "--json", "--self-test"]
    return subprocess.Popen([*command, *names], env=variables, stdout=subprocess.PIPE)


def rows_of(process):
    return json.loads(process.communicate()[0])["checks"]


@pytest.mark.timeout(400)
def test_every_check_that_can_run_here_passes(machines):
    machines.switch(1)
    rows = rows_of(process := start(machines))
    assert process.returncode == 0, [row for row in rows if row["result"] == "failed"]
    not_run = {row["check"] for row in rows if row["result"] != "passed"}
    assert not_run == {"jaccl", "macos", "torch-mps", "torch-cuda", "mlx-metal"}
    assert not os.path.exists(os.path.expanduser("~/.config/nuvec"))


def test_the_jaccl_check_joins_the_job_that_the_variables_describe(machines):
    machines.add()
    with emulated_jaccl_environments(2) as environments:
        ranks = [start(machines, "jaccl", variables=each) for each in environments]
        summaries = [row["summary"] for rank in ranks for row in rows_of(rank)]
    assert summaries == ["every result is right, on the emulated device"] * 2


def test_a_wrong_result_fails_each_kind_of_check(machines, tmp_path):
    machines.add()
    (tmp_path / "sitecustomize.py").write_text(
        "import nuvec\nnuvec.Group.all_sum = nuvec.Group.all_max\n"
    )
    variables = os.environ | {"PYTHONPATH": str(tmp_path)}
    rows = rows_of(start(machines, "tcp", "mlx-cpu", "torch-cpu", variables=variables))
    assert [row["result"] for row in rows] == ["failed"] * 3
    assert all("all_sum" in row["summary"] and "is wrong" in row["summary"] for row in rows), rows


def test_with_multicast_blocked_the_check_of_pairing_fails_and_says_why(machines):
    machines.switch(1)
    machines.block_multicast(0)
    (row,) = rows_of(start(machines, "pairing"))
    assert row["result"] == "failed" and "no machine announces it" in row["details"]
