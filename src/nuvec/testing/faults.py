"""What can go wrong with a rank or a link, on demand. Each takes effect before it returns."""

import math
import numbers

from nuvec.api.group import Group
from nuvec.api.internal import ctrl_c
from nuvec.net import service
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
def cut(a: Group, b: Group | int, *, wire: int | None = None) -> None:
    """Cut the link between two ranks: after the timeout, all raise `PeerLostError` with both ends.

    `b` is the other rank's group, or its number in `a`. The two must have a link, as a ring's
    neighbours do. A group that is formed afterwards finds the link mended.

    With `wire`, only that one of `a.stats()["links"][b]["wires"]` is cut, and calls go on while
    another is left.
    """
    rank = rank_of(a)
    peer = _peer(rank, a, b)
    if peer == rank.number:
        raise ValueError(f"a link has two ends, but both of these are rank {peer}")
    if not _are_linked(rank, peer):
        raise ValueError(
            f"ranks {rank.number} and {peer} have no link to cut. Choose two neighbours."
        )
    if wire is None or not _cut_wire(rank, peer, wire):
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


def _cut_wire(rank: Rank, peer: int, wire: int) -> bool:
    """Returns whether the link has another."""
    if isinstance(wire, bool) or not isinstance(wire, numbers.Integral):
        raise TypeError(f"wire must be an integer, not {wire!r}")
    mender = rank.injectors[-1].mender_of(peer)
    link = f"the link between ranks {rank.number} and {peer}"
    if mender is None:
        raise ValueError(f"{link} has no wires of nuvec's own. Use the ring, and ask for wires=2.")
    if not 0 <= wire < len(mender.wires):
        raise ValueError(f"{link} has {len(mender.wires)} wire(s), so none is number {wire}")

    async def cut_on_service_loop() -> None:
        mender.cut(wire)

    service.spawn(cut_on_service_loop()).result()
    return not all(each.is_cut for each in mender.wires)


def _are_linked(rank: Rank, peer: int) -> bool:
    return rank.injectors[-1].is_linked(peer)
