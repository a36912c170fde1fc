import asyncio
import contextlib
import errno
import os
import random
import signal
import socket
import subprocess
import sys
import textwrap

import anyio
import pytest

from nuvec.config.addresses import Address
from nuvec.config.options import Options
from nuvec.errors import AuthenticationError, ConfigError, GroupTimeoutError
from nuvec.forming.ring import form_ring
from nuvec.net import sockets, tls
from nuvec.net.stream import receive_exactly
from tests.support.forming import (
    Proxy,
    Server,
    assert_ring,
    fake_resolver,
    formed,
    link_to,
    listening,
    on_service_loop,
    open_sockets,
    options,
    outcomes,
    read_to_end,
    ring,
    until,
)

SHORT = 0.4  # the timeout of a rank that is meant to run out of time


def join(hosts, rank, **changes):
    return asyncio.create_task(form_ring(hosts, rank, options(**changes)))


@pytest.mark.parametrize(("size", "wires"), [(2, 1), (2, 2), (3, 2), (4, 1), (16, 1)])
@on_service_loop
async def test_each_neighbour_gets_one_link_with_two_connections_a_wire(ports, size, wires):
    with await ring(ports.hosts(size, wires)) as networks:
        for rank, network in enumerate(networks):
            peers = sorted({(rank - 1) % size, (rank + 1) % size})
            assert sorted(link.peer for link in network.links) == peers
            for link in network.links:
                assert len(link.data) == len(link.control) == wires
                for stream in (*link.data, *link.control):
                    assert stream.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
        await assert_ring(networks)


@on_service_loop
async def test_two_ranks_keep_both_directions_of_a_wire_only_if_their_paths_differ(ports):
    hosts = [[ports.address(), ports.address()], [ports.address(), ports.address("::1")]]
    with await ring(hosts, shared_memory=False) as networks:
        dialled = [stream.socket.getsockname()[1] for stream in networks[0].links[0].data[:2]]
        dialled += [stream.socket.getpeername()[1] for stream in networks[0].links[0].data[2:]]
        assert dialled == [hosts[0][0].port, hosts[0][1].port, hosts[1][1].port]
        await assert_ring(networks)


@on_service_loop
async def test_two_ranks_agree_on_the_connections_when_only_one_sees_the_same_path(ports):
    hosts, detour = ports.hosts(2), ports.address("::1")
    async with Proxy(detour, hosts[1][0]):
        ranks = join([hosts[0], [detour]], 0), join(hosts, 1, shared_memory=False)
        with await formed(*ranks) as networks:
            assert len(networks[0].links[0].data) == 2
            await assert_ring(networks)


@on_service_loop
async def test_a_link_knows_the_peers_timeout(ports):
    hosts = ports.hosts(2)
    with await formed(join(hosts, 0, timeout=11), join(hosts, 1, timeout=12.5)) as networks:
        assert [network.links[0].peer_timeout for network in networks] == [12.5, 11]


@on_service_loop
async def test_bound_sockets_are_taken_over(ports):
    listeners = [socket.socket() for _ in range(3)]
    for listener in listeners:
        listener.bind(("127.0.0.1", 0))
    hosts = [[Address(*listener.getsockname())] for listener in listeners]
    joins = (form_ring(hosts, r, options(), listeners=[listeners[r]]) for r in range(3))
    with await formed(*joins) as networks:
        await assert_ring(networks)
    assert [listener.fileno() for listener in listeners] == [-1] * 3


@on_service_loop
async def test_no_rank_returns_before_a_late_one_has_joined(ports):
    hosts = ports.hosts(5)
    early = [join(hosts, rank) for rank in (3, 1, 0, 2)]
    calls = []

    async def hang_up(stream):
        calls.append(stream)

    async with Server(hosts[4][0], hang_up):
        await until(lambda: len(calls) >= 6)
    assert not any(task.done() for task in early)
    with await formed(*early, join(hosts, 4)) as networks:
        await assert_ring(sorted(networks, key=lambda network: network.rank))


@on_service_loop
async def test_a_rank_that_never_starts_is_named_on_every_rank(ports):
    hosts = ports.hosts(6)
    joins = [join(hosts, rank, timeout=SHORT + rank / 50) for rank in (0, 1, 2, 4, 5)]
    for error in await outcomes(*joins):
        assert isinstance(error, GroupTimeoutError)
        assert error.ranks == (3,)
        assert f"rank 3 ({hosts[3][0]})" in str(error)
        assert "Connection refused" in str(error)
        assert "mlx" not in str(error)


