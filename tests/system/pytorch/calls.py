"""Calls to make on both backends. Each takes its rank and the size, and returns what it got."""

import itertools
import warnings
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import init_device_mesh

OPS = ["SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"]
DTYPES = [
    "float32",
    "float64",
    "float16",
    "bfloat16",
    "int8",
    "uint8",
    "int32",
    "int64",
    "bool",
    "complex64",
]
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def values(rank, *shape, dtype=torch.float32):
    """Small whole numbers, so that the order of adding does not show."""
    count = torch.Size(shape).numel()
    return ((torch.arange(count) * (rank + 1) + rank) % 5).reshape(shape).to(dtype)


def strided(rank, *shape):
    return values(rank, *reversed(shape)).permute(*reversed(range(len(shape))))


def plain(result):
    if isinstance(result, torch.Tensor):
        if result.is_complex():  # gloo rounds a complex mean twice
            return torch.view_as_real(result).double().round(decimals=5).tolist()
        return str(result.dtype), result.tolist()
    return [plain(each) for each in result] if isinstance(result, list | tuple) else result


def run(cases=CASES):
    results = {}
    for name, function in cases.items():
        try:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                results[name] = plain(function(dist.get_rank(), dist.get_world_size()))
        except Exception as error:
            results[name] = error
    return results


def run_part(start, stop):
    return run(dict(itertools.islice(CASES.items(), start, stop)))


def programs():
    """All the cases, in parts that a loaded machine ends well within a rank's patience."""
    return [partial(run_part, start, start + 100) for start in range(0, len(CASES), 100)]


# Reductions


def all_reduce(op, dtype, rank, size):
    x = values(rank, 2, 3, dtype=dtype)
    dist.all_reduce(x, op)
    return x


def reduce(op, dtype, rank, size):
    x = values(rank, 2, 3, dtype=dtype)
    dist.reduce(x, size - 1, op)
    return x if rank == size - 1 else None


def reduce_scatter_single(op, dtype, rank, size):
    out = torch.zeros(2, 3, dtype=dtype)
    dist.reduce_scatter_single(out, values(rank, 2 * size, 3, dtype=dtype), op)
    return out


def reduce_scatter(op, dtype, rank, size):
    out = torch.zeros(3, dtype=dtype)
    dist.reduce_scatter(out, [values(rank + j, 3, dtype=dtype) for j in range(size)], op)
    return out


def all_reduce_coalesced(op, dtype, rank, size):
    tensors = [values(rank, 2, 3, dtype=dtype), values(rank + 1, 4, dtype=dtype)]
    dist.all_reduce_coalesced(tensors, op)
    return tensors


for call, op, name in itertools.product(
    (all_reduce, reduce, reduce_scatter_single, reduce_scatter, all_reduce_coalesced), OPS, DTYPES
):
    CASES[f"{call.__name__} {op} {name}"] = partial(
        call, getattr(ReduceOp, op), getattr(torch, name)
    )


# Every call, on each kind of tensor, at once and through a `Work`


def every_call(make, async_op, rank, size):
    root, results = size - 1, []

    def do(function, outputs, *args, **kwargs):
        work = function(*args, **kwargs, async_op=async_op)
        assert work.wait() if async_op else work is None
        results.append(outputs)

    def each(first=0):
        return [make(first + j) for j in range(size)]

    do(dist.broadcast, x := make(rank), x, root)
    do(dist.all_gather, outs := each(7), outs, make(rank))
    if not x.is_complex():
        do(dist.gather, outs := each(7) if rank == root else None, make(rank), outs, root)
    do(dist.scatter, x := make(7), x, each() if rank == root else None, root)
    if torch.__version__ >= (2, 13):  # Before that, gloo lacks it.
        do(dist.all_to_all, outs := each(7), outs, each(rank))
    if not x.is_complex():  # which gloo refuses
        do(dist.all_gather_coalesced, outs := [each(7) for _ in range(size)], outs, each(rank))
    do(dist.barrier, None)
    return results


KINDS = {
    **{
        name: partial(lambda d, r: values(r, 2, 3, dtype=d), getattr(torch, name))
        for name in DTYPES
    },
    "0-d": lambda rank: values(rank + 1),
    "empty": lambda rank: values(rank, 0, 3),
    "offset": lambda rank: values(rank, 9)[3:],
}
for (name, make), async_op in itertools.product(KINDS.items(), (False, True)):
    CASES[f"every call {name} {async_op=}"] = partial(every_call, make, async_op)


