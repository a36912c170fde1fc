"""Rank 0's side: take requests, form the group again when it fails, and drain at the end."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable
from functools import partial

from nuvec import PeerLostError
from nuvec.serving import healing
from nuvec.serving.admission import Admission
from nuvec.serving.errors import UnavailableError, down, stalled
from nuvec.serving.member import GRACE_SECONDS, Connect, Joiner, Member, Workload
from nuvec.serving.watch import Stall, patience_of

logger = logging.getLogger("nuvec")


class Leader:
    """The loop that made it owns it."""

    def __init__(
        self,
        connect: Connect,
        workload: Workload,
        admission: Admission,
        drain_timeout: float,
        on_ended: Callable[[], object],
    ) -> None:
        self.admission, self._workload = admission, workload
        self._drain_timeout, self._on_ended = drain_timeout, on_ended
        self._joiner = Joiner(connect, workload, admission, self)
        self._member: Member | None = None  # while a group is formed and ready
        self.ranks = 0  # in the latest group
        self._loss: Exception | None = None  # closing the failed group would hide its error
        self._due_at = math.inf  # when the next group should be ready, if no rank is missing
        self.is_draining = self._is_cut_short = False
        self._deadline = math.inf  # of draining, on the loop's clock
        self._changed = asyncio.Event()
        self._keeper: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._patience: asyncio.Timeout | None = None  # while it waits to open, or to close

    @property
    def is_open(self) -> bool:
        return self._keeper is not None

    async def open(self) -> None:
        try:
            async with asyncio.timeout(None) as patience:
                self._patience = patience
                self._serve_on(await self._joiner.join())
        except BaseException:
            await self._workload.aclose(GRACE_SECONDS)
            if patience.expired():
                await self._joiner.say_farewell()
                raise UnavailableError("the service was drained before it was ready") from None
            raise
        finally:
            self._patience = None
        self._keeper = asyncio.create_task(self._keep_formed(), name="nuvec.serving")
        if self.is_draining:
            self.drain()

    def obstacle(self) -> UnavailableError | None:
        """Why a new request is refused."""
        if self.is_draining:
            return UnavailableError("the service is shutting down")
        cause = self._loss
        if (member := self._member) and not member.runner.needs_new_group:
            cause = member.group.health().error
        if not cause and (stall := self._stall) and stall.refuses:
            return stalled(stall.text)
        return down(cause) if cause else None

    def trouble(self) -> UnavailableError | None:
        """That, or why a new request may never be answered."""
        if (stall := self._stall) and not self.is_draining:
            return stalled(stall.text)
        if not self._loss and time.monotonic() > self._due_at:
            return UnavailableError("the ranks are still connecting or loading again")
        return self.obstacle()

    def drain(self) -> None:
        """Refuse new requests, and end once the others have finished."""
        if not self.is_draining:
            self.is_draining = True
            self._deadline = (loop := asyncio.get_running_loop()).time() + self._drain_timeout
            if not self.is_open:
                loop.call_at(self._deadline, self._stop_opening)
        if self.is_open and not self._closing:
            self._closing = asyncio.create_task(self._close(), name="nuvec.serving")
            self._closing.add_done_callback(lambda _: self._on_ended())

    def on_drain(self) -> None:
        self.drain()

    def on_refusal(self, stall: Stall) -> None:
        self.admission.end_all(partial(stalled, stall.text))

    async def aclose(self, at_once: bool) -> None:
        self.drain()
        assert self._closing is not None
        try:
            if not at_once:
                await asyncio.shield(self._closing)
        finally:
            self._cut_short()
            self._stop_waiting()
            await asyncio.shield(self._closing)

    @property
    def _stall(self) -> Stall | None:
        member = self._joiner.latest
        return stall if member and (stall := member.stall) and member.group.health() else None

    def _stop_opening(self) -> None:
        if not self.is_open:
            if member := self._joiner.latest:
                member.chain.both_ways(["exit", GRACE_SECONDS])
            self._stop_waiting()

    def _stop_waiting(self) -> None:
        self._deadline = min(self._deadline, asyncio.get_running_loop().time())
        if self._patience and not self._patience.expired():
            self._patience.reschedule(self._deadline)

    def _serve_on(self, member: Member) -> None:
        self._member, self._loss, self.ranks = member, None, member.group.size
        self._due_at = math.inf
        self._changed.set()
        self.admission.start_with(member.runner.start)

    async def _keep_formed(self) -> None:
        while member := self._member:
            if await healing.make_way(member.group, self.admission, self._drain_timeout):
                logger.warning("the service lets in ranks %s", member.group.joining)
                member.chain.down(["regroup"])
            else:
                loss = await member.group.wait_failed()
                if not member.runner.needs_new_group:
                    logger.warning("the service is down: %s", loss)
                    self._go_down(loss)
                elif (stall := member.stall) and stall.refuses:
                    self._go_down(stalled(stall.text))
            member.runner.halt()
            self._member, self._due_at = None, time.monotonic() + patience_of(member.group)
            await member.aclose()
            self._serve_on(await self._joiner.rejoin(self._go_down))
            logger.warning("the service is up again")

    def _go_down(self, loss: Exception) -> None:
        self._loss = self._loss or loss
        self._changed.set()
        self.admission.fail_all(partial(down, loss))

    def _cut_short(self) -> None:
        self._is_cut_short = True
        self._changed.set()
        text = "the service shut down before this request had finished"
        self.admission.fail_all(partial(UnavailableError, text))

    async def _until_workers_listen(self) -> None:
        """While the group is formed again with no rank missing, they would not hear the order."""
        while not (self._loss or self._is_cut_short):
            if self._member and not self._member.runner.needs_new_group:
                break
            self._changed.clear()
            await self._changed.wait()

    async def _close(self) -> None:
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(self._deadline) as self._patience:
                    await self.admission.idle.wait()
                    await self._until_workers_listen()
            self._patience = None
            self._cut_short()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(GRACE_SECONDS):
                    await self.admission.idle.wait()
        finally:
            self._patience = None
            await self._end()

    async def _end(self) -> None:
        assert self._keeper is not None
        member = self._joiner.latest
        assert member is not None
        left = self._deadline - asyncio.get_running_loop().time()
        seconds = GRACE_SECONDS if self._stall else max(left, GRACE_SECONDS)
        loss = self._loss or member.group.health().error
        are_all_told = bool(member.group.health()) and healing.is_whole(member.group)
        # Those of a group that works are told now, even while they load.
        member.chain.both_ways(["exit", seconds])
        self._keeper.cancel()
        await asyncio.wait([self._keeper])
        await member.aclose(seconds)
        # If this rank is the lost one, the others rightly wait for it to be started again.
        if not (are_all_told or (isinstance(loss, PeerLostError) and loss.ranks == (0,))):
            await self._joiner.say_farewell()
        await self._workload.aclose(seconds)
