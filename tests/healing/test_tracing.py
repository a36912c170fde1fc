"""The trace of a job whose group shrinks."""

import pytest

from nuvec import testing
from nuvec.config.options import TRACE
from nuvec.observe import recordings


@pytest.mark.parametrize("way", ["hostfile", "mesh"])
async def test_a_rank_keeps_its_track(start, way, tmp_path, monkeypatch):
    monkeypatch.setenv(TRACE, str(tmp_path))
    job = await start(3, way)
    testing.kill(job[1])
    await job.heal(0, 2)
    assert [each.header.rank for each in recordings.read(tmp_path)] == [0, 0, 1, 2, 2]
