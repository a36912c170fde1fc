"""From reports of lost connections to who is lost: a rank, or the link between two.

Every rank sees every report, and applies the same rules:

1. A rank that two others have lost is lost.
2. Two ranks that have lost each other are both alive, so their link is lost. A rank that hears
   itself reported answers with such a report.
3. A rank that one other has lost, and that has not answered after a short grace, is lost.
"""

import math
from typing import NamedTuple

from nuvec.wire.control import Reason

# An end of file is nearly always a death, so it is given less time to be contradicted.
_GRACE_AFTER_CLOSING = 0.1
_GRACE = 0.25
# An answer may have to go all round a ring. There a death has two witnesses, and never waits.
_GRACE_IN_A_RING = 0.6
# A rank that is this late to decide has been held up, and may have an answer yet to read or to get.
_LATE = 0.1


class Report(NamedTuple):
    witness: int
    suspect: int
    reason: int
    detail: str = ""


class Loss(NamedTuple):
    ranks: tuple[int, ...]  # one rank, or both ends of a link
    report: Report


class FailureDetector:
    def __init__(self, rank: int, size: int, in_a_ring: bool) -> None:
        """`in_a_ring` if every rank has control connections to two others."""
        self.decide_at = math.inf  # when the grace ends
        self.stopped = False  # it has decided, or is not to
        self._second_grace = 0.0  # until it has been given
        self._rank, self._size, self._in_a_ring = rank, size, in_a_ring
        self._reports: dict[tuple[int, int], Report] = {}  # the first by each witness of a suspect

    def on_report(self, report: Report, now: float) -> None:
        if not self._reports:
            closed = _GRACE_AFTER_CLOSING if report.reason == Reason.CLOSED else _GRACE
            self._second_grace = _GRACE_IN_A_RING if self._in_a_ring else closed
            self.decide_at = now + self._second_grace
        self._reports.setdefault((report.witness, report.suspect), report)

    def decide(self, now: float, unacknowledged: bool = False) -> Loss | None:
        """The loss, once, as soon as it is certain or the grace is over.

        `unacknowledged` says that the peers' kernels have not confirmed what was sent to them.
        """
        if self.stopped or not self._reports:
            return None
        if now > self.decide_at + _LATE and self._second_grace:
            self.decide_at, self._second_grace = now + self._second_grace, 0.0
        if now >= self.decide_at:
            loss: Loss | None = self._certain() or self._after_grace(unacknowledged)
        else:
            # This rank's answer may have come too late. If so, the others' decision follows soon.
            loss = None if self._has_answered() else self._certain()
        if loss:
            self.stopped, self.decide_at = True, math.inf
        return loss

    def _certain(self) -> Loss | None:
        accusations = [r for r in self._reports.values() if r.reason != Reason.ACCUSED]
        for report in accusations:
            witnesses = [other for other in accusations if other.suspect == report.suspect]
            if len(witnesses) > 1 or report.witness == report.suspect:
                return Loss((report.suspect,), report)
        for report in accusations:
            if (report.suspect, report.witness) in self._reports:
                return Loss(tuple(sorted((report.witness, report.suspect))), report)
        return None

    def _has_answered(self) -> bool:
        """Whether this rank has heard itself reported, as one does that was suspended."""
        reports = self._reports.values()
        return any(r.witness == self._rank and r.reason == Reason.ACCUSED for r in reports)

    def _after_grace(self, unacknowledged: bool) -> Loss:
        first = next(iter(self._reports.values()))
        # There is no third rank to ask, but a suspended process's kernel would still acknowledge.
        if self._size == 2 and first.reason == Reason.SILENT and unacknowledged:
            return Loss((1 - self._rank, self._rank), first)
        return Loss((first.suspect,), first)
