"""Forming a star: every rank dials rank 0, the root.

The root tells the ranks that are there who is missing. Once nobody is, each says `ready`, and the
root's own `ready` comes last, so a rank that is lost before then is simply waited for again.
"""

import itertools
import socket
from collections.abc import Sequence

import anyio
import msgspec

from nuvec.config.addresses import Address
from nuvec.config.options import Options
from nuvec.errors import ConfigError
from nuvec.forming.all_gather import Star
from nuvec.forming.exchange import StatusExchange
from nuvec.forming.forming import Forming, Loan, new_listener, new_terms, with_id
from nuvec.net import names, sockets
from nuvec.net.dialler import Dialler
from nuvec.net.listener import Handlers
from nuvec.net.pending import PendingLink
from nuvec.wire.forming import MAX_NOTE, Status, name_ranks, timed_out
from nuvec.wire.handshake import Purpose, Terms, Verdict

__all__ = ["Purpose", "Star", "form_star"]


async def form_star(
    coordinator: Address,
    rank: int,
    size: int,
    options: Options,
    *,
    purpose: Purpose,
    listener: socket.socket | None = None,
    deadline: float | None = None,
    fallbacks: Sequence[Address] = (),
    loan: Loan | None = None,
) -> Star:
    """Return once every rank is linked to rank 0, which has then stopped listening.

    `listener` is a bound socket for rank 0 to use, and to close, in place of `coordinator`.
    `deadline`, on anyio's clock, stands in for `options.form_timeout` from now.
    `fallbacks` are more addresses of rank 0, which are dialled in turn with `coordinator`.

    Raises `ConfigError`, `AuthenticationError` or `GroupTimeoutError`. Those, and cancelling,
    leave no socket open.
    """
    if deadline is None:
        deadline = anyio.current_time() + options.form_timeout
    terms = with_id(new_terms(purpose, rank, size, 1, options), loan)
    listeners = [listener] if listener else []
    if rank == 0:
        return await _Root(coordinator, terms, options, listeners, loan).form(deadline)
    sockets.close_all(listeners)
    return await _Leaf(coordinator, terms, options, fallbacks).form(deadline)


class _Root(Forming[Star]):
    def __init__(
        self,
        address: Address,
        terms: Terms,
        options: Options,
        listeners: list[socket.socket],
        loan: Loan | None,
    ) -> None:
        self._terms = terms
        self._address, self._timeout = address, options.form_timeout
        handlers = Handlers(terms, self._admit, self._take, self._finish, self._finish)
        self._listener = new_listener(handlers, options, listeners, loan)
        self._exchanges: dict[int, StatusExchange] = {}  # by rank
        self._addresses = [str(address)] + [""] * (terms.size - 1)
        self._status = Status()
        self._met_at: list[names.Endpoint] = []

    async def _work(self) -> None:
        await self._listener.open([self._address])
        self._met_at = self._listener.endpoints
        self._advance()

    def _admit(self, caller: Terms) -> Verdict:
        exchange = self._exchanges.get(caller.rank)
        if self._outcome is not None or (exchange is not None and exchange.finished):
            return Verdict.BUSY
        return exchange.claim.judge(caller, anyio.current_time()) if exchange else Verdict.WELCOME

    def _take(self, pending: PendingLink) -> None:
        if self._admit(pending.peer) is not Verdict.WELCOME:
            pending.close()
            return
        rank = pending.peer.rank
        self._drop(rank)
        self._addresses[rank] = pending.hosts[1]
        self._exchanges[rank] = StatusExchange(pending, self._own_status, self._changed)
        self._tasks.start_soon(self._exchanges[rank].run)
        self._advance()

    def _own_status(self) -> Status:
        if not self._status.missing:
            return self._status
        return msgspec.structs.replace(self._status, note=self._listener.problem[:MAX_NOTE])

    def _changed(self, exchange: StatusExchange) -> None:
        if self._outcome is None and (exchange.broken or exchange.heard.ready):
            if exchange.broken:
                self._drop(exchange.pending.peer.rank)
            self._advance()

    def _drop(self, rank: int) -> None:
        if rank in self._exchanges:
            for dropped in list(self._exchanges) if self._status.ready else [rank]:
                self._exchanges.pop(dropped).close()

    def _advance(self) -> None:
        exchanges, before = self._exchanges.values(), self._status
        if len(exchanges) < self._terms.size - 1:
            self._status = Status(missing=self._missing())
        elif not all(exchange.heard.ready for exchange in exchanges):
            self._status = Status(reach=self._terms.size, missing=self._missing())
        elif not all(exchange.finished for exchange in exchanges):
            self._status = Status(ready=True, addresses=tuple(self._addresses))
        else:
            self._listener.close()
            pending_links = [self._exchanges[rank].pending for rank in sorted(self._exchanges)]
            star = Star(self._terms, self._addresses, pending_links, self._timeout)
            star.met_at = self._met_at
            self._finish(star)
            return
        if self._status != before:
            for exchange in exchanges:
                exchange.refresh()

    def _missing(self) -> tuple[int, ...]:
        # Prefer the ranks that never came: the others may just have timed out waiting for them.
        ranks = range(1, self._terms.size)
        return (
            tuple(rank for rank in ranks if not self._addresses[rank])
            or tuple(rank for rank in ranks if rank not in self._exchanges)
            or tuple(rank for rank in ranks if not self._exchanges[rank].heard.ready)
        )

    def _timeout_error(self) -> Exception:
        missing = self._missing() or [r for r, each in self._exchanges.items() if not each.finished]
        what = f"{name_ranks(missing, self._addresses)} did not join rank 0 at {self._address}"
        return timed_out(self._timeout, what, [self._listener.problem], missing)

    def _abandon(self) -> None:
        self._listener.close()
        for exchange in self._exchanges.values():
            exchange.close()


