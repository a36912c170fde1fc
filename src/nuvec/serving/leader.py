"""Rank 0's side: take requests, form the group again when it fails, and drain at the end."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable
from functools import partial

from nuvec import GroupTimeoutError, PeerLostError
from nuvec.api.internal import heals
from nuvec.serving import failures, healing
from nuvec.serving.admission import MOST_FAILURES, Admission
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
        self.ranks = self.epoch = 0  # of the latest group
        self._loss: Exception | None = None  # closing the failed group would hide its error
        self._is_down = False  # requests are refused because of that
        self._attempts_left = 0  # to form again, for which requests still wait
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
        may_refuse = self._is_down or (self._member and not self._workload.resumes)
        if may_refuse and (cause := self._cause):
            return down(cause)
        return stalled(stall.text) if (stall := self._stall) and stall.refuses else None

    def trouble(self) -> UnavailableError | None:
        """That, or why a new request may never be answered."""
        if (stall := self._stall) and not self.is_draining:
            return stalled(stall.text)
        if not self._loss and time.monotonic() > self._due_at:
            return UnavailableError("the ranks are still connecting or loading again")
        return self.obstacle() or (down(cause) if (cause := self._cause) else None)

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
    def _cause(self) -> Exception | None:
        if (member := self._member) and not member.runner.needs_new_group:
            return member.group.health().error
        return self._loss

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
        self._member, self.ranks, self.epoch = member, member.group.size, member.epoch
        self._loss, self._is_down, self._due_at = None, False, math.inf
        # With no `min_size`, a rank that is lost must first be started again.
        self._attempts_left = MOST_FAILURES if self._workload.resumes or heals(member.group) else 1
        self._changed.set()
        self.admission.start_with(member.runner.start)

    async def _keep_formed(self) -> None:
        while member := self._member:
            group, leaving, resumes = member.group, member.leaving, self._workload.resumes
            if await healing.make_way(
                group,
                leaving,
                self.admission,
                self._drain_timeout,
                resumes,
                lambda: self.is_draining,
            ):
                gone = [group.members[rank] for rank in leaving]
                logger.warning("the service lets ranks %s in, and %s go", list(group.joining), gone)
                member.chain.down(["regroup", list(leaving)])
                if shortage := healing.shortage(group, leaving):
                    self._on_loss(shortage)
            else:
                loss = await group.wait_failed()
                if not member.runner.needs_new_group:
                    self._on_loss(loss)
                elif (stall := member.stall) and stall.refuses:
                    self._go_down(stalled(stall.text))
            member.runner.halt()
            self.admission.start_over()
            self._member, self._due_at = None, time.monotonic() + patience_of(group)
            await member.aclose()
            self._serve_on(await self._joiner.rejoin(self._on_failed_attempt))
            logger.warning("the service is up again")

    def _on_loss(self, loss: Exception) -> None:
        logger.warning("the service is down: %s", loss)
        if not self._workload.resumes:
            return self._go_down(loss)
        self._note(loss)
        text = f"this request has been in {MOST_FAILURES} failures of the group. The last: {loss}"
        self.admission.count_failure(partial(UnavailableError, text))

    def _on_failed_attempt(self, error: Exception) -> None:
        self._attempts_left -= 1
        if self._attempts_left > 0 and not isinstance(error, GroupTimeoutError):
            return self._note(error)
        self._go_down(error)

    def _note(self, loss: Exception) -> None:
        self._loss = failures.cause_of_outage(self._loss, loss)
        self._changed.set()

    def _go_down(self, loss: Exception) -> None:
        self._note(loss)
        assert self._loss is not None
        self._is_down = True
        self.admission.fail_all(partial(down, self._loss))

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
