"""A connection between two processes that have found each other."""

import contextlib
import math
from collections.abc import Callable, Iterable

import anyio
import anyio.lowlevel

from nuvec.config.addresses import Address
from nuvec.forming.condition import Condition
from nuvec.forming.exchange import receive_frame
from nuvec.net.pending import PendingLink
from nuvec.wire.discovery import MAX_FRAME, Profile, decode
from nuvec.wire.forming import frame

_FAST = 100_000_000  # bytes a second. Above this, a timing would show the CPU and not the link.
_TIMED_BYTES, _TIMED_ROUNDS, _TIMED_SECONDS = 1 << 18, 8, 0.3
_GATHERING = 0.005  # Profiles change in bursts, which then take one frame.


class DiscoveryLink:
    def __init__(self, pending: PendingLink, timeout: float, dialled: Address | None) -> None:
        self.instance, self.own_host = pending.peer.instance, pending.hosts[0]
        self.dialled = dialled
        self.is_closed = False
        self._pending, self._timeout = pending, timeout
        self._versions: dict[bytes, int] = {}  # of the profiles that the peer has
        self._unsent: dict[bytes, Profile] = {}
        self._news, self._answer = Condition(), Condition()
        self._timings: list[bytes] = []  # to send
        self._scope = anyio.CancelScope()

    def send(self, profiles: Iterable[Profile]) -> None:
        """Those that the peer lacks."""
        for each in profiles:
            if each.instance != self.instance and self._is_new(each):
                self._unsent[each.instance] = each
                self._news.notify_all()

    def close(self) -> None:
        self.is_closed = True
        self._scope.cancel()
        self._pending.close()

    async def rate(self) -> int:
        """Bytes a second, up to `_FAST`. Only the dialler may ask."""
        best = _TIMED_BYTES / _TIMED_SECONDS  # Anything slower counts as this.
        with anyio.move_on_after(2 * _TIMED_SECONDS) as scope:
            await self._round_trip()  # It opens TCP's window, and uses up a shaper's burst.
            scope.deadline = anyio.current_time() + _TIMED_SECONDS
            for _ in range(_TIMED_ROUNDS):
                before, rate = best, _TIMED_BYTES / await self._round_trip()
                best = max(best, rate)
                # A slow link repeats its time, and a busy machine does not.
                if best >= _FAST or math.isclose(rate, before, rel_tol=0.1):
                    break
        return min(int(best), _FAST)

    async def run(self, on_profiles: Callable[[list[Profile]], None]) -> None:
        """Until it is closed, breaks or falls silent."""
        with self._scope, contextlib.closing(self):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._send)
                with contextlib.suppress(OSError, ValueError):
                    await self._receive(on_profiles)
                self.close()

    def _is_new(self, profile: Profile) -> bool:
        is_new = profile.version > self._versions.get(profile.instance, -1)
        if is_new:
            self._versions[profile.instance] = profile.version
        return is_new

    async def _round_trip(self) -> float:
        started = anyio.current_time()
        self._timings.append(bytes(_TIMED_BYTES))
        self._news.notify_all()
        await self._answer.wait()
        return max(anyio.current_time() - started, 1e-3)  # uvloop's clock counts milliseconds

    async def _send(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                if not (self._unsent or self._timings):
                    with anyio.move_on_after(self._pending.peer.timeout / 4):
                        await self._news.wait()
                if self._timings:
                    await self._pending.control.send(frame(self._timings.pop()))
                    continue
                await anyio.sleep(_GATHERING)
                profiles, self._unsent = list(self._unsent.values()), {}
                await self._pending.control.send(frame(profiles))
        self.close()

    async def _receive(self, on_profiles: Callable[[list[Profile]], None]) -> None:
        while True:
            with anyio.fail_after(self._timeout):
                message = decode(await receive_frame(self._pending.control, MAX_FRAME))
            if isinstance(message, list):
                if news := [each for each in message if self._is_new(each)]:
                    on_profiles(news)
            elif message:
                self._timings[:] = [b""]
                self._news.notify_all()
            else:
                self._answer.notify_all()
            await anyio.lowlevel.checkpoint()
