import asyncio
import gc
import weakref
from functools import partial

import mlx.core as mx
import numpy as np
import pytest

import nuvec
from nuvec import testing
from nuvec.models import building
from nuvec.serving import BatchService
from tests.system.models.folders import logits_of, save, unsplit


@pytest.fixture(autouse=True)
def quickly():
    mx.disable_compile()  # On a CPU, each kernel takes a C++ compiler seconds.
    yield
    mx.enable_compile()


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


@pytest.mark.parametrize("when", ["step", "load"])
async def test_after_a_loss_the_survivors_have_let_go_of_their_weights(tmp_path, monkeypatch, when):
    """Or the next `load` would find too little memory."""
    folder, held, left = save(tmp_path / "model"), ([], [], []), {}
    losses = ["step", "load"][: 1 + (when == "load")]  # Only a later load is tried again.

    def watched(thing):
        held[nuvec.default_group().rank].append(weakref.ref(thing))
        return thing

    def load(group):
        def lose_rank_2(now):
            if group.rank == 2 and losses[:1] == [now]:
                del losses[0]
                testing.kill(group)

        if group.rank < 2 and held[group.rank]:
            gc.collect()
            left[group.rank] = [type(each()) for each in held[group.rank] if each() is not None]
        options = {"split": "layers", "progress": lambda done, _: done and lose_rank_2("load")}
        model, _ = nuvec.models.load(folder, group=group, cache=tmp_path / "cache", **options)
        watched(model.model)

        def step(batch):
            lose_rank_2("step")
            for sequence in batch:
                sequence.emit(logits_of(model).tolist())
                sequence.finish()

        return step

    begin = building.Parts.__init__
    monkeypatch.setattr(building.Parts, "__init__", lambda self, *a: begin(watched(self), *a))
    make_service = partial(BatchService, load, resume=True)
    async with testing.serving(make_service, 3, options=nuvec.Options(min_size=2)) as service:
        np.testing.assert_allclose((await service.call())[0], unsplit(folder), atol=2e-5)
    assert left == {0: [], 1: []}
