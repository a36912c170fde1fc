"""The example finds every document, whichever ranks have come and gone."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys

import httpx2
import pytest

from nuvec import testing
from scripts.examples import search

TEXTS = [f"{who} {what}" for who in ("Cats", "Owls", "Bees") for what in ("sleep", "hunt", "sing")]


@pytest.fixture
async def client(tmp_path, monkeypatch):
    """Of three ranks in this process. Some documents are there before they start."""
    monkeypatch.setattr(search, "PAGE", 2)
    for text in TEXTS[:5]:
        search.Documents(tmp_path / "db").add(text)
    async with testing.serving(lambda: search.Search(tmp_path / "db"), 3) as service:
        transport = httpx2.ASGITransport(search.make_app(service))
        async with httpx2.AsyncClient(transport=transport, base_url="http://test") as client:
            yield client


async def add(client, texts):
    for text in texts:
        (await client.post("/documents", json={"text": text})).raise_for_status()


async def find(client, text, count=100):
    response = await client.get("/search", params={"text": text, "count": count})
    return [hit["text"] for hit in response.raise_for_status().json()]


async def test_old_and_new_documents_are_each_found_once_and_the_nearest_first(client):
    await add(client, TEXTS[5:])
    answers = await asyncio.gather(*(find(client, text) for text in TEXTS))
    for text, found in zip(TEXTS, answers, strict=True):
        assert found[0] == text and sorted(found) == sorted(TEXTS)
    assert await find(client, "a singing owl", 1) == ["Owls sing"]


async def test_a_bad_request_is_refused(client):
    assert (await client.get("/search?text=cats&count=0")).status_code == 422
    assert (await client.post("/documents", json={"text": 1})).status_code == 422


@pytest.fixture
def job(tmp_path):
    """The HTTP port, and a function that starts one of three ranks as a process."""
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(4)]
        port, *ports = (each.getsockname()[1] for each in sockets)
    (tmp_path / "hosts").write_text(json.dumps([[f"127.0.0.1:{each}"] for each in ports]))
    variables = {"MLX_HOSTFILE": str(tmp_path / "hosts"), "NUVEC_DISTRIBUTED_MIN_SIZE": "2"}
    command = [sys.executable, search.__file__, tmp_path / "db", "--port", str(port)]

    def start(rank):
        process = subprocess.Popen(command, env=os.environ | variables | {"MLX_RANK": str(rank)})
        stack.callback(process.wait)
        stack.callback(process.kill)
        return process

    with contextlib.ExitStack() as stack:
        yield port, start


async def test_no_data_is_lost_when_a_worker_is_killed_restarts_or_is_told_to_stop(job):
    async def until_there_are(ranks):
        while True:
            with contextlib.suppress(httpx2.TransportError):
                health = (await client.get("/health")).json()
                if health["healthy"] and health["ranks"] == ranks:
                    return health["epoch"]
            await asyncio.sleep(0.05)

    async def search_all_the_time():
        while True:
            assert sorted(await find(client, "")) == sorted(TEXTS)

    port, start = job
    ranks = [start(rank) for rank in range(3)]
    url = f"http://127.0.0.1:{port}"
    async with httpx2.AsyncClient(base_url=url, timeout=60, trust_env=False) as client:
        first = await until_there_are(3)
        await add(client, TEXTS[:6])
        assert len(await find(client, "")) == 6
        ranks[2].kill()
        await add(client, TEXTS[6:])
        await until_there_are(2)
        async with asyncio.TaskGroup() as tasks:  # From here on, no request may fail.
            load = [tasks.create_task(search_all_the_time()) for _ in range(3)]
            start(2)
            assert await until_there_are(3) > first
            ranks[1].terminate()
            assert await asyncio.to_thread(ranks[1].wait) == 0
            await until_there_are(2)
            for task in load:
                task.cancel()
        assert sorted(await find(client, "")) == sorted(TEXTS)
