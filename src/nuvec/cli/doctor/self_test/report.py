"""Runs the checks in turn, and prints what may be pasted into a bug report."""

import contextlib
import importlib.metadata
import json
import math
import os
import platform
import re
import ssl
import textwrap
import time
import warnings
from collections import Counter
from collections.abc import Sequence

from nuvec import __version__
from nuvec.cli.arguments import UsageError
from nuvec.cli.doctor.self_test import running
from nuvec.cli.doctor.self_test.checks import CHECKS
from nuvec.cli.doctor.self_test.verdicts import Verdict
from nuvec.config import keys
from nuvec.config.options import SHORTEST_SAFE_KEY, Options
from nuvec.errors import ConfigError

SECONDS = 90  # for each check
_PACKAGES = ("numpy", "anyio", "uvloop", "cryptography", "zeroconf", "torch", "mlx", "mlx-lm")
_ROW = "{:<15} {:<8} {:>7}  {}"


def run(names: Sequence[str], as_json: bool) -> int:
    """Every check, if no `names` are given. Returns the exit status."""
    for name in names:
        if name not in CHECKS:
            raise UsageError(f"there is no check {name!r}, only {', '.join(CHECKS)}.")
    machine, hidden = _machine(), _users_keys()
    if not as_json:
        print(*(f"{label:<15} {text}" for label, text in machine.items()), "", sep="\n", flush=True)
    rows = []
    for name in [each for each in CHECKS if each in names or not names]:
        start = time.monotonic()
        verdict = _verdict(name)
        seconds = round(time.monotonic() - start, 1)
        summary, details = (_public(text, hidden) for text in (verdict.summary, verdict.details))
        row = {"check": name, "result": verdict.result, "seconds": seconds}
        rows.append(row | {"summary": summary, "details": details})
        if not as_json:
            first, _, rest = f"{summary}\n{details}".strip().partition("\n")
            result = "FAILED" if verdict.result == "failed" else verdict.result
            text = f"{_ROW.format(name, result, f'{seconds} s', first)}\n"
            print((text + textwrap.indent(rest, "    ")).rstrip(), flush=True)
    counts = Counter(row["result"] for row in rows)
    totals = ", ".join(f"{counts[each]} {each}" for each in ("passed", "failed", "not run"))
    print(json.dumps(machine | {"checks": rows}) if as_json else f"\n{totals}.")
    return 1 if counts["failed"] else 0


def _verdict(name: str) -> Verdict:
    try:
        with CHECKS[name].environments() as environments:
            return running.run(name, environments, SECONDS + _time_to_form(name))
    except (ConfigError, OSError) as error:
        return Verdict("failed", f"it could not be started: {error}")


def _time_to_form(name: str) -> int:
    """Only this check waits for other machines, and for as long as the user has said."""
    with contextlib.suppress(ConfigError), warnings.catch_warnings(action="ignore"):
        if name == "jaccl":
            return math.ceil(min(Options.from_env().form_timeout, 24 * 3600))
    return 0


def _machine() -> dict[str, str]:
    packages = []
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            packages.append(f"{name} {importlib.metadata.version(name)}")
    return {
        "nuvec": __version__,
        "python": f"{platform.python_version()}, with {ssl.OPENSSL_VERSION}",
        "system": f"{platform.platform()}, {os.cpu_count()} cores",
        "packages": ", ".join(packages),
    }


def _users_keys() -> list[str]:
    """nuvec shows no key, but the report also quotes whatever other libraries print."""
    found = [os.environ.get(keys.KEY, "")]
    for read in (keys.from_variables, keys.from_user_file):
        with contextlib.suppress(ConfigError), warnings.catch_warnings(action="ignore"):
            found.append(read(None) or "")
    # To hide a short word wherever it stands would only show which word it is.
    lines = [line.strip() for key in found for line in key.splitlines()]
    return [line for line in lines if len(line) >= SHORTEST_SAFE_KEY // 2]


def _public(text: str, hidden: list[str]) -> str:
    """With no key, no name of the user's home folder, and nothing that a terminal would obey."""
    for key in hidden:
        text = text.replace(key, "<hidden>")
    text = re.sub(keys.GENERATED, "<hidden>", text)
    if home := os.path.expanduser("~").rstrip("/"):
        text = text.replace(f"{home}/", "~/")
    return "".join(each if each.isprintable() or each == "\n" else "?" for each in text)
