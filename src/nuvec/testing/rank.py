"""One rank of a test: a cache of its own, which forms groups at the place that it was given."""

import asyncio
import contextlib
import signal
import socket
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from nuvec.api import backends, forming
from nuvec.api.group import Group
from nuvec.api.internal import Injector, injector_of
from nuvec.config.environment import JacclSetup, RingSetup, Setup
from nuvec.config.options import Backend, Options
from nuvec.engines.verbs import Library
from nuvec.errors import GroupClosedError


@dataclass(frozen=True)
class Place:
    """What the environment would tell a real rank."""

    setup: RingSetup | JacclSetup
    options: Options
    library: Library | None = None


class Surroundings(Protocol):
    """What lies beyond one rank."""

    def cut(self, one: int, other: int) -> None:
        """Cut the link between two ranks."""

    def mend(self) -> None:
        """Undo what a cut would do to a new group."""

    def strike(self, number: signal.Signals) -> None:
        """Send the rank's process a signal, if it has one to itself."""


# A rank lives as long as the test's job, which holds it.
_ranks: weakref.WeakValueDictionary[Injector, "Rank"] = weakref.WeakValueDictionary()


def rank_of(group: Group) -> "Rank":
    rank = _ranks.get(injector_of(backends.checked_group(group)))
    if rank is None or rank.closed:
        raise ValueError(
            f"{group!r} does not belong to a running test. Faults need a group from local_groups, "
            "run, nuvec_group or nuvec_groups."
        )
    return rank


class Rank(backends.Cache):
    def __init__(
        self, place: Place, listeners: list[socket.socket], surroundings: Surroundings
    ) -> None:
        """The first forming takes `listeners` over."""
        super().__init__()
        self.place, self.surroundings = place, surroundings
        self.number = place.setup.rank
        self.injectors: list[Injector] = []  # one per forming
        self.is_down = False  # killed or frozen, and not started again
        self.closed = False
        self._listeners = listeners
        self._delay = 0.0
        self._formings: set[asyncio.Task[object]] = set()  # owned by the service loop

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Have this task, and those that it starts, be this rank."""
        token = backends.scope.set(self)
        try:
            yield
        finally:
            backends.scope.reset(token)

    async def group(self) -> Group:
        return await super().init(Backend.ANY, True, None)

    async def init(self, backend: Backend, strict: bool, options: Options | None) -> Group:
        """The test chooses the backend and the options, whatever the application asks for."""
        return await self.group()

    def describe(
        self, backend: Backend, strict: bool, options: Options | None
    ) -> tuple[Setup, Options]:
        return self.place.setup, self.place.options

    async def form(self, setup: Setup, options: Options) -> Group:
        if self.closed:
            raise GroupClosedError(f"the test that rank {self.number} belongs to has ended")
        task = asyncio.current_task()
        assert task is not None
        self._formings.add(task)
        task.add_done_callback(self._formings.discard)
        self.is_down = False
        listeners, self._listeners = self._listeners, []
        if isinstance(setup, JacclSetup):
            if self.injectors:
                self.surroundings.mend()
            group = await forming.form(setup, options, listeners, library=self.place.library)
        else:
            group = await forming.form(setup, options, listeners)
        self.injectors.append(injector_of(group))
        _ranks[self.injectors[-1]] = self
        if self._delay:
            self.delay(self._delay)
        return group

    async def stop_forming(self) -> None:
        """For good. On the service loop."""
        self.closed = True
        for listener in self._listeners:
            listener.close()
        for task in self._formings:
            task.cancel()
        if self._formings:
            await asyncio.wait(self._formings)

    # Faults. They strike the latest group, whichever of this rank's the test still holds.

    def kill(self) -> None:
        self.surroundings.strike(signal.SIGKILL)
        self.is_down, self._delay = True, 0.0
        self.injectors[-1].strike("killed")

    def freeze(self) -> None:
        self.surroundings.strike(signal.SIGSTOP)
        self.is_down = True
        self.injectors[-1].suspend()

    def cut_from(self, peer: int) -> None:
        """Cut a TCP link. One end is enough, and so the peer still gets what was sent before."""
        self.note_cut()
        self.injectors[-1].mute(peer)

    def note_cut(self) -> None:
        """What the kernel would tell both ends of a real cut."""
        self.injectors[-1].note_cut()

    def delay(self, seconds: float) -> None:
        self._delay = seconds
        self.injectors[-1].delay(seconds)


async def close_ranks(ranks: list[Rank]) -> None:
    """On the service loop. Nothing is flushed, so nothing that a test left behind can delay it."""
    for rank in ranks:
        await rank.stop_forming()
    released = Injector.halt_together(each for rank in ranks for each in rank.injectors)
    await asyncio.gather(*map(asyncio.wrap_future, released))
