"""Times contenders in turns, so that whatever else the machine does falls on all of them alike."""

import contextlib
import dataclasses
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from nuvec.cli.arguments import format_size
from scripts.bench.case import Case
from scripts.bench.team import BenchmarkError, Team, formed_team
from scripts.bench.worker import Reply

_IDLE_CPU_LIMIT = 0.05  # of one core


@dataclass(frozen=True)
class Settings:
    contenders: frozenset[str]
    quick: bool
    rounds: int
    turn_seconds: float
    link_megabits: int
    ranks: tuple[int, ...] = (2, 4)
    forms: tuple[str, ...] = ()

    @contextlib.contextmanager
    def teams(self, names: Sequence[str], size: int) -> Iterator[list[Team]]:
        """Formed teams for those of `names` that take part in this run."""
        with contextlib.ExitStack() as stack:
            chosen = [name for name in names if name in self.contenders]
            yield [stack.enter_context(formed_team(name, size)) for name in chosen]


@dataclass(frozen=True)
class Result:
    contender: str
    ranks: int
    case: Case | None
    samples: int
    median_us: float
    # The spread: the lowest and highest of the rounds' own medians.
    low_us: float
    high_us: float
    p99_us: float
    max_us: float
    min_us: float
    extra: dict[str, float] = field(default_factory=dict)

    def plus(self, **extra: float) -> "Result":
        return dataclasses.replace(self, extra=self.extra | extra)


def summarise(team: Team, case: Case | None, rounds: list[list[float]]) -> Result:
    samples = np.concatenate(rounds) * 1e6
    medians = [float(np.median(seconds)) * 1e6 for seconds in rounds]
    median, *others = np.percentile(samples, [50, 99, 100, 0]).tolist()
    spread = min(medians), max(medians)
    return Result(team.name, team.size, case, len(samples), median, *spread, *others)


def run_checked(team: Team, case: Case, batches: int) -> list[Reply]:
    replies: list[Reply] = team.ask("run", case, batches)
    if wrong := sum(reply.wrong for reply in replies):
        raise BenchmarkError(f"{team.name} on {team.size} ranks got {wrong} elements wrong: {case}")
    return replies


def samples_of(case: Case, replies: list[Reply]) -> list[float]:
    if case.pacing == "ticker":  # Each rank has ticks of its own.
        return [sample for reply in replies for sample in reply.samples]
    return [max(times) for times in zip(*(reply.samples for reply in replies), strict=True)]


def interleave(settings: Settings, entries: Sequence[tuple[Team, Case]]) -> list[Result]:
    """One result per entry, in their order."""
    if not entries:
        return []
    show_progress(f"{format_size(entries[0][1].size)} on {entries[0][0].size} ranks")
    batches = [_warm_up(team, case, settings.turn_seconds) for team, case in entries]
    teams = list({id(team): team for team, _ in entries}.values())
    rounds: list[list[list[float]]] = [[] for _ in entries]
    order = np.random.default_rng(0)  # Nobody always follows the same contender.
    for _ in range(settings.rounds):
        for index in order.permutation(len(entries)):
            team, case = entries[index]
            rounds[index].append(samples_of(case, run_checked(team, case, batches[index])))
    _warn_unless_idle(teams)
    return [summarise(*entry, seconds) for entry, seconds in zip(entries, rounds, strict=True)]


def compare(settings: Settings, teams: Sequence[Team], cases: Sequence[Case]) -> list[Result]:
    """Interleaves every team on every case, then frees their arrays."""
    results = interleave(settings, [(team, case) for team in teams for case in cases])
    for team in teams:
        team.ask("release")
    return results


def _warm_up(team: Team, case: Case, turn_seconds: float) -> int:
    """Returns how many batches fill a turn."""
    run_checked(team, case, 1)
    start = time.perf_counter()
    run_checked(team, case, 1)
    return max(1, round(turn_seconds / (time.perf_counter() - start)))


def _warn_unless_idle(teams: list[Team]) -> None:
    """A contender that polls between its turns would slow the others down."""
    pause = 0.1
    before = [sum(team.ask("cpu_seconds")) for team in teams]
    time.sleep(pause)
    for team, earlier in zip(teams, before, strict=True):
        share = (sum(team.ask("cpu_seconds")) - earlier) / pause
        if share > _IDLE_CPU_LIMIT:
            print(f"warning: {team.name} used {share:.0%} of a core while idle", file=sys.stderr)


def show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\x1b[K{text}", end="\r", file=sys.stderr, flush=True)
