"""Small text and JSON files, read the same however an editor saved them.

Errors from here say what is wrong; `located` adds where.
"""

import json
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

from nuvec.config import descriptors
from nuvec.errors import ConfigError

FilePath: TypeAlias = str | os.PathLike[str]

MAX_BYTES = 1 << 20
MAX_DEPTH = 16

# Unusual spaces and zero-width characters, which text pasted from a web page often has.
_INVISIBLE = re.compile(r"[^\S\n]|[\u200b-\u200f\u2060\ufeff]")
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"?|[\[\]{}]')
_SHOWN = 60  # characters of a value, or of a line on each side of an error


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put `place` before the message of a `ConfigError` from the block."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{place}: {error}") from None


def read(path: FilePath, last_read: dict[str, object] | None = None) -> str:
    """The text of a file, with `\\n` for line ends and no byte-order mark.

    `last_read` remembers it, and stands in for a file that has since been deleted.
    """
    name = os.fspath(path)
    try:
        text = _decoded(_contents(os.path.expanduser(name)))
    except FileNotFoundError:
        if last_read and isinstance(remembered := last_read.get(name), str):
            return remembered
        where = "" if name.startswith(("/", "~")) else ", counting from the working directory"
        raise ConfigError(f"no such file on this machine{where}. Check the path.") from None
    except OSError as error:
        cause = descriptors.explain(error) if descriptors.ran_out(error) else error.strerror
        raise ConfigError(f"the file cannot be read: {cause}") from None
    if last_read is not None:
        last_read[name] = text
    return text


def normalised(text: str) -> str:
    """`text` without byte-order marks or a DOS end-of-file mark, and with `\\n` for line ends."""
    return re.sub(r"\r{1,2}\n|\r", "\n", text.lstrip("\ufeff").rstrip("\x1a"))


def visible(text: str) -> str:
    """`text` without white space or zero-width characters."""
    return _INVISIBLE.sub("", normalised(text)).replace("\n", "")


def is_blank(text: str) -> bool:
    """Whether `text` holds nothing that can be seen."""
    return not visible(text)


def parse_json(text: str) -> object:
    """The value that `text` holds; an error gives the place, and quotes the line."""
    if len(text) > MAX_BYTES:
        raise ConfigError("the text is over 1 MiB, far more than any cluster needs")
    text = _INVISIBLE.sub(" ", normalised(text))
    _check_depth(text)
    try:
        # `int` would refuse a very long number with a ValueError of its own.
        return json.loads(text, object_pairs_hook=_without_repeats, parse_int=_number)
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"{_place(text, error.pos)}: {error.msg}{_quoted_line(error)}\n"
            "JSON allows no trailing commas, comments, single quotes or curly quotes."
        ) from None


def described(value: object) -> str:
    """A short account of a value that is not what was expected."""
    match value:
        case None | bool():
            return json.dumps(value)
        case dict():
            return "an object"
        case list() | tuple():
            return "a list"
        case str() | int() | float():
            shown = repr(value)
            return shown if len(shown) <= _SHOWN else f"{shown[:_SHOWN]}..."
        case _:
            return f"a {type(value).__name__}"


def _contents(name: str) -> bytes:
    if "\0" in name:
        raise ConfigError("the path holds a NUL character")
    # Checked before opening, since opening a pipe would block.
    mode = os.stat(name).st_mode
    if stat.S_ISDIR(mode):
        raise ConfigError("this is a folder. Name the file in it.")
    if not stat.S_ISREG(mode):
        raise ConfigError("this is a pipe, a socket or a device. Name an ordinary file.")
    with open(name, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ConfigError("the file is over 1 MiB, so it is probably the wrong one")
    return data


def _decoded(data: bytes) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        problem = f"byte {error.start} is not valid {error.encoding.upper()}"
    else:
        if "\0" not in text:
            return normalised(text)
        problem = "the file holds NUL bytes"
    # Raised out here, since a UnicodeDecodeError as its context would hold a key file's bytes.
    raise ConfigError(f"{problem}. Save the file as plain text in UTF-8.")


def _check_depth(text: str) -> None:
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(text):
        if token[0] in ("[", "{"):
            depth += 1
        elif token[0] in ("]", "}"):
            depth -= 1
        if depth > MAX_DEPTH:
            raise ConfigError(
                f"{_place(text, token.start())}: brackets are nested over {MAX_DEPTH} deep"
            )


def _number(digits: str) -> float:
    return int(digits) if len(digits) < 20 else float(digits)


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    result: dict[str, object] = {}
    for name, value in pairs:
        if name in result:
            raise ConfigError(f"{described(name)} is given twice in one object; keep one")
        result[name] = value
    return result


def _place(text: str, position: int) -> str:
    line = text.count("\n", 0, position) + 1
    column = position - text.rfind("\n", 0, position)
    return f"line {line}, column {column}"


def _quoted_line(error: json.JSONDecodeError) -> str:
    if "[" not in error.doc and "{" not in error.doc:
        return ""  # It may be a key file that was named by mistake.
    line = error.doc.split("\n")[error.lineno - 1]
    if "key" in line.lower():
        return ""  # A launcher's file may give the key in its "envs".
    near = line[max(error.colno - _SHOWN, 0) : error.colno + _SHOWN].strip()
    return f": {near!r}" if near else ""
