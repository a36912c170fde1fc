"""A receive from any rank.

1. It is one receive per sender, each in call order with that sender's others.
2. As soon as one of them has a message, the rest are withdrawn. Of several, the one whose message
   has waited longest is chosen, so no sender starves.
3. It fails when those from all other ranks have. A sender that has left is no error while others
   remain, unless it left by an exception: the message that is awaited may be one that it never
   sent.
4. It makes no links, since a sender does. But once two ranks have left, the ring is cut, and only
   a link can bring word that a further one has.
"""

from collections.abc import Sequence

from nuvec.protocol.calls.matching import Receive
from nuvec.protocol.communicator import Communicator
from nuvec.protocol.failure import causes


class Wildcard:
    def __init__(self, communicator: Communicator, receives: Sequence[Receive]) -> None:
        self.chosen: Receive | None = None
        self._communicator, self._receives = communicator, receives

    @property
    def has_lost_its_message(self) -> bool:
        """Whether an abort has voided the message that it had chosen."""
        chosen = self.chosen
        return chosen is not None and chosen.is_live and chosen in chosen.mailbox.waiting

    def choose(self) -> None:
        """Call when one of its receives may have a message, or may have ended."""
        if self.chosen:
            return
        oldest = None
        for receive in self._receives:
            if receive.mailbox.has_one_for(receive) and not (
                oldest and oldest.arrival <= receive.arrival
            ):
                oldest = receive
        if chosen := oldest or self._ended():
            self.keep_only(chosen)

    def keep_only(self, chosen: Receive | None) -> None:
        self.chosen = chosen
        for receive in self._receives:
            if receive is not chosen and receive.is_live:
                receive.abandoned = True
                self._communicator.requests.withdraw(receive)

    def abandon(self) -> None:
        """A message that it has claimed already goes back, for the next receive."""
        if chosen := self.chosen or next((each for each in self._receives if each.is_live), None):
            self.keep_only(chosen)
            if chosen.is_live or chosen.message:
                self._communicator.on_abandoned(chosen)

    def _ended(self) -> Receive | None:
        """The one whose error it has to raise, if it is not worth waiting."""
        for receive in self._receives:
            if receive.is_live and self._counts(receive):
                break
        else:
            return self._failed()
        if crashed := self._communicator.departures.crashed:
            return next((r for r in self._receives if r.cause and r.peer in crashed), None)
        return None

    def _counts(self, receive: Receive) -> bool:
        """Whether it is worth waiting for. A rank's own is only in a group of one."""
        return receive.peer != self._communicator.rank or self._communicator.size == 1

    def _failed(self) -> Receive:
        """The one whose error says most. That a sender has left says least."""
        left = self._communicator.departures.causes.values()
        counted = list(filter(self._counts, self._receives))
        telling = [each for each in counted if each.cause and each.cause not in left]
        chosen = (telling or counted)[0]
        if chosen.cause and chosen.cause.error == "GroupTimeoutError" and not self._is_stopped():
            senders = [each.peer for each in telling]
            chosen.cause = causes.no_message(senders, self._communicator.name, chosen.timeout)
        return chosen

    def _is_stopped(self) -> bool:
        return self._communicator.life.stopped is not None
