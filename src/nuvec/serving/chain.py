"""A service's own messages. Orders go down from rank 0, and reports go up to it.

Each rank passes them on to the next, so neighbours are enough, and an idle rank only waits in a
receive. A new group has new links, so nothing of an old one can turn up under these tags.

order     ("regroup", leaving), ("stop", number), and those of `requests.py` and `watch.py`
report    ("drain",), ("leave", rank), ("failed", number, failure), ("strayed",),
          ("stranded", number, failure), and those of `requests.py` and `watch.py`
either    ("exit", seconds). It goes both ways round the ring, to get past a rank that is blocked
line-up   see `batches.py`. A thread reads these, so they have a tag of their own
"""

import math
from collections.abc import Coroutine
from typing import Any

import numpy as np

from nuvec import Group
from nuvec.api.internal import leave_out_of_stats

TAG = "nuvec.serving"
LINEUPS = f"{TAG}/line-ups"


class Chain:
    """Sending never waits or raises. A failure of the group shows in a receive."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.is_last = group.rank + 1 == group.size
        self.gets_reports = group.size > 2 or not self.is_last
        # The time that a rank is idle would hide which rank the others wait for.
        leave_out_of_stats(group, TAG, LINEUPS)

    async def meet(self, epoch: int) -> int:
        """The highest epoch, once every rank is ready to serve. `watch.py` bounds this wait."""
        return int(await self.group.all_max(np.array(epoch), tag=TAG, timeout=math.inf))

    def down(self, order: object, tag: str = TAG) -> None:
        if not self.is_last:
            self.group.send_object(order, self.group.rank + 1, tag=tag, timeout=math.inf).close()

    def up(self, *report: object) -> None:
        above = (self.group.rank - 1) % self.group.size
        self.group.send_object(report, above, tag=TAG, timeout=math.inf).close()

    def both_ways(self, order: list[Any]) -> None:
        self.down(order)
        if self.group.size > 2 and self.group.rank != 1:
            self.up(*order)

    def next_order(self, tag: str = TAG) -> Coroutine[Any, Any, Any]:
        return self.group.recv_object(self.group.rank - 1, tag=tag, timeout=math.inf)

    def next_report(self) -> Coroutine[Any, Any, Any]:
        below = (self.group.rank + 1) % self.group.size
        return self.group.recv_object(below, tag=TAG, timeout=math.inf)
