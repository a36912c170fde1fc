"""The steps of `load`, which all ranks take together.

1. Rank 0 checks the model's files, and sends their headers, the configuration and the tokenizer.
2. Each rank builds the whole model with no weights, and measures its machine.
3. Each works out the placement, and all check that theirs are equal.
4. Each is given its own tensors.
"""

import contextlib
import functools
import math
import numbers
import os
import socket
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import mlx_lm
import msgspec
import numpy as np
from mlx_lm import utils

from nuvec.api.group import Group
from nuvec.errors import MismatchError
from nuvec.files.peers import Peers
from nuvec.models import boxes, building, machines, running, sizes, texts
from nuvec.models.cache import Cache, key_of
from nuvec.models.checkpoint import Checkpoint
from nuvec.models.placement import Machine, Placement, place
from nuvec.models.sending import Boxes, Header, Sending
from nuvec.models.splits import divide
from nuvec.models.steps import together

_SPLITS = ("layers", "tensor")
_CACHE = "~/.cache/nuvec/models"


class _Choices(NamedTuple):
    """The arguments on which the ranks must agree."""

    split: str
    weights: tuple[float, ...] | None
    dtype: str | None


class _Contents(NamedTuple):
    texts: dict[str, int]  # their sizes
    tensors: dict[str, Header]  # as the files have them, before `sanitize`


