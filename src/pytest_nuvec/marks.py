"""The arguments of `@pytest.mark.ranks`."""

from typing import Any, NamedTuple

import pytest

_SIGNATURE = 'ranks(*sizes, backend="ring", options=None, processes=False, timeout=30, wires=1)'
HELP = f"{_SIGNATURE}: run the test once per rank, all at once, for each size (nuvec)"


_Param = type(pytest.param())


class Ranks(NamedTuple):
    sizes: tuple[Any, ...]  # each a `pytest.param` of one whole number
    backend: str = "ring"
    options: Any = None
    processes: bool = False
    timeout: float = 30.0
    wires: int = 1


def parse(mark: pytest.Mark, test: str) -> Ranks:
    """The backend and the options are checked only when the test runs, since that imports nuvec."""
    sizes = tuple(each if isinstance(each, _Param) else pytest.param(each) for each in mark.args)
    if unknown := mark.kwargs.keys() - Ranks._fields[1:]:
        problem = f"has no argument {min(unknown)!r}"
    elif not sizes or not all(_is_one_size(*each.values) for each in sizes):
        problem = f"needs one or more sizes, each a whole number of 1 or more, not {mark.args!r}"
    else:
        ranks = Ranks(sizes, **mark.kwargs)
        if type(ranks.timeout) in (int, float) and ranks.timeout > 0:
            return ranks
        problem = f"needs a positive timeout in seconds, not {ranks.timeout!r}"
    pytest.fail(f"{test}: the mark {problem}. Write @pytest.mark.{_SIGNATURE}.", pytrace=False)


def _is_one_size(*values: Any) -> bool:
    return len(values) == 1 and type(values[0]) is int and values[0] > 0
