import os
from pathlib import Path

import pytest


@pytest.fixture(scope="module", autouse=True)
def ranks_without_torch():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent / "without_torch"), os.pathsep)
        yield
