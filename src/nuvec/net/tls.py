"""TLS 1.3 under a throw-away certificate, which the handshake's MAC vouches for.

The stream engine speaks it through `python_tls.py`, and the native one through `native_tls.py`.
"""

import datetime
import hmac
import secrets
from collections.abc import Awaitable, Callable
from functools import partial

from nuvec.config.options import Options
from nuvec.net import native_tls
from nuvec.net.stream import Stream, receive_exactly
from nuvec.wire.handshake import Agreement, Unproven


class Certificate:
    """A listener's certificate. Its private key is never on disk in the clear."""

    def __init__(self, options: Options) -> None:
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization
        from cryptography.hazmat.primitives.asymmetric import ec

        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "nuvec")])
        now = datetime.datetime.now(datetime.UTC)  # nobody checks the dates
        certificate = x509.CertificateBuilder(
            name, name, key.public_key(), x509.random_serial_number(), now, now
        ).sign(key, hashes.SHA256())
        self.fingerprint: bytes = certificate.fingerprint(hashes.SHA256())

        der, pem = serialization.Encoding.DER, serialization.Encoding.PEM
        pkcs8 = serialization.PrivateFormat.PKCS8
        self.accept: Callable[[Stream], Awaitable[Stream]]
        if native_tls.is_used(options):
            secret = key.private_bytes(der, pkcs8, serialization.NoEncryption())
            self.accept = partial(
                native_tls.accept, identity=(certificate.public_bytes(der), secret)
            )
        else:
            from nuvec.net import python_tls

            password = secrets.token_hex(32).encode()
            secret = key.private_bytes(pem, pkcs8, serialization.BestAvailableEncryption(password))
            context = python_tls.listening_context(certificate.public_bytes(pem) + secret, password)
            self.accept = partial(python_tls.accept, context=context)


async def as_dialler(plain: Stream, agreement: Agreement, options: Options) -> Stream:
    """Raises `Unproven` if the certificate is not the one that the listener vouched for."""
    stream, fingerprint = await _connect(plain, options)
    if not hmac.compare_digest(fingerprint, agreement.fingerprint):
        raise Unproven(
            "showed a TLS certificate that the key does not vouch for. "
            "Something between the ranks is intercepting the connection"
        )
    await stream.send(agreement.tls_proof)
    return stream


async def as_listener(plain: Stream, agreement: Agreement, certificate: Certificate) -> Stream:
    """Raises `Unproven` if someone took the connection over after the plaintext handshake."""
    stream = await certificate.accept(plain)
    proof = await receive_exactly(stream, len(agreement.tls_proof))
    if not hmac.compare_digest(proof, agreement.tls_proof):
        raise Unproven("could not prove inside TLS that it has the key")
    return stream


async def _connect(plain: Stream, options: Options) -> tuple[Stream, bytes]:
    """The dialler's end of TLS's handshake, and the fingerprint of the certificate that it saw."""
    if native_tls.is_used(options):
        return await native_tls.connect(plain)
    from nuvec.net import python_tls

    return await python_tls.connect(plain)
