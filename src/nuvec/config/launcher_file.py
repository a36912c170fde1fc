"""The file that `mlx.launch --hostfile` takes, which serves as a hostfile or a device matrix too.

    {"backend": "jaccl", "envs": ["A=1"], "hosts": [{"ssh": "a", "ips": [...], "rdma": [...]}]}

People keep notes of their own in it, and those are passed over. A name that seems to say where or
how to connect is either obeyed or refused.
"""

import os
import re
from collections.abc import Collection, Iterator
from typing import Any

from nuvec.config import textfile
from nuvec.config.textfile import described, located
from nuvec.errors import ConfigError

_PORT = re.compile(r"(start(ing)?|base|first|tcp|listen)?(port|prot|pot|por|prt)s?\d*")
_SETTING = re.compile(
    r"ips?\d*|ipv[46]|ip(addr|address)|addrs?|address(es)?|interfaces?|ifaces?|ifname|bind|listen"
    r"|advertise|coordinator|rendezvous|connections|wires?|transport|backend|rdma|ibv"
    r"|rank|envs?|key(file)?|encrypt(ed|ion)?|tls|insecure|timeout"
)
_NOTE = re.compile(r"ssh|comments?|notes?|description")


def machines(document: object) -> list[dict[str, Any]] | None:
    """Each rank's entry; `None` for a document of any other shape."""
    if isinstance(document, dict):
        top, document = document, document.get("hosts")
        if not isinstance(document, list) or not document:
            raise ConfigError('an object at the top must have "hosts", a list with every rank')
        _refuse_settings(top, read=("hosts", "backend", "envs"))
    elif not isinstance(document, list) or not any(isinstance(entry, dict) for entry in document):
        return None
    for rank, entry in enumerate(document):
        if not isinstance(entry, dict):
            raise ConfigError(
                f'rank {rank} is {described(entry)}, not an object with "ips" or "rdma"'
            )
        with located(f"rank {rank}"):
            if str(entry.get("rank", rank)) != str(rank):
                raise ConfigError(
                    f'"rank" is {described(entry["rank"])}, but ranks count from 0 in the order of '
                    "the list. Reorder it, or remove that."
                )
            if entry.get("ips") or entry.get("rdma"):  # Otherwise their lack is the error.
                _refuse_settings(entry, read=("ips", "rdma", "port", "rank"))
    return document


def asks_for_a_ring(text: str) -> bool:
    """Whether its backend is JACCL's ring, for which `mlx.launch` would set MLX_JACCL_RING."""
    return _at_the_top(text, "backend") == "jaccl-ring"


def require_variables(text: str, names: Collection[str]) -> None:
    """Refuse a file whose "envs" give one of `names` that is not set here."""
    envs = _at_the_top(text, "envs") or []
    for each in envs if isinstance(envs, list | dict) else [envs]:
        name = str(each).partition("=")[0].strip()
        if name in names and name not in os.environ:
            raise ConfigError(
                f'"envs" gives {name}, which only mlx.launch would set. Set it for this process, '
                "or remove it from the file."
            )


def _at_the_top(text: str, name: str) -> object:
    document = None if textfile.is_blank(text) else textfile.parse_json(text)
    return document.get(name) if isinstance(document, dict) else None


def _refuse_settings(entry: dict[str, Any], read: Collection[str]) -> None:
    for name, words in _names({name: entry[name] for name in entry if name not in read}):
        if any(map(_PORT.fullmatch, words)):
            advice = 'To choose ports, put one "port" beside each rank\'s "ips"'
        elif any(map(_SETTING.fullmatch, words)):
            advice = "Addresses go in each rank's \"ips\", and options in nuvec's variables"
        else:
            continue
        raise ConfigError(f'"{name[:60]}" would have no effect here. {advice}; then remove it.')


def _names(value: object) -> Iterator[tuple[str, list[str]]]:
    """Each name that is given a value, at any depth and outside notes, with its words."""
    if isinstance(value, list):
        for item in value:
            yield from _names(item)
    elif isinstance(value, dict):
        for name, inner in value.items():
            words = [word.lower() for word in re.findall(r"[A-Z]?[a-z\d]+|[A-Z\d]+", name)]
            if inner not in (None, "", [], {}) and not any(map(_NOTE.fullmatch, words)):
                yield name, words
                yield from _names(inner)
