"""Sum, gather and pass arrays between the processes of one job, without blocking the loop.

The public API is what `__all__` lists here and in `files`, `hostfile`, `jaccl`, `mlx`, `models`,
`serving`, `sharded` and `testing`. Every other module is internal.

Importing this is quick, since most names are loaded on first use. `entry.py` sees to it that a
program's loop does not wait for that.
"""

# ruff: noqa: F405

import importlib
import logging
from typing import TYPE_CHECKING

from nuvec.api.entry import init_backend, init_with, is_available
from nuvec.config.options import Backend, Options
from nuvec.errors import (
    AbortedError,
    AuthenticationError,
    ConcurrencyError,
    ConfigError,
    GroupClosedError,
    GroupTimeoutError,
    MismatchError,
    NoRouteError,
    NuvecError,
    PeerLostError,
)
from nuvec.runtime import exiting as _exiting  # noqa: F401

if TYPE_CHECKING:
    from nuvec import files, hostfile, jaccl
    from nuvec.api.backends import default_group, set_default_group
    from nuvec.api.group import Group
    from nuvec.api.health import Health
    from nuvec.api.shortcuts import *  # noqa: F403
    from nuvec.observe.stats import Stats
    from nuvec.runtime.waiting.call import wait

__version__ = "0.1.0"
__all__ = [
    "AbortedError",
    "AuthenticationError",
    "Backend",
    "ConcurrencyError",
    "ConfigError",
    "Group",
    "GroupClosedError",
    "GroupTimeoutError",
    "Health",
    "MismatchError",
    "NoRouteError",
    "NuvecError",
    "Options",
    "PeerLostError",
    "Stats",
    "__version__",
    "default_group",
    "files",
    "hostfile",
    "init_backend",
    "init_with",
    "is_available",
    "jaccl",
    "set_default_group",
    "wait",
]
# The calls of `Group` that `shortcuts.py` gives at module level.
__all__ += [
    "all_gather",
    "all_gather_list",
    "all_gather_object",
    "all_max",
    "all_min",
    "all_reduce",
    "all_sum",
    "all_to_all",
    "all_to_all_list",
    "barrier",
    "broadcast",
    "broadcast_object",
    "gather",
    "gather_object",
    "recv",
    "recv_any",
    "recv_array",
    "recv_into",
    "recv_like",
    "recv_object",
    "reduce",
    "reduce_scatter",
    "scatter",
    "scatter_object",
    "send",
    "send_object",
    "split",
    "sum_scatter",
]

_HOMES = {
    **dict.fromkeys(("default_group", "set_default_group"), "api.backends"),
    "Group": "api.group",
    "Health": "api.health",
    "Stats": "observe.stats",
    "wait": "runtime.waiting.call",
}
_MODULES = ("files", "hostfile", "jaccl", "models")

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return importlib.import_module(f"nuvec.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'nuvec' has no attribute {name!r}")
        home = importlib.import_module(f"nuvec.{_HOMES.get(name, 'api.shortcuts')}")
        return globals().setdefault(name, getattr(home, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


logging.getLogger("nuvec").addHandler(logging.NullHandler())
