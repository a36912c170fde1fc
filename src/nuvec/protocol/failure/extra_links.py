"""The loss of a link between two ranks that are not neighbours in the job's ring.

1. A lost rank always has its neighbours as witnesses. So a report about any other link is set
   aside, and only the two ends of that link judge it.
2. An end that does not *need* the link stops using it, and the group stays healthy. Messages and a
   split group's ring need a link for good, and a collective while it is in flight.
3. Once an end needs it, now or later, the reports count there, and its verdict fails the group.
4. Native code that makes calls alone takes every report for a loss. So a rank that has such calls
   sets none aside.
"""

from nuvec.protocol.actions import Outbox
from nuvec.protocol.failure.failure_detector import Report


class ExtraLinks:
    def __init__(self, outbox: Outbox, rank: int, size: int) -> None:
        self._outbox, self._rank, self._size = outbox, rank, size
        self._aside: dict[tuple[int, int], Report] = {}  # the first by each witness of a suspect

    def set_aside(self, report: Report) -> bool:
        """Returns whether it is about such a link."""
        if (report.witness - report.suspect) % self._size in (0, 1, self._size - 1):
            return False
        self._aside.setdefault((report.witness, report.suspect), report)
        return True

    def far_end(self, report: Report) -> int | None:
        """The peer, if the link is this rank's."""
        ends = {report.witness: report.suspect, report.suspect: report.witness}
        return ends.get(self._rank)

    def take_what_counts(self) -> list[Report]:
        outbox = self._outbox
        return [
            self._aside.pop(ends)
            for ends, report in list(self._aside.items())
            if outbox.keeps_ring or self.far_end(report) in outbox.needed
        ]
