"""Rank 0's side: finding a model's files, checking them, and reading one tensor at a time."""

import errno
import fnmatch
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx
from huggingface_hub import snapshot_download

from nuvec.files.errors import Fault, trying_to
from nuvec.files.manifest import Version
from nuvec.models import building, texts

_WEIGHTS = "model*.safetensors"
_INDEX = "model.safetensors.index.json"
_LONGEST_HEADER = 100_000_000  # the format's own limit
_LFS_POINTER = b"version https://git-lfs"

# A service that loads again must not wait for the Hub, nor change its model in mid-answer.
_downloaded: dict[str, str] = {}


class Checkpoint:
    def __init__(self, name: str | os.PathLike[str] | None) -> None:
        """Raises `ValueError` for a file that is missing, cut or damaged. It reads no weight."""
        self._folder = _resolve(name)
        try:
            self._paths = sorted(self._folder.glob(_WEIGHTS))
            self._versions = [Version.of(path.stat()) for path in self._paths]
            self.texts = {
                path.name: _read_text(path)
                for pattern in texts.PATTERNS
                for path in sorted(self._folder.glob(pattern))
                if texts.is_allowed(path.name)
            }
            texts.check_complete(self.texts.keys())
            self._check_weights()
        except (OSError, ValueError) as error:
            raise ValueError(f"cannot load the model in {self._folder}: {error}") from error
        self.headers = building.headers_of(self._arrays())

    def read(self, folder: Path, names: list[str]) -> Iterator[Any]:
        """These parameters, as `sanitize` gives them. None stays in memory once it is let go."""
        if not names:
            return
        try:
            arrays = building.take_parameters(building.build(folder, self._arrays())[0], names)
            for name in names:
                mx.clear_cache()
                mx.eval(arrays[name])
                yield arrays.pop(name)
        except (RuntimeError, ValueError) as error:
            self._check_versions()
            raise Fault("read", os.fsencode(self._folder), errno.EIO, str(error)) from error
        self._check_versions()

    def _arrays(self) -> dict[str, Any]:
        return {name: x for path in self._paths for name, x in mx.load(str(path)).items()}

    def _check_weights(self) -> None:
        """mlx-lm takes whichever files it finds, and the last of two tensors with one name."""
        present = {path.name for path in self._paths}
        if (index := self._folder / _INDEX).exists():
            names = json.loads(_read_text(index)).get("weight_map", {}).values()
            listed = set(fnmatch.filter(names, _WEIGHTS))  # mlx-lm reads no mtp.safetensors, say.
            # A conversion may leave the index of the original behind, and that names no file here.
            if (missing := listed - present) and (missing != listed or not present):
                raise ValueError(f"{min(missing)} is missing")
        if not present:
            raise ValueError(f"there is no {_WEIGHTS} file")
        homes: dict[str, str] = {}
        for path in self._paths:
            for tensor in _tensors_in(path):
                if (home := homes.setdefault(tensor, path.name)) != path.name:
                    raise ValueError(f"{home} and {path.name} both hold {tensor}")

    def _check_versions(self) -> None:
        for path, version in zip(self._paths, self._versions, strict=True):
            with trying_to("read", os.fsencode(path)):
                if Version.of(path.stat()) != version:
                    raise OSError(errno.EBUSY, "it changed while the model was loaded")


def _resolve(name: str | os.PathLike[str] | None) -> Path:
    if not isinstance(name, str | os.PathLike) or not os.fspath(name):
        raise ValueError(f"name={name!r} is neither a folder nor a name on the Hub")
    if (path := Path(name).expanduser()).is_dir():
        return path.absolute()
    if path.exists():
        raise ValueError(f"{path} is a file. Give the folder that holds it and config.json")
    if not isinstance(name, str) or name.startswith(("/", ".", "~")):
        raise ValueError(f"there is no folder {path}")
    patterns = [*texts.PATTERNS, _WEIGHTS, _INDEX]
    try:
        if not os.path.isdir(_downloaded.get(name, "")):
            _downloaded[name] = snapshot_download(
                name, allow_patterns=patterns, ignore_patterns="*/*"
            )
        return Path(_downloaded[name])
    except Exception as error:  # The Hub's client lets those of its HTTP library through.
        raise ValueError(f"{name!r} is no folder, and the Hub did not give it: {error}") from error


def _read_text(path: Path) -> bytes:
    data = path.read_bytes()
    _refuse_pointer(path, data)
    if path.suffix != ".json":
        return data
    try:
        text = data.decode(json.detect_encoding(data))  # The libraries read only plain UTF-8.
        if not isinstance(json.loads(text), dict):
            raise ValueError("it holds no JSON object")
    except ValueError as error:
        raise ValueError(f"{path.name} is cut short or damaged: {error}") from None
    return text.encode()


def _tensors_in(path: Path) -> list[str]:
    size = path.stat().st_size
    with path.open("rb") as file:
        _refuse_pointer(path, first := file.read(len(_LFS_POINTER)))
        length = int.from_bytes(first[:8], "little")
        try:
            file.seek(8)
            header = json.loads(file.read(length) if length <= min(size, _LONGEST_HEADER) else "")
            header.pop("__metadata__", None)
            end = 8 + length + max((each["data_offsets"][1] for each in header.values()), default=0)
        except (ValueError, TypeError, LookupError, AttributeError):
            raise ValueError(f"{path.name} is cut short, or is no safetensors file") from None
    if size != end:
        raise ValueError(f"{path.name} has {size:,} bytes, and its header says {end:,}")
    try:
        mx.load(str(path))  # It checks each tensor's shape against its bytes.
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"{path.name} is damaged: {error}") from None
    return list(header)


def _refuse_pointer(path: Path, data: bytes) -> None:
    if data.startswith(_LFS_POINTER):
        raise ValueError(f"{path.name} is only a pointer to the file. Run `git lfs pull`")
