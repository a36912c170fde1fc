"""How linked ranks learn that the whole group is there, and whom to blame if it never is.

Each end of a link sends a `Status` on every change and at a steady interval. A status with `ready`
is its sender's last: the bytes after it are the engine's.

On a ring, a rank tells each neighbour how many ranks it reaches on its other side, itself included.
Once the count from the left comes to the ring's size, every link exists.

    0 --1--> 1 --2--> 2 --3--> 3      rank 3 reaches three ranks; its own dial closes the ring

Each rank then tries its extra links, unless the direct route is ruled out already. A second count
goes round to the right, of the ranks whose attempt is settled. Once that comes to the size, a rank
has heard every rank's outcome, and is ready.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from nuvec.errors import GroupTimeoutError
from nuvec.wire.handshake import NO_JOB, Terms, Verdict

STATUS_INTERVAL = 0.25  # seconds between statuses; sending also exposes a half-open connection
LENGTH = struct.Struct("!I")
MAX_STATUS = 1 << 18
MAX_NOTE = 1000
LEFT, RIGHT = 0, 1
RAISE_FORM_TIMEOUT = "if ranks start slowly, raise form_timeout (NUVEC_DISTRIBUTED_FORM_TIMEOUT)."


class Status(msgspec.Struct, frozen=True, omit_defaults=True):
    ready: bool = False
    reach: int = 0  # how many ranks are linked in a row behind the sender, itself included
    job: bytes = NO_JOB
    note: str = ""  # why the next link after those ranks is missing, for error messages
    direct: bool = False  # one of those ranks has the address of a non-neighbour
    tcp: bool = False  # one of those ranks has a link that is not shared memory
    settled: int = 0  # how many of them in a row, from the sender, are done with their extra links
    ring_only: bool = False  # some rank has ruled out the direct route
    same_path: tuple[int, ...] = ()  # in a ring of two, the wires with one path both ways
    missing: tuple[int, ...] = ()  # in a star, the ranks that rank 0 still waits for
    addresses: tuple[str, ...] = ()  # in a star, where each rank is


def frame(message: object) -> bytes:
    """`message` as MessagePack, after its length."""
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body


def decode_status(body: bytes) -> Status:
    """Raises `ValueError` if `body` is no status."""
    try:
        return msgspec.msgpack.decode(body, type=Status)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None


class RankClaim:
    """The process that holds a rank number. Tells its restart from a duplicate of that rank."""

    _PROOF_OF_LIFE = 3 * STATUS_INTERVAL  # longer than a dead holder's last status stays in flight
    _SILENCE = 12 * STATUS_INTERVAL
    _MAX_RIVALS = 1024

    def __init__(self, holder: bytes, now: float) -> None:
        self._holder = holder
        self._rivals: dict[bytes, float] = {}  # when each other process first claimed the rank
        self.heard_at = now

    def judge(self, claimant: Terms, now: float) -> Verdict:
        if claimant.instance == self._holder or now - self.heard_at > self._SILENCE:
            return Verdict.WELCOME
        if len(self._rivals) >= self._MAX_RIVALS:
            self._rivals.clear()
        outlived = (
            self.heard_at - self._rivals.setdefault(claimant.instance, now) > self._PROOF_OF_LIFE
        )
        return Verdict.DUPLICATE if outlived else Verdict.BUSY


@dataclass
class _Side:
    linked: bool = False
    is_tcp: bool = False
    heard: Status = Status()  # noqa: RUF009 (frozen)
    # The status with the greatest reach so far. A timeout's message uses it, since by then the
    # neighbours may have timed out too and closed their links.
    best: Status = Status()  # noqa: RUF009


class RingForming:
    """One rank's view of a forming ring. Sides are `LEFT` (accepted) and `RIGHT` (dialled)."""

    def __init__(self, rank: int, size: int, job: bytes, *, direct: bool, ring_only: bool) -> None:
        """`job` becomes the ring's id if this is rank 0. With `ring_only`, no link is tried."""
        self._rank, self._size, self._own_job, self._own_direct = rank, size, job, direct
        self._sides = (_Side(), _Side())
        self._ready = False
        self._ring_only = ring_only  # It is never taken back, and never changes once ready.
        self._has_extra_links = False

    @property
    def job(self) -> bytes:
        return self._own_job if self._rank == 0 else self._sides[LEFT].heard.job

    @property
    def direct(self) -> bool:
        """Whether any rank could dial a non-neighbour."""
        return self._own_direct or self._sides[LEFT].heard.direct

    @property
    def wants_extra_links(self) -> bool:
        """Whether to have them, or to be making them. Those of an earlier `job` will not do."""
        return not self._ring_only and (self._ready or self._is_whole)

    @property
    def _is_whole(self) -> bool:
        is_linked = all(side.linked for side in self._sides)
        return is_linked and self._sides[LEFT].heard.reach >= self._size

    @property
    def _is_settled(self) -> bool:
        return self._ring_only or self._has_extra_links

    def linked(self, side: int, is_tcp: bool = True) -> None:
        self._sides[side].linked, self._sides[side].is_tcp = True, is_tcp

    def tried(self, has_extra_links: bool) -> bool:
        """Take in the outcome of this rank's own attempt. False if both links must be dropped."""
        self._has_extra_links = has_extra_links
        self._ring_only |= not has_extra_links
        return self._review()

    def hear(self, side: int, status: Status) -> bool:
        """Take in a neighbour's status. False if both links must be dropped."""
        this, job = self._sides[side], self.job
        this.heard = status
        if status.reach >= this.best.reach:
            this.best = status
        if not self._ready:
            self._ring_only |= status.ring_only
            self._has_extra_links &= self._is_whole and self.job == job
        return self._review()

    def _review(self) -> bool:
        left, right = (each.heard for each in self._sides)
        if not all(each.linked for each in self._sides):
            return not (left.ready or right.ready)  # it saw a ring that has broken since
        if not self._ready:
            self._ring_only |= self._is_whole and not left.tcp
            self._ready = self._is_settled and left.settled >= self._size
        if not self._ready and right.ready and self._settled < self._size:
            # The count that made the right rank ready has fallen, so a link has broken since. A
            # ready rank reads no more from a ready neighbour, and may never see that for itself.
            return False
        outcomes = {(each.job, each.ring_only) for each in (left, right) if each.ready}
        return not self._ready or outcomes <= {(self.job, self._ring_only)}

    @property
    def _settled(self) -> int:
        return min(self._sides[LEFT].heard.settled + 1, self._size) if self._is_settled else 0

    def broken(self, side: int) -> bool:
        """Forget a link. False if the other must be dropped too: `ready` cannot be taken back."""
        committed = self._ready or any(each.heard.ready for each in self._sides)
        self._sides[side].linked, self._sides[side].heard = False, Status()
        self._ready = self._has_extra_links = False
        return not committed

    def status(self, side: int, note: str, same_path: tuple[int, ...] = ()) -> Status:
        """What to tell `side`. `note` is this rank's own problem with its other side."""
        status = Status(job=self.job, direct=self.direct, ring_only=self._ring_only)
        if self._ready:
            size = self._size
            return replace(
                status, ready=True, reach=size, tcp=True, settled=size, same_path=same_path
            )
        behind = self._sides[1 - side]
        return replace(
            status,
            reach=min(behind.heard.reach + 1, self._size),
            note=(behind.heard.note if behind.heard.reach else note)[:MAX_NOTE],
            tcp=behind.heard.tcp or (behind.linked and behind.is_tcp),
            settled=self._settled if side == RIGHT else 0,
        )

    def timeout_error(
        self, timeout: float, addresses: Sequence[str], notes: tuple[str, str]
    ) -> GroupTimeoutError:
        """The error for running out of time. `notes` holds this rank's own problem on each side."""
        rank, size = self._rank, self._size
        left, right = (side.best for side in self._sides)
        if left.reach + right.reach >= size:  # every link has existed, so one was lost again
            left, right = (side.heard for side in self._sides)
        unreached = [(rank + step) % size for step in range(right.reach + 1, size - left.reach)]
        if unreached:
            ranks = sorted(unreached)
            what = f"{name_ranks(ranks, addresses)} did not join"
        elif left.reach + right.reach < size:
            ends = [(rank + right.reach) % size, (rank + right.reach + 1) % size]
            ranks = sorted(set(ends) - {rank})
            what = " could not link to ".join(name_ranks([end], addresses) for end in ends)
        else:
            neighbours = zip(((rank - 1) % size, (rank + 1) % size), self._sides, strict=True)
            ranks = sorted({peer for peer, side in neighbours if not side.heard.ready})
            what = f"{name_ranks(ranks, addresses)} stopped answering"
        details = [
            right.note if right.reach else notes[RIGHT],
            left.note if left.reach else notes[LEFT],
        ]
        return timed_out(timeout, what, details, ranks)


def name_ranks(ranks: Sequence[int], addresses: Sequence[str]) -> str:
    """Such as "rank 1 (192.0.2.2:32324), rank 2"."""
    names = [f"rank {r} ({addresses[r]})" if addresses[r] else f"rank {r}" for r in ranks[:8]]
    return ", ".join(names) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")


def timed_out(
    timeout: float, what: str, details: Sequence[str], ranks: Sequence[int]
) -> GroupTimeoutError:
    lines = [
        f"the group did not form within {timeout:g} s: {what}.",
        *(detail for detail in details if detail),
        "Check that every rank is running and that no firewall blocks its port; "
        + RAISE_FORM_TIMEOUT,
    ]
    return GroupTimeoutError("\n".join(lines), ranks)
