"""What a file for mlx.launch says beside its hosts, when it is given to nuvec directly."""

import json

import pytest

from nuvec import Backend, ConfigError, hostfile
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
@pytest.mark.parametrize(
    "top", [{"envs": ["A=1", "NUVEC_DISTRIBUTED_KEY=never shown"]}, {"key": "never shown"}]
)
def test_it_opens_and_names_an_option_that_it_cannot_set(setup_from, monkeypatch, variable, top):
    with pytest.warns(RuntimeWarning, match="tries to give NUVEC_DISTRIBUTED_KEY,") as caught:
        assert setup_from(variable, **top).size == 4
    assert "never shown" not in str(caught[0].message)
    monkeypatch.setenv("NUVEC_DISTRIBUTED_KEY", "any")
    assert setup_from(variable, **top).size == 4


def test_a_mistake_beside_a_key_does_not_show_it():
    with pytest.raises(ConfigError, match="line 1, column") as caught:
        hostfile.parse('{"envs": ["NUVEC_DISTRIBUTED_KEY=never shown"] "hosts": []}')
    assert "never shown" not in str(caught.value)
