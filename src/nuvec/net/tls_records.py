"""The sending half of TLS 1.3's record layer (RFC 8446, sections 4.6.3, 5.2, 5.3 and 7).

One key may seal only so many records, and Python's `ssl` has no call to move to the next. So it
does the handshake and all the receiving, and the records that go out are sealed here.
"""

from collections.abc import Iterator

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM, ChaCha20Poly1305
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

_SUITES: dict[str, tuple[type[AESGCM] | type[ChaCha20Poly1305], int, hashes.HashAlgorithm]] = {
    "TLS_AES_128_GCM_SHA256": (AESGCM, 16, hashes.SHA256()),
    "TLS_AES_256_GCM_SHA384": (AESGCM, 32, hashes.SHA384()),
    "TLS_CHACHA20_POLY1305_SHA256": (ChaCha20Poly1305, 32, hashes.SHA256()),
}
_MAX_PLAINTEXT = 1 << 14
_NONCE_BYTES, _TAG_BYTES = 12, 16
_HANDSHAKE, _APPLICATION_DATA = b"\x16", b"\x17"
_RECORD = _APPLICATION_DATA + b"\x03\x03"  # how each starts, whatever it holds
_KEY_UPDATE = b"\x18\x00\x00\x01\x00"  # which does not ask the peer for one


class Sealer:
    """One direction of one session. If anything else sent under `secret`, nonces would repeat."""

    def __init__(self, suite: str, secret: bytes, records_per_key: int) -> None:
        self._cipher, self._key_bytes, self._hash = _SUITES[suite]
        self._records_per_key = records_per_key
        self._use(secret)

    def seal(self, data: memoryview) -> Iterator[bytes]:
        """The bytes to send for `data`."""
        for start in range(0, len(data), _MAX_PLAINTEXT):
            if self._count == self._records_per_key:
                yield from self._record(_KEY_UPDATE + _HANDSHAKE)
                self._use(self._expand(b"traffic upd", self._hash.digest_size))
            part = data[start : start + _MAX_PLAINTEXT]
            yield from self._record(b"".join((part, _APPLICATION_DATA)))

    def _record(self, content: bytes) -> tuple[bytes, bytes]:
        header = _RECORD + (len(content) + _TAG_BYTES).to_bytes(2)
        nonce = (self._iv ^ self._count).to_bytes(_NONCE_BYTES)
        self._count += 1
        return header, self._aead.encrypt(nonce, content, header)

    def _use(self, secret: bytes) -> None:
        self._secret, self._count = secret, 0
        self._aead = self._cipher(self._expand(b"key", self._key_bytes))
        self._iv = int.from_bytes(self._expand(b"iv", _NONCE_BYTES))

    def _expand(self, label: bytes, length: int) -> bytes:
        """HKDF-Expand-Label, with no context."""
        label = b"tls13 " + label
        info = length.to_bytes(2) + len(label).to_bytes(1) + label + b"\0"
        return HKDFExpand(self._hash, length, info).derive(self._secret)
