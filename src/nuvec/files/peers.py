"""How the ranks of one broadcast, or of the loading of a model, find each other, and keep in step.

1. One collective, made at the call, pairs it with the other ranks' and gives it a random tag. All
   the rest goes under that tag, so it can meet no other call. The ranks' shortest `op_timeout`
   bounds the wait until all have come to that tag, and nothing later.
2. A fault on one rank's disk is sent in place of that rank's next answer, so every rank raises the
   same error at the same step.
3. A lost rank ends every rank's calls by itself. Anything else, such as a cancel, aborts the tag.
"""

import contextlib
import copy
import math
import secrets
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import msgspec

from nuvec.api.group import Group
from nuvec.api.internal import (
    Started,
    block_for,
    is_aborted,
    is_view,
    op_timeout_of,
    show_disk_wait,
    untagged,
    wait,
    waitable_of,
)
from nuvec.errors import GroupClosedError, MismatchError, PeerLostError
from nuvec.files.errors import Fault

T = TypeVar("T")

_TAG = "nuvec.files.broadcast"
_POLL_SECONDS = 0.05  # how soon a rank that is waiting notices that it should stop


class Cancelled(Exception):
    """The other ranks see this in their `AbortedError`."""


class Introduction(msgspec.Struct, array_like=True):
    root: int | None  # unless the arguments were refused
    random_id: str
    op_timeout: float


class _Answer(msgspec.Struct, array_like=True):
    value: msgspec.Raw
    fault: tuple[str, bytes, int, str] | None


def introduce(group: Group, root: int | None) -> Started[list[Introduction]]:
    own = Introduction(root, secrets.token_hex(16), op_timeout_of(group))
    if is_view(group):
        return group.all_gather_object(own, type=Introduction)
    with group.tagged(_TAG) as view:
        return view.all_gather_object(own, type=Introduction)


def _agreed_tag(name: str, introductions: list[Introduction]) -> str:
    roots = [each.root for each in introductions]
    if len(set(roots)) > 1:
        rows = [
            f"  rank {rank}: {'a wrong argument' if root is None else f'root={root}'}"
            for rank, root in enumerate(roots)
        ]
        raise MismatchError(
            "\n".join([f"the ranks disagree on {name}.", *rows, "The group is healthy."])
        )
    return f"nuvec.{name} {introductions[0].random_id}"


class Peers:
    """Its steps have no timeout, since a rank may rightly read its disk for minutes.

    So the status shows the time since its last `check` or `wait`, as a wait for the disk.
    """

    def __init__(
        self, view: Group, caller: Group, cancelled: threading.Event, shown: tuple[str, str]
    ) -> None:
        """`view` has the broadcast's own tag, and `caller` is the group or view that was given."""
        self.view, self._caller, self._cancelled, self._shown = view, caller, cancelled, shown
        self._fault: Fault | None = None
        self.has_failed = False  # whether every rank is raising the same error

    def close(self) -> None:
        show_disk_wait(self.view, None)

    def meet(self, introductions: list[Introduction]) -> None:
        """The introductions may have timed out on one rank just as they ended well on this one."""
        self.check_caller()
        self.wait(self.view.barrier(timeout=min(each.op_timeout for each in introductions)))

    def check(self) -> None:
        """For long work between calls. Raises if the broadcast has ended, here or elsewhere."""
        show_disk_wait(self.view, self._shown)
        self.check_caller()
        if error := self.view.health().error:
            raise copy.copy(error)  # The group's own would keep these frames, and their arrays.
        if is_aborted(self.view):
            wait(self.view.barrier())  # It raises the cause.

    def check_caller(self) -> None:
        if self._cancelled.is_set():
            raise Cancelled("the broadcast was cancelled")
        if is_aborted(self._caller):
            wait(self._caller.barrier())  # It raises the cause, and sends nothing.

    def wait(self, call: Started[T]) -> T:
        waitable = waitable_of(call)
        show_disk_wait(self.view, None)
        try:
            while not (waitable.poll() or block_for(waitable.arm, _POLL_SECONDS)):
                self.check_caller()
        except BaseException:
            call.close()
            raise
        show_disk_wait(self.view, self._shown)
        return wait(call)

    def attempt(self, work: Callable[[], T]) -> T | None:
        """Do it, unless this rank has had a fault. A fault is kept for its next answer."""
        try:
            return None if self._fault else work()
        except Fault as fault:
            self._fault = fault
            return None

    def answer(self, value: object) -> Started[list[bytes]]:
        fault = self._fault.args if self._fault else None
        data = msgspec.msgpack.encode((value, fault))
        return self.view.all_gather_object(data, type=bytes, timeout=math.inf)

    def answers(self, call: Started[list[bytes]], type: Any) -> list[Any]:
        """Every rank's value, as `type` or `None`. Raises the first rank's `FileError`, if any."""
        answers = [msgspec.msgpack.decode(data, type=_Answer) for data in self.wait(call)]
        for rank, answer in enumerate(answers):
            if answer.fault:
                self.has_failed = True
                raise Fault(*answer.fault).as_error(rank) from self._fault
        return [msgspec.msgpack.decode(answer.value, type=type | None) for answer in answers]

    def step(self, work: Callable[[], object] | None, type: Any = bool) -> list[Any]:
        """Each rank does its `work`, if it has any, and all get all the results."""
        value = self.attempt(work) if work else None
        self.check_caller()
        return self.answers(self.answer(value), type)


@contextlib.contextmanager
def meeting(
    group: Group,
    introductions: list[Introduction],
    cancelled: threading.Event,
    shown: tuple[str, str],
) -> Iterator[tuple[Peers, str]]:
    """Gives the peers and their tag. `shown` is the call's name and text, for the status."""
    tag = _agreed_tag(shown[0], introductions)
    with untagged(group).tagged(tag) as view:
        peers = Peers(view, group, cancelled, shown)
        try:
            peers.meet(introductions)
            yield peers, tag
            return
        except Exception as error:
            if not (peers.has_failed or isinstance(error, PeerLostError | GroupClosedError)):
                raise
            failure = error  # Every rank is about to learn of it, and an abort could come first.
        finally:
            peers.close()
    raise failure
