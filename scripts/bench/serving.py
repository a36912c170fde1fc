"""Times `nuvec serve` over HTTP, on this machine, and exits with 1 if it misses a target.

  speed    tokens per second for 1 and 32 clients, beside `mlx_lm.server` on MLX's ring
  turns    the time to the first token in a chat's fifth turn, over that in its first
  beside   the steps until a short request's first token, beside a prompt of 3,000 tokens
  pause    the longest gap in 8 streams when a worker is killed
  memory   what the ranks hold, over 2,000 mixed requests of which a third are dropped

On Linux, preload OpenBLAS: with MLX's own BLAS, the products hide all else.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from nuvec.cli.local_job import LOOPBACK, reserved_ports, ring_environments
from scripts.bench.contenders import OVER_TCP

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each prompt starts differently, so that a prompt cache has nothing to give.
PROMPTS = (f"{n} years ago, a" for n in itertools.count(100))


class Server:
    def __init__(self, port, processes):
        self.port, self.processes = port, processes

    def family(self):
        roots = [psutil.Process(process.pid) for process in self.processes]
        return [each for root in roots for each in [root, *root.children()]]

    def connect(self):
        connection = http.client.HTTPConnection(LOOPBACK, self.port, timeout=1800)
        connection.connect()
        return connection

    def chunks(self, query, connection=None):
        """Each with the time at which it came."""
        path = "/v1/chat/completions" if "messages" in query else "/v1/completions"
        query = {
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        } | query
        with contextlib.closing(connection or self.connect()) as connection:
            connection.request("POST", path, json.dumps(query))
            with connection.getresponse() as response:
                if response.status != 200:
                    sys.exit(f"the server refused a request: {response.read()}")
                for line in response:
                    if line.startswith(b"data: {"):
                        yield time.perf_counter(), json.loads(line.removeprefix(b"data: "))

    def rate(self, clients, tokens):
        """Tokens per second, with the prompts' time."""

        def count(connection, prompt):
            *_, (_, last) = self.chunks({"prompt": prompt, "max_tokens": tokens}, connection)
            return last["usage"]["completion_tokens"]

        # One by one, since a server may queue only a few connections.
        connections = [self.connect() for _ in range(clients)]
        with ThreadPoolExecutor(clients) as pool:
            start = time.perf_counter()
            return sum(pool.map(count, connections, PROMPTS)) / (time.perf_counter() - start)

    @contextlib.contextmanager
    def suspended(self):
        """MLX's ranks use the CPU while they are idle."""
        for process in (family := self.family()):
            process.suspend()
        try:
            yield
        finally:
            for process in family:
                process.resume()


def in_float32(model, folder):
    """A copy of the model, since `mlx_lm.server` has no option to widen it."""
    import mlx.core as mx
    from huggingface_hub import snapshot_download

    if not Path(model).is_dir():
        model = snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    for file in filter(Path.is_file, Path(model).iterdir()):
        if file.suffix == ".safetensors":
            widened = {
                name: x.astype(mx.float32) if mx.issubdtype(x.dtype, mx.floating) else x
                for name, x in mx.load(str(file)).items()
            }
            mx.save_safetensors(str(folder / file.name), widened)
        else:
            shutil.copy(file, folder)
    return str(folder)


