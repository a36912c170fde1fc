"""A model's configuration and tokenizer. Each rank checks them, since it cannot trust rank 0's."""

import fnmatch
import json
import re
from collections.abc import Collection, Container, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from mlx_lm import utils
from numpy.typing import NDArray
from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

from nuvec.models.boxes import Box

_VOCABULARIES = [
    "tokenizer.json",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
    "*.model",
    "*.tiktoken",
]
_TOKENIZER_SETTINGS = ["tokenizer_config.json", "special_tokens_map.json"]
PATTERNS = [
    *("config.json", "generation_config.json", "hf_quant_config.json"),
    *("added_tokens.json", "merges.txt", "chat_template.jinja", "chat_template.json"),
    *_TOKENIZER_SETTINGS,
    *_VOCABULARIES,
]
# Settings that name a module to import or a class to call.
_NAMES = {
    "model_type": r"[\w-]+",
    "chat_template_type": r"\w+",
    "tool_parser_type": r"\w+",
    "tokenizer_class": r"\w*(Tokenizer(Fast)?|Backend)",
}
# transformers takes any of its classes for a tokenizer's. Those with none of these bases may start
# a program, or find another class and offer to run a repository's code.
_TOKENIZER_BASES = {"TokenizersBackend", "SentencePieceBackend", "MistralCommonBackend"}
# A tokenizer would open what these name. Real models have paths of their makers' machines there.
_PATHS = re.compile(r"\w*_(files?|path|dir)|init_inputs|vocab|merges")


class Texts(dict[str, bytearray]):
    """The files, by name, as a `Source` and a `Target` of tensors of bytes."""

    def read(self, names: list[str], own: Container[str]) -> Iterator[NDArray[Any]]:
        return (np.frombuffer(self[name], np.uint8) for name in names)

    def paste(self, name: str, box: Box, data: NDArray[Any]) -> None:
        np.frombuffer(self[name], np.uint8)[slice(*box[0])] = data


def is_allowed(name: str) -> bool:
    is_plain = re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII)
    return bool(is_plain) and any(fnmatch.fnmatchcase(name, pattern) for pattern in PATTERNS)


def check_complete(names: Collection[str]) -> None:
    """Without its files, transformers makes up a tokenizer, which may have no words at all."""
    if "config.json" not in names:
        raise ValueError("config.json is missing")
    if not any(fnmatch.filter(names, pattern) for pattern in _VOCABULARIES):
        raise ValueError("tokenizer.json is missing")


def write(folder: Path, files: Texts) -> None:
    for name in files:
        data = bytes(files[name])
        if not is_allowed(name):
            raise ValueError(f"rank 0 sent a file named {name!r}, which is not allowed")
        if name == "config.json":
            _check_config(_checked_names(name, data))
        elif name in _TOKENIZER_SETTINGS:
            settings = _checked_names(name, data)
            data = json.dumps(
                {k: v for k, v in settings.items() if not _PATHS.fullmatch(k)}
            ).encode()
        (folder / name).write_bytes(data)


def load_tokenizer(folder: Path, config: dict[str, Any]) -> Any:
    settings = {"trust_remote_code": False, "local_files_only": True}
    try:
        return utils.load_tokenizer(folder, settings, eos_token_ids=config.get("eos_token_id"))
    except Exception as error:  # The tokenizers library raises this very class.
        if "trust_remote_code" in str(error):
            raise ValueError(
                "the model's tokenizer needs code of its own, which is never run"
            ) from None
        raise ValueError(f"the model's tokenizer cannot be loaded: {error!r}") from error


def _checked_names(name: str, data: bytes) -> dict[str, Any]:
    settings: dict[str, Any] = json.loads(data)
    for key, pattern in _NAMES.items():
        value = settings.get(key)
        is_plain = isinstance(value, str) and re.fullmatch(pattern, value, re.ASCII)
        if value and not (is_plain and (key != "tokenizer_class" or _only_reads_words(value))):
            raise ValueError(f"{name} has {key}={value!r}, which is not allowed")
    return settings


def _only_reads_words(tokenizer: str) -> bool:
    """For a name that it does not know, transformers takes `TokenizersBackend`."""
    plain = tokenizer.removesuffix("Fast")
    if plain in ("PreTrainedTokenizer", "PythonBackend"):  # These too stand for that one.
        return True
    kinds = filter(None, map(tokenizer_class_from_name, (plain, f"{plain}Fast")))
    return all(_TOKENIZER_BASES & {base.__name__ for base in kind.__mro__} for kind in kinds)


def _check_config(config: dict[str, Any]) -> None:
    if (code := config.get("model_file")) is not None:
        raise ValueError(f"the model needs code of its own, {code!r}, which is never run")
    if not config.get("model_type"):
        raise ValueError("config.json has no model_type")
