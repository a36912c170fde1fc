"""One job: its ranks form a group and work, a fault strikes, all must notice, and so on."""

import asyncio
import contextlib
import random
import re
import signal
import time
from dataclasses import dataclass

import nuvec
from nuvec.protocol.failure import causes
from scripts.chaos.tally import Tally
from scripts.chaos.workload import LEAVE, Report, play, retire
from tests.support.cuts import Detour
from tests.support.processes import Hung, Job, Nursery, hostfile_text

_KINDS = ("kill", "stop", "leave", "drop", "reset")
_WIRE_FAULTS = 8  # in a round that has any. They come first, and must harm nobody
_SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP, "leave": LEAVE}
_ENDLESS = 1 << 60


@dataclass(frozen=True)
class _Round:
    kind: str
    rank: int  # the victim, or the one whose link to the next is cut
    delay: float
    dozer: int | None  # a rank that is first suspended briefly, which must harm nobody
    seed: int
    steps: int  # after which the ranks sit idle
    detour: Detour | None
    wire_faults: int


async def run_job(
    nursery: Nursery, seed: str, faults: int, timeout: float, tally: Tally, only_wires: bool = False
) -> None:
    draw = random.Random(seed)
    size, wires = draw.randint(2, 6), draw.randint(1, 2)
    choice = draw.choice([["native"], ["stream"], ["native", "stream"], ["native", "stream"]])
    engines = [draw.choice(choice) for _ in range(size)]
    # More ranks than these cannot shake hands within a short timeout on a small machine.
    encrypt = size <= 4 and draw.random() < 0.4
    tcp = draw.sample(range(size), draw.choice([0, 0, 1, size]))  # ranks that share no memory
    where = f"job {seed} ({' '.join(engines)}; wires: {wires}; TCP: {tcp}{'; TLS' * encrypt})"
    async with contextlib.AsyncExitStack() as stack:
        job = await stack.enter_async_context(
            Job(nursery, engines, timeout=timeout, wires=wires, tcp=tcp, encrypt=encrypt)
        )
        rounds = [await _draw_round(draw, job, stack, only_wires) for _ in range(faults)]
        # A rank has all its rounds from the start, so it forms again without waiting for the rest.
        for rank in range(size):
            _enlist(job, rank, rounds)
        for number, round_ in enumerate(rounds):
            here = f"{where}, round {number}, {round_.kind} at rank {round_.rank}"
            try:
                struck_at, reports = await _strike(job, round_, timeout, tally)
            except Exception as error:
                problem = "hang" if isinstance(error, Hung) else "crash"
                notes = "".join(getattr(error, "__notes__", ()))
                tally.add_problem(problem, f"{here}: {type(error).__name__}: {error}\n{notes}")
                return
            if not _judge(round_, size, struck_at, reports, tally, here):
                return  # The ranks may be in different rounds by now.
            if output := "".join(process.output for process in job):
                tally.add_problem("crash", f"{here}: a rank printed\n{output}")
                return
            if round_.kind == "kill":
                await job.restart(round_.rank)
                _enlist(job, round_.rank, rounds[number + 1 :])


async def _draw_round(
    draw: random.Random, job: Job, stack: contextlib.AsyncExitStack, only_wires: bool
) -> _Round:
    kind, rank = draw.choice(_KINDS[3:] if only_wires else _KINDS), draw.randrange(len(job))
    detour = None
    if kind in ("drop", "reset"):
        detour = await stack.enter_async_context(Detour(job.hosts, rank))
    steps = _ENDLESS if draw.random() < 0.85 else draw.randrange(10)
    dozer = draw.randrange(len(job)) if draw.random() < 0.2 else None
    delay, seed = draw.uniform(0, 0.3), draw.getrandbits(48)
    wire_faults = _WIRE_FAULTS if detour and (only_wires or draw.random() < 0.25) else 0
    return _Round(kind, rank, delay, dozer, seed, steps, detour, wire_faults)


def _enlist(job: Job, rank: int, rounds: list[_Round]) -> None:
    for round_ in rounds:
        hosts = hostfile_text(round_.detour.hosts[rank] if round_.detour else job.hosts)
        one_leaves = round_.kind == "leave"
        job[rank].start(play, round_.seed, round_.steps, one_leaves, job.hostfile(rank), hosts)
    job[rank].start(retire)


