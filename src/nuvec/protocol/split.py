"""Splitting a group: gather the colours, make the missing links, and confirm that they exist.

1. Both parts are collectives of the parent, and both take their place at the call, under the
   caller's tag. So whatever ends a collective ends a split, wherever it has come to.
2. A rank makes its new communicator before it confirms. So none can use the new group before all
   can hear its notices.
3. A rank may still leave the new group before another has made it. So a split keeps the goodbyes
   that come during its first part, and its communicator is given its own. A context starts as its
   split's topic does, and only those are kept: no later split on that topic can end meanwhile.
4. A new communicator that the program will never get is closed.
"""

import hashlib
from collections.abc import Sequence

from nuvec.protocol.actions import Confirm, Outbox
from nuvec.protocol.calls.requests import Request
from nuvec.protocol.communicator import Communicator, Job
from nuvec.protocol.failure import causes
from nuvec.wire import notices
from nuvec.wire.notices import Cause, Goodbye, Notice, Relayed

_PREFIX = 4  # of a context's 12 bytes


class Split:
    def __init__(self, parent: Communicator, gather: Request, confirm: Request) -> None:
        self.parent, self.gather, self.confirm = parent, gather, confirm
        self.child: Communicator | None = None
        self.dialling: set[int] = set()
        self.early: list[tuple[int, Notice]] = []  # with their senders
        self._ranks: list[int] = []  # the child's, in the parent
        self._problem = ""

    def on_early_notice(self, sender: int, notice: Notice) -> None:
        """It is for a group that this rank does not have. Raises `ProtocolError`."""
        if notice.context[:_PREFIX] == self.gather.topic[:_PREFIX]:
            inner = notices.decode(notice.notice) if isinstance(notice, Relayed) else notice
            if isinstance(inner, Goodbye):
                self.early.append((sender, notice))

    def on_gathered(self, outbox: Outbox, job: Job, rows: Sequence[Sequence[int]]) -> Communicator:
        """`rows` has each rank's colour, key and a random number."""
        parent = self.parent
        color = rows[parent.rank][0]
        order = sorted((row[1], rank) for rank, row in enumerate(rows) if row[0] == color)
        self._ranks = [rank for _, rank in order]
        digest = hashlib.sha256(parent.context + repr((color, rows)).encode()).digest()
        context = self.gather.topic[:_PREFIX] + digest[_PREFIX:12]
        members = tuple(parent.members[rank] for rank in self._ranks)
        child = self.child = parent.children[context] = Communicator(outbox, job, context, members)
        self.dialling = child.relay.neighbours() - outbox.linked
        for peer in sorted(child.relay.neighbours()):
            outbox.need_link(peer)
        self._confirm_if_linked(outbox)
        return child

    def on_dialled(self, outbox: Outbox, peer: int, problem: Cause | None) -> None:
        if peer in self.dialling:
            self.dialling.remove(peer)
            self._problem = self._problem or (problem.what if problem else "")
            self._confirm_if_linked(outbox)

    def on_confirmed(self, problems: Sequence[str]) -> None:
        """`problems` has what each rank confirmed with."""
        if problem := next((problems[rank] for rank in self._ranks if problems[rank]), None):
            self.confirm.cause = causes.no_route(problem)

    def _confirm_if_linked(self, outbox: Outbox) -> None:
        if not self.dialling:
            outbox.add(Confirm(self.confirm, self._problem))
