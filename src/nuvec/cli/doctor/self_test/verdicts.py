"""How a check ends, and how its process tells the report."""

import faulthandler
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec


class FailedError(Exception):
    """nuvec has given a wrong result, or has not done what the check asked for."""


class DoesNotApplyError(Exception):
    """This machine lacks what the check is about."""


class Verdict(msgspec.Struct, frozen=True):
    result: Literal["passed", "failed", "not run"]
    summary: str
    details: str = ""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise FailedError(otherwise)


def record(check: Callable[[], str], file: Path, seconds: int) -> None:
    """Run `check` as this process's whole life. A crash leaves no file, but a stack on stderr."""
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    signal.alarm(2 * seconds)  # in case the process that keeps the time limit is killed
    try:
        verdict = Verdict("passed", check())
    except DoesNotApplyError as reason:
        verdict = Verdict("not run", str(reason))
    except FailedError as error:
        verdict = Verdict("failed", str(error))
    except Exception as error:
        traceback.print_exc()
        verdict = Verdict("failed", f"{type(error).__name__}: {error}")
    summary = verdict.summary.encode(errors="backslashreplace").decode()
    file.write_bytes(msgspec.json.encode(Verdict(verdict.result, summary)))
    sys.exit(verdict.result == "failed")
