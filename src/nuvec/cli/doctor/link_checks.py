"""`--connect`: forms the group, and times each wire or cable in a group that uses only that one.

All of it runs on the service loop, and makes only calls that MLX's wire can carry too.
"""

import dataclasses
import itertools
import time
from typing import Any

import msgspec
import numpy as np

from nuvec import Group
from nuvec.api.forming import form
from nuvec.api.internal import address_of, unanswered_wires
from nuvec.cli.doctor.discovery_checks import found_ring
from nuvec.cli.doctor.local_checks import Job, cables_in_use
from nuvec.cli.doctor.report import Link, Report, mark_outliers
from nuvec.config.addresses import Address
from nuvec.config.environment import DiscoverySetup, JacclSetup, RingSetup, Setup
from nuvec.config.options import Options
from nuvec.errors import ConfigError, NuvecError

_SPARE_SECONDS = 30.0  # how long a rank may wait, beyond `timeout`, for its turn
_LATENCY_TRIPS = 50
_BANDWIDTH_TRIPS = 5
_SIZES = (64 << 10, 256 << 10, 1 << 20, 4 << 20)
_LONG_TRIP = 0.1  # seconds; a slow link gets fewer trips and smaller ones
_SUMMED = 1 << 20  # elements: enough to use every wire
_SHARED_BYTES = 1024


async def run(report: Report, job: Job) -> None:
    """Fill in `report.formed` and `report.links`. A `NuvecError` becomes one of its problems."""
    setup = job.setup
    op_timeout = job.options.timeout + _SPARE_SECONDS
    options = dataclasses.replace(job.options, op_timeout=op_timeout, min_size=None)
    report.formed = False
    try:
        if isinstance(setup, RingSetup) and setup.size > 1:
            await _try_ring(report, setup, options)
        elif isinstance(setup, DiscoverySetup) and setup.size > 1:
            async with found_ring(setup, options) as ring:
                await _try_ring(report, ring, options)
        elif isinstance(setup, JacclSetup) and _most_cables(setup) > 1:
            # Forming tests every cable, and its error names those that fail.
            await _try_group(report, setup, options, timed=False)
            await _try_cables(report, setup, options)
        else:
            await _try_group(report, setup, options, timed=True)
    except NuvecError as error:
        for problem in str(error).splitlines() if isinstance(error, ConfigError) else [error]:
            report.add_problem(problem)
    report.links = mark_outliers(sorted(report.links, key=lambda link: (link.ranks, link.number)))
    for link in report.links:
        if link.odd:
            report.add_warning(
                f"the link between ranks {link.ranks[0]} and {link.ranks[1]} ({link.via}) is far "
                "slower than the others. If it is so again on idle machines, check that it is not "
                "on Wi-Fi, and try another cable or port."
            )


async def _try_group(report: Report, setup: Setup, options: Options, timed: bool) -> None:
    async with await form(setup, options) as group:
        report.formed = True
        if timed:
            await _time_links(report, group, _links(group, setup, 0), 0)
        await check_sum(report, group)


async def _try_ring(report: Report, setup: RingSetup, options: Options) -> None:
    following = (setup.rank + 1) % setup.size
    async with await form(setup, options) as group:
        report.formed = True
        await check_sum(report, group)
        silent = unanswered_wires(group, following)
        own = [wire not in silent for wire in range(len(setup.hosts[following]))]
        gathered = await _all_gather_json(group, own)
        # For each rank, whether each of its addresses answers the rank before it.
        answers: list[list[bool]] = [gathered[-1], *gathered[:-1]]
        count = max(map(len, answers))
        if count == 1:
            return await _time_links(report, group, _links(group, setup, 0), 0)
    for wire in range(count):
        _note_dead_wires(report, setup, answers, wire)
        try:
            await _try_wire(report, setup, options, answers, wire)
        except NuvecError as error:
            report.add_problem(f"on wire {wire}, {error}")


def _note_dead_wires(
    report: Report, setup: RingSetup, answers: list[list[bool]], wire: int
) -> None:
    for rank, answered in enumerate(answers):
        if answered[wire : wire + 1] == [False]:
            dialler, via = (rank - 1) % setup.size, str(_address(setup, rank, wire))
            report.links.append(Link((dialler, rank), wire, via, 0, 0, state="down"))
            report.add_problem(
                f"on wire {wire}, rank {dialler} has no answer from rank {rank} at {via}. A job "
                "would go on over the other wires. Check the cable, the address and the firewall."
            )


