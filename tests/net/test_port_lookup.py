"""Finding the status's port by UDP. tests/cli/test_status.py has it beside real groups."""

import asyncio
import socket

import pytest

from nuvec.config.addresses import Address
from nuvec.config.options import Options
from nuvec.net import port_lookup, service, sockets
from nuvec.net.stream import close_socket

LOOPBACK = "127.0.0.1"


def on_the_service_loop(coroutine):
    return asyncio.wait_for(asyncio.wrap_future(service.spawn(coroutine)), 30)


async def dial(address):
    (await port_lookup.connect(address, Options())).close()


async def test_noise_gets_no_answer_and_a_question_leads_to_the_port():
    async def ask_after_noise(noise, port):
        questions = sockets.datagram_socket(socket.AF_INET)
        questions.bind((LOOPBACK, 0))
        service.spawn(port_lookup.answer(questions, port))
        try:
            for junk in (b"", b"x" * 26, bytes(2000)):
                noise.sendto(junk, questions.getsockname())
            await dial(Address(*questions.getsockname()))
        finally:
            close_socket(questions)

    with (
        socket.create_server((LOOPBACK, 0)) as server,
        socket.socket(type=socket.SOCK_DGRAM) as noise,
    ):
        await on_the_service_loop(ask_after_noise(noise, server.getsockname()[1]))
        server.settimeout(30)
        server.accept()[0].close()
        with pytest.raises(BlockingIOError):
            noise.recv(64, socket.MSG_DONTWAIT)


async def test_where_udp_is_dropped_the_address_itself_is_dialled():
    with (
        socket.create_server((LOOPBACK, 0)) as server,
        socket.socket(type=socket.SOCK_DGRAM) as mute,
    ):
        mute.bind(server.getsockname())
        await on_the_service_loop(dial(Address(*server.getsockname())))
        server.settimeout(30)
        server.accept()[0].close()
