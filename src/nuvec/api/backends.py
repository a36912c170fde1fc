"""The cache of groups behind `init_backend`, and the default group."""

import asyncio
import concurrent.futures
import contextvars
import copy
import functools
import os
import threading
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any

from nuvec.api.forming import Forming, check, form
from nuvec.api.group import Group, scope_of
from nuvec.config import environment
from nuvec.config.environment import DiscoverySetup, JacclSetup, Setup
from nuvec.config.options import Backend, Options, given, key_bytes
from nuvec.errors import ConfigError, NuvecError
from nuvec.forming import healing
from nuvec.runtime.waiting import ctrl_c
from nuvec.runtime.waiting.call import Call, Pending


@dataclass(eq=False)
class _Attempt:
    """A forming, and the tasks that share it."""

    options: Options
    forming: Forming | None = None
    waiters: int = 0


class Cache:
    """A process's groups. `nuvec.testing` gives each of its ranks one of its own."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # owns the rest
        self.groups: dict[Backend, Group] = {}
        self.chosen: Group | None = None  # the default group, if one was formed or set
        self._single: Group | None = None  # the default group otherwise
        self._old_error: NuvecError | None = None
        self._attempts: dict[Backend, _Attempt] = {}
        self._closing: list[concurrent.futures.Future[None]] = []
        self._last_read: dict[str, object] = {}

    def describe(
        self, backend: Backend, strict: bool, options: Options | None
    ) -> tuple[Setup | None, Options]:
        """What to form, and with which options."""
        resolved = environment.resolve_options(options, self._last_read)
        is_given = options is not None and "discover" in given(options)
        if is_given and resolved.discover and backend != Backend.JACCL:
            return environment.discovery_setup(resolved.discover), resolved
        setup = environment.describe(backend, strict=strict, last_read=self._last_read)
        return None if is_given and isinstance(setup, DiscoverySetup) else setup, resolved

    def form(self, setup: Setup, options: Options) -> Coroutine[Any, Any, Group]:
        return form(setup, options)

    def default(self) -> Group:
        with self.lock:
            self._single = self._single or (None if self.chosen else Group.single())
            group = self.chosen or self._single
            assert group is not None
            return group

    def set_default(self, group: Group) -> None:
        with self.lock:
            self.chosen, self._old_error = group, None

    def implied(self) -> Group:
        """The group for a call that names none. Never one rank's part in place of the whole."""
        if group := self.chosen:
            return group
        if error := self._old_error:
            raise copy.copy(error)
        if self._attempts or environment.several_ranks():
            raise ConfigError(
                "this process is one rank of several, but has no group yet. Await "
                "nuvec.init_backend() first, or pass group=nuvec.Group.single() to work alone."
            )
        return self.default()

    @ctrl_c.protected_async
    async def init(self, backend: Backend, strict: bool, options: Options | None) -> Group:
        with self.lock:
            if group := self._cached(backend, options):
                return group
            if backend == Backend.JACCL:
                from nuvec.engines import verbs

                verbs.require_built()
            setup, resolved = self.describe(backend, strict, options)
            if setup is None:
                if resolved.engine == "native":
                    check(Backend.RING, resolved)
                healing.check_min_size(resolved, 1)
                return Group.single()
        return await self._join(setup, resolved, options)

    async def _join(self, setup: Setup, resolved: Options, options: Options | None) -> Group:
        with self.lock:
            backend = Backend.JACCL if isinstance(setup, JacclSetup) else Backend.RING
            if group := self._cached(backend, options):
                self.groups.setdefault(Backend.ANY, group)
                return group
            attempt = self._attempts.get(backend)
            if attempt:
                _check_fits(options, attempt.options, attempt.options.engine)
            else:
                check(backend, resolved)
                attempt = _Attempt(resolved)
                attempt.forming = Forming(self._form_and_cache(backend, attempt, setup))
                self._attempts[backend] = attempt
            attempt.waiters += 1
        assert attempt.forming is not None
        return await Call(Pending(attempt.forming.future, lambda: self._leave(backend, attempt)))

    def _cached(self, backend: Backend, options: Options | None) -> Group | None:
        group = self.groups.get(backend)
        if group is None:
            return None
        if error := group.health().error:
            self._evict(error)
            return None
        _check_fits(options, scope_of(group).session.options, group.engine)
        return group

    def _evict(self, error: NuvecError) -> None:
        self.chosen, self._single, self._old_error = None, None, error
        for backend, group in list(self.groups.items()):
            if not group.health():
                del self.groups[backend]
                session = scope_of(group).session
                if not session.forked:
                    self._closing.append(session.close(session.rank.root)[0])
                    session.hurry()

    async def _form_and_cache(self, backend: Backend, attempt: _Attempt, setup: Setup) -> Group:
        try:
            # The old groups' ports and cables are about to be used again.
            while self._closing:
                await asyncio.shield(asyncio.wrap_future(self._closing[0]))
                with self.lock:
                    self._closing = [closing for closing in self._closing if not closing.done()]
            group = await self.form(setup, attempt.options)
            if heals := scope_of(group).session.healing:
                heals.form_again = functools.partial(self._join, setup, attempt.options, None)
        except BaseException:
            self._end(backend, attempt)
            raise
        with self.lock:
            if self._end(backend, attempt):
                self.groups[backend] = group
                self.groups.setdefault(Backend.ANY, group)
                self.set_default(group)
        return group

    def _end(self, backend: Backend, attempt: _Attempt) -> bool:
        """Returns whether the attempt was still wanted."""
        with self.lock:
            wanted = self._attempts.get(backend) is attempt
            if wanted:
                del self._attempts[backend]
            return wanted

    def _leave(self, backend: Backend, attempt: _Attempt) -> None:
        with self.lock:
            attempt.waiters -= 1
            if not attempt.waiters and self._end(backend, attempt) and attempt.forming:
                attempt.forming.call_off()

    def after_fork(self) -> None:
        self.lock, self._attempts, self._closing = threading.RLock(), {}, []


