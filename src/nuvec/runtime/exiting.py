"""nuvec's turn at exit, which `import nuvec` takes although the rest is loaded later.

Handlers run in reverse order, so those that a program adds after that can still use its groups.
"""

import atexit

# Its own turn has to be taken too: it cannot be imported once the main thread has ended.
import concurrent.futures.thread  # noqa: F401
import sys
import threading
from collections.abc import Callable

handlers: list[Callable[[], None]] = []  # written only while modules are imported


def is_crashing() -> bool:
    """Whether this thread is handling an exception, or one has ended the main thread."""
    error = sys.exception()
    if error is None and not threading.main_thread().is_alive():
        error = getattr(sys, "last_value", None)
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return error is not None and not isinstance(error, GeneratorExit)


@atexit.register
def _run_handlers() -> None:
    for handler in handlers:
        handler()
