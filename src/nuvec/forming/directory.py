"""Where the ranks of a job that heals listen: as a hostfile says, or as their own records do."""

import socket
from collections.abc import Callable, Mapping
from typing import Protocol

from nuvec.config.addresses import Address
from nuvec.config.environment import JacclSetup, RankedSetup, RingSetup
from nuvec.config.options import Options
from nuvec.errors import ConfigError
from nuvec.forming.addresses import listen_on
from nuvec.net import loopback, names, sockets
from nuvec.wire.membership import Record


class Finder(Protocol):
    """Discovery, which follows the ranks from address to address while the job lasts."""

    is_overdue: bool  # it has waited for the job's first `form_timeout` already
    on_job_end: Callable[[], None]

    def addresses_of(self, rank: int) -> list[Address]: ...

    def close(self) -> None: ...


def known_addresses(setup: RankedSetup) -> dict[int, list[Address]]:
    """Those that the variables give: every rank's, or only rank 0's."""
    if isinstance(setup, RingSetup):
        return dict(enumerate(setup.hosts))
    return {0: [setup.coordinator if isinstance(setup, JacclSetup) else setup.address]}


class Directory:
    def __init__(
        self, setup: RankedSetup, records: Mapping[int, Record], finder: Finder | None = None
    ) -> None:
        """`records` is kept up to date by its owner."""
        self.own_hosts: dict[int, str] = {}  # this rank's IP address on its last link to each
        self.absent: list[Address] = []  # those of its addresses that `listen` could not bind
        self._rank, self._known, self._records = setup.rank, known_addresses(setup), records
        self._finder = finder
        self._has_hostfile = isinstance(setup, RingSetup)

    def addresses_of(self, rank: int) -> list[Address]:
        """One per wire, or none if it has never been heard of."""
        if self._finder:
            return self._finder.addresses_of(rank)
        if rank in self._known:
            return self._known[rank]
        if (address := self._published(rank)) is None:
            return []
        host = address.host
        if address.is_wildcard:  # It is on rank 0's machine.
            host = self._known[0][0].host if self._rank else "127.0.0.1"
        elif address.is_link_local:
            host = names.in_zone_of(host, self.own_hosts.get(rank, self.own_hosts.get(0, "")))
            if "%" not in host:
                return []  # until it has dialled this rank
        return [Address(host, address.port)]

    def describe(self, rank: int) -> str:
        return ", ".join(str(address) for address in self.addresses_of(rank) if address.port)

    @property
    def can_listen(self) -> bool:
        """With no address of its own, a rank must first have met rank 0."""
        return self._rank in self._known or bool(0 in self.own_hosts and self._published(0))

    async def listen(self, bound: list[socket.socket], options: Options) -> str:
        """Fill `bound`, unless it has sockets. Returns the address for this rank's record."""
        rank = self._rank
        if options.advertise and not (self._has_hostfile or bound):
            advertised = Address.parse_advertised(options.advertise)
            port = advertised.port if rank else self._known[0][0].port
            host = loopback.host_behind(advertised if rank else self._known[0][0], options)
            bound.append(await listen_on(host, port, rank, options))
            if rank:
                return str(Address(advertised.host, bound[0].getsockname()[1]))
        elif rank not in self._known:
            root, own = self._published(0), self.own_hosts[0]
            assert root is not None
            # A rank that came by loopback must be as reachable as rank 0.
            host = root.host if names.is_loopback(own) else own
            bound.append(await listen_on(host, 0, rank, options))
        elif not bound:
            peers = [each for peer, host in self._known.items() if peer != rank for each in host]
            self.absent = await sockets.listen_on_some(
                self._known[rank], bound, rank, options, peers
            )
        local = [sock.getsockname() for sock in bound]
        addresses = [Address(names.host_of(name), name[1]) for name in local]
        return str(min(addresses, key=lambda address: address.is_loopback))

    def _published(self, rank: int) -> Address | None:
        try:
            return Address.parse(self._records[rank].address)
        except (KeyError, ConfigError):
            return None
