"""Ranks that form inside the test's own process, on the service loop."""

import asyncio
import contextlib
import functools
import os
import socket
import stat
import sys

import anyio

from nuvec.config.addresses import Address
from nuvec.config.options import Options
from nuvec.forming.ring import form_ring
from nuvec.net import service, sockets
from nuvec.net.stream import receive_exactly

# For a test with a short `timeout`, which would otherwise bound forming too.
FORM_TIMEOUT = 20
KEY = "a key that only these tests use"


def on_service_loop(test):
    """Run an async test where nuvec's links live."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        running = service.spawn(test(*args, **kwargs))
        try:
            running.result(60)
        finally:
            running.cancel()

    return run


def options(**changes):
    return Options(**{"key": KEY, "timeout": 20, "extra_links": False, **changes})


class Ports:
    """Free loopback addresses. Each refuses connections until a rank listens on it."""

    def __init__(self):
        self._reserved = []

    def address(self, host="127.0.0.1"):
        sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind((host, 0))
        address = Address(host, sock.getsockname()[1])
        self._reserved.append(sock)
        if not sys.platform.startswith("linux"):  # only Linux lets a second socket bind beside it
            sock.close()
        return address

    def hosts(self, size, wires=1):
        return [[self.address() for _ in range(wires)] for _ in range(size)]

    def close(self):
        for sock in self._reserved:
            sock.close()


class Formed(list):
    """Each rank's network, star or error. Leaving the block closes them."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for outcome in self:
            if not isinstance(outcome, BaseException):
                outcome.close()


async def outcomes(*formings):
    return Formed(await asyncio.gather(*formings, return_exceptions=True))


async def formed(*formings):
    results = await outcomes(*formings)
    for result in results:
        if isinstance(result, BaseException):
            with results:
                raise result
    return results


async def ring(hosts, **changes):
    return await formed(*(form_ring(hosts, r, options(**changes)) for r in range(len(hosts))))


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.002)


async def listening(address):
    """A raw connection to `address`, as soon as something listens there."""
    async with asyncio.timeout(20):
        while True:
            try:
                return await sockets.connect(address, options())
            except OSError:
                await asyncio.sleep(0.002)


async def assert_joined(one, other):
    """The links hold the two ends of the same connections, in order, with nothing unread."""
    pairs = zip((*one.data, *one.control), (*other.data, *other.control), strict=True)
    for index, (a, b) in enumerate(pairs):
        for sender, receiver in ((a, b), (b, a)):
            await sender.send(b"stream %03d" % index)
            assert await receive_exactly(receiver, 10) == b"stream %03d" % index


async def assert_ring(networks):
    for network in networks:
        following = networks[(network.rank + 1) % len(networks)]
        await assert_joined(link_to(network, following.rank), link_to(following, network.rank))


def link_to(network, peer):
    (link,) = (link for link in network.links if link.peer == peer)
    return link


def fake_resolver(monkeypatch, names):
    real = socket.getaddrinfo

    def getaddrinfo(host, port, *, flags=0, **rest):
        if flags & socket.AI_NUMERICHOST:
            return real(host, port, flags=flags, **rest)
        if host not in names:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [found for ip in names[host] for found in real(ip, port, **rest)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)


def open_sockets():
    """The descriptors of this process that are sockets."""
    found = set()
    for name in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(int(name)).st_mode):
                found.add(int(name))
    return found


class Server:
    """Runs `handle(stream)` for each connection to `address`, then closes it."""

    def __init__(self, address, handle):
        self._address, self._handle = address, handle
        self._tasks = []

    async def __aenter__(self):
        (self._listener,) = await sockets.listen(self._address, 0, options())
        self._tasks.append(asyncio.create_task(self._accept()))
        return self

    async def __aexit__(self, *_):
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        sockets.close_all([self._listener])

    async def _accept(self):
        while True:
            stream, _ = await sockets.accept(self._listener)
            task = asyncio.create_task(self._serve(stream))
            task.add_done_callback(lambda _, stream=stream: stream.close())
            self._tasks.append(task)

    async def _serve(self, stream):
        with contextlib.suppress(OSError, anyio.EndOfStream):
            await self._handle(stream)


class Proxy(Server):
    """Forwards to `target`. `sent` and `returned` record each connection's two directions."""

    def __init__(self, address, target):
        super().__init__(address, self._forward)
        self._target = target
        self.sent, self.returned = [], []
        self.tamper = lambda data: data

    async def _forward(self, near):
        far = await sockets.connect(self._target, options())
        self.sent.append(bytearray())
        self.returned.append(bytearray())
        try:
            async with anyio.create_task_group() as pumps:
                pumps.start_soon(self._pump, near, far, self.sent[-1])
                pumps.start_soon(self._pump, far, near, self.returned[-1])
        finally:
            far.close()

    async def _pump(self, source, sink, record):
        with contextlib.suppress(OSError):
            async for data in source:
                record += data
                await sink.send(self.tamper(data))
        await sink.send_eof()


async def read_to_end(stream):
    """All that arrives until the peer closes or resets."""
    received = bytearray()
    with contextlib.suppress(OSError):
        async for data in stream:
            received += data
    return bytes(received)
