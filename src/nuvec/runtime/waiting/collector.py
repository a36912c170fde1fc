"""Keeping the garbage collector out of nuvec's own work.

It can end a dropped call at any line of any thread, in the middle of a change to the protocol's
state or with an engine's lock held.
"""

import gc
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from nuvec.net import service


class _Latest:
    """`start` and `stop` are one slot, so it holds what the collector last said in any thread."""

    __slots__ = ("start",)
    start: object


_Latest.stop = vars(_Latest)["start"]  # type: ignore[attr-defined]
_latest, _in_this_thread = _Latest(), threading.local()
_latest.start = object()
# Each gets "start" or "stop", and a new dict. They are no Python functions, since the collector
# would swallow a Ctrl-C that came in one.
gc.callbacks += partial(setattr, _latest), partial(setattr, _in_this_thread)


def postpones(work: Callable[..., object], *arguments: Any) -> bool:
    """If the collector is what runs this, have the service loop do the work instead."""
    if getattr(_in_this_thread, "start", None) is not _latest.start:
        return False
    if not sys.is_finalizing():
        service.call_soon(work, *arguments)
    return True
