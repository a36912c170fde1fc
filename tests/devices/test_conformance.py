import pytest

from nuvec.config import thresholds
from tests.support import staged
from tests.support.gpus import Array


@pytest.mark.parametrize("name", staged.CASES)
async def test_a_case_holds_with_every_other_rank_on_the_gpu(gpu, monkeypatch, name):
    monkeypatch.setattr(thresholds, "PIECE_BYTES", 1 << 19)
    staged.stage_the_suites(
        monkeypatch,
        lambda values: Array.of(gpu, values),
        lambda array: array.memory.copy() if type(array) is Array else None,
    )
    await staged.CASES[name]()
    assert gpu.uploads or gpu.pinned_most
