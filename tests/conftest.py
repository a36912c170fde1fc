import asyncio
import contextlib
import gc
import os
import signal
import socket
from pathlib import Path

import pytest
import uvloop

from nuvec.net import names
from tests.support.clusters import ENGINES, TRANSPORTS
from tests.support.forming import Ports
from tests.support.homes import home_without_key


def pytest_addoption(parser):
    parser.addoption(
        "--seeds",
        type=lambda text: range(*map(int, text.split(":"))),
        metavar="[FIRST:]END",
        help="of the programs in tests/differential",
    )
    parser.addoption(
        "--device", choices=["cuda", "mps", "cupy"], help="for tests/system/gpu, not a stand-in"
    )


def pytest_configure(config):
    stack = contextlib.ExitStack()
    stack.enter_context(home_without_key())
    config.add_cleanup(stack.close)
    # Otherwise each of the tests' processes spends 0.1 s on OpenBLAS's idle threads.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    # A full collection walks through thousands of tests, so make fewer than by default.
    gc.set_threshold(*gc.get_threshold()[:2], 50)
    # Under nohup or `&` these are ignored, which the tests' processes would inherit.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_asyncio_loop_factories(config, item):
    """Tests marked `every_loop` run on both loops; the rest on plain asyncio."""
    factories = {"asyncio": asyncio.new_event_loop}
    if item.get_closest_marker("every_loop"):
        factories["uvloop"] = uvloop.new_event_loop
    return factories


@pytest.fixture(autouse=True)
def only_loopback(request):
    """Outside tests/system, which has namespaces, nothing may be open to the network."""

    def listen(sock, *backlog):
        name = sock.getsockname()
        assert not isinstance(name, tuple) or names.is_loopback(name[0]), f"listening on {name}"
        real(sock, *backlog)

    real = socket.socket.listen
    with pytest.MonkeyPatch.context() as patch:
        if Path(__file__).with_name("system") not in request.path.parents:
            patch.setattr(socket.socket, "listen", listen)
        yield


@pytest.fixture(params=TRANSPORTS, ids=str)
def transport(request):
    return request.param


@pytest.fixture(params=ENGINES, ids=str)
def tcp(request):
    """Each engine over plain TCP."""
    return request.param


@pytest.fixture
def ports():
    reserved = Ports()
    yield reserved
    reserved.close()
