"""A rank's listening sockets: authenticates callers, and bounds what strangers can use up."""

import contextlib
import logging
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import anyio
import anyio.lowlevel
import msgspec
from anyio.abc import TaskGroup

from nuvec.config import descriptors
from nuvec.config.addresses import Address
from nuvec.config.options import Options, job_key, keeps_to_loopback
from nuvec.errors import ConfigError
from nuvec.net import names, service, shared_memory, sockets, tls
from nuvec.net.farewell import JobEnded
from nuvec.net.handshaking import MLX_HINT, shake_hands
from nuvec.net.mending import Mender
from nuvec.net.network import Surveyor, no_group
from nuvec.net.pending import PendingLink
from nuvec.net.shared_memory import Memory
from nuvec.net.status import Responder
from nuvec.net.stream import Stream
from nuvec.wire import handshake
from nuvec.wire.handshake import NO_JOB, Purpose, Terms, Verdict

MAX_HANDSHAKES = 32  # connections in mid-handshake; macOS gives a whole process 256 descriptors
HANDSHAKE_DEADLINE = 3.0
_LOG_INTERVAL = 10.0
_RETRY_PAUSE, _BIND_PAUSE = 0.05, 1.0
_TRIES_BEFORE_SHORTAGE = 4  # other threads may hold the last descriptors for a moment

logger = logging.getLogger("nuvec")


class Handlers(msgspec.Struct, frozen=True):
    """What a listener says of this rank in a handshake, and whom it asks and tells."""

    terms: Terms
    # Judges a connection whose dialler has proved itself and agrees on the terms.
    admit: Callable[[Terms], Verdict]
    # Takes over the connections of one dial, once they have all been admitted.
    take: Callable[[PendingLink], None]
    # An unexpected exception has closed the listener.
    on_error: Callable[[Exception], None]
    # A caller is kept waiting for lack of a descriptor. The listener goes on trying.
    on_shortage: Callable[[OSError], None] = lambda error: None


def status_handlers(terms: Terms, survey: Surveyor) -> Handlers:
    """For `also_serve`, on the rank that `terms` describes."""
    responder, terms = Responder(survey), replace(terms, purpose=Purpose.STATUS, wires=1)
    return Handlers(terms, responder.admit, responder.take, lambda error: None)


def resume_handlers(
    terms: Terms, mender_for: Callable[[int], Mender | None], on_error: Callable[[Exception], None]
) -> Handlers:
    """For `also_serve`, on the rank that `terms` describes. `mender_for` takes a peer."""

    def admit(caller: Terms) -> Verdict:
        mender = mender_for(caller.rank)
        is_welcome = mender and mender.admits(caller.instance, caller.wire)
        return Verdict.WELCOME if is_welcome else Verdict.BUSY

    def take(pending: PendingLink) -> None:
        mender, wire = mender_for(pending.peer.rank), pending.peer.wire
        if mender and (connections := pending.connections(wire)):
            mender.accept(wire, connections)
        else:
            pending.close()

    terms = replace(terms, purpose=Purpose.RESUME, job=NO_JOB, shared_memory=False)
    return Handlers(terms, admit, take, on_error)


def _place_of(caller: Terms) -> tuple[Purpose, int, int]:
    """What a dial shares with the one that it replaces. Each wire is resumed on its own."""
    return caller.purpose, caller.rank, caller.wire if caller.purpose is Purpose.RESUME else 0


class _Refusals:
    """Logs each kind of refusal at a bounded rate, and keeps the latest for a timeout's message."""

    def __init__(self) -> None:
        self.latest: dict[type[Exception], str] = {}
        self._quiet_until: dict[type[Exception], float] = {}
        self._unlogged: dict[type[Exception], int] = {}

    def add(self, kind: type[Exception], message: str) -> None:
        self.latest[kind] = message
        now = time.monotonic()
        if now < self._quiet_until.get(kind, now):
            self._unlogged[kind] = self._unlogged.get(kind, 0) + 1
            return
        self._quiet_until[kind] = now + _LOG_INTERVAL
        unlogged = self._unlogged.pop(kind, 0)
        level = logging.INFO if kind is handshake.Busy else logging.WARNING
        logger.log(level, "%s%s", message, f" ({unlogged} more like it)" if unlogged else "")