@case
def large_tensors(rank, size):
    x, out = values(rank, size * 300_000), torch.empty(size * 300_000)
    dist.all_reduce(x)
    dist.all_to_all_single(out, x + rank)
    dist.broadcast(out, 0)
    return float(x.double() @ out.double())


@case
def transposed_all_reduce(rank, size):
    dist.all_reduce(x := strided(rank, 2, 3))
    return x


@case
def transposed_broadcast(rank, size):
    x = strided(rank, 2, 3)
    dist.broadcast(x, 0, async_op=True).wait()
    return x


@case
def transposed_all_gather(rank, size):
    dist.all_gather(outs := [strided(0, 2, 3) for _ in range(size)], strided(rank, 2, 3))
    return outs


@case
def shapes_differ(rank, size):
    dist.all_reduce(x := values(rank, 2, 3) if rank else values(rank, 6))
    return x


@case
def parameter(rank, size):
    dist.all_reduce(x := torch.nn.Parameter(values(rank, 3)))
    dist.broadcast(x, 0)
    return x, x._version


@case
def inference_tensor(rank, size):
    with torch.inference_mode():
        x = strided(rank, 2, 3)
        dist.all_reduce(x, async_op=True).get_future().wait()
    return x


@case
def storage_stays_resizable(rank, size):
    dist.all_reduce(x := values(rank, 3))
    return x.untyped_storage().resize_(0).nbytes()


@case
def all_gather_single(rank, size):
    dist.all_gather_single(out := torch.zeros(2 * size, 3), values(rank, 2, 3))
    return out


@case
def all_gather_in_place(rank, size):
    out = values(rank, size * 4)
    dist.all_gather_single(out, out[4 * rank : 4 * rank + 4])
    return out


@case
def reduce_scatter_in_place(rank, size):
    x = values(rank, size * 4)
    dist.reduce_scatter_single(out := x[4 * rank : 4 * rank + 4], x)
    return out


@case
def reduce_scatter_uneven(rank, size):
    dist.reduce_scatter(out := torch.zeros(rank + 1), [values(rank, j + 1) for j in range(size)])
    return out


@case
def all_to_all_single_even(rank, size):
    dist.all_to_all_single(out := torch.zeros(2 * size, 3), values(rank, 2 * size, 3))
    return out


@case
def all_to_all_single_uneven(rank, size):
    sent, received = (
        [(rank + 2 * j) % 3 for j in range(size)],
        [(j + 2 * rank) % 3 for j in range(size)],
    )
    out = torch.zeros(sum(received), 2)
    dist.all_to_all_single(out, values(rank, sum(sent), 2), received, sent)
    return out


@case
def coalescing_manager(rank, size):
    sums, wholes = [values(rank, 2), values(rank, 3)], [torch.zeros(n * size) for n in (2, 3)]
    shares = [torch.zeros(2), torch.zeros(3)]
    with dist._coalescing_manager():
        for x in sums:
            dist.all_reduce(x)
    with dist._coalescing_manager(async_ops=True) as manager:
        for whole, x in zip(wholes, sums, strict=True):
            dist.all_gather_single(whole, x + rank)
    manager.wait()
    with dist._coalescing_manager():
        for share, whole in zip(shares, wholes, strict=True):
            dist.reduce_scatter_single(share, whole)
    return sums, wholes, shares


@case
def functional_collectives(rank, size):
    world, x = dist.group.WORLD, values(rank, 2 * size, 3)
    results = [
        functional.all_reduce(x, "max", world),
        functional.all_gather_tensor(x, 0, world),
        functional.reduce_scatter_tensor(x, "sum", 0, world),
        functional.all_to_all_single(x, None, None, world),
        functional.broadcast(x, 0, world),
        *functional.all_reduce_coalesced([x, x + 1], "sum", world),
        *functional.all_gather_into_tensor_coalesced([x, x + 1], world),
    ]
    dist.all_reduce(results[0])
    return [each + 0 for each in results]


@case
def waiting_by_the_tensor(rank, size):
    with functional.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(x := values(rank, 1 << 20), async_op=True)
        return functional.wait_tensor(x)[-3:].clone()


