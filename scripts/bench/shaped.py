"""Four ranks in network namespaces, joined in a ring by links of a fixed rate. Needs root."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Sequence

from scripts.bench.case import MIB, Case
from scripts.bench.rounds import Result, Settings, run_checked, samples_of, show_progress, summarise
from scripts.bench.team import BenchmarkError, Placement, Team, formed_team
from tests.support.namespaces import PORT, Machines

RANKS = 4
# The usual default of Linux and macOS. BBR all but stops each connection for 0.2 s in every 10.
_CONGESTION_CONTROL = "cubic"


def shaped(settings: Settings) -> Iterator[Result]:
    """A large all_sum on shaped links (needs root), and each direction's share of its rate."""
    case = Case((16 if settings.quick else 64) * MIB)
    names = [name for name in ("native", "stream", "mlx") if name in settings.contenders]
    for wires in (1, 2):
        show_progress(f"wires: {wires}")
        with contextlib.ExitStack() as stack:
            namespaces = stack.enter_context(shaped_ring([settings.link_megabits] * wires)).names
            teams = [
                stack.enter_context(
                    formed_team(name, RANKS, placement(namespaces, range(wires), port))
                )
                for port, name in enumerate(names, PORT)
            ]
            for result in _take_turns(settings, teams, case, namespaces):
                yield result.plus(wires=wires, link_megabits=settings.link_megabits)


def _take_turns(
    settings: Settings, teams: list[Team], case: Case, namespaces: list[str]
) -> Iterator[Result]:
    rounds: dict[str, list[list[float]]] = {team.name: [] for team in teams}
    carried = {team.name: dict.fromkeys(_bytes_carried(namespaces), 0) for team in teams}
    for team in teams:
        run_checked(team, case, 1)  # lets TCP find the rate
    for _ in range(settings.rounds):
        for team in teams:
            before = _bytes_carried(namespaces)
            rounds[team.name].append(samples_of(case, run_checked(team, case, 1)))
            for end, count in _bytes_carried(namespaces).items():
                carried[team.name][end] += count - before[end]
    for team in teams:
        capacity = sum(map(sum, rounds[team.name])) * settings.link_megabits * 1e6 / 8
        used = {end: count / capacity for end, count in carried[team.name].items()}
        result = summarise(team, case, rounds[team.name])
        yield result.plus(least_used=min(used.values()), most_used=max(used.values()), **used)


@contextlib.contextmanager
def shaped_ring(rates: Sequence[int], ranks: int = RANKS) -> Iterator[Machines]:
    """Each link has a wire for each rate, in Mbit/s."""
    if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("tc")):
        raise BenchmarkError("shaped links need Linux, root, and iproute2's ip and tc")
    with contextlib.closing(Machines()) as machines:
        machines.ring(ranks, len(rates))
        for link, (wire, megabits) in itertools.product(range(ranks), enumerate(rates)):
            machines.shape(link, wire, megabits)
            for end, side in ((link, "next"), ((link + 1) % ranks, "previous")):
                route = f"10.{wire}.{link}.0/24 dev {side}{wire} congctl {_CONGESTION_CONTROL}"
                machines.ip(end, f"route replace {route}")
        yield machines


def placement(namespaces: list[str], wires: Iterable[int], port: int) -> Placement:
    """A rank listens on the wires that come from the rank before it. A pair has only link 0."""
    ranks = len(namespaces)
    ends = ["0.1", "0.2"] if ranks == 2 else [f"{(rank - 1) % ranks}.2" for rank in range(ranks)]
    return Placement(
        [[[f"10.{w}.{end}:{port}" for w in wires] for end in ends]] * ranks, namespaces
    )


def _bytes_carried(namespaces: list[str]) -> dict[str, int]:
    """What each end has sent, with the packet headers, which count against the rate too."""
    return {
        f"rank{rank}.{qdisc['dev']}": qdisc["bytes"]
        for rank, namespace in enumerate(namespaces)
        for qdisc in json.loads(_run(f"tc -n {namespace} -json -statistics qdisc show"))
        if qdisc["kind"] == "tbf"
    }


def _run(command: str) -> str:
    done = subprocess.run(command.split(), capture_output=True, text=True)
    if done.returncode:
        raise BenchmarkError(f"`{command}` failed: {done.stderr.strip()}")
    return done.stdout