def _check_fits(asked: Options | None, have: Options, engine: str) -> None:
    if asked is None:
        return
    differs = {
        "key": key_bytes(asked) != key_bytes(have),
        "insecure": asked.insecure != have.insecure,
        "encrypt": asked.encrypt != have.encrypt,
        "invariant": asked.invariant != have.invariant,
        "min_size": asked.min_size != have.min_size,
        "shared_memory": asked.shared_memory != have.shared_memory,
        "extra_links": asked.extra_links != have.extra_links,
        "pieces": asked.pieces != have.pieces,
        "discover": asked.discover != have.discover,
        "job": asked.job != have.job,
        "wire": asked.wire != have.wire,
        "engine": "auto" not in (asked.engine, engine) and asked.engine != engine,
    }
    if fields := [name for name in differs if differs[name] and name in given(asked)]:
        raise ConfigError(
            f"the group was formed with another {' and another '.join(fields)} setting than these "
            "options ask for. Close it first, or form a second group with init_with."
        )


_cache = Cache()
scope: contextvars.ContextVar[Cache] = contextvars.ContextVar("nuvec_cache")
# Inside a handler of `nuvec.serving`, its request's view stands in for the default group.
request_view: contextvars.ContextVar[Group | None] = contextvars.ContextVar(
    "nuvec_request_view", default=None
)


def cache() -> Cache:
    return scope.get(_cache)


def swap_cache(new: Cache) -> Cache:
    """Replace the process's own cache, and return the old one. For `nuvec.testing`."""
    global _cache
    old, _cache = _cache, new
    return old


os.register_at_fork(after_in_child=lambda: cache().after_fork())


def as_seen_here(group: Group) -> Group:
    """Inside a handler that is served on `group`, its request's view."""
    view = request_view.get()
    return view if view and scope_of(view).communicator is scope_of(group).communicator else group


def default_group() -> Group:
    """The group that module-level calls use; at first, `Group.single()`."""
    return request_view.get() or cache().default()


def set_default_group(group: Group) -> None:
    """Make `group` the one that module-level calls use."""
    cache().set_default(checked_group(group))


def checked_group(group: object) -> Group:
    if not isinstance(group, Group):
        raise TypeError(f"expected a nuvec.Group, not {type(group).__name__}")
    return group


def resolve(group: Group | None) -> Group:
    """`group`, or the default one. Raises where that would be a group of one by mistake."""
    if group is None:
        return request_view.get() or cache().implied()
    return checked_group(group)
