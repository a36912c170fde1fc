import dataclasses
import json
from pathlib import Path

import pytest

from nuvec.config.addresses import Address
from nuvec.config.environment import (
    VARIABLES,
    JacclSetup,
    RendezvousSetup,
    RingSetup,
    backend_named,
    describe,
    jaccl_setup,
    resolve_options,
    several_ranks,
)
from nuvec.config.options import Backend, Options
from nuvec.errors import ConfigError
from tests.support.variables import Variables

HOSTS = [["127.0.0.1:7001"], ["127.0.0.1:7002"]]
MESH = [[None if i == j else f"en{j}" for j in range(4)] for i in range(4)]
RING = {"MLX_HOSTFILE": HOSTS, "MLX_RANK": 1}
JACCL = {"MLX_IBV_DEVICES": MESH, "MLX_RANK": 1, "MLX_JACCL_COORDINATOR": "127.0.0.1:7000"}
RENDEZVOUS = {"NUVEC_DISTRIBUTED_RENDEZVOUS": "127.0.0.1:7000"}
RANK_0 = Address("127.0.0.1", 7000)
TORCHRUN = {"RANK": 5, "WORLD_SIZE": 8}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": 4, "OMPI_COMM_WORLD_SIZE": 6}
MPICH = {"PMI_RANK": 3, "PMI_SIZE": 4}
SBATCH = {"SLURM_JOB_ID": 77, "SLURM_PROCID": 0, "SLURM_NTASKS": 16}
SRUN = SBATCH | {"SLURM_STEP_ID": 0, "SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 2}


@pytest.fixture
def env(monkeypatch, tmp_path):
    return Variables(monkeypatch, tmp_path)


def setup(backend="any", strict=False, last_read=None):
    return describe(
        Backend(backend), strict=strict, last_read={} if last_read is None else last_read
    )


def test_a_backend_is_named_by_its_string_or_its_member():
    assert backend_named("ring") is backend_named(Backend.RING) is Backend.RING


@pytest.mark.parametrize("name", ["mpi", "", None, 3])
def test_an_unknown_backend_is_quoted_with_the_three_known(name):
    with pytest.raises(ConfigError, match=f"{name!r}.*any.*ring.*jaccl"):
        backend_named(name)


def test_fields_not_given_come_from_the_environment(env):
    env(NUVEC_DISTRIBUTED_KEY="k" * 20, NUVEC_DISTRIBUTED_TIMEOUT=5)
    assert resolve_options(None) == Options(key="k" * 20, timeout=5)
    assert resolve_options(Options(timeout=30)) == Options(key="k" * 20)
    assert resolve_options(dataclasses.replace(Options(), timeout=60)).key == "k" * 20
    assert resolve_options(Options(key=None)) == Options(timeout=5)


def test_a_variable_that_the_caller_overrode_is_not_read(env):
    env(**dict.fromkeys(VARIABLES, ""))
    options = Options(
        advertise=None,
        form_timeout=2,
        timeout=1,
        key="k",
        engine="auto",
        wire="nuvec",
        encrypt=False,
        invariant=False,
        min_size=None,
        shared_memory=True,
        extra_links=True,
        insecure=False,
        pieces=False,
        discover=None,
        job=None,
        peers=(),
    )
    assert resolve_options(options) == options


def test_options_of_another_type_are_refused():
    with pytest.raises(TypeError, match="not a dict"):
        resolve_options({"timeout": 3})


def test_the_ring_comes_from_the_hostfile_and_a_trimmed_rank(env):
    env(**RING | {"MLX_RANK": " 1\r\n"})
    hosts = [[Address("127.0.0.1", 7001)], [Address("127.0.0.1", 7002)]]
    assert setup() == setup("ring") == RingSetup(hosts, 1)


def test_an_empty_hostfile_is_a_group_of_one_even_when_strict(env, tmp_path):
    (tmp_path / "one.json").write_text("\n")
    env(MLX_HOSTFILE=tmp_path / "one.json", MLX_RANK=0)
    assert setup(strict=True) == RingSetup([[]], 0)
    env(MLX_RANK=1)
    with pytest.raises(ConfigError, match=r"one\.json.*is empty"):
        setup()


def test_any_takes_the_ring_then_jaccl_then_the_rendezvous(env):
    env(**TORCHRUN, **RENDEZVOUS)
    assert isinstance(setup(), RendezvousSetup)
    env(**JACCL)
    assert isinstance(setup(), JacclSetup)
    assert isinstance(setup("ring"), RendezvousSetup)
    env(**RING)
    assert isinstance(setup(), RingSetup)
    assert isinstance(setup("jaccl"), JacclSetup)


def test_the_jaccl_spelling_wins(env):
    assert jaccl_setup() is None
    env(**JACCL)
    assert (jaccl_setup().rank, jaccl_setup().size, jaccl_setup().coordinator) == (1, 4, RANK_0)
    env(JACCL_RANK=0, JACCL_IBV_DEVICES=[[None, "a"], ["b", None]], JACCL_COORDINATOR="0.0.0.0:9")
    matrix = (((), ("a",)), (("b",), ()))
    assert jaccl_setup() == JacclSetup(0, matrix, Address("0.0.0.0", 9), ring=False)


@pytest.mark.parametrize("name", ["JACCL_RING", "MLX_JACCL_RING"])
@pytest.mark.parametrize("value", ["1", "0", ""])
def test_jaccls_ring_variable_is_on_when_set_at_all(env, name, value):
    env(**JACCL, **{name: value})
    assert jaccl_setup().ring


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        *((RING | {"MLX_RANK": rank}, f"MLX_RANK='{rank}'") for rank in ("", "one", "-1", "1.0")),
        (RING | {"MLX_RANK": 2}, r"mlx_hostfile\.json.*rank 2 is out of range"),
        (JACCL | {"MLX_HOSTFILE": "/absent/h.json"}, r"/absent/h\.json.*no such file"),
        (JACCL | {"MLX_HOSTFILE": ""}, "MLX_HOSTFILE is set but empty"),
        (JACCL | {"JACCL_RANK": 4}, r"JACCL_RANK='4'.*mlx_ibv_devices\.json.*out of range"),
        (JACCL | {"JACCL_IBV_DEVICES": [[None] * 2] * 2}, r"devices\.json.*neither a mesh"),
        (JACCL | {"JACCL_COORDINATOR": "mini"}, "JACCL_COORDINATOR: 'mini' has no port"),
        (JACCL | {"JACCL_COORDINATOR": "mini:0"}, "port 0"),
        (JACCL | {"JACCL_COORDINATOR": "0.0.0.0:9"}, "rank 1 cannot dial"),
        (MPICH | {"NUVEC_DISTRIBUTED_RENDEZVOUS": ""}, "NUVEC_DISTRIBUTED_RENDEZVOUS.*no port"),
        (RENDEZVOUS | {"RANK": 2, "WORLD_SIZE": 2}, "RANK=2 with WORLD_SIZE=2.*out of range"),
        (RENDEZVOUS | {"RANK": 0, "WORLD_SIZE": "two"}, "WORLD_SIZE='two'"),
    ],
)
def test_a_set_but_broken_environment_is_an_error_and_counts_as_several(env, variables, cause):
    env(**variables)
    with pytest.raises(ConfigError, match=cause):
        setup()
    assert several_ranks()


