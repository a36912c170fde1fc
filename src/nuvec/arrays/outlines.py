"""Where two trees differ.

A tree's *outline* is the start of its entries, in the common order, as JSON that is short enough to
travel with a call. It ends in `null` if there are no more.
"""

import itertools
import json
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import msgspec

Path: TypeAlias = tuple[int | str, ...]  # indices, and the reprs of keys

_OUTLINE_BYTES = 400  # The last entry starts before this, and is no longer than this.
_SHOWN = 400  # characters of a path


class Entry(NamedTuple):
    path: Path
    what: str
    same_as: Path | None = None  # the first place, in the common order, that has this array

    def __str__(self) -> str:
        return self.what + (f", the same array as {text_of(self.same_as)}" if self.same_as else "")


class Difference(NamedTuple):
    """The first place at which two trees differ, and what each has there."""

    place: int  # in the common order
    path: Path
    one: str
    other: str

    def in_words(self, call: str) -> tuple[str, str]:
        where = f"{call} in which x{text_of(self.path)[-_SHOWN:]} is"
        return f"{where} {self.one[:_SHOWN]}", f"{where} {self.other[:_SHOWN]}"


def text_of(path: Path) -> str:
    return "".join(f"[{part}]" for part in path)


def first_difference(
    one: Sequence[Entry], other: Sequence[Entry], may_untie: bool = False
) -> Difference | None:
    """With `may_untie`, `other` may have distinct arrays where `one` has the same."""
    if one is other or one == other:
        return None
    firsts = {entry.path: entry.same_as or entry.path for entry in one}
    for place, (a, b) in enumerate(itertools.zip_longest(one, other)):
        if a is None or (b and b.path < a.path):
            return Difference(place, b.path, "missing", str(b))
        if b is None or a.path < b.path:
            return Difference(place, a.path, str(a), "missing")
        is_covered = may_untie and firsts[a.path] == firsts[b.same_as or b.path]
        if a.what != b.what or not (a.same_as == b.same_as or is_covered):
            return Difference(place, a.path, str(a), str(b))
    return None


def write(entries: Sequence[Entry]) -> bytes:
    """Two outlines that differ both reach the first difference, unless its entry is very long."""
    texts: list[str] = []
    size = 0
    for entry in itertools.chain(entries, [None]):
        text = json.dumps(entry, separators=(",", ":"))
        if size >= _OUTLINE_BYTES or len(text) > _OUTLINE_BYTES:
            break
        texts.append(text)
        size += len(text) + 1
    return f"[{','.join(texts)}]".encode()


def is_complete(outline: bytes) -> bool:
    return bool(json.loads(outline)[-1] is None)


def tell_apart(one: str, other: str) -> tuple[str, str]:
    """Words for two ranks' calls, each of which may have an outline on its second line."""
    (call, _, outline), (other_call, _, other_outline) = one.partition("\n"), other.partition("\n")
    if call != other_call or outline == other_outline:
        return call, other_call
    try:
        sides = [
            msgspec.json.decode(each, type=list[Entry | None]) for each in (outline, other_outline)
        ]
        found = first_difference(list(filter(None, sides[0])), list(filter(None, sides[1])))
    except (ValueError, TypeError, msgspec.DecodeError):  # No rank writes such an outline.
        return call, other_call
    if found and found.place < min(map(len, sides)):
        return found.in_words(call)
    return f"{call} that starts {outline}", f"{call} that starts {other_outline}"
