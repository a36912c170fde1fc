"""Writes src/nuvec/api/shortcuts.pyi from the methods of `Group`. Run it with `make stubs`."""

import ast
import inspect
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

from nuvec import Group
from nuvec.api import shortcuts

STUB = Path(__file__).parents[1] / "src" / "nuvec" / "api" / "shortcuts.pyi"


def stub() -> str:
    imports = {"from nuvec.api.group import Group"}
    functions = []
    for name in shortcuts.__all__:
        method = getattr(Group, name)
        module = ast.parse(inspect.getsource(sys.modules[method.__module__]))
        classes = [node for node in module.body if isinstance(node, ast.ClassDef)]
        members = [node for each in classes for node in each.body]
        found = [n for n in members if isinstance(n, ast.FunctionDef) and n.name == name]
        for definition in found[:-1] or found:  # the overloads, if it has any
            imports.update(_imports(definition, module, method.__module__))
            functions.append(_function(definition, inspect.getdoc(method) or ""))
    names = "".join(f'    "{name}",\n' for name in shortcuts.__all__)
    heading = "# Written by `make stubs` from the methods of Group. Do not edit."
    parts = [heading, "\n".join(sorted(imports)), f"__all__ = [\n{names}]", *functions]
    return "\n\n".join(parts) + "\n"


def _function(definition: ast.FunctionDef, docstring: str) -> str:
    arguments = definition.args
    positional = arguments.args[1:]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    lines = [*map(_parameter, positional, defaults), "*"]
    for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        if argument.arg == "tag":
            lines.append("group: Group | None = None")
        lines.append(_parameter(argument, default))
    assert definition.returns
    end = "\n" if "\n" in docstring else ""
    return "".join(
        [
            "@overload\n" if definition.decorator_list else "",
            f"def {definition.name}(\n",
            *(f"    {line},\n" for line in lines),
            f") -> {ast.unparse(definition.returns)}:\n",
            textwrap.indent(f'"""{docstring}{end}"""', "    "),
        ]
    )


def _parameter(argument: ast.arg, default: ast.expr | None) -> str:
    return ast.unparse(argument) + (f" = {ast.unparse(default)}" if default else "")


def _imports(definition: ast.FunctionDef, module: ast.Module, home: str) -> Iterator[str]:
    """An import for each name in a signature that is not built in."""
    origins = {
        alias.name: node.module
        for node in module.body
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }
    for part in (definition.args, definition.returns, *definition.decorator_list):
        for node in ast.walk(part) if part else ():
            if isinstance(node, ast.Name) and node.id != "Group":
                if node.id in origins:
                    yield f"from {origins[node.id]} import {node.id}"
                elif hasattr(sys.modules[home], node.id):
                    yield f"from {home} import {node.id}"


if __name__ == "__main__":
    STUB.write_text(stub())
