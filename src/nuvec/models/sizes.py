"""What a model costs, from its tensors' headers and its configuration."""

import math
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.models.cache import CacheList, make_prompt_cache

from nuvec.models.placement import Sizes
from nuvec.models.sending import Header
from nuvec.models.shares import Share

_MOST_PROBE_BYTES = 128 << 20  # more than a processor's caches hold


class Probe(NamedTuple):
    """A product like those of the model's layers, by which to time a machine."""

    width: int
    size: int  # the bytes of its weights
    dtype: Any
    bits: int | None  # if they are quantized


def is_in_layer(name: str) -> bool:
    return any(part.isdigit() for part in name.split("."))


def of(headers: dict[str, Header], config: dict[str, Any], model: Any) -> Sizes:
    """The cache is counted as if every layer attended to every token, to be on the safe side."""
    width = _width(config)
    heads = _setting(config, "num_attention_heads", "n_head", "n_heads", "num_heads") or 1
    head_size = _setting(config, "head_dim") or width // heads
    kv_heads = _setting(config, "num_key_value_heads", "n_kv_heads", "num_kv_heads") or heads
    values = 2 * head_size * kv_heads
    if latent := _setting(config, "kv_lora_rank"):
        rotated = _setting(config, "qk_rope_head_dim")
        values = latent + rotated
        if any(".kv_b_proj." in name for name in headers):  # These expand it, and cache that.
            plain = _setting(config, "qk_nope_head_dim")
            values = heads * (plain + rotated + (_setting(config, "v_head_dim") or width // heads))
    chosen_experts = _setting(config, "num_experts_per_tok", "top_k_experts", "moe_topk")
    parts_read = {
        name: min(1, chosen_experts / each.shape[0]) if chosen_experts and each.shape[2:] else 1
        for name, each in headers.items()
        if is_in_layer(name)
    }
    itemsizes = {name: each.itemsize for name, each in headers.items()}

    def bytes_of(share: Share) -> tuple[int, int]:
        held, read = 0, 0.0
        for name, cut in share.tensors.items():
            shape = headers[name].shape
            held += (size := math.prod(cut.shape(shape) if cut else shape) * itemsizes[name])
            read += size * parts_read.get(name, 0)
        return held, int(read)

    context = _setting(config, "max_position_embeddings", "n_positions") or 1 << 20
    layers = max(len(model.layers), _attentions(make_prompt_cache(model)))
    return Sizes(bytes_of, layers * values * _dtype(headers).size, context)


def _attentions(caches: Any) -> int:
    """A layer may attend twice, or be run twice."""
    return sum(
        _attentions(each.caches) if isinstance(each, CacheList) else hasattr(each, "keys")
        for each in caches
    )


def probe(headers: dict[str, Header], config: dict[str, Any]) -> Probe:
    size = sum(math.prod(each.shape) * each.itemsize for each in headers.values())
    bits = _setting(config.get("quantization") or {}, "bits") or None
    return Probe(_width(config), min(size // 16, _MOST_PROBE_BYTES), _dtype(headers), bits)


def _width(config: dict[str, Any]) -> int:
    return _setting(config, "hidden_size", "n_embd", "d_model", "model_dim", "dim") or 4096


def _dtype(headers: dict[str, Header]) -> Any:
    """That of the model's states: the one that most of its floating-point weights have."""
    counts = dict.fromkeys(("float32", "bfloat16", "float16"), 0)
    for each in headers.values():
        if each.dtype in counts:
            counts[each.dtype] += math.prod(each.shape)
    return getattr(mx, max(counts, key=counts.__getitem__))


def _setting(config: dict[str, Any], *names: str) -> int:
    """The first of these that is a positive number, or 0. A list has one for each layer."""
    for settings in (config.get("text_config") or {}, config):
        for value in map(settings.get, names):
            values = value if isinstance(value, list) else [value]
            if found := [each for each in values if isinstance(each, int) and each > 0]:
                return max(found)
    return 0
