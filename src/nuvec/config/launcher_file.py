"""The file that `mlx.launch --hostfile` takes, which serves as a hostfile or a device matrix too.

    {"backend": "jaccl", "envs": ["A=1"], "hosts": [{"ssh": "a", "ips": [...], "rdma": [...]}]}

People keep notes of their own in it, under any name, and those are passed over.
"""

import os
import re
import warnings
from collections.abc import Collection
from typing import Any

from nuvec.config import textfile
from nuvec.config.textfile import described
from nuvec.errors import ConfigError

# These match a whole name's letters, so "ssh_port" and "thunderbolt_port" are notes.
_PORT = re.compile(r"(start|starting|base|first|default|tcp|listen|ring|mlx|nuvec)?(port|prot)s?")
_SETTINGS = re.compile(r"options|settings|config|defaults|network|tcp|ring|mlx|nuvec")


def machines(document: object) -> list[dict[str, Any]] | None:
    """Each rank's entry; `None` for a document of any other shape."""
    if isinstance(document, dict):
        document = document.get("hosts")
        if not isinstance(document, list) or not document:
            raise ConfigError('an object at the top must have "hosts", a list with every rank')
    elif not isinstance(document, list) or not any(isinstance(entry, dict) for entry in document):
        return None
    for rank, entry in enumerate(document):
        if not isinstance(entry, dict):
            raise ConfigError(
                f'rank {rank} is {described(entry)}, not an object with "ips" or "rdma"'
            )
    return document


def refuse_ports(entry: object, but: str | None = None) -> None:
    """Raise `ConfigError` if `entry` gives a port's number under any name `but` that one."""
    for name, value in entry.items() if isinstance(entry, dict) else ():
        letters = re.sub(r"[^a-z]", "", name.lower())
        if _SETTINGS.fullmatch(letters):
            refuse_ports(value)
        elif name != but and _PORT.fullmatch(letters) and re.search(r"\b\d\d+\b", str(value)):
            raise ConfigError(
                f'"{name[:60]}" would have no effect here. To choose ports, put one '
                '"port" beside each rank\'s "ips" in its stead.'
            )


def asks_for_a_ring(text: str) -> bool:
    """Whether its backend is JACCL's ring, for which `mlx.launch` would set MLX_JACCL_RING."""
    return _top(text).get("backend") == "jaccl-ring"


def warn_of_options(text: str, variables: Collection[str]) -> None:
    """Warn of each of `variables` that the file tries to give, and that is not set here."""
    top = _top(text)
    envs = top.get("envs")
    names = {f"NUVEC_DISTRIBUTED_{name.upper()}" for name in top}
    for each in envs if isinstance(envs, list | dict) else [envs]:
        names.add(str(each).partition("=")[0].strip())
    for name in variables:
        if name in names and name not in os.environ:
            warnings.warn(
                f"the file of hosts tries to give {name}, but nuvec takes no options from it, and "
                'only mlx.launch sets its "envs". Set that variable for this process.',
                RuntimeWarning,
                stacklevel=1,
            )


def _top(text: str) -> dict[str, Any]:
    document = None if textfile.is_blank(text) else textfile.parse_json(text)
    return document if isinstance(document, dict) else {}
