"""What can go wrong with a rank or a link, on demand. Each takes effect before it returns."""

import math
import numbers

from nuvec.api.group import Group
from nuvec.api.internal import ctrl_c
from nuvec.testing.rank import Rank, rank_of


@ctrl_c.protected
def kill(group: Group) -> None:
    """End the rank of `group` as SIGKILL would: the others raise `PeerLostError` at once.

    With `processes=True` it is SIGKILL. In one process the rank's code goes on: its calls raise
    `PeerLostError` too, and calling `init_backend()` stands for starting it again.
    """
    rank_of(group).kill()


@ctrl_c.protected
def freeze(group: Group) -> None:
    """Suspend the rank as SIGSTOP would: the others raise `PeerLostError` after their timeout.

    With `processes=True` it is SIGSTOP. In one process the rank's calls wait until the others have
    given it up, and then it is as if killed.
    """
    rank_of(group).freeze()


@ctrl_c.protected
def cut(a: Group, b: Group | int) -> None:
    """Cut the link between two ranks: after the timeout, all raise `PeerLostError` with both ends.

    `b` is the other rank's group, or its number in `a`. The two must have a link, as a ring's
    neighbours do. A group that is formed afterwards finds the link mended.
    """
    rank = rank_of(a)
    peer = _peer(rank, a, b)
    if peer == rank.number:
        raise ValueError(f"a link has two ends, but both of these are rank {peer}")
    if not _are_linked(rank, peer):
        raise ValueError(
            f"ranks {rank.number} and {peer} have no link to cut. Choose two neighbours."
        )
    rank.surroundings.cut(rank.number, peer)


@ctrl_c.protected
def delay(group: Group, seconds: float) -> None:
    """Make the rank slow but alive: each of its collectives and sends starts `seconds` late.

    The others wait, and fail only where a call has a `timeout=`. `delay(group, 0)` ends it.
    """
    rank = rank_of(group)
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"seconds must be a number, not {seconds!r}")
    if not 0 <= seconds < math.inf:
        raise ValueError(f"seconds must be finite and not negative, not {seconds!r}")
    rank.delay(float(seconds))


def _peer(rank: Rank, group: Group, other: Group | int) -> int:
    """The number of `other` in the whole job, since `group` may have been split from it."""
    if isinstance(other, Group):
        if rank_of(other).surroundings is not rank.surroundings:
            raise ValueError("these two groups belong to different jobs, so they have no link")
        return rank_of(other).number
    if isinstance(other, bool) or not isinstance(other, numbers.Integral):
        raise TypeError(f"expected a nuvec.Group or a rank's number, not {type(other).__name__}")
    if not 0 <= other < group.size:
        raise ValueError(f"a group of {group.size} has no rank {other}")
    return group.members[other]


def _are_linked(rank: Rank, peer: int) -> bool:
    return rank.place_of(peer) in rank.sessions[-1].traffic()
