"""Running a handshake on a stream, and the advice that diallers and listeners both give."""

from collections.abc import Callable

import anyio

from nuvec.config.options import Options, job_key
from nuvec.net import names, tls
from nuvec.net.stream import Stream, receive_exactly
from nuvec.wire.handshake import (
    Agreement,
    NoCommonVersion,
    Script,
    Terms,
    dial,
    refuses_the_version,
)

# Only a dialler believes that the versions differ, since a listener's caller may be a stranger.
# So each end of a ring stays long enough for the other's next dial, at most 0.25 s away, to come.
_BEFORE_REFUSING = 0.35
_AFTER_BEING_REFUSED = 0.8

MLX_HINT = (
    'If that is a plain MLX rank, give the nuvec ranks wire="mlx" (NUVEC_DISTRIBUTED_WIRE=mlx).'
)


async def as_dialler(
    plain: Stream, terms: Terms, options: Options, on_agreed: Callable[[], None] = lambda: None
) -> tuple[Stream, Agreement]:
    """The connection, inside TLS if either end insists. Raises `HandshakeError` or `OSError`."""
    terms = terms.on_connection(names.leaves_machine(plain.socket))
    agreement = await shake_hands(plain, dial(terms, job_key(options)))
    on_agreed()
    if agreement.is_encrypted:
        return await tls.as_dialler(plain, agreement, options), agreement
    return plain, agreement


async def shake_hands(
    stream: Stream, script: Script, on_send: Callable[[], None] = lambda: None
) -> Agreement:
    """Raises `HandshakeError` or `OSError`."""
    try:
        step = next(script)
        while True:
            if isinstance(step, int):
                step = script.send(await receive_exactly(stream, step))
            else:
                on_send()
                if refuses_the_version(step):
                    await anyio.sleep(_BEFORE_REFUSING)
                await stream.send(step)
                step = next(script)
    except StopIteration as finished:
        agreement: Agreement = finished.value
        return agreement
    except NoCommonVersion:
        await anyio.sleep(_AFTER_BEING_REFUSED)
        raise
