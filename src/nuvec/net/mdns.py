"""Announcing a port by multicast DNS, and hearing others do so. It runs on the service loop.

zeroconf answers for this process, on a port that it shares with the system's own responder. What
others say is read from one more socket, since zeroconf's browser does not tell who sent a packet.
The sender is the only address taken from it: that has the right zone, and a stranger cannot have
this process dial a third machine.
"""

import contextlib
import errno
import logging
import secrets
import socket
from collections.abc import Callable, Mapping
from typing import NamedTuple, NoReturn

import anyio
import anyio.lowlevel
import zeroconf
from zeroconf.asyncio import AsyncZeroconf

from nuvec.config.addresses import Address
from nuvec.net import interfaces, names
from nuvec.net.interfaces import plain
from nuvec.net.stream import close_socket, own, wait_readable
from nuvec.wire.discovery import Interface

MAX_PACKET = 1500
_MOST_FIELDS = 8
_LOOK_SECONDS = 2.0  # between looks at the interfaces
_LONGEST_PAUSE = 8.0  # between questions
_PTR, _IN = 12, 1

logger = logging.getLogger("nuvec")


class Announcement(NamedTuple):
    """A stranger's word. Its text is short and printable."""

    address: Address
    fields: dict[str, str]


OnHeard = Callable[[Announcement], object]


async def run(
    kind: str,
    on_heard: OnHeard,
    port: int = 0,
    fields: Mapping[str, str] | None = None,
    on_interfaces: Callable[[tuple[Interface, ...]], None] = lambda present: None,
    on_problem: Callable[[str], None] = lambda sentence: None,
) -> NoReturn:
    """Until cancelled, on every interface, as those come and go. With no `port` it only listens.

    `kind` is a service's name, such as "nuvec". Each announcement is heard again and again, once
    for each of its sender's addresses. This process's own are heard too.
    """
    service = f"_{kind}._tcp.local."
    name = secrets.token_hex(8)
    while True:
        on_interfaces(present := interfaces.own())
        async with anyio.create_task_group() as tasks:
            # One for each version, since macOS lets no IPv6 socket join an IPv4 group.
            for version in (zeroconf.IPVersion.V4Only, zeroconf.IPVersion.V6Only):
                info = zeroconf.ServiceInfo(
                    service,
                    f"{name}.{service}",
                    port=port,
                    properties=dict(fields or {}),
                    server=f"{name}.local.",
                    addresses=[ip.packed for each in present for ip in each.ips][:8],
                )
                tasks.start_soon(_serve, version, present, info, on_heard, on_problem)
            while interfaces.own() == present:
                await anyio.sleep(_LOOK_SECONDS)
            tasks.cancel_scope.cancel()


def read(packet: bytes, service: str, sender: str) -> list[Announcement]:
    """The announcements of `service` in any bytes."""
    if len(packet) > MAX_PACKET:
        return []
    message = zeroconf.DNSIncoming(packet)
    if not (message.valid and message.is_response()):
        return []
    records = [each for each in message.answers() if each.ttl and each.name.endswith(service)]
    ports = {each.name: each.port for each in records if isinstance(each, zeroconf.DNSService)}
    return [
        Announcement(Address(sender, port), _fields(each.text))
        for each in records
        if isinstance(each, zeroconf.DNSText) and (port := ports.pop(each.name, 0))
    ]


def _fields(text: bytes) -> dict[str, str]:
    fields = {}
    for _ in range(_MOST_FIELDS):
        if text:
            entry, text = text[1 : 1 + text[0]], text[1 + text[0] :]
            name, _, value = entry.decode(errors="replace").partition("=")
            fields[plain(name)] = plain(value)
    return fields


async def _serve(
    version: zeroconf.IPVersion,
    present: tuple[Interface, ...],
    info: zeroconf.ServiceInfo,
    on_heard: OnHeard,
    on_problem: Callable[[str], None],
) -> None:
    async with contextlib.AsyncExitStack() as stack:
        try:
            chosen = _chosen(version, present)
            ear, others = zeroconf.create_sockets(chosen, ip_version=version)
            assert ear is not None
            stack.callback(close_socket, own(ear))
            for sock in others:
                sock.close()
            responder = AsyncZeroconf(chosen, ip_version=version)
        except (OSError, RuntimeError) as error:  # There is no IPv6, or an interface has just gone.
            logger.info("multicast DNS (%s) is off: %s", version.name, error)
            if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
                on_problem("Another program here keeps UDP port 5353 to itself.")
            return
        stack.push_async_callback(_close, responder)
        with anyio.CancelScope(shield=True):  # Closing it before it has started leaks its sockets.
            await responder.zeroconf.async_wait_for_start()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_hear, ear, info.type, on_heard)
            tasks.start_soon(_keep_asking, responder.zeroconf, info.type)
            if info.port:  # The name is random, so there is no need to ask whether it is free.
                await (await responder.async_register_service(info, cooperating_responders=True))


def _chosen(version: zeroconf.IPVersion, present: tuple[Interface, ...]) -> list[str | int]:
    """One entry for each interface, as zeroconf names them."""
    if version is zeroconf.IPVersion.V6Only:
        return [socket.if_nametoindex(each.name) for each in present if each.ips[-1].version == 6]
    return ["127.0.0.1", *(str(each.ips[0].ip) for each in present if each.ips[0].version == 4)]


async def _close(responder: AsyncZeroconf) -> None:
    # With no goodbye, which takes a quarter of a second: the port says whether anyone is there.
    responder.zeroconf.registry.async_remove(responder.zeroconf.registry.async_get_service_infos())
    with anyio.CancelScope(shield=True):
        await responder.async_close()


async def _keep_asking(responder: zeroconf.Zeroconf, service: str) -> None:
    pause = 1.0
    while True:
        question = zeroconf.DNSOutgoing(0)
        question.add_question(zeroconf.DNSQuestion(service, _PTR, _IN))
        responder.async_send(question)
        await anyio.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_PAUSE)


async def _hear(ear: socket.socket, service: str, on_heard: OnHeard) -> None:
    while True:
        try:
            packet, sender = ear.recvfrom(MAX_PACKET + 1)
        except OSError:
            await wait_readable(ear)
            continue
        for announcement in read(packet, service, names.host_of(sender)):
            on_heard(announcement)
        await anyio.lowlevel.checkpoint()
