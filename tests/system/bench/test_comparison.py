"""The comparison benchmark works. Needs its peers, a C compiler, and root for shaped links."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from scripts.bench import form_timing, targets
from scripts.bench.case import KIB, MIB, Case
from scripts.bench.contenders import CONTENDERS
from scripts.bench.forms import FORMS
from scripts.bench.inputs import Inputs
from scripts.bench.rounds import Result
from scripts.bench.suites import DEFAULT_SUITES, MEGABYTE
from scripts.bench.team import ROOT


def run_quickly(directory, *arguments):
    command = [sys.executable, "-m", "scripts.bench", "--quick", "--output", directory, *arguments]
    subprocess.run(command, cwd=ROOT, check=True)
    return json.loads((directory / "results.json").read_text())


@pytest.mark.timeout(600)
def test_a_quick_run_covers_every_suite_and_contender(tmp_path):
    suites = run_quickly(tmp_path)["suites"]
    assert list(suites) == DEFAULT_SUITES
    assert {row["contender"] for rows in suites.values() for row in rows} == set(CONTENDERS)
    assert "MLX ring" in (tmp_path / "all_sum.svg").read_text()


def _namespaces():
    return set(os.listdir("/run/netns")) if os.path.isdir("/run/netns") else set()


def test_shaped_links_hold_their_rate_and_are_removed_afterwards(tmp_path):
    before = _namespaces()
    rows = run_quickly(tmp_path, "shaped", "--contenders", "native,mlx")["suites"]["shaped"]
    assert len(rows) == 4
    assert all(0 < row["extra"]["most_used"] < 1.05 for row in rows)
    assert _namespaces() <= before


def test_the_benchmark_of_wires_gives_a_figure_for_each_goal():
    command = [sys.executable, "-m", "scripts.bench.wires", "--contenders", "native"]
    command += ["--rates", "400,200", "--ranks", "2", "--mib", "8", "--rounds", "1"]
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    figures = [float(line.split("|")[2]) for line in lines if line.startswith("| native")]
    assert len(figures) == 14 and np.isfinite(figures).all()


def test_the_check_sees_one_wrong_element():
    ranks = [Inputs(Case(MIB), rank, 2) for rank in range(2)]
    arrays = np.empty((2, MIB // 4), np.float32)
    for inputs, array in zip(ranks, arrays, strict=True):
        inputs.given.fill(array)
    total = arrays.sum(axis=0)
    assert ranks[0].count_wrong(total) == 0
    total[-1] += 1
    assert ranks[0].count_wrong(total) == 1


@pytest.mark.parametrize("name", [name for name in FORMS if not name.startswith("large")])
def test_the_check_of_each_form_sees_the_result_of_another_call(name):
    expected = FORMS[name].expected
    assert form_timing.same(expected(0, 2, 1000), expected(0, 2, 1000))
    assert not form_timing.same(expected(0, 2, 1015), expected(0, 2, 1000))


def test_a_stall_of_mlx_meets_no_target():
    ours, ring = (
        Result(name, 2, MEGABYTE, 9, median, *[300] * 5)
        for name, median in (("native", 300), ("mlx", 4000))
    )
    assert [each.verdict for each in targets.evaluate({"megabyte": [ours, ring]})] == ["MISSED"]


@pytest.mark.parametrize(
    ("mpich", "floor", "verdict"),
    [(200, 10, "met"), (100, 70, "met by the floor"), (100, 10, "MISSED")],
)
def test_a_peers_target_is_met_by_its_ratio_or_by_the_floors(mpich, floor, verdict):
    medians = {"native": 100, "mpich": mpich, "floor": floor}
    results = [Result(name, 2, Case(4 * KIB), 1, *[us] * 6) for name, us in medians.items()]
    against_mpich, _ = targets.evaluate({"all_sum": results})
    assert (against_mpich.name, against_mpich.verdict) == ("native / mpich, 4 KiB", verdict)
