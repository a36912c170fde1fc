import sys

import pytest

from nuvec.arrays import cupy_arrays
from nuvec.config import thresholds
from tests.support.gpus import Gpu, cupy_on
from tests.support.leaks import nothing_leaks

__all__ = ["nothing_leaks"]


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    """Its arrays are CuPy's. A piece has 1,024 float32s."""
    monkeypatch.setitem(sys.modules, "cupy", cupy_on(gpu := Gpu()))
    monkeypatch.setattr(thresholds, "PIECE_BYTES", 4096)
    yield gpu
    gpu.close()
    cupy_arrays.device_at.cache_clear()
