"""The stream engine's TLS sessions, through Python's `ssl` and `tls_records.py`."""

import contextlib
import hashlib
import io
import os
import re
import ssl
import tempfile
from collections.abc import Iterator, Sequence

from nuvec.errors import ConfigError
from nuvec.net import native_tls
from nuvec.net.stream import Bytes, Stream
from nuvec.net.tls_records import Sealer

_CHUNK = 256 << 10  # bounds the ciphertext held in memory, and the time that the loop is held
_READ_AHEAD = 64 << 10
_RECORD = 16 << 10  # a shorter one ends what its sender had


def listening_context(pem: bytes, password: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.num_tickets = 0
    try:
        with tempfile.NamedTemporaryFile() as file:  # the ssl module loads only from files
            file.write(pem)
            file.flush()
            context.load_cert_chain(file.name, password=password)
    except OSError as error:
        raise ConfigError(
            f"nuvec could not load its TLS certificate through a temporary file: {error}. "
            "Set TMPDIR to a folder that this process can write to."
        ) from None
    return context


class EncryptedStream(Stream):
    """A connection inside TLS. A cancelled send leaves it broken."""

    _sealer: Sealer

    def __init__(self, plain: Stream, context: ssl.SSLContext, *, server_side: bool) -> None:
        self.socket, self._plain = plain.socket, plain
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._space = memoryview(bytearray(_READ_AHEAD))
        self._sealed, self._uncounted = memoryview(b""), 0  # what is unsent, and its plain length
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side)

    async def shake_hands(self) -> bytes:
        """Returns the fingerprint of the peer's certificate."""
        log, is_done = io.StringIO(), False
        while not is_done:
            with _logging_keys(self._tls.context, log), contextlib.suppress(ssl.SSLWantReadError):
                self._tls.do_handshake()
                is_done = True
            # Nothing that `ssl` writes later is sent, since it would use the sealer's nonces.
            await self._plain.send(self._outgoing.read())
            if not is_done and not await self._read_more():
                raise ConnectionResetError("the TLS connection broke")
        label = f"{'SERVER' if self._tls.server_side else 'CLIENT'}_TRAFFIC_SECRET_0"
        secret, suite = re.search(rf"{label} \w+ (\w+)", log.getvalue()), self._tls.cipher()
        if not (secret and suite):
            raise OSError(f"this Python's {ssl.OPENSSL_VERSION} does not tell a session's keys")
        self._sealer = Sealer(suite[0], bytes.fromhex(secret[1]), native_tls.RECORDS_PER_KEY)
        return hashlib.sha256(self._tls.getpeercert(binary_form=True) or b"").digest()

    def _receive_into(self, buffer: memoryview) -> int:
        buffer, filled = buffer[:_CHUNK], 0
        while filled < len(buffer):  # A record at a time would cost the caller too many turns.
            try:
                data = self._tls.read(min(len(buffer) - filled, _RECORD))
            except ssl.SSLWantReadError:
                try:
                    count = self.socket.recv_into(self._space)
                except OSError:
                    if filled:  # If the connection is broken, the next read finds its end.
                        break
                    raise
                # No close_notify is needed: a rank that leaves says so on its control connections.
                if not self._incoming.write(self._space[:count]):
                    break
            else:
                if not data:
                    break
                buffer[filled : filled + len(data)] = data
                filled += len(data)
                if len(data) < _RECORD and not self._incoming.pending:
                    break
        return filled

    def _send(self, parts: Sequence[Bytes]) -> int:
        if not self._uncounted:
            data = bytearray()
            for part in parts:
                data += memoryview(part)[: _CHUNK - len(data)]
            self._sealed = memoryview(b"".join(self._sealer.seal(memoryview(data))))
            self._uncounted = len(data)
        while self._sealed:
            self._sealed = self._sealed[self.socket.send(self._sealed) :]
        count = min(self._uncounted, sum(map(len, parts)))
        self._uncounted -= count
        return count

    async def _read_more(self) -> int:
        return self._incoming.write(self._space[: await self._plain.receive_into(self._space)])


async def accept(plain: Stream, context: ssl.SSLContext) -> Stream:
    stream = EncryptedStream(plain, context, server_side=True)
    await stream.shake_hands()
    return stream


async def connect(plain: Stream) -> tuple[Stream, bytes]:
    """Also gives the fingerprint of the peer's certificate, which nothing has checked yet."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE  # the caller checks the fingerprint instead
    stream = EncryptedStream(plain, context, server_side=False)
    return stream, await stream.shake_hands()


@contextlib.contextmanager
def _logging_keys(context: ssl.SSLContext, log: io.StringIO) -> Iterator[None]:
    """`ssl` tells a session's secrets only to a file. A pipe keeps them off the disk.

    Sessions share a listener's context, so the block must not wait.
    """
    reader, writer = os.pipe()
    try:
        os.set_blocking(reader, False)
        context.keylog_filename = f"/dev/fd/{writer}"
        yield
        with contextlib.suppress(BlockingIOError):
            log.write(os.read(reader, _READ_AHEAD).decode())
    finally:
        context.keylog_filename = None  # type: ignore[assignment]
        os.close(reader)
        os.close(writer)
