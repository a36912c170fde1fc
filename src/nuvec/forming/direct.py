"""Links between ranks that are not neighbours, made on demand.

Both ends may dial at once, so the lower rank chooses. On each dial's control connection:

    higher rank -- OFFER --> lower rank      from here on the higher rank waits for the outcome
    higher rank <- CHOSEN -- lower rank      for the first offer only; the others are closed
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import anyio

from nuvec.config.addresses import Address
from nuvec.config.options import Options
from nuvec.errors import NoRouteError, NuvecError
from nuvec.forming.condition import Condition
from nuvec.net import service, sockets
from nuvec.net.dialler import Dialler, WireRoute
from nuvec.net.listener import Handlers, Listener, resume_handlers, status_handlers
from nuvec.net.mending import Mender
from nuvec.net.network import Link, Network
from nuvec.net.pending import PendingLink
from nuvec.net.stream import Stream, receive_exactly
from nuvec.wire.forming import name_ranks
from nuvec.wire.handshake import Terms, Verdict

_OFFER, _CHOSEN = b"O", b"C"
_SHARE_OF_TIMEOUT = 0.9  # so that the error comes within the timeout, not just after it


class _Attempt:
    """The dialling of one peer, which all the tasks that wait for it share."""

    def __init__(self, dialler: Dialler, deadline: float) -> None:
        self.dialler = dialler
        self.scope = anyio.CancelScope(deadline=deadline)
        self.failure: str | None = None


class RingNetwork(Network):
    """A formed ring, which keeps listening for direct links. Owned by the service loop.

    On a JACCL ring, `links` is the side channel, which carries no data.
    """

    def __init__(
        self,
        terms: Terms,
        options: Options,
        hosts: list[list[Address]],
        addresses: list[str],
        links: list[Link],
        listener: Listener,
        *,
        anyone_dials: bool,
        extra_links: Sequence[Link] = (),
    ) -> None:
        super().__init__(terms.rank, terms.size, addresses, links)
        self._terms = terms
        self._options, self._hosts, self._listener = options, hosts, listener
        self._anyone_dials = anyone_dials
        self.extra_links = list(extra_links)
        self._linked = {link.peer: link for link in (*links, *extra_links) if link.data}
        self._attempts: dict[int, _Attempt] = {}
        self._candidates: dict[tuple[int, bool], PendingLink] = {}  # by peer, and whether accepted
        self._change = Condition()
        self._is_linking, self._closed = True, False
        self._all_formed_by = anyio.current_time() + options.form_timeout
        take = functools.partial(self._consider, accepted=True)
        listener.hand_over(Handlers(terms, self._admit, take, self._fail))
        listener.also_serve(resume_handlers(terms, self._mender_for, self._fail))
        for link in self._linked.values():
            self._watch(link)
        listener.also_serve(status_handlers(terms, lambda everyone: self.survey(everyone)))

    async def connect(self, peer: int) -> None:
        """Return once a link to `peer` has been given to `on_link`, or raise `NoRouteError`.

        A dial that is under way gets its full time again. Cancelling only stops the wait.
        """
        if peer == self.rank or not 0 <= peer < self.size:
            raise ValueError(f"rank {self.rank} of {self.size} cannot link to rank {peer}")
        if peer not in self._linked and not self._closed:
            attempt = self._attempts.get(peer) or self._start_attempt(peer)
            attempt.scope.deadline = self._deadline()
            while peer not in self._linked and not self._closed:
                if attempt.failure is not None:
                    raise self._no_route(peer, attempt.failure)
                await self._change.wait()
        if self._closed:
            raise self._no_route(peer, "The group is closed.")
        self._deliver()

    def stop_waiting_for_forming(self) -> None:
        self._all_formed_by = -math.inf

    def stop_listening(self) -> None:
        super().stop_listening()
        self._listener.close()
        sockets.lingering.discard(self.stop_listening)

    def stop_linking(self) -> bool:
        self._is_linking = False
        if not self._listener.closed:  # A peer may yet resume a wire, for this rank's last bytes.
            sockets.lingering.add(self.stop_listening)
        for attempt in self._attempts.values():
            attempt.scope.cancel()
        return not (self._attempts or self._candidates or self._new_links)

    def close(self) -> None:
        self._closed = True
        self.stop_listening()
        self.stop_linking()
        for pending in self._candidates.values():
            pending.close()
        for link in (*self.links, *self._linked.values()):
            link.close()
        self._new_links.clear()
        self._change.notify_all()

    def _mender_for(self, peer: int) -> Mender | None:
        return self._linked[peer].mender if peer in self._linked else None

    def _watch(self, link: Link) -> None:
        if not (mender := link.mender):
            return
        mender.on_error = self._fail
        if addresses := [address for address in self._hosts[link.peer] if address.port]:
            terms = dataclasses.replace(self._terms, target=link.peer)
            mender.way_back = WireRoute(terms, self._options, mender.instance, addresses, 0)

    def _admit(self, caller: Terms) -> Verdict:
        is_wanted = self._is_linking and caller.rank not in self._linked
        return Verdict.WELCOME if is_wanted else Verdict.BUSY

    def _deadline(self) -> float:
        return anyio.current_time() + self._options.timeout * _SHARE_OF_TIMEOUT

    def _start_attempt(self, peer: int) -> _Attempt:
        attempt = _Attempt(Dialler(self._terms, self._options, peer), self._deadline())
        self._attempts[peer] = attempt
        service.spawn(self._run_attempt(peer, attempt))
        return attempt

    async def _run_attempt(self, peer: int, attempt: _Attempt) -> None:
        addresses = [address for address in self._hosts[peer] if address.port]
        failure = "" if addresses else "The hostfile has only a placeholder for it."
        try:
            with attempt.scope:
                if addresses:
                    await self._dial(peer, addresses, attempt)
                elif self._anyone_dials and self._is_linking and not self._listener.closed:
                    await anyio.sleep_forever()  # the peer's own dial may still arrive
        except NuvecError as error:  # another job has that address
            failure = f"That is because {error}"
        except Exception as error:
            failure = f"Dialling it raised {error!r}."
            self._fail(error)
        finally:
            attempt.failure = failure or attempt.dialler.problem
            del self._attempts[peer]
            self._change.notify_all()

    async def _dial(self, peer: int, addresses: list[Address], attempt: _Attempt) -> None:
        timeout = min(sockets.CONNECT_TIMEOUT, self._options.timeout / 2)
        for pause in sockets.backoff():
            while (peer, False) in self._candidates:
                await self._change.wait()
            if pending := await attempt.dialler.dial(addresses, timeout):
                self._consider(pending, accepted=False)
            elif attempt.dialler.was_busy and anyio.current_time() < self._all_formed_by:
                attempt.scope.deadline = self._deadline()  # the peer may still be forming
            await anyio.sleep(pause)

    def _consider(self, pending: PendingLink, *, accepted: bool) -> None:
        place = (pending.peer.rank, accepted)
        if not self._is_linking:
            pending.close()
            return
        if stale := self._candidates.get(place):  # replaced by a newer dial
            stale.close()
        self._candidates[place] = pending
        service.spawn(self._settle(place, pending))

    async def _settle(self, place: tuple[int, bool], pending: PendingLink) -> None:
        """Keep `pending` as the link to its peer if it is chosen, and close it otherwise."""
        peer, kept = pending.peer.rank, False
        try:
            chosen = await self._is_chosen(peer, pending.control)
            current = self._candidates.get(place) is pending
            if chosen and current and peer not in self._linked and not self._closed:
                self._linked[peer], kept = pending.link(), True
                self._watch(self._linked[peer])
                self._new_links.append(self._linked[peer])
                if attempt := self._attempts.get(peer):
                    attempt.scope.cancel()
                service.call_soon(self._deliver)
        except Exception as error:
            self._fail(error)
        finally:
            if self._candidates.get(place) is pending:
                del self._candidates[place]
            if not kept:
                pending.close()
            self._change.notify_all()

    async def _is_chosen(self, peer: int, stream: Stream) -> bool:
        try:
            if self.rank > peer:
                await stream.send(_OFFER)
                return await receive_exactly(stream, 1) == _CHOSEN
            if await receive_exactly(stream, 1) != _OFFER or peer in self._linked:
                return False
            # The buffer is empty, so this never waits, and no other dial can be chosen meanwhile.
            await stream.send(_CHOSEN)
        except OSError:
            return False
        return True

    def _no_route(self, peer: int, cause: str) -> NoRouteError:
        return NoRouteError(
            f"rank {self.rank} has no route to {name_ranks([peer], self.addresses)}. {cause} "
            "Ranks that are not neighbours need an address at which one can reach the other; "
            "without one, use a collective, or pass the data from neighbour to neighbour."
        )
