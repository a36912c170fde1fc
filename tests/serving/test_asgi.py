import asyncio

import pytest

from nuvec.serving import CancelOnDisconnect
from tests.support.clusters import NATIVE
from tests.support.services import for_ever, serving
from tests.support.values import eventually

DISCONNECT = {"type": "http.disconnect"}


def body(data, more=False):
    return {"type": "http.request", "body": data, "more_body": more}


class Client:
    """One HTTP request, as an ASGI server presents it."""

    def __init__(self, app, *messages):
        self.inbox, self.sent = asyncio.Queue(), []
        for message in messages:
            self.inbox.put_nowait(message)
        self.task = asyncio.create_task(
            CancelOnDisconnect(app)({"type": "http"}, self.inbox.get, self._send)
        )

    async def _send(self, message):
        self.sent.append(message)


async def test_a_disconnect_stops_the_request_on_every_rank():
    async with serving(NATIVE, 2, lambda group: for_ever()) as served:
        client = Client(lambda *asgi: served.call(), *[body(b"unread", more=True)] * 100)
        await eventually(lambda: served.services[1].health().running)
        client.inbox.put_nowait(DISCONNECT)
        await client.task
        assert client.sent == []


async def test_a_disconnect_within_the_body_is_a_cancel_too():
    async def app(scope, receive, send):
        while True:
            assert await receive() != DISCONNECT
            client.inbox.put_nowait(DISCONNECT)

    client = Client(app, body(b"a", more=True))
    await client.task


async def test_the_body_arrives_in_order_and_work_after_the_response_goes_on():
    async def app(scope, receive, send):
        data = (await receive())["body"] + (await receive())["body"]
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": data})
        client.inbox.put_nowait(DISCONNECT)
        assert [await receive(), await receive()] == [DISCONNECT] * 2
        await asyncio.sleep(0.01)
        client.sent.append("background work")

    client = Client(app, body(b"a", more=True), body(b"b"))
    await client.task
    assert (client.sent[1]["body"], client.sent[2]) == (b"ab", "background work")


async def test_a_huge_upload_is_held_back_until_the_app_reads_it():
    may_read = asyncio.Event()

    async def app(scope, receive, send):
        await may_read.wait()
        assert [(await receive())["more_body"] for _ in range(41)] == [True] * 40 + [False]

    client = Client(app, *[body(bytes(1 << 20), more=True)] * 40, body(b""))
    await eventually(lambda: client.inbox.qsize() < 41)
    assert client.inbox.qsize() > 20
    may_read.set()
    await client.task


async def test_an_error_of_the_servers_reaches_an_app_that_waits_for_the_body():
    async def receive():
        raise ConnectionResetError

    with pytest.raises(ConnectionResetError):
        await CancelOnDisconnect(lambda _, get, send: get())({"type": "http"}, receive, None)


async def test_the_apps_own_timeout_and_the_servers_cancel_pass_through():
    with pytest.raises(TimeoutError):
        await Client(lambda *asgi: asyncio.wait_for(for_ever(), 0)).task
    client = Client(lambda *asgi: for_ever())
    await asyncio.sleep(0)
    client.task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await client.task


async def test_other_kinds_of_connection_are_left_alone():
    seen = []

    async def app(*asgi):
        seen.append(asgi)

    await CancelOnDisconnect(app)({"type": "lifespan"}, "receive", "send")
    assert seen == [({"type": "lifespan"}, "receive", "send")]
