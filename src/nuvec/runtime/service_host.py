"""The `Host` of a rank that has links: the real clock, and tasks on the service loop."""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Protocol

import anyio

from nuvec.engines.base import Engine
from nuvec.errors import NoRouteError
from nuvec.net import service
from nuvec.net.network import Network
from nuvec.protocol.failure import causes
from nuvec.runtime.host import Callback
from nuvec.runtime.waiting import waiters
from nuvec.wire.notices import Cause

# The peers get at least this long to confirm that they have read all, and links to be made.
_LINGER = 0.25


class Closable(Protocol):
    def close(self) -> None: ...


class ServiceHost:
    patience = math.inf
    now = staticmethod(time.monotonic)
    waker = staticmethod(waiters.on_service_loop)

    def __init__(self, engine: Engine, network: Network, cables: Iterable[Closable] = ()) -> None:
        """It closes the network and the cables in the end. A task's error goes to `on_error`."""
        self._engine, self._network, self._cables = engine, network, list(cables)
        # Owned by the service loop:
        self._timer: asyncio.TimerHandle | None = None
        self._is_released = False

    def set_timer(self, at: float, callback: Callback) -> None:
        service.call_soon(self._set_timer, at, callback)

    def call_later(self, seconds: float, callback: Callback) -> None:
        service.call_soon(service.loop().call_later, seconds, callback)

    def dial(self, peer: int, callback: Callable[[Cause | None], None]) -> None:
        self._spawn(self._dial(peer, callback))

    def stop_waiting_for_forming(self) -> None:
        self._network.stop_waiting_for_forming()

    def is_unacknowledged(self) -> bool:
        return any(link.is_unacknowledged() for link in self._network.links)

    def seal(self, wait: bool, callback: Callback) -> None:
        self._spawn(self._seal(_LINGER if wait else 0, callback))

    def release(self, deadline: Callable[[], float] | None, callback: Callback) -> None:
        self._spawn(self._release(deadline, callback))

    def _set_timer(self, at: float, callback: Callback) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        if at < math.inf and not self._is_released:
            # uvloop's timers round to milliseconds; one that fired early would only spin.
            self._timer = service.loop().call_later(max(at - time.monotonic(), 0.001), callback)

    async def _dial(self, peer: int, callback: Callable[[Cause | None], None]) -> None:
        try:
            await self._network.connect(peer)
        except NoRouteError as error:
            callback(causes.no_route(str(error)))
        else:
            callback(None)

    async def _seal(self, seconds: float, callback: Callback) -> None:
        try:
            if not seconds:
                self._network.stop_listening()
            await self._until(self._network.stop_linking, lambda: -math.inf, seconds)
        finally:
            callback()

    async def _release(self, deadline: Callable[[], float] | None, callback: Callback) -> None:
        try:
            for confirmed in (self._engine.end_data, self._engine.end_control) if deadline else ():
                assert deadline is not None
                await self._until(confirmed, deadline, _LINGER)
        finally:
            self._is_released = True
            self._set_timer(math.inf, callback)
            try:
                await self._engine.stop()
                for resource in (*self._cables, self._network):
                    resource.close()
            finally:
                callback()

    async def _until(
        self, condition: Callable[[], bool], deadline: Callable[[], float], least: float
    ) -> None:
        pause, earliest = 0.001, time.monotonic() + least
        while not (self._is_released or condition()):
            if time.monotonic() >= max(deadline(), earliest):
                return
            await anyio.sleep(pause)
            pause = min(pause * 1.5, 0.02)

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        async def guarded() -> None:
            try:
                await coroutine
            except Exception as error:
                self._network.on_error(error)

        service.spawn(guarded())
