"""What MLX needs in order to run on nuvec. Each check raises `ConfigError`."""

import functools
import importlib
import importlib.util
import os
import re
import sys
from pathlib import Path
from typing import Any

from nuvec import Group
from nuvec.api import internal
from nuvec.arrays import dtypes
from nuvec.config import environment
from nuvec.config.options import Options
from nuvec.engines import native
from nuvec.engines.choice import choose_engine, lacks_openssl
from nuvec.errors import ConfigError
from nuvec.net import native_tls

# Before this one, an exception on a stream's thread aborts the process.
_OLDEST_MLX = "0.32.2"
_NEWEST_TESTED = "0.32.5"
# What src/native/mlx/abi.h repeats of MLX's headers, and no look at an array can prove.
_DECLARATIONS = {
    "distributed/distributed_impl.h": """class GroupImpl { public: virtual ~GroupImpl() {}
        virtual Stream communication_stream(StreamOrDevice s = {}) = 0;
        virtual int rank() = 0;
        virtual int size() = 0;
        virtual std::shared_ptr<GroupImpl> split(int color, int key = -1) = 0;
        virtual void all_sum(const array& input, array& output, Stream stream) = 0;
        virtual void all_gather(const array& input, array& output, Stream stream) = 0;
        virtual void send(const array& input, int dst, Stream stream) = 0;
        virtual void recv(array& out, int src, Stream stream) = 0;
        virtual void all_max(const array& input, array& output, Stream stream) = 0;
        virtual void all_min(const array& input, array& output, Stream stream) = 0;
        virtual void sum_scatter(const array& input, array& output, Stream stream) = 0; };""",
    "distributed/distributed.h": "private: std::shared_ptr<detail::GroupImpl> group_{nullptr}; };",
    "distributed/primitives.h": "private: Group group_; };",
    "primitives.h": "private: Stream stream_; };",
    "stream.h": "Stream { int index; Device device; explicit",
    "device.h": "DeviceType type; int index; bool operator==",
    "event.h": "std::shared_ptr<void> event_{nullptr}; uint64_t value_{0}; };",
    "utils.h": """StreamOrDevice = std::variant<
        std::monostate, Stream, ThreadLocalStream, Device, Device::DeviceType>;""",
    "allocator.h": "private: Buffer buffer_;",
}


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
        _check(mx, internal.options_of(group), spans_machines=group.engine != "native")


def is_built() -> bool:
    return native.is_built() and importlib.util.find_spec("nuvec._mlx") is not None


def unknown_mlx(mx: Any, why: str) -> ConfigError:
    return ConfigError(
        f"nuvec does not know the insides of MLX {mx.__version__}: {why}. Upgrade nuvec, or "
        f"install MLX {_NEWEST_TESTED}."
    )


def check_mlx(mx: Any) -> None:
    if _numbers(mx.__version__) < _numbers(_OLDEST_MLX):
        raise ConfigError(
            f"MLX {mx.__version__} is too old to run on nuvec: it cannot raise the error of a "
            f"failed call. Install {_OLDEST_MLX} or later."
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

    is_newer = _numbers(mx.__version__) > _numbers(_NEWEST_TESTED)
    if is_newer and (change := _changed_header(mx)):
        return change
    if missing := _mlx.bind(os.fsencode(mx.__file__)):
        return f"it lacks {missing}"
    with mx.stream(mx.cpu):
        whole = mx.array([[0, 0, 0]] * 4)
        a, b = whole[:2], whole[2:]
        mx.eval(a, b)
        mx.eval(a, b)  # Only now does it count them as available.
        if not (_mlx.finds_array(a, mx.array.__basicsize__) and _mlx.knows_layout(a, b, a + b)):
            return "its arrays are laid out differently"
        for number, name in enumerate(dtypes.ELEMENTS):
            dtype = getattr(mx, "bool_" if name == "bool" else name, None)
            if dtype and _mlx.element(a.astype(dtype)) != number:
                return "its dtypes are numbered differently"
    return None


def _changed_header(mx: Any) -> str | None:
    folders = (Path(mx.__file__).parent, Path(sys.prefix))  # as pip and conda install them
    for name, declaration in _DECLARATIONS.items():
        paths = [path for each in folders if (path := each / "include/mlx" / name).exists()]
        if not paths or _code(declaration) not in _code(paths[0].read_text("utf-8")):
            return f"its {name} {'has changed' if paths else 'is not installed'}"
    return None


def _code(source: str) -> str:
    return re.sub(r"//[^\n]*|/\*.*?\*/|\s", "", source, flags=re.DOTALL)


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _check(mx: Any, options: Options, spans_machines: bool = False) -> None:
    check_mlx(mx)
    if options.wire != "nuvec":
        raise ConfigError(
            f'MLX cannot run on nuvec with wire="{options.wire}", which is for sharing a ring with '
            "ranks that do not use nuvec. Leave NUVEC_DISTRIBUTED_WIRE unset."
        )
    if native.is_built() and lacks_openssl(options, spans_machines):
        raise native_tls.refusal("MLX's calls")
    if (choice := choose_engine(options)).name != "native":
        raise ConfigError(
            "MLX needs the native engine, since its calls cannot wait for Python. This rank would "
            f"use the stream engine, because {choice.why}. See NUVEC_DISTRIBUTED_ENGINE."
        )