async def _harry(detour: Detour, wires: int, round_: _Round, tally: Tally) -> None:
    """Strike one wire again and again. One with no other beside it can only be reset or slowed."""
    draw = random.Random(round_.seed)
    wire = draw.randrange(wires)
    for _ in range(round_.wire_faults):
        kind = draw.choice(["reset", "flapping", "slow", *["dropping", "refusing"] * (wires - 1)])
        if kind == "slow":
            detour.slow(draw.uniform(1e6, 1e7), draw.randrange(wires))
        elif kind == "dropping":
            detour.silence(wire)
        else:
            for _ in range(3 if kind == "flapping" else 1):
                detour.reset(wire, for_good=kind == "refusing")
                await asyncio.sleep(draw.uniform(0, 0.05))
        await asyncio.sleep(draw.uniform(0, 1.5 if kind == "dropping" else 0.4))
        detour.mend()
        await asyncio.sleep(draw.uniform(0.1, 0.3))
        tally.wire_faults[kind] += 1


async def _strike(
    job: Job, round_: _Round, timeout: float, tally: Tally
) -> tuple[float, dict[int, Report]]:
    await job.replies()
    if round_.dozer is not None:
        job[round_.dozer].signal(signal.SIGSTOP)
        await asyncio.sleep(timeout / 5)
        job[round_.dozer].signal(signal.SIGCONT)
    await asyncio.sleep(round_.delay)
    if round_.detour:
        await _harry(round_.detour, len(job.hosts[0]), round_, tally)
    victim, struck_at = job[round_.rank], time.monotonic()
    if round_.detour and round_.kind == "drop":
        round_.detour.silence()
    elif round_.detour:
        round_.detour.reset(for_good=True)
    else:
        victim.signal(_SIGNALS[round_.kind])
    witnesses = [rank for rank in range(len(job)) if round_.detour or rank != round_.rank]
    reports = {rank: await job[rank].reply() for rank in witnesses}
    if round_.kind in ("stop", "leave"):
        victim.signal(signal.SIGCONT)
        reports[round_.rank] = await victim.reply()
    if round_.detour:
        await round_.detour.aclose()
    return struck_at, reports


def _judge(
    round_: _Round,
    size: int,
    struck_at: float,
    reports: dict[int, Report],
    tally: Tally,
    here: str,
) -> bool:
    """Returns whether the group lasted until the fault."""
    slowest, lasted = 0.0, True
    for rank, report in reports.items():
        tally.checked += report.checked
        tally.cancelled += report.cancelled
        for wrong in report.wrong:
            tally.add_problem("wrong result", f"{here}: rank {rank}: {wrong}")
        if (report.raised_at or report.ended_at) < struck_at:
            lasted = False
            error = report.raised or report.verdict
            tally.add_problem("false alarm", f"{here}: rank {rank}: {error!r}")
            continue
        for error, part in (report.verdict, None), (report.raised, report.part):
            if error and not _is_fair(error, part, round_, rank, size):
                tally.add_problem("wrong blame", f"{here}: rank {rank}: {error!r}")
                break
        if round_.detour or rank != round_.rank:
            slowest = max(slowest, report.ended_at - struck_at)
    tally.add_fault(round_.kind, slowest, here, may_resume=bool(round_.wire_faults))
    return lasted


def _is_fair(
    error: nuvec.NuvecError, part: list[int] | None, round_: _Round, rank: int, size: int
) -> bool:
    """`part` has the ranks of the split group that the error came from, if it did."""
    if round_.kind == "leave" and rank == round_.rank:
        return isinstance(error, nuvec.GroupClosedError)
    if round_.kind == "leave" and isinstance(error, nuvec.AbortedError):
        # A rank that heard the goodbye first gave up its block, and that news may overtake it.
        return bool(re.search(rf"PeerLostError: rank {round_.rank} \(.*?\) has left", str(error)))
    if not isinstance(error, nuvec.PeerLostError):
        return False
    blamed = error.ranks
    if part and causes.INHERITED not in str(error):
        blamed = tuple(part[each] for each in blamed)
    if round_.detour:
        # With no third rank to ask, a relay that is cut looks just like a peer that is.
        return blamed == ((1 - rank,) if size == 2 else round_.detour.ends)
    return blamed == (round_.rank,)
