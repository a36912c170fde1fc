"""The model that users call, whichever way it is split."""

import contextlib
import platform
import secrets
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, NoReturn

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

import nuvec
from nuvec.api import backends
from nuvec.api.group import Group
from nuvec.models.architectures import name_of

# Tokens are sampled from calls no longer than this. A prompt's logits are seldom computed at all.
_SAMPLED_LENGTH = 16


def intercept(module: Any, call: Callable[..., Any], method: str = "__call__") -> None:
    """Calls of this one module go to `call(original, *args, **kwargs)`.

    It keeps its attributes and its kind, which the models' own loops look at.
    """
    kind = type(module)

    def replacement(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call(getattr(kind, method).__get__(self), *args, **kwargs)

    object.__setattr__(module, "__class__", type(kind.__name__, (kind,), {method: replacement}))


def parameters_of(module: Any, path: str = "") -> dict[str, Any]:
    return dict(tree_flatten(module.parameters(), prefix=f".{path}" if path else ""))


def hold_only(model: Any, arrays: Mapping[str, Any]) -> None:
    """Removes the other parameters, so that code which reads one raises."""
    for path, module in model.named_modules():
        for key, value in list(module.items()):
            name = f"{path}.{key}" if path else key
            if isinstance(value, mx.array) and not key.startswith("_") and name not in arrays:
                del module[key]
    model.load_weights(list(arrays.items()), strict=False)


class Offer(NamedTuple):
    """What a rank tells the others before a model runs."""

    arithmetic: str
    seed: int
    name: str


def offer() -> Offer:
    return Offer(_arithmetic(), mx.random.randint(0, 2**31 - 1).item(), secrets.token_hex(8))


class SplitModel(nn.Module):  # type: ignore[misc]
    """This rank's share of an mlx-lm model. Every rank calls it with the same tokens."""

    def __init__(self, model: Any, group: Group) -> None:
        super().__init__()
        self.model = model
        self._group = group
        if hasattr(model, "make_cache"):  # Without it, mlx-lm makes one that heeds `max_kv_size`.
            self.make_cache = self._make_cache
        if name_of(model) == "gemma2":
            for layer in model.layers:
                intercept(layer.self_attn, partial(_with_grouped_mask, layer.self_attn))
        self.eval()

    def agree(self, offers: list[Offer]) -> None:
        """Takes every rank's `offer()`. That must come before the first call."""
        self._ranks_round_alike = len({each.arithmetic for each in offers}) == 1
        self._tag = f"model {offers[0].name}"
        if len(offers) > 1:
            mx.random.seed(offers[0].seed)  # Samplers must draw the same token on every rank.

    @property
    def layers(self) -> Any:
        return self.model.layers

    @property
    def args(self) -> Any:
        return self.model.args

    @property
    def model_type(self) -> Any:
        return self.model.model_type

    def load_weights(self, *_: Any, **__: Any) -> NoReturn:
        """The whole model's names would match nothing, and a new module would lack its sum."""
        raise ValueError(
            "a split model's weights and modules cannot be replaced. Quantize it, or fuse its "
            "adapter, and load the result"
        )

    update_modules = load_weights

    def __call__(self, inputs: Any, cache: Any = None, input_embeddings: Any = None) -> Any:
        """The logits. If a rank raises, so do the others, and `cache` is then of no more use."""
        given = {"inputs": inputs}
        if input_embeddings is not None:
            given["input_embeddings"] = input_embeddings
        if self._group.size == 1:
            return call_model(self.model, given, cache)
        if self.training:  # Gradients would silently stop at the first exchange.
            raise ValueError("a split model is for inference only. Do not call train() on it")
        length = length_of(given)
        with self._calls() as group:
            checksums = group.all_gather(_checksum(given))
            # A single token's check travels while the token is computed.
            agreed = length > 1 and _check(nuvec.wait(checksums))
            logits = self._forward(group, given, cache)
            if length <= _SAMPLED_LENGTH and not self._ranks_round_alike:
                last = group.size - 1
                source = logits if group.rank == last else None
                logits = nuvec.wait(group.broadcast(source, last, like=logits))
            found = None if agreed else nuvec.wait(checksums)
        if found is not None:
            _check(found)
        return logits

    def _calls(self) -> contextlib.AbstractContextManager[Group]:
        """A block that an exception aborts on every rank. A service's step is one already."""
        if backends.request_view.get():
            return contextlib.nullcontext(self._group)
        return self._group.tagged(self._tag)

    def _forward(self, group: Group, given: dict[str, Any], cache: Any) -> Any:
        raise NotImplementedError

    def _make_cache(self) -> Any:
        return self.model.make_cache()


def _with_grouped_mask(attention: Any, call: Any, x: Any, mask: Any, cache: Any) -> Any:
    """Gemma 2 groups its heads on one more axis, and would match a batch's masks to that."""
    if mask is not None and mask.ndim == 4 and attention.repeats > 1:
        mask = mask[:, None]
    return call(x, mask, cache)


def call_model(model: Any, given: Mapping[str, Any], cache: Any) -> Any:
    """Architectures differ in what they call their first argument."""
    others = dict(given)
    return model(others.pop("inputs"), cache=cache, **others)


def length_of(given: Mapping[str, Any]) -> int:
    return int(given.get("input_embeddings", given["inputs"]).shape[1])


def _checksum(given: Mapping[str, Any]) -> Any:
    """Embeddings count by their shape alone, since each machine rounds them in its own way."""
    shapes = repr([array.shape for array in given.values()]).encode()
    tokens = np.array(given["inputs"]).astype(np.int64).tobytes()
    return np.array([zlib.crc32(shapes + tokens)])


def _check(checksums: Any) -> bool:
    if others := np.flatnonzero(checksums != checksums[0]).tolist():
        raise ValueError(
            f"rank {others[0]} gave the model other tokens than rank 0 did. Every rank needs the "
            "same prompt, and a sampler that draws the same numbers."
        )
    return True


def _arithmetic() -> str:
    """Equal on machines that compute the same bits: what they are, and a product as a sample."""
    x = mx.sin(mx.arange(64 * 512, dtype=mx.float32)).reshape(64, 512)
    sample = zlib.crc32(np.array(mx.concatenate([x @ x.T, x[:1] @ x.T])).tobytes())
    device = mx.device_info(mx.default_device()).get("device_name")
    return f"{mx.__version__} {platform.platform(terse=True)} {device} {sample}"
