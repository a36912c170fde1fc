"""Runs one check in processes of its own, so that a crash or a hang is only that check's."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from nuvec.cli.doctor.self_test.verdicts import Verdict
from nuvec.cli.local_job import Environment
from nuvec.cli.supervisor import describe_exit, rank_prefix, signal_group

# With -P, a script in the working folder cannot stand in for a library.
_COMMAND = (sys.executable, "-P", "-m", "nuvec.cli.doctor.self_test")
_LAST_WORDS_SECONDS = 1.0
_SHOWN_LINES = 12  # from each end of a rank's output


def run(name: str, environments: Sequence[Environment], seconds: int) -> Verdict:
    with tempfile.TemporaryDirectory(prefix="nuvec-") as folder, contextlib.ExitStack() as stack:
        files = [Path(folder, str(rank)) for rank in range(len(environments))]
        ranks = [
            _start([*_COMMAND, name, str(file), str(seconds)], variables, file, stack)
            for file, variables in zip(files, environments, strict=True)
        ]

        def running() -> list[subprocess.Popen[bytes]]:
            return [each for each in ranks if each.poll() is None]

        def has_failed() -> bool:
            return any(each.poll() for each in ranks)

        _wait(lambda: not running() or has_failed(), seconds)
        if failed := has_failed():
            _wait(lambda: not running(), _LAST_WORDS_SECONDS)
        codes = [each.poll() for each in ranks]
        for each in running():
            each.terminate()  # It prints where it was.
        _wait(lambda: not running(), _LAST_WORDS_SECONDS)
        verdicts = [_read(file) for file in files]
        if all(code == 0 for code in codes) and all(verdicts):
            found = [verdict for verdict in verdicts if verdict]
            return next((each for each in found if each.result == "not run"), found[0])
        why = [
            f"did not end within {seconds} s" if code is None else _failure(code, verdict)
            for code, verdict in zip(codes, verdicts, strict=True)
            if code is not None or not failed
        ]
        return Verdict("failed", "\n".join(dict.fromkeys(filter(None, why))), _output(files))


def _start(
    command: list[str], variables: Environment, file: Path, stack: contextlib.ExitStack
) -> subprocess.Popen[bytes]:
    with file.with_suffix(".log").open("wb") as log:
        process = subprocess.Popen(
            command,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,
        )
    # Not a wait for its end: one that is stuck in a device's driver outlasts even this signal.
    stack.callback(_wait, lambda: process.poll() is not None, _LAST_WORDS_SECONDS)
    stack.callback(signal_group, process.pid, signal.SIGKILL)
    return process


def _wait(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)


def _read(file: Path) -> Verdict | None:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(file.read_bytes(), type=Verdict)
    return None


def _failure(code: int, verdict: Verdict | None) -> str:
    if verdict and verdict.result == "failed":
        return verdict.summary
    if code:
        return f"a process {describe_exit(code)}"
    return "" if verdict else "a process ended before its check did"


def _output(files: list[Path]) -> str:
    """A crash has its cause at the top, and an exception at the bottom."""
    shown = []
    for rank, file in enumerate(files):
        lines = os.fsdecode(file.with_suffix(".log").read_bytes()).splitlines()
        if len(lines) > 2 * _SHOWN_LINES:
            lines[_SHOWN_LINES:-_SHOWN_LINES] = ["..."]
        shown += [rank_prefix(rank) * (len(files) > 1) + line for line in lines if line.strip()]
    return "\n".join(shown)
