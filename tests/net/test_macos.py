"""What macOS does differently to a connection, acted out on any system."""

import asyncio
import errno
import socket

import pytest

from nuvec.config.addresses import Address
from nuvec.errors import ConfigError, GroupTimeoutError
from nuvec.forming.ring import form_ring
from nuvec.net import macos, sockets
from tests.support.forming import Server, assert_ring, on_service_loop, options, ring


@on_service_loop
async def test_a_caller_that_comes_with_no_address_is_dropped(ports, monkeypatch):
    accept, dropped = socket.socket.accept, []

    def first_with_no_address(listener):
        sock, address = accept(listener)
        if dropped:
            return sock, address
        dropped.append(sock)
        return sock, None

    monkeypatch.setattr(socket.socket, "accept", first_with_no_address)
    with await ring(ports.hosts(2)) as networks:
        await assert_ring(networks)
    assert dropped[0].fileno() == -1


@pytest.mark.parametrize("is_mac", [True, False])
@on_service_loop
async def test_no_route_on_a_mac_points_to_local_network_privacy(ports, monkeypatch, is_mac):
    monkeypatch.setattr(macos, "is_this_machine", lambda: is_mac)
    monkeypatch.setattr(macos, "bind_alone", socket.socket.bind)
    monkeypatch.setattr(socket.socket, "connect_ex", lambda *_: errno.EHOSTUNREACH)
    with pytest.raises(GroupTimeoutError, match="No route to host") as caught:
        await form_ring(ports.hosts(2), 0, options(form_timeout=0.4))
    assert ("Privacy & Security > Local Network" in str(caught.value)) == is_mac


@pytest.mark.parametrize(("port", "named"), [(5000, True), (7000, True), (32323, False)])
@on_service_loop
async def test_a_taken_port_of_airplays_is_named(monkeypatch, port, named):
    def taken(*_):
        raise OSError(errno.EADDRINUSE, "Address already in use")

    monkeypatch.setattr(sockets, "bind", taken)
    with pytest.raises(ConfigError, match="the port is taken") as caught:
        await sockets.listen(Address("127.0.0.1", port), 0, options())
    assert ("AirPlay" in str(caught.value)) == named


@on_service_loop
async def test_airplay_is_named_when_it_answers_in_a_ranks_place(ports, monkeypatch):
    async def airplay(stream):
        await stream.send(b"RTSP/1.0 400 Bad Request\r\n\r\n")
        await asyncio.Event().wait()

    hosts = ports.hosts(2)
    monkeypatch.setattr(macos, "AIRPLAY_PORTS", (hosts[1][0].port,))
    async with Server(hosts[1][0], airplay):
        with pytest.raises(ConfigError, match="AirPlay Receiver holds port"):
            await form_ring(hosts, 0, options())


@pytest.fixture
def bsd(monkeypatch):
    """XNU's rule for binding, in place of the kernel. Append `(host, is_listening)` to it."""
    in_use = []

    def bind(sock, sockaddr):
        reuses = sock.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR)
        for host, is_listening in in_use:
            overlaps = host == sockaddr[0] or "0.0.0.0" in (host, sockaddr[0])
            if (is_listening and host == sockaddr[0]) if reuses else overlaps:
                raise OSError(errno.EADDRINUSE, "Address already in use")

    monkeypatch.setattr(macos, "is_this_machine", lambda: True)
    monkeypatch.setattr(socket.socket, "bind", bind)
    monkeypatch.setattr(socket.socket, "listen", lambda *_: None)
    return in_use


@pytest.mark.parametrize(("other", "own"), [("0.0.0.0", "127.0.0.1"), ("127.0.0.1", "0.0.0.0")])
@on_service_loop
async def test_a_port_is_taken_if_a_listener_would_share_its_callers(bsd, other, own):
    bsd.append((other, True))
    with pytest.raises(ConfigError, match="the port is taken"):
        await sockets.listen(Address(own, 32323), 0, options())


@pytest.mark.parametrize("use", [("127.0.0.1", False), ("127.0.0.2", True)], ids=["old", "beside"])
@on_service_loop
async def test_it_is_free_despite_old_connections_or_a_listener_elsewhere(bsd, use):
    bsd.append(use)
    (listener,) = await sockets.listen(Address("127.0.0.1", 32323), 0, options())
    with listener:
        assert listener.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR)
