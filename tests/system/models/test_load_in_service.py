import asyncio

import numpy as np

import nuvec
from nuvec import testing
from nuvec.serving import BatchService
from tests.system.models.folders import logits_of, save, unsplit


async def test_a_services_load_can_load_a_model(tmp_path):
    folder = save(tmp_path / "model")

    def load(group):
        model, _ = nuvec.models.load(folder, group=group, cache=tmp_path / "cache")

        def step(batch):
            for sequence in batch:
                sequence.emit(logits_of(model))
                sequence.finish()

        return step

    async with testing.serving(lambda: BatchService(load), 3) as service:
        for (logits,) in await asyncio.gather(service.call(), service.call()):
            np.testing.assert_allclose(logits, unsplit(folder), atol=2e-5)
        assert service.health()
