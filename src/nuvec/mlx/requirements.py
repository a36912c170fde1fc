"""What MLX needs in order to run on nuvec. Each check raises `ConfigError`."""

import functools
import importlib
import importlib.util
import os
import re
from pathlib import Path
from typing import Any

from nuvec import Group, _internal, dtypes
from nuvec.config import environment
from nuvec.config.options import Options
from nuvec.engines import native
from nuvec.engines.choice import choose_engine
from nuvec.errors import ConfigError

# Before this one, an exception on a stream's thread aborts the process.
_OLDEST_MLX = (0, 32, 2)
_NEWEST_TESTED = "0.32.5"
# The methods of `GroupImpl` in src/native/mlx/abi.h, in their order.
_BACKEND = (
    "~GroupImpl communication_stream rank size split all_sum all_gather send recv all_max all_min "
    "sum_scatter"
)


def import_mlx() -> Any:
    try:
        return importlib.import_module("mlx.core")
    except ImportError as error:
        raise ConfigError(
            f"MLX cannot be imported ({error}). Install mlx, or on Linux, mlx[cpu]."
        ) from None


def check_environment(mx: Any) -> None:
    """Before forming, so that a rank need not wait for the others to hear of it."""
    if environment.several_ranks():
        _check(mx, environment.resolve_options(None, {}))


def check_group(mx: Any, group: Group) -> None:
    if group.size > 1:
        _check(mx, _internal.session_of(group).options)


def is_built() -> bool:
    return native.is_built() and importlib.util.find_spec("nuvec._mlx") is not None


def unknown_mlx(mx: Any, why: str) -> ConfigError:
    return ConfigError(
        f"nuvec does not know the insides of MLX {mx.__version__}: {why}. Upgrade nuvec, or "
        f"install MLX {_NEWEST_TESTED}."
    )


def check_mlx(mx: Any) -> None:
    if tuple(map(int, re.findall(r"\d+", mx.__version__)[:3])) < _OLDEST_MLX:
        raise ConfigError(
            f"MLX {mx.__version__} is too old to run on nuvec: it cannot raise the error of a "
            f"failed call. Install {'.'.join(map(str, _OLDEST_MLX))} or later."
        )
    if not is_built():
        raise ConfigError(
            "MLX needs nuvec's native parts, which are not built. Install a C and a C++ compiler "
            "(on macOS: xcode-select --install), and then nuvec again."
        )
    if difference := _difference(mx):
        raise unknown_mlx(mx, difference)


@functools.cache
def _difference(mx: Any) -> str | None:
    """How this MLX differs from src/native/mlx/abi.h."""
    from nuvec import _mlx

    if missing := _mlx.bind(os.fsencode(mx.__file__)):
        return f"it lacks {missing}"
    with mx.stream(mx.cpu):
        whole = mx.array([[0, 0, 0]] * 4)
        a, b = whole[:2], whole[2:]
        mx.eval(a, b)
        mx.eval(a, b)  # Only now does it count them as available.
        if not _mlx.knows_layout(a, b, a + b, mx.array.__basicsize__):
            return "its arrays are laid out differently"
        for number, name in enumerate(dtypes.ELEMENTS):
            dtype = getattr(mx, "bool_" if name == "bool" else name, None)
            if dtype and _mlx.element(a.astype(dtype)) != number:
                return "its dtypes are numbered differently"
    header = Path(mx.__file__).parent / "include/mlx/distributed/distributed_impl.h"
    if header.exists():
        methods = re.findall(r"\bvirtual\b[^(]*?([~\w]+)\(", header.read_text("utf-8"))
        if methods != _BACKEND.split():
            return "its backends have other methods"
    return None


def _check(mx: Any, options: Options) -> None:
    check_mlx(mx)
    if options.wire != "nuvec":
        raise ConfigError(
            f'MLX cannot run on nuvec with wire="{options.wire}", which is for sharing a ring with '
            "ranks that do not use nuvec. Leave NUVEC_DISTRIBUTED_WIRE unset."
        )
    if (choice := choose_engine(options)).name != "native":
        raise ConfigError(
            "MLX needs the native engine, since its calls cannot wait for Python. This rank would "
            f"use the stream engine, because {choice.why}. See NUVEC_DISTRIBUTED_ENGINE and "
            "NUVEC_DISTRIBUTED_ENCRYPT."
        )
