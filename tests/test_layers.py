"""The layout's rules: who may import what, and no circles, in Python or in C."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src"
NATIVE = SOURCE / "native"

# Each layer imports only from itself and from those above it.
LAYERS = [
    "errors _native",
    "config plans wire arrays",
    "protocol",
    "hostfile net",
    "engines",
    "runtime observe forming",
    "api jaccl __init__ files",
    "sharded serving mlx models server testing cli __main__ pytest_nuvec",
    "torch nuvec_torch",
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer.split()}
C_FOLDERS = ["kernels", "transport", "core", "mlx", "python"]
INTERFACE = {f"nuvec.api.{name}" for name in ("internal", "group", "health", "backends", "forming")}
IO_MODULES = {"anyio", "asyncio", "concurrent", "os", "socket", "ssl", "threading", "time"}


def module_name(path):
    return ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in sorted(SOURCE.rglob("*.py"))}
MODULES["nuvec._native"] = SOURCE / "nuvec" / "_native.pyi"


def imports(path):
    """Every module that a file names, inside functions and under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in MODULES else node.module


IMPORTS = {name: set(imports(path)) for name, path in MODULES.items()}
INCLUDES = {
    path.relative_to(NATIVE).as_posix(): set(re.findall(r'#\s*include\s*["<](.+?)[">]', text))
    for path in sorted(NATIVE.rglob("*.[ch]"))
    for text in [path.read_text(encoding="utf-8")]
}


def part_of(module):
    package, _, rest = module.partition(".")
    return rest.partition(".")[0] or "__init__" if package == "nuvec" else package


def used_by(*parts):
    found = {name: used for name, used in IMPORTS.items() if part_of(name) in parts}
    assert found
    return found.items()


def test_no_layer_imports_from_one_below():
    assert len(MODULES) > 100
    for name, used in IMPORTS.items():
        for other in used & MODULES.keys():
            assert DEPTH[part_of(other)] <= DEPTH[part_of(name)], f"{name} imports {other}"


def test_python_has_no_import_circle():
    graphlib.TopologicalSorter(IMPORTS).prepare()


def test_c_has_no_include_circle_and_its_folders_are_layers():
    assert len(INCLUDES) > 40
    graphlib.TopologicalSorter(INCLUDES).prepare()
    for name, used in INCLUDES.items():
        depth = C_FOLDERS.index(name.partition("/")[0])
        for other in used & INCLUDES.keys():
            assert C_FOLDERS.index(other.partition("/")[0]) <= depth, f"{name} includes {other}"
        assert "Python.h" not in used or name.startswith(("python/", "mlx/python."))


@pytest.mark.parametrize("part", ["plans", "wire", "arrays", "protocol"])
def test_it_touches_no_socket_clock_thread_or_lock(part):
    for name, used in used_by(part):
        assert not {other.partition(".")[0] for other in used} & IO_MODULES, name


def test_the_runtime_knows_of_no_single_collective():
    for _, used in used_by("runtime", "protocol"):
        assert {other for other in used if other.startswith("nuvec.plans")} <= {"nuvec.plans.moves"}


def test_the_runtime_knows_of_forming_only_its_place_in_a_job_that_heals():
    for _, used in used_by("runtime", "observe"):
        assert {other for other in used if "forming." in other} <= {"nuvec.forming.member"}


def test_only_the_session_its_queues_and_the_cache_take_a_lock():
    lockers = [
        name
        for name, _ in used_by("protocol", "runtime", "observe", "api")
        if re.search(r"Lock\(|\._?lock\b", MODULES[name].read_text(encoding="utf-8"))
    ]
    assert lockers == ["nuvec.api.backends", "nuvec.runtime.queue", "nuvec.runtime.session"]


def test_what_is_built_on_groups_reaches_into_them_only_through_the_internal_interface():
    built = (
        "files",
        "models",
        "sharded",
        "serving",
        "server",
        "mlx",
        "torch",
        "testing",
        "cli",
        "pytest_nuvec",
    )
    for name, used in used_by(*built):
        below = ("nuvec.protocol", "nuvec.runtime", "nuvec.api.")
        assert not [other for other in used - INTERFACE if other.startswith(below)], name
        text = MODULES[name].read_text(encoding="utf-8")
        assert not re.search(r"\b(Session|session_of|scope_of|_scope)\b", text), name


def test_nothing_in_a_group_can_unpickle():
    for name, used in IMPORTS.items():
        if part_of(name) not in ("testing", "pytest_nuvec"):
            assert not {"pickle", "marshal"} & used, name
