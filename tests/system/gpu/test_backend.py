"""The backend of `torch.distributed`, in real processes. `make test-gpu` uses a real device."""

import asyncio
import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nuvec.config import thresholds
from tests.system.gpu import places
from tests.system.pytorch import ranks

COUNT = 2 * thresholds.PIECE_BYTES // 4 + 5

_kept, _places = contextlib.ExitStack(), []  # in a rank, until it ends


def take_device(where):
    _places.append(_kept.enter_context(places.place_named(where, pytest.MonkeyPatch())))
    _places[0].put(torch.ones(1))


async def in_a_thread(function, *args):
    return await asyncio.to_thread(function, *args)  # A rank's own thread has a loop.


def every_call(is_on_device):
    """Each call's name, and the values that it left in its outputs."""
    rank, results = dist.get_rank(), {}
    put, get = (_places[0].put, _places[0].get) if is_on_device else (torch.clone, torch.clone)

    def own(*shape, dtype=torch.float32):
        return put((torch.arange(torch.Size(shape).numel()) % 9 + rank).view(shape).to(dtype))

    def two(*shape):
        return [own(*shape), own(*shape)]

    def ring(out, x):
        for work in [dist.isend(x, 1 - rank), dist.irecv(out, 1 - rank)]:
            work.wait()

    def through_a_future(x):
        dist.all_reduce(x, async_op=True).get_future().wait()

    calls = {
        "all_reduce": (dist.all_reduce, own(3, 2)),
        "in pieces": (dist.all_reduce, own(COUNT)),
        "future": (through_a_future, own(COUNT, dtype=torch.bfloat16)),
        "strided": (dist.all_reduce, own(COUNT, 2)[:, 1]),
        "0-d": (dist.all_reduce, own()),
        "empty": (dist.all_reduce, own(0, 2)),
        "mean": (lambda x: dist.all_reduce(x, dist.ReduceOp.AVG), own(5)),
        "integer mean": (lambda x: dist.all_reduce(x, dist.ReduceOp.AVG), own(5, dtype=torch.int)),
        "reduce": (lambda x: dist.reduce(x, 0), own(4)),
        "broadcast": (lambda x: dist.broadcast(x, 1), own(3, 2).T),
        "expanded": (lambda x: dist.broadcast(x, 1), own(1, 2).expand(3, 2)),
        "all_gather": (dist.all_gather, two(3), own(3)),
        "all_gather_single": (dist.all_gather_single, own(6), own(3)),
        "reduce_scatter": (dist.reduce_scatter, own(3), two(3)),
        "reduce_scatter_single": (dist.reduce_scatter_single, own(3), own(6)),
        "gather": (lambda out, x: dist.gather(x, None if rank else out), two(3), own(3)),
        "scatter": (lambda out, x: dist.scatter(out, x if rank else None, 1), own(3), two(3)),
        "all_to_all": (dist.all_to_all, two(3), two(3)),
        "all_to_all_single": (dist.all_to_all_single, own(4), own(4)),
        "send and recv": (ring, own(5), own(5)),
    }
    for name, (call, out, *inputs) in calls.items():
        call(out, *inputs)
        outputs = out if type(out) is list else [out]
        results[name] = [get(each).float().numpy().tobytes() for each in outputs]
    return results


def without_waiting_for_the_device():
    """Returns the copies to the device of an all_reduce that starts while that is stalled."""
    place = _places[0]
    gate, x, before = place.gpu.current.stall(), place.put(torch.ones(COUNT)), place.gpu.uploads
    work = dist.all_reduce(x, async_op=True)
    assert not work.is_completed()
    gate.set()
    work.wait()
    assert place.get(x).eq(2).all()
    return place.gpu.uploads - before


def hide_real_gpus():
    torch.cuda.device_count = lambda: 0


def sum_ones():
    dist.all_reduce(torch.ones(COUNT))


def train(device):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(1100, 1100), torch.nn.Tanh(), torch.nn.Linear(1100, 1)]
    model = DistributedDataParallel(torch.nn.Sequential(*layers).to(device))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(8, 1100).to(device)).square().mean().backward()
        optimizer.step()
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu().numpy()


@pytest.fixture
async def job(torch_where, start, tmp_path):
    job = await start(2, formed=False)
    await job[0].run(take_device, torch_where)
    await job.run(ranks.init, "nuvec", f"file://{tmp_path}/store")
    return job


async def test_every_call_gives_what_it_does_on_the_host(job, torch_where):
    expected = await job.run(in_a_thread, every_call, False)
    mixed = await asyncio.gather(
        job[0].run(in_a_thread, every_call, True), job[1].run(in_a_thread, every_call, False)
    )
    await job[1].run(take_device, torch_where)
    for results in (mixed, await job.run(in_a_thread, every_call, True)):
        for ours, theirs in zip(results, expected, strict=True):
            assert [name for name in theirs if ours[name] != theirs[name]] == []


@pytest.mark.parametrize(
    ("kind", "variables", "pieces"),
    [("cuda", {}, 3), ("cuda", {"pieces": 0}, 1), ("mps", {"pieces": 1}, 3), ("mps", {}, 1)],
    ids=str,
)
async def test_all_reduce_returns_at_once_and_is_cut_if_a_rank_has_cuda_or_asks(
    kind, variables, pieces, start, tmp_path
):
    job = await start(2, formed=False, **variables)
    await job.run(hide_real_gpus)
    await job[0].run(take_device, f"stand-in-{kind}")
    await job.run(ranks.init, "nuvec", f"file://{tmp_path}/store")
    calls = job[0].run(without_waiting_for_the_device), job[1].run(sum_ones)
    assert (await asyncio.gather(*calls))[0] == pieces


def pinned_by_lists():
    """The bytes that each call pins. It has lists of tensors that are each within the limit."""
    place, thresholds.PINNED_BYTES, pinned = _places[0], 4000, {}

    def several(count=2, length=1000):
        return [place.put(torch.ones(length)) for _ in range(count)]

    def coalesced(call, outputs, inputs):
        with dist._coalescing_manager():
            for pair in zip(outputs, inputs, strict=True):
                call(*pair)

    for name, (call, *arguments) in {
        "small": (dist.all_to_all, several(2, 500), several(2, 500)),
        "all_to_all": (dist.all_to_all, several(), several()),
        "all_gather": (dist.all_gather, several(), torch.ones(1000)),
        "reduce_scatter": (dist.reduce_scatter, torch.ones(1000), several()),
        "all_reduce": (dist.all_reduce_coalesced, several(3)),
        "gathers": (coalesced, dist.all_gather_single, several(3), several(3, 500)),
        "scatters": (coalesced, dist.reduce_scatter_single, several(3, 500), several(3)),
    }.items():
        place.pinned_bytes = 0
        call(*arguments)
        pinned[name] = place.pinned_bytes
    return {name: size for name, size in pinned.items() if size}


async def test_a_list_is_pinned_only_if_all_of_it_is_within_the_limit(start):
    job = await start(2)
    await job.run(take_device, "stand-in-cuda")
    assert await job.run(in_a_thread, pinned_by_lists) == [{"small": 8000}] * 2


async def test_ddp_gives_the_hosts_weights(start, request):
    """DDP makes its buckets in C++, where no stand-in can go. With no device, all is on the CPU."""
    device = {"cupy": "cuda", None: "cpu"}.get(given := request.config.getoption("--device"), given)
    job = await start(2)
    expected, _ = await job.run(train, "cpu")
    for second in {device, "cpu"}:
        for weights in await asyncio.gather(job[0].run(train, device), job[1].run(train, second)):
            assert abs(weights - expected).max() < 1e-4
