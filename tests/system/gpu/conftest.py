import pytest

from tests.system.gpu import places
from tests.system.pytorch.conftest import nursery, start

__all__ = ["nursery", "start"]


def pytest_generate_tests(metafunc):
    device = metafunc.config.getoption("--device")
    for name in {"where", "torch_where"} & {*metafunc.fixturenames}:
        real = "cuda" if (name, device) == ("torch_where", "cupy") else device
        metafunc.parametrize(name, [real] if real else places.STAND_INS)


@pytest.fixture
def place(where, monkeypatch):
    with places.place_named(where, monkeypatch) as found:
        yield found


@pytest.fixture
def torch_place(torch_where, monkeypatch):
    with places.place_named(torch_where, monkeypatch) as found:
        yield found
