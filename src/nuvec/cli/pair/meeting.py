"""How the two ends of a pairing get the one connection that counts, among any others.

The command has no group, so its own loop takes the place of the service loop.
"""

import contextlib
import errno
import socket
from collections.abc import Iterator

import anyio
import anyio.lowlevel

from nuvec.cli.pair.codes import Code
from nuvec.cli.pair.exchange import Exchange
from nuvec.config.addresses import Address
from nuvec.config.options import Options
from nuvec.net import names, sockets
from nuvec.net.stream import Stream

ANSWER_SECONDS = 10.0  # for the other end's next message
SEARCH_SECONDS = 10.0
_SERVICE = "nuvec-pair"
_MAX_CONNECTIONS = 32
_PORT_TRIES = 50
_RETRY_PAUSE = 0.1
_BEYOND_LOOPBACK = Options(insecure=True)  # Here the code does the work of a key.


@contextlib.contextmanager
def listening() -> Iterator[tuple[Code, socket.socket]]:
    """A new code whose port is free, and a socket that listens there on every interface."""
    host = names.every_interface()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for tries_left in reversed(range(_PORT_TRIES)):
        code = Code.new()
        try:
            listener = sockets.bind((family, (host, code.port)), _BEYOND_LOOPBACK)
            break
        except OSError as error:
            if error.errno != errno.EADDRINUSE or not tries_left:
                raise
    with listener:
        yield code, listener


async def first_guess(listener: socket.socket, code: Code) -> tuple[Exchange, Address]:
    """Announce the label until a caller makes a guess. Nobody else then gets to make one."""
    from nuvec.net import mdns

    guesses: list[tuple[Exchange, Address]] = []
    callers: dict[Stream, None] = {}  # oldest first

    async def hear(stream: Stream, source: Address) -> None:
        with contextlib.suppress(OSError), anyio.move_on_after(ANSWER_SECONDS):
            exchange = Exchange(stream, code, is_dialler=False)
            await exchange.greet()
            await exchange.receive_guess()
            if not guesses and stream in callers:
                guesses.append((exchange, source))
                del callers[stream]
                tasks.cancel_scope.cancel()
                return
        drop(stream)

    def drop(stream: Stream) -> None:
        callers.pop(stream, None)
        stream.close()

    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(mdns.run, _SERVICE, lambda _: None, code.port, {"label": code.label})
            while True:
                try:
                    stream, source = await sockets.accept(listener)
                except OSError:  # short of descriptors or memory, until a caller is dropped
                    await anyio.sleep(_RETRY_PAUSE)
                    continue
                if len(callers) >= _MAX_CONNECTIONS:
                    drop(next(iter(callers)))
                callers[stream] = None
                tasks.start_soon(hear, stream, source)
                await anyio.lowlevel.checkpoint()
    finally:
        sockets.close_all([listener, *(stream.socket for stream in callers)])
    return guesses[0]


async def greeted(address: Address, code: Code) -> Exchange:
    """An exchange with whoever has the code's label there. Raises `OSError`."""
    stream = await sockets.connect(address, _BEYOND_LOOPBACK)
    try:
        with anyio.fail_after(ANSWER_SECONDS):
            exchange = Exchange(stream, code, is_dialler=True)
            await exchange.greet()
    except BaseException:
        stream.close()
        raise
    return exchange


async def find(code: Code) -> tuple[Exchange, Address]:
    """`greeted`, at the first address that announces the label and answers. Raises `OSError`."""
    from nuvec.net import mdns

    found: list[tuple[Exchange, Address]] = []
    dials: dict[Address, anyio.CancelScope] = {}  # oldest first
    why = "no machine announces it"

    def on_heard(heard: mdns.Announcement) -> None:
        address = Address(heard.address.host, code.port)
        if heard.fields.get("label") == code.label and address not in dials:
            if len(dials) >= _MAX_CONNECTIONS:
                dials.pop(next(iter(dials))).cancel()
            dials[address] = anyio.CancelScope()
            tasks.start_soon(dial, address, dials[address])

    async def dial(address: Address, scope: anyio.CancelScope) -> None:
        nonlocal why
        with scope:
            try:
                found.append((await greeted(address, code), address))
                tasks.cancel_scope.cancel()
            except OSError as error:
                why = f"{address} announces it, but: {sockets.explain(error)}"
                dials.pop(address, None)

    with anyio.move_on_after(SEARCH_SECONDS):
        async with anyio.create_task_group() as tasks:
            await mdns.run(_SERVICE, on_heard)
    for exchange, _ in found[1:]:
        exchange.close()
    if not found:
        raise OSError(why)
    return found[0]
