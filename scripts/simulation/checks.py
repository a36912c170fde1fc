"""Running a scenario, and what must hold afterwards.

1. A call that returned was paired with its true counterparts, and only a block that some rank
   gave up raised `AbortedError`. The program checks those as it runs.
2. Every call ended, and so did closing.
3. The ranks blame the same culprit, and the right one. So does every call that raised.
4. Nothing is left in memory.
"""

import contextlib
import logging
import math
from collections.abc import Iterator
from unittest import mock

from nuvec import NoRouteError, PeerLostError
from nuvec.protocol.aborts import tagging
from nuvec.protocol.calls import flow_control, trimming
from nuvec.protocol.communicator import Communicator
from nuvec.protocol.failure import causes
from nuvec.wire import frames
from scripts.simulation.host import TIMEOUT, Cluster
from scripts.simulation.program import Ledger, Raised, Runner
from scripts.simulation.scenario import Loss, Scenario
from scripts.simulation.world import Violation, World

_FOREVER = 40 * TIMEOUT
_LINK_LOSSES = "cut", "reset"


@contextlib.contextmanager
def small_limits() -> Iterator[None]:
    """So that a handful of calls fills the window, and trims the tags."""
    with (
        mock.patch.multiple(flow_control, WINDOW=0, BATCH_BYTES=100),
        mock.patch.object(trimming, "IDLE_TAGS", 1),
        mock.patch.object(logging.getLogger("nuvec"), "disabled", True),
    ):
        yield


def violation_in(scenario: Scenario, trace: list[str] | None = None) -> str | None:
    """What goes wrong, if anything does. Call it inside `small_limits`."""
    world = World(scenario.timing)
    world.trace = trace
    try:
        remembered = 0 if scenario.forgets else tagging.REMEMBERED
        with mock.patch.object(tagging, "REMEMBERED", remembered):
            _run(world, scenario)
    except Exception as error:
        return str(error) if isinstance(error, Violation) else f"nuvec raised {error!r}"
    return None


def _run(world: World, scenario: Scenario) -> None:
    cluster, ledger = Cluster(world, scenario.size, scenario.isolated, scenario.is_direct), Ledger()
    for rank in range(scenario.size):
        runner = Runner(cluster, ledger, rank)
        runner.spawn(runner.main(scenario))
    for loss in scenario.losses:
        if loss.at == math.inf:
            ledger.losses.append(loss)
        else:
            world.after(loss.at, cluster.strike, loss)
    _run_calls(cluster, ledger)
    # Long enough for a dial or a heartbeat to time out, or else for a sweep.
    world.run(world.now + (2.5 * TIMEOUT if scenario.losses or scenario.isolated else 1.6))
    alive = [rank for rank in range(scenario.size) if not _is_dead(cluster, rank)]
    for raised in ledger.raised:
        if not _is_fair(raised, cluster, ledger, scenario):
            raise Violation(f"wrong blame: {raised.step} on rank {raised.rank}, {raised.error!r}")
    if not ledger.left:
        _check_blame(cluster, scenario, alive)
        _check_memory(cluster, scenario)
    for rank in alive:
        session = cluster.sessions[rank]
        world.after(0.01 * world.rng.random(), session.close, session.rank.root)
    world.run(world.now + 3 * TIMEOUT)
    if still_open := [rank for rank in alive if not cluster.hosts[rank].is_released]:
        raise Violation(f"closing never ended on ranks {still_open}")


def _run_calls(cluster: Cluster, ledger: Ledger) -> None:
    cluster.world.run(cluster.world.now + _FOREVER, lambda: not ledger.running)
    if stuck := sorted((r.rank, r.doing) for r in ledger.running if not _is_dead(cluster, r.rank)):
        raise Violation(f"calls never ended: {stuck}")


def _is_healthy(cluster: Cluster) -> bool:
    groups = (group for each in cluster.sessions for group in each.rank.communicators.values())
    return not any(group.life.error for group in groups)


