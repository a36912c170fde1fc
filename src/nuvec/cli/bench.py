"""Time an operation over a range of sizes, and check every result.

Run it on every rank of a job, or give -n to start that many ranks here. The columns are those of
nccl-tests: time is the median over calls of the slowest rank's, algbw is size over time, and busbw
is what each link carried. The exit status is 1 if any element was wrong.
"""

import argparse
import dataclasses
import json
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import uvloop

from nuvec import Backend, ConfigError, Group, Options, init_backend
from nuvec.arrays import dtypes
from nuvec.cli.arguments import UsageError, byte_sizes, format_size, positive_int
from nuvec.cli.local_job import emulated_jaccl_environments, ring_environments
from nuvec.cli.supervisor import rank_prefix, run_ranks
from nuvec.cli.timing import Row, barrier, measure
from nuvec.cli.workloads import WITH_OP, WORKLOADS
from nuvec.config import variables
from nuvec.engines import verbs

_TRANSPORTS = ("rdma", "shared_memory", "tcp")
_COLUMNS = "{:1}{:>12} {:>12} {:>12} {:>12} {:>8} {:>8} {:>7}"
_ERASE_LINE = "\x1b[K"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", "--ranks", type=positive_int, metavar="N", help="start N ranks on this machine")
    add(
        "--operation",
        choices=list(WORKLOADS),
        default="all_sum",
        metavar="NAME",
        help="one of %(choices)s (default: %(default)s)",
    )
    add(
        "--op",
        choices=list(dtypes.REDUCTIONS),
        metavar="NAME",
        help=f"for {', '.join(WITH_OP)}: one of %(choices)s (default: sum)",
    )
    add(
        "--dtype",
        choices=dtypes.ELEMENTS,
        default="float32",
        metavar="NAME",
        help="one of %(choices)s (default: %(default)s)",
    )
    add(
        "--sizes",
        type=byte_sizes,
        default="4K,64K,1M,16M,64M",
        metavar="LIST",
        help="in bytes (default: %(default)s)",
    )
    add("--iterations", type=positive_int, metavar="N", help="calls per size (default: 5 to 1000)")
    add("--backend", choices=[backend.value for backend in Backend], default="any")
    add("--engine", choices=["auto", "native", "stream"], help="default: as the environment says")
    add("--emulated", action="store_true", help="with -n: JACCL on the emulated RDMA device")
    add("--json", action="store_true", help="print one JSON object in place of the table")
    add("--progress", action="store_true", help="show progress even if stderr is not a terminal")


def run(args: argparse.Namespace) -> int:
    args.progress |= sys.stderr.isatty()
    if args.op and args.operation not in WITH_OP:
        raise UsageError(f"--op goes with --operation {', '.join(WITH_OP)}, not {args.operation}")
    try:
        dtypes.element_of(dtypes.named(args.dtype), dtypes.REDUCTIONS[args.op or "sum"])
    except TypeError as error:
        raise UsageError(str(error)) from None
    if args.emulated and (args.backend == "ring" or (args.ranks or 0) < 2):
        raise UsageError("--emulated is for JACCL, and needs -n with 2 ranks or more")
    if args.ranks and args.backend == "jaccl" and not args.emulated:
        raise UsageError(
            "no RDMA cable joins the ranks of one machine. Leave out -n and run this on each "
            "machine, or add --emulated."
        )
    if args.ranks:
        return _run_here(args)
    return uvloop.run(_run_as_rank(args))


def _run_here(args: argparse.Namespace) -> int:
    command = [sys.executable, "-m", "nuvec", "bench", f"--sizes={','.join(map(str, args.sizes))}"]
    for name in ("operation", "op", "dtype", "iterations", "backend", "engine", "json", "progress"):
        if value := getattr(args, name):
            command.append(f"--{name}" if value is True else f"--{name}={value}")
    describe_job = emulated_jaccl_environments if args.emulated else ring_environments
    with describe_job(args.ranks) as environments:
        return run_ranks(command, environments, lambda rank: rank_prefix(rank) if rank else "")


