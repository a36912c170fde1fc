"""What a service does in a job with `min_size`, where ranks wait to join a group that works.

To let them in, every rank closes the group and connects again, so that any `connect` will do.
"""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

from nuvec import Group
from nuvec.api.internal import heals, session_of
from nuvec.serving.admission import Admission

logger = logging.getLogger("nuvec")

_POLL_SECONDS = 0.05


def role_of(group: Group) -> int:
    """This rank's number, where 0 is the front."""
    return group.members[group.rank] if heals(group) else group.rank


def is_whole(group: Group) -> bool:
    healing = session_of(group).healing if heals(group) else None
    return healing is None or group.size == healing.member.setup.size


def lacks_the_front(group: Group) -> bool:
    return heals(group) and group.members[0] != 0


async def stand_by(group: Group) -> None:
    """Keep a group that has no front until it fails or a rank waits to join, then close it."""
    logger.warning("the service is down until rank 0 is back")
    async with group:
        healing = session_of(group).healing
        await _until(group, lambda: bool(group.joining or (healing and healing.member.closed)))


async def make_way(group: Group, admission: Admission, patience: float) -> bool:
    """On rank 0: true once a rank waits to join and no request is under way, false on a failure.

    New requests are held back for at most `patience` seconds at a time. The next hold comes only
    when the requests that outlasted one have ended, so a stalled stream cannot stop the service.
    """
    if not heals(group):
        return False
    while await _until(group, lambda: bool(group.joining)):
        admission.hold(True)
        try:
            async with asyncio.timeout(patience):
                await _until(group, lambda: not (admission.started and group.joining))
            if group.joining:
                return True
        except TimeoutError:
            logger.warning("ranks %s wait to join until long requests have ended", group.joining)
        slow = set(admission.started if group.joining else ())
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
