"""One communicator's calls in flight, and the one place where they are ended.

1. A request ends once: finished, or with a cause.
2. Whoever ends a collective or a send ends those queued behind it too, or has paused the tag.
   Otherwise the next would start, and the peer would take it for the one that was dropped.
3. They are dropped from the last to the first, for the same reason.
"""

from collections.abc import Iterable

from nuvec.protocol.actions import Drop, Outbox, Wake
from nuvec.protocol.calls.deadlines import Deadlines
from nuvec.protocol.calls.flow_control import Window
from nuvec.protocol.calls.matching import Mailbox, Receive
from nuvec.protocol.calls.requests import ALL, Request
from nuvec.protocol.calls.tags import TagState, TagTable
from nuvec.protocol.relay import Relay
from nuvec.wire.frames import TAG_BYTES
from nuvec.wire.notices import Cause


class RequestTable:
    def __init__(self, outbox: Outbox, relay: Relay, tags: TagTable) -> None:
        self.transfers: dict[int, Request] = {}  # unfinished collectives and sends, by serial
        self.window = Window(outbox, relay)
        self.deadlines = Deadlines(outbox, relay.size)
        self._outbox, self._tags, self._context = outbox, tags, relay.context

    def state_of(self, request: Request) -> TagState | None:
        tags = self._tags
        return tags.untagged if request.tag is None else tags.busy.get(request.topic[:TAG_BYTES])

    def is_live(self, request: Request) -> bool:
        if isinstance(request, Receive):
            return request.is_live
        return request.serial in self.transfers

    def on_finished(self, request: Request) -> None:
        """The engine has finished a collective or a send."""
        if self.transfers.pop(request.serial, None):
            if request.block and request.serial not in self.window.unclaimed:
                self.forget(request)
            elif self.deadlines.watched or self.deadlines.surveys:
                self.deadlines.clear(request)

    def on_credit(self, peer: int, serials: list[int]) -> None:
        for serial in serials:
            if (send := self.window.unclaimed.get(serial)) and send.peer == peer:
                self.window.release(send)
                self.transfers.pop(serial, None)
                self.forget(send)
        self.window.refill(peer)

    def end(self, requests: Iterable[Request], cause: Cause) -> None:
        """End requests, given in call order, with an error. One that has ended keeps its own."""
        peers = set()
        for request in reversed(list(requests)):
            if self.is_live(request):
                request.cause = cause
                # Its caller may look only when the group, and so the trace, has ended.
                if (tracer := self._outbox.tracer) and not request.abandoned:
                    tracer.on_ended(self._context, request, cause.error)
            if isinstance(request, Receive):
                self.withdraw(request)
                self._outbox.add(Wake(request))
                continue
            if self.transfers.pop(request.serial, None):
                self._outbox.add(Drop(request))
            if request.peer != ALL:
                self.window.release(request)
                peers.add(request.peer)
            self.forget(request)
        for peer in peers:
            self.window.refill(peer)

    def on_starved(self, mailbox: Mailbox) -> None:
        """A mailbox that is closed has been given all that it will ever get."""
        assert mailbox.end is not None
        self.end(mailbox.receives() if mailbox.paused else mailbox.waiting, mailbox.end)

    def withdraw(self, receive: Receive) -> None:
        state = self.state_of(receive)
        if state and (mailbox := state.mailboxes.get(receive.peer)):
            mailbox.remove(receive)
        self.forget(receive)

    def forget(self, request: Request) -> None:
        """Remove what is left of it. Untagged mailboxes stay, since there is one per rank."""
        if self.deadlines.watched or self.deadlines.surveys:
            self.deadlines.clear(request)
        if (block := request.block) and (state := self._tags.busy.get(request.topic[:TAG_BYTES])):
            block.requests.pop(request, None)
            if block is not state.block or block.cause:
                state.prune(block)
            if state.mailboxes and (box := state.mailboxes.get(request.peer)) and box.is_empty:
                del state.mailboxes[request.peer]
            self._tags.tidy(state)
