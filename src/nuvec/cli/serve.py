"""Serve a language model across ranks, with OpenAI's API.

  nuvec serve MODEL --machines 3    waits for two machines that run `nuvec join`
  nuvec serve MODEL -n 2            starts two ranks on this machine
  nuvec serve MODEL                 is one rank of the job that the variables describe, or alone

Rank 0 takes the requests, and only it needs the model. Answers outlive a lost worker while the
model fits in the rest. With NUVEC_API_KEY, clients must send that as their bearer token.
"""

import argparse
import contextlib
import importlib.util
import logging
import math
import os
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping

from nuvec.cli import machines
from nuvec.cli.arguments import UsageError, positive_int, whole_number
from nuvec.cli.awake import kept_awake
from nuvec.cli.local_job import ring_environments
from nuvec.cli.running_jobs import announced
from nuvec.config import environment
from nuvec.config.addresses import Address
from nuvec.config.options import Backend

API_KEY = "NUVEC_API_KEY"
_NEEDED = ("mlx_lm", "llguidance", "starlette", "uvicorn", "prometheus_client")
_RESTART_SECONDS, _MOST_RESTART_SECONDS = 1.0, 60.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder")
    where = parser.add_mutually_exclusive_group().add_argument
    where("-n", "--ranks", type=positive_int, metavar="N", help="start this many on this machine")
    where("--machines", type=positive_int, metavar="N", help="use this many, counting this one")
    machines.add_job(parser)
    add("--split", choices=["auto", "layers", "tensor"], default="auto", help="default: auto")
    add("--weights", type=_weights, metavar="2,1", help="each rank's share (default: measured)")
    add("--float32", action="store_true", help="widen the weights")
    add("--host", default="127.0.0.1", help=f"any but loopback needs {API_KEY}")
    add("--port", type=_port, default=8000, help="default: %(default)s")
    add("--insecure", action="store_true", help=f"allow such a host without {API_KEY}")
    add("--cors", type=_origin, action="append", metavar="ORIGIN", help="let its web pages call")
    add_cache(parser)
    add("--cache-tokens", type=positive_int, metavar="N", help="keep keys and values for at most N")
    add("--child", action="store_true", help=argparse.SUPPRESS)


def add_cache(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cache", metavar="FOLDER", help="where a rank keeps what it is sent")


def require_packages() -> None:
    if missing := [name for name in _NEEDED if not importlib.util.find_spec(name)]:
        raise UsageError(f'{missing[0]} is missing. In nuvec\'s folder: pip install ".[serve]"', 1)


def run(args: argparse.Namespace) -> int:
    require_packages()
    machines.set_variables(args.machines, args.job)
    if args.machines:
        os.environ[environment.RANK] = "0"
    setup = None if args.ranks else environment.complete_setup(Backend.ANY, None)
    size, number = (
        args.ranks or (setup.size if setup else 1),
        setup.rank if setup and setup.size > 1 else 0,
    )
    if args.weights and len(args.weights) != size:
        raise UsageError(f"--weights needs a number for each of {size} rank(s)")
    key = os.environ.get(API_KEY, "").strip() or None
    if args.child:
        threading.Thread(target=_exit_with_parent, daemon=True).start()
    logging.basicConfig(format="%(levelname)s: %(message)s")
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(_listen(args, key)) if number == 0 else None
        stack.enter_context(kept_awake())
        if args.ranks:
            stack.enter_context(_local_job(args))
        # These take seconds, so the workers start first.
        import uvloop

        from nuvec.server.metrics import printable
        from nuvec.server.rank import Front, Rank, Settings

        if isinstance(setup, environment.DiscoverySetup) and size > 1:
            found = machines.wait(setup, machines.server_options())
            stack.enter_context(announced(["nuvec", "serve", args.model], os.environ))
            if found.rank == 0 and not listener:
                listener = stack.enter_context(_listen(args, key))
        settings = Settings(args.model, args.split, args.weights, args.float32, args.cache_tokens)
        rank = Rank(settings, args.cache)
        try:
            uvloop.run(
                rank.lead(Front(listener, args.host, key, args.cors or []))
                if listener
                else rank.work()
            )
        except ValueError as error:  # The model cannot be loaded. This may quote its files.
            raise UsageError("\n".join(map(printable, str(error).split("\n"))), 1) from None
    return 0


def _listen(args: argparse.Namespace, key: str | None) -> socket.socket:
    """Before the model is loaded, so that a port in use is found at once."""
    address = Address(args.host, args.port)
    if not (address.is_loopback or key or args.insecure):
        raise UsageError(
            f"anyone who can reach {args.host!r} could use the model. Set {API_KEY} to a secret "
            "that clients must send, or pass --insecure."
        )
    family = socket.AF_INET6 if ":" in args.host else socket.AF_INET
    try:
        return socket.create_server((args.host, args.port), family=family)
    except OSError as error:
        raise UsageError(f"cannot listen on {address}: {error.strerror}", 1) from None


@contextlib.contextmanager
def _local_job(args: argparse.Namespace) -> Iterator[None]:
    """Makes this process rank 0, so that it alone gets Ctrl-C and has the terminal."""
    # The ranks share this machine's cores.
    for name in ("OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"):
        os.environ.setdefault(name, str(max(1, (os.cpu_count() or 1) // args.ranks)))
    command = [sys.executable, "-P", "-m", "nuvec", "serve", "--child"]
    command += [f"--cache={args.cache}"] if args.cache else []
    with contextlib.ExitStack() as stack:
        own, *others = stack.enter_context(ring_environments(args.ranks))
        stack.enter_context(announced(["nuvec", "serve", args.model], own))
        os.environ.clear()
        os.environ.update(own)
        for variables in others:
            stack.enter_context(_worker([*command, "--", args.model], variables))
        yield


@contextlib.contextmanager
def _worker(command: list[str], variables: Mapping[str, str]) -> Iterator[None]:
    """It is started again whenever it fails, and ends with the block or with this process."""
    lifeline, held = os.pipe()
    ended = threading.Event()

    def keep_running() -> None:
        name, delay = f"rank {variables[environment.RANK]}", _RESTART_SECONDS
        while True:
            started = time.monotonic()
            with subprocess.Popen(command, env=variables, stdin=lifeline, process_group=0) as child:
                print(f"{name} is process {child.pid}", file=sys.stderr)
            if time.monotonic() - started > _MOST_RESTART_SECONDS:
                delay = _RESTART_SECONDS
            if child.returncode == 0 or ended.wait(delay):
                return
            delay = min(2 * delay, _MOST_RESTART_SECONDS)

    thread = threading.Thread(target=keep_running, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        os.close(held)
        thread.join(5)


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


def _weights(text: str) -> list[float]:
    with contextlib.suppress(ValueError):
        weights = [float(each) for each in text.split(",")]
        if all(0 < each < math.inf for each in weights):
            return weights
    raise argparse.ArgumentTypeError(f"expected numbers above 0, as in 2,1, not {text!r}")


def _port(text: str) -> int:
    if (port := whole_number(text)) > 65535:
        raise argparse.ArgumentTypeError(f"expected a port from 0 to 65535, not {text!r}")
    return port


def _origin(text: str) -> str:
    """As browsers write it."""
    origin = text.strip().removesuffix("/").lower()
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
        raise argparse.ArgumentTypeError(f"expected one like http://localhost:3000, not {text!r}")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)
