"""Joins the protocol to the calls that native code makes alone: `src/native/core/strand.h`."""

import array
import struct
from typing import Protocol, get_args

from nuvec.config import launch_report
from nuvec.observe.snapshot import NativeCalls
from nuvec.protocol.communicator import Communicator
from nuvec.protocol.failure import causes
from nuvec.protocol.rank import Rank
from nuvec.wire import frames
from nuvec.wire.frames import ProtocolError
from nuvec.wire.notices import Cause, ErrorName

_CAUSE = struct.Struct("<ii23sx679sx255sx")  # nv_cause


class Strand(Protocol):
    def lend(self) -> int:
        """The address of its `nv_caller`, which stays valid for as long as this object lives."""

    def end(self, cause: bytes, farewell: bytes, /) -> None:
        """End its calls with `cause`, and the other ranks' that need this one with `farewell`."""

    def give_up_on(self, rank: int, cause: bytes, /) -> None:
        """Nothing more will come from this rank."""

    def hurry(self, seconds: float, /) -> None:
        """Fail any call that still waits this long from now."""

    def look(self) -> tuple[int, bytes, tuple[str, int, int, str, float] | None]:
        """The fields of `NativeCalls`, with the ages as doubles."""


class Strands:
    """Those of one rank that have not ended. Under the session's lock."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self.were_used = False
        self._open: dict[Communicator, Strand] = {}
        self._given_up: dict[Communicator, set[int]] = {}  # the ranks, for each open one

    def add(self, communicator: Communicator, strand: Strand) -> None:
        """Begins every link that a send may need, since dialling takes the GIL."""
        self._open[communicator], self.were_used = strand, True
        self._given_up[communicator] = set()
        # Once a split has closed, its peers then discard what they still hold of this rank's.
        communicator.life.dropped_tags.update(_tags(communicator.context))
        if not communicator.life.stopped:
            for peer in set(communicator.members) - {self._rank.job.rank}:
                self._rank.outbox.need_link(peer)
        self.review()

    def review(self) -> None:
        """Pass on what the protocol has decided since the last time."""
        for communicator, strand in list(self._open.items()):
            if cause := communicator.life.stopped:
                del self._given_up[communicator]
                self._end(communicator, self._open.pop(communicator), cause)
                continue
            departures = communicator.departures
            for rank in departures.drained & departures.causes.keys():
                if rank not in self._given_up[communicator]:
                    self._given_up[communicator].add(rank)
                    is_job = not communicator.context
                    strand.give_up_on(rank, _pack(communicator, departures.causes[rank], is_job))

    def look(self) -> dict[bytes, NativeCalls]:
        """By context."""
        return {
            communicator.context: NativeCalls(count, list(array.array("d", ages)), waiting)
            for communicator, strand in self._open.items()
            for count, ages, waiting in [strand.look()]
        }

    def on_dialled(self, peer: int, problem: Cause | None) -> None:
        if problem is None or peer in self._rank.outbox.linked:
            return
        for communicator, strand in self._open.items():
            if (rank := communicator.relay.rank_of.get(peer)) is not None:
                cause = communicator.departures.causes.get(rank)
                cause = cause or Cause(problem.error, problem.what)
                strand.give_up_on(rank, _pack(communicator, cause))

    def on_call_failed(self, data: bytes, now: float) -> None:
        """That has ended every strand, so the whole job fails. Raises `ProtocolError`."""
        root = self._rank.root
        culprit, is_departure, *texts = _CAUSE.unpack(data)
        error, what, advice = (text.partition(b"\0")[0].decode(errors="replace") for text in texts)
        if error not in get_args(ErrorName) or culprit >= root.size:
            raise ProtocolError("a farewell with no reason")
        cause = Cause(error, what, advice, (culprit,) if culprit >= 0 else ())
        # The others may still be finishing what a rank did before it left.
        if not (is_departure or root.life.stopped):
            root.fail(cause, now)
        if culprit != root.rank:
            launch_report.record(error, self._rank.in_job(cause.ranks), is_split=False)
            launch_report.record_delivery(causes.to_error(cause))

    def _end(self, communicator: Communicator, strand: Strand, cause: Cause) -> None:
        farewell = _pack(communicator, cause)
        if cause is causes.CLOSED:
            is_job = self._rank.root.life.stopped is causes.CLOSED
            farewell = _pack(
                communicator, causes.left(communicator.rank, communicator.name), is_job
            )
        strand.end(_pack(communicator, cause), farewell)


def _tags(context: bytes) -> list[bytes]:
    """That of a strand's calls, and those of its two kinds of note."""
    tag = frames.strand_id(context)
    return [tag[:-1] + bytes([tag[-1] ^ kind]) for kind in range(3)]


def _pack(communicator: Communicator, cause: Cause, is_departure: bool = False) -> bytes:
    culprit = cause.ranks[0] if cause.ranks else -1
    if not causes.is_inherited(cause) and 0 <= culprit < communicator.size:
        culprit = communicator.members[culprit]
    texts = (text.encode(errors="replace") for text in (cause.error, cause.what, cause.advice))
    return _CAUSE.pack(culprit, is_departure, *texts)