async def _run_as_rank(args: argparse.Namespace) -> int:
    options = Options(min_size=None, **({"engine": args.engine} if args.engine else {}))
    try:
        group = await init_backend(strict=True, backend=args.backend, options=options)
    except ConfigError as error:
        if variables.first_set("MLX_RANK", "JACCL_RANK", "NUVEC_DISTRIBUTED_RENDEZVOUS"):
            raise
        raise ConfigError(f"{error}\nTo time ranks on this machine alone, add -n 2.") from None
    async with group:
        if args.operation == "send_recv" and group.size == 1:
            raise UsageError("send_recv needs at least 2 ranks")
        setting = await _setting(group, args)
        rows = await _measure_sizes(group, args, setting)
        if group.rank == 0 and args.json:
            results = [dataclasses.asdict(row) for row in rows]
            print(json.dumps({**setting, "results": results}, indent=2))
        await barrier(group)  # Let rank 0 print before another's exit status stops the job.
    if wrong := sum(row.wrong for row in rows):
        raise UsageError(f"{wrong} elements were wrong", status=1)
    return 0


async def _measure_sizes(
    group: Group, args: argparse.Namespace, setting: dict[str, Any]
) -> list[Row]:
    prints_table = group.rank == 0 and not args.json
    shows_progress = group.rank == 0 and args.progress
    if prints_table:
        _print_heading(setting)
    dtype = dtypes.named(args.dtype)
    op = {"op": args.op} if args.op else {}
    rows = []
    for number, size in enumerate(args.sizes, start=1):
        label = f"{format_size(size)} ({number} of {len(args.sizes)})"
        workload = WORKLOADS[args.operation](group, max(1, size // dtype.itemsize), dtype, **op)
        progress = _progress_line(label) if shows_progress else lambda _: None
        rows.append(await measure(group, workload, args.iterations, progress))
        if shows_progress:
            print(_ERASE_LINE, end="\r", file=sys.stderr, flush=True)
        if prints_table:
            _print_row(rows[-1])
    return rows


async def _setting(group: Group, args: argparse.Namespace) -> dict[str, Any]:
    return {
        "operation": args.operation,
        **({"op": args.op or "sum"} if args.operation in WITH_OP else {}),
        "dtype": args.dtype,
        "ranks": group.size,
        "backend": group.backend.value,
        "engine": group.engine,
        "transports": await _transports(group),
        "emulated": group.backend is Backend.JACCL and verbs.is_emulated(),
    }


async def _transports(group: Group) -> list[str]:
    """Those that any rank's links use. It makes only a call that MLX's wire can carry too."""
    mine = group.stats()["transports"].values()
    uses = await group.all_sum(np.array([name in mine for name in _TRANSPORTS], np.int32))
    return [name for name, count in zip(_TRANSPORTS, uses, strict=True) if count]


def _print_heading(setting: dict[str, Any]) -> None:
    title = "# {operation} of {dtype}; ranks: {ranks}, backend: {backend}, engine: {engine}"
    title += f", transports: {' and '.join(setting['transports']) or 'none'}"
    print(title.format_map(setting) + (f", op: {setting['op']}" if "op" in setting else ""))
    if setting["emulated"]:
        print("# The RDMA device is emulated: these figures say nothing about real hardware.")
    print(_COLUMNS.format("#", "size", "count", "time", "p99", "algbw", "busbw", "#wrong"))
    print(
        _COLUMNS.format("#", "(B)", "(elements)", "(us)", "(us)", "(GB/s)", "(GB/s)", "").rstrip()
    )


def _print_row(row: Row) -> None:
    times = (f"{row.time_us:.1f}", f"{row.p99_us:.1f}")
    rates = (f"{row.algbw_gb_s:.3f}", f"{row.busbw_gb_s:.3f}")
    print(_COLUMNS.format("", row.size_bytes, row.count, *times, *rates, row.wrong), flush=True)


def _progress_line(label: str) -> Callable[[float], None]:
    def show(fraction: float) -> None:
        print(f"{_ERASE_LINE}{label}: {fraction:.0%}", end="\r", file=sys.stderr, flush=True)

    return show
