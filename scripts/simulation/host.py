"""A simulated rank's timers, dialling and closing, and the job that it belongs to."""

import math
from collections.abc import Callable
from typing import Any

from nuvec import Backend, Options
from nuvec.net.network import Link
from nuvec.plans.moves import Place
from nuvec.protocol.communicator import Job
from nuvec.protocol.failure import causes
from nuvec.protocol.rank import Rank
from nuvec.runtime.session import Session
from nuvec.wire.control import Reason
from nuvec.wire.notices import Cause
from scripts.simulation.engine import Engine
from scripts.simulation.scenario import Loss
from scripts.simulation.world import Waker, World

TIMEOUT = 4.0
_OPTIONS = Options(timeout=TIMEOUT)
_LINGER = 0.25


class Host:
    patience = math.inf

    def __init__(self, cluster: "Cluster", engine: Engine) -> None:
        self.is_dead = self.is_sealed = self.is_released = self.is_cut_off = False
        self._cluster, self._world, self._engine = cluster, cluster.world, engine
        self._pace = cluster.world.pace()
        self._timer = 0

    def now(self) -> float:
        return self._world.now

    def set_timer(self, at: float, callback: Callable[[], None]) -> None:
        self._timer += 1
        self._world.at(
            at + self._pace * self._world.rng.random(), self._ring, self._timer, callback
        )

    def call_later(self, seconds: float, callback: Callable[[], None]) -> None:
        self._world.after(seconds, callback)

    def waker(self, callback: Callable[[], None]) -> Waker:
        return self._world.waker(callback, self._pace)

    def dial(self, peer: int, callback: Callable[[Cause | None], None]) -> None:
        seconds = self._world.pace() * self._world.rng.random()
        self._world.after(seconds, self._cluster.connect, self._engine.rank, peer, callback)

    def stop_waiting_for_forming(self) -> None: ...

    def is_unacknowledged(self) -> bool:
        return self.is_cut_off

    def seal(self, wait: bool, callback: Callable[[], None]) -> None:
        self.is_sealed = True
        self._world.after(self._pace, callback)

    def release(self, deadline: Callable[[], float] | None, callback: Callable[[], None]) -> None:
        steps = [self._engine.end_data, self._engine.end_control] if deadline else []
        self._wait(steps, deadline or self.now, self.now(), callback)

    def _wait(
        self,
        steps: list[Callable[[], bool]],
        deadline: Callable[[], float],
        since: float,
        callback: Callable[[], None],
    ) -> None:
        while steps and (steps[0]() or self.now() >= max(deadline(), since + _LINGER)):
            steps, since = steps[1:], self.now()
        if steps:
            pause = max(0.002, self.now() - since)
            self._world.after(pause, self._wait, steps, deadline, since, callback)
        else:
            self.is_released = True
            self._engine.stop()
            callback()

    def _ring(self, timer: int, callback: Callable[[], None]) -> None:
        if timer == self._timer and not (self.is_dead or self.is_released):
            callback()


class StrictSession(Session):
    def crash(self, error: BaseException) -> None:
        raise error


class Cluster:
    def __init__(self, world: World, size: int, isolated: tuple[int, ...], is_direct: bool) -> None:
        self.world, self._isolated, self.is_direct = world, isolated, is_direct
        self.struck: list[Loss] = []
        self.engines = [Engine(world, rank, size, TIMEOUT) for rank in range(size)]
        self.hosts = [Host(self, engine) for engine in self.engines]
        self.sessions: list[Session] = []
        for rank, engine in enumerate(self.engines):
            place = Place(rank, size)
            for peer in sorted(place.partners() if is_direct else {*map(place.around, (1, -1))}):
                engine.link(self.engines[peer])
            job = Job(rank, ("",) * size, TIMEOUT, lambda task: 0)
            parts: Any = Rank(job, set(engine.links), size > 2), engine, self.hosts[rank]
            self.sessions.append(StrictSession(*parts, _OPTIONS, Backend.RING, range(size)))
            self.sessions[rank].start()

    def connect(self, rank: int, peer: int, callback: Callable[[Cause | None], None]) -> None:
        ends = [(rank, peer), (peer, rank)]
        if peer not in self.engines[rank].links:
            if any(end in self._isolated or self.hosts[end].is_sealed for end in (rank, peer)):
                self.world.after(0.9 * TIMEOUT, callback, causes.no_route("there is no route"))
                return
            for one, other in ends:
                self.engines[one].link(self.engines[other])
            for one, other in ends:
                self.sessions[one].on_link(Link(other, (), (), TIMEOUT))
        callback(None)

    def strike(self, loss: Loss) -> None:
        engine, peer = self.engines[loss.rank], (loss.rank + loss.distance) % len(self.engines)
        if peer not in engine.links:
            return
        self.struck.append(loss)
        self.world.note(loss.rank, f"{loss.kind} (distance {loss.distance})")
        if loss.kind in ("crash", "freeze"):
            self.hosts[loss.rank].is_dead = self.hosts[loss.rank].is_sealed = True
            self.sessions[loss.rank].driver.is_suspended = True
            ends = [(peer, loss.rank) for peer in engine.links]
        else:
            ends = [(peer, loss.rank), (loss.rank, peer)]
        if loss.kind == "crash":
            return engine.stop()
        engine.is_running &= loss.kind != "freeze"
        for witness, suspect in ends:
            link = self.engines[witness].links[suspect]
            link.data.is_cut = link.control.is_cut = True
            self.hosts[witness].is_cut_off = loss.kind == "cut"
            is_reset = loss.kind == "reset"
            chance = self.world.rng.random()  # A silence is noticed at a heartbeat.
            seconds = 0.01 * chance if is_reset else TIMEOUT + 0.2 * chance
            reason = Reason.BROKEN if is_reset else Reason.SILENT
            self.world.after(seconds, self.engines[witness].lose, suspect, reason, False)
