"""Finds what a rank has started outside its process group, as `timeout` and torchrun do.

Such a process still has the variable that names the rank's report, or an ancestor that has. Since
anyone can copy a variable, it must also descend from the launcher, or from an orphan that has it.
This is also a script, for when the launcher has died, so it imports only the standard library.
"""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Container, Iterator

_Row = tuple[int, int, bytes]  # a process, its parent, and its variables with a space before each


def find(variable: str, start: str, launcher: int, known: Container[int] = ()) -> set[int]:
    """The job's processes whose `variable` begins with `start`, and their descendants."""
    mark = os.fsencode(f" {variable}={start}")
    rows = _processes()
    marked = {pid for pid, _, variables in rows if mark in variables or pid in known}
    family = _with_descendants({launcher}, rows)
    if marked - family:
        adopter = _adopter_of_orphans()
        orphans = {pid for pid, parent, _ in rows if parent == adopter}
        family |= _with_descendants(marked & orphans, rows)
    return _with_descendants(marked & family, rows)


def kill(variable: str, start: str, launcher: int) -> None:
    """Also those that they start meanwhile."""
    killed: set[int] = set()
    # One that is dying shows no variables, but still has its children.
    while more := find(variable, start, launcher, killed) - killed:
        # All stop first, or a shell whose command is killed before it would run its next one.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in more:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, number)
        killed |= more


def _with_descendants(pids: set[int], rows: list[_Row]) -> set[int]:
    while children := {pid for pid, parent, _ in rows if parent in pids} - pids:
        pids = pids | children
    return pids


def _adopter_of_orphans() -> int:
    """Process 1, unless an ancestor takes them, as systemd does. Only an orphan can tell."""
    command, pipe = ["/bin/sh", "-c", "exec 3<&0; read _ <&3 & echo $!"], subprocess.PIPE
    with (
        contextlib.suppress(OSError, ValueError),
        subprocess.Popen(command, stdin=pipe, stdout=pipe) as shell,
    ):
        assert shell.stdout
        orphan = int(shell.stdout.readline())
        shell.wait()
        return next((parent for pid, parent, _ in _processes() if pid == orphan), 1)
    return 1


def _processes() -> list[_Row]:
    if not os.path.exists("/proc/self/environ"):
        return list(_from_ps())
    # The numbers in another namespace's /proc would name the wrong processes here.
    return list(_from_proc()) if os.readlink("/proc/self") == str(os.getpid()) else []


def _from_proc() -> Iterator[_Row]:
    for pid in filter(str.isdigit, os.listdir("/proc")):
        if stat := _read(f"/proc/{pid}/stat"):
            parent = int(stat.rpartition(b")")[2].split()[1])
            yield int(pid), parent, b" " + _read(f"/proc/{pid}/environ").replace(b"\0", b" ")


def _read(path: str) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read()
    return b""  # The process has ended, or is another user's.


def _from_ps() -> Iterator[_Row]:
    show_variables = "-E" if sys.platform == "darwin" else "e"
    with contextlib.suppress(OSError):
        command = ["/bin/ps", show_variables, "-A", "-ww", "-o", "pid=,ppid=,command="]
        for line in subprocess.run(command, capture_output=True).stdout.split(b"\n"):
            with contextlib.suppress(ValueError):
                pid, parent, rest = line.split(maxsplit=2)
                yield int(pid), int(parent), rest


if __name__ == "__main__":
    kill(sys.argv[1], sys.argv[2], int(sys.argv[3]))
