"""Starting, losing a worker, and stopping."""

import asyncio
import os
import signal
import socket

import pytest

from tests.support.command import run_nuvec
from tests.system.server import tiny
from tests.system.server.conftest import Server

# The client marks `completions.create` as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")


@pytest.mark.parametrize("ranks, split", [(2, "layers"), (3, "tensor")])
async def test_streams_outlive_a_killed_worker_and_then_a_stop(model, tmp_path, ranks, split):
    small = {"type": "array", "items": {"enum": [1, 22]}, "minItems": 15, "maxItems": 15}
    schema = {"type": "json_schema", "json_schema": {"schema": small}}

    async def ask(n):
        if n == 0:
            return await server.chat("Hi", True, response_format=schema, reasoning_effort="none")
        sampled = {"temperature": 1, "top_k": 4, "seed": n, "frequency_penalty": 1} if n < 3 else {}
        return await server.complete(f"{n} years ago", 50, stream=True, **sampled)

    async def eight_answers(meanwhile):
        streams = await asyncio.gather(*map(ask, range(8)))
        firsts = [await anext(stream) for stream in streams]
        meanwhile()
        return [
            [chunk.choices[0].token_ids for chunk in [first, *[each async for each in stream]]]
            for first, stream in zip(firsts, streams, strict=True)
        ]

    def send(rank, number):
        pid = server.pid(rank) if rank else server.process.pid
        return lambda: os.kill(pid, number)

    weights = ",".join(map(str, range(1, ranks + 1)))
    with Server(tmp_path, model, "-n", ranks, "--split", split, "--weights", weights) as server:
        async with server.connected():
            expected = await eight_answers(lambda: None)
            assert await eight_answers(send(1, signal.SIGKILL)) == expected
            assert not server.has(epoch=0), "the answers were over before the kill"
            await server.until(lambda: server.has(ranks=ranks, healthy=True))
            assert await eight_answers(send(1, signal.SIGTERM)) == expected
            await server.until(lambda: server.has(ranks=ranks - 1, healthy=True))
            assert await eight_answers(send(0, signal.SIGINT)) == expected
        assert await asyncio.to_thread(server.process.wait, 60) == 0, server.output
        with pytest.raises(ProcessLookupError):
            os.kill(server.pid(ranks - 1), 0)


async def test_smollm_answers_a_chat(tmp_path):
    with Server(tmp_path, tiny.SMOLLM, "-n", 2, "--float32") as server:
        async with server.connected():
            messages = [{"role": "system", "content": "Be brief."}]
            messages += [{"role": "user", "content": "What is the capital of France?"}]
            (choice,) = (await server.chat(messages)).choices
    assert (choice.message.content, choice.finish_reason) == (
        "The capital of France is Paris.",
        "stop",
    )


def test_a_folder_with_no_model_ends_every_rank_with_the_cause(tmp_path):
    with Server(tmp_path, tmp_path, "-n", 2) as server:
        assert server.process.wait(100) == 1
        assert "config.json" in server.output.splitlines()[-1]


def test_what_cannot_work_is_refused_before_any_model_is_loaded(monkeypatch):
    monkeypatch.setenv("NUVEC_API_KEY", " ")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, cause in [
            (["--host", "192.0.2.1"], "Set NUVEC_API_KEY"),
            (["--port", taken.getsockname()[1]], "cannot listen on 127.0.0.1"),
            (["-n", 2, "--weights", "1"], "for each of 2"),
            (["--weights", "nan"], "above 0"),
            (["--cors", "example.com"], "http://localhost:3000"),
        ]:
            result = run_nuvec("serve", "model", *arguments)
            assert result.returncode and cause in result.stderr
