"""A run as Markdown tables and as JSON."""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nuvec.cli.arguments import format_size
from scripts.bench.case import Case
from scripts.bench.rounds import Result, Settings
from scripts.bench.suites import SUITES
from scripts.bench.targets import Target


def describe_run(settings: Settings) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in ("nuvec", "numpy", "uvloop", "mlx", "torch", "mpich", "mpi4py"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "cpu": _cpu_name(),
        "cores": os.cpu_count(),
        "system": f"{platform.system()} {platform.release()}",
        "load_at_start": round(os.getloadavg()[0], 2),
        "versions": versions,
        "quick": settings.quick,
        "rounds": settings.rounds,
    }


def suite_table(suite: str, results: list[Result]) -> str:
    # A dotted name is one of many like it, and is left to the JSON.
    extras = list(dict.fromkeys(name for r in results for name in r.extra if "." not in name))
    heading = ["case", "ranks", "contender", "median us", "rounds' medians", "p99 us"]
    heading += ["fastest us", "samples"]
    rows = [
        [
            _describe(result.case),
            str(result.ranks),
            result.contender,
            _number(result.median_us),
            f"{_number(result.low_us)} - {_number(result.high_us)}",
            _number(result.p99_us),
            _number(result.min_us),
            str(result.samples),
            *(_number(result.extra[name]) if name in result.extra else "" for name in extras),
        ]
        for result in results
    ]
    heading += [name.replace("_", " ") for name in extras]
    return f"## {suite}\n\n{SUITES[suite].__doc__}\n\n{_table(heading, rows)}"


def targets_table(targets: list[Target]) -> str:
    rows = [[t.name, f"{t.value:.3f}", f"{t.relation} {t.limit:g}", t.verdict] for t in targets]
    missed = sum(target.verdict == "MISSED" for target in targets)
    summary = f"{len(targets) - missed} met and {missed} missed, of those that this run measured."
    table = _table(["target", "measured", "limit", "verdict"], rows)
    return f"## targets\n\n{table}\n{summary}\n{_grid([t for t in targets if t.is_of_a_form])}"


def _grid(targets: list[Target]) -> str:
    """A name's start, up to the first comma, gives the row, and the rest gives the column."""
    cells: dict[str, dict[str, str]] = {}
    for target in targets:
        row, column = target.name.split(", ", 1)
        cells.setdefault(row, {"at most": f"{target.limit:g}"})[column] = f"{target.value:.2f}"
    columns = list(dict.fromkeys(column for row in cells.values() for column in row))
    rows = [[name, *(row.get(column, "") for column in columns)] for name, row in cells.items()]
    return f"\n{_table(['time', *columns], rows)}" if rows else ""


def write(
    directory: Path, run: dict[str, Any], results: Mapping[str, list[Result]], targets: list[Target]
) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    document = {
        "run": run,
        "suites": {name: list(map(dataclasses.asdict, rows)) for name, rows in results.items()},
        "targets": [dataclasses.asdict(t) | {"verdict": t.verdict} for t in targets],
    }
    (directory / "results.json").write_text(json.dumps(document, indent=1) + "\n")
    facts = "".join(f"- {name}: {value}\n" for name, value in run.items())
    tables = [suite_table(name, rows) for name, rows in results.items()]
    (directory / "results.md").write_text("\n".join([facts, *tables, targets_table(targets)]))


def _describe(case: Case | None) -> str:
    if case is None:
        return "forming"
    if case.form:
        return case.form
    usual = Case(case.size)
    words = [format_size(case.size)]
    words += [
        form.format(getattr(case, name))
        for name, form in (
            *(("operation", "{}"), ("dtype", "{}"), ("into", "into {}")),
            *(("pacing", "{}"), ("tagged", "tagged")),
        )
        if getattr(case, name) != getattr(usual, name)
    ]
    return ", ".join(words)


def _number(value: float) -> str:
    if value >= 100 or isinstance(value, int):
        return f"{value:,.0f}"
    return f"{value:.1f}" if value >= 10 else f"{value:.3f}"


def _table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The first column is set to the left, and the others to the right."""
    first, *others = (max(map(len, column)) for column in zip(heading, *rows, strict=True))
    rule = ["-" * first, *("-" * (width - 1) + ":" for width in others)]
    lines = (
        [row[0].ljust(first), *map(str.rjust, row[1:], others)] for row in (heading, rule, *rows)
    )
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
