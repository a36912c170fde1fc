"""Any model of mlx-lm's, split between the ranks of a group. It needs the extra `models`."""

import importlib
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal

import nuvec
from nuvec.api import backends
from nuvec.api.group import Group
from nuvec.api.internal import wait
from nuvec.files import bar
from nuvec.files.peers import introduce, meeting
from nuvec.models.placement import Holding, Placement
from nuvec.models.steps import together

__all__ = ["Holding", "Placement", "load"]


def load(
    name: str | os.PathLike[str] | None,
    *,
    group: Group | None = None,
    split: Literal["auto", "layers", "tensor"] = "auto",
    weights: Sequence[float] | None = None,
    dtype: Any = None,
    cache: str | os.PathLike[str] | None = None,
    progress: Callable[[int, int], object] | Literal[False] | None = None,
) -> tuple[Any, Any]:
    """`mlx_lm.load` for a group: gives the model and its tokenizer. Every rank calls it. It blocks.

    With no `group` it takes the default one, and calls `init_backend()` if there is none yet.
    `name` is a folder or a name on the Hub, and only rank 0 reads it. Each other rank is sent its
    own tensors, and keeps them in `cache`. `weights` has a positive number for each rank, and sets
    their shares. `dtype`, such as `mx.float32` or `"float32"`, casts the floating-point weights.

    `progress(done, total)` gets the bytes that all the other ranks need. Without it, a terminal
    shows a bar, unless it is `False`.

    Every rank raises the same error, and the group stays healthy: `ValueError` for a model or a
    split that cannot be loaded, `MemoryError` if it does not fit, `FileError` if a disk fails, and
    `MismatchError` if the ranks' arguments differ. Ctrl-C on one rank is `AbortedError` on the
    others. Another call resumes.
    """
    if group is None and not (backends.request_view.get() or backends.cache().chosen):
        wait(nuvec.init_backend())
    ranks = backends.resolve(group)
    introductions = wait(introduce(ranks, 0))
    has_bar = progress is None and sys.stderr is not None and sys.stderr.isatty()
    report = bar.Bar().update if has_bar else progress
    shown = "models.load", "models.load"
    try:
        with meeting(ranks, introductions, threading.Event(), shown) as (peers, _):
            together(peers, _import_mlx_lm)
            from nuvec.models.loading import Loading

            return Loading(peers, split, weights, dtype, cache, report).run(name, ranks)
    finally:
        if has_bar:
            bar.draw("")


def _import_mlx_lm() -> None:
    try:
        for module in ("mlx_lm", "psutil"):
            importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{error}. Install nuvec with its extra `models`") from error
