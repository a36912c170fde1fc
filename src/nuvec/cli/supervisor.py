"""Runs one process per rank, starts failed ones again, and stops them all together."""

import contextlib
import math
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nuvec.cli import strays
from nuvec.cli.arguments import UsageError
from nuvec.cli.awake import kept_awake
from nuvec.cli.blame import root_causes
from nuvec.cli.relay import Relay
from nuvec.config import launch_report

# After a rank fails, the others get this long to print their own errors.
_REPORT_SECONDS = 0.5
# A failing rank may close its group long before it exits, so the ranks that fail because of it may
# exit first. It then gets this long to exit with a status of its own.
_CAUSE_SECONDS = 5.0
# From asking the ranks to stop until killing them.
STOP_SECONDS = 5

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# This shell leads a rank's process group. When its stdin closes, it kills the rank's strays and
# then the group. That happens however the launcher ends, even by SIGKILL.
_WATCHDOG = "trap '' INT TERM HUP QUIT; echo; read _; \"$@\"; kill -s KILL 0"
_KILL_STRAYS = (sys.executable, "-I", "-S", strays.__file__, launch_report.VARIABLE)


def rank_prefix(rank: int) -> str:
    return f"[rank {rank}] "


def run_ranks(
    command: Sequence[str],
    environments: Sequence[Mapping[str, str]],
    prefix: Callable[[int], str] = rank_prefix,
    max_restarts: int = 0,
    input_to_all: bool = False,
    grace: float = STOP_SECONDS,
    first: int = 0,
) -> int:
    """Runs `command` once per environment, and returns the job's exit status. Main thread only.

    That status is 0, or that of the rank that failed first, or 128 + N after signal N. Nothing that
    the ranks started outlives the call. A rank counts as failed only once it has been started again
    `max_restarts` times. After a signal, the ranks get `grace` seconds to end. What is printed
    numbers the ranks from `first`.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(kept_awake())
        job = _Job(stack, command, environments, prefix, input_to_all, first)
        return job.supervise(max_restarts, grace)


@dataclass(frozen=True)
class _Run:
    """One start of a rank. Its process group lets a restart end what the rank has left behind."""

    process: subprocess.Popen[bytes]
    process_group: int
    guard: contextlib.ExitStack  # Closing it kills the group, and frees its number.

    def kill(self) -> None:
        signal_group(self.process_group, signal.SIGKILL)
        self.process.kill()  # It may have left the process group.
        self.process.wait()


class _Job:
    """Owned by the main thread. Other threads and signal handlers only append, then `_wake` it."""

    def __init__(
        self,
        stack: contextlib.ExitStack,
        command: Sequence[str],
        environments: Sequence[Mapping[str, str]],
        prefix: Callable[[int], str],
        input_to_all: bool,
        first: int,
    ) -> None:
        self._command, self._environments, self._prefix = command, environments, prefix
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._signals: list[int] = []
        self._first = first
        self._exits: list[tuple[int, int]] = []  # rank and return code, in the order of exit
        self._runs: dict[int, _Run] = {}  # each rank's latest
        stack.enter_context(_handling_stop_signals(self._on_signal))
        self._folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="nuvec-")) + os.sep
        # Per rank, the file in which it reports lost peers. No name is the start of another.
        self._reports = [Path(self._folder, f"{rank}.json") for rank in range(len(environments))]
        self._relay = Relay(self._wake)
        self._relay.start()
        # These stay open here, so that a restarted rank reads on where it had stopped.
        self._inputs = self._relay.inputs(len(environments) if input_to_all else 1)
        for each in self._inputs:
            stack.enter_context(each)
        stack.callback(self._discard_all)

    def supervise(self, max_restarts: int, grace: float) -> int:
        for rank in range(len(self._environments)):
            self._start(rank)
        self._restart_failed_ranks(max_restarts)
        self._relay.expect_no_more()
        self._wait(lambda: self._finished() or self._interrupted(), _REPORT_SECONDS)
        self._wait(
            lambda: self._all_exited() or self._root_causes() or self._interrupted(),
            _CAUSE_SECONDS,
        )
        # Decide now, since stopping the remaining ranks makes them fail too.
        failures = self._root_causes() or self._failures()
        signalled = self._signals[:1]
        self._stop(grace if signalled else STOP_SECONDS)
        if signalled:
            return 128 + signalled[0]
        if self._relay.error:
            raise self._relay.error
        if not failures:
            return 128 + self._signals[0] if self._signals else 0
        rank, code = failures[0]
        print(f"nuvec: rank {self._first + rank} {describe_exit(code)}", file=sys.stderr)
        return code if code > 0 else 128 - code

    def _restart_failed_ranks(self, max_restarts: int) -> None:
        """Until all ranks have succeeded, one has no restart left, or the job is interrupted."""
        restarts = [0] * len(self._runs)
        while True:
            self._wait(lambda: self._all_exited() or self._failures() or self._interrupted())
            failures = self._failures()
            is_final = any(restarts[rank] == max_restarts for rank, _ in failures)
            if is_final or not failures or self._interrupted():
                return
            rank, code = failures[0]
            restarts[rank] += 1
            strays.kill(launch_report.VARIABLE, str(self._reports[rank]), os.getpid())
            self._discard(rank)
            self._exits.remove((rank, code))
            count = f"restart {restarts[rank]} of {max_restarts}"
            what = f"rank {self._first + rank} {describe_exit(code)}"
            self._relay.say(f"nuvec: {what}; starting it again ({count})")
            self._start(rank)

    def _stop(self, seconds: float) -> None:
        first = self._signals[0] if self._signals else signal.SIGTERM
        groups = {run.process_group for run in self._runs.values()}
        for pid in strays.find(launch_report.VARIABLE, self._folder, os.getpid()):
            with contextlib.suppress(OSError):
                if os.getpgid(pid) == pid:  # so that no group of strangers is signalled
                    groups.add(pid)
        for number in (first, signal.SIGCONT):  # the second in case a rank is suspended
            for group in groups:
                signal_group(group, number)
        self._wait(lambda: self._finished() or len(self._signals) > 1, seconds)
        strays.kill(launch_report.VARIABLE, self._folder, os.getpid())
        for run in self._runs.values():
            run.kill()
        self._relay.finish()
        self._wait(lambda: self._relay.ended or self._signals)
        self._relay.join(_REPORT_SECONDS)

    def _start(self, rank: int) -> None:
        self._reports[rank].write_bytes(b"")
        with contextlib.ExitStack() as guard:
            process_group = guard.enter_context(_guarded_process_group(self._reports[rank]))
            try:
                process = self._spawn(rank, process_group)
            except UsageError:
                # Ctrl-C can end a watchdog before it has made the group that the rank is to join.
                if self._signals:
                    return
                raise
            self._runs[rank] = _Run(process, process_group, guard.pop_all())
        assert process.stdout and process.stderr
        for target, source in ((1, process.stdout), (2, process.stderr)):
            self._relay.add(source, target, self._prefix(self._first + rank), prompts=rank == 0)
        threading.Thread(target=self._await_exit, args=(rank, process), daemon=True).start()

    def _spawn(self, rank: int, process_group: int) -> subprocess.Popen[bytes]:
        command = self._command
        try:
            return subprocess.Popen(
                command,
                env={**self._environments[rank], launch_report.VARIABLE: str(self._reports[rank])},
                stdin=self._inputs[rank] if rank < len(self._inputs) else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                process_group=process_group,
            )
        except OSError as error:
            status = 127 if isinstance(error, FileNotFoundError) else 126  # as in a shell
            raise UsageError(f"cannot run {command[0]!r}: {error.strerror}", status) from None

    def _discard(self, rank: int) -> None:
        run = self._runs.pop(rank)
        with run.guard:
            run.kill()

    def _discard_all(self) -> None:
        strays.kill(launch_report.VARIABLE, self._folder, os.getpid())
        for rank in list(self._runs):
            self._discard(rank)

    def _all_exited(self) -> bool:
        return len(self._exits) == len(self._runs)

    def _finished(self) -> bool:
        return self._all_exited() and self._relay.ended

    def _interrupted(self) -> bool:
        return bool(self._signals or self._relay.error)

    def _failures(self) -> list[tuple[int, int]]:
        return [(rank, code) for rank, code in self._exits if code]

    def _root_causes(self) -> list[tuple[int, int]]:
        exits = dict(self._exits)  # First, so that these ranks' reports are complete.
        losses = [launch_report.latest_loss(report) for report in self._reports]
        return [(rank, exits[rank]) for rank in root_causes(exits, losses)]

    def _wait(self, condition: Callable[[], object], seconds: float = math.inf) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and (left := deadline - time.monotonic()) > 0:
            # A signal that lands on another thread does not end the wait, so it is kept short.
            with contextlib.suppress(queue.Empty):
                self._wakeups.get(timeout=min(left, 0.25))

    def _wake(self) -> None:
        self._wakeups.put(None)

    def _await_exit(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        if (code := process.wait()) == 0 and rank < len(self._inputs):
            self._inputs[rank].close()  # or its full pipe would hold up the others' input
        self._exits.append((rank, code))
        self._wake()

    def _on_signal(self, number: int, frame: object) -> None:
        self._signals.append(number)
        self._wake()


@contextlib.contextmanager
def _handling_stop_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    with contextlib.ExitStack() as stack:
        for number in _STOP_SIGNALS:
            if not (number == signal.SIGHUP and under_nohup):
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextlib.contextmanager
def _guarded_process_group(report: Path) -> Iterator[int]:
    """A process group whose members die when the block ends, or when this process does."""
    command = ["/bin/sh", "-c", _WATCHDOG, "sh", *_KILL_STRAYS, str(report), str(os.getpid())]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, process_group=0) as watchdog:
        assert watchdog.stdout
        watchdog.stdout.readline()  # Wait until it ignores the signals meant for the rank.
        watchdog.stdout.close()
        yield watchdog.pid


def signal_group(process_group: int, number: int) -> None:
    # macOS answers EPERM where only zombies are left.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process_group, number)


def describe_exit(code: int) -> str:
    if code > 0:
        return f"exited with status {code}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"
