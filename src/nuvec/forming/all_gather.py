"""All-gather through rank 0, by which ranks exchange the addresses for their data links."""

import contextlib
from typing import Any

import anyio
import msgspec

from nuvec.errors import GroupClosedError, GroupTimeoutError, NuvecError, PeerLostError
from nuvec.forming.exchange import receive_frame
from nuvec.net import service
from nuvec.net.names import Endpoint
from nuvec.net.network import Network
from nuvec.net.pending import PendingLink
from nuvec.net.stream import Stream
from nuvec.wire.forming import MAX_STATUS, RAISE_FORM_TIMEOUT, STATUS_INTERVAL, frame, name_ranks
from nuvec.wire.handshake import Terms

MAX_VALUE = 1 << 20  # bytes of one rank's encoded value


class _Report(msgspec.Struct, omit_defaults=True):
    """Rank 0's answer to a gather. It repeats `waiting` until it knows the outcome."""

    waiting: tuple[int, ...] = ()
    values: tuple[bytes, ...] = ()
    lost: tuple[int, ...] = ()
    late: tuple[int, ...] = ()


class Star:
    """Rank 0's link to every rank, or another rank's link to rank 0. Owned by the service loop."""

    def __init__(
        self,
        terms: Terms,
        addresses: list[str],
        pending_links: list[PendingLink],
        form_timeout: float,
    ) -> None:
        self.rank, self.size, self.addresses = terms.rank, terms.size, addresses
        # This rank's IP address on each link, and the peer's, in rank order.
        self.hosts = [pending.hosts for pending in pending_links]
        self.met_at: list[Endpoint] = []  # on rank 0, where it has listened
        self._timeout = form_timeout
        self._links = [pending.link() for pending in pending_links]
        self._closed = False

    async def all_gather(self, value: object, *, deadline: float | None = None) -> list[Any]:
        """Every rank's plain data, in rank order. One call at a time.

        `deadline`, on anyio's clock, stands in for `form_timeout` from now. Raises `PeerLostError`
        or `GroupTimeoutError`, naming the same ranks everywhere. Those, and cancelling, close
        the star. A value that cannot be sent is a `TypeError` or `ValueError`, and leaves it open.
        """
        encoded = msgspec.msgpack.encode(value)
        if len(encoded) > MAX_VALUE:
            raise ValueError(f"a value of {len(encoded)} bytes is over the limit of {MAX_VALUE}")
        if self._closed:
            raise GroupClosedError("the links to the coordinator are closed")
        if deadline is None:
            deadline = anyio.current_time() + self._timeout
        try:
            gather = self._gather_at_root if self.rank == 0 else self._gather_at_leaf
            report = await gather(encoded, deadline)
            if report.lost or report.late:
                raise self._error(report)
            return [self._decode(rank, each) for rank, each in enumerate(report.values)]
        except ExceptionGroup as errors:
            self.close()
            raise service.first_cause(errors) from None
        except BaseException:
            self.close()
            raise

    def network(self) -> Network:
        """The same links, for a group to take over. They have control connections only."""
        return Network(self.rank, self.size, self.addresses, self._links)

    def close(self) -> None:
        self._closed = True
        for link in self._links:
            link.close()

    async def _gather_at_root(self, own: bytes, deadline: float) -> _Report:
        values, lost = {0: own}, []
        unanswered = {link.peer for link in self._links}
        report = _Report()
        known, settled = anyio.Event(), anyio.Event()

        def absent() -> tuple[int, ...]:
            return tuple(rank for rank in range(self.size) if rank not in values)

        async def receive_value(rank: int, stream: Stream) -> None:
            try:
                values[rank] = await receive_frame(stream, MAX_VALUE)
            except (OSError, ValueError):
                lost.append(rank)
            if lost or len(values) == self.size:
                known.set()

        async def send_reports(rank: int, stream: Stream) -> None:
            # A rank that leaves after it has given its value has not failed this gather.
            with contextlib.suppress(OSError):
                while not settled.is_set():
                    with anyio.move_on_after(min(STATUS_INTERVAL, self._timeout / 4)):
                        await settled.wait()
                    if not settled.is_set() and absent():
                        await stream.send(frame(_Report(waiting=absent())))
                await stream.send(frame(report))
            unanswered.remove(rank)

        with anyio.CancelScope(deadline=deadline + STATUS_INTERVAL):
            async with anyio.create_task_group() as senders:
                with anyio.CancelScope(deadline=deadline):
                    async with anyio.create_task_group() as receivers:
                        for link in self._links:
                            receivers.start_soon(receive_value, link.peer, link.control[0])
                            senders.start_soon(send_reports, link.peer, link.control[0])
                        if self._links:
                            await known.wait()
                        receivers.cancel_scope.cancel()
                if not absent():
                    report.values = tuple(values[rank] for rank in range(self.size))
                report.lost, report.late = tuple(sorted(lost)), () if lost else absent()
                settled.set()
        if not settled.is_set() or (report.values and unanswered):
            return _Report(late=absent() or tuple(sorted(unanswered)))
        return report

    async def _gather_at_leaf(self, own: bytes, deadline: float) -> _Report:
        stream = self._links[0].control[0]
        limit = self.size * MAX_VALUE + MAX_STATUS
        waiting: tuple[int, ...] = ()
        heard_at = anyio.current_time()
        with anyio.CancelScope(deadline=deadline):
            with contextlib.suppress(OSError):  # the root may have said why before it closed
                await stream.send(frame(msgspec.Raw(own)))
            while True:
                try:
                    body = await receive_frame(stream, limit)
                    report = msgspec.msgpack.decode(body, type=_Report)
                except (OSError, ValueError, RecursionError, msgspec.DecodeError):
                    return _Report(lost=(0,))
                named = (*report.waiting, *report.lost, *report.late)
                if not all(0 <= rank < self.size for rank in named):
                    return _Report(lost=(0,))
                if not report.waiting:
                    return (
                        report if named or len(report.values) == self.size else _Report(lost=(0,))
                    )
                waiting, heard_at = report.waiting, anyio.current_time()
        root_alive = anyio.current_time() - heard_at < 4 * STATUS_INTERVAL
        others = tuple(rank for rank in waiting if rank != self.rank)
        return _Report(late=others if others and root_alive else (0,))

    def _decode(self, rank: int, encoded: bytes) -> Any:
        try:
            return msgspec.msgpack.decode(encoded)
        except (msgspec.DecodeError, ValueError, TypeError, RecursionError):
            raise self._error(_Report(lost=(rank,))) from None

    def _error(self, report: _Report) -> NuvecError:
        if report.lost:
            return PeerLostError(
                f"{name_ranks(report.lost, self.addresses)} left while the group was forming. "
                "Look for the cause in its output, then start it again.",
                report.lost,
            )
        return GroupTimeoutError(
            f"the group did not form within {self._timeout:g} s: "
            f"{name_ranks(report.late, self.addresses)} joined, but then stopped answering. "
            f"Its process may be suspended or its link down; {RAISE_FORM_TIMEOUT}",
            report.late,
        )
