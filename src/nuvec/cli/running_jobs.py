"""How `nuvec status` finds the jobs that `nuvec launch`, `serve` and `join` run on this machine.

A launcher keeps its job's addresses and key in a temporary file that only its user can read. It
holds a lock on the file, so one that a killed launcher has left behind is known for that.
"""

import contextlib
import fcntl
import os
import shlex
import stat
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from nuvec.config import environment, hostfile, keys
from nuvec.config.options import JOB

_PREFIX = "nuvec-job-"


class Job(msgspec.Struct, frozen=True):
    pid: int  # the launcher's
    command: str
    addresses: list[str]  # none under discovery
    key: str | None  # `None` on MLX's wire, and under discovery, where it is the user's own
    name: str | None = None  # under discovery

    def __repr__(self) -> str:
        return f"<Job {self.pid}>"


@contextlib.contextmanager
def announced(command: Sequence[str], variables: Mapping[str, str]) -> Iterator[None]:
    """Let `find` give the job of a rank with these variables, until the block ends."""
    shown = shlex.join(command).encode(errors="replace").decode()
    if hosts := variables.get(environment.HOSTFILE):
        addresses = [each for host in hostfile.load(hosts) for each in host]
        job = Job(os.getpid(), shown, addresses, variables.get(keys.KEY))
    else:
        job = Job(os.getpid(), shown, [], None, variables.get(JOB))
    descriptor, path = tempfile.mkstemp(prefix=_PREFIX)
    with open(descriptor, "wb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(msgspec.json.encode(job))
            file.flush()
            yield
        finally:
            Path(path).unlink(missing_ok=True)


def find() -> list[Job]:
    jobs = []
    for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError, msgspec.DecodeError):
            if job := _read(path):
                jobs.append(job)
    return sorted(jobs, key=lambda job: job.pid)


def _read(path: Path) -> Job | None:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        # Any user can make a file here, and have this command dial what it names.
        about = os.fstat(descriptor)
        if about.st_uid != os.geteuid() or not stat.S_ISREG(about.st_mode):
            return None
        job = msgspec.json.decode(os.read(descriptor, about.st_size), type=Job)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return job
        path.unlink()
        return None
    finally:
        os.close(descriptor)
