"""Dialling one rank, and remembering why that has not worked."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence

import anyio

from nuvec.config import descriptors
from nuvec.config.addresses import Address
from nuvec.config.options import Options
from nuvec.errors import AuthenticationError, ConfigError, NuvecError
from nuvec.net import macos, shared_memory, sockets
from nuvec.net.farewell import JobEnded
from nuvec.net.handshaking import MLX_HINT, as_dialler
from nuvec.net.mending import Connections
from nuvec.net.pending import PendingLink, has_data
from nuvec.net.shared_memory import Memory
from nuvec.net.stream import Stream
from nuvec.wire import handshake
from nuvec.wire.handshake import NO_JOB, Purpose, Terms

_ANSWER_TIMEOUT = 5.0
_STRAGGLER_SECONDS = 0.2  # a wire that takes longer than the others is added after forming
_KNOCK_SECONDS = 2.5  # a listener ends a silent connection after 3 s, and logs that
_RESUME_TIMEOUT = 1.0  # to connect; the kernel would send its next SYN no sooner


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
        self._handshakes = 0  # that are under way
        self._last_error = ""
        self._accepted_at: Address | None = None
        self._answered = False
        self._on_connect: Callable[[], None] = lambda: None
        self.was_busy = False  # whether the last dial was answered with "busy"
        self.was_refused = False  # whether its last error was that nothing listens there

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
        """Try once, with one address per wire, and keep those that answer.

        None if trying again may help. Raises `AuthenticationError` or `ConfigError` if it cannot.
        """
        return await self._dial(addresses, range(len(addresses)), timeout)

    async def _dial(
        self, addresses: Sequence[Address], wires: Sequence[int], timeout: float
    ) -> PendingLink | None:
        self._attempts += 1
        self.was_busy = False
        terms = dataclasses.replace(self._terms, wires=len(addresses), attempt=self._attempts)
        pending = PendingLink(terms.rank, terms)
        try:
            await self._open_controls(pending, addresses, wires, terms, timeout)
            answered = sorted(pending.paths)
            terms = dataclasses.replace(terms, answered=sum(1 << wire for wire in answered))
            for wire in answered if has_data(terms) and not self.was_busy else ():
                data = dataclasses.replace(terms, wire=wire)
                if not await self._add(pending, addresses[wire], data, timeout):
                    break
            if self.was_busy or not pending.complete(terms):
                pending.close()
                return None
        except BaseException:
            pending.close()
            raise
        pending.routes = [
            WireRoute(self._terms, self._options, pending.peer.instance, addresses, wire)
            for wire in range(len(addresses))
        ]
        self._report(addresses[answered[-1]], "linked, but then the link broke or went quiet")
        return pending

    async def _open_controls(
        self,
        pending: PendingLink,
        addresses: Sequence[Address],
        wires: Sequence[int],
        terms: Terms,
        timeout: float,
    ) -> None:
        """On all wires at once. Once one has an outcome, the rest get only a little longer."""
        started, refusals, failed = anyio.current_time(), list[Exception](), list[int]()

        def on_connect() -> None:
            if not pending.streams:
                tasks.cancel_scope.deadline = math.inf

        async def open_one(wire: int) -> None:
            control = dataclasses.replace(terms, wire=wire, control=True)
            try:
                if not await self._add(pending, addresses[wire], control, timeout, on_connect):
                    failed.append(wire)
            except Exception as error:
                refusals.append(error)
            now = anyio.current_time()
            if pending.streams or not self._handshakes:
                deadline = now + _STRAGGLER_SECONDS + (now - started)
                tasks.cancel_scope.deadline = min(tasks.cancel_scope.deadline, deadline)

        async with anyio.create_task_group() as tasks:
            for wire in wires:
                tasks.start_soon(open_one, wire)
        if pending.streams and not self.was_busy:  # The peer may have started in between.
            async with anyio.create_task_group() as tasks:
                tasks.cancel_scope.deadline = (
                    2 * anyio.current_time() - started + _STRAGGLER_SECONDS
                )
                for wire in {*failed} - {wire for wire, _ in pending.streams}:
                    tasks.start_soon(open_one, wire)
        # An address that is not on the way to a far rank may well be some other job's.
        if refusals and (terms.purpose is not Purpose.DIRECT or len(refusals) >= len(wires)):
            raise refusals[0]

    async def _add(
        self,
        pending: PendingLink,
        address: Address,
        terms: Terms,
        timeout: float,
        on_connect: Callable[[], None] = lambda: None,
    ) -> bool:
        """Make one connection. Returns whether it could."""
        try:
            stream, peer, memory = await self._open(address, terms, timeout, on_connect)
            if not pending.streams:
                pending.peer = peer
            pending.add(terms.wire, terms.control, stream, memory)
            if peer.instance != pending.peer.instance:
                self.was_busy = True
                raise OSError("another process answered than on the first connection")
            self._on_answer(peer)
            return True
        except OSError as error:
            self.was_refused = isinstance(error, ConnectionRefusedError)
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
        return False

    def _on_answer(self, peer: Terms) -> None:
        """The peer has proved itself."""

    async def _open(
        self, address: Address, terms: Terms, timeout: float, on_connect: Callable[[], None]
    ) -> tuple[Stream, Terms, Memory | None]:
        if not self._last_error:
            self._report(address, "no answer")
        stream: Stream = await sockets.connect(address, self._options, timeout)
        self._handshakes += 1
        try:
            on_connect()
            self._on_connect()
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
        finally:
            self._handshakes -= 1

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


class WireRoute(Dialler):
    """A `mending.Route`: dials one wire of a link again."""

    def __init__(
        self,
        terms: Terms,
        options: Options,
        instance: bytes,
        addresses: Sequence[Address],
        wire: int,
    ) -> None:
        """`terms` are those that formed the link, and `instance` is the peer's."""
        terms = dataclasses.replace(terms, purpose=Purpose.RESUME, job=NO_JOB, shared_memory=False)
        super().__init__(terms, options, terms.target)
        self._instance, self._addresses, self.number = instance, addresses, wire

    async def resume(self, on_connect: Callable[[], None]) -> Connections | None:
        self.was_refused, self._on_connect = False, on_connect
        with contextlib.suppress(NuvecError, JobEnded):  # Some other process has the port by now.
            if pending := await self._dial(self._addresses, [self.number], _RESUME_TIMEOUT):
                return pending.connections(self.number)
        return None

    async def knock(self, on_connect: Callable[[], None]) -> None:
        self.was_refused = False
        try:
            address = self._addresses[self.number]
            stream = await sockets.connect(address, self._options, _RESUME_TIMEOUT)
            with contextlib.closing(stream), anyio.move_on_after(_KNOCK_SECONDS):
                on_connect()
                await stream.receive_into(memoryview(bytearray(1)))
        except (OSError, ConfigError) as error:
            self.was_refused = isinstance(error, ConnectionRefusedError)

    def _on_answer(self, peer: Terms) -> None:
        if peer.instance != self._instance:
            raise handshake.Disagreed("is not the one that the link was formed with")
