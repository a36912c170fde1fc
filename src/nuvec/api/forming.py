"""Making a `Group` of a forming on the service loop, which any thread awaits or calls off."""

import asyncio
import concurrent.futures
import socket
from collections.abc import Coroutine, Sequence
from typing import Any

from nuvec.api.group import Group, scope_of
from nuvec.api.scope import scope_for
from nuvec.config.environment import JacclSetup, RingSetup, Setup
from nuvec.config.options import Backend, Options, check_complete
from nuvec.engines.choice import check_engine
from nuvec.forming import assemble, healing, tcp
from nuvec.net import service
from nuvec.net.farewell import has_served, is_ending
from nuvec.runtime.waiting import ctrl_c
from nuvec.runtime.waiting.call import Call, Pending

# Cancelled formings that may still hold their ports. Owned by the service loop.
_unwinding: set[asyncio.Task[Any]] = set()


def check(backend: Backend, options: Options) -> None:
    """Raise `ConfigError` for final options with which no such group can form."""
    if backend == Backend.JACCL:
        from nuvec.forming import jaccl

        jaccl.check(options)
    check_complete(options)
    check_engine(options)


async def form(
    setup: Setup, options: Options, listeners: Sequence[socket.socket] = (), **details: Any
) -> Group:
    """On the service loop. `listeners` are bound sockets to use for this rank's addresses.

    `details` are for the backend's own `form`.
    """
    if isinstance(setup, JacclSetup):
        from nuvec.forming import jaccl

        made = await jaccl.form(setup, options, [*listeners], **details)
    else:
        made = await tcp.form(setup, options, [*listeners], **details)
    if heals := made.session.healing:
        heals.form_again = lambda: formed(form(setup, options, **details))
    return Group(scope_for(made))


class Forming:
    """A forming on the service loop, which can be called off from any thread."""

    def __init__(self, coroutine: Coroutine[Any, Any, Group]) -> None:
        self._task: asyncio.Task[Any] | None = None
        self._group: Group | None = None
        self._called_off = False
        # The service loop has another context.
        self._is_ending, self._has_served = is_ending.get(), has_served.get()
        try:
            self.future: concurrent.futures.Future[Group] = service.spawn(self._run(coroutine))
        except BaseException:  # The service loop could not start.
            coroutine.close()
            raise

    def call_off(self) -> None:
        service.call_soon(self._call_off)

    async def _run(self, coroutine: Coroutine[Any, Any, Group]) -> Group:
        self._task = asyncio.current_task()
        is_ending.set(self._is_ending)
        has_served.set(self._has_served)
        try:
            if self._called_off:
                raise asyncio.CancelledError
            if _unwinding:
                await asyncio.wait(_unwinding)
            self._group = await coroutine
            if self._called_off:  # A cancel scope that ended just then has swallowed the cancel.
                self._call_off()
            return self._group
        finally:
            coroutine.close()

    def _call_off(self) -> None:
        self._called_off = True
        if self._group:
            scope = scope_of(self._group)
            scope.session.close(scope.communicator)
            if scope.session.healing:
                scope.session.healing.on_closed()
        elif self._task and self._task.cancel():
            _unwinding.add(self._task)
            self._task.add_done_callback(_unwinding.discard)


@ctrl_c.protected_async
async def ring_of(setup: RingSetup, options: Options) -> Group:
    """From the caller's loop or thread. A rank with one address and no peer needs no other loop."""
    check(Backend.RING, options)
    healing.check_min_size(options, setup.size)
    if setup.size == 1 and len(setup.hosts[0]) < 2:
        return Group(scope_for(assemble.alone(options, Backend.RING)))
    return await formed(form(setup, options))


@ctrl_c.protected_async
async def formed(coroutine: Coroutine[Any, Any, Group]) -> Group:
    """Await a forming from the caller's loop or thread. Cancelling closes whatever it has made."""
    forming = Forming(coroutine)
    return await Call(Pending(forming.future, forming.call_off))
