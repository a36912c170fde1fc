"""nuvec's own calls. `make test-gpu` runs them on a real device."""

import asyncio

import pytest
import torch

from nuvec.config import thresholds
from tests.support import staged
from tests.support.clusters import NATIVE, running
from tests.system.gpu.places import can_hold

COUNT = 2 * thresholds.PIECE_BYTES // 4 + 5


@pytest.mark.parametrize("name", staged.CASES)
async def test_a_conformance_case_holds_with_every_other_rank_on_it(
    where, place, monkeypatch, name
):
    def to_device(values):
        return place.to_device(values) if can_hold(where, values.dtype) else None

    staged.stage_the_suites(monkeypatch, to_device, place.to_host)
    await staged.CASES[name]()


async def test_a_call_sees_the_work_on_its_stream_and_any_stream_sees_its_result(torch_place):
    place, values = torch_place, torch.arange(COUNT) % 1000.0
    async with running(NATIVE, 2, pieces=True) as (first, second):
        for name, expected in [("all_sum", 2 * values), ("all_gather", values.repeat(2))]:
            with place.another_stream():
                call = getattr(first, name)(place.late(values))
            result, _ = await asyncio.gather(call, getattr(second, name)(values))
            assert torch.equal(place.get(result), expected)


async def test_strides_conjugates_ties_and_inference_mode(torch_place):
    place, values = torch_place, torch.arange(12.0).reshape(3, 4) * (1 + 2j)
    async with running(NATIVE, 2) as (first, second):
        with torch.inference_mode():
            out = place.put(torch.zeros(3, 4, dtype=values.dtype))
        x = place.put(values)
        await asyncio.gather(first.all_sum(x.T.conj(), out.T), second.all_sum(values.T))
        assert torch.equal(place.get(out), values + values.conj())

        version, tree = x._version, {"in": x, "out": x.detach()}
        await asyncio.gather(first.all_sum(tree, tree), second.all_sum(dict.fromkeys(tree, values)))
        assert torch.equal(place.get(x), 2 * values)
        assert x._version > version


async def test_what_the_host_refuses_is_refused_on_a_device(torch_place):
    x = torch_place.put(torch.ones(4) * 1j)
    async with running(NATIVE, 1) as (group,):
        for error, words, arguments in [
            (ValueError, "conjugated", (x, x.conj())),
            (ValueError, "elements that overlap", (x, x[:1].expand(4))),
            (ValueError, r"out\[0\] and out\[1\] overlap", ([x[:3], x[2:]],) * 2),
            (TypeError, "requires a gradient", (x.detach().requires_grad_(),)),
        ]:
            with pytest.raises(error, match=words):
                group.all_sum(*arguments)