class _Leaf(Forming[Star]):
    def __init__(
        self, root: Address, terms: Terms, options: Options, fallbacks: Sequence[Address]
    ) -> None:
        self._roots = itertools.cycle([root, *fallbacks])
        self._root, self._terms, self._timeout = root, terms, options.form_timeout
        self._dialler = Dialler(terms, options, 0, on_shortage=self._finish)
        self._exchange: StatusExchange | None = None
        self._heard = Status()  # outlives the link, as the root may time out first

    async def _work(self) -> None:
        if self._root.port == 0:
            raise ConfigError(
                f"rank {self._terms.rank} cannot dial rank 0 at {self._root}: port 0 is a "
                "placeholder. Give every rank the same real port."
            )
        for pause in sockets.backoff():
            self._root = next(self._roots)
            pending = await self._dialler.dial([self._root])
            if pending is not None:
                self._exchange = StatusExchange(pending, self._own_status, self._changed)
                await self._exchange.run()
            await anyio.sleep(pause)

    def _own_status(self) -> Status:
        return Status(ready=self._exchange is not None and self._exchange.heard.reach > 0)

    def _changed(self, exchange: StatusExchange) -> None:
        if self._outcome is not None:
            return
        if exchange.broken:
            exchange.close()
        elif exchange.finished and len(exchange.heard.addresses) == self._terms.size:
            addresses = [str(self._root), *exchange.heard.addresses[1:]]
            self._finish(Star(self._terms, addresses, [exchange.pending], self._timeout))
        elif exchange.heard.ready:  # rank 0's `ready` must come after this rank's
            exchange.close()
        else:
            self._heard = exchange.heard
            exchange.refresh()

    def _timeout_error(self) -> Exception:
        rank, size = self._terms.rank, self._terms.size
        missing = [each for each in self._heard.missing if each != rank and 0 < each < size]
        if missing:
            what = f"{name_ranks(missing, [''] * size)} did not join rank 0 at {self._root}"
            return timed_out(self._timeout, what, [self._heard.note], missing)
        what = f"rank 0 ({self._root}) did not join"
        return timed_out(self._timeout, what, [self._dialler.problem], [0])

    def _abandon(self) -> None:
        if self._exchange is not None:
            self._exchange.close()
