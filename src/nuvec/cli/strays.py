"""Finds what a rank has started outside its process group, as `timeout` and torchrun do.

Such a process still has the variable that names the rank's report, or an ancestor that has. This
is also a script, for when the launcher has died, so it imports only the standard library.
"""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator

_Row = tuple[int, int, bytes]  # a process, its parent, and its variables with a space before each


def find(variable: str, start: str) -> set[int]:
    """The processes whose `variable` begins with `start`, and their descendants."""
    mark = os.fsencode(f" {variable}={start}")
    rows = list(_from_proc() if os.path.exists("/proc/self/environ") else _from_ps())
    found = {pid for pid, _, variables in rows if mark in variables}
    while children := {pid for pid, parent, _ in rows if parent in found} - found:
        found |= children
    return found


def kill(variable: str, start: str) -> None:
    """Also those that they start meanwhile."""
    killed: set[int] = set()
    while more := find(variable, start) - killed:
        for pid in more:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        killed |= more


def _from_proc() -> Iterator[_Row]:
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with (
            contextlib.suppress(OSError, IndexError),  # It has ended, or is another user's.
            open(f"/proc/{pid}/stat", "rb") as stat,
            open(f"/proc/{pid}/environ", "rb") as environ,
        ):
            parent = int(stat.read().rpartition(b")")[2].split()[1])
            yield int(pid), parent, b" " + environ.read().replace(b"\0", b" ")


def _from_ps() -> Iterator[_Row]:
    show_variables = "-E" if sys.platform == "darwin" else "e"
    with contextlib.suppress(OSError):
        command = ["/bin/ps", show_variables, "-A", "-ww", "-o", "pid=,ppid=,command="]
        for line in subprocess.run(command, capture_output=True).stdout.split(b"\n"):
            with contextlib.suppress(ValueError):
                pid, parent, rest = line.split(maxsplit=2)
                yield int(pid), int(parent), rest


if __name__ == "__main__":
    kill(*sys.argv[1:])
