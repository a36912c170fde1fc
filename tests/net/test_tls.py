import asyncio
import hashlib
import itertools
import random
import socket

import pytest

from nuvec.forming.ring import form_ring
from nuvec.net import native_tls, tls
from nuvec.net.stream import PlainStream, receive_exactly
from nuvec.wire.handshake import Agreement, Unproven
from tests.support.forming import Proxy, formed, link_to, on_service_loop, options, outcomes, ring

SECRET = b"the bytes of an array"
ENGINES = ["native", "stream"]


async def through(proxy_address, hosts, **changes):
    """A ring of three, and the ends of the link on which rank 0 dials through the proxy."""
    files = [[hosts[0], [proxy_address], hosts[2]], hosts, hosts]
    networks = await formed(*(form_ring(files[r], r, options(**changes)) for r in range(3)))
    return networks, link_to(networks[0], 1), link_to(networks[1], 0)


@pytest.mark.parametrize("encrypt", [False, True])
@on_service_loop
async def test_a_proxy_sees_the_bytes_of_no_connection_when_they_are_encrypted(ports, encrypt):
    hosts, detour = ports.hosts(3), ports.address()
    async with Proxy(detour, hosts[1][0]) as proxy:
        networks, near, far = await through(detour, hosts, encrypt=encrypt, shared_memory=False)
        with networks:
            for a, b in [(*near.data, *far.data), (*near.control, *far.control)]:
                for sender, receiver in [(a, b), (b, a)]:
                    await sender.send(SECRET)
                    assert await receive_exactly(receiver, len(SECRET)) == SECRET
    visible = [record for record in proxy.sent + proxy.returned if SECRET in record]
    assert len(visible) == (0 if encrypt else 4)


@pytest.mark.parametrize("engine", ENGINES)
@on_service_loop
async def test_a_flipped_bit_is_an_os_error(ports, engine):
    hosts, detour = ports.hosts(3), ports.address()
    async with Proxy(detour, hosts[1][0]) as proxy:
        networks, near, far = await through(detour, hosts, encrypt=True, engine=engine)
        with networks:
            proxy.tamper = lambda data: data[:-1] + bytes([data[-1] ^ 1])
            await near.data[0].send(SECRET)
            with pytest.raises(OSError, match=r"(?i)bad record mac|record layer failure"):
                await far.data[0].receive_into(memoryview(bytearray(100)))


@pytest.mark.parametrize("engines", list(itertools.product(ENGINES, repeat=2)), ids="-".join)
@on_service_loop
async def test_both_ends_may_send_more_than_the_buffers_hold_while_they_receive_and_change_keys(
    ports, monkeypatch, engines
):
    monkeypatch.setattr(native_tls, "RECORDS_PER_KEY", 50)
    hosts, settings = ports.hosts(2), [options(encrypt=True, engine=name) for name in engines]
    big = random.Random(0).randbytes(8 << 20)
    parts = [b"head", memoryview(big), b"", bytearray(b"tail")]
    with await formed(*(form_ring(hosts, r, settings[r]) for r in range(2))) as networks:
        ends = [network.links[0].data[0] for network in networks]
        *_, first, second = await asyncio.gather(
            *(end.send_parts(parts) for end in ends),
            *(receive_exactly(end, len(big) + 8) for end in ends),
        )
        assert first == second == b"".join(parts)


@pytest.mark.parametrize(
    ("engine", "encrypt"), [("stream", False), ("stream", True), ("native", True)]
)
@on_service_loop
async def test_closing_is_an_os_error_at_this_end_and_the_end_at_the_other(ports, engine, encrypt):
    with await ring(ports.hosts(2), engine=engine, encrypt=encrypt) as networks:
        here, there = (network.links[0].data[0] for network in networks)
        reading = asyncio.create_task(here.receive_into(memoryview(bytearray(1))))
        for _ in range(3):
            await asyncio.sleep(0)
        here.close()
        errors = await outcomes(reading, here.send(b"x"))
        assert [isinstance(error, OSError) for error in errors] == [True, True]
        assert await there.receive_into(memoryview(bytearray(1))) == 0


@pytest.mark.parametrize("impostor", ["listener", "dialler"])
@pytest.mark.parametrize("engine", ENGINES)
@on_service_loop
async def test_taking_over_after_the_plaintext_handshake_is_noticed(engine, impostor):
    settings = options(engine=engine)
    certificate = tls.Certificate(settings)
    shown = tls.Certificate(settings) if impostor == "listener" else certificate
    agreed = Agreement(None, certificate.fingerprint, hashlib.sha256(b"proof").digest())
    claimed = Agreement(None, agreed.fingerprint, bytes(32)) if impostor == "dialler" else agreed
    async with PlainStream((pair := socket.socketpair())[0]) as a, PlainStream(pair[1]) as b:
        dialling = asyncio.create_task(tls.as_dialler(a, claimed, settings))
        answering = asyncio.create_task(tls.as_listener(b, agreed, shown))
        with pytest.raises(Unproven):
            await (dialling if impostor == "listener" else answering)
    await outcomes(dialling, answering)


@pytest.mark.parametrize("engine", ENGINES)
@on_service_loop
async def test_each_engine_moves_to_a_new_key_after_so_many_records(ports, monkeypatch, engine):
    assert native_tls.RECORDS_PER_KEY < 2**24.5
    monkeypatch.setattr(native_tls, "RECORDS_PER_KEY", 4)
    hosts, detour = ports.hosts(3), ports.address()
    async with Proxy(detour, hosts[1][0]) as proxy:
        networks, near, far = await through(detour, hosts, encrypt=True, engine=engine)
        with networks:
            before = sum(map(len, proxy.sent))
            for _ in range(12):
                await near.data[0].send(SECRET)
                assert await receive_exactly(far.data[0], len(SECRET)) == SECRET
            # RFC 8446: a record adds 22 bytes, and a KeyUpdate is a message of 5.
            assert sum(map(len, proxy.sent)) - before == 12 * (len(SECRET) + 22) + 3 * (5 + 22)
