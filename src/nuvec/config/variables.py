"""One environment variable in, one checked value out. Each reader takes a variable that is set."""

import math
import os
import re
from collections.abc import Sequence

from nuvec.errors import ConfigError

_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off")


def first_set(*names: str) -> str | None:
    """The first of `names` that is set, even to nothing."""
    return next((name for name in names if name in os.environ), None)


def shown(name: str) -> str:
    """`NAME='value'`, for messages."""
    return f"{name}={os.environ[name]!r}"


def whole_number(name: str) -> int:
    """A rank or a count of ranks."""
    text = os.environ[name].strip()
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise ConfigError(f"{shown(name)} must be a whole number, 0 or more")
    return int(text)


def seconds(name: str) -> float:
    """A positive, finite time."""
    try:
        value = float(os.environ[name])
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise ConfigError(
            f"{shown(name)} must be a positive, finite number of seconds, such as 30 or 2.5"
        )
    return value


def choice(name: str, choices: Sequence[str]) -> str:
    """One of `choices`, in any case."""
    value = os.environ[name].strip().lower()
    if value not in choices:
        raise ConfigError(f"{shown(name)} must be one of {', '.join(choices)}")
    return value


def flag(name: str) -> bool:
    """Yes or no. Anything unclear is an error, since a guess could turn encryption off."""
    return choice(name, _TRUE + _FALSE) in _TRUE


def path(name: str) -> str:
    """The name of a file."""
    value = os.environ[name].strip()
    if not value:
        raise ConfigError(f"{name} is set but empty. Set it to a file's path, or unset it.")
    return value
