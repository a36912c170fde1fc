"""The calls that a program starts with. They load the rest of nuvec, in a thread."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from nuvec.config import descriptors
from nuvec.config.options import Backend, Options, checked_options
from nuvec.runtime.waiting.blocking import may_block, this_thread

if TYPE_CHECKING:
    import nuvec.api.group
else:  # For `typing.get_type_hints`, which then loads `nuvec.Group` like any other first use.
    nuvec = sys.modules["nuvec"]

_is_loaded = _has_begun = False


def _import_the_rest() -> None:
    importlib.import_module("nuvec.api.shortcuts")  # and through it, all that a group needs


async def _load() -> None:
    global _is_loaded, _has_begun
    if _is_loaded:
        return
    is_quick = "nuvec.api.backends" in sys.modules and not _has_begun
    _has_begun = True
    with descriptors.limit_named("load nuvec"):
        if is_quick or this_thread.blocks:
            _import_the_rest()
        else:
            await _import_in_a_thread()
    _is_loaded = True


async def _import_in_a_thread() -> None:
    # Not in a pool of the program's: that may be full, and its idle threads can hold up the exit.
    import asyncio

    if (trio := sys.modules.get("trio")) and not asyncio._get_running_loop():
        limiter = trio.CapacityLimiter(1)
        await trio.to_thread.run_sync(_import_the_rest, abandon_on_cancel=True, limiter=limiter)
        return
    pool = ThreadPoolExecutor(1, "nuvec-import")
    try:
        done = pool.submit(_import_the_rest)
    except RuntimeError:  # No pool takes work once the main thread has ended.
        return _import_the_rest()
    pool.shutdown(wait=False)
    await asyncio.wrap_future(done)


@may_block
async def init_backend(
    strict: bool = False, backend: Backend | str = Backend.ANY, *, options: Options | None = None
) -> nuvec.Group:
    """The group that the environment describes: formed once, then cached while it is healthy.

    With no environment it is a group of one, or if `strict`, a `ConfigError`. A newly formed group
    becomes the default. Raises `ConfigError`, `AuthenticationError`, or `GroupTimeoutError` if a
    rank does not come. Tasks that call this at once share one forming, which stops only when all
    of them are cancelled. A handler of `nuvec.serving` gets its request's view of the group.
    """
    if isinstance(strict, str):
        raise TypeError(
            f"the first argument is strict; write init_backend(backend={str(strict)!r})"
        )
    options = None if options is None else checked_options(options)
    await _load()
    from nuvec.api import backends
    from nuvec.config.environment import backend_named

    group = await backends.cache().init(backend_named(backend), bool(strict), options)
    return backends.as_seen_here(group)


@may_block
async def init_with(
    hosts: Sequence[Sequence[str]], rank: int, options: Options | None = None
) -> nuvec.Group:
    """Form a ring from each rank's list of `host:port` addresses.

    It is neither cached nor made the default, and no variable is read. Raises `ConfigError`,
    `AuthenticationError`, or `GroupTimeoutError` if a rank does not come.
    Cancelling frees the ports.
    """
    options = Options() if options is None else checked_options(options)
    await _load()
    from nuvec.api import forming
    from nuvec.config import environment, hostfile

    setup = environment.RingSetup(hostfile.checked(hosts, rank), int(rank))
    return await forming.ring_of(setup, options)


def is_available(backend: Backend | str = Backend.ANY) -> bool:
    """Whether a backend can be used on this machine. The ring always can."""
    from nuvec.config import environment

    if environment.backend_named(backend) != Backend.JACCL:
        return True
    from nuvec import jaccl

    return jaccl.is_available()
