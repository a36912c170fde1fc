"""Show what every rank of a running job is doing, and which one holds up the rest.

Run it with the job's variables and key. With none, it finds the job that `nuvec launch` has started
on this machine. The exit status is 0 if all ranks are well, and 1 otherwise.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import textwrap
from collections.abc import Iterator

from nuvec import AuthenticationError, NuvecError, Options, wait
from nuvec.api.internal import RankStatus, Status, status_at
from nuvec.cli import running_jobs
from nuvec.cli.arguments import UsageError, positive_int
from nuvec.config import environment, hostfile, keys, variables
from nuvec.config.addresses import DATA_PORTS, Address
from nuvec.config.options import DISCOVER, JOB
from nuvec.config.textfile import located

_CALLS_SHOWN = 8
_DISCOVERED = [Address("127.0.0.1", port) for port in DATA_PORTS]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print what group.status() gives")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--job", type=positive_int, metavar="PID", help="the job of the launcher with this id")
    add("--address", metavar="HOST:PORT", help="ask the rank that listens there")


def run(args: argparse.Namespace) -> int:
    try:
        status = _ask(*_target(args))
    except (NuvecError, UsageError) as error:
        summary = str(error)
        status = Status(
            well=False, summary=summary, holding_up=[], slowest=None, calls_compared=0, ranks=[]
        )
        if not args.json:
            raise UsageError("\n".join(map(_escaped, summary.split("\n"))), 1) from None
    print(json.dumps(status, indent=2) if args.json else "\n".join(map(_escaped, _lines(status))))
    return 0 if status["well"] else 1


def _ask(addresses: list[Address], options: Options, met_at: list[Address]) -> Status:
    try:
        return wait(status_at(addresses, options, met_at))
    except AuthenticationError:
        # The user's key file cannot be unset, and the job may not have read it.
        if options.key and not variables.first_set(keys.KEY, keys.KEY_FILE):
            with contextlib.suppress(NuvecError):
                return wait(status_at(addresses, dataclasses.replace(options, key=None), met_at))
        raise


def _target(args: argparse.Namespace) -> tuple[list[Address], Options, list[Address]]:
    if args.address:
        return [], Options.from_env(), [Address.parse(args.address)]
    addresses, met_at = ([], []) if args.job else _described()
    if addresses or met_at:
        return addresses, Options.from_env(), met_at
    jobs = running_jobs.find()
    chosen = [job for job in jobs if args.job in (None, job.pid)]
    if len(chosen) == 1:
        (job,) = chosen
        if not job.addresses:
            return _DISCOVERED, dataclasses.replace(Options.from_env(), job=job.name), []
        options = Options(key=job.key) if job.key else Options(wire="mlx")
        return list(map(Address.parse, job.addresses)), options, []
    if not jobs:
        raise UsageError(
            "`nuvec launch` is running no job of this user here. For any other job, set its "
            f"{environment.HOSTFILE}, {environment.RENDEZVOUS} or "
            f"{environment.JACCL_COORDINATOR[0]}, and its key. For a rank here that was found by "
            f"discovery, set {DISCOVER} or {JOB}."
        )
    problem = f"no launcher has the id {args.job}" if args.job else "several jobs are running"
    choices = (f"  --job {job.pid}  {textwrap.shorten(job.command, 100)}" for job in jobs)
    raise UsageError("\n".join([f"{problem}. Choose one:", *choices]))


def _described() -> tuple[list[Address], list[Address]]:
    """Where the variables say that ranks listen, and where they met. It needs no rank's number."""
    addresses, met_at = [], []
    if environment.HOSTFILE in os.environ:
        hosts = hostfile.load(variables.path(environment.HOSTFILE))
        addresses = [Address.parse(each) for host in hosts for each in host]
    for names in (environment.JACCL_COORDINATOR, [environment.RENDEZVOUS]):
        if name := variables.first_set(*names):
            with located(name):
                met_at.append(Address.parse(os.environ[name]))
    if variables.first_set(DISCOVER, JOB) and not (addresses or met_at):
        addresses = _DISCOVERED
    return [each for each in addresses if each.port], [each for each in met_at if each.port]


def _lines(status: Status) -> Iterator[str]:
    yield status["summary"]
    if (slowest := status["slowest"]) is not None:
        rank = status["ranks"][slowest]
        yield (
            f"Slowest: rank {slowest} ({rank['address']}) came last to {rank['arrived_last']} of "
            f"the latest {status['calls_compared']} collectives, by {rank['late_seconds']:.3f} s "
            "in all."
        )
    yield ""
    for rank in status["ranks"]:
        yield from _rank_lines(rank, len(status["ranks"]))


def _rank_lines(rank: RankStatus, size: int) -> Iterator[str]:
    def where(group: list[int]) -> str:
        return "" if group == list(range(size)) else f", in the group of {_ranks(group)}"

    process = f"process {rank['pid']} on {rank['host']}" if rank["pid"] else ""
    details = ", ".join(filter(None, [rank["address"], process]))
    yield f"rank {rank['rank']}  {rank['state']:8} {details}".rstrip()
    for line in (rank["error"] or "").splitlines():
        yield f"    {line}"
    shown = rank["calls"][:_CALLS_SHOWN]
    for call in shown:
        whom = f", waits for {_ranks(call['waits_for'])}" if call["waits_for"] else ""
        yield f"  {call['seconds']:7.1f} s  {call['description']}{where(call['group'])}{whom}"
    if more := rank["calls_in_flight"] - len(shown):
        yield f"{'':13}and {more:,} more"
    for each in rank["unclaimed"]:
        tags = ", ".join("no tag" if tag is None else f"tag {tag!a}" for tag in each["tags"])
        yield (
            f"  {each['seconds']:7.1f} s  unclaimed: {each['count']:,} message"
            f"{'s' * (each['count'] != 1)} of {each['bytes']:,} bytes from rank {each['sender']}"
            f"{where(each['group'])}, with {tags}"
        )
    for link in rank["links"]:
        for number, wire in enumerate(link["wires"]):
            figures = [
                " to ".join(filter(None, wire["addresses"])),
                f"{wire['rate'] * 8e-6:,.0f} Mbit/s" if wire["rate"] else "",
                f"{wire['delay'] * 1e3:.2f} ms" if wire["delay"] else "",
                "encrypted" if wire["encrypted"] else "",
            ]
            name = f"wire {number} to rank {link['peer']}"
            yield f"  {wire['state']:>9}  {', '.join(filter(None, [name, *figures]))}"


def _ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def _escaped(line: str) -> str:
    """A tag, a host's name or an error could otherwise move the cursor, or forge a line."""
    return "".join(letter if " " <= letter <= "~" else ascii(letter)[1:-1] for letter in line)
