"""The C parts. They are optional: without a compiler, nuvec runs on the stream engine."""

import sys
import sysconfig
from glob import glob

from setuptools import Extension, setup

# Free-threaded Python has no stable ABI.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")

setup(
    ext_modules=[
        Extension(
            "nuvec._native",
            sources=sorted(glob("src/native/*/*.c")),
            depends=sorted(glob("src/native/*/*.h")),
            include_dirs=["src/native"],
            define_macros=[("Py_LIMITED_API", "0x030B0000")] if STABLE_ABI else [],
            extra_compile_args=["-std=c11", "-O3", "-fvisibility=hidden", "-pthread"],
            extra_link_args=["-pthread"],
            libraries=["dl"] if sys.platform == "linux" else [],
            py_limited_api=STABLE_ABI,
            optional=True,
        ),
        # nuvec inside MLX. It alone needs a C++ compiler.
        Extension(
            "nuvec._mlx",
            sources=sorted(glob("src/native/mlx/*.cpp")),
            depends=sorted(glob("src/native/*/*.h")),
            include_dirs=["src/native"],
            define_macros=[("Py_LIMITED_API", "0x030B0000")] if STABLE_ABI else [],
            extra_compile_args=["-std=c++17", "-O2", "-fvisibility=hidden", "-pthread"],
            extra_link_args=["-pthread"],
            libraries=["dl"] if sys.platform == "linux" else [],
            py_limited_api=STABLE_ABI,
            optional=True,
        ),
        # Not a module: an ibverbs library for tests, which _native loads when asked to.
        Extension(
            "nuvec._emulated_verbs",
            sources=sorted(glob("src/emulator/*.c")),
            depends=[*sorted(glob("src/emulator/*.h")), "src/native/transport/verbs_abi.h"],
            include_dirs=["src/native"],
            extra_compile_args=["-std=c11", "-O3", "-fvisibility=hidden", "-pthread"],
            extra_link_args=["-pthread"],
            py_limited_api=STABLE_ABI,
            optional=True,
        ),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
