"""One rank's run of a scenario. A task is a generator, which yields whenever it has to wait."""

import contextlib
import math
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nuvec import AbortedError, MismatchError, NuvecError
from nuvec.plans.direct import LEAST_RANKS
from nuvec.protocol.calls.requests import ALL, Block
from nuvec.protocol.communicator import Communicator
from nuvec.runtime.injection import Injector
from nuvec.runtime.operations import CachedPlan, Reception, Transfer
from nuvec.runtime.queue import Queue
from nuvec.runtime.splitting import start_split
from nuvec.runtime.waiting.call import Refusal, Waitable
from scripts.simulation.engine import Program
from scripts.simulation.host import Cluster
from scripts.simulation.scenario import Fault, Loss, Scenario, Step, Task
from scripts.simulation.world import Violation

Run = Generator[None, None, Any]
_SHARED = AbortedError, MismatchError  # errors that the other ranks get too
_NO_FAULT = Fault("", -1, 0)


class GivenUp(Exception):
    """The program's own exception, or its cancel."""


class Raised(NamedTuple):
    rank: int
    group: Communicator
    step: str
    error: NuvecError


class Ledger:
    """What the ranks' programs have done, which no single rank could know."""

    def __init__(self) -> None:
        self.running: set[Runner] = set()
        self.aborted: set[tuple[int, int]] = set()  # task and block, if some rank gave it up
        self.left: set[int] = set()  # the ranks that have left the job
        self.raised: list[Raised] = []
        # The context, step and rank of the untagged calls that have returned or been cancelled.
        self.done: set[tuple[bytes, str, int]] = set()
        self.losses: list[Loss] = []  # those that wait for a split


