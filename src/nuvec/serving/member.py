"""One rank's place in a service, from a forming of the group to its end."""

import asyncio
import contextlib
import logging
import traceback
from collections.abc import Awaitable, Callable, Collection
from typing import Any, Protocol

from nuvec import ConfigError, Group, GroupTimeoutError, NuvecError
from nuvec.api.internal import (
    JobEnded,
    forming_with,
    has_served,
    hurry_closing,
    is_ending,
    start_closing,
)
from nuvec.serving import failures, healing
from nuvec.serving.activities import Look
from nuvec.serving.admission import Admission, Ticket
from nuvec.serving.chain import Chain
from nuvec.serving.errors import HandlerError
from nuvec.serving.failures import Failure
from nuvec.serving.watch import LOAD, Activities, Stall, Watch, find_stranded, patience_of

logger = logging.getLogger("nuvec")

Connect = Callable[[], Awaitable[Group]]

# What the user's code gets to clean up, or a rank to answer, once `drain_timeout` is over.
GRACE_SECONDS = 1.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_FAREWELL_SECONDS = 2.0  # longer than any pause between a waiting rank's dials


class Runner(Activities, Protocol):
    """Runs requests on one group. It is all that the two kinds of service do differently."""

    @property
    def needs_new_group(self) -> bool:
        """The group has ended with no rank missing, so requests may wait for the next."""

    async def load(self) -> None: ...

    def begin(self) -> None:
        """Every rank is ready."""

    def start(self, ticket: Ticket) -> None:
        """On rank 0. It must set `ticket.on_end`, and in the end release the ticket."""

    def on_message(self, message: list[Any]) -> None:
        """An order that has been passed on already, or a report that has not."""

    def give_up(self, number: int, failure: Failure, is_stuck: bool) -> None:
        """On rank 0: fail the activity's requests now. If it is stuck, also end its calls."""

    def form_again(self) -> None:
        """On rank 0, after `give_up`: close the group, since no abort reaches the stuck call."""

    def halt(self) -> None:
        """The group has ended, or is about to. Stop, and wait for no other rank."""


class Workload(Protocol):
    """What outlasts the groups, for one run of a service."""

    resumes: bool  # its requests outlive a group

    @property
    def running(self) -> int:
        """The requests that this rank is working on."""

    def runner_for(self, chain: Chain, admission: Admission | None) -> Runner:
        """Only rank 0 has an `admission`."""

    async def aclose(self, seconds: float) -> None:
        """Wait this long for the user's code, once the last group is closed, and then leave it."""


class Side(Protocol):
    """What a member tells the leader or the worker."""

    def on_drain(self) -> None: ...

    def on_refusal(self, stall: Stall) -> None: ...


