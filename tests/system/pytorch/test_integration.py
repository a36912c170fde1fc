"""How the backend fits into torch: its versions, its devices, other backends and its tools."""

import collections
import warnings

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor.debug import CommDebugMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel

from tests.system.pytorch import calls, ranks


def init_as(version):
    torch.__version__ = version
    dist.init_process_group("nuvec", store=dist.HashStore(), rank=0, world_size=1)


@pytest.mark.parametrize("version", ["2.10.0", "2.9.1+cpu", "2.17.0a0+git", "3.0.0"])
async def test_another_version_of_torch_is_refused_by_name(version, start):
    (process,) = await start(1, formed=False)
    kind, _, text = await process.run(ranks.outcome, init_as, version)
    assert kind == "RuntimeError"
    assert f"PyTorch 2.11 to 2.16, and this is {version.rsplit('.', 1)[0]}." in text


def sum_on_a_device_that_c10d_has_no_kernels_for():
    """MPS is such a device. A tensor on another one stands in, and only nuvec would name it."""
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "MPS")
    assert {device.type for device in dist.group.WORLD._device_types} == {"cpu", "cuda", "mps"}
    with pytest.raises(NotImplementedError, match="the nuvec backend does not support meta"):
        dist._broadcast_coalesced(dist.group.WORLD, [torch.ones(2, device="meta")], 1 << 20, 0)


async def test_torchs_cpp_hands_over_a_tensor_whatever_its_device(start):
    await (await start(1)).run(sum_on_a_device_that_c10d_has_no_kernels_for)


def share_a_group(backends, method):
    with warnings.catch_warnings(record=True, action="always") as caught:
        ranks.init(backends, method)
    model = DistributedDataParallel(torch.nn.Linear(2, 1))
    for _ in range(3):
        model.zero_grad()
        model(torch.full((1, 2), dist.get_rank() + 1.0)).sum().backward()
    assert model.module.weight.grad.tolist() == [[1.5, 1.5]]
    dist.barrier()
    names = [dist.group.WORLD._get_backend(torch.device(device)) for device in ("cpu", "cuda")]
    ranks.destroy()
    return [type(each).__name__ for each in names], any("nuvec" in str(w.message) for w in caught)


@pytest.mark.parametrize(
    ("backends", "shared"),
    [
        ("cpu:nuvec,cuda:gloo", ["Backend", "ProcessGroupGloo"]),
        ("cpu:gloo,cuda:nuvec", ["ProcessGroupGloo", "Backend"]),
        ("cpu:nuvec,xpu:gloo,cuda:nuvec", ["Backend", "Backend"]),
        ("cpu:gloo,mps:nuvec", None),
    ],
)
async def test_it_shares_a_group_where_torch_allows_and_warns_elsewhere(
    backends, shared, start, tmp_path
):
    job = await start(2, formed=False)
    expected = (shared, False) if shared and ranks.HAS_BACKENDS else (["Backend"] * 2, True)
    assert await job.run(share_a_group, backends, f"file://{tmp_path}/s") == [expected] * 2


def one_of_each():
    rank, size = dist.get_rank(), dist.get_world_size()
    x, whole = torch.ones(2), torch.ones(2 * size)
    dist.all_reduce(x)
    dist.all_reduce(x, async_op=True).wait()
    dist.reduce(x, 0)
    dist.broadcast(x, 0)
    dist.all_gather(list(whole.chunk(size)), x)
    dist.all_gather_single(whole, x)
    dist.reduce_scatter_single(x, whole)
    dist.gather(x, None if rank else list(whole.chunk(size)))
    dist.scatter(x, None if rank else list(whole.chunk(size)))
    dist.all_to_all_single(whole, whole.clone())
    dist.send(x, 0) if rank else dist.recv(x, 1)
    dist.barrier()
    return calls.functional.all_reduce(x, "sum", dist.group.WORLD).tolist()


def counted():
    with CommDebugMode() as mode:
        result = one_of_each()
    return {"result": result} | {str(op): n for op, n in mode.get_comm_counts().items()}


async def test_comm_debug_mode_counts_what_it_does_under_gloo(on_both):
    ours, theirs = await on_both(2, counted)
    assert ours == theirs
    assert ours[0]["c10d.allreduce_"] == 2


def profiled():
    with torch.profiler.profile() as profile:
        one_of_each()
    names = [event.name for event in profile.events() if event.name.startswith("nuvec:")]
    return collections.Counter(name.removeprefix("nuvec:") for name in names)