def _is_dead(cluster: Cluster, rank: int) -> bool:
    return cluster.hosts[rank].is_dead


def _check_blame(cluster: Cluster, scenario: Scenario, alive: list[int]) -> None:
    errors = [cluster.sessions[rank].rank.root.life.error for rank in alive]
    if any(errors) and not all(errors):
        raise Violation(f"only some ranks know that the group has failed: {errors}")
    blamed = {frozenset(error.ranks) for error in errors if isinstance(error, PeerLostError)}
    culprits = set()
    for kind, rank, _, distance in cluster.struck:
        ends = [rank, (rank + distance) % scenario.size]
        culprits = {frozenset(ends[:1] if kind in ("crash", "freeze") else ends)}
        if scenario.size == 2 and kind == "reset":  # With no third rank, it looks like a death.
            culprits = {frozenset([0]), frozenset([1])}
    if not blamed <= culprits or (culprits and not any(errors)):
        raise Violation(f"{scenario.losses} was blamed on {blamed}")


def _is_fair(raised: Raised, cluster: Cluster, ledger: Ledger, scenario: Scenario) -> bool:
    _, group, step, error = raised
    if isinstance(error, NoRouteError):
        return bool(scenario.isolated)
    if not isinstance(error, PeerLostError):
        return True
    is_inherited = causes.INHERITED in str(error)
    blamed = {rank if is_inherited else group.members[rank] for rank in error.ranks}
    if "has left the group" not in str(error):
        return any(blamed <= _culprits(loss, scenario.size) for loss in cluster.struck)
    if "and after it" not in str(error) and (group.context, step, *blamed) in ledger.done:
        return not cluster.struck  # It had done its part, so something else held the call up.
    # Every rank closes the groups that the tasks split off.
    return blamed <= ledger.left or (step.startswith("split") and bool(group.context))


def _culprits(loss: Loss, size: int) -> set[int]:
    is_link = loss.kind in _LINK_LOSSES
    return {loss.rank, (loss.rank + loss.distance * is_link) % size}


def _check_memory(cluster: Cluster, scenario: Scenario) -> None:
    groups = [list(session.rank.communicators.values()) for session in cluster.sessions]
    if not _is_healthy(cluster):
        return
    for engine, session, communicators in zip(cluster.engines, cluster.sessions, groups):  # noqa: B905
        is_splitting = session.rank.gathering or session.rank.splits
        if len(communicators) > 1 + bool(scenario.keys) or is_splitting:
            raise Violation(f"rank {engine.rank} has a half-made group")
        # With no block, a rank may never learn of an abort, or may stop with calls outstanding.
        unsettled = {
            frames.tag_id(communicators[-1].context, number)
            for number, task in enumerate(scenario.tasks)
            if task.style in ("plain", "mixed")
        }
        held = [*engine.topics, *engine.unexpected, *engine.paused]
        held += [t for t, box in session.driver.inboxes.items() if box.is_tagged or box.slots]
        for group in communicators:
            held += _tags_in_use(group)
        if any(topic[: frames.TAG_BYTES] not in unsettled for topic in held):
            raise Violation(f"rank {engine.rank} still holds something of a tag")


def _tags_in_use(group: Communicator) -> Iterator[bytes]:
    """A message that has been received may stay until its credit fills a batch."""
    requests, window = group.requests, group.requests.window
    yield from (request.topic for request in requests.transfers.values())
    yield from (request.topic for _, request in requests.deadlines.watched.values())
    uncredited = {request.topic[: frames.TAG_BYTES] for request in window.unclaimed.values()}
    for state in group.tags.busy.values():
        is_excused = state is group.tags.untagged or state.id in uncredited
        has_mail = not all(mailbox.is_empty for mailbox in state.mailboxes.values())
        if state.aborting or has_mail or not is_excused:
            yield state.id
    if group.rank == 0:
        yield from [*group.tags.idle, *dict(group.tags.indices.items())][trimming.IDLE_TAGS + 1 :]
