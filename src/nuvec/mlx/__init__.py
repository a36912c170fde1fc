"""`mx.distributed` on a nuvec group, so that MLX programs run unchanged.

python -m nuvec.mlx script.py ARGS
python -m nuvec.mlx -m mlx_lm.server ARGS
"""

import threading
from typing import TYPE_CHECKING, Any

import nuvec
from nuvec.api import backends
from nuvec.errors import ConfigError
from nuvec.mlx import requirements

if TYPE_CHECKING:
    from nuvec.mlx.adapter import Adapter

__all__ = ["init"]

_lock = threading.RLock()  # owns the adapter, of which MLX's own globals allow only one
_adapter: "Adapter | None" = None


def init(group: nuvec.Group | None = None) -> Any:
    """Put `mx.distributed` on `group`, or on that of `init_backend`. Gives MLX's group for it.

    Call it on every rank, before anything else uses `mx.distributed`. It blocks. Raises what
    `init_backend` does, and `ConfigError` where MLX cannot run on nuvec.

    MLX's calls with no `group=` go to the group of the latest `init`.
    """
    global _adapter
    mx = requirements.import_mlx()
    if group is None:
        requirements.check_environment(mx)
        group = nuvec.wait(nuvec.init_backend())
    requirements.check_group(mx, backends.checked_group(group))
    with _lock:
        if _adapter is None:
            try:
                requirements.check_mlx(mx)
            except ConfigError:
                if group.size > 1:
                    raise
                # A group of one needs nothing of nuvec's. With no variables, this backend is one.
                return mx.distributed.init(backend="nccl")
            from nuvec.mlx.adapter import Adapter

            try:
                _adapter = Adapter(mx)
            except (AttributeError, KeyError, TypeError) as error:
                why = f"one of its functions cannot be watched ({error})"
                raise requirements.unknown_mlx(mx, why) from error
        return _adapter.use(group)
