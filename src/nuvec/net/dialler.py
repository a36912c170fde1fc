"""Dialling one rank, and remembering why that has not worked."""

import dataclasses
from collections.abc import Callable, Sequence

import anyio

from nuvec.config import descriptors
from nuvec.config.addresses import Address
from nuvec.config.options import Options
from nuvec.errors import AuthenticationError, ConfigError
from nuvec.net import macos, shared_memory, sockets
from nuvec.net.farewell import JobEnded
from nuvec.net.handshaking import MLX_HINT, as_dialler
from nuvec.net.pending import PendingLink, connections_of
from nuvec.net.shared_memory import Memory
from nuvec.net.stream import Stream
from nuvec.wire import handshake
from nuvec.wire.handshake import Terms

_ANSWER_TIMEOUT = 5.0


class Dialler:
    """Dials `target` on behalf of the rank that `terms` describes."""

    def __init__(
        self,
        terms: Terms,
        options: Options,
        target: int,
        on_problem: Callable[[], None] = lambda: None,
        on_shortage: Callable[[OSError], None] = lambda error: None,
    ) -> None:
        """`on_problem` is called when `problem` changes, `on_shortage` when descriptors run out."""
        self._terms = dataclasses.replace(terms, target=target)
        self._options = options
        self._on_problem, self._on_shortage = on_problem, on_shortage
        self._attempts = 0
        self._last_error = ""
        self._accepted_at: Address | None = None
        self._answered = False
        self.was_busy = False  # whether the last dial was answered with "busy"

    @property
    def problem(self) -> str:
        """The last thing that went wrong, in sentences that make sense on any rank."""
        if self._accepted_at is None or self._answered:
            return self._last_error
        # An MLX rank accepts once and then stops listening, so the last error is only a refusal.
        mute = f"{self._accepted_at} accepted a connection, but never answered. {MLX_HINT}"
        return f"{self._last_error} {mute}{macos.airplay_advice(self._accepted_at.port)}".lstrip()

    async def dial(
        self, addresses: Sequence[Address], timeout: float = sockets.CONNECT_TIMEOUT
    ) -> PendingLink | None:
        """Try once, with one address per wire. None if trying again may help.

        Raises `AuthenticationError` or `ConfigError` where trying again would not help.
        """
        self._attempts += 1
        self.was_busy = False
        pending: PendingLink | None = None
        try:
            for wire, control in connections_of(self._terms):
                address = addresses[wire]
                terms = dataclasses.replace(
                    self._terms, wire=wire, control=control, attempt=self._attempts
                )
                stream, peer, memory = await self._open(address, terms, timeout)
                pending = pending or PendingLink(peer)
                pending.add(wire, control, stream, memory)
                if peer.instance != pending.peer.instance:
                    raise OSError("another process answered than on the first connection")
            finished, pending = pending, None
            self._report(address, "linked, but then the link broke or went quiet")
            return finished
        except OSError as error:
            self._report(address, sockets.explain(error))
            if descriptors.ran_out(error):
                self._on_shortage(error)
        except handshake.Busy as error:
            self._answered = self.was_busy = True
            self._report(address, f"it {error}")
        except handshake.Ended as ended:
            raise JobEnded(told_by=ended.rank) from None
        except handshake.HandshakeError as error:
            self._answered |= not isinstance(error, handshake.Foreign)
            raise self._fatal(address, error) from None
        finally:
            if pending is not None:
                pending.close()
        return None

    async def _open(
        self, address: Address, terms: Terms, timeout: float
    ) -> tuple[Stream, Terms, Memory | None]:
        if not self._last_error:
            self._report(address, "no answer")
        stream: Stream = await sockets.connect(address, self._options, timeout)
        try:
            self._accepted_at = address
            with anyio.move_on_after(_ANSWER_TIMEOUT):
                stream, agreement = await as_dialler(stream, terms, self._options, self._on_agreed)
                if not agreement.is_encrypted and shared_memory.is_tried(terms, agreement.peer):
                    return stream, agreement.peer, await shared_memory.as_dialler(stream)
                return stream, agreement.peer, None
            raise TimeoutError("no answer to the handshake")
        except BaseException:
            stream.close()
            raise

    def _on_agreed(self) -> None:
        self._answered = True

    def _report(self, address: Address, cause: str) -> None:
        rank, target = self._terms.rank, self._terms.target
        self._last_error = f"Rank {rank} last dialled rank {target} at {address}: {cause}."
        self._on_problem()

    def _fatal(self, address: Address, error: handshake.HandshakeError) -> Exception:
        rank, target = self._terms.rank, self._terms.target
        message = f"rank {rank} dialled rank {target} at {address}, and the process there {error}."
        if isinstance(error, handshake.Unproven):
            return AuthenticationError(message)
        if isinstance(error, handshake.Foreign):
            other = f"Otherwise another program has that port.{macos.airplay_advice(address.port)}"
            return ConfigError(f"{message} {MLX_HINT} {other}")
        return ConfigError(message)