@pytest.mark.parametrize("backend", Backend)
def test_no_environment_is_quiet_or_names_what_is_missing(env, backend):
    assert setup(backend) is None
    with pytest.raises(ConfigError) as caught:
        setup(backend, strict=True)
    message = str(caught.value)
    assert ("MLX_HOSTFILE and MLX_RANK" in message) == (backend != "jaccl")
    for names in (
        "JACCL_RANK or MLX_RANK",
        "JACCL_IBV_DEVICES or MLX_IBV_DEVICES",
        "JACCL_COORDINATOR or MLX_JACCL_COORDINATOR",
    ):
        assert (names in message) == (backend != "ring")


@pytest.mark.parametrize(
    ("variables", "backend", "missing"),
    [
        ({"MLX_RANK": 0}, "any", "MLX_HOSTFILE"),
        ({"MLX_HOSTFILE": HOSTS}, "ring", "MLX_RANK"),
        ({"MLX_RANK": 0, "MLX_IBV_DEVICES": MESH}, "any", "JACCL_COORDINATOR or"),
        (RING, "jaccl", "JACCL_IBV_DEVICES or"),
        (RENDEZVOUS, "any", "a rank and a size"),
        (RENDEZVOUS | SBATCH, "ring", "a rank and a size"),
    ],
)
def test_partly_set_variables_warn_or_raise_with_what_is_missing(env, variables, backend, missing):
    env(**variables)
    with pytest.warns(RuntimeWarning, match=f"group of one.*Missing: {missing}"):
        assert setup(backend) is None
    with pytest.raises(ConfigError, match=f"Missing: {missing}"):
        setup(backend, strict=True)


