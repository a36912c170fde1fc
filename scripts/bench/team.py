"""The worker processes of one contender."""

import contextlib
import json
import os
import shlex
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from nuvec.cli.local_job import (
    Environment,
    emulated_jaccl_environments,
    json_file,
    rank_environments,
    ring_environments,
)
from scripts.bench.contenders import CONTENDERS, LOOPBACK_INTERFACE, OVER_TCP

ROOT = Path(__file__).parents[2]
_PATIENCE_SECONDS = 180


class BenchmarkError(Exception):
    """A contender failed, or gave a wrong result."""


@dataclass(frozen=True)
class Placement:
    """Gives each rank a hostfile, and perhaps a network namespace."""

    hostfiles: Sequence[list[list[str]]]
    namespaces: Sequence[str] = ()


@dataclass(frozen=True)
class Team:
    name: str
    size: int
    _workers: list[Connection]

    def ask(self, method: str, *arguments: object) -> list[Any]:
        """Runs a method of `Worker` on every rank at once. The answers come in no fixed order."""
        what = f"{self.name} on {self.size} ranks, in {method}{arguments}"
        answers, waiting = [], list(self._workers)
        try:
            for worker in waiting:
                worker.send((method, arguments))
            while waiting:
                ready = wait(waiting, _PATIENCE_SECONDS)
                if not ready:
                    raise BenchmarkError(f"no answer for {_PATIENCE_SECONDS} s from {what}")
                answers += [worker.recv() for worker in waiting if worker in ready]
                waiting = [worker for worker in waiting if worker not in ready]
        except (EOFError, ConnectionError):
            raise BenchmarkError(f"a rank died: {what}") from None
        return answers


@contextlib.contextmanager
def formed_team(name: str, size: int, placement: Placement | None = None) -> Iterator[Team]:
    with contextlib.ExitStack() as stack:
        path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "driver")
        listener = stack.enter_context(socket.create_server(path, family=socket.AF_UNIX))
        environments = stack.enter_context(_environments(name, size, placement))
        processes: list[subprocess.Popen[bytes]] = []
        stack.callback(_end, processes)
        for command, environment in zip(
            _commands(name, size, path, placement), environments, strict=False
        ):
            # One thread each for BLAS and the like, as their launchers would set it.
            variables = {**environment, **CONTENDERS[name].variables, "OMP_NUM_THREADS": "1"}
            processes.append(
                subprocess.Popen(command, env=variables, cwd=ROOT, stdin=subprocess.DEVNULL)
            )
        workers = [stack.enter_context(_accept(listener, name, processes)) for _ in range(size)]
        team = Team(name, size, workers)
        team.ask("form")
        yield team
        team.ask("close")


def figures_of(
    command: list[str], size: int, placement: Placement | None = None
) -> dict[str, float]:
    """Runs a program on a ring over TCP, and gives the JSON that rank 0 prints last."""
    with _environments("native", size, placement) as environments, contextlib.ExitStack() as stack:
        ranks = []
        for environment in environments:
            variables = {**environment, **OVER_TCP}
            rank = subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True)
            stack.enter_context(rank)
            stack.callback(rank.kill)
            ranks.append(rank)
        outputs = [rank.communicate(timeout=900)[0] for rank in ranks]
    if any(rank.returncode for rank in ranks):
        raise BenchmarkError(f"a rank failed: {shlex.join(command)}")
    return dict(json.loads(outputs[0].splitlines()[-1]))


@contextlib.contextmanager
def _environments(name: str, size: int, placement: Placement | None) -> Iterator[list[Environment]]:
    if placement:
        with contextlib.ExitStack() as files:
            yield [
                environment | {"MLX_HOSTFILE": files.enter_context(json_file(hosts))}
                for environment, hosts in zip(
                    rank_environments(size), placement.hostfiles, strict=True
                )
            ]
    else:
        make = emulated_jaccl_environments if name == "jaccl-emulated" else ring_environments
        with make(size) as environments:
            yield environments


def _commands(name: str, size: int, path: str, placement: Placement | None) -> list[list[str]]:
    contender = CONTENDERS[name]
    worker = [sys.executable, *contender.python, "-m", "scripts.bench.worker"]
    worker += [contender.adapter, contender.loop, path]
    if contender.adapter == "mpich":
        mpiexec = os.path.join(sysconfig.get_path("scripts"), "mpiexec")
        return [[mpiexec, "-iface", LOOPBACK_INTERFACE, "-n", str(size), *worker]]
    if placement and placement.namespaces:
        return [["ip", "netns", "exec", namespace, *worker] for namespace in placement.namespaces]
    return [worker] * size


def _accept(
    listener: socket.socket, name: str, processes: list[subprocess.Popen[bytes]]
) -> Connection:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not wait([listener], 0.1):
        if time.monotonic() > deadline or any(p.poll() is not None for p in processes):
            raise BenchmarkError(f"{name} did not start")
    return Connection(listener.accept()[0].detach())


def _end(processes: list[subprocess.Popen[bytes]]) -> None:
    """Workers exit once the driver hangs up, unless they are stuck in a call."""
    for escalate in (subprocess.Popen.terminate, subprocess.Popen.kill):
        deadline = time.monotonic() + 5
        for process in processes:
            try:
                process.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                escalate(process)
    for process in processes:
        process.wait()