class Member:
    """It passes on orders and reports from the start, so that a `load` is watched too."""

    def __init__(self, chain: Chain, runner: Runner, side: Side, is_first: bool) -> None:
        self.epoch = 0  # once it is ready
        self.leaving: set[int] = set()  # on rank 0: the ranks that have asked to
        self.chain, self.group, self.runner = chain, chain.group, runner
        self.kind, self.places = runner.kind, runner.places
        self._side, self._is_first, self._is_ready = side, is_first, False
        loop = asyncio.get_running_loop()
        # On a worker: rank 0's "exit" or "regroup", or nothing if the group has failed.
        self.last_order: asyncio.Future[list[Any]] = loop.create_future()
        self._failed_load: asyncio.Future[Failure] = loop.create_future()
        self._watched: list[int] = []  # as rank 0 last said,
        self._told_stall: str | None = None  # and what it had found
        self._unwatched: set[int] = set()  # running here, and not looked at since
        self._silence: Stall | None = None  # about those
        self._watch = Watch(chain, self, self._give_up, side.on_refusal)
        own = [self._follow(), self._miss_rank_0()] if self.group.rank else [self._watch.run()]
        work = self._listen(), self._guard(), *own
        self._tasks = [asyncio.create_task(each, name="nuvec.serving") for each in work]

    @property
    def stall(self) -> Stall | None:
        if self._silence and self._silence.numbers[0] in self.numbers():
            return self._silence
        return Stall(self._told_stall, []) if self._told_stall else self._watch.stall

    def numbers(self) -> Collection[int]:
        return self.runner.numbers() if self._is_ready else [LOAD]

    def look(self, number: int) -> Look:
        return self.runner.look(number)

    async def prepare(self, epoch: int) -> None:
        """Return once every rank is ready to serve, or rank 0 has ended the service."""
        loading = asyncio.create_task(self._load(epoch), name="nuvec.serving")
        failure = asyncio.ensure_future(self.group.wait_failed())
        try:
            ends: list[asyncio.Future[Any]] = [loading, self._failed_load, self.last_order]
            await asyncio.wait([*ends, failure], return_when=asyncio.FIRST_COMPLETED)
            if loading.done() and (error := loading.exception()) and self.group.health():
                self._on_report(["stranded", LOAD, failures.describe(error, self.group.rank)])
                if self.group.rank:  # If it left now, rank 0 might learn only that.
                    await asyncio.wait([failure], timeout=GRACE_SECONDS)
                    raise error
            if self._failed_load.done():
                raise await self._why_not_loaded(loading)
            if self.group.rank and not self.group.health():
                # Rank 0's goodbye may have overtaken its order to end.
                await asyncio.wait([self.last_order], timeout=GRACE_SECONDS)
            if self.last_order.done() and self.last_order.result():
                return
            if self._is_first:  # This rank's own error would say more than that another has left.
                await asyncio.wait([loading], timeout=patience_of(self.group))
            await (loading if loading.done() else _raise(failure))
        finally:
            failure.cancel()
            loading.cancel() or loading.cancelled() or loading.exception()
        self._is_ready = True
        self.runner.begin()

    def end_with(self, order: list[Any]) -> None:
        if not self.last_order.done():
            self.last_order.set_result(order)

    async def aclose(self, seconds: float | None = None) -> None:
        """With `seconds`, it waits no longer for a rank that does not confirm the goodbye."""
        self.runner.halt()
        for task in self._tasks:
            task.cancel()
        loop = asyncio.get_running_loop()
        timer = None if seconds is None else loop.call_later(seconds, hurry_closing, self.group)
        try:
            await self.group.aclose()
        finally:
            if timer:
                timer.cancel()

    async def _load(self, epoch: int) -> None:
        await self.runner.load()
        self.epoch = await self.chain.meet(max(epoch, self.group.epoch))

    async def _why_not_loaded(self, loading: asyncio.Task[None]) -> BaseException:
        """On rank 0. At the start, its own error is raised as it is, if it has the same."""
        found = self._failed_load.result()
        if self._is_first and found.type_name:
            start_closing(self.group)
            await asyncio.wait([loading], timeout=patience_of(self.group))
        elif self._is_first:  # Rank 0 raises this, and will not connect again.
            self.chain.both_ways(["exit", GRACE_SECONDS])
        own = loading.exception() if loading.done() else None
        if own and self._is_first and type(own).__name__ == found.type_name:
            return own
        return failures.to_error("load", [found], own)

    async def _follow(self) -> None:
        try:
            while not self.last_order.done():
                match order := await self.chain.next_order():
                    case ["exit", _]:
                        self._exit(order)
                    case ["regroup", _]:
                        self.chain.down(order)
                        self.end_with(order)
                    case ["look", numbers, stall]:
                        self._watched, self._told_stall = numbers, stall
                        self._unwatched, self._silence = set(), None
                        self.chain.up("seen", self.group.rank, [(n, self.look(n)) for n in numbers])
                        self.chain.down(order)
                    case _:
                        self.chain.down(order)
                        self.runner.on_message(order)
                        # The handler goes first, since a receive spins for a moment.
                        await asyncio.sleep(0)
        except NuvecError as error:
            if not self.last_order.done():
                logger.warning("the service is down: %s", error)
        finally:
            self.end_with([])

    async def _listen(self) -> None:
        with contextlib.suppress(NuvecError):  # The leader or the worker sees it too.
            while self.chain.gets_reports:
                self._on_report(await self.chain.next_report())

    def _on_report(self, report: list[Any]) -> None:
        match report:
            case ["exit", _]:
                self._exit(report)
            case ["drain"]:
                self._side.on_drain()
            case ["seen" | "stranded" | "leave", *_] if self.group.rank:
                self.chain.up(*report)
            case ["leave", rank]:
                self.leaving.add(rank)
            case ["seen", rank, looks]:
                self._watch.on_seen(rank, looks)
            case ["stranded", number, failure]:
                self._give_up(number, Failure(*failure), True)
                if number != LOAD:
                    self.runner.form_again()
            case _:
                self.runner.on_message(report)

    def _exit(self, order: list[Any]) -> None:
        if self.group.rank and not self.last_order.done():
            self.chain.both_ways(order)
            self.end_with(order)

    def _give_up(self, number: int, failure: Failure, is_stuck: bool) -> None:
        if number != LOAD:
            self.runner.give_up(number, failure, is_stuck)
        # Later on, a slow rank is waited for. To start afresh would only make it slow again.
        elif (is_stuck or self._is_first) and not self._failed_load.done():
            self._failed_load.set_result(failure)

    async def _miss_rank_0(self) -> None:
        """Rank 0 looks at whatever lasts, unless its loop is blocked, or that of a rank between."""
        ranks = "rank 0" if self.group.rank == 1 else f"one of ranks 0 to {self.group.rank - 1}"
        patience = max(patience_of(self.group), GRACE_SECONDS)
        while True:
            self._unwatched = set(self.numbers())
            await asyncio.sleep(patience)
            if numbers := sorted(self._unwatched.intersection(self.numbers())):
                text = f"the loop on {ranks} has been blocked for {patience:g} s."
                self._silence = Stall(text, numbers)

    async def _guard(self) -> None:
        self._on_report(["stranded", *await find_stranded(self.group, self._finished)])
        await asyncio.sleep(GRACE_SECONDS)
        start_closing(self.group)  # Rank 0 has not, so it may be the one that is blocked.

    def _finished(self) -> int | None:
        numbers = [*self.numbers(), *self._watched]
        return numbers[0] if numbers and all(self.look(n).is_done for n in numbers) else None


