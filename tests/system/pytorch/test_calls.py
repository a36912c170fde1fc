"""Every call gives what gloo gives for the same arguments."""

import re

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from tests.system.pytorch import calls, ranks, wrong_calls
from tests.system.pytorch.calls import values

ONLY_NUVEC_CAN = re.compile(r"reduce\w* (PRODUCT|MIN|MAX) complex64|\w+ AVG u?int\d+")


def kinds(results):
    return {name: type(r) if isinstance(r, Exception) else r for name, r in results.items()}


@pytest.mark.parametrize(("size", "engine"), [(2, "native"), (3, "stream"), (4, "native")])
async def test_results_are_gloos(size, engine, on_both):
    for ours, theirs in zip(*await on_both(size, *calls.programs(), engine=engine), strict=True):
        failed = {name: r for name, r in ours.items() if isinstance(r, Exception)}
        assert not {name: r for name, r in failed.items() if not re.search("[A-Z]{3}", name)}
        ours, theirs = kinds(ours), kinds(theirs)
        differ = [name for name in theirs if ours[name] != theirs[name]]
        assert not {n: (ours[n], theirs[n]) for n in differ if not ONLY_NUVEC_CAN.fullmatch(n)}


async def test_a_group_of_one_gives_gloos_results(on_both):
    (ours,), (theirs,) = await on_both(1, calls.run)
    # Alone, gloo skips some of its checks.
    valid = [name for name, result in theirs.items() if not isinstance(result, Exception)]
    valid = [name for name in valid if not re.search(r" (B\w+ .*(float|complex)|AVG)", name)]
    assert {name: ours[name] for name in valid} == {name: theirs[name] for name in valid}


async def test_a_wrong_call_raises_as_on_gloo_and_leaves_the_group_working(on_both, start):
    for ours, theirs in zip(*await on_both(3, wrong_calls.run), strict=True):
        for name in wrong_calls.WRONG:
            assert isinstance(theirs[name], Exception), name
            # Which of these two gloo raises for one mistake depends on torch's version.
            either = (RuntimeError, IndexError)
            expected = either if isinstance(theirs[name], either) else type(theirs[name])
            assert isinstance(ours[name], expected), name
    job = await start(2)
    await job[0].run(wrong_calls.run)
    assert await job.run(ranks.sum_ranks) == [1, 1]


def uneven_lists():
    rank, size = dist.get_rank(), dist.get_world_size()
    expected = [values(j, j) for j in range(size)]
    dist.all_gather(outs := [torch.zeros(j) for j in range(size)], expected[rank])
    assert calls.plain(outs) == calls.plain(expected)
    dist.gather(expected[rank], outs := [torch.zeros(j) for j in range(size)] if rank == 0 else [])
    assert rank or calls.plain(outs) == calls.plain(expected)
    dist.scatter(out := torch.zeros(rank), expected if rank == 0 else None)
    assert out.equal(expected[rank])
    outs = [torch.zeros(j + 2 * rank) for j in range(size)]
    dist.all_to_all(outs, [values(rank, rank + 2 * j) for j in range(size)])
    assert calls.plain(outs) == calls.plain([values(j, j + 2 * rank) for j in range(size)])


def tensors_with_gaps():
    rank, size = dist.get_rank(), dist.get_world_size()

    def spread(x):
        return torch.stack([x, torch.full_like(x, -1)], -1)[..., 0]

    def program(make):
        results = [make(values(rank + i, size * 2, 3)) for i in range(7)]
        x, share = make(values(rank, size * 2, 3)), make(values(rank, 2, 3))
        dist.all_reduce(results[0])
        dist.broadcast(results[1], 1)
        dist.reduce(results[2], 1)
        dist.all_gather_single(results[3], share)
        dist.all_to_all_single(results[4], x)
        dist.reduce_scatter_single(results[5][:2], x)
        sending = dist.isend(x, (rank + 1) % size)
        dist.recv(results[6], (rank - 1) % size)
        sending.wait()
        return results

    expected, gapped = calls.plain(program(torch.clone)), program(spread)
    assert calls.plain(gapped) == expected
    assert all((x._base[..., 1] == -1).all() for x in gapped)
    assert calls.plain(program(lambda x: x.t().contiguous().t())) == expected
    assert calls.plain(program(lambda x: (-x)._neg_view())) == expected


def expanded_tensors():
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.all_reduce(x := values(rank, 2).expand(3, 2))
    assert x.equal(sum(values(j, 2) for j in range(size)).expand(3, 2))
    dist.broadcast(x := values(rank, 2, 1).expand(2, 3), 1, async_op=True).wait()
    assert x.equal(values(1, 2, 1).expand(2, 3))


def means_of_integers():
    """NCCL's: the sum, divided and rounded toward zero."""
    rank, mean = dist.get_rank(), dist.ReduceOp.AVG
    for dtype, rows, expected in [
        (
            torch.int64,
            [[2**60 + 1, -3, 3], [2**60 + 1, -3, 3], [2**60 + 1, -2, 2]],
            [2**60 + 1, -2, 2],
        ),
        (torch.int8, [[-128, 1, 0], [0, 1, 0], [0, 1, -1]], [-42, 1, 0]),
        (torch.uint8, [[200, 1, 0], [50, 1, 0], [5, 0, 0]], [85, 0, 0]),
    ]:
        x = torch.tensor(rows[rank], dtype=dtype)
        dist.all_reduce(whole := x.clone(), mean)
        dist.all_reduce(gapped := torch.stack([x, x], 1)[:, 0], mean, async_op=True).wait()
        dist.all_reduce_coalesced(joined := [x.clone(), x.clone()], mean)
        assert [each.tolist() for each in (whole, gapped, *joined)] == [expected] * 4
        dist.reduce(at_root := x.clone(), 1, mean)
        assert at_root.tolist() == (expected if rank == 1 else rows[rank])
        dist.reduce_scatter_single(share := x.new_zeros(1), x, mean)
        dist.reduce_scatter(listed := x.new_zeros(1), list(x.split(1)), mean)
        assert share.item() == listed.item() == expected[rank]


@pytest.mark.parametrize(
    "program", [uneven_lists, tensors_with_gaps, expanded_tensors, means_of_integers]
)
async def test_it_takes_what_gloo_does_not(program, start):
    await (await start(3)).run(program)


def left_out():
    x, world = torch.ones(2), dist.group.WORLD
    attempts = {
        "sparse": lambda: dist.all_reduce(x.to_sparse()),
        "meta": lambda: dist.all_reduce(x.to("meta")),
        "PREMUL_SUM": lambda: dist.all_reduce(x, dist._make_nccl_premul_sum(2.0)),
        "DTensor": lambda: dist.all_reduce(DTensor.from_local(x, init_device_mesh("cpu", (1,)))),
        "2 tensors": lambda: world.allreduce([x, x]),
        "split_group": world.split_group,
        "_coalescing_manager": dist._coalescing_manager(device=x.device).__enter__,
    }
    (freed := torch.ones(2)).untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        dist.all_reduce(freed)
    for name, attempt in attempts.items():
        with pytest.raises(NotImplementedError, match=name):
            attempt()


async def test_what_is_left_out_raises_by_name(start):
    await (await start(1)).run(left_out)