async def test_the_profiler_sees_each_call_once(start):
    once = ["reduce", "broadcast", "reduce_scatter", "gather", "scatter", "all_to_all", "barrier"]
    both = {"all_reduce": 3, "all_gather": 2, **dict.fromkeys(once, 1)}
    assert await (await start(2)).run(profiled) == [both | {"recv": 1}, both | {"send": 1}]


def some_cases(mode):
    # The rest differ from these only in dtypes and reductions.
    cases = {name: case for name, case in calls.CASES.items() if " " not in name}
    with mode():
        return {name: repr(result) for name, result in calls.run(cases).items()}


def differences(actual, expected):
    pairs = zip(actual, expected, strict=True)
    return "\n".join(f"{n}: {a[n]} != {e[n]}" for a, e in pairs for n in e if a[n] != e[n])


async def test_results_are_the_same_while_a_tool_watches(start):
    expected = await (await start(2)).run(some_cases, warnings.catch_warnings)
    for tool in (CommDebugMode, torch.profiler.profile):
        assert not differences(await (await start(2)).run(some_cases, tool), expected)


def with_fake_tensors():
    with FakeTensorMode(), CommDebugMode() as mode:
        dist.all_reduce(x := torch.ones(2))
        dist.all_gather_single(torch.empty(4), x, async_op=True).wait()
    assert mode.get_total_counts() == 2


async def test_calls_on_fake_tensors_send_nothing(start):
    job = await start(2)
    await job[0].run(with_fake_tensors)
    assert await job.run(ranks.sum_ranks) == [1, 1]


def traced():
    with pytest.raises(NotImplementedError, match="Use the functional collectives"):
        make_fx(lambda x: dist.all_reduce(x))(torch.ones(1))
    graph = make_fx(lambda x: calls.functional.all_reduce(x, "sum", dist.group.WORLD) + 0)
    return graph(torch.ones(1))(torch.full((1,), 3.0)).item()


async def test_a_traced_graph_never_leaves_a_call_out(start):
    assert await (await start(2)).run(traced) == [6, 6]


def through_c10ds_operators():
    """Inductor emits the first, and C++ can reach it only through a real backend."""
    rank, world = dist.get_rank(), dist.group.WORLD
    x, whole = torch.full((1,), rank + 1.0), torch.zeros(2)
    functional = torch.ops._c10d_functional
    functional.wait_tensor(functional.all_gather_into_tensor_out(x, 2, world.group_name, out=whole))
    torch.ops.c10d.broadcast_([y := x.clone()], world.boxed(), 1, 0, False, -1)
    dist.gather_single(x, gathered := torch.zeros(2, 1) if rank else None, 1)
    return whole.tolist(), y.tolist(), rank and gathered.tolist()


def cases_in_a_shared_group():
    # Before 2.16, the `Work` that torch hands out there has only `wait` and `get_future`.
    lacking = ["polling", "future_after_the_end", "from_any_rank"] * (torch.__version__ < (2, 16))
    names = [n for n in calls.CASES if (" " not in n or "float32" in n) and n not in lacking]
    return {n: repr(r) for n, r in calls.run({n: calls.CASES[n] for n in names}).items()}


def in_debug_mode(method):
    from nuvec.torch.backend import _open

    dist.set_debug_level(dist.DebugLevel.DETAIL)
    ranks.init("cpu:nuvec,xpu:gloo,cuda:nuvec", method)
    assert (len(_open), ranks.sum_ranks()) == (1, 1)
    with pytest.raises(RuntimeError, match=r"Detected mismatch.*SequenceNumber=1"):
        ranks.sum_ranks(1 + dist.get_rank())


if ranks.HAS_BACKENDS:

    async def test_torchs_debug_mode_checks_a_shared_group(start, tmp_path):
        await (await start(2, formed=False)).run(in_debug_mode, f"file://{tmp_path}/s")

    async def test_c10ds_operators_reach_it(start):
        results = await (await start(2)).run(through_c10ds_operators)
        assert results == [([1, 2], [2], 0), ([1, 2], [2], [[1], [2]])]

    async def test_results_are_the_same_in_a_shared_group(start, tmp_path):
        job = await start(2)
        expected = await job.run(cases_in_a_shared_group)
        await job.run(ranks.destroy)
        await job.run(ranks.init, "cpu:nuvec,cuda:gloo", f"file://{tmp_path}/shared")
        assert not differences(await job.run(cases_in_a_shared_group), expected)
