"""The ranks of a new group swap their addresses through torch's store.

A store can outlive a group, so it may hold the entries of an earlier one with the same name. Each
rank therefore writes a fresh nonce, and then a digest of the nonces that it has read. An entry
with this rank's own digest was written by a rank that has seen this attempt.

The store has no authentication. Whoever can write to it can keep a group from forming, but it
carries no key and no option.
"""

import contextlib
import hashlib
import secrets
import socket
import time
from typing import Annotated, Any

import msgspec
import torch.distributed as dist

from nuvec.config.addresses import Address
from nuvec.config.options import ADVERTISE, Options, keeps_to_loopback
from nuvec.errors import ConfigError, GroupTimeoutError
from nuvec.net import loopback, names, service, sockets

_LOOPBACK = "127.0.0.1"
_FIRST_PAUSE_SECONDS = 0.001
_LONGEST_PAUSE_SECONDS = 0.1


class Place(msgspec.Struct, frozen=True):
    host: str  # at which other machines find this rank. Empty on the machine of a TCP store
    store: str = ""  # the address at which it reaches a TCP store
    machine: str = ""  # its host name, under any other store

    def is_beside(self, other: "Place") -> bool:
        """Whether they are on one machine. Its ranks may resolve its name differently."""
        return self.machine == other.machine if self.machine else self == other


class Entry(msgspec.Struct, frozen=True):
    nonce: str
    place: Place
    digest: str = ""
    port: Annotated[int, msgspec.Meta(ge=0, le=65535)] = 0


def swap_addresses(
    store: Any, rank: int, size: int, seconds: float, options: Options
) -> tuple[socket.socket, list[list[Address]]]:
    """This rank's listening socket, and every rank's address."""
    keys = [f"nuvec/{each}" for each in range(size)]
    deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE_SECONDS
    own = Entry(secrets.token_hex(16), _advertising(_own_place(store), options.advertise))
    store.set(keys[rank], msgspec.json.encode(own))
    with contextlib.ExitStack() as listening:
        while True:
            entries = (
                [_decoded(each) for each in store.multi_get(keys)] if store.check(keys) else []
            )
            places = [entry.place for entry in entries]
            if entries and (digest := _digest(entries)) != own.digest:
                listening.close()
                place, host = _opened(places, rank, options)
                listener = listening.enter_context(_listen(host, rank, options))
                own = Entry(own.nonce, place, digest, listener.getsockname()[1])
                store.set(keys[rank], msgspec.json.encode(own))
                entries[rank], places[rank], pause = own, place, _FIRST_PAUSE_SECONDS
            if entries and all(entry.digest == own.digest for entry in entries):
                hosts = [
                    [Address(dialling_host(places, rank, peer), entry.port)]
                    for peer, entry in enumerate(entries)
                ]
                listening.pop_all()
                return listener, hosts
            if time.monotonic() >= deadline:
                missing = [each for each, entry in enumerate(entries) if entry.digest != own.digest]
                missing = missing or [each for each in range(size) if not store.check([keys[each]])]
                raise GroupTimeoutError(
                    f"rank {rank} waited {seconds:g} s at torch's store for rank(s) "
                    f"{', '.join(map(str, missing))}. Every member must make the group, and all "
                    "must make their groups in the same order.",
                    missing,
                )
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)


def _opened(places: list[Place], rank: int, options: Options) -> tuple[Place, str]:
    """What this rank tells the others in the end, and the host to listen on."""
    place = places[rank]
    if all(map(place.is_beside, places)):
        return place, _LOOPBACK
    if options.advertise:
        return place, loopback.host_behind(Address(place.host, 0), options)
    if keeps_to_loopback(options):
        raise loopback.refusal("join ranks on other machines")
    if place.machine:
        place = Place(_address_of(place.machine), machine=place.machine)
    return place, listening_host(places, rank)


def listening_host(places: list[Place], rank: int) -> str:
    if all(map(places[0].is_beside, places)):
        return _LOOPBACK
    if places[rank].store:
        return places[rank].host
    # The others come by a name or an address of this machine that only they know.
    return "::" if any(":" in place.host for place in places) else "0.0.0.0"


def dialling_host(places: list[Place], rank: int, peer: int) -> str:
    """The address at which `rank` finds `peer`."""
    # In a job on several machines, a rank that is away from a TCP store has no loopback listener.
    if all(map(places[peer].is_beside, places if places[peer].store else [places[rank]])):
        return _LOOPBACK
    return places[peer].host or places[rank].store or _LOOPBACK


def _advertising(place: Place, advertise: str | None) -> Place:
    if advertise is None:
        return place
    address = Address.parse_advertised(advertise)
    if address.port:
        raise ConfigError(
            f"{ADVERTISE} has a port, but each group that meets at torch's store needs one of its "
            "own. Give only the host, or if there is one group, set NUVEC_DISTRIBUTED_RENDEZVOUS."
        )
    return msgspec.structs.replace(place, host=address.host, machine="")


def _own_place(store: Any) -> Place:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if not isinstance(store, dist.TCPStore):
        return Place(socket.gethostname(), machine=socket.gethostname())
    if names.is_own(store.host):
        return Place("")
    problem = None
    for family, kind, _, _, target in socket.getaddrinfo(
        store.host, store.port, type=socket.SOCK_DGRAM
    ):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(target)  # This sends nothing, and only chooses the route.
                own, theirs = names.host_of(probe.getsockname()), names.host_of(target)
        except OSError as error:
            problem = error
        else:
            return Place("") if own == theirs or names.is_loopback(own) else Place(own, theirs)
    raise ConfigError(f"this machine has no route to torch's store at {store.host}: {problem}")


def _address_of(own_name: str) -> str:
    """For other machines to dial. If it is not known at once, they resolve the name themselves."""
    if not names.is_multicast(own_name):
        found = service.in_own_thread(lambda: socket.gethostbyname(own_name), "nuvec-resolver")
        with contextlib.suppress(OSError):
            if not names.is_loopback(address := found.result(names.OWN_NAME_SECONDS)):
                return address
    return own_name


def _decoded(data: bytes) -> Entry:
    try:
        return msgspec.json.decode(data, type=Entry)
    except msgspec.DecodeError as error:
        raise ConfigError(
            f"torch's store holds an address that cannot be read ({error}). Do all ranks have the "
            "same version of nuvec?"
        ) from None


def _digest(entries: list[Entry]) -> str:
    return hashlib.sha256(" ".join(entry.nonce for entry in entries).encode()).hexdigest()


def _listen(host: str, rank: int, options: Options) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        return sockets.bind((family, address), options)
    except OSError as error:
        raise ConfigError(
            f"rank {rank} cannot listen on a free port of {host}: {sockets.explain(error)}."
        ) from None
