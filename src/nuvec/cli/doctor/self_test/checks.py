"""The checks. Each gets a folder that its processes share, and returns what it has proved."""

import contextlib
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import anyio

import nuvec
from nuvec.cli import keygen, local_job
from nuvec.cli.awake import kept_awake
from nuvec.cli.doctor import macos_checks
from nuvec.cli.doctor.self_test import frameworks, operations
from nuvec.cli.doctor.self_test.verdicts import DoesNotApplyError, FailedError, require
from nuvec.cli.local_job import Environment
from nuvec.config import environment, keys, launchers, variables
from nuvec.config.options import OPTION_VARIABLES, TRACE, Engine, Options
from nuvec.engines import verbs
from nuvec.engines.choice import choose_engine
from nuvec.net import macos, shared_memory

_NUVEC = (sys.executable, "-P", "-m", "nuvec")
_SETTLING_SECONDS = 5.0
# The user's settings would change what a check proves.
_SETTINGS = {*OPTION_VARIABLES, TRACE, *launchers.LAUNCHER_VARIABLES} - {keys.KEY}

Environments = contextlib.AbstractContextManager[list[Environment]]


@contextlib.contextmanager
def _local(make: Callable[[int], Environments], size: int) -> Iterator[list[Environment]]:
    """A job of this machine, with default settings and a key that is made for it."""
    key = {keys.KEY: keygen.new_key()}
    with make(size) as made:
        yield [{name: each[name] for name in each.keys() - _SETTINGS} | key for each in made]


def _users_job() -> Environments:
    return contextlib.nullcontext([dict(os.environ)])


_ALONE = partial(_local, local_job.ring_environments, 1)
_TWO_RANKS = partial(_local, local_job.ring_environments, 2)


@dataclass(frozen=True)
class Check:
    run: Callable[[Path], str]
    environments: Callable[[], Environments] = _TWO_RANKS


def _operations(transport: str, options: Options | None = None) -> nuvec.Stats:
    backend = "jaccl" if transport == "rdma" else "ring"

    async def check() -> nuvec.Stats:
        async with await nuvec.init_backend(strict=True, backend=backend, options=options) as group:
            if group.size < 2:
                raise FailedError("the job has only one rank, so no link is used")
            await operations.check(group)
            stats = group.stats()
            used = set(stats["transports"].values())
            require(transport in used, f"the ranks used {', '.join(used)}, not {transport}")
            return stats

    return anyio.run(check)


def _jaccl(_: Path) -> str:
    if not variables.first_set(*environment.JACCL_DEVICES):
        raise DoesNotApplyError(
            f"{environment.JACCL_DEVICES[0]} is not set. To check the cables, run this on every "
            "Mac at once, with JACCL's variables"
        )
    _operations("rdma")
    return f"every result is right, on {'the emulated device' if verbs.is_emulated() else 'RDMA'}"


def _tcp(_: Path, engine: Engine, encrypt: bool) -> str:
    options = Options(engine=engine, encrypt=encrypt, shared_memory=False)
    links = _operations("tcp", options)["links"]
    encrypted = {wire["encrypted"] for link in links.values() for wire in link["wires"]}
    require(encrypted == {encrypt}, f"the wires do not follow encrypt={encrypt}")
    kernels = choose_engine(options).kernels
    over = "TLS" if encrypt else "TCP"
    return f"every result is right over {over}, on the {engine} engine with {kernels} kernels"


def _shared_memory(_: Path) -> str:
    if why := shared_memory.why_unwanted(Options()) or shared_memory.why_unavailable():
        raise FailedError(f"there is no shared memory: {why}")
    _operations("shared_memory")
    return "every result is right through shared memory"


