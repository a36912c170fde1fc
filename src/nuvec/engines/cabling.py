"""Brings up the cables of ranks that have met on the side channel.

    compare matrices -> check ports -> allocate -> connect -> greet -> listen

Every step ends with an exchange among all ranks, so one rank's failure is raised on all of them,
and nothing is allocated for a job that cannot form. A fresh queue pair may drop its first message,
so all ranks greet again while any has not heard a cable.
"""

import secrets
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeAlias

import anyio
import anyio.lowlevel

from nuvec.config import devices
from nuvec.config.devices import Matrix, Topology
from nuvec.engines import verbs
from nuvec.engines.verbs import Cables, Library
from nuvec.errors import ConfigError

AllGather: TypeAlias = Callable[[Any], Awaitable[list[Any]]]

LONGEST_PROOF = 3.0  # seconds; a greeting takes microseconds
_SHARES_OF_PROOF = (0.02, 0.18, 0.8)  # how long each greeting is waited for
_MOST_LINES = 8


async def bring_up(
    rank: int,
    matrix: Matrix,
    shape: Topology,
    library: Library,
    all_gather: AllGather,
    timeout: float,
    failed: set[int] | None = None,
) -> dict[int, Cables]:
    """The proved cables to each peer. `timeout` is the least time that `all_gather` will wait.

    `failed` gets the peers to which a cable is down or carries nothing.
    """
    reports = await all_gather([matrix, shape, timeout, secrets.token_hex(8)])
    _require_agreement([(devices.checked(report[0]), report[1]) for report in reports])
    patience = min(LONGEST_PROOF, *(report[2] / 2 for report in reports))
    cabling = _Cabling(rank, devices.in_use(matrix, shape), library, job=reports[0][3])
    try:
        limits = await _on_every_rank(cabling.check_ports(), all_gather)
        addresses = await _on_every_rank(cabling.allocate(limits), all_gather)
        await _on_every_rank(cabling.connect(addresses), all_gather)
        for share in _SHARES_OF_PROOF:
            await _on_every_rank(cabling.greet(), all_gather)
            listening = cabling.listen(patience * share, is_last=share == _SHARES_OF_PROOF[-1])
            if all(await _on_every_rank(listening, all_gather)):
                break
    except BaseException:
        if failed is not None:
            failed |= cabling.failed
        for cables in cabling.cables.values():
            cables.close()
        raise
    return cabling.cables


def _require_agreement(reports: list[tuple[Matrix, Topology]]) -> None:
    first, first_shape = reports[0]
    for rank, (matrix, shape) in enumerate(reports):
        for row, (ours, theirs) in enumerate(zip(first, matrix, strict=True)):
            for column, cells in enumerate(zip(ours, theirs, strict=True)):
                if cells[0] != cells[1]:
                    on_first, on_other = (", ".join(cell) or "null" for cell in cells)
                    raise ConfigError(
                        f"the ranks' device matrices differ: row {row}, column {column} is "
                        f"{on_first} on rank 0 and {on_other} on rank {rank}. Give every rank the "
                        "same file."
                    )
        if shape != first_shape:
            raise ConfigError(
                f"rank 0 forms a {first_shape} and rank {rank} a {shape}. Set JACCL_RING or "
                "MLX_JACCL_RING on every rank or on none."
            )


async def _on_every_rank(step: Awaitable[Any], all_gather: AllGather) -> list[Any]:
    """Every rank's result of `step`, or one `ConfigError` with what went wrong on any of them."""
    try:
        outcome = [await step, None]
    except ConfigError as error:
        outcome = [None, str(error)]
    outcomes = await all_gather(outcome)
    lines = [
        f"on rank {rank}, {line}"
        for rank, (_, problem) in enumerate(outcomes)
        for line in (problem or "").splitlines()
    ]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"and {len(lines) - _MOST_LINES} more problems"]
    if lines:
        raise ConfigError("\n".join(lines))
    return [result for result, _ in outcomes]


class _Cabling:
    """This rank's part in each step. A call into the driver takes milliseconds at most."""

    def __init__(self, rank: int, matrix: Matrix, library: Library, job: str) -> None:
        self.rank, self.matrix, self.library, self.job = rank, matrix, library, job
        self.devices = {peer: names for peer, names in enumerate(matrix[rank]) if names}
        self.cables: dict[int, Cables] = {}
        self.failed: set[int] = set()

    def ends(self) -> Iterator[tuple[int, int]]:
        """The peer and the number of each cable."""
        return ((peer, k) for peer, names in self.devices.items() for k in range(len(names)))

    async def check_ports(self) -> list[int]:
        """Returns the largest message of the ports that lead to each rank."""
        verbs.require_devices(self.library, [self.devices[peer][k] for peer, k in self.ends()])
        limits = [0] * len(self.matrix)
        problems = []
        for peer, names in self.devices.items():
            await anyio.lowlevel.checkpoint()
            ports = [verbs.port(self.library, name) for name in names]
            problems += [port.problem for port in ports if port.problem]
            self.failed.update(peer for port in ports if port.problem)
            limits[peer] = verbs.largest_message(self.library, ports)
        if problems:
            raise ConfigError("\n".join(problems))
        return limits

    async def allocate(self, limits: list[Any]) -> list[list[Any]]:
        """Returns the addresses of the cables that lead to each rank."""
        addresses: list[list[Any]] = [[] for _ in self.matrix]
        for peer, names in self.devices.items():
            await anyio.lowlevel.checkpoint()
            sizes = verbs.message_sizes(min(limits[self.rank][peer], limits[peer][self.rank]))
            cables = self.cables[peer] = Cables(self.library, names, sizes)
            addresses[peer] = [cables.address(k) for k in range(len(names))]
        return addresses

    async def connect(self, addresses: list[Any]) -> None:
        for peer, k in self.ends():
            await anyio.lowlevel.checkpoint()
            self.cables[peer].connect(k, addresses[peer][self.rank][k])

    async def greet(self) -> None:
        for peer, k in self.ends():
            self.cables[peer].greet(k, self.greeting(self.rank, peer, k))

    async def listen(self, patience: float, *, is_last: bool) -> bool:
        """Whether the right greeting comes up each cable. All have been sent by now."""
        heard = dict.fromkeys(self.ends(), b"")
        deadline = anyio.current_time() + patience
        while True:
            is_late = anyio.current_time() > deadline
            for peer, k in self.ends():
                heard[peer, k] = heard[peer, k] or self.cables[peer].listen(k)
            if all(heard.values()) or is_late:
                break
            await anyio.sleep(0.002)
        problems = [
            self.miswired(peer, k, greeting)
            for (peer, k), greeting in heard.items()
            if greeting != self.greeting(peer, self.rank, k)
        ]
        if problems and is_last:
            self.failed.update(peer for (peer, _), greeting in heard.items() if not greeting)
            raise ConfigError("\n".join(problems))
        return not problems

    def end_name(self, rank: int, peer: int, k: int) -> str:
        return f"{self.matrix[rank][peer][k]} of rank {rank}"

    def greeting(self, sender: int, receiver: int, k: int) -> bytes:
        return f"{self.job}{self.end_name(sender, receiver, k)}".encode()

    def miswired(self, peer: int, k: int, greeting: bytes) -> str:
        near, far = self.devices[peer][k], self.end_name(peer, self.rank, k)
        text = greeting.decode(errors="replace")
        if text.startswith(self.job):
            finding = f"{near} is cabled to {text.removeprefix(self.job)}, not to {far}"
        else:
            finding = f"{near} hears nothing from {far}, so they seem not to share a cable"
        return f"{finding}. Uncross the cables, or correct the matrix."
