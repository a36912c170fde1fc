"""One rank's protocol and engine, shared by a group and those that are split from it."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

from nuvec.config.options import Backend, Options
from nuvec.engines.base import Engine
from nuvec.net.network import Link
from nuvec.protocol.calls.requests import Block, Tag
from nuvec.protocol.communicator import Communicator
from nuvec.protocol.failure import causes
from nuvec.protocol.rank import Rank
from nuvec.runtime.driver import Driver
from nuvec.runtime.exiting import is_crashing
from nuvec.runtime.healing import Healing
from nuvec.runtime.host import Host
from nuvec.runtime.operations import Transfer
from nuvec.runtime.strands import Strand
from nuvec.runtime.waiting import collector
from nuvec.runtime.waiting.waiters import Waker
from nuvec.wire.notices import Cause

T = TypeVar("T")

# How much longer closing goes on once it is told to hurry.
_HURRY_SECONDS = 0.25


class Session:
    """Its lock owns the protocol and the driver, and is taken before the engine's own.

    Only this class and `Queue` take it, and it is never held across a wait.
    """

    def __init__(
        self,
        rank: Rank,
        engine: Engine,
        host: Host,
        options: Options,
        backend: Backend,
        peers: Sequence[int] = (),
    ) -> None:
        """`peers` has the rank at the far end of each of the engine's links."""
        self.rank, self.engine, self.host = rank, engine, host
        self.options, self.backend = options, backend
        self.forked = False
        self.healing: Healing | None = None  # with `min_size`
        # JACCL's first links are its cables. Any that come later are TCP.
        self.cabled = frozenset(rank.outbox.linked if backend is Backend.JACCL else ())
        self.sharing: set[int] = set()  # the peers whose links use shared memory
        self.driver = Driver(rank, engine, host, self.locked)
        self.lock = threading.RLock()
        self.peers = peers
        self._actions = rank.outbox.actions
        self._now = host.now
        rank.give_up_at = host.patience

    def locked(self, work: Callable[..., object], *arguments: object) -> None:
        """Run some work for one of nuvec's own threads, which has nobody to raise to."""
        with self.lock:
            try:
                work(*arguments)
                self.driver.perform()
            except Exception as error:
                self.crash(error)

    def start(self) -> None:
        """On the service loop, once the first links are attached."""
        self.engine.run(partial(self.locked, self.driver.take_events))
        self.locked(self.driver.tick)

    def on_link(self, link: Link) -> None:
        with self.lock:
            if self.rank.takes_links:
                self.engine.attach(link.peer, link, founding=False)
                if link.memory:
                    self.sharing.add(link.peer)
                self.do(self.rank.on_link, link.peer)

    def crash(self, error: BaseException) -> None:
        with self.lock:
            was_stopped = self.rank.root.life.stopped
            try:
                self.driver.crash(error)
            finally:
                if was_stopped:  # Not even winding down works.
                    self.halt(was_stopped)
                else:  # The timer may have been lost with the work.
                    self.host.set_timer(self._now(), partial(self.locked, self.driver.tick))

    # What calls need besides their `Queue`

    def add_strand(self, communicator: Communicator, strand: Strand) -> None:
        self.do(self.driver.strands.add, communicator, strand)

    def enter(self, communicator: Communicator, tag: Tag) -> Block:
        with self.lock:
            self.catch_up()
            return self.do(communicator.enter, tag)

    def exit(self, communicator: Communicator, tag: Tag, block: Block, error: str | None) -> None:
        if not collector.postpones(self.exit, communicator, tag, block, error):
            self.do(communicator.exit, tag, block, error)

    def catch_up(self) -> None:
        """After a barrier, say, every notice that was sent before it has arrived. A tag's next use
        must not go ahead of those only because the service loop has yet to read them.
        """
        if not self.forked and (events := self.engine.events()):
            self.locked(self.driver.handle, events)

    def trace_received(self, transfer: Transfer, size: int) -> None:
        """A finished broadcast's size, which `stats()` counts on its root only."""
        if (tracer := self.rank.outbox.tracer) and transfer.size != size:
            with self.lock:
                transfer.size = size
                tracer.on_returned(transfer.communicator.context, transfer, self._now())

    def disagree(self, transfer: Transfer, sides: dict[int, str]) -> Exception:
        """A finished collective has shown that the ranks disagree. Gives the error to raise."""
        with self.lock:
            transfer.communicator.disagree(transfer, sides, self._now())
            return self.do(transfer.communicator.error_for, transfer)

    def fail(self, communicator: Communicator, cause: Cause) -> None:
        self.do(communicator.fail, cause, self._now())

    # Looking

    def watch(self, communicator: Communicator, old: Waker | None, new: Waker | None) -> None:
        """Have `new` woken when the communicator becomes unhealthy, and `old` no longer."""
        with self.lock:
            watchers = self.driver.watchers.pop(communicator.context, set())
            watchers.discard(old)
            if new and not communicator.life.error:
                watchers.add(new)
            if watchers:
                self.driver.watchers[communicator.context] = watchers

    def is_dialling(self, communicator: Communicator) -> bool:
        with self.lock:
            return not self.rank.outbox.dialling.isdisjoint(communicator.members)

    def children(self, communicator: Communicator) -> list[Communicator]:
        with self.lock:
            return list(communicator.children.values())

    def totals(self, communicator: Communicator) -> dict[str, dict[str, Any]]:
        with self.lock:
            return {name: asdict(totals) for name, totals in communicator.totals.items()}

    def traffic(self) -> dict[int, tuple[int, int]]:
        """Bytes sent and received, per peer that this rank has a link to."""
        totals: dict[int, tuple[int, int]] = {}
        with self.lock:
            for link, peer in enumerate(() if self.forked else self.peers):
                if peer in self.rank.outbox.linked:
                    (sent, received), before = self.engine.traffic(link), totals.get(peer, (0, 0))
                    totals[peer] = before[0] + sent, before[1] + received
        return dict(sorted(totals.items()))

    # The end

    def close(self, communicator: Communicator) -> tuple[Future[None], bool]:
        """Stop at once, then flush and say goodbye in the background.

        Gives the future of that, and whether there is anything to flush.
        """
        with self.lock:
            self.driver.sweep(communicator)
            must_flush = bool(communicator.requests.transfers)
            self.do(self.rank.close, communicator, self._now(), is_crashing())
            return self.driver.ending_of(communicator), must_flush

    def hurry(self) -> None:
        """Cut short whatever closing still waits for."""
        with self.lock:
            self.rank.give_up_at = min(self.rank.give_up_at, self._now() + _HURRY_SECONDS)

    def halt(self, cause: Cause = causes.CLOSED) -> Future[None]:
        """End every call at once, and free everything with no word to the peers."""
        with self.lock:
            try:
                self.do(self.rank.halt, cause)
            finally:
                self.driver.release(None)
            return self.driver.ending_of(self.rank.root)

    def after_fork(self) -> None:
        """In the child, which has closed its copies of the sockets, and has no threads."""
        self.lock, self.forked = threading.RLock(), True
        for communicator in self.rank.communicators.values():
            life = communicator.life
            life.stopped, life.error = causes.FORKED, causes.to_error(causes.FORKED)

    def do(self, work: Callable[..., T], *arguments: object) -> T:
        """Run some work for a caller, who gets its result or its exception."""
        with self.lock:
            result = work(*arguments)
            if self._actions and not self.forked:
                self.driver.perform()
            return result

    def unless_forked(self, work: Callable[..., object], *arguments: object) -> None:
        if not self.forked:
            self.do(work, *arguments)
