"""No key, no network. tests/system/network/test_keys.py has it between real interfaces."""

import asyncio
import errno
import re
import socket
import threading

import msgspec
import pytest

from nuvec import ConfigError, GroupTimeoutError, Options, jaccl
from nuvec.api import forming
from nuvec.api.internal import status_at
from nuvec.cli import main
from nuvec.config.addresses import Address
from nuvec.config.environment import RendezvousSetup, RingSetup
from nuvec.engines.emulator import Cluster
from nuvec.forming import addresses, rendezvous
from nuvec.forming.ring import form_ring
from nuvec.forming.star import Purpose, form_star
from nuvec.net import names, port_lookup, sockets
from nuvec.testing.isolation import isolated
from tests.support.forming import KEY, assert_ring, fake_resolver, formed, on_service_loop, outcomes
from tests.support.variables import Variables

NO_KEY = Options(timeout=3600)  # A rank that waited, and did not refuse, would fail the test.
OUTSIDE = ["192.0.2.1", "2001:db8::1", "::ffff:192.0.2.1", "far.test", "localhost"]
WILDCARDS = ["0.0.0.0", "::", "::ffff:0.0.0.0"]
REFUSED = r"no key.*`nuvec pair`.*keygen ~/\.config/nuvec/key`.*NUVEC_DISTRIBUTED_INSECURE=1"
NAMES = {
    "far.test": ["192.0.2.1"],
    "localhost": ["192.0.2.1"],
    "both.test": ["192.0.2.1", "127.0.0.1"],
    "mini-1": ["127.0.1.1"],
}


@pytest.fixture(autouse=True)
def stopped(monkeypatch):
    """The hosts beyond loopback that a socket was given. None of them reaches the kernel."""
    hosts = []

    def stop_at(name):
        real = getattr(socket.socket, name)

        def call(sock, *args):
            if sock.family == socket.AF_UNIX or names.is_loopback(args[-1][0]):
                return real(sock, *args)
            hosts.append(args[-1][0])
            raise OSError(errno.EPERM, "stopped by the test")

        monkeypatch.setattr(socket.socket, name, call)

    for name in ("bind", "connect", "connect_ex", "sendto"):
        stop_at(name)
    fake_resolver(monkeypatch, NAMES)
    monkeypatch.setattr(socket, "gethostname", lambda: "mini-1")
    return hosts


@pytest.mark.parametrize("host", OUTSIDE + WILDCARDS)
@on_service_loop
async def test_no_way_to_listen_goes_beyond_loopback(stopped, host):
    (endpoint,) = await names.resolve(Address(host, 32323))
    with pytest.raises(ConfigError, match=REFUSED):
        await sockets.listen(Address(host, 32323), 0, NO_KEY)
    for bind in (sockets.bind, sockets.bind_datagrams):
        with pytest.raises(ConfigError, match=REFUSED):
            bind(endpoint, NO_KEY)
    assert not stopped


def test_a_socket_that_the_caller_has_bound_is_judged_too(monkeypatch):
    monkeypatch.setattr(socket.socket, "getsockname", lambda _: ("0.0.0.0", 32323))
    monkeypatch.setattr(socket.socket, "listen", lambda *_: pytest.fail("it listens"))
    with socket.socket() as sock, pytest.raises(ConfigError, match=REFUSED):
        sockets.adopt(sock, NO_KEY)


@pytest.mark.parametrize("host", OUTSIDE)
@on_service_loop
async def test_no_way_to_dial_goes_beyond_loopback(stopped, host):
    for way in (sockets, port_lookup):
        with pytest.raises(ConfigError, match=REFUSED):
            await way.connect(Address(host, 32323), NO_KEY)
    assert not stopped


@pytest.mark.parametrize("allowing", [{"key": KEY}, {"insecure": True}, {"wire": "mlx"}], ids=str)
@on_service_loop
async def test_a_key_or_an_explicit_choice_opens_the_network(stopped, allowing):
    with pytest.raises(ConfigError, match="stopped by the test"):
        await sockets.listen(Address("0.0.0.0", 32323), 0, Options(**allowing))
    with pytest.raises(OSError, match="stopped by the test"):
        await sockets.connect(Address("far.test", 32323), Options(**allowing))
    assert stopped == ["0.0.0.0", "192.0.2.1"]


@pytest.mark.parametrize("host", ["both.test", "mini-1", "mini-1.local", "::ffff:127.0.0.1"])
@on_service_loop
async def test_a_job_that_can_do_with_loopback_forms_there_and_nowhere_else(stopped, ports, host):
    hosts = [[Address(host, ports.address().port)] for _ in range(2)]
    with await formed(*(form_ring(hosts, rank, NO_KEY) for rank in range(2))) as networks:
        await assert_ring(networks)
    assert not stopped


@pytest.mark.parametrize("advertise", [None, "127.0.0.1"])
@pytest.mark.parametrize("min_size", [None, 2])
async def test_so_does_one_that_meets_at_the_machines_name(stopped, ports, min_size, advertise):
    options, address = Options(min_size=min_size, advertise=advertise), ports.address()
    setups = [RendezvousSetup(Address("mini-1", address.port), rank, 2) for rank in range(2)]
    with isolated():
        groups = await asyncio.gather(*(forming.formed(forming.form(s, options)) for s in setups))
        assert [group.size for group in groups] == [2, 2]
    assert not stopped


