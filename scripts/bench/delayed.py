"""Ranks on loopback whose every connection passes through relay.c, which delays it both ways.

Each rank's hostfile has its own port for itself, and the relay's ports for the others. Unlike
netem, that needs no root and no kernel module, but the relay takes its share of the cores.
"""

import contextlib
import os
import shlex
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from nuvec.cli.local_job import LOOPBACK, reserved_ports
from scripts.bench.case import KIB, Case
from scripts.bench.rounds import Result, Settings, compare
from scripts.bench.team import Placement, formed_team

DELAY_US = 2000
RANKS = (4, 8)
# Ranks that are out of step stay so, and take turns at waiting for each other. So the slowest
# rank's time for each call adds up to more than a run of calls takes.
IN_A_ROW, SLOWEST_RANK = Case(4 * KIB, pacing="in_a_row"), Case(4 * KIB)


def delayed(settings: Settings) -> Iterator[Result]:
    """A small all_sum over TCP, with 2 ms added to every link by a relay on loopback."""
    names = [n for n in ("native", "native-encrypted", "stream") if n in settings.contenders]
    for ranks in (2, *RANKS):  # Two ranks show what the relay itself adds.
        with contextlib.ExitStack() as stack:
            teams = [
                stack.enter_context(formed_team(name, ranks, stack.enter_context(relayed(ranks))))
                for name in names
            ]
            for result in compare(settings, teams, [IN_A_ROW, SLOWEST_RANK]):
                yield result.plus(over_delay=result.median_us / DELAY_US)


@contextlib.contextmanager
def relayed(ranks: int, megabits: int = 0, delay_us: int = DELAY_US) -> Iterator[Placement]:
    with contextlib.ExitStack() as stack:
        program = Path(stack.enter_context(tempfile.TemporaryDirectory()), "relay")
        compiler = shlex.split(os.environ.get("CC", "cc"))
        source = Path(__file__).with_name("relay.c")
        subprocess.run([*compiler, "-std=c11", "-O2", source, "-o", program], check=True)
        ports = stack.enter_context(reserved_ports(ranks))
        fronts = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in ports]
        descriptors = [front.fileno() for front in fronts]
        pairs = [str(number) for pair in zip(descriptors, ports, strict=True) for number in pair]
        command = [str(program), str(delay_us), str(megabits), *pairs]
        stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=descriptors))

        def address(rank: int, peer: int) -> str:
            return f"{LOOPBACK}:{ports[peer] if peer == rank else fronts[peer].getsockname()[1]}"

        everyone = range(ranks)
        yield Placement([[[address(rank, peer)] for peer in everyone] for rank in everyone])
