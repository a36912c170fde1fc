"""Hostfiles: for each rank of a ring, the addresses that it listens on.

Three shapes are read:

    [["10.0.0.1:32323"], ["10.0.0.2:32323"]]          MLX's; each address of a rank is one wire
    ["0.0.0.0:32323", "10.0.0.2:32323"]               flat; one wire
    [{"ips": ["10.0.0.1"]}, {"ips": ["10.0.0.2"]}]    mlx.launch's own; also under "hosts"
"""

import itertools
import operator
import os
import re
from collections.abc import Sequence
from typing import Any

from nuvec.config import launcher_file, textfile
from nuvec.config.addresses import LAST_PORT, Address, checked_host
from nuvec.config.textfile import described, located
from nuvec.errors import ConfigError

FIRST_LAUNCHER_PORT = 32323
MAX_WIRES = 64  # a handshake has one bit for each

_EXAMPLE = '[["10.0.0.1:32323"], ["10.0.0.2:32323"]]'
ONE_RANK = (
    "Addresses in one pair of brackets are the wires of one rank. For several machines, give each "
    f"its own pair, as in {_EXAMPLE}."
)


def parse(text: str) -> list[list[str]]:
    """The `hosts` for `init_with` from a hostfile's text: per rank, its list of addresses.

    Blank text, which is what `mlx.launch` writes for one rank, gives `[[]]`. Raises `ConfigError`,
    with the place and the cause, for anything that is not a hostfile.
    """
    if not isinstance(text, str):
        raise TypeError(f"parse takes text, not {described(text)}; for a file, use hostfile.load")
    if textfile.is_blank(text):
        return [[]]
    document = textfile.parse_json(text)
    if (machines := launcher_file.machines(document)) is not None:
        launcher_file.refuse_ports(document)
        document = _with_ports(machines)
    return [[str(address) for address in wires] for wires in _ranks(document)]


def load(path: str | os.PathLike[str]) -> list[list[str]]:
    """Like `parse`, from a file in UTF-8, UTF-16 or UTF-32. Errors name the file."""
    with located(f"hostfile {os.fspath(path)}"):
        return parse(textfile.read(path))


def checked(hosts: object, rank: int) -> list[list[Address]]:
    """The addresses in `hosts`, once it is sure that `rank` can take its place among them."""
    if isinstance(hosts, str | bytes | os.PathLike):
        raise TypeError(
            "hosts must be a list with each rank's addresses; for a file, pass hostfile.load(path)"
        )
    if isinstance(rank, bool) or not hasattr(rank, "__index__"):
        raise TypeError(f"rank must be an int, not {described(rank)}")
    rank = operator.index(rank)
    if isinstance(hosts, list | tuple) and len(hosts) == 1 and _is_empty_list(hosts[0]):
        if rank != 0:
            raise ConfigError(
                f"the hostfile is empty, which means a group of one, so there is no rank {rank}"
            )
        return [[]]
    ranks = _ranks(hosts)
    if rank > 0 and len(ranks) == 1 and len(ranks[0]) > 1:
        raise ConfigError(f"rank {rank} is out of range: there is 1 rank, numbered 0. {ONE_RANK}")
    check_rank(rank, len(ranks))
    if len(ranks) > 1:
        _refuse_placeholder(ranks, rank, "this rank listens there")
        _refuse_placeholder(ranks, (rank + 1) % len(ranks), f"rank {rank} dials it")
    return ranks


def check_rank(rank: int, size: int) -> None:
    """Raise `ConfigError` unless a group of `size` has such a rank."""
    if not 0 <= rank < size:
        ranks = "is 1 rank, numbered 0" if size == 1 else f"are {size} ranks, 0 to {size - 1}"
        raise ConfigError(f"rank {rank} is out of range: there {ranks}")


