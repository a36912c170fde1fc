"""One rank of the server. Run it on each machine, or start all ranks here with `serve`."""

import argparse
import asyncio
import contextlib
import logging
import os
import signal
import sys
from functools import partial
from pathlib import Path

import uvicorn
import uvloop

import nuvec
from nuvec.serving import BatchService

from . import checkpoint
from .api import make_app
from .generation import step

DRAIN_SECONDS = 30


async def run(args):
    """Gives the reason, if the server cannot start."""
    options = nuvec.Options(min_size=args.min_size) if args.min_size is not None else None
    first = await nuvec.init_backend(options=options)
    is_leader = first.members[first.rank] == 0
    folder, has_shared = None, False
    if is_leader:
        folder = await asyncio.to_thread(checkpoint.download, args.model)
        try:
            tokenizer = await asyncio.to_thread(checkpoint.checked_tokenizer, folder)
        except (OSError, ValueError) as error:
            return f"The model in {folder} cannot be served: {error}"

    async def connect():  # after each failure too, so a new machine can take a lost one's place
        nonlocal folder, has_shared
        group = await nuvec.init_backend(options=options)
        # Without rank 0, the service only waits for it.
        if 0 in group.members and not all(await group.all_gather_object(has_shared)):
            folder = await checkpoint.share(group, folder, args.cache)
            has_shared = True
        return group

    def load(group):
        model = checkpoint.code_for(folder).Model(folder, group, args.pipeline, args.float32)
        print(f"rank {group.rank} of {group.size} has loaded its share, in process {os.getpid()}")
        return partial(step, model)

    service = BatchService(load, connect=connect, drain_timeout=DRAIN_SECONDS)
    if is_leader:
        return await lead(service, make_app(service, tokenizer, args.model), args.host, args.port)
    return await work(service)


async def lead(service, app, host, port):
    async def follow_drain():  # A worker that is told to stop ends the service here too.
        server.should_exit |= service.health().draining

    every_second = {"callback_notify": follow_drain, "timeout_notify": 0}
    # uvicorn ends the service only after the last response, which a hung step would never give.
    ending = {"lifespan": "on", "timeout_graceful_shutdown": DRAIN_SECONDS}
    server = uvicorn.Server(uvicorn.Config(app, host, port, **ending, **every_second))
    # uvicorn lets requests finish on a signal, and then raises it again. That is no failure.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    await server.serve()
    return None if server.started else "The server did not start."


async def work(service):
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for rank 0, which lets the workers go.

    async def drain():
        await stopping.wait()
        await service.drain()

    draining = asyncio.create_task(drain())
    await service.work()
    draining.cancel()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hub name or a folder")
    parser.add_argument("--pipeline", action="store_true", help="split by layer, not by head")
    parser.add_argument("--float32", action="store_true", help="widen the model's weights")
    parser.add_argument("--min-size", type=int, help="go on serving while this many ranks are left")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument(
        "--cache",
        type=Path,
        default="~/.cache/nuvec/models",
        help="where a worker keeps what rank 0 sends it (default: %(default)s)",
    )
    logging.basicConfig(format="%(levelname)s: %(message)s")
    with contextlib.suppress(KeyboardInterrupt):
        sys.exit(uvloop.run(run(parser.parse_args())))


if __name__ == "__main__":
    main()
