"""Every name and signature that has been released is still there."""

import json
from pathlib import Path

import pytest

from tests.released.surface import surface

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text())

# The defaults that the changelog tells users of.
for parameter in RELEASED["nuvec.Options"]["parameters"]:
    parameter[2] = {"encrypt": "None"}.get(parameter[0], parameter[2])


def breaks(old, new):
    """The ways in which a program written against `old` could fail on `new`."""
    before, now = old.get("parameters", []), new.get("parameters", [])
    required = {name for name, _, default in before if default is None}  # these may gain a default
    now = [[name, kind, None if name in required else default] for name, kind, default in now]
    positional = [each for each in before if each[1].startswith("POSITIONAL")]
    if now[: len(positional)] != positional:
        yield "its positional parameters have changed"
    for each in before:
        if each not in now:
            yield f"{each[0]} is gone, or has another default"
    for name, kind, default in now:
        if [name, kind, default] not in before and default is None and "VAR" not in kind:
            yield f"{name} is new, and required"
    if old.get("async") and not new.get("async"):
        yield "inspect.iscoroutinefunction no longer holds for it"
    if not set(old.get("bases", ())) <= set(new.get("bases", ())):
        yield "it has lost a base class"
    if old.get("value") != new.get("value"):
        yield "its value has changed"


def test_nothing_that_was_released_is_gone_or_changed():
    today = surface()
    assert not RELEASED.keys() - today.keys()
    problems = {name: list(breaks(entry, today[name])) for name, entry in RELEASED.items()}
    assert not {name: found for name, found in problems.items() if found}


@pytest.mark.parametrize(
    "change",
    [
        lambda old: old[:-1],
        lambda old: [old[1], old[0], *old[2:]],
        lambda old: [*old, ["more", "KEYWORD_ONLY", None]],
    ],
    ids=["removed", "reordered", "required"],
)
def test_a_change_that_would_break_a_program_is_seen(change):
    old = RELEASED["nuvec.all_sum"]
    assert list(breaks(old, {**old, "parameters": change(old["parameters"])}))
