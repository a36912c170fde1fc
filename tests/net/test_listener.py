import asyncio
import contextlib
import random
import socket

import pytest

from nuvec.errors import AuthenticationError, GroupTimeoutError
from nuvec.forming.forming import new_terms
from nuvec.forming.ring import form_ring
from nuvec.net import listener
from nuvec.net.listener import Handlers, Lease, Listener, status_handlers
from nuvec.net.pending import PendingLink
from nuvec.net.status import ask
from nuvec.wire.handshake import OPENING, Purpose, Verdict
from nuvec.wire.status import EVERYONE, Survey
from tests.support.forming import (
    Proxy,
    Server,
    assert_ring,
    formed,
    listening,
    on_service_loop,
    open_sockets,
    options,
    read_to_end,
    ring,
    until,
)

RUBBISH = [
    b"",
    b"GET / HTTP/1.1\r\nHost: example\r\n\r\n",
    random.Random(0).randbytes(1 << 20),
    OPENING + b"\x01\x01\xff\xff" + bytes(1 << 16),
]


def join(hosts, rank, **changes):
    return asyncio.create_task(form_ring(hosts, rank, options(**changes)))


async def reply_to(address, message):
    async with await listening(address) as stream:
        with contextlib.suppress(OSError):
            await stream.send(message)
        await stream.send_eof()
        return await read_to_end(stream)


@contextlib.asynccontextmanager
async def silent_clients(address, count):
    """Clients that close only once they are dropped, so that the test itself holds few sockets."""

    async def wait_to_be_dropped(stream):
        async with stream:
            await read_to_end(stream)

    clients = []
    for _ in range(count):
        clients.append(asyncio.create_task(wait_to_be_dropped(await listening(address))))
        await asyncio.sleep(0)
    try:
        yield clients
    finally:
        for client in clients:
            client.cancel()
        await asyncio.wait(clients)


@on_service_loop
async def test_strangers_get_no_reply_and_few_log_lines_before_and_after_forming(ports, caplog):
    hosts = ports.hosts(2)
    waiting = join(hosts, 0)
    assert {await reply_to(hosts[0][0], message) for message in RUBBISH * 5} == {b""}
    with await formed(waiting, join(hosts, 1)) as networks:
        assert {await reply_to(hosts[0][0], message) for message in RUBBISH * 5} == {b""}
        await assert_ring(networks)
    assert 1 <= len(caplog.records) <= 2
    assert "dropped a client at 127.0.0.1" in caplog.text


@on_service_loop
async def test_500_silent_clients_hold_few_sockets_and_keep_no_rank_out(ports, monkeypatch):
    monkeypatch.setattr(listener, "HANDSHAKE_DEADLINE", 1000)
    hosts = ports.hosts(4)
    waiting = join(hosts, 0)
    before = len(open_sockets())
    async with silent_clients(hosts[0][0], 500):
        await until(lambda: len(open_sockets()) <= before + 2 * listener.MAX_HANDSHAKES + 2)
        with await formed(waiting, *(join(hosts, rank) for rank in (1, 2, 3))) as networks:
            async with silent_clients(hosts[0][0], 500) as clients:
                await until(
                    lambda: sum(not each.done() for each in clients) <= listener.MAX_HANDSHAKES
                )
                await networks[2].connect(0)
                await assert_ring(networks)


@on_service_loop
async def test_a_client_that_stalls_is_dropped_at_the_deadline(ports, monkeypatch):
    hosts = ports.hosts(2)
    with await ring(hosts):
        monkeypatch.setattr(listener, "HANDSHAKE_DEADLINE", 0.05)
        async with await listening(hosts[0][0]) as stream:
            await stream.send(OPENING)
            assert await read_to_end(stream) == b""


@on_service_loop
async def test_running_out_of_descriptors_does_not_end_the_listening(ports, monkeypatch):
    failures, accept = [OSError(24, "Too many open files")] * 3, socket.socket.accept

    def starved(listener):
        if failures:
            raise failures.pop()
        return accept(listener)

    monkeypatch.setattr(socket.socket, "accept", starved)
    with await ring(ports.hosts(2)):
        assert not failures


@on_service_loop
async def test_a_recorded_handshake_joins_neither_end(ports):
    hosts, detour = ports.hosts(2), ports.address()
    async with Proxy(detour, hosts[1][0]) as proxy:
        with await formed(join([hosts[0], [detour]], 0), join(hosts, 1)):
            pass

    waiting = join(hosts, 1, timeout=0.4)
    await reply_to(hosts[1][0], bytes(proxy.sent[0]))
    with pytest.raises(GroupTimeoutError, match="another key"):
        await waiting

    async def replay(stream):
        await stream.send(bytes(proxy.returned[0]))
        await read_to_end(stream)

    async with Server(hosts[1][0], replay):
        with pytest.raises(AuthenticationError, match="key"):
            await join(hosts, 0)


@on_service_loop
async def test_a_rank_cannot_be_made_to_vouch_for_itself(ports):
    async def echo(stream):
        async for data in stream:
            await stream.send(data)

    hosts = ports.hosts(2)
    async with Server(hosts[1][0], echo):
        with pytest.raises(AuthenticationError, match="reflected"):
            await join(hosts, 0)
    async with Proxy(hosts[1][0], hosts[0][0]):
        with pytest.raises(ValueError, match="is rank 0 too"):
            await join(hosts, 0)


@on_service_loop
async def test_a_status_comes_from_the_group_that_has_the_lease(ports):
    def handlers(purpose):
        terms = new_terms(purpose, 1, 3, 1, options())
        return Handlers(terms, lambda caller: Verdict.BUSY, PendingLink.close, pytest.fail)

    async def survey(everyone):
        return Survey(("here",), [], everyone)

    async def answer():
        return (await ask(address, options(), lambda terms: EVERYONE))[1]

    address, lender = ports.address(), Listener(handlers(Purpose.MEMBERSHIP), options(), ())
    await lender.open([address])
    try:
        lease = Lease(ring := handlers(Purpose.RING), options(), lender)
        await lease.open([])
        assert await answer() is None
        lease.also_serve(status_handlers(ring.terms, survey))
        assert await answer() == Survey(("here",), [], True)
        lease.close()
        assert await answer() is None
    finally:
        lender.close()