@pytest.mark.parametrize(
    ("variables", "launcher", "rank", "size"),
    [
        (TORCHRUN, "torchrun", 5, 8),
        (OPEN_MPI, "Open MPI", 4, 6),
        (MPICH, "MPICH", 3, 4),
        (SRUN, "srun", 1, 2),
        ({"SLURM_PROCID": 0, "SLURM_NTASKS": 3}, "srun", 0, 3),
        (SRUN | MPICH | TORCHRUN, "torchrun", 5, 8),
        (SRUN | OPEN_MPI, "Open MPI", 4, 6),
        (SBATCH | MPICH, "MPICH", 3, 4),
    ],
)
def test_the_innermost_launcher_gives_rank_and_size_once_asked(
    env, variables, launcher, rank, size
):
    env(**variables)
    assert several_ranks()
    with pytest.warns(RuntimeWarning, match=f"{launcher}.*NUVEC_DISTRIBUTED_RENDEZVOUS is not set"):
        assert setup() is None
    env(**RENDEZVOUS)
    assert setup() == RendezvousSetup(RANK_0, rank, size)


@pytest.mark.parametrize(
    "variables",
    [SBATCH, SBATCH | {"SLURM_STEP_ID": 0xFFFFFFFA}, {"RANK": 3}, {"RANK": 0, "WORLD_SIZE": 1}],
)
def test_a_process_that_really_is_alone_gets_no_warning(env, variables):
    env(**variables)
    assert setup() is None
    assert not several_ranks()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, False),
        ({"NUVEC_DISTRIBUTED_TIMEOUT": "soon"}, False),
        ({"MLX_RANK": 0}, False),
        ({"MLX_HOSTFILE": HOSTS[:1]}, False),
        (SRUN | {"MLX_HOSTFILE": HOSTS[:1], "MLX_RANK": 0}, False),
        (RENDEZVOUS | {"RANK": 0, "WORLD_SIZE": 1}, False),
        (RING, True),
        (JACCL, True),
        (RENDEZVOUS, True),
        (RENDEZVOUS | MPICH, True),
        ({"MLX_RANK": 1}, True),
        ({"MLX_HOSTFILE": HOSTS}, True),
        ({"MLX_IBV_DEVICES": MESH}, True),
    ],
)
def test_several_ranks_are_told_from_one(env, variables, expected):
    env(**variables)
    assert several_ranks() is expected


def test_deleted_files_are_taken_as_last_read(env, tmp_path):
    machines = [
        {"ips": ["127.0.0.1"], "rdma": [None, "a"]},
        {"ips": ["127.0.0.1"], "rdma": ["b", None]},
    ]
    both, key = tmp_path / "both.json", tmp_path / "key"
    both.write_text(json.dumps(machines))
    env(**JACCL | {"MLX_HOSTFILE": both, "MLX_IBV_DEVICES": both})
    env(NUVEC_DISTRIBUTED_KEY_FILE=key)
    memo = {}

    def read():
        setups = [setup(backend, last_read=memo) for backend in ("ring", "jaccl")]
        return resolve_options(None, memo).key, setups

    key.write_text("first")
    _, setups = read()
    key.write_text("second")
    assert read() == ("second", setups)
    key.unlink()
    both.unlink()
    assert read() == ("second", setups)
    with pytest.raises(ConfigError, match="no such file"):
        setup()


def test_every_variable_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text(encoding="utf-8")
    assert [name for name in VARIABLES if f"`{name}`" not in page] == []