@on_service_loop
async def test_a_link_that_cannot_be_made_is_blamed_on_its_ends(ports):
    hosts = ports.hosts(4)
    mistyped = [hosts[0], hosts[1], [ports.address()], hosts[3]]
    joins = [join(mistyped if rank == 1 else hosts, rank, timeout=SHORT) for rank in range(4)]
    errors = await outcomes(*joins)
    assert [error.ranks for error in errors] == [(1, 2), (2,), (1,), (1, 2)]
    assert all(str(mistyped[2][0]) in str(error) for error in errors)


@on_service_loop
async def test_no_route_at_first_is_retried(ports, monkeypatch):
    failures = [errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EADDRNOTAVAIL] * 2
    connect = socket.socket.connect_ex
    monkeypatch.setattr(
        socket.socket, "connect_ex", lambda *args: failures.pop() if failures else connect(*args)
    )
    with await ring(ports.hosts(2)):
        assert not failures


@on_service_loop
async def test_a_port_that_is_taken_is_an_error_that_says_so(ports):
    hosts = ports.hosts(2, wires=2)
    async with Server(hosts[0][1], read_to_end):
        with pytest.raises(ConfigError, match=f"{hosts[0][1]}: the port is taken"):
            await join(hosts, 0)


@on_service_loop
async def test_an_address_of_another_machine_is_an_error_that_says_so(ports):
    with pytest.raises(ConfigError, match=r"203\.0\.113\.77:32323: that address is not on this"):
        await join([[Address("203.0.113.77", 32323)], [ports.address()]], 0)


@pytest.mark.parametrize("rank", [0, 1])
@on_service_loop
async def test_a_placeholder_that_would_have_to_be_used_is_an_error(ports, rank):
    with pytest.raises(ConfigError, match="placeholder"):
        await join([[Address("127.0.0.1", 0)], [ports.address()]], rank)


@pytest.mark.parametrize(
    ("listener", "dialler", "kind", "cause"),
    [
        ({}, {"key": "a key of some other job"}, AuthenticationError, "another key"),
        ({}, {"key": None}, AuthenticationError, "has (a|no) key, and this rank has"),
        ({"key": None}, {}, AuthenticationError, "has (a|no) key, and this rank has"),
        ({"encrypt": False}, {"encrypt": True}, ConfigError, "encrypt=True"),
        ({"encrypt": True}, {"encrypt": False}, ConfigError, "encrypt=True"),
        ({}, {"size": 4}, ConfigError, "disagree on the size"),
    ],
)
@on_service_loop
async def test_the_dialler_names_a_disagreement_at_once_and_the_listener_in_its_log_and_timeout(
    ports, caplog, listener, dialler, kind, cause
):
    tls.Certificate(options())  # The first imports cryptography, which may take longer than SHORT.
    hosts, changes = ports.hosts(3), dict(dialler)
    other = ports.hosts(changes.pop("size", 3))
    other[1][0] = hosts[1][0]
    waiting = join(hosts, 1, timeout=SHORT, **listener)
    with pytest.raises(kind, match=cause):
        await join(other, 0, **changes)
    with pytest.raises(GroupTimeoutError, match=cause) as timeout:
        await waiting
    assert any(record.getMessage() in str(timeout.value) for record in caplog.records)


@on_service_loop
async def test_a_process_with_its_neighbours_number_is_an_error_that_says_so(ports):
    hosts = ports.hosts(2)
    errors = await outcomes(join(hosts, 0, timeout=SHORT), join(hosts[::-1], 0, timeout=SHORT))
    assert any(isinstance(error, ConfigError) for error in errors)
    assert all("two ranks claim the same number" in str(error) for error in errors)


@on_service_loop
async def test_the_second_claimant_of_a_rank_is_told(ports):
    hosts = ports.hosts(3)
    waiting = join(hosts, 1)
    claimants = [join(hosts, 0), join([[ports.address()], *hosts[1:]], 0)]
    (loser,), (winner,) = await asyncio.wait(claimants, return_when=asyncio.FIRST_COMPLETED)
    with pytest.raises(ConfigError, match="two ranks claim the same number"):
        loser.result()
    for task in (waiting, winner):
        assert task.cancel()


@pytest.mark.parametrize("conduct", ["silent", "sends an array", "closes"])
@on_service_loop
async def test_meeting_a_rank_with_no_handshake_suggests_the_mlx_wire(ports, conduct):
    async def plain_rank(stream):
        if conduct == "sends an array":
            await stream.send(bytes(4))
        if conduct != "closes":
            await read_to_end(stream)

    hosts = ports.hosts(2)
    async with Server(hosts[1][0], plain_rank):
        with pytest.raises((ConfigError, GroupTimeoutError), match='wire="mlx"'):
            await join(hosts, 0, timeout=SHORT)


