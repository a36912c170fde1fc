"""Which way a communicator's small collectives go: round the ring, or direct over extra links.

    ring ──all are linked, first vote──▶ direct ──a link is lost, second vote──▶ ring, for good

1. A rank with a TCP link to a neighbour *wants* the direct route at its first small collective.
   All then dial their higher partners, and each says when it has links to all of its partners. A
   dial that fails leaves that unsaid, and the ring serves.
2. A vote names, per tag, the first position for which the voter has chosen no route. The new route
   begins at the highest of those, so no rank has started a call beyond it on the old one.
3. A call is *held* until its route is known, with all that are behind it: from this rank's vote
   until the last, and while an abort leaves its position open. The programs need do nothing.
4. A rank that *retires* votes no more. A vote that it has not cast then changes nothing.
5. A call on the direct route needs every link to a partner, and never starts once one is lost.

Ranks are numbered as in the communicator, and peers as in the job.
"""

import enum
import logging
from collections import deque

from nuvec.plans.steps import Place
from nuvec.protocol.actions import Log, Outbox, Start
from nuvec.protocol.calls.request_table import RequestTable
from nuvec.protocol.calls.requests import ALL, Request
from nuvec.protocol.calls.tags import TagState, TagTable
from nuvec.protocol.calls.trimming import Trimmer
from nuvec.protocol.relay import Relay
from nuvec.wire.frames import ProtocolError
from nuvec.wire.notices import MAX_TAGS, Linked, LinksWanted, NoMoreSwitches, Switch

_VOTES = 2  # to the direct route, and back


class Route(enum.Enum):
    RING = enum.auto()
    DIRECT = enum.auto()


