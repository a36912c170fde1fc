"""Times `dist.all_reduce` and a DDP step on nuvec and on gloo, on 2 ranks over loopback TCP.

Both groups live in the same processes and take turns, so a change in the machine's load hits both.
A figure is the median over the rounds of the slower rank's mean. A missed target is only reported.

With `--device`, both ranks' tensors are on one GPU, and nuvec's time for the host is shown too.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.nn.parallel import DistributedDataParallel

from scripts.bench.contenders import OVER_TCP

RANKS = 2
KIB, MIB = 1 << 10, 1 << 20
# The most of gloo's time that each size may take.
TARGETS = {4: 0.3, 4 * KIB: 0.3, 64 * KIB: 0.3, MIB: 0.5, 4 * MIB: 1, 16 * MIB: 1, 64 * MIB: 1}
DEVICE_TARGETS = {16 * KIB: 0.6, MIB: 0.6, 16 * MIB: 0.8, 256 * MIB: 0.8}
SHARED_TARGETS = {MIB: 0.5, 16 * MIB: 0.5, 256 * MIB: 0.5}
OVER_HOST_TARGET = 1.1  # from 16 MiB
WIDTH, LAYERS, BATCH = 1024, 8, 32

Step = Callable[[], object]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=0.2, help="of one backend's turn")
    parser.add_argument("--device", choices=["cpu", "cuda", "mps"], default="cpu")
    parser.add_argument("--shared-memory", action="store_true", help="for nuvec, in place of TCP")
    args = parser.parse_args()
    for name in [name for name in os.environ if name.startswith(("NUVEC_", "MLX_", "JACCL_"))]:
        del os.environ[name]
    os.environ["NUVEC_DISTRIBUTED_KEY"] = os.urandom(16).hex()
    os.environ.update({} if args.shared_memory else OVER_TCP)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (f"file://{folder}/store", args), RANKS)


def _rank(rank: int, method: str, args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    os.environ["NUVEC_DISTRIBUTED_PIECES"] = "0"  # as on a machine with no GPU
    dist.init_process_group("nuvec", method, rank=rank, world_size=RANKS)
    del os.environ["NUVEC_DISTRIBUTED_PIECES"]
    on_host, device = dist.group.WORLD, args.device
    groups = [dist.new_group(backend="nuvec"), dist.new_group(backend="gloo")]
    targets = TARGETS if device == "cpu" else DEVICE_TARGETS

    def report(label: str, steps: list[Step], target: float | None = None) -> None:
        ours, theirs = _compare(steps, args.rounds, args.seconds)
        row = f"{label:<24}{ours * 1e6:>12,.1f}{theirs * 1e6:>12,.1f}{ours / theirs:>8.2f}"
        if target:
            row += f"{target:>8.1f}  {'met' if ours <= target * theirs else 'MISSED'}"
        if rank == 0:
            print(row, flush=True)

    if rank == 0:
        print(f"{'float32':<24}{'nuvec µs':>12}{'gloo µs':>12}{'ratio':>8}{'target':>8}")
    for size, target in (SHARED_TARGETS if args.shared_memory else targets).items():
        x = torch.empty(size // 4, device=device)
        steps = [_sum_step(x, group) for group in groups]
        for group, step in zip(groups, steps, strict=True):
            x.fill_(rank + 1)
            step()
            assert x.eq(3).all(), f"{group.name()} gave a wrong sum"
        x.zero_()
        report(f"all_reduce {_shown(size)}", steps, target)
        if device != "cpu" and size >= 16 * MIB:
            report("  nuvec on the host", [steps[0], _sum_step(x.cpu(), on_host)], OVER_HOST_TARGET)
    if device != "mps":  # which gloo does not take
        label = f"DDP step, {_shown(4 * LAYERS * WIDTH**2)}"
        report(label, [_ddp_step(group, device) for group in groups])
    dist.destroy_process_group()


def _sum_step(x: torch.Tensor, group: Any) -> Step:
    def by_hand() -> None:
        dist.all_reduce(copy := x.cpu(), group=group)
        x.copy_(copy)

    return (
        by_hand if x.is_mps and group.name() == "gloo" else partial(dist.all_reduce, x, group=group)
    )


def _ddp_step(group: Any, device: str) -> Step:
    torch.manual_seed(0)
    layers = [torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)]
    model = DistributedDataParallel(torch.nn.Sequential(*layers).to(device), process_group=group)
    optimizer, x = torch.optim.SGD(model.parameters(), 1e-3), torch.randn(BATCH, WIDTH).to(device)

    def step() -> None:
        optimizer.zero_grad(set_to_none=False)
        model(x).square().mean().backward()
        optimizer.step()

    return step


def _compare(steps: list[Step], rounds: int, seconds: float) -> list[float]:
    for step in steps:
        _mean_seconds(step, 3)
    counts = [max(2, round(seconds / _mean_seconds(step, 3))) for step in steps]
    times = [list(map(_mean_seconds, steps, counts)) for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def _mean_seconds(step: Step, count: int) -> float:
    """The same on every rank."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(count):
        step()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # gloo returns with its last copy under way.
    mean = torch.tensor((time.perf_counter() - start) / count)
    dist.all_reduce(mean, dist.ReduceOp.MAX)
    return float(mean)


def _shown(size: int) -> str:
    return (
        f"{size // MIB} MiB"
        if size >= MIB
        else f"{size // KIB} KiB"
        if size >= KIB
        else f"{size} B"
    )


if __name__ == "__main__":
    main()
