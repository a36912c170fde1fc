"""Runs in the Soft-RoCE guest: `python -m tests.system.rdma.guest HOLDING_LIBRARY`.

It prints a line of JSON per job, with what each rank came to. The guest's CPU is emulated and an
import takes many seconds, so all jobs share one guest and their ranks are forked from here.
"""

import asyncio
import itertools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time

import numpy as np

import nuvec
from nuvec.cli.doctor.self_test import operations

SIZES = [0, 4, 8 << 10, 64 << 10, (1 << 20) + 4]
_ports = itertools.count(20000)


def matrix(size, cables=1, ring=False):
    """Each cable's end has a device of its own, as on Thunderbolt."""
    names = (f"rxe{number}" for number in itertools.count())

    def cell(rank, peer):
        joined = peer != rank and (not ring or (peer - rank) % size in (1, size - 1))
        return [next(names) for _ in range(cables)] if joined else None

    return [[cell(rank, peer) for peer in range(size)] for rank in range(size)]


def shell(command):
    variables = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
    return subprocess.check_output(command.split(), env=variables, text=True)


def packets_sent(device):
    with open(f"/sys/class/infiniband/rxe{device}/ports/1/hw_counters/sent_pkts") as counter:
        return int(counter.read())


async def conform(group, report):
    await operations.check(group, SIZES)


async def sum_until_failure(group, report, counts, rounds=10_000):
    for report["right"] in range(rounds):
        count = counts[report["right"] % len(counts)]
        every = operations.inputs(group.size, count, np.dtype("float32"), report["right"])
        operations.expect("all_sum", await group.all_sum(every[group.rank]), every.sum(axis=0))
    report["right"] = rounds


async def lose_rank_2(group, report):
    await group.barrier()
    if group.rank == 2:
        asyncio.get_running_loop().call_later(0.5, os.kill, os.getpid(), signal.SIGKILL)
    await sum_until_failure(group, report, [300_000])


async def lock_step(group, report):
    await sum_until_failure(group, report, [100], rounds=20)


def under_loss(percent, counts):
    async def job(group, report):
        await group.barrier()
        if group.rank == 0:
            shell(f"tc qdisc replace dev roce0 root netem loss {percent}%")
        await sum_until_failure(group, report, counts)

    return job


def run_rank(variables, job, pipe):
    os.environ.update(variables)
    report = {"error": None}

    async def main():
        async with await nuvec.init_backend(strict=True) as group:
            report["backend"] = group.backend
            await job(group, report)

    try:
        asyncio.run(main())
    except Exception as error:
        ranks = getattr(error, "ranks", None)
        report.update(error=type(error).__name__, message=str(error), ranks=ranks)
    pipe.send(report)


def run(name, devices, job, library="", timeout=30):
    started, before = time.monotonic(), [packets_sent(device) for device in range(4)]
    context, ranks = multiprocessing.get_context("fork"), []
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(devices, file)
        file.flush()
        variables = {
            "MLX_IBV_DEVICES": file.name,
            "MLX_JACCL_COORDINATOR": f"127.0.0.1:{next(_ports)}",
            "NUVEC_DISTRIBUTED_TIMEOUT": str(timeout),
            "NUVEC_VERBS_LIBRARY": library,
        }
        for rank in range(len(devices)):
            ours, theirs = context.Pipe()
            arguments = ({**variables, "MLX_RANK": str(rank)}, job, theirs)
            process = context.Process(target=run_rank, args=arguments)
            process.start()
            theirs.close()
            ranks.append((process, ours))
        reports = [outcome(*each, deadline=started + 150) for each in ranks]
    packets = [packets_sent(device) - count for device, count in enumerate(before)]
    seconds = round(time.monotonic() - started, 1)
    result = {"job": name, "seconds": seconds, "packets": packets, "ranks": reports}
    print(json.dumps(result), flush=True)


def outcome(process, pipe, deadline):
    process.join(max(0, deadline - time.monotonic()))
    if process.exitcode is None:
        process.kill()
        return {"error": "hung"}
    return {"error": f"exit {process.exitcode}"} if process.exitcode else pipe.recv()


def main(holding):
    for size in 2, 3, 4:
        run(f"mesh of {size}", matrix(size), conform, holding)
    run("ring of 4", matrix(4, ring=True), conform, holding)
    run("two cables", matrix(2, cables=2), conform, holding)
    run("killed rank", matrix(3), lose_rank_2, holding)
    run("plain UC", matrix(2), lock_step, timeout=10)
    for name, percent, counts in (
        ("small", 1, [100]),
        ("medium", 0.3, [10_000]),
        ("mixed", 0.1, [100, 10_000, 60_000]),
    ):
        run(f"loss, {name}", matrix(2), under_loss(percent, counts), timeout=10)
        shell("tc qdisc replace dev roce0 root pfifo")


if __name__ == "__main__":
    main(sys.argv[1])