class Routes:
    def __init__(
        self,
        outbox: Outbox,
        relay: Relay,
        tags: TagTable,
        requests: RequestTable,
        trimmer: Trimmer,
    ) -> None:
        self.held: dict[bytes, deque[Request]] = {}  # by topic, in call order
        self._outbox, self._relay, self._tags = outbox, relay, tags
        self._requests, self._trimmer = requests, trimmer
        self._partners: set[int] = set()  # the peers, once the direct route is wanted
        self._has_made_small_call = self._is_retired = False
        self._linked: set[int] = set()  # the ranks that have said so
        self._cast = 0  # how many votes this rank has cast
        self._voters: list[set[int]] = [set() for _ in range(_VOTES)]
        self._possible = _VOTES  # how many of the votes can still be completed

    @property
    def steady_route(self) -> Route | None:
        """That of every untagged call from now until the next event, if they have the same."""
        state = self._tags.untagged
        if self.held or state.count < max(state.switches):
            return None
        route = self._route_at(state, state.count)
        return None if route is Route.DIRECT and self._partners & self._outbox.lost else route

    def choose(self, request: Request) -> Route | None:
        """For a collective that has taken its place. With `None`, it waits for a `Start`."""
        if request.signature.direct and not self._has_made_small_call:
            self._has_made_small_call = True
            may_gain = self._relay.neighbours() - self._outbox.sharing
            if may_gain and self._outbox.allows_extra_links and not self._partners:
                self._relay.tell_all(LinksWanted(self._relay.context))
                self.on_wanted()
        route = None if self._first_held(request.topic) else self._route_of(request)
        if route is None:
            self.held.setdefault(request.topic, deque()).append(request)
        return route

    def release(self, topic: bytes) -> None:
        """Start a topic's held calls, as far as they now have a route."""
        while (request := self._first_held(topic)) and (route := self._route_of(request)):
            self._outbox.add(Start(self.held[topic].popleft(), route is Route.DIRECT))

    def retire(self) -> None:
        if not self._is_retired and self._relay.rank in self._linked:
            self._relay.tell_all(NoMoreSwitches(self._relay.context, self._cast))
        self._is_retired = True
        self.on_no_more_switches(self._cast)

    # Links

    def on_wanted(self) -> None:
        relay = self._relay
        if self._outbox.keeps_ring or not self._outbox.allows_extra_links:
            self.retire()
        if not (self._partners or self._is_retired):
            place = Place(relay.rank, relay.size)
            self._partners = {relay.members[rank] for rank in place.partners()}
            for peer in sorted(self._partners):
                if peer > relay.members[relay.rank]:  # Of two dials, one would be cut short.
                    self._outbox.want_link(peer)
            self.on_link()

    def on_link(self) -> None:
        relay, is_ready = self._relay, self._partners and self._partners <= self._outbox.linked
        if is_ready and not self._is_retired and relay.rank not in self._linked:
            relay.tell_all(Linked(relay.context))
            self.on_linked(relay.rank)

    def uses(self, peer: int) -> bool:
        """Whether a call that has started and not finished goes over the link to this peer."""
        held = {request for queue in self.held.values() for request in queue}
        return peer in self._partners and any(
            self._route_at(state, request.position) is Route.DIRECT
            for request in self._requests.transfers.values()
            if request.peer == ALL and request.signature.direct and request not in held
            if (state := self._requests.state_of(request))
        )

    def on_link_lost(self, peer: int) -> None:
        if peer not in self._partners:
            return
        if self._cast:
            self._vote_up_to(_VOTES)
        else:
            self.retire()

    # Notices

    def on_linked(self, rank: int) -> None:
        self._linked.add(rank)
        if len(self._linked) == self._relay.size:
            self._vote_up_to(1)

    def on_switch(self, rank: int, notice: Switch) -> None:
        """Raises `ProtocolError`."""
        if not 0 <= notice.vote < _VOTES:
            raise ProtocolError("a vote on no change of route")
        self._count(rank, notice)
        self._vote_up_to(notice.vote + 1)

    def on_no_more_switches(self, votes: int) -> None:
        self._possible = min(self._possible, votes)
        self._release_all()

    # Votes

    def _vote_up_to(self, votes: int) -> None:
        relay = self._relay
        while self._cast < votes and not self._is_retired:
            entries = [
                (
                    state.id,
                    (self._trimmer.base(state.id), self._first_unrouted(state) - state.origin),
                )
                for state in self._tags
            ]
            for end in range(MAX_TAGS, len(entries) + MAX_TAGS, MAX_TAGS):
                part = dict(entries[end - MAX_TAGS : end])
                notice = Switch(relay.context, self._cast, part, is_last=end >= len(entries))
                relay.tell_all(notice)
                self._count(relay.rank, notice)
            self._cast += 1
        self._release_all()

    def _first_unrouted(self, state: TagState) -> int:
        first = self._first_held(state.topic)
        return first.position if first else state.count

    def _count(self, rank: int, notice: Switch) -> None:
        for tag_id, (base, position) in notice.positions.items():
            state = self._tags.open_id(tag_id)
            position += self._trimmer.shift(tag_id, base) + state.origin
            switches = list(state.switches)
            switches[notice.vote] = max(switches[notice.vote], position)
            state.switches = tuple(switches)
            self._tags.tidy(state)
        if notice.is_last:
            self._voters[notice.vote].add(rank)
            if notice.vote and len(self._voters[notice.vote]) == self._relay.size:
                self._log_losses()

    def _log_losses(self) -> None:
        """Only now is it certain that no rank was lost with them."""
        rank = self._relay.rank
        for peer in sorted(self._partners & self._outbox.lost):
            text = (
                f"rank {rank} has lost its extra link to rank {self._relay.rank_of[peer]}, "
                "so small collectives go round the ring again"
            )
            self._outbox.add(Log(logging.WARNING, text))

    # The route of one call

    def _release_all(self) -> None:
        for topic in list(self.held):
            self.release(topic)

    def _first_held(self, topic: bytes) -> Request | None:
        if (queue := self.held.get(topic)) is None:
            return None
        while queue and not self._requests.is_live(queue[0]):
            queue.popleft()
        if queue:
            return queue[0]
        del self.held[topic]
        return None

    def _route_of(self, request: Request) -> Route | None:
        if not request.signature.direct:
            return Route.RING
        state = self._requests.state_of(request)
        if state is None or state.paused:
            return None
        route = self._route_at(state, request.position)
        if route is Route.DIRECT and (lost := self._partners & self._outbox.lost):
            self._outbox.need_link(min(lost))
            return None
        return route

    def _route_at(self, state: TagState, position: int) -> Route | None:
        route = Route.RING
        for vote in range(min(self._cast, self._possible)):
            if position < state.switches[vote]:
                break
            if len(self._voters[vote]) < self._relay.size:
                return None
            route = Route.RING if vote else Route.DIRECT
        return route
