"""Cutting a link without root, by leading it through relays in the test's own process."""

import asyncio
import contextlib
import math
import socket
import struct

from nuvec.config.addresses import Address


class _Wire:
    def __init__(self):
        self.writers = set()
        self.is_silent = self.is_refusing = False
        self.outages = 0  # a connection that has lost bytes stays silent
        self.rate = math.inf


class Detour:
    """The link from `rank` to the next. `hosts[r]` is the hostfile that rank r needs for it."""

    def __init__(self, hosts, rank):
        self.ends = tuple(sorted((rank, (rank + 1) % len(hosts))))
        self.hosts = [list(hosts) for _ in hosts]
        self._diallers = self.ends if len(hosts) == 2 else (rank,)  # two ranks dial each other
        self._servers, self._tasks = [], set()
        self._wires = [_Wire() for _ in range(max(map(len, hosts)))]

    async def __aenter__(self):
        for rank in self._diallers:
            own, following = self.hosts[rank], (rank + 1) % len(self.hosts)
            own[following] = [
                await self._relay_to(*each)
                for each in zip(own[following], self._wires, strict=False)
            ]
        return self

    async def __aexit__(self, *_):
        await self.aclose()

    async def aclose(self):
        # asyncio takes three turns to set up a connection, and leaks it if its server has closed.
        for server in self._servers:
            for sock in server.sockets:
                asyncio.get_running_loop().remove_reader(sock.fileno())
        for _ in range(3):
            await asyncio.sleep(0)
        for server in self._servers:
            server.close()
        self.reset()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(asyncio.sleep(0), *self._tasks, return_exceptions=True)

    # Each of these strikes one wire, or all.

    def silence(self, wire=None):
        """Pass nothing on, not even a connection's end. The kernel still acknowledges."""
        for each in self._chosen(wire):
            each.is_silent, each.outages = True, each.outages + 1

    def reset(self, wire=None, *, for_good=False):
        for each in self._chosen(wire):
            each.is_refusing = for_good
            while each.writers:
                _reset(each.writers.pop())

    def slow(self, rate, wire=None):
        """`rate` is in bytes a second, for each connection and direction."""
        for each in self._chosen(wire):
            each.rate = rate

    def mend(self, wire=None):
        for each in self._chosen(wire):
            each.is_silent, each.is_refusing, each.rate = False, False, math.inf

    def _chosen(self, wire):
        return self._wires if wire is None else [self._wires[wire]]

    async def _relay_to(self, target, wire):
        def accept(reader, writer):
            if wire.is_refusing or wire.is_silent:
                return _reset(writer)
            wire.writers.add(writer)
            self._tasks.add(asyncio.create_task(self._forward(reader, writer, target, wire)))

        self._servers.append(await asyncio.start_server(accept, "127.0.0.1", 0))
        return Address(*self._servers[-1].sockets[0].getsockname())

    async def _forward(self, near_reader, near_writer, target, wire):
        outages = wire.outages
        try:
            far_reader, far_writer = await asyncio.open_connection(target.host, target.port)
        except OSError:
            near_writer.close()
            return
        wire.writers.add(far_writer)
        await asyncio.gather(
            _pump(near_reader, far_writer, wire, outages),
            _pump(far_reader, near_writer, wire, outages),
        )


async def _pump(reader, writer, wire, outages):
    with contextlib.suppress(OSError):
        while data := await reader.read(int(min(1 << 18, wire.rate / 50))):
            if wire.outages != outages:
                break
            writer.write(data)
            await writer.drain()
            await asyncio.sleep(len(data) / wire.rate)
    if wire.outages == outages:
        writer.close()


def _reset(writer):
    with contextlib.suppress(OSError):
        linger = struct.pack("ii", 1, 0)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
    writer.transport.abort()
