import asyncio
import dataclasses
import json
import subprocess
import sys

import pytest

import nuvec
from nuvec import ConfigError, Options, jaccl
from nuvec.engines import verbs
from nuvec.engines.emulator import Cluster
from tests.support.forming import KEY

PAIR = [[None, "rdma_en2"], [["rdma_en3"], None]]
LINE = [[None, "a", None], ["a", None, "b"], [None, "a", None]]


def test_without_its_variables_there_is_no_config(variables):
    variables(MLX_RANK=0)
    assert jaccl.Config.from_env() is None


@pytest.mark.parametrize(
    "names",
    [
        ("JACCL_RANK", "JACCL_IBV_DEVICES", "JACCL_COORDINATOR"),
        ("MLX_RANK", "MLX_IBV_DEVICES", "MLX_JACCL_COORDINATOR"),
    ],
)
def test_either_spelling_gives_the_config(variables, names):
    variables(**dict(zip(names, (1, PAIR, "127.0.0.1:5000"), strict=True)))
    config = jaccl.Config.from_env()
    assert config == jaccl.Config(1, PAIR, "127.0.0.1:5000")
    assert (config.size, config.devices[1][0]) == (2, ("rdma_en3",))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"rank": 2}, "rank 2 is out of range"),
        ({"rank": "0"}, "whole number"),
        ({"devices": LINE}, "neither a mesh nor a ring"),
        ({"devices": "devices.json"}, "expected a matrix"),
        ({"coordinator": "127.0.0.1"}, "no port"),
        ({"coordinator": "127.0.0.1:0"}, "port other than 0"),
        ({"coordinator": "0.0.0.0:5000"}, "cannot be dialled"),
        ({"coordinator": ("127.0.0.1", 5000)}, "host:port"),
        ({"ring": "no"}, "True or False"),
    ],
)
def test_a_wrong_config_is_refused_when_it_is_made(change, complaint):
    with pytest.raises(ConfigError, match=complaint):
        dataclasses.replace(jaccl.Config(1, PAIR, "127.0.0.1:5000"), **change)


@pytest.mark.parametrize("document", [PAIR, [{"ssh": "mac", "rdma": row} for row in PAIR]])
def test_a_matrix_is_loaded_from_either_kind_of_file(tmp_path, document):
    (path := tmp_path / "devices.json").write_text(json.dumps(document))
    assert jaccl.Config(1, jaccl.load_devices(path)) == jaccl.Config(1, PAIR)
    with pytest.raises(ConfigError, match=r"absent\.json"):
        jaccl.load_devices(tmp_path / "absent.json")


async def test_the_none_of_unset_variables_is_explained():
    with pytest.raises(TypeError, match="variables are not set"):
        await jaccl.init_with(None)


@pytest.mark.parametrize(
    "wish", [{"encrypt": True, "key": KEY}, {"engine": "stream"}, {"wire": "mlx"}]
)
async def test_options_that_only_the_ring_has_are_refused(wish, coordinator):
    with pytest.raises(ConfigError, match=f"Drop {next(iter(wish))}="):
        await jaccl.init_with(jaccl.Config(0, PAIR, coordinator), Options(**wish))


def test_it_is_available_exactly_when_the_library_lists_a_device(variables, tmp_path):
    variables(NUVEC_VERBS_LIBRARY=tmp_path / "absent.so")
    assert (jaccl.devices(), jaccl.is_available(), nuvec.is_available("jaccl")) == (
        [],
        False,
        False,
    )
    assert nuvec.is_available("ring")
    with Cluster(2) as cluster:
        variables(NUVEC_VERBS_EMULATOR=cluster.library(0).machine)
        assert jaccl.devices() == ["rdma_en2"]
        assert nuvec.is_available("jaccl")
        cluster.set(0, 1, "listed", 0)
        assert not jaccl.is_available()


async def test_a_lone_rank_with_a_wrong_device_does_not_wait_out_the_timeout(
    coordinator, monkeypatch
):
    monkeypatch.setattr("nuvec.forming.jaccl._TIME_TO_TELL", 0.05)
    with Cluster(2) as cluster, pytest.raises(ConfigError, match=r"names rdma_en3.*has rdma_en2"):
        config = jaccl.Config(1, PAIR, coordinator, _library=cluster.library(1))
        await asyncio.wait_for(jaccl.init_with(config, Options(timeout=600)), 60)


async def test_a_wrong_device_on_one_rank_is_explained_on_the_other(coordinator, monkeypatch):
    monkeypatch.setattr("nuvec.forming.jaccl._TIME_TO_TELL", 30)
    with Cluster(2) as cluster:
        configs = [jaccl.Config(r, PAIR, coordinator, _library=cluster.library(r)) for r in (0, 1)]
        for error in await asyncio.gather(*map(jaccl.init_with, configs), return_exceptions=True):
            assert isinstance(error, ConfigError)
            assert str(error).startswith("on rank 1, the matrix names rdma_en3")


async def test_nothing_is_allocated_for_a_job_whose_ranks_do_not_meet(coordinator):
    with Cluster(2) as cluster:
        cluster.set(0, 1, "max_contexts", 0)
        config = jaccl.Config(0, cluster.matrix, coordinator, _library=cluster.library(0))
        with pytest.raises(nuvec.GroupTimeoutError) as caught:
            await jaccl.init_with(config, Options(timeout=0.1))
        assert caught.value.ranks == (1,)


def test_without_the_native_part_jaccl_is_unavailable_and_says_how_to_get_it(
    variables, coordinator
):
    variables(JACCL_RANK=0, JACCL_IBV_DEVICES=PAIR, JACCL_COORDINATOR=coordinator)
    program = (
        "import sys; sys.modules['nuvec._native'] = None; import asyncio, nuvec\n"
        "print(nuvec.is_available('jaccl')); asyncio.run(nuvec.init_backend())"
    )
    assert verbs.IS_BUILT
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "False\n"
    assert "ConfigError" in result.stderr
    assert "Install a C compiler" in result.stderr