async def _raise(error: Awaitable[Exception]) -> None:
    raise await error


class Joiner:
    """Makes this rank a member, as often as that is needed."""

    def __init__(
        self, connect: Connect, workload: Workload, admission: Admission | None, side: Side
    ) -> None:
        self._connect, self._workload = connect, workload
        self._admission, self._side = admission, side
        self.latest: Member | None = None  # It may be loading still, or have ended.
        self.epoch = -1  # of the latest that was ready

    async def join(self, is_first: bool = True) -> Member:
        """Returns once every rank is ready to serve, or rank 0 has ended the service."""
        group = await self._connect()
        while self._admission is None and healing.lacks_the_front(group):
            await healing.stand_by(group)
            group = await self._connect()
        if (self._admission is not None) != ((role := healing.role_of(group)) == 0):
            raise ConfigError(
                f"this is rank {role}. Rank 0 takes requests, inside `async with service:`, "
                "and every other rank awaits service.work()."
            )
        try:
            chain = Chain(group)
            runner = self._workload.runner_for(chain, self._admission)
        except BaseException:
            await group.aclose()
            raise
        member = self.latest = Member(chain, runner, self._side, is_first)
        try:
            await member.prepare(self.epoch + 1)
        except BaseException:
            await member.aclose()
            raise
        self.epoch = max(self.epoch, member.epoch)
        return member

    async def rejoin(self, on_failure: Callable[[Exception], object]) -> Member:
        """`join`, until it works: whatever is wrong, it was right once, and someone may mend it."""
        pause, logged = _FIRST_PAUSE, None
        while True:
            try:
                with forming_with(has_served, self._admission is None and bool(self.latest)):
                    return await self.join(is_first=False)
            except Exception as error:
                if isinstance(error, JobEnded) and self._admission is None:
                    raise
                unforeseen = not isinstance(error, NuvecError) or isinstance(error, HandlerError)
                # A `load` that fails does so every second, until someone mends it.
                kind = type(error), getattr(error, "type_name", None)
                level = logging.DEBUG if unforeseen and kind == logged else logging.WARNING
                logger.log(level, "the service is still down: %s", error, exc_info=unforeseen)
                logged = kind if unforeseen else logged
                for each in filter(None, (error, error.__cause__)):
                    traceback.clear_frames(each.__traceback__)  # They may hold half a model.
                    if not unforeseen:  # A cleared frame still holds its function's closure.
                        each.__traceback__ = None
                on_failure(error)
                waited = isinstance(error, GroupTimeoutError)
            pause = _FIRST_PAUSE if waited else min(2 * pause, _LONGEST_PAUSE)
            await asyncio.sleep(pause)

    async def say_farewell(self) -> None:
        """Tell the ranks that are waiting in `connect` that the service has ended."""
        with contextlib.suppress(Exception), forming_with(is_ending):
            async with asyncio.timeout(_FAREWELL_SECONDS):
                await (await self._connect()).aclose()