@pytest.mark.parametrize("key", [None, KEY])
@on_service_loop
async def test_no_rank_waits_for_a_macs_own_name(stopped, ports, monkeypatch, key):
    real, asked, give_up = socket.getaddrinfo, [], threading.Event()

    def hanging(host, port, *, flags, **rest):
        if host == "mini-1.local" and not flags:
            asked.append(host)
            give_up.wait()
        return real(host, port, flags=flags, **rest)

    monkeypatch.setattr(socket, "getaddrinfo", hanging)
    monkeypatch.setattr(names, "OWN_NAME_SECONDS", 0.01)
    monkeypatch.setattr(names, "every_interface", lambda: "127.0.0.1")
    hosts = [[Address("mini-1.local", ports.address().port)] for _ in range(2)]
    try:
        with await formed(*(form_ring(hosts, rank, Options(key=key)) for rank in range(2))):
            assert len(asked) <= 2
    finally:
        give_up.set()


@on_service_loop
async def test_a_rank_that_waits_on_loopback_under_its_name_says_so(ports):
    address = Address("mini-1", ports.address().port)
    with pytest.raises(GroupTimeoutError, match="has no key, so it takes mini-1 for loopback"):
        await form_star(address, 0, 2, Options(timeout=0.2), purpose=Purpose.RENDEZVOUS)


@pytest.mark.parametrize("min_size", [None, 3])
@pytest.mark.parametrize("host", ["192.0.2.1", "far.test"])
@on_service_loop
async def test_every_rank_refuses_a_hostfile_with_one_rank_outside(stopped, ports, host, min_size):
    hosts = [*ports.hosts(3), [Address(host, 32323)]]
    for rank in range(4):
        with pytest.raises(ConfigError, match=f"{host}:32323.*keygen"):
            await forming.form(RingSetup(hosts, rank), Options(timeout=3600, min_size=min_size))
    assert not stopped


@pytest.mark.parametrize("min_size", [None, 2])
@pytest.mark.parametrize(
    ("host", "rank", "advertise"),
    [
        ("0.0.0.0", 0, None),
        ("far.test", 0, None),
        ("far.test", 1, None),
        ("127.0.0.1", 0, "192.0.2.1"),
        ("127.0.0.1", 1, "far.test:32324"),
    ],
)
@on_service_loop
async def test_a_rendezvous_outside_is_refused(stopped, ports, host, rank, advertise, min_size):
    setup = RendezvousSetup(Address(host, ports.address().port), rank, 2)
    with pytest.raises(ConfigError, match=REFUSED):
        await forming.form(setup, Options(timeout=3600, min_size=min_size, advertise=advertise))
    assert not stopped


@on_service_loop
async def test_an_address_that_a_peer_gives_is_refused(stopped, ports, monkeypatch):
    address = ports.address()
    monkeypatch.setattr(addresses, "dialling_hosts", lambda *_: ["192.0.2.1"])
    meetings = (rendezvous.form_ring_at(address, rank, 2, NO_KEY) for rank in range(2))
    with await outcomes(*meetings) as errors:
        assert all(re.search(REFUSED, str(error)) for error in errors)
    assert not stopped


@pytest.mark.parametrize("rank", [0, 1])
async def test_jaccl_refuses_a_coordinator_or_a_card_from_outside(stopped, rank):
    def all_gather(own):
        other = msgspec.json.encode(addresses.Card(1 - rank, machine="mini-2"))
        return [other, own] if rank else [own, other]

    with Cluster(2, "mesh") as cluster:
        place = {"rank": rank, "devices": cluster.matrix, "_library": cluster.library(rank)}
        with pytest.raises(ConfigError, match=REFUSED):
            await jaccl.init_with(jaccl.Config(coordinator="192.0.2.1:32323", **place), NO_KEY)
        with pytest.raises(ConfigError, match=REFUSED):
            await jaccl.init_with(jaccl.Config(**place), NO_KEY, all_gather=all_gather)
    assert not stopped


async def test_the_status_is_asked_for_only_on_loopback(stopped):
    outside = [Address("192.0.2.1", 32323)]
    for listed, met_at in ((outside, []), ([], outside)):
        with pytest.raises(ConfigError, match=REFUSED):
            await status_at(listed, NO_KEY, met_at)
    assert not stopped


@pytest.mark.parametrize(
    "command",
    [["status"], ["doctor"], ["doctor", "--connect"], ["bench"], ["share", "nothing"]],
    ids=" ".join,
)
def test_each_command_says_how_to_get_a_key(stopped, monkeypatch, tmp_path, capsys, command):
    hosts = [["192.0.2.1:32323"], ["192.0.2.2:32323"]]
    Variables(monkeypatch, tmp_path)(MLX_HOSTFILE=hosts, MLX_RANK=0)
    with isolated():
        assert main(command) == 1
    assert re.search(REFUSED, "".join(capsys.readouterr()))
    assert not stopped