class Loading:
    def __init__(
        self, peers: Peers, split: Any, weights: Any, dtype: Any, cache: Any, progress: Any
    ) -> None:
        self._peers, self._rank = peers, peers.view.rank
        self._progress = progress or (lambda done, total: None)
        self._cache_path = _CACHE if cache is None else cache
        self._cache: Cache | None = None  # A group of one needs none.
        self._checkpoint: Checkpoint | None = None  # on rank 0
        checked = partial(_checked, peers.view.size, split, weights, dtype, progress)
        self._choices: _Choices = self._agreed("arguments", together(peers, checked, _Choices))

    def run(self, name: Any, group: Group) -> tuple[Any, Any]:
        """Gives the model, which will run on `group`, and the tokenizer."""
        peers = self._peers
        with contextlib.ExitStack() as stack:
            together(peers, partial(self._open_folders, stack))
            opening = None if self._rank else partial(self._open_checkpoint, name)
            contents: _Contents = together(peers, opening, _Contents)[0]
            together(peers, partial(self._build, self._share_texts(contents.texts), contents))
            measured = self._measure()
            self._agreed("placement", together(peers, partial(self._place, measured), str))
            together(peers, self._load_tokenizer)
            parts = self._share_tensors()
        offers = together(peers, partial(self._assemble, parts, group), running.Offer)
        self._model.agree(offers)
        return self._model, self._tokenizer

    def _agreed(self, subject: str, values: list[Any]) -> Any:
        if any(value != values[0] for value in values):
            rows = [f"  rank {rank}: {value}" for rank, value in enumerate(values)]
            self._peers.has_failed = True
            head = f"the ranks disagree on the {subject} of models.load."
            raise MismatchError("\n".join([head, *rows, "The group is healthy."]))
        return values[0]

    def _open_folders(self, stack: contextlib.ExitStack) -> None:
        if self._peers.view.size == 1:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            return
        bound = machines.bytes_in_variable("NUVEC_MODELS_CACHE_GB")
        self._cache = Cache(Path(os.fsdecode(self._cache_path)).expanduser().absolute(), bound)
        stack.callback(self._cache.close)
        self._folder = self._cache.scratch

    def _open_checkpoint(self, name: Any) -> _Contents:
        self._checkpoint = checkpoint = Checkpoint(name)
        lengths = {name: len(data) for name, data in checkpoint.texts.items()}
        return _Contents(lengths, checkpoint.headers)

    def _share_texts(self, lengths: dict[str, int]) -> texts.Texts:
        given = self._checkpoint.texts if self._checkpoint else lengths
        files = texts.Texts({name: bytearray(each) for name, each in given.items()})
        headers = {name: Header((length,), "uint8") for name, length in lengths.items()}
        need = {name: [boxes.whole(header.shape)] for name, header in headers.items()}
        self._sending(headers, [need] * self._peers.view.size, files).run(lambda done, total: None)
        return files

    def _build(self, files: texts.Texts, contents: _Contents) -> None:
        texts.write(self._folder, files)
        arrays = building.placeholders(contents.tensors)
        self._model, self._config = building.build(self._folder, arrays)
        self._sent = building.headers_of(building.parameters(self._model))
        if self._choices.dtype:
            building.cast(self._model, self._choices.dtype)
        self._held = building.headers_of(building.parameters(self._model))
        self._divide = functools.cache(partial(divide, self._model, ranks=self._peers.view.size))

    def _measure(self) -> list[Machine]:
        peers = self._peers
        measured = machines.measure(peers, sizes.probe(self._held, self._config))
        hosts = together(peers, socket.gethostname, str)
        steady = None if self._rank else partial(self._steadied, measured, hosts)
        steadied: list[Machine] = together(peers, steady, list[Machine])[0]
        return steadied

    def _steadied(self, measured: list[Machine], hosts: list[str]) -> list[Machine]:
        if self._cache:
            key = key_of(hosts, self._held)
            with contextlib.suppress(msgspec.MsgspecError, ZeroDivisionError):
                before = msgspec.json.decode(self._cache.note(key), type=list[Machine])
                measured = machines.steadied(measured, before)
            self._cache.keep_note(key, msgspec.json.encode(measured))
        return measured

    def _place(self, measured: list[Machine]) -> str:
        split, weights, _ = self._choices
        splits = _SPLITS if split == "auto" else (split,)
        if len(measured) == 1:
            splits = _SPLITS[:1]
        model_sizes = sizes.of(self._held, self._config, self._model)
        self._placement: Placement
        self._placement, self._shares = place(splits, self._divide, model_sizes, measured, weights)
        cuts = [sorted(share.tensors.items()) for share in self._shares]
        plan = key_of(self._placement, cuts, list(self._sent.items()))
        return f"{plan[:16]}, by {self._placement.split}, with mlx-lm {mlx_lm.__version__}"

    def _load_tokenizer(self) -> None:
        self._tokenizer = texts.load_tokenizer(self._folder, self._config)

    def _share_tensors(self) -> building.Parts:
        # Those outside the layers are the largest, so they go while rank 0 holds the least.
        order = sorted(self._sent, key=sizes.is_in_layer)
        headers = {name: self._sent[name] for name in order}
        needs = [
            {name: building.boxes_of(headers[name].shape, cut) for name, cut in s.tensors.items()}
            for s in self._shares
        ]
        read = partial(self._checkpoint.read, self._folder) if self._checkpoint else None
        parts = building.Parts(self._held, self._shares[self._rank].tensors, read)
        self._sending(headers, needs, parts).run(self._progress)
        return parts

    def _sending(
        self, headers: dict[str, Header], needs: list[Boxes], own: building.Parts | texts.Texts
    ) -> Sending:
        cache, source = (self._cache, None) if self._rank else (None, own)
        return Sending(self._peers, cache, headers, needs, source, own)

    def _assemble(self, parts: building.Parts, group: Group) -> running.Offer:
        division = self._divide(self._placement.split)
        self._model = division.assemble(self._shares, parts.arrays(), group)
        # Set as usual, a module would take a dict for some of its parameters.
        vars(self._model).update(placement=self._placement, config=self._config)
        utils.maybe_set_recommended_wired_limit()
        mx.clear_cache()
        return running.offer()


def _checked(size: int, split: Any, weights: Any, dtype: Any, progress: Any) -> _Choices:
    if split not in ("auto", *_SPLITS):
        raise ValueError(f"split={split!r} must be 'auto', 'layers' or 'tensor'")
    if not (progress is None or progress is False or callable(progress)):
        raise TypeError(f"progress must be a function of (done, total), not {progress!r}")
    if weights is not None:
        given = list(weights) if np.iterable(weights) else []
        if len(given) != size or not all(
            isinstance(each, numbers.Real) and 0 < float(each) < math.inf for each in given
        ):
            raise ValueError(f"weights={weights!r} must be {size} positive numbers, one a rank")
        weights = tuple(map(float, given))
    return _Choices(split, weights, building.dtype_name(dtype))
