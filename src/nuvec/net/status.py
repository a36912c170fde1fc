"""Both ends of a status connection: a handshake, one byte that asks, and one frame that answers."""

import contextlib
import secrets
from collections.abc import Callable

import anyio
import msgspec

from nuvec.config.addresses import Address
from nuvec.config.options import Options
from nuvec.net import port_lookup, service, sockets
from nuvec.net.handshaking import as_dialler
from nuvec.net.network import Surveyor
from nuvec.net.pending import PendingLink
from nuvec.net.stream import Stream, receive_exactly
from nuvec.wire import handshake
from nuvec.wire.forming import LENGTH, frame
from nuvec.wire.handshake import ID_BYTES, Purpose, Terms, Verdict
from nuvec.wire.status import EVERYONE, MAX_SURVEY, Survey

MAX_CLIENTS = 16
_CLIENT_SECONDS = 5.0


class Responder:
    """A listener's `admit` and `take` for status connections. Owned by the service loop."""

    def __init__(self, survey: Surveyor) -> None:
        self._survey = survey
        self._clients = 0

    def admit(self, caller: Terms) -> Verdict:
        return Verdict.WELCOME if self._clients < MAX_CLIENTS else Verdict.BUSY

    def take(self, pending: PendingLink) -> None:
        self._clients += 1
        service.spawn(self._respond(pending))

    async def _respond(self, pending: PendingLink) -> None:
        try:
            with contextlib.suppress(OSError), anyio.move_on_after(_CLIENT_SECONDS):
                everyone = await receive_exactly(pending.control, 1) == EVERYONE
                await pending.control.send(frame(await self._survey(everyone)))
        finally:
            self._clients -= 1
            pending.close()


async def ask(
    address: Address, options: Options, question: Callable[[Terms], bytes], look_up: bool = False
) -> tuple[Terms, Survey | None]:
    """The terms and the answer of the rank there. Raises `OSError` or `HandshakeError`."""
    keyed, instance = options.key is not None, secrets.token_bytes(ID_BYTES)
    terms = Terms(
        Purpose.STATUS, 0, 1, 1, options.timeout, keyed, options.encrypt, instance, control=True
    )
    stream: Stream = await (port_lookup if look_up else sockets).connect(address, options)
    try:
        stream, agreement = await as_dialler(stream, terms, options)
        await stream.send(question(agreement.peer))
        (length,) = LENGTH.unpack(await receive_exactly(stream, LENGTH.size))
        if length > MAX_SURVEY:
            raise handshake.Foreign("sent a status over the size limit")
        body = await receive_exactly(stream, length)
        return agreement.peer, msgspec.msgpack.decode(body, type=Survey | None)
    except msgspec.DecodeError:
        raise handshake.Foreign("sent a malformed status") from None
    finally:
        stream.close()
