"""The `Group`, put together from the families of calls in the modules beside this one."""

from __future__ import annotations

import asyncio
import inspect
import sys
from collections.abc import Iterable
from typing import Any, Literal, Self, cast, overload

from nuvec import arrays
from nuvec.api import arguments, messages
from nuvec.api.blocks import TaggedBlock
from nuvec.api.broadcast import Broadcast
from nuvec.api.collectives import ArrayT, Started, T
from nuvec.api.gathers import Gathers
from nuvec.api.health import Failure, Health
from nuvec.api.objects import Objects
from nuvec.api.reductions import Reductions
from nuvec.api.scatters import Scatters
from nuvec.api.scope import Scope, checked_tag, scope_for
from nuvec.api.split import split
from nuvec.arrays.dtypes import NDArray
from nuvec.config import launch_report
from nuvec.config.options import Backend, Options
from nuvec.errors import NuvecError
from nuvec.forming import assemble
from nuvec.observe.asking import status_of
from nuvec.observe.stats import LinkStats, OperationStats, Stats, Transport, of_wires
from nuvec.observe.status import Status
from nuvec.protocol.calls.requests import Tag
from nuvec.runtime.session import Session
from nuvec.runtime.waiting import ctrl_c
from nuvec.runtime.waiting.blocking import may_block
from nuvec.runtime.waiting.call import Call, Pending, is_call, starts_call, wait


