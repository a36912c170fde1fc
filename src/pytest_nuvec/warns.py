"""Makes `pytest.warns` see only its own rank's warnings.

It works by swapping the process's filters and `showwarning`, which ranks that overlap would undo
for each other. Here those are swapped once for all ranks, and ask which rank is warning.
"""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import pytest

from nuvec.testing.body import Body, current_body


@contextlib.contextmanager
def per_rank() -> Iterator[None]:
    recorders: dict[pytest.WarningsRecorder, Body | None] = {}  # those that are open, oldest first

    def listeners() -> list[pytest.WarningsRecorder]:
        """The rank's innermost one. A warning from a thread of no rank goes to every rank's."""
        innermost = {rank: recorder for recorder, rank in list(recorders.items())}
        ours = current_body.get(None)
        return [recorder for rank, recorder in innermost.items() if ours in (rank, None)]

    class MatchesWhenAwaited(type):
        def __subclasscheck__(cls, category: type) -> bool:
            return bool(listeners())

    class Awaited(Warning, metaclass=MatchesWhenAwaited):
        pass

    def enter(recorder: pytest.WarningsRecorder) -> pytest.WarningsRecorder:
        recorders[recorder] = current_body.get(None)
        warnings.simplefilter("always", Awaited)
        return recorder

    def leave(recorder: pytest.WarningsRecorder, *error: object) -> None:
        del recorders[recorder]

    def show(*fields: Any) -> None:
        for recorder in (found := listeners()):
            recorder.list.append(warnings.WarningMessage(*fields))
        if not found:
            usual(*fields)

    usual = warnings.showwarning
    with warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(warnings, "showwarning", show)
        patch.setattr(pytest.WarningsRecorder, "__enter__", enter)
        patch.setattr(pytest.WarningsRecorder, "__exit__", leave)
        yield
