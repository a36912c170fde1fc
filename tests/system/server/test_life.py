"""Starting, losing a worker, and stopping."""

import asyncio
import ctypes.util
import json
import os
import shutil
import signal
import socket

import openai
import pytest
from mlx_lm.models import phi

from tests.support.command import run_nuvec
from tests.system.server import tiny
from tests.system.server.conftest import Server

# The client marks `completions.create` as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")


def fitting(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def without_ids(choice):
    return choice.model_dump(exclude={"delta": {"tool_calls": {"__all__": {"id"}}}})


@pytest.mark.parametrize("ranks, split, window", [(2, "layers", 8), (3, "tensor", None)])
async def test_streams_outlive_a_killed_worker_and_then_a_stop(tmp_path, ranks, split, window):
    kinds = ["sliding_attention" if window else "full_attention", "full_attention"]
    model = tiny.write(tmp_path, layer_types=kinds * 2, sliding_window=window)
    small = {"type": "array", "items": {"enum": [1, 22]}, "minItems": 15, "maxItems": 15}
    tool = {"name": "f", "parameters": {"properties": {"x": small}, "required": ["x"]}}
    tool["parameters"]["additionalProperties"] = False
    chats = [
        fitting(small),
        # Wherever the loss falls, it is within the stop string, and mostly within a character.
        fitting({"const": "a" + "🦩" * 16 + "b"}) | {"stop": "🦩" * 15 + "b"},
        {"tools": [{"type": "function", "function": tool}], "tool_choice": "required"},
    ]

    async def ask(n):
        if n < 3:
            return await server.chat("Hi", True, reasoning_effort="none", **chats[n])
        sampled = {"temperature": 1, "top_k": 4, "seed": n, "frequency_penalty": 1, "n": 2}
        return await server.complete(f"{n} years ago", 50, True, **(sampled if n < 5 else {}))

    async def eight_answers(meanwhile):
        streams = await asyncio.gather(*map(ask, range(8)))
        answers = [[await anext(stream)] for stream in streams]
        meanwhile()
        for answer, stream in zip(answers, streams, strict=True):
            answer += [chunk async for chunk in stream]
            answer.sort(key=lambda chunk: chunk.choices[0].index)
        return [[without_ids(chunk.choices[0]) for chunk in answer] for answer in answers]

    def send(rank, number):
        pid = server.pid(rank) if rank else server.process.pid
        return lambda: os.kill(pid, number)

    weights = ",".join(map(str, range(1, ranks + 1)))
    with Server(tmp_path, model, "-n", ranks, "--split", split, "--weights", weights) as server:
        async with server.connected():
            expected = await eight_answers(lambda: None)
            assert "".join(each["delta"]["content"] or "" for each in expected[1]) == '"a🦩'
            assert expected[2][-1]["finish_reason"] == "tool_calls"
            assert await eight_answers(send(1, signal.SIGKILL)) == expected
            assert not server.has(epoch=0), "the answers were over before the kill"
            await server.until(lambda: server.has(ranks=ranks, healthy=True))
            assert await eight_answers(send(1, signal.SIGTERM)) == expected
            await server.until(lambda: server.has(ranks=ranks - 1, healthy=True))
            assert await eight_answers(send(0, signal.SIGINT)) == expected
        assert await asyncio.to_thread(server.process.wait, 60) == 0, server.output
        with pytest.raises(ProcessLookupError):
            os.kill(server.pid(ranks - 1), 0)


async def test_smollm_answers_a_chat(tmp_path, monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", ctypes.util.find_library("openblas") or "")  # as the docs say
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    with Server(tmp_path, tiny.SMOLLM, "-n", 2, "--float32") as server:
        async with server.connected():
            messages = [{"role": "system", "content": "Be brief."}]
            messages += [{"role": "user", "content": "What is the capital of France?"}]
            (choice,) = (await server.chat(messages)).choices
    assert (choice.message.content, choice.finish_reason) == (
        "The capital of France is Paris.",
        "stop",
    )


async def test_a_config_may_leave_the_vocabularys_size_to_its_architecture(model, tmp_path):
    """Phi's is larger than this tokenizer's, and a schema's mask must be as wide as the logits."""
    folder = shutil.copytree(model, tmp_path / "model")
    config = {"model_type": "phi", "hidden_size": 16, "intermediate_size": 16}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "partial_rotary_factor": 0.5}
    config |= {"num_key_value_heads": 1, "max_position_embeddings": 1000}
    (folder / "config.json").write_text(json.dumps(config))
    phi.Model(phi.ModelArgs.from_dict(config)).save_weights(str(folder / "model.safetensors"))
    with Server(tmp_path, folder, "-n", 1) as server:
        async with server.connected():
            answer = await server.chat("Hi", reasoning_effort="none", **fitting({"const": 7}))
            assert answer.choices[0].message.content == "7"
            with pytest.raises(openai.BadRequestError, match="length of 1000,"):
                await server.complete("Hi", 1000)


def test_a_bad_model_ends_every_rank_with_the_cause_as_plain_text(model, tmp_path):
    config = shutil.copytree(model, tmp_path / "model") / "config.json"
    config.write_text(json.dumps({"model_type": "\x1b[2J"}))
    with Server(tmp_path, config.parent, "-n", 2) as server:
        assert server.process.wait(100) == 1
        assert r"\x1b[2J" in server.output.splitlines()[-1] and "\x1b" not in server.output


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