async def _try_wire(
    report: Report, setup: RingSetup, options: Options, answers: list[list[bool]], wire: int
) -> None:
    """A rank that lacks this wire keeps another, untimed, so that the ring stays whole."""
    works = [answered[wire : wire + 1] == [True] for answered in answers]
    if not any(works):
        return
    chosen = [wire if has else each.index(True) for has, each in zip(works, answers, strict=True)]
    hosts = [[_address(setup, rank, number)] for rank, number in enumerate(chosen)]
    async with await form(RingSetup(hosts, setup.rank), options) as group:
        links = {pair: via for pair, via in _links(group, setup, wire).items() if works[pair[1]]}
        if group.size == 2:  # Its one link has a wire for each path, in either direction.
            has_two = len(group.stats()["links"][1 - group.rank]["wires"]) > 1
            ends = [0, 1] if has_two else [int(works[1])]
            links = {(0, 1): " and ".join(address_of(group, end) for end in ends)}
        await _time_links(report, group, links, wire)


def _address(setup: RingSetup, rank: int, wire: int) -> Address:
    """This rank's file may list fewer for a rank than that of the one that dials it."""
    return setup.hosts[rank][: wire + 1][-1]


def _most_cables(setup: JacclSetup) -> int:
    return max(len(names) for row in cables_in_use(setup) for names in row)


async def _try_cables(report: Report, setup: JacclSetup, options: Options) -> None:
    for number in range(_most_cables(setup)):
        # A pair with fewer cables keeps its first, untimed, so that the group keeps its shape.
        matrix = tuple(
            tuple(names[number : number + 1] or names[:1] for names in row) for row in setup.devices
        )
        async with await form(dataclasses.replace(setup, devices=matrix), options) as group:
            await _time_links(report, group, _links(group, setup, number), number)


async def check_sum(report: Report, group: Group) -> None:
    ramp = np.arange(_SUMMED, dtype=np.int64)
    total = await group.all_sum(ramp + group.rank)
    if wrong := np.count_nonzero(total != ramp * group.size + sum(range(group.size))):
        report.add_problem(
            f"a test sum was wrong in {wrong} of {_SUMMED} elements. Check that every rank runs "
            "`nuvec doctor --connect`; if so, something on the way damages data."
        )


def _links(group: Group, setup: Setup, number: int) -> dict[tuple[int, int], str]:
    """Each pair of ranks that has a link of this number, and the link's address or devices."""
    if isinstance(setup, JacclSetup):
        cables = cables_in_use(setup)
        return {
            (a, b): f"{cables[a][b][number]} to {cables[b][a][number]}"
            for a, b in itertools.combinations(range(setup.size), 2)
            if number < len(cables[a][b])
        }
    firsts = range(group.size if group.size > 2 else group.size - 1)
    pairs = [(rank, (rank + 1) % group.size) for rank in firsts]
    return {(a, b): address_of(group, b) for a, b in pairs}


async def _time_links(
    report: Report, group: Group, links: dict[tuple[int, int], str], number: int
) -> None:
    """One link at a time, while the other ranks wait for its figures."""
    for (first, second), via in links.items():
        link = None
        if group.rank == first:
            figures = await _measure(group, second)
            link = Link((first, second), number, via, *figures, group.stats()["transports"][second])
        elif group.rank == second:
            await _echo(group, first)
        report.links.append(msgspec.convert((await _all_gather_json(group, link))[first], Link))


async def _all_gather_json(group: Group, value: object) -> list[Any]:
    """`all_gather_object` for a small value, in a form that MLX's wire can carry."""
    padded = msgspec.json.encode(value).ljust(_SHARED_BYTES)
    rows = await group.all_gather(np.frombuffer(padded, np.uint8)[None])
    try:
        return [msgspec.json.decode(row.tobytes()) for row in rows]
    except ValueError:
        raise ConfigError("another rank is not running `nuvec doctor --connect`") from None


async def _measure(group: Group, peer: int) -> tuple[float, float]:
    """The one-way latency in µs, and the bandwidth in GB/s."""
    trip = await _best_trip(group, peer, 8, 2)
    trip = min(trip, await _best_trip(group, peer, 8, _LATENCY_TRIPS if trip < _LONG_TRIP else 2))
    for size in _SIZES:
        if (long_trip := await _best_trip(group, peer, size, 2)) > _LONG_TRIP:
            break
    long_trip = min(long_trip, await _best_trip(group, peer, size, _BANDWIDTH_TRIPS))
    await group.send(np.zeros(2, np.int64), peer)
    return trip / 2 * 1e6, 2 * size / long_trip / 1e9


async def _best_trip(group: Group, peer: int, size: int, trips: int) -> float:
    await group.send(np.array([size, trips], np.int64), peer)
    payload, seconds = np.ones(size, np.uint8), []
    for _ in range(trips):
        start = time.perf_counter()
        await group.send(payload, peer)
        await group.recv_like(payload, peer)
        seconds.append(time.perf_counter() - start)
    return min(seconds)


async def _echo(group: Group, peer: int) -> None:
    while True:
        size, trips = (await group.recv(2, np.int64, peer)).tolist()
        if not trips:
            return
        for _ in range(trips):
            await group.send(await group.recv(size, np.uint8, peer), peer)
