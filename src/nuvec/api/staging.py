"""Calls on arrays that are on a GPU. `arrays/devices.py` has the rules."""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any

from nuvec.arrays import devices
from nuvec.arrays.devices import Upload
from nuvec.runtime.waiting.call import Afterwards, Waitable, run_to_its_end


def staged(start: Callable[..., Waitable[Any]], *arguments: object) -> Waitable[Any]:
    """Start a call again, after `start(*arguments)` has raised `OnDevice`."""
    staging = devices.Staging()
    started = staging.run(start, *arguments)
    # The root of a broadcast in place has an `out` that it does not fill.
    outs = [*staging.outs.values()] if started.fills_out else []
    started.then = partial(_upload, started.then, outs, staging.results)
    return started


def _upload(
    first: Afterwards | None, outs: list[Upload], results: list[Upload], value: Any
) -> Generator[Any, Any, Any]:
    if first:
        value = yield from first(value)
    if uploads := outs + results:
        results.clear()
        yield from run_to_its_end(partial(_run_all, uploads))
    return value


def _run_all(uploads: list[Upload]) -> None:
    for upload in uploads:
        upload.run()
