"""Untagged collectives belong to one task at a time.

1. While a task waits for one, a call from another task is an overlap: the ranks might have made
   the two in either order.
2. A task that has been cancelled since its last call no longer counts as waiting.
3. An adapter whose library orders calls by itself may turn the guard off.

A thread stands in for a task where there is none.
"""

from collections.abc import Callable

from nuvec.protocol.calls.requests import Request


class TaskGuard:
    __slots__ = "awaited", "cancels", "cancels_of", "is_off", "owner_id", "yield_at"

    def __init__(self, cancels_of: Callable[[object], int]) -> None:
        """`cancels_of` says how often a task has been asked to cancel."""
        self.awaited: dict[Request, object] = {}  # each with the task that made it
        self.owner_id = -1  # of that task, or the last
        self.cancels_of = cancels_of
        self.cancels = 0  # at its latest call
        self.is_off = False
        # Calls that never sleep would keep the loop to themselves, so one yields from this time on.
        self.yield_at = 0.0

    def admit(self, request: Request, task: object) -> Request | None:
        """Returns the request that this one overlaps, if any."""
        if id(task) != self.owner_id:
            for first, owner in self.awaited.items():
                if self.cancels_of(owner) <= self.cancels and not self.is_off:
                    return first
                break
            self.awaited.clear()
            self.owner_id = id(task)
        self.awaited[request] = task
        self.cancels = self.cancels_of(task)
        return None
