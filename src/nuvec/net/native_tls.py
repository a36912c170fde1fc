"""TLS sessions that the native engine can take over, and finding the OpenSSL for them."""

import _ssl
import functools
import os
import ssl
import sys
from collections.abc import Sequence

from nuvec.config.options import ENCRYPT, OPENSSL, Options
from nuvec.errors import ConfigError
from nuvec.net.stream import Bytes, Loan, Stream, wait_readable, wait_writable

try:
    from nuvec import _native
except ImportError:
    _IS_BUILT = False
else:
    _IS_BUILT = True

# RFC 8446, section 5.5, allows AES-GCM 2**24.5 full records under one key.
RECORDS_PER_KEY = 1 << 23

_WANTS_READ = 1  # of nv_tls_step in src/native/transport/tls.h

# For a Python that hides its own, as uv's do. On macOS only by full path: a bare name could find
# the system's libcrypto, which aborts the process that loads it.
_INSTALLED = (
    [f"{prefix}/opt/openssl@3/lib/libssl.3.dylib" for prefix in ("/opt/homebrew", "/usr/local")]
    if sys.platform == "darwin"
    else ["libssl.so.3"]
)


@functools.cache
def problem() -> str | None:
    """Why the native engine cannot encrypt in this process, if it cannot."""
    if not _IS_BUILT:
        return "the C extension is not built"
    if OPENSSL in os.environ:
        named = os.path.expanduser(os.environ[OPENSSL].strip())
        why = _load_named(named) if named else "it is set but empty"
        return why and f"the C extension cannot use {named!r}, which {OPENSSL} names ({why})"
    path = getattr(_ssl, "__file__", "")  # it has none if it is built into Python
    why = _native.load_openssl(os.fsencode(path), ssl.OPENSSL_VERSION)
    if not why or any(not _native.load_openssl(name.encode(), None) for name in _INSTALLED):
        return None
    return (
        f"the C extension can use neither this Python's {ssl.OPENSSL_VERSION} ({why}) nor "
        f"{' nor '.join(_INSTALLED)}"
    )


def _load_named(path: str) -> str | None:
    is_the_systems = not os.path.isabs(path) or os.path.realpath(path).startswith("/usr/lib/")
    if sys.platform == "darwin" and is_the_systems:
        return "it must be the full path of a library that is not macOS's own"
    return _native.load_openssl(os.fsencode(path), None)


WAYS_OUT = (
    f"Install OpenSSL 3, and if it is not found, set {OPENSSL} to the path of its libssl. Or, on a "
    f"network that you trust, set {ENCRYPT}=0 or pass encrypt=False on every rank."
)


def refusal(what: str) -> ConfigError:
    """For `what`, which needs the native engine, where there is a `problem`."""
    return ConfigError(f"{what} cannot encrypt here, because {problem()}. {WAYS_OUT}")


def is_used(options: Options) -> bool:
    """Whether a rank's encrypted connections are of this kind, as the native engine needs."""
    return options.engine != "stream" and problem() is None


class NativeTlsStream(Stream):
    """A connection inside TLS. A cancelled send leaves it broken."""

    def __init__(self, plain: Stream, *identity: bytes) -> None:
        """A listener's `identity` is its certificate and its private key, in DER."""
        self.socket = plain.socket
        self._session = _native.TlsSession(RECORDS_PER_KEY, *identity)

    async def shake_hands(self) -> bytes:
        """Returns the fingerprint of the peer's certificate, if it showed one."""
        while step := self._session.handshake(self.socket.fileno()):
            await (wait_readable if step == _WANTS_READ else wait_writable)(self.socket)
        return self._session.fingerprint()

    def lend(self) -> Loan:
        return self.socket.fileno(), self._session

    def _send(self, parts: Sequence[Bytes]) -> int:
        return self._session.send(self.socket.fileno(), parts[0]) if parts else 0

    def _receive_into(self, buffer: memoryview) -> int:
        return self._session.receive_into(self.socket.fileno(), buffer)


async def accept(plain: Stream, identity: tuple[bytes, bytes]) -> Stream:
    stream = NativeTlsStream(plain, *identity)
    await stream.shake_hands()
    return stream


async def connect(plain: Stream) -> tuple[Stream, bytes]:
    """Also gives the fingerprint of the peer's certificate, which nothing has checked yet."""
    stream = NativeTlsStream(plain)
    return stream, await stream.shake_hands()