@case
def short_forms(rank, size):
    world, x, y = dist.group.WORLD, values(rank, 3), values(rank, 3)
    world.allreduce(x).wait()
    world.allreduce([x], ReduceOp.MAX).wait()
    world.broadcast(y, size - 1).wait()
    world.allgather(outs := [torch.zeros(3) for _ in range(size)], x + rank).wait()
    world.barrier().wait()
    return x, y, outs


# Work and futures


@case
def futures(rank, size):
    works = [dist.all_reduce(values(rank + i, 3), async_op=True) for i in range(20)]
    doubled = [work.get_future().then(lambda done: 2 * done.value()[0]) for work in works]
    return torch.futures.wait_all(doubled[::-1])


@case
def future_after_the_end(rank, size):
    work = dist.all_reduce(values(rank, 3), async_op=True)
    work.wait()
    return work.get_future().value(), work.result(), work.is_completed(), work.wait()


@case
def callback_waits_for_another_call(rank, size):
    def again(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()

    return dist.all_reduce(values(rank, 3), async_op=True).get_future().then(again).wait()


@case
def polling(rank, size):
    work = dist.all_reduce(x := values(rank, 3), async_op=True)
    while not work.is_completed():
        pass
    return x


@case
def barrier_ends_dropped_work(rank, size):
    dist.all_gather(outs := [torch.zeros(3) for _ in range(size)], values(rank, 3), async_op=True)
    dist.barrier()
    return [out.clone() for out in outs]


# Point to point


@case
def tags_in_any_order(rank, size):
    if size == 1:
        return None
    works = [dist.isend(values(rank + tag, 3), (rank + 1) % size, tag=tag) for tag in (0, 1, 2)]
    got = [torch.zeros(3) for _ in works]
    senders = [dist.recv(got[tag], (rank - 1) % size, tag=tag) for tag in (2, 0, 1)]
    return got, senders, [work.wait() for work in works]


@case
def from_any_rank(rank, size):
    if rank:
        return dist.send(values(rank, 3), 0, tag=5)
    got = [torch.zeros(3) for _ in range(1, size)]
    return sorted((dist.recv(x, tag=5), x.tolist()) for x in got)


@case
def shorter_message(rank, size):
    x = values(rank, 2 if rank else 4)
    if size > 1 and rank < 2:
        dist.send(x, 0) if rank else dist.recv(x, 1)
    return x


@case
def batch_isend_irecv(rank, size):
    got = [torch.zeros(3) for _ in range(size)]
    peers = [peer for peer in range(size) if peer != rank]
    batch = [dist.P2POp(dist.irecv, got[peer], peer) for peer in peers]
    batch += [dist.P2POp(dist.isend, values(rank + peer, 3), peer) for peer in peers]
    return [work.wait() for work in (dist.batch_isend_irecv(batch) if batch else [])], got


@case
def objects(rank, size):
    own, gathered, listed, scattered = {rank: "x" * rank}, [None] * size, [rank, {1}], [None]
    at_root = [None] * size if rank == 0 else None
    dist.all_gather_object(gathered, own)
    dist.broadcast_object_list(listed, size - 1)
    dist.gather_object(own, at_root)
    dist.scatter_object_list(scattered, at_root)
    message = [own]
    if size > 1 and rank < 2:
        dist.send_object_list(message, 0) if rank else dist.recv_object_list(message, 1)
    return gathered, listed, at_root, scattered, message


# Groups


@case
def new_groups(rank, size):
    results = []
    for members in ([0], [0, size - 1], range(size), range(size // 2, size)):
        group, x = dist.new_group(sorted(set(members))), values(rank, 3)
        if rank in members:
            dist.all_reduce(x, group=group)
            dist.broadcast(y := x + rank, members[-1], group)
            results.append((y, group.rank(), group.size(), group.group_name, group.group_desc))
            dist.destroy_process_group(group)
    return results


@case
def device_mesh(rank, size):
    shape = (2, size // 2) if size % 2 == 0 else (1, size)
    mesh, x = init_device_mesh("cpu", shape, mesh_dim_names=("a", "b")), values(rank, 3)
    dist.all_reduce(x, group=mesh.get_group("a"))
    dist.all_reduce(x, ReduceOp.MAX, mesh.get_group("b"))
    return x