def _launch(folder: Path) -> str:
    """Each rank leaves a daemon, which holds a pipe open for as long as it lives."""
    os.mkfifo(pipe := folder / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    program = (
        "import subprocess, sys, nuvec\n"
        "with open(sys.argv[1], 'w') as pipe:\n"
        "    daemon = [sys.executable, '-c', 'import time; time.sleep(60)']\n"
        "    subprocess.Popen(daemon, stdout=pipe, stderr=pipe, start_new_session=True)\n"
        "print('sum', nuvec.wait(nuvec.wait(nuvec.init_backend()).all_sum(1)))\n"
    )
    command = [*_NUVEC, "launch", "-n", "2", "--", sys.executable, "-P", "-c", program, str(pipe)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    said = f"`nuvec launch` ended with {done.returncode}, and said:\n{done.stdout}{done.stderr}"
    require(done.returncode == 0 and done.stdout.count("sum 2") == 2, said)
    require("caffeinate" not in done.stderr, said)
    deadline = time.monotonic() + _SETTLING_SECONDS
    while True:  # Not `select`, which on macOS does not see the end of a named pipe.
        with contextlib.suppress(BlockingIOError):
            if not os.read(reader, 1):
                return "two ranks ran, and the daemons that they had left were ended"
        require(time.monotonic() < deadline, "a daemon of a rank has outlived `nuvec launch`")
        time.sleep(0.02)


def _macos(_: Path) -> str:
    if not macos.is_this_machine():
        raise DoesNotApplyError("this is not a Mac")
    settings = macos_checks.power_settings()
    require(re.search(r"^\s*sleep\s+\d", settings, re.M), "`pmset -g` shows no time to sleep")
    with kept_awake():
        deadline = time.monotonic() + _SETTLING_SECONDS
        while "caffeinate" not in macos_checks.power_settings():
            require(time.monotonic() < deadline, "`pmset -g` does not show caffeinate at work")
    return "the power settings can be read, and caffeinate keeps this Mac awake"


def _discovery(folder: Path) -> str:
    os.environ["HOME"] = str(folder)  # Discovery leaves a file there, to know this machine again.
    del os.environ[environment.HOSTFILE], os.environ[environment.RANK]
    with nuvec.wait(nuvec.init_backend(options=Options(discover=2))) as group:
        operations.expect("all_sum", nuvec.wait(group.all_sum(group.rank + 1)), 3)
    return "two processes here found each other by multicast, and summed"


def _pairing(folder: Path) -> str:
    """Between two homes that are made for it, so the user's key file is not touched."""

    def start(home: str, *code: str) -> subprocess.Popen[str]:
        own = os.environ | {"HOME": str(folder / home)}
        del own[keys.KEY]
        return subprocess.Popen(
            [*_NUVEC, "pair", *code], env=own, stdout=subprocess.PIPE, text=True
        )

    offer = start("first")
    assert offer.stdout
    line = next((line for line in offer.stdout if line.split()[:2] == ["nuvec", "pair"]), "")
    require(line, "`nuvec pair` printed no code")
    require(start("second", line.split()[2]).wait() == 0, "`nuvec pair CODE` got no key")
    require(offer.wait() == 0, "`nuvec pair` failed")
    first, second = (folder / home / keys.USER_FILE[2:] for home in ("first", "second"))
    require(first.read_text() == second.read_text(), "the two keys differ")
    return "two processes here found each other by a code, and passed a key"


# The first is first so that machines which start together are still in step for it.
CHECKS = {
    "jaccl": Check(_jaccl, _users_job),
    "jaccl-emulated": Check(_jaccl, partial(_local, local_job.emulated_jaccl_environments, 2)),
    "tcp": Check(partial(_tcp, engine="native", encrypt=False)),
    "shared-memory": Check(_shared_memory),
    "openssl": Check(partial(_tcp, engine="native", encrypt=True)),
    "stream-engine": Check(partial(_tcp, engine="stream", encrypt=True)),
    "launch": Check(_launch, _ALONE),
    "macos": Check(_macos, _ALONE),
    "discovery": Check(_discovery),
    "pairing": Check(_pairing, _ALONE),
    "torch-cpu": Check(partial(frameworks.check_torch, device="cpu")),
    "torch-mps": Check(partial(frameworks.check_torch, device="mps")),
    "torch-cuda": Check(partial(frameworks.check_torch, device="cuda")),
    "mlx-cpu": Check(partial(frameworks.check_mlx, on_metal=False)),
    "mlx-metal": Check(partial(frameworks.check_mlx, on_metal=True)),
}
