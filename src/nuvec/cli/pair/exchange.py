"""What the two ends of a pairing send each other. Every message has a fixed size.

    dialler                          listener, which has the key
    greeting, SPAKE2's A     --->
                             <---    greeting, SPAKE2's B
    sealed: its name         --->                                 this is the one guess
                             <---    sealed: its name, the key    or it hangs up
    sealed: an `Outcome`     --->

The greetings say nothing about the secret, so any number of them may be swapped. Each end then
goes on with one connection only, which leaves an impostor of the other end a single guess.
"""

import enum

from nuvec.cli.pair.codes import Code
from nuvec.net import interfaces
from nuvec.net.stream import Stream, receive_exactly

MAX_KEY_BYTES = 1024
_NAME_BYTES = 64
_PROTOCOL = b"nuvec-pair 1 "
_SPAKE_BYTES, _TAG_BYTES, _NONCE_BYTES = 33, 16, 12


class Outcome(enum.IntEnum):
    """What the dialler did with the key."""

    WRITTEN = 0
    HAD_IT = 1
    KEPT_ANOTHER = 2
    NOT_WRITTEN = 3


class NotAuthenticError(OSError):
    """The other end has another code, or the bytes were altered on the way."""


class Exchange:
    """One end of one connection. Its calls raise `OSError`."""

    def __init__(self, stream: Stream, code: Code, *, is_dialler: bool) -> None:
        import spake2

        self._stream, self._is_dialler = stream, is_dialler
        self._greeting = _PROTOCOL + code.label.encode()
        side = spake2.SPAKE2_A if is_dialler else spake2.SPAKE2_B
        self._spake = side(code.letters.encode(), idA=self._greeting, idB=self._greeting)
        self._theirs = self._guess = b""
        self._count = 0  # of sealed messages, both ways. It is the next one's nonce.

    def close(self) -> None:
        self._stream.close()

    async def greet(self) -> None:
        if self._is_dialler:
            await self._stream.send(self._greeting + self._spake.start())
        if await receive_exactly(self._stream, len(self._greeting)) != self._greeting:
            raise OSError("something else answers there")
        self._theirs = await receive_exactly(self._stream, _SPAKE_BYTES)
        if not self._is_dialler:
            await self._stream.send(self._greeting + self._spake.start())

    # The dialler's calls, in order.

    async def fetch_key(self) -> tuple[str, str]:
        """The listener's name, and its key."""
        self._agree()
        await self._send(_own_name())
        plain = await self._receive(_NAME_BYTES + MAX_KEY_BYTES)
        return _shown(plain[:_NAME_BYTES]), plain[_NAME_BYTES:].decode(errors="replace").strip()

    async def send_outcome(self, outcome: Outcome) -> None:
        await self._send(bytes([outcome]))

    # The listener's calls, in order.

    async def receive_guess(self) -> None:
        self._guess = await receive_exactly(self._stream, _NAME_BYTES + _TAG_BYTES)

    def judge_guess(self) -> str:
        """The dialler's name, if it has the code."""
        # No sooner than this: the time that it takes shows whether the guess was right.
        self._agree()
        return _shown(self._open(self._guess))

    async def send_key(self, key: str) -> Outcome:
        await self._send(_own_name() + key.encode().ljust(MAX_KEY_BYTES))
        (number,) = await self._receive(1)
        return Outcome(min(number, Outcome.NOT_WRITTEN))

    def _agree(self) -> None:
        from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
        from spake2 import SPAKEError
        from spake2.ed25519_basic import NotOnCurve

        try:
            self._cipher = ChaCha20Poly1305(self._spake.finish(self._theirs))
        except (SPAKEError, NotOnCurve, ValueError):
            raise NotAuthenticError from None

    def _next_nonce(self) -> bytes:
        self._count += 1
        return self._count.to_bytes(_NONCE_BYTES)

    async def _send(self, plain: bytes) -> None:
        await self._stream.send(self._cipher.encrypt(self._next_nonce(), plain, None))

    async def _receive(self, size: int) -> bytes:
        return self._open(await receive_exactly(self._stream, size + _TAG_BYTES))

    def _open(self, sealed: bytes) -> bytes:
        from cryptography.exceptions import InvalidTag

        try:
            return self._cipher.decrypt(self._next_nonce(), sealed, None)
        except InvalidTag:
            raise NotAuthenticError from None


def _own_name() -> bytes:
    return interfaces.machine_name().encode()[:_NAME_BYTES].ljust(_NAME_BYTES)


def _shown(name: bytes) -> str:
    return interfaces.plain(name.decode(errors="ignore").strip())