@on_service_loop
async def test_being_dialled_by_a_rank_with_no_handshake_suggests_the_mlx_wire(ports):
    hosts = ports.hosts(3)
    waiting = join(hosts, 1, timeout=SHORT)
    async with await listening(hosts[1][0]):
        with pytest.raises(GroupTimeoutError, match='wire="mlx"'):
            await waiting


@on_service_loop
async def test_a_group_that_still_holds_its_port_is_waited_for_whatever_its_key(ports, caplog):
    hosts = ports.hosts(3)
    caplog.set_level("INFO", "nuvec")
    with await ring(hosts, key="the key of the job before") as old:
        old[0].close()
        early = join(hosts, 0)
        await until(lambda: "is forming a new group" in caplog.text)
    with await formed(early, join(hosts, 1), join(hosts, 2)) as networks:
        await assert_ring(networks)


@on_service_loop
async def test_a_neighbour_may_send_and_close_as_soon_as_it_has_formed(ports):
    async def hasty(hosts):
        with await formed(join(hosts, 1)) as (network,):
            for link in network.links:
                for stream in (*link.data, *link.control):
                    await stream.send(b"goodbye")

    for size in (2, 3, 5) * 5:
        hosts = ports.hosts(size)
        leaving = asyncio.create_task(hasty(hosts))
        with await formed(*(join(hosts, r) for r in range(size) if r != 1)) as networks:
            link = link_to(networks[0], 1)
            for stream in (*link.data, *link.control):
                assert await read_to_end(stream) == b"goodbye"
        await leaving


@pytest.mark.parametrize("size", [2, 3, 5])
@on_service_loop
async def test_ranks_converge_however_their_attempts_interleave(ports, size):
    """Each rank gives up a few attempts at random moments, and starts over if a link breaks."""
    chance = random.Random(size)
    hosts = ports.hosts(size)

    async def rank_process(rank, current):
        patience = [chance.uniform(0, 0.004 * size) for _ in range(chance.randrange(6))]
        while True:
            with anyio.move_on_after(patience.pop() if patience else None):
                with contextlib.closing(await form_ring(hosts, rank, options())) as network:
                    current[rank] = None if patience else network
                    try:
                        await any_link_breaks(network)
                    finally:
                        current[rank] = None

    async def any_link_breaks(network):
        async def watch(link):
            assert await read_to_end(link.control[0]) == b""
            watchers.cancel_scope.cancel()

        async with anyio.create_task_group() as watchers:
            for link in network.links:
                watchers.start_soon(watch, link)

    async def exchange(networks):
        for rank, network in enumerate(networks):
            following = networks[(rank + 1) % size]
            await link_to(network, following.rank).data[0].send(b"!")
            assert await receive_exactly(link_to(following, rank).data[0], 1) == b"!"

    for _ in range(8):
        current = [None] * size
        async with anyio.create_task_group() as ranks:
            for rank in range(size):
                ranks.start_soon(rank_process, rank, current)
            while True:
                await until(lambda current=current: all(current))
                try:
                    await exchange(list(current))
                    break
                except OSError:
                    await asyncio.sleep(0)
            ranks.cancel_scope.cancel()


@on_service_loop
async def test_cancelling_at_any_step_closes_every_socket(ports):
    hosts = ports.hosts(3)
    before = open_sockets()
    for steps in range(0, 90, 2):
        joins = [join(hosts, rank) for rank in range(3)]
        for _ in range(steps):
            await asyncio.sleep(0)
        for task in joins:
            task.cancel()
        with await outcomes(*joins) as results:
            assert not any(isinstance(result, Exception) for result in results)
        assert open_sockets() == before


@on_service_loop
async def test_forming_100_times_on_the_same_ports_leaves_nothing_behind(ports):
    hosts = ports.hosts(2)
    before, tasks = open_sockets(), len(asyncio.all_tasks())
    for _ in range(100):
        with await ring(hosts):
            pass
    assert open_sockets() == before
    await until(lambda: len(asyncio.all_tasks()) <= tasks)


@on_service_loop
async def test_every_address_of_a_name_is_tried(ports, monkeypatch):
    fake_resolver(monkeypatch, {"both.test": ["::1", "127.0.0.1"]})
    hosts = ports.hosts(2)
    by_name = [hosts[0], [Address("both.test", hosts[1][0].port)]]
    with await formed(join(by_name, 0), join(hosts, 1)) as networks:
        await assert_ring(networks)


