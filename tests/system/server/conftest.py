"""`nuvec serve` as a user starts it, on a free loopback port, outside the checkout."""

import asyncio
import contextlib
import json
import os
import re
import subprocess
import sys
import time
import urllib.error
import urllib.request

import mlx.core as mx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.system.server import tiny

# That of `make serve`, which has only what the extra installs.
PYTHON = os.environ.get("SERVER_PYTHON", sys.executable)
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    def __init__(self, folder, *arguments, key=None):
        self._log, self.key, self.client = folder / "log", key, None
        # On a CPU, each kernel takes a compiler seconds.
        variables = {"MLX_DISABLE_COMPILE": "1", "NUVEC_API_KEY": key or ""}
        command = [PYTHON, "-m", "nuvec", "serve", "--port", 0, "--cache", folder, *arguments]
        with self._log.open("wb") as file:
            self.process = subprocess.Popen(
                map(str, command),
                env=os.environ | variables,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        assert "Traceback" not in self.output, self.output

    @contextlib.asynccontextmanager
    async def connected(self):
        address = re.compile(r"Serving at (http://127\.0\.0\.1:\d+)/v1")
        self.url = (await self.until(lambda: address.search(self.output)))[1]
        async with openai.AsyncOpenAI(
            base_url=f"{self.url}/v1",
            api_key=self.key or "unused",
            max_retries=0,
            http_client=openai.DefaultAsyncHttpxClient(trust_env=False),
        ) as self.client:
            yield self

    @property
    def output(self):
        return self._log.read_text()

    async def until(self, condition):
        deadline = time.monotonic() + 100
        while not (value := await asyncio.to_thread(condition)):
            assert self.process.poll() is None and time.monotonic() < deadline, self.output
            await asyncio.sleep(0.02)
        return value

    def pid(self, rank):
        return int(re.findall(rf"rank {rank} is process (\d+)", self.output)[-1])

    def open(self, path, body=None, method=None, **headers):
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        try:
            return _DIRECT.open(request, timeout=60)
        except urllib.error.HTTPError as error:
            return error

    def http(self, path, body=None, **headers):
        """The status and JSON of a GET, or of a POST."""
        with self.open(path, body, **headers) as response:
            return response.status, json.load(response)

    def metrics(self):
        with self.open("/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        return {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}

    def has(self, **wanted):
        return wanted.items() <= self.http("/health")[1].items()

    def complete(self, prompt, max_tokens, stream=False, **more):
        return self.client.completions.create(
            model="any",
            prompt=prompt,
            max_tokens=max_tokens,
            stream=stream,
            extra_body={"temperature": 0, **more},
        )

    def chat(self, messages, stream=False, **more):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        more = {"temperature": 0, "max_tokens": 100, **more}
        return self.client.chat.completions.create(
            model="any", messages=messages, stream=stream, extra_body=more
        )

    async def tokens(self, prompt, count, **more):
        answer = await self.complete(prompt, count, **more)
        if more.get("stream"):
            return [token async for chunk in answer for token in chunk.choices[0].token_ids]
        return answer.choices[0].token_ids


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def reference(model):
    mx.disable_compile()
    return tiny.Reference(model)


@pytest.fixture(scope="session")
def shared(model, tmp_path_factory):
    arguments = "-n", 2, "--split", "layers", "--cors", "http://app.example"
    with Server(tmp_path_factory.mktemp("server"), model, *arguments) as server:
        yield server


@pytest.fixture
async def server(shared):
    """Two ranks, which the tests share."""
    async with shared.connected():
        yield shared
        await shared.until(lambda: shared.has(running=0, waiting=0, healthy=True))
