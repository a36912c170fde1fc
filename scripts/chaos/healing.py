"""One job with `min_size`: ranks are lost, the rest must go on, and then take them back."""

import asyncio
import contextlib
import random
import signal
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

import numpy as np

import nuvec
from nuvec.api.internal import members
from nuvec.engines.emulator import Cluster
from scripts.chaos.tally import Tally
from scripts.chaos.workload import Player, Report
from tests.support.processes import PATIENCE, Hung, Job, Nursery, set_variables

_TELL = signal.SIGUSR2  # makes a rank print its state
_FORM_TIMEOUT = 2 * PATIENCE  # so that waiting for a lost rank counts as a hang


@dataclass(frozen=True)
class Formed:
    """A rank has summed in a new group."""

    epoch: int
    members: tuple[int, ...]
    asked_at: float
    summed_at: float
    report: Report  # of its time in the group before


async def keep_working(seed: str) -> AsyncIterator[Formed]:
    """What each rank runs. Every epoch has other calls, so an old frame would show."""
    report, asked_at = Report(), time.monotonic()
    latest: list[object] = []
    asyncio.get_running_loop().add_signal_handler(_TELL, _tell_state, latest)
    while True:
        group = await nuvec.init_backend(strict=True)
        try:
            total = await group.all_sum(np.array([1 << group.members[group.rank], group.epoch]))
            if list(total) != [sum(1 << rank for rank in group.members), group.epoch * group.size]:
                report.wrong.append(f"ranks {group.members} of epoch {group.epoch} got {total}")
            yield Formed(group.epoch, group.members, asked_at, time.monotonic(), report)
            player = Player(random.Random(f"{seed}/{group.epoch}").getrandbits(48), group.rank)
            report = player.report
            while True:
                await player.step(group)
                asked_at = time.monotonic()
                if await group.regroup() is not group:
                    break
        except (nuvec.PeerLostError, nuvec.NoRouteError) as error:
            latest[:] = [group, error]
            try:
                async with asyncio.timeout(PATIENCE / 3):
                    await group.wait_failed()
            except TimeoutError:  # A starved rank's dial can run out, which fails no group.
                report.raised = error
                await group.aclose()
            asked_at = time.monotonic()


def _tell_state(latest: list[object]) -> None:
    print(f"last error: {latest}", flush=True)
    for member in members:
        print(member, flush=True)


async def run_job(nursery: Nursery, seed: str, faults: int, timeout: float, tally: Tally) -> None:
    draw = random.Random(seed)
    size, way = draw.randint(3, 6), draw.choice(["hostfile", "rendezvous", "mesh"])
    engines = [
        draw.choice(["native", "native" if way == "mesh" else "stream"]) for _ in range(size)
    ]
    settings = {"timeout": timeout, "form_timeout": _FORM_TIMEOUT, "min_size": 2}
    here = where = f"job {seed} (healing; {way}; {' '.join(engines)})"
    async with contextlib.AsyncExitStack() as stack:
        job = await stack.enter_async_context(
            Job(nursery, engines, wires=draw.randint(1, 2), **settings)
        )
        cluster = stack.enter_context(Cluster(size)) if way == "mesh" else None
        ranks = _Ranks(job, seed, way, cluster, tally)
        try:
            await ranks.start(range(size))
            await ranks.formed(range(size), where)
            for number in range(faults):
                lost = draw.sample(range(size), draw.randint(1, (size - 1) // 2))
                kinds = [draw.choice(["kill", "kill", "stop"]) for _ in lost]
                here = f"{where}, round {number}, {' and '.join(kinds)} at ranks {lost}"
                await _round(ranks, draw, dict(zip(lost, kinds, strict=True)), timeout, here)
        except Exception as error:
            notes = "".join(getattr(error, "__notes__", ()))
            problem = "hang" if isinstance(error, Hung) else "crash"
            job.signal(_TELL)
            await asyncio.sleep(1)  # for them to write
            notes += "".join(f"rank {rank}: {each.output}\n" for rank, each in enumerate(job))
            tally.add_problem(problem, f"{here}: {type(error).__name__}: {error}\n{notes}")


async def _round(
    ranks: "_Ranks", draw: random.Random, lost: dict[int, str], timeout: float, here: str
) -> None:
    job = ranks.job
    pause = draw.uniform(0, 0.2)
    for rank, kind in lost.items():
        await asyncio.sleep(pause)
        job[rank].signal(signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
        # The next goes at about the time when the rest are forming.
        pause = draw.uniform(0, 0.4) + (0.8 * timeout if kind == "stop" else 0)
    formed = await ranks.formed([rank for rank in range(len(job)) if rank not in lost], here)
    seconds = max(each.summed_at for each in formed) - max(each.asked_at for each in formed)
    await asyncio.sleep(draw.uniform(0, 0.1))
    killed = [rank for rank, kind in lost.items() if kind == "kill"]
    for rank in killed:
        await job.restart(rank)
    await ranks.start(killed)
    job.signal(signal.SIGCONT)
    returned_at = time.monotonic()
    formed = await ranks.formed(range(len(job)), here)
    ranks.tally.add_fault("shrink" if len(lost) == 1 else "shrink by two", seconds, here)
    ranks.tally.add_return(max(each.summed_at for each in formed) - returned_at)


@dataclass
class _Ranks:
    job: Job
    seed: str
    way: str
    cluster: Cluster | None
    tally: Tally
    epoch: int = -1

    async def start(self, ranks: Sequence[int]) -> None:
        for rank in ranks:
            root = str(self.job.hosts[0][0])
            if self.cluster:
                variables = self.cluster.environment(rank, root)
            else:
                size = str(len(self.job))
                variables = {
                    "NUVEC_DISTRIBUTED_RENDEZVOUS": root,
                    "RANK": str(rank),
                    "WORLD_SIZE": size,
                }
            if self.way != "hostfile":
                await self.job[rank].run(set_variables, {"MLX_HOSTFILE": None, **variables})
        for rank in ranks:
            self.job[rank].start(keep_working, self.seed)

    async def formed(self, members: Sequence[int], here: str) -> list[Formed]:
        """Wait until just these ranks have summed in one new group."""
        latest: dict[int, Formed] = {}
        epoch, deadline = self.epoch + 1, time.monotonic() + PATIENCE
        while behind := [r for r in members if r not in latest or latest[r].epoch < epoch]:
            if time.monotonic() > deadline:
                raise Hung(f"groups keep forming, but not that of ranks {members}")
            formed = latest[behind[0]] = await self.job[behind[0]].reply()
            epoch = max(epoch, formed.epoch + (formed.members != tuple(members)))
            self.tally.checked += formed.report.checked
            self.tally.cancelled += formed.report.cancelled
            if error := formed.report.raised:
                self.tally.add_problem("false alarm", f"{here}: rank {behind[0]}: {error!r}")
            for wrong in formed.report.wrong:
                self.tally.add_problem("wrong result", f"{here}: rank {behind[0]}: {wrong}")
        if output := "".join(process.output for process in self.job):
            raise AssertionError(f"a rank printed\n{output}")
        self.epoch = epoch
        return list(latest.values())