@on_service_loop
async def test_a_name_that_does_not_resolve_is_named(ports, monkeypatch):
    fake_resolver(monkeypatch, {})
    hosts = [[ports.address()], [Address("typo.test", 32324)]]
    with pytest.raises(ConfigError, match=r"typo\.test:32324: the name does not resolve"):
        await join(hosts, 1)
    with pytest.raises(GroupTimeoutError, match=r"typo\.test:32324: Name or service not known"):
        await join(hosts, 0, timeout=SHORT)


@pytest.mark.parametrize(
    ("name", "ips", "keyed", "everywhere"),
    [
        ("debian.test", ["127.0.1.1"], True, True),
        ("debian.test", ["127.0.1.1"], False, False),
        ("mini-1.local", ["127.0.0.1", "::1"], True, True),
        ("mini-1", ["127.0.0.1", "fe80::1"], True, True),
        ("mini-1", ["127.0.0.1", "fe80::1"], False, False),
        ("alias.test", ["127.0.0.1"], False, False),
        ("alias.test", ["127.0.0.1"], True, True),
        ("localhost", ["127.0.0.1"], True, False),
        ("app.localhost", ["127.0.0.1"], True, False),
    ],
)
@on_service_loop
async def test_a_name_that_is_loopback_only_here_is_listened_on_everywhere_with_a_key(
    monkeypatch, name, ips, keyed, everywhere
):
    fake_resolver(monkeypatch, {name: ips})
    monkeypatch.setattr(socket, "gethostname", lambda: "Mini-1.lan")
    monkeypatch.setattr(sockets, "bind", lambda endpoint, _: Address(*endpoint[1][:2]))
    (bound,) = await sockets.listen(Address(name, 32323), 0, options() if keyed else Options())
    assert bound.is_wildcard == everywhere


@on_service_loop
async def test_ranks_whose_names_are_all_loopback_stay_there_and_may_share_a_port(
    ports, monkeypatch
):
    fake_resolver(monkeypatch, {"a.test": ["127.0.0.1"], "b.test": ["::1"]})
    port = ports.address().port
    with await ring([[Address("a.test", port)], [Address("b.test", port)]]) as networks:
        await assert_ring(networks)


@on_service_loop
async def test_a_names_link_local_address_with_no_zone_is_passed_over(ports, monkeypatch):
    fake_resolver(monkeypatch, {"localhost": ["fe80::1", "127.0.0.1"], "bare.test": ["fe80::1"]})
    hosts = [[Address("localhost", address.port)] for (address,) in ports.hosts(2)]
    with await ring(hosts) as networks:
        await assert_ring(networks)
    hosts[1] = [Address("bare.test", 32324)]
    with pytest.raises(ConfigError, match=r"bare\.test resolves only to fe80::1.* needs a zone"):
        await join(hosts, 1)
    with pytest.raises(GroupTimeoutError, match="needs a zone"):
        await join(hosts, 0, timeout=SHORT)


@on_service_loop
async def test_a_missing_or_unknown_zone_is_named(ports):
    hosts = [[ports.address()], [Address("fe80::1", 32324)]]
    for rank in (0, 1):
        with pytest.raises(ConfigError, match="needs a zone"):
            await join(hosts, rank)
    hosts[1] = [Address("fe80::1%nosuch9", 32324)]
    with pytest.raises(ConfigError, match=r"no interface nosuch9, only .*lo"):
        await join(hosts, 1)


@on_service_loop
async def test_a_socket_that_reaches_itself_counts_as_refused(ports, monkeypatch):
    connect = socket.socket.connect_ex

    def from_the_same_port(sock, address):
        sock.bind(address)
        return connect(sock, address)

    monkeypatch.setattr(socket.socket, "connect_ex", from_the_same_port)
    with pytest.raises(OSError, match=r"refused|Invalid argument"):  # macOS forbids it itself
        await sockets.connect(ports.address(), options())


def test_a_stuck_resolver_holds_up_neither_the_loop_nor_ctrl_c():
    program = """
        import signal, socket, threading, time
        from nuvec.config.addresses import Address
        from nuvec.net import names, service

        def stuck(host, port, *, flags, **rest):
            if flags:
                raise socket.gaierror()
            service.call_soon(loop_has_run.set)
            threading.Event().wait()

        signal.signal(signal.SIGINT, signal.default_int_handler)
        socket.getaddrinfo, loop_has_run = stuck, threading.Event()
        resolving = service.spawn(names.resolve(Address("slow.test", 1)))
        loop_has_run.wait()
        print("the loop runs", flush=True)
        while not resolving.done():  # Python misses a signal that comes just before it blocks.
            time.sleep(0.01)
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"the loop runs\n"
            os.kill(process.pid, signal.SIGINT)
            assert process.communicate(timeout=20)[1].count(b"Traceback") == 1
        finally:
            process.kill()
