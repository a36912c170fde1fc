"""What MLX's calls must know of the thread that is about to wait for them."""

import array
import functools
import re
import signal
import threading
import zlib

from nuvec.api import internal
from nuvec.engines import native

# Which of a pool's threads takes a job is chance, so their names mean nothing to another rank.
_POOLED = re.compile(
    r"(ThreadPoolExecutor-\d+|asyncio)_\d+|.*\(process_request_thread\)|(AnyIO|Trio|Dummy|nuvec).*"
)


def describe() -> tuple[bytes, bool]:
    """An `nv_threads` for this thread, and whether it is a daemon."""
    watch_interrupts()
    thread = threading.current_thread()
    return _packed(thread.name, *[each.name for each in threading.enumerate()]), thread.daemon


def watch_interrupts() -> None:
    native.watch_interrupts(internal.ctrl_c.handler() is signal.default_int_handler)


@functools.lru_cache(maxsize=16)
def _packed(own: str, *living: str) -> bytes:
    if _POOLED.fullmatch(own):
        return b""
    names = [own, *(name for name in living if name != own and not _POOLED.fullmatch(name))]
    return array.array("I", [zlib.crc32(name.encode(errors="replace")) for name in names]).tobytes()