class Group(Reductions, Gathers, Scatters, Broadcast, Objects):
    """The ranks of one job, or a part of them. Get one from `init_backend` or `init_with`.

    What holds for every call that sends or receives:

    - It takes its place in the order when it is called, and ends when it is awaited, or when
      blocking code passes it to `nuvec.wait`.
    - `tag=` makes it match only calls with the same tag. `timeout=` bounds its wait.
    - A wrong argument raises `TypeError` or `ValueError` at the call, before anything is sent.
    - The await raises `PeerLostError` if a rank that it needs is gone, `MismatchError` if the ranks
      disagree, `GroupTimeoutError`, `AbortedError` if its block was aborted, `GroupClosedError`,
      and for an untagged collective that overlaps another task's, `ConcurrencyError`.
    - Cancelling only stops the wait. A collective or send still completes for the other ranks, so
      do not repeat it; a receive leaves its message for the next. Either way the arrays are the
      caller's again, and `out` holds unspecified values.
    """

    def __init__(self, scope: Scope) -> None:
        """Not for users."""
        self._scope = scope

    @classmethod
    def single(cls) -> Group:
        """A new group of this process alone, with no thread or socket."""
        return Group(scope_for(assemble.alone(Options(), Backend.ANY)))

    def __repr__(self) -> str:
        tag = "" if self._scope.tag is None else f", tag={self._scope.tag!r}"
        state = "" if self.health() else f", {type(self.health().error).__name__}"
        return f"<Group rank {self.rank} of {self.size}, {self.backend}, {self.engine}{tag}{state}>"

    @property
    def rank(self) -> int:
        return self._scope.communicator.rank

    @property
    def size(self) -> int:
        return self._scope.communicator.size

    @property
    def members(self) -> tuple[int, ...]:
        """Each rank's number in the job."""
        return self._scope.session.rank.in_job(self._scope.communicator.members)

    @property
    def epoch(self) -> int:
        """With `min_size`, above that of every earlier group that a member remembers. Else 0."""
        healing = self._scope.session.healing
        return healing.epoch if healing else 0

    @property
    def joining(self) -> tuple[int, ...]:
        """The job's ranks that wait for `regroup` to let them in, as this rank knows so far."""
        session, communicator = self._scope.session, self._scope.communicator
        if session.healing and communicator is session.rank.root and not communicator.life.error:
            return session.healing.member.joining
        return ()

    @property
    def backend(self) -> Backend:
        return self._scope.session.backend

    @property
    def engine(self) -> Literal["native", "stream"]:
        return "native" if self._scope.session.engine.name == "native" else "stream"

    # The other collectives are in the base classes.

    def split(
        self, color: int, key: int = -1, *, tag: Tag | None = None, timeout: float | None = None
    ) -> Started[Group]:
        """A group of the ranks with the same colour, ordered by key, then rank.

        A negative key stands for this rank. Raises `NoRouteError` if the new group's neighbours
        cannot reach each other. If this is cancelled, the others see this rank leave the new group.
        """
        return Call(split(self._scope, color, key, tag, timeout, Group))

    @may_block
    @ctrl_c.protected_async
    async def regroup(self) -> Group:
        """Let in the ranks that the first rank finds waiting. Every rank must call it.

        With none it gives this group. Otherwise this one closes, with its split groups and calls
        in flight, and it gives the new one, which takes its place in the cache and as the default.
        It raises what a collective or `init_backend` does. After a cancel, call `init_backend`.
        """
        session, root = self._scope.session, self._scope.session.rank.root
        if self._scope.communicator is not root:
            raise ValueError("a split group cannot regroup. Call it on the group of the whole job.")
        # No broadcast: a rank that closes after this must know that all the others have come.
        if not session.healing or not (await self.all_gather_object(self.joining))[0]:
            return self
        session.close(root)
        assert session.healing.form_again is not None
        return cast(Group, await session.healing.form_again())

    # Point to point

    def send(
        self, x: Any, dst: int, *, tag: Tag | None = None, timeout: float | None = None
    ) -> Started[None]:
        """Send an array. This waits for its receive only past 64 MiB that `dst` has not claimed.

        Raises `NoRouteError` if `dst` is no neighbour and cannot be dialled.
        """
        return Call(messages.send(self._scope, x, dst, tag, timeout))

    def send_object(
        self, obj: Any, dst: int, *, tag: Tag | None = None, timeout: float | None = None
    ) -> Started[None]:
        """Send plain data and arrays, nested in any way, in order with the arrays sent to `dst`."""
        return Call(messages.send_object(self._scope, obj, dst, tag, timeout))

    def recv(
        self,
        shape: int | Iterable[int],
        dtype: Any,
        src: int,
        *,
        tag: Tag | None = None,
        timeout: float | None = None,
    ) -> Started[NDArray]:
        """The next message from `src`. If it is another kind, `MismatchError` leaves it there."""
        like = (arrays.dtype_of(dtype), arguments.shape(shape), arrays.NUMPY)
        return Call(messages.recv(self._scope, like, src, tag, timeout))

    def recv_like(
        self, x: ArrayT, src: int, *, tag: Tag | None = None, timeout: float | None = None
    ) -> Started[ArrayT]:
        """As `recv`, for a new array with the dtype, shape and library of `x`."""
        return Call(messages.recv_like(self._scope, x, src, tag, timeout))

    def recv_into(
        self, out: ArrayT, src: int, *, tag: Tag | None = None, timeout: float | None = None
    ) -> Started[ArrayT]:
        """`out`, filled with the next message from `src`. Otherwise as `recv_like`."""
        return Call(messages.recv_into(self._scope, out, src, tag, timeout))

    @overload
    def recv_array(
        self, src: int, *, like: None = None, tag: Tag | None = None, timeout: float | None = None
    ) -> Started[NDArray]: ...

    @overload
    def recv_array(
        self, src: int, *, like: ArrayT, tag: Tag | None = None, timeout: float | None = None
    ) -> Started[ArrayT]: ...

    def recv_array(
        self, src: int, *, like: Any = None, tag: Tag | None = None, timeout: float | None = None
    ) -> Started[Any]:
        """The next message from `src`, an array of any dtype and shape, from `like`'s library."""
        return Call(messages.recv_array(self._scope, src, like, tag, timeout))

    def recv_any(
        self, *, like: Any = None, tag: Tag | None = None, timeout: float | None = None
    ) -> Started[tuple[int, Any]]:
        """`(src, value)`: the next message from any rank, an object or an array as `like` is.

        No sender starves. With no message to give, it raises `PeerLostError` once a rank has left
        by an exception, or all have left.
        """
        return Call(messages.recv_any(self._scope, like, tag, timeout))

    @overload
    def recv_object(
        self, src: int, *, type: type[T], tag: Tag | None = None, timeout: float | None = None
    ) -> Started[T]: ...
    @overload
    def recv_object(
        self, src: int, *, type: Any = Any, tag: Tag | None = None, timeout: float | None = None
    ) -> Started[Any]: ...
    def recv_object(
        self, src: int, *, type: Any = Any, tag: Tag | None = None, timeout: float | None = None
    ) -> Started[Any]:
        """The next message from `src`, which must have come from `send_object`.

        With `type=`, msgspec converts it to that. If it does not fit, `MismatchError` leaves it
        there.
        """
        return Call(messages.recv_object(self._scope, src, type, tag, timeout))

    # Tags

    def tagged(self, tag: Tag) -> TaggedBlock[Group]:
        """`async with group.tagged(tag) as view:` gives a view whose calls all carry `tag`.

        A plain `with` works too. Leaving the block by an exception or a cancel aborts it on every
        rank, and its view then raises `AbortedError` for ever. A view refuses any other tag.
        """
        checked = checked_tag(tag)
        self._scope.tag_for(checked)
        return TaggedBlock(self._scope, checked, Group)

    # Health, and the end

    def health(self) -> Health:
        """Truthy while the group works. Costs nothing, and needs no call in flight."""
        error = self._scope.communicator.life.error
        launch_report.record_delivery(error)
        return Health(error)

    @may_block
    @ctrl_c.protected_async
    async def wait_failed(self) -> NuvecError:
        """Return the error once the group has failed, a rank has left, or it is closed."""
        return await Call(Failure(self._scope))

    @ctrl_c.protected
    def stats(self) -> Stats:
        """Totals since forming, as plain data.

        operations: per kind of call that succeeded, its `count`, `bytes` and `wait_seconds`
        links:      per rank that this one has a link to, `bytes_sent`, `bytes_received` and, over
                    TCP, the state, rate and delay of each of its `wires`
        transports: per such rank, "rdma", "shared_memory" or "tcp"
        """
        session, communicator = self._scope.session, self._scope.communicator
        ranks = communicator.relay.rank_of
        traffic = {peer: counts for peer, counts in session.traffic().items() if peer in ranks}
        menders = session.engine.menders
        not_tcp: dict[int, Transport] = dict.fromkeys(session.cabled, "rdma")
        not_tcp.update(dict.fromkeys(session.sharing, "shared_memory"))
        return {
            "operations": cast(dict[str, OperationStats], session.totals(communicator)),
            "links": {
                ranks[peer]: LinkStats(
                    bytes_sent=sent,
                    bytes_received=received,
                    wires=of_wires(menders[peer].status()) if peer in menders else [],
                )
                for peer, (sent, received) in traffic.items()
            },
            "transports": {ranks[peer]: not_tcp.get(peer, "tcp") for peer in traffic},
        }

    @may_block
    @ctrl_c.protected_async
    async def status(self) -> Status:
        """What every rank of the job is doing, who holds up the rest, and who is slow.

        It is plain data, as from `nuvec status --json`, with ranks numbered as in the whole job.
        This is no collective: the other ranks' programs do nothing for it, and it waits at most
        0.6 s for one that does not answer. Raises `ConfigError` on `wire="mlx"`.
        """
        return await status_of(self._scope.session)

    @may_block
    @ctrl_c.protected_async
    async def aclose(self) -> None:
        """Flush for at most the group's timeout, say goodbye, and free everything.

        Calls that other tasks wait for raise `GroupClosedError`. Closing again is fine. If this is
        cancelled, or runs because its task was, the closing goes on in the background.
        """
        session = self._scope.session
        if session.forked:
            return
        closing, must_flush = session.close(self._scope.communicator)
        if session.healing and self._scope.communicator is session.rank.root:
            session.healing.on_closed()
        if not (
            must_flush and isinstance(sys.exception(), asyncio.CancelledError | KeyboardInterrupt)
        ):
            await Call(Pending(closing))

    async def __aenter__(self) -> Self:
        return self

    @ctrl_c.protected_async
    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __enter__(self) -> Self:
        return self

    @ctrl_c.protected
    def __exit__(self, *exc_info: object) -> None:
        wait(self.aclose())


for _name, _method in inspect.getmembers(Group, inspect.isfunction):
    if not _name.startswith("_") and is_call(_method):
        setattr(Group, _name, starts_call(_method))


def scope_of(group: Group) -> Scope:
    return group._scope


def session_of(group: Group) -> Session:
    return group._scope.session
