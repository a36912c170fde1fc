"""Makes "nuvec" a backend of `torch.distributed`, through the `torch.backends` entry point.

torch loads this in every program, so it is outside the package, and imports nothing of nuvec's
until a group is made.
"""

import re
from typing import Any

__all__ = ["register"]

_DEVICES = ("cpu", "cuda", "mps")
# The backend uses parts of torch that are not public, and that change with each release.
_OLDEST, _NEWEST = (2, 11), (2, 16)


def register() -> None:
    """`import torch` calls this, unless `TORCH_DEVICE_BACKEND_AUTOLOAD=0` is set."""
    import torch.distributed as dist

    if not dist.is_available() or hasattr(dist.Backend, "NUVEC"):
        return
    dist.Backend.register_backend("nuvec", _create, extended_api=True, devices=list(_DEVICES))
    if _version() < (2, 14) and type(getattr(dist.Backend, "_plugins", None)) is dict:
        dist.Backend._plugins = _Plugins(dist.Backend._plugins)


class _Plugins(dict[str, Any]):
    """torch's table of plug-ins, in which nuvec can be looked up but is not listed.

    For a name like "cpu:gloo", torch before 2.14 chooses the default backend by the first plug-in
    in the list, and sets none if that is not in use. Installing nuvec must not change that.
    """

    def __init__(self, plugins: dict[str, Any]) -> None:
        super().__init__(plugins)
        self._unlisted = {"NUVEC": self.pop("NUVEC")}

    def __contains__(self, name: object) -> bool:
        return name in self._unlisted or super().__contains__(name)

    def __missing__(self, name: str) -> Any:
        return self._unlisted[name]


def _version() -> tuple[int, ...]:
    import torch

    return tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))


def _create(request: Any, backend_options: object) -> Any:
    if not _OLDEST <= _version() <= _NEWEST:
        oldest, newest, found = (".".join(map(str, v)) for v in (_OLDEST, _NEWEST, _version()))
        raise RuntimeError(
            f"the nuvec backend works with PyTorch {oldest} to {newest}, and this is {found}. "
            f"Look for a newer nuvec, or run: pip install 'torch>={oldest},<={newest}.99'"
        )
    from nuvec.torch.process_group import create

    return create(request)
