"""torch's store, as one through which the ranks of a new group swap their addresses.

A store can outlive a group, so it may hold the entries of an earlier one with the same name. Each
rank therefore writes a fresh nonce, and then a digest of the nonces that it has read. An entry
with this rank's own digest was written by a rank that has seen this attempt.

The store has no authentication. Whoever can write to it can keep a group from forming, but it
carries no key and no option.
"""

import hashlib
import secrets
import socket
import time
from typing import Any

import msgspec
import torch.distributed as dist

from nuvec.config.addresses import Address
from nuvec.config.options import ADVERTISE, Options
from nuvec.errors import ConfigError, GroupTimeoutError
from nuvec.forming.addresses import Card
from nuvec.net import names

_FIRST_PAUSE_SECONDS = 0.001
_LONGEST_PAUSE_SECONDS = 0.1


class _Entry(msgspec.Struct):
    nonce: str
    digest: str
    values: list[bytes]  # what the rank has given to each gather so far


class TorchStore:
    """Its gathers block, and share one deadline."""

    def __init__(self, store: Any, rank: int, size: int, seconds: float, options: Options) -> None:
        self.size, self.card = size, _own_card(store, rank).advertising(_advertised(options))
        self._store, self._seconds, self._deadline = store, seconds, time.monotonic() + seconds
        self._keys = [f"nuvec/{each}" for each in range(size)]
        self._own = _Entry(secrets.token_hex(16), "", [])

    async def all_gather(self, data: bytes) -> list[bytes]:
        own, turn, pause = self._own, len(self._own.values), _FIRST_PAUSE_SECONDS
        own.values.append(data)
        self._write()
        while True:
            entries = self._read()
            if entries and (digest := _digest(entries)) != own.digest:
                own.digest, entries[self.card.rank], pause = digest, own, _FIRST_PAUSE_SECONDS
                self._write()
            missing = [
                rank
                for rank, entry in enumerate(entries)
                if entry.digest != own.digest or len(entry.values) <= turn
            ]
            if entries and not missing:
                return [entry.values[turn] for entry in entries]
            if time.monotonic() >= self._deadline:
                raise self._timed_out(missing)
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)

    def _write(self) -> None:
        self._store.set(self._keys[self.card.rank], msgspec.json.encode(self._own))

    def _read(self) -> list[_Entry]:
        """Every rank's, or none."""
        if not self._store.check(self._keys):
            return []
        try:
            return [msgspec.json.decode(e, type=_Entry) for e in self._store.multi_get(self._keys)]
        except msgspec.DecodeError as error:
            raise ConfigError(
                f"torch's store holds an address that cannot be read ({error}). Do all ranks have "
                "the same version of nuvec?"
            ) from None

    def _timed_out(self, missing: list[int]) -> GroupTimeoutError:
        missing = missing or [r for r, key in enumerate(self._keys) if not self._store.check([key])]
        return GroupTimeoutError(
            f"rank {self.card.rank} waited {self._seconds:g} s at torch's store for rank(s) "
            f"{', '.join(map(str, missing))}. Every member must make the group, and all "
            "must make their groups in the same order.",
            missing,
        )


def _digest(entries: list[_Entry]) -> str:
    return hashlib.sha256(" ".join(entry.nonce for entry in entries).encode()).hexdigest()


def _advertised(options: Options) -> Address | None:
    address = Address.parse_advertised(options.advertise) if options.advertise else None
    if address and address.port:
        raise ConfigError(
            f"{ADVERTISE} has a port, but each group that meets at torch's store needs one of its "
            "own. Give only the host, or if there is one group, set NUVEC_DISTRIBUTED_RENDEZVOUS."
        )
    return address


def _own_card(store: Any, rank: int) -> Card:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if not isinstance(store, dist.TCPStore):
        return Card.with_no_hub(rank)
    if names.is_own(store.host):
        return Card.at_hub(rank)
    problem = None
    for family, kind, _, _, target in socket.getaddrinfo(
        store.host, store.port, type=socket.SOCK_DGRAM
    ):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(target)  # This sends nothing, and only chooses the route.
                return Card(rank, names.host_of(probe.getsockname()), names.host_of(target))
        except OSError as error:
            problem = error
    raise ConfigError(f"this machine has no route to torch's store at {store.host}: {problem}")
