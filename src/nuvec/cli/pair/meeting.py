"""How the two ends of a pairing get the one connection that counts, among any others."""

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
_MAX_CALLERS = 32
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
    """The first caller to make a guess, not yet judged. Nobody else gets to make one."""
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
            while True:
                try:
                    stream, source = await sockets.accept(listener)
                except OSError:  # short of descriptors or memory, until a caller is dropped
                    await anyio.sleep(_RETRY_PAUSE)
                    continue
                if len(callers) >= _MAX_CALLERS:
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
