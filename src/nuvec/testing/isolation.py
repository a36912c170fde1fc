"""Keeping one test's groups from the next."""

import concurrent.futures
import contextlib
from collections.abc import Iterator

from nuvec.api import backends
from nuvec.api.internal import Injector, members
from nuvec.net import service


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """An empty cache for the block. Groups that were formed in it, in any way, close at its end."""
    before, members_before = Injector.of_this_process(), set(members)
    outer = backends.swap_cache(backends.Cache())
    try:
        yield
    finally:
        backends.swap_cache(outer)
        concurrent.futures.wait(Injector.halt_together(Injector.of_this_process() - before))
        for member in set(members) - members_before:
            service.call_soon(member.close)
