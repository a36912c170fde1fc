"""What a file for mlx.launch says beside its hosts, when it is given to nuvec directly."""

import json

import pytest

from nuvec import Backend, ConfigError
from nuvec.config.environment import complete_setup
from tests.support.variables import Variables

HOSTS = [
    {"ips": [f"127.0.0.{rank + 1}"], "rdma": [None if p == rank else f"d{p}" for p in range(4)]}
    for rank in range(4)
]


@pytest.fixture
def setup_from(monkeypatch, tmp_path):
    env = Variables(monkeypatch, tmp_path)

    def read(variable, **top):
        env.file(variable).write_text(json.dumps({"hosts": HOSTS, **top}))
        env(MLX_RANK=0, JACCL_COORDINATOR="127.0.0.1:1", **{variable: env.file(variable)})
        return complete_setup(Backend.ANY, None)

    return read


@pytest.mark.parametrize("backend", ["jaccl", "jaccl-ring"])
def test_its_backend_chooses_between_mesh_and_ring(setup_from, backend):
    assert setup_from("MLX_IBV_DEVICES", backend=backend).ring == (backend == "jaccl-ring")


@pytest.mark.parametrize("variable", ["MLX_HOSTFILE", "MLX_IBV_DEVICES"])
def test_an_option_in_its_envs_must_be_set(setup_from, monkeypatch, variable):
    envs = ["MLX_METAL_FAST_SYNCH=1", "NUVEC_DISTRIBUTED_KEY=never shown"]
    with pytest.raises(ConfigError, match='"envs" gives NUVEC_DISTRIBUTED_KEY, which'):
        setup_from(variable, envs=envs)
    monkeypatch.setenv("NUVEC_DISTRIBUTED_KEY", "any")
    assert setup_from(variable, envs=envs).size == 4
