"""A worker's side: follow rank 0's orders, on one group after another."""

import asyncio
import logging

from nuvec import GroupTimeoutError, PeerLostError
from nuvec.api.internal import JobEnded, heals
from nuvec.serving import failures, healing
from nuvec.serving.member import GRACE_SECONDS, Connect, Joiner, Member, Workload
from nuvec.serving.watch import Stall

logger = logging.getLogger("nuvec")


class Worker:
    """The loop that made it owns it."""

    def __init__(self, connect: Connect, workload: Workload, drain_timeout: float) -> None:
        self.workload, self._drain_timeout = workload, drain_timeout
        self.member: Member | None = None  # the latest
        self._joiner = Joiner(connect, workload, None, self)
        self.loss: Exception | None = None  # why the attempts to form again fail
        self._is_draining = self._is_leaving = False
        self._is_expected = False  # rank 0 has ordered a new group, with this rank in it
        self._joining: asyncio.Timeout | None = None
        self._give_up: asyncio.TimerHandle | None = None

    async def run(self) -> None:
        seconds = GRACE_SECONDS  # that the user's code gets to end
        try:
            while member := await self._join_unless_drained():
                self.member, self.loss = member, None
                try:
                    order = await member.last_order
                except BaseException:
                    await member.aclose()
                    raise
                self._is_expected = order[:1] == ["regroup"] and member.group.rank not in order[1]
                if order[:1] == ["exit"]:
                    seconds = order[1]
                    return await member.aclose(seconds)
                await member.aclose()
        except JobEnded:
            await self._joiner.say_farewell()  # to the ranks that rank 0 cannot reach
        except Exception:
            self._is_leaving = True
            raise
        finally:
            if self._give_up:
                self._give_up.cancel()
            if self._is_leaving and (latest := self._joiner.latest):
                healing.leave_the_job(latest.group)
            await self.workload.aclose(seconds)

    def drain(self) -> None:
        """Ask rank 0 to end the service, or just stop if there is no group and none is due."""
        if not self._is_draining:
            self._is_draining = True
            if self._joining:
                self._stop_joining(self._stop_joining_at())
            elif self.member:
                self._ask_to_drain(self.member)

    def check_can_leave(self) -> None:
        """From any thread."""
        if (member := self._joiner.latest) and not heals(member.group):
            raise RuntimeError(
                "the others cannot go on without this rank, since the job has no min_size. "
                "Set that, or call drain() to end the service on every rank."
            )

    def leave(self) -> None:
        """Ask rank 0 to go on without this rank, or stop if there is no group and none is due."""
        self._is_leaving = True
        if (member := self._joiner.latest) and member.group.health():
            member.chain.up("leave", member.group.rank)
        else:
            self._stop_joining(self._stop_joining_at())

    def on_drain(self) -> None:
        if member := self._joiner.latest:
            member.chain.up("drain")

    def on_refusal(self, stall: Stall) -> None: ...

    def _ask_to_drain(self, member: Member) -> None:
        """If rank 0 is too blocked to answer, this rank ends alone."""
        member.chain.up("drain")
        seconds, order = self._drain_timeout + 2 * GRACE_SECONDS, ["exit", GRACE_SECONDS]
        self._give_up = asyncio.get_running_loop().call_later(seconds, member.end_with, order)

    def _stop_joining_at(self) -> float:
        return asyncio.get_running_loop().time() + self._drain_timeout if self._is_expected else 0

    def _stop_joining(self, when: float) -> None:
        if self._joining and not self._joining.expired():
            self._joining.reschedule(when)

    def _on_failed_attempt(self, error: Exception) -> None:
        self.loss = failures.cause_of_outage(self.loss, error)
        if self._is_leaving:
            self._stop_joining(0)

    async def _join_unless_drained(self) -> Member | None:
        is_ending = self._is_draining or self._is_leaving
        if is_ending and not self._is_expected:
            return None
        deadline = self._stop_joining_at() if is_ending else None
        try:
            async with asyncio.timeout_at(deadline) as self._joining:
                member = await self._join()
        except TimeoutError:
            if not (self._is_draining or self._is_leaving):
                raise
            return None
        finally:
            self._joining = None
        if self._is_draining:  # Rank 0 has not heard of it yet.
            self._ask_to_drain(member)
        if self._is_leaving:
            self.leave()
        return member

    async def _join(self) -> Member:
        if self.member is None:
            try:
                return await self._joiner.join()
            except (GroupTimeoutError, PeerLostError) as error:
                logger.warning("the service is not up yet: %s", error)
                self._on_failed_attempt(error)
        return await self._joiner.rejoin(self._on_failed_attempt)
