"""What a service does in a job with `min_size`, where ranks ask to join or leave a working group.

For either, every rank closes the group and connects again, so that any `connect` will do.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Collection
from functools import partial

from nuvec import Group, PeerLostError
from nuvec.api.internal import healing_of, heals
from nuvec.serving.admission import Admission, Ticket

logger = logging.getLogger("nuvec")

_POLL_SECONDS = 0.05


def role_of(group: Group) -> int:
    """This rank's number, where 0 is the front."""
    return group.members[group.rank] if heals(group) else group.rank


def is_whole(group: Group) -> bool:
    healing = healing_of(group) if heals(group) else None
    return healing is None or group.size == healing.member.setup.size


def lacks_the_front(group: Group) -> bool:
    return heals(group) and group.members[0] != 0


async def stand_by(group: Group) -> None:
    """Keep a group that has no front until it fails or a rank waits to join, then close it."""
    logger.warning("the service is down until rank 0 is back")
    async with group:
        healing = healing_of(group)
        await _until(group, lambda: bool(group.joining or (healing and healing.member.closed)))


def shortage(group: Group, leaving: Collection[int]) -> PeerLostError | None:
    """Why no group can form once these ranks have left, if none can."""
    healing = healing_of(group)
    assert healing is not None
    rest, job = group.size + len(group.joining) - len(leaving), healing.member
    if rest >= (job.options.min_size or 0) and 2 * rest >= job.setup.size:
        return None
    ranks = sorted(group.members[rank] for rank in leaving)
    return PeerLostError(f"ranks {ranks} have left, and the {rest} that remain are too few", ranks)


def leave_the_job(group: Group) -> None:
    """After closing a group. The others would wait `form_timeout` for this rank to form again."""
    if healing := healing_of(group):
        healing.halt()


async def make_way(
    group: Group,
    leaving: Collection[int],
    admission: Admission,
    patience: float,
    resumes: bool,
    is_draining: Callable[[], bool],
) -> bool:
    """On rank 0: true once a rank waits to join or leave and no request minds, false on a failure.

    New requests are held back for at most `patience` seconds at a time. The next hold comes only
    when the requests that outlasted one have ended, so a stalled stream cannot stop the service.
    Requests that resume only pause for the `load`. A rank that joins waits that long to spare them.
    """

    def is_wanted() -> bool:
        # A signal often reaches all ranks at once, and a last `load` would only delay their end.
        return bool(group.joining or leaving) and not is_draining()

    def can_spare(accepted: set[Ticket]) -> bool:
        return not shortage(group, leaving) or accepted.isdisjoint(admission.tickets)

    while heals(group) and await _until(group, is_wanted):
        # If the service is about to go down, the requests that only wait get their turn first.
        await _until(group, partial(can_spare, set(admission.tickets)))
        if resumes and group.health() and not shortage(group, leaving):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await _until(group, lambda: bool(leaving or not admission.running))
            if group.health() and is_wanted() and not shortage(group, leaving):
                return True
            continue
        admission.hold(True)
        try:
            async with asyncio.timeout(patience):
                works = await _until(group, lambda: not (admission.started and is_wanted()))
            if works and is_wanted():
                return True
        except TimeoutError:
            logger.warning("ranks wait to join or leave until long requests have ended")
        slow = set(admission.started if is_wanted() else ())
        if group.health():
            admission.hold(False)
        await _until(group, partial(admission.started.isdisjoint, slow))
    return False


async def _until(group: Group, condition: Callable[[], bool]) -> bool:
    """Returns whether the group still works."""
    if group.health() and not condition():
        failure = asyncio.ensure_future(group.wait_failed())
        try:
            while not (failure.done() or condition()):
                await asyncio.wait([failure], timeout=_POLL_SECONDS)
        finally:
            failure.cancel()
    return bool(group.health())