class Runner:
    """One task on one rank."""

    def __init__(self, cluster: Cluster, ledger: Ledger, rank: int) -> None:
        self.rank, self.doing = rank, "starting"
        self._cluster, self._world, self._ledger = cluster, cluster.world, ledger
        self._session = cluster.sessions[rank]
        self._group = self._session.rank.root
        self._tag: int | None = None
        self._view: Block | None = None
        self._pace = cluster.world.pace()

    def spawn(self, run: Run) -> None:
        self._run = run
        self._ledger.running.add(self)
        self._world.after(self._pace * self._world.rng.random(), self._resume)

    def main(self, scenario: Scenario) -> Run:
        group = self._group
        if scenario.keys:
            try:
                group = yield from self._wait(self._split(0, scenario.keys[self.rank], math.inf))
            except NuvecError:
                return
        for number, task in enumerate(scenario.tasks):
            runner = Runner(self._cluster, self._ledger, self.rank)
            runner._group, runner._tag = group, None if task.style == "untagged" else number
            runner.spawn(runner._task(number, task))

    def _task(self, number: int, task: Task) -> Run:
        way = self.rank % 3 if task.style == "mixed" else int(task.style not in ("blocks", "loose"))
        is_regular = task.style == "blocks"
        everything = [step for steps in task.blocks for step in steps]
        if way == 0:
            for index, steps in enumerate(task.blocks):
                self._view = None
                for prelude in (step for step in steps if step.kind == "prelude"):
                    with contextlib.suppress(NuvecError):
                        yield from self._step(prelude._replace(kind="message"))
                if not (yield from self._block((number, index), steps, is_regular)):
                    self._stop_unless(task.style != "mixed")
        elif way == 2:
            self._stop_unless((yield from self._block((number, 0), everything, is_regular)))
        else:
            try:
                for step in everything:
                    yield from self._step(step)
            except (NuvecError, GivenUp) as error:
                self._note(f"stops, with {error!r:.120}")
                self._stop_unless(task.style != "mixed" and isinstance(error, _SHARED))

    def _stop_unless(self, others_will_know: bool) -> None:
        """Where no abort is sure to reach the others, only leaving can tell them to stop."""
        if not (others_will_know or self._group.life.stopped):
            self._leave()

    def _block(self, name: tuple[int, int], steps: Any, is_regular: bool) -> Run:
        """Returns whether it ran to its end."""
        session, group, tag, aborted = self._session, self._group, self._tag, self._ledger.aborted
        assert tag is not None
        self._note(f"enters block {name}")
        view = self._view = session.enter(group, tag)
        if any(fault.kind in ("mismatch", "timeout") for step in steps for fault in step.faults):
            aborted.add(name)  # These abort it before the program knows.
        try:
            for step in steps:
                yield from self._step(step)
        except (NuvecError, GivenUp) as error:
            self._note(f"leaves block {name} with {error!r:.120}")
            if isinstance(error, AbortedError) and name not in aborted and is_regular:
                raise Violation(f"no rank aborted block {name}, but it raised {error!r}") from None
            aborted.add(name)
            session.exit(group, tag, view, "an error")
            if not isinstance(self._collective(-1, "float32", math.inf), Refusal):
                raise Violation(f"the view of the aborted block {name} took a call") from None
            return False
        self._note(f"leaves block {name}")
        session.exit(group, tag, view, None)
        return True

    def _step(self, step: Step) -> Run:
        fault = next((each for each in step.faults if each.rank == self.rank), _NO_FAULT)
        if fault.kind in ("sleep", "raise", "leave"):
            self._world.after(fault.seconds, self._resume)
            yield
        if fault.kind == "leave" and step.kind == "split":
            self._leave_once_split(len(self._group.children), self._world.now + 0.1)
        elif fault.kind == "leave":
            self._leave()
        if fault.kind == "refuse":
            self._session.do(self._group.skip, self._tag, self._view)
        if fault.kind in ("raise", "refuse"):
            raise GivenUp
        Injector(self._session).delay(fault.seconds if fault.kind == "delay" else 0)
        timeout = fault.seconds if fault.kind == "timeout" else math.inf
        patience = fault.seconds if fault.kind.startswith("cancel") else math.inf
        self.doing = f"{step.kind} {step.name}"
        me, check = self._group.rank, self._expect(step)
        if step.kind == "collective":
            dtype = "int8" if fault.kind == "mismatch" else "float32"
            call = self._collective(step.name, dtype, timeout)
        elif step.kind == "split":
            call = self._split(step.ranks[me], -me, timeout)
        elif step.kind == "message" and me == step.ranks[0]:
            call, check = self._send(step.name, step.ranks[1], timeout), lambda nothing: None
        elif step.kind == "message" and me == step.ranks[1]:
            call = self._receive(step.ranks[0], timeout)
        else:
            return
        self._note(f"starts {self.doing}" + f" ({fault.kind})" * bool(fault.kind))
        try:
            result = yield from self._wait(call, patience)
            if step.kind == "split":
                yield from self._try_out(result, step)
            else:
                check(result)
        except GivenUp:
            self._note(f"cancels {self.doing}")
            if isinstance(call, Refusal) and self._view is None:
                call.result()  # With no block, nothing else would tell the program to stop.
            if fault.kind == "cancel_block":
                raise
            if isinstance(call, Reception):  # Its message is left for the next.
                check((yield from self._wait(self._receive(step.ranks[0], math.inf))))

    def _wait(self, call: Waitable[Any], patience: float = math.inf) -> Run:
        deadline = self._world.now + patience
        waker: Any = None
        if patience < math.inf:
            self._world.at(deadline, lambda: waker and waker.wake())
        while patience and not call.poll():
            waker = self._world.waker(self._resume, self._pace)
            is_ready = call.arm(waker)
            if not is_ready:
                yield
            waker.cancel()
            if is_ready or self._world.now >= deadline:
                break
        if self._world.now >= deadline:
            call.abandon()
            self._note_done(call)
            raise GivenUp
        try:
            result = call.result()
        except NuvecError as error:
            self._ledger.raised.append(Raised(self.rank, self._group, self.doing, error))
            raise
        self._note_done(call)
        return result

    def _note_done(self, call: Waitable[Any]) -> None:
        if isinstance(call, Transfer) and call.peer == ALL and self._tag is None and not call.cause:
            self._ledger.done.add((self._group.context, self.doing, self.rank))

    def _expect(self, step: Step) -> Callable[[list[int]], None]:
        def check(names: list[int]) -> None:
            self._note(f"{self.doing} returns {names}")
            if set(names) != {step.name}:
                raise Violation(f"{self.doing} on rank {self.rank} was paired with {names}")

        return check

    # Calls

    def _enqueue(self, request: Any, timeout: float, rest: Any = None) -> Waitable[Any]:
        queue = Queue(self._session, self._group)
        return queue.enqueue(request, self._tag, self._view, timeout, rest)

    def _gather(self, name: str, row: Any, is_small: bool = False) -> Transfer:
        is_direct = is_small and self._cluster.is_direct and self._group.size >= LEAST_RANKS
        program = Program("collective", self._group.members, is_direct)
        plan = CachedPlan(name.split()[0], name.encode(), program)
        target = np.empty((self._group.size, len(row)), row.dtype)
        return Transfer(plan, row, target, row.nbytes)

    def _collective(self, name: int, dtype: str, timeout: float) -> Waitable[Any]:
        is_small = bool(name % (4 if dtype == "float32" else 3))  # Any mixture can disagree.
        call = f"{'all_sum' if is_small else 'all_gather'} {dtype}[1]"
        transfer = self._gather(call, np.array([name]), is_small)
        transfer.make_result = lambda done: done.target.ravel().tolist()  # type: ignore[union-attr]
        return self._enqueue(transfer, timeout)

    def _split(self, color: int, key: int, timeout: float) -> Waitable[Communicator]:
        row = np.array([color, key, self._world.rng.getrandbits(63)])
        steps = self._gather("split", row), self._gather("split", np.zeros(8, np.uint8))
        rest = partial(start_split, self._session, *steps)
        return self._enqueue(steps[0], timeout, rest)

    def _send(self, name: int, peer: int, timeout: float) -> Waitable[Any]:
        plan = CachedPlan("send", b"int64[1]", Program("send", (self._group.members[peer],)))
        transfer = Transfer(plan, np.array([name]), None, 16)
        transfer.peer = peer
        return self._enqueue(transfer, timeout)

    def _receive(self, peer: int, timeout: float) -> Waitable[Any]:
        plan = CachedPlan("recv", b"", Program("receive", (self._group.members[peer],)))
        receive = Reception(plan, peer, None, lambda _, data: np.frombuffer(data, int).tolist())
        return self._enqueue(receive, timeout)

    def _try_out(self, group: Communicator, step: Step) -> Run:
        """One call on a new group, which some ranks leave to the closing to flush.

        It may fail, since a rank may have given the group up.
        """
        for loss in [loss for loss in self._ledger.losses if loss.rank == self.rank]:
            self._ledger.losses.remove(loss)
            self._cluster.strike(loss)
        if self._cluster.hosts[self.rank].is_dead:
            yield
        runner = Runner(self._cluster, self._ledger, self.rank)
        runner._group, runner.doing = group, self.doing
        runner._resume = self._resume  # type: ignore[method-assign]
        with contextlib.suppress(NuvecError, GivenUp):
            call = runner._collective(step.name, "float32", math.inf)
            patience = math.inf if (self.rank + step.name) % 3 else 0
            self._expect(step)((yield from runner._wait(call, patience)))
        self._session.close(group)

    def _leave(self) -> None:
        self._note("leaves the job")
        self._ledger.left.add(self.rank)
        self._session.close(self._session.rank.root)

    def _leave_once_split(self, children: int, latest: float) -> None:
        """Between a split's two steps, which a random time would seldom hit."""
        if len(self._group.children) > children or self._world.now > latest:
            self._leave()
        else:
            self._world.after(1e-4, self._leave_once_split, children, latest)

    def _resume(self) -> None:
        if self._cluster.hosts[self.rank].is_dead or next(self._run, StopIteration):
            self._ledger.running.discard(self)

    def _note(self, text: str) -> None:
        self._world.note(self.rank, text)