class Listener:
    """Owned by the service loop. It runs in a task of its own, since it outlives forming."""

    def __init__(
        self, handlers: Handlers, options: Options, bound: Sequence[socket.socket]
    ) -> None:
        """Takes over the `bound` sockets: `close` closes them, even if `open` was never called."""
        self._handlers = handlers
        self._options = options
        self._sockets = list(bound)
        self._certificate: tls.Certificate | None = None
        self._handshaking: dict[Stream, Address] = {}  # oldest first
        self._said_hello: set[Stream] = set()  # those whose hello was well-formed
        self._partial: dict[tuple[Purpose, int, int], PendingLink] = {}  # by `_place_of`
        self._others: dict[Purpose, Handlers] = {}
        self._lease: Lease | None = None
        self._status_while_forming = status_handlers(handlers.terms, no_group)
        self._refusals = _Refusals()
        self._only_here = ""  # for a rank that others may be dialling by its name, in vain
        self._scope = anyio.CancelScope()
        self.closed = False
        self.absent: list[Address] = []  # this rank's, which it binds once the machine has them

    async def open(self, addresses: Sequence[Address], peers: Sequence[Address] = ()) -> None:
        """Start accepting, on `addresses` unless sockets were given. Raises `ConfigError`."""
        if self._options.encrypt:  # If that fails, it does so before anyone dials.
            self._certify()
        if not self._sockets:
            rank = self._handlers.terms.rank
            self.absent = await sockets.listen_on_some(
                addresses, self._sockets, rank, self._options, peers
            )
            for address in addresses:
                if keeps_to_loopback(self._options) and not address.is_loopback:
                    self._only_here = (
                        f"Rank {rank} has no key, so it takes {address.host} for loopback, where "
                        "no other machine can reach it."
                    )
        for sock in self._sockets:
            sockets.adopt(sock, self._options)
        service.spawn(self._serve())

    def hand_over(self, handlers: Handlers) -> None:
        self._handlers = handlers
        self._others.pop(handlers.terms.purpose, None)
        self._drop_partial()

    def also_serve(self, handlers: Handlers) -> None:
        """Give callers with the purpose of these handlers to them."""
        self._others[handlers.terms.purpose] = handlers

    def close(self) -> None:
        self.closed = True
        self._scope.cancel()
        sockets.close_all(self._sockets)
        for stream in self._handshaking:
            stream.close()
        self._drop_partial()

    @property
    def endpoints(self) -> list[names.Endpoint]:
        return [(sock.family, sock.getsockname()) for sock in self._sockets]

    @property
    def is_handshaking(self) -> bool:
        """Whether callers that may yet be dropped are holding descriptors."""
        return bool(self._handshaking)

    @property
    def problem(self) -> str:
        """Whom this rank has turned away, in sentences that make sense on any rank."""
        latest = self._refusals.latest
        causes = [latest[k] for k in (handshake.Unproven, handshake.Disagreed) if k in latest]
        if causes:
            return " ".join(causes)
        if handshake.Foreign in latest:
            return f"{latest[handshake.Foreign]} {MLX_HINT}"
        for stream, source in self._handshaking.items():
            if stream not in self._said_hello:
                rank = self._handlers.terms.rank
                return f"A client at {source} dialled rank {rank}, but said nothing. {MLX_HINT}"
        return self._only_here

    async def _serve(self) -> None:
        try:
            with self._scope:
                async with anyio.create_task_group() as tasks:
                    for sock in self._sockets:
                        tasks.start_soon(self._accept, sock, tasks)
                    await self._bind_absent(tasks)
        except Exception as error:
            self.close()
            self._handlers.on_error(service.first_cause(error))

    async def _bind_absent(self, tasks: TaskGroup) -> None:
        while self.absent:
            await anyio.sleep(_BIND_PAUSE)
            count, rank = len(self._sockets), self._handlers.terms.rank
            for address in self.absent:
                with contextlib.suppress(ConfigError):
                    self._sockets += await sockets.listen(address, rank, self._options)
                    self.absent = [each for each in self.absent if each != address]
            for sock in self._sockets[count:]:
                tasks.start_soon(self._accept, sock, tasks)

    async def _accept(self, sock: socket.socket, tasks: TaskGroup) -> None:
        failures = 0  # in a row, with no caller to drop in order to free a descriptor
        while not self.closed:
            try:
                stream, source = await sockets.accept(sock)
            except OSError as error:
                failures = 0 if self.is_handshaking else failures + 1
                if failures >= _TRIES_BEFORE_SHORTAGE and descriptors.ran_out(error):
                    self._handlers.on_shortage(error)
                self._evict()
                await anyio.sleep(_RETRY_PAUSE)
                continue
            failures = 0
            if len(self._handshaking) >= MAX_HANDSHAKES:
                self._evict()
            self._handshaking[stream] = source
            tasks.start_soon(self._handshake, stream, source)
            await anyio.lowlevel.checkpoint()

    def _evict(self) -> None:
        if self._handshaking:
            # Clients that have sent nothing go first, so that a flood of them displaces no rank.
            # The newer half is spared, since a rank that has just connected has sent nothing yet.
            older = list(self._handshaking)[: MAX_HANDSHAKES // 2]
            oldest = min(older, key=lambda stream: stream in self._said_hello)
            del self._handshaking[oldest]
            oldest.close()

    async def _handshake(self, plain: Stream, source: Address) -> None:
        handlers, memory, kept = None, None, False

        def choose(caller: Terms | None) -> Handlers | None:
            nonlocal handlers
            return (handlers := self._handlers_for(caller))

        try:
            with anyio.fail_after(HANDSHAKE_DEADLINE):
                stream, caller = await self._authenticate(plain, choose)
                if handlers and stream is plain and shared_memory.is_tried(caller, handlers.terms):
                    memory = await shared_memory.as_listener(stream)
            is_current = handlers is self._handlers_for(caller) and not self.closed
            if handlers and is_current and plain in self._handshaking:
                kept = True
                self._collect(stream, memory, caller, handlers)
        except handshake.Ended as ended:
            if handlers:
                handlers.on_error(JobEnded(told_by=ended.rank))
        except handshake.HandshakeError as error:
            self._refuse(type(error), source, str(error))
        except OSError as error:
            if handlers and handlers.terms.purpose is Purpose.STATUS:
                pass  # `nuvec status` does not wait long for a rank that is busy.
            elif self._may_be_extra_link(handlers, error):
                pass  # A rank that closes drops the dials for those, even before their hello.
            elif plain not in self._said_hello:
                self._refuse(handshake.Foreign, source, "sent no handshake")
            else:
                self._refuse(OSError, source, "did not finish its handshake")
        finally:
            self._handshaking.pop(plain, None)
            self._said_hello.discard(plain)
            if not kept:
                plain.close()
                if memory:
                    memory.close()

    def _may_be_extra_link(self, handlers: Handlers | None, error: OSError) -> bool:
        if handlers is None and not isinstance(error, TimeoutError):
            listener = self._lease or self
            handlers = listener._others.get(Purpose.DIRECT, listener._handlers)
        return handlers is not None and handlers.terms.purpose in (Purpose.DIRECT, Purpose.RESUME)

    def _handlers_for(self, caller: Terms | None) -> Handlers | None:
        if caller is None:
            return self._handlers
        lease = self._lease if self._lease and not self._lease.closed else None
        if other := (lease or self)._others.get(caller.purpose):
            return other
        if caller.purpose is Purpose.STATUS:
            return self._status_while_forming
        if caller.purpose is Purpose.RESUME:
            return None
        if self._handlers.terms.purpose is not Purpose.MEMBERSHIP or caller.job == NO_JOB:
            return self._handlers
        return lease._handlers if lease and lease._handlers.terms.job == caller.job else None

    async def _authenticate(
        self, plain: Stream, choose: Callable[[Terms | None], Handlers | None]
    ) -> tuple[Stream, Terms]:
        key, leaves_machine = job_key(self._options), names.leaves_machine(plain.socket)
        script = handshake.answer(choose, key, self._certify, leaves_machine=leaves_machine)
        agreement = await shake_hands(plain, script, lambda: self._said_hello.add(plain))
        if not agreement.is_encrypted:
            return plain, agreement.peer
        assert self._certificate is not None
        return await tls.as_listener(plain, agreement, self._certificate), agreement.peer

    def _certify(self) -> bytes:
        """Only when it is needed, so that a job on one machine loads no cryptography."""
        self._certificate = self._certificate or tls.Certificate(self._options)
        return self._certificate.fingerprint

    def _refuse(self, kind: type[Exception], source: Address, reason: str) -> None:
        if not self.closed:
            rank = self._handlers.terms.rank
            self._refusals.add(kind, f"Rank {rank} dropped a client at {source} that {reason}.")

    def _collect(
        self, stream: Stream, memory: Memory | None, caller: Terms, handlers: Handlers
    ) -> None:
        place = _place_of(caller)
        pending = self._partial.pop(place, None)
        if pending is not None and (
            (pending.peer.instance, pending.peer.attempt) != (caller.instance, caller.attempt)
            or (caller.wire, caller.control) in pending.streams
        ):
            pending.close()
            pending = None
        pending = self._partial[place] = pending or PendingLink(caller.target, caller)
        try:
            pending.add(caller.wire, caller.control, stream, memory)
        except OSError:
            self._partial.pop(place).close()
            return
        if pending.complete(caller):
            handlers.take(self._partial.pop(place))

    def _drop_partial(self) -> None:
        while self._partial:
            self._partial.popitem()[1].close()


class Lease(Listener):
    """One group's use of the listener of a job that heals, which outlasts the job's groups.

    It gets the callers that name its group's id. Closing it leaves the ports open.
    """

    def __init__(self, handlers: Handlers, options: Options, lender: Listener) -> None:
        super().__init__(handlers, options, ())
        self._lender = lender

    async def open(self, addresses: Sequence[Address], peers: Sequence[Address] = ()) -> None:
        self._lender._lease = self