@contextlib.contextmanager
def serving(args, *options, on_ring=False):
    """A server that has answered."""
    with contextlib.ExitStack() as stack:
        (port,) = stack.enter_context(reserved_ports(1))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        log = stack.enter_context(tempfile.TemporaryFile("a+"))
        if on_ring:
            command = ["mlx_lm.server", "--model", in_float32(args.model, folder)]
            environments = stack.enter_context(ring_environments(args.ranks))
        else:
            command = ["nuvec", "serve", args.model, "-n", args.ranks, "--split", args.split]
            command += ["--float32", "--cache", folder]
            environments = [os.environ | OVER_TCP]
        command = [sys.executable, "-m", *map(str, [*command, "--port", port, *options])]
        server = Server(port, [])
        for environment in environments:
            process = subprocess.Popen(
                command,
                env=environment | {"OPENBLAS_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
            server.processes.append(stack.enter_context(process))
            stack.callback(process.kill if on_ring else process.terminate)
        while all(process.poll() is None for process in server.processes):
            with contextlib.suppress(ConnectionError):
                server.rate(2, 4)
                break
            time.sleep(0.2)
        else:
            log.seek(0)
            sys.exit(f"the server did not start:\n{log.read()}")
        yield server


def report(what, value, is_met):
    print(f"{what}: {value} ({'met' if is_met else 'MISSED'})", flush=True)
    return is_met


def speed(args):
    with serving(args) as ours, serving(args, on_ring=True) as theirs:

        def both(clients):
            with theirs.suspended():
                rate = ours.rate(clients, args.tokens)
            return rate, theirs.rate(clients, args.tokens)

        for clients in args.clients:
            rounds = [both(clients) for _ in range(args.rounds)]
            own, other = map(statistics.median, zip(*rounds, strict=True))
            ratio = statistics.median(a / b for a, b in rounds)
            rates = f"{own:.1f} against {other:.1f}, {ratio:.2f} times"
            yield report(f"tokens/s for {clients}", rates, ratio >= 1.5)


def turns(args):
    rules = " ".join(f"Rule {n}: answer briefly." for n in range(10, 135))
    messages, waits = [{"role": "system", "content": rules}], []
    with serving(args) as server:
        for turn in range(5):
            messages.append({"role": "user", "content": f"Name a city, for the {turn}th time."})
            start = time.perf_counter()
            *chunks, (_, last) = server.chunks({"messages": messages, "max_tokens": 8})
            waits.append(chunks[0][0] - start)
            said = "".join(each["choices"][0]["delta"].get("content", "") for _, each in chunks)
            messages.append({"role": "assistant", "content": said})
    times = f"{waits[4]:.2f} s over {waits[0]:.2f} s, {waits[4] / waits[0]:.3f}"
    what = f"fifth turn ({last['usage']['prompt_tokens']} tokens) over first"
    yield report(what, times, waits[4] <= 0.1 * waits[0])


def beside(args):
    """The long request gets a comment for each step that reads its prompt."""
    query = {"prompt": random.Random(0).choices(range(20, 9000), k=3000), "stream": True}

    def ask():
        time.sleep(0.1)  # so that it comes within a step, as most do
        start = time.perf_counter()
        return start, next(server.chunks({"prompt": next(PROMPTS), "max_tokens": 1}))[0]

    with (
        serving(args) as server,
        ThreadPoolExecutor(1) as pool,
        contextlib.closing(server.connect()) as connection,
    ):
        connection.request("POST", "/v1/completions", json.dumps(query))
        with connection.getresponse() as response:
            steps = (time.perf_counter() for line in response if line.startswith(b":"))
            next(steps)
            short = pool.submit(ask)
            ends = list(steps)
    start, answered = short.result()
    # The token and its own step's comment come at the same moment, in either order.
    count = 1 + sum(start < end < answered - 0.05 for end in ends)
    times = f"{count}, {answered - start:.1f} s of the long prompt's {ends[-1] - start:.1f} s"
    yield report("steps to the first token", times, count <= 3)


def pause(args):
    def ask(prompt, victim):
        times, tokens = [], []
        for moment, chunk in server.chunks({"prompt": prompt, "max_tokens": args.tokens}):
            times.append(moment)
            tokens += [token for choice in chunk["choices"] for token in choice["token_ids"]]
            if victim and len(times) == args.tokens // 2:
                victim.send_signal(signal.SIGKILL)
        return tokens, max(b - a for a, b in itertools.pairwise(times))

    prompts = list(itertools.islice(PROMPTS, 8))
    with serving(args) as server, ThreadPoolExecutor(8) as pool:
        expected = [tokens for tokens, _ in pool.map(ask, prompts, [None] * 8)]
        given, gaps = zip(*pool.map(ask, prompts, [server.family()[-1]] + [None] * 7), strict=True)
    yield report("same tokens after the loss", list(given) == expected, list(given) == expected)
    yield report("longest pause", f"{max(gaps):.1f} s", max(gaps) <= 5)


def memory(args):
    def ask(number):
        rng = random.Random(number)
        words = " ".join(map(str, rng.choices(range(9), k=rng.randrange(1, 60))))
        schema = {"enum": [number, words]}
        query = {"messages": [{"role": "user", "content": words}], "max_tokens": 6} | rng.choice(
            [
                {},
                {"temperature": 2 * rng.random(), "top_k": rng.randrange(1, 99), "n": 2},
                {"logprobs": True, "top_logprobs": 3, "stop": str(number)},
                {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
            ]
        )
        is_dropped = number % 3 == 0
        with contextlib.closing(
            server.chunks(query | {"max_tokens": 99} if is_dropped else query)
        ) as chunks:
            list(itertools.islice(chunks, 2 if is_dropped else None))

    held = []
    with serving(args, "--cache-tokens", 20000) as server, ThreadPoolExecutor(16) as pool:
        for first in range(0, 2000, 250):
            list(pool.map(ask, range(first, first + 250)))
            held.append(sum(each.memory_info().rss for each in server.family()) >> 20)
    yield report("MiB after each 250 requests", held, max(held[4:]) <= 1.03 * max(held[:4]))


def main():
    cases = {case.__name__: case for case in (speed, turns, beside, pause, memory)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", help="default: all")
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--ranks", type=int, default=3, help="mlx-lm splits SmolLM2 only by 3")
    parser.add_argument("--split", default="auto", help="for nuvec")
    parser.add_argument("--tokens", type=int, default=16, help="for each request")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 32], help="for speed")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.cases) - set(cases):
        parser.error(f"there is no case {unknown.pop()}; choose from {', '.join(cases)}")
    results = [is_met for name in args.cases or cases for is_met in cases[name](args)]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
