"""What tracing costs a 4 KiB `all_sum`. On Linux: `nuvec launch -n 2 scripts/trace_cost.py`.

Each rank is in three groups, of which one is traced, and they take short turns. A ratio is the
median over rounds; that of the two plain groups shows the noise. The writer runs at any time, so
its CPU time is added to the traced group's, as if it could not run beside the caller.
"""

import asyncio
import os
import statistics
import tempfile
import threading
import time

import numpy as np

import nuvec
from nuvec.cli.local_job import LOOPBACK, reserved_ports
from nuvec.config.options import TRACE

ROUNDS, CALLS = 300, 1000


async def another(group: nuvec.Group) -> nuvec.Group:
    with reserved_ports(1) as (port,):
        hosts = await group.all_gather_object([f"{LOOPBACK}:{port}"])
        return await nuvec.init_with(hosts, group.rank, nuvec.Options.from_env())


async def turn(group: nuvec.Group) -> float:
    """The mean call. Calls are written out in batches, which a median would miss."""
    x, start = np.ones(1024, np.float32), time.perf_counter()
    for _ in range(CALLS):
        await group.all_sum(x)
    group.stats()  # ends the last batch
    return (time.perf_counter() - start) / CALLS


async def main(folder: str) -> None:
    first = await nuvec.init_backend(strict=True)
    groups = [await another(first), await another(first)]
    os.environ[TRACE] = folder
    groups.append(await another(first))
    times: list[list[float]] = [[], [], []]
    for number in range(ROUNDS):
        for index in np.roll(range(3), number):
            times[index].append(await turn(groups[index]))
    await asyncio.sleep(1)  # for the writer to catch up
    (thread,) = [each for each in threading.enumerate() if each.name == "nuvec-trace"]
    writer = time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) / (ROUNDS * CALLS)
    plain, control, traced = np.array(times)
    print(
        f"untraced {statistics.median(plain) * 1e6:.1f} µs,",
        f"again {statistics.median(control / plain):.3f},",
        f"traced {statistics.median(traced / plain):.3f},",
        f"with the writer {statistics.median((traced + writer) / plain):.3f}",
    )
    for group in groups:
        await group.aclose()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(scratch))