def _with_ports(machines: list[dict[str, Any]]) -> list[list[Address]]:
    ports = itertools.count(FIRST_LAUNCHER_PORT)
    ranks = []
    for rank, machine in enumerate(machines):
        ips = machine.get("ips")
        if not ips:
            advice = (
                "The file looks meant for JACCL: give it as MLX_IBV_DEVICES, not as MLX_HOSTFILE."
                if any(other.get("rdma") for other in machines)
                else 'Give it one in "ips".'
            )
            raise ConfigError(f"rank {rank} has no address. {advice}")
        ips = ips if isinstance(ips, list) else [ips]
        with located(f"rank {rank}"):
            chosen = _chosen_port(machine)
        with located(f'rank {rank}, "ips"'):
            # A chosen port still counts, so that it does not move those of later ranks.
            counted = [next(ports) for _ in ips]
            ranks.append([_with_port(ip, chosen or n) for ip, n in zip(ips, counted, strict=True)])
    return ranks


def _chosen_port(machine: dict[str, Any]) -> int | None:
    launcher_file.refuse_ports(machine, but="port")
    port = machine.get("port")
    if port is None:
        return None
    if not re.fullmatch(r"[0-9]{1,5}", str(port).strip()) or not 0 < int(port) <= LAST_PORT:
        raise ConfigError(
            f'"port" must be a whole number from 1 to {LAST_PORT}, not {described(port)}'
        )
    return int(port)


def _with_port(ip: object, port: int) -> Address:
    if not isinstance(ip, str):
        raise ConfigError(f"expected an IP address in quotes, not {described(ip)}")
    if ip.count(":") == 1:
        raise ConfigError(
            f"{described(ip)} has a port, but this shape of file counts them from "
            f'{FIRST_LAUNCHER_PORT}. To choose ports, add "port", or write {_EXAMPLE}.'
        )
    if port > LAST_PORT:
        raise ConfigError(f"too many addresses to count ports from {FIRST_LAUNCHER_PORT}")
    return Address(checked_host(ip), port)


def _ranks(hosts: object) -> list[list[Address]]:
    if not isinstance(hosts, list | tuple):
        raise ConfigError(f"expected a list such as {_EXAMPLE}, not {described(hosts)}")
    if not hosts:
        raise ConfigError(f"the list is empty, so it has no ranks. Write one like {_EXAMPLE}.")
    ranks = [_wires(rank, entry) for rank, entry in enumerate(hosts)]
    for rank, wires in enumerate(ranks):
        if len(wires) > MAX_WIRES:
            raise ConfigError(f"rank {rank} has {len(wires)} addresses. The limit is {MAX_WIRES}.")
    _refuse_repeats(ranks)
    return ranks


def _wires(rank: int, entry: object) -> list[Address]:
    items: Sequence[object] = entry if isinstance(entry, list | tuple) else [entry]
    if entry is None or not items:
        raise ConfigError(f'rank {rank} has no address. Give it one, as "host:port".')
    if any(item is None for item in items):
        raise ConfigError(
            f"rank {rank} has null for an address. If this is a device matrix for JACCL, "
            "give it as MLX_IBV_DEVICES, not as MLX_HOSTFILE."
        )
    wires = []
    for number, item in enumerate(items, start=1):
        with located(f"rank {rank}, address {number}" if len(items) > 1 else f"rank {rank}"):
            if not isinstance(item, str | Address):
                raise ConfigError(f'expected "host:port", not {described(item)}')
            wires.append(Address.parse(str(item)))
    return wires


def _refuse_repeats(ranks: list[list[Address]]) -> None:
    owners: dict[Address, int] = {}
    for rank, wires in enumerate(ranks):
        for address in wires:
            if address in owners and address.port != 0:
                first = owners[address]
                whose = f"rank {rank}" if first == rank else f"rank {first} and rank {rank}"
                raise ConfigError(
                    f"{address} is given twice, for {whose}. Change one of the ports."
                )
            owners[address] = rank


def _refuse_placeholder(ranks: list[list[Address]], rank: int, use: str) -> None:
    for address in ranks[rank]:
        if address.port == 0:
            raise ConfigError(
                f"rank {rank} has port 0 in {address}, but {use}. Port 0 only marks a rank that "
                f"is never dialled; use a port from 1 to {LAST_PORT}."
            )


def _is_empty_list(value: object) -> bool:
    return isinstance(value, list | tuple) and not value
