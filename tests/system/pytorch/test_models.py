"""DDP, FSDP2, DTensor, pipelines, tensor parallelism and the trainers give gloo's results."""

import contextlib
import warnings

import numpy as np
import pytest

from tests.support.processes import Nursery
from tests.system.pytorch import ranks

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # torch's own
    from tests.system.pytorch import models, trainers


@pytest.fixture(scope="module")
def nursery():
    with contextlib.closing(Nursery(ranks.__name__, models.__name__, trainers.__name__)) as started:
        yield started


@pytest.mark.timeout(300)
@pytest.mark.parametrize("size", [2, 4])
async def test_results_are_gloos(size, on_both, tmp_path):
    models.save_llama(tmp_path)
    # A sum of two has one order, so then every bit is the same.
    tolerance = 0 if size == 2 else 1e-5
    assert_same(await on_both(size, *models.programs(str(tmp_path))), tolerance)


@pytest.mark.timeout(300)
async def test_trainers_and_compiled_models_reach_gloos_weights(on_both, tmp_path):
    results = await on_both(2, *trainers.programs(str(tmp_path)))
    assert_same(results, 0)
    assert_same([results[0][:1], results[0][1:]], 0)  # so the ranks did train one model


def assert_same(results, tolerance):
    for ours, theirs in zip(*results, strict=True):
        for name, arrays in theirs.items():
            for actual, expected in zip(ours[name], arrays, strict=True):
                np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=name)
