"""What every kind of forming shares: one deadline, one outcome, and nothing left open."""

import dataclasses
import functools
import secrets
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Generic, ParamSpec, Protocol, TypeVar

import anyio
import msgspec
from anyio.abc import TaskGroup

from nuvec.config import descriptors
from nuvec.config.options import Options
from nuvec.net import service, shared_memory
from nuvec.net.farewell import has_served, is_ending
from nuvec.net.listener import Handlers, Lease, Listener
from nuvec.wire.handshake import ENDING, ID_BYTES, Purpose, Terms

# No forming can do with fewer. With these free, loading a library or a certificate does not fail
# with an error that hides the cause.
LEAST_DESCRIPTORS = 3


def new_terms(purpose: Purpose, rank: int, size: int, wires: int, options: Options) -> Terms:
    keyed = options.key is not None
    instance = ENDING if is_ending.get() else secrets.token_bytes(ID_BYTES)
    return Terms(
        purpose,
        rank,
        size,
        wires,
        options.timeout,
        keyed,
        options.encrypt,
        instance,
        invariant=options.invariant,
        shared_memory=not shared_memory.why_unwanted(options),
        # A `Member` outlasts its formings, so it decides for itself.
        heeds_workers=has_served.get() or purpose is Purpose.MEMBERSHIP,
    )


class Loan(msgspec.Struct, frozen=True):
    """In a job that heals, the listener that outlasts its groups, and the id of the one to form."""

    listener: Listener
    id: bytes


def with_id(terms: Terms, loan: Loan | None) -> Terms:
    return dataclasses.replace(terms, job=loan.id) if loan else terms


def new_listener(
    handlers: Handlers, options: Options, bound: Sequence[socket.socket], loan: Loan | None
) -> Listener:
    return Lease(handlers, options, loan.listener) if loan else Listener(handlers, options, bound)


class _Closable(Protocol):
    def close(self) -> None: ...


T = TypeVar("T", bound=_Closable)
P = ParamSpec("P")
R = TypeVar("R")


def naming_the_descriptor_limit(
    form: Callable[P, Coroutine[Any, Any, R]],
) -> Callable[P, Coroutine[Any, Any, R]]:
    """Make running out of descriptors anywhere in `form`, its engine too, a `ConfigError`."""

    @functools.wraps(form)
    async def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        with descriptors.limit_named("form a group"):
            return await form(*args, **kwargs)

    return wrapper


class Forming(ABC, Generic[T]):
    """One rank's attempt. Its tasks run in `_tasks`. It ends at `_finish`, or if a task raises."""

    _tasks: TaskGroup
    _outcome: T | Exception | None = None

    async def form(self, deadline: float) -> T:
        try:
            try:
                descriptors.require(LEAST_DESCRIPTORS)
                with anyio.CancelScope(deadline=deadline):
                    await self._run_tasks()
            except Exception as error:
                failure = service.first_cause(error)
            else:
                assert self._outcome is not None
                if not isinstance(self._outcome, Exception):
                    return self._outcome
                failure = self._outcome
            raise failure
        except BaseException:
            if self._outcome is not None and not isinstance(self._outcome, Exception):
                self._outcome.close()
            self._abandon()
            raise

    async def _run_tasks(self) -> None:
        async with anyio.create_task_group() as self._tasks:
            try:
                await self._work()
                await anyio.sleep_forever()
            except Exception as error:
                self._finish(service.first_cause(error))
            finally:
                # Cancelled. The error is worded now, while the links still show who is missing.
                if self._outcome is None:
                    self._finish(self._timeout_error())

    def _finish(self, outcome: T | Exception) -> None:
        if self._outcome is None:
            self._outcome = outcome
            self._tasks.cancel_scope.cancel()

    @abstractmethod
    async def _work(self) -> None:
        """Listen and dial. Returning does not end the forming."""

    @abstractmethod
    def _timeout_error(self) -> Exception:
        """The error for running out of time."""

    @abstractmethod
    def _abandon(self) -> None:
        """Close every socket."""
