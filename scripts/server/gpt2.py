"""GPT-2 in NumPy, split over the ranks by attention head, or with `pipeline`, by layer."""

import json

import numpy as np
import tokenizers

import nuvec
from nuvec import wait
from nuvec.sharded import AllToShardedLinear, ShardedToAllLinear, shares

from .checkpoint import tensors_in


class Tokenizer:
    def __init__(self, folder):
        config = json.loads((folder / "config.json").read_text())
        self.context, self.vocabulary_size = config["n_positions"], config["vocab_size"]
        self._tokenizer = tokenizers.Tokenizer.from_buffer((folder / "tokenizer.json").read_bytes())
        self.decode = self._tokenizer.decode

    def encode(self, text):
        return self._tokenizer.encode(text).ids

    def encode_chat(self, messages):
        raise ValueError("this model has no chat template; use /v1/completions")


def map_weights(folder):
    """The model's float32 tensors, mapped so that only a rank's share is copied."""
    weights = {}
    for path in folder.glob("model*.safetensors"):
        (header, start), file = tensors_in(path), np.memmap(path, mode="r")
        for name, tensor in header.items():
            if tensor["dtype"] == "F32":
                data = file[start:][slice(*tensor["data_offsets"])].view("<f4")
                weights[name.removeprefix("transformer.")] = data.reshape(tensor["shape"])
    return weights


def check_weights(folder):
    config, weights = json.loads((folder / "config.json").read_text()), map_weights(folder)
    width = config["n_embd"]
    inner = config.get("n_inner") or 4 * width
    layer = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, inner),
        "mlp.c_proj": (inner, width),
    }
    parts = {f"h.{n}.{part}": layer[part] for n in range(config["n_layer"]) for part in layer}
    shapes = {
        "wte.weight": (config["vocab_size"], width),
        "wpe.weight": (config["n_positions"], width),
    }
    for part, shape in (parts | {"ln_f": (width,)}).items():
        shapes |= {f"{part}.weight": shape, f"{part}.bias": shape[-1:]}
    for name, shape in shapes.items():
        if name not in weights or weights[name].shape != shape:
            raise ValueError(f"it has no float32 tensor {name} of shape {shape}")


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))


class LayerNorm:
    def __init__(self, weights, name, config):
        self.gain, self.bias = (np.array(weights[f"{name}.{part}"]) for part in ("weight", "bias"))
        self.epsilon = config["layer_norm_epsilon"]

    def __call__(self, x):
        x = x - x.mean(-1, keepdims=True)
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + self.epsilon) * self.gain + self.bias


def attend(qkv, cache, start):
    """`qkv` is one sequence's, from position `start` on. Its keys and values join `cache`."""
    count, head_size = qkv.shape[2:]
    end = start + count
    cache[:, :, start:end] = qkv[1:]
    keys, values = cache[:, :, :end]
    scores = qkv[0] @ keys.swapaxes(1, 2) / head_size**0.5
    if count > 1:
        scores = np.where(np.tri(count, end, start, dtype=bool), scores, -np.inf)
    scores = np.exp(scores - scores.max(-1, keepdims=True))
    return (scores / scores.sum(-1, keepdims=True)) @ values


class Block:
    def __init__(self, weights, name, config, group):
        def linear(kind, part, **split):
            weight, bias = weights[f"{name}.{part}.weight"], weights[f"{name}.{part}.bias"]
            return kind.from_full(weight.T, bias, group=group, **split)

        # A block that is whole on this rank has nothing to sum.
        summed = ShardedToAllLinear if group.size > 1 else AllToShardedLinear
        self.heads = len(shares(config["n_head"], group.size)[group.rank])
        self.head_size = config["n_embd"] // config["n_head"]
        self.norm_1 = LayerNorm(weights, f"{name}.ln_1", config)
        self.qkv = linear(AllToShardedLinear, "attn.c_attn", segments=3, unit=self.head_size)
        self.merge = linear(summed, "attn.c_proj", unit=self.head_size)
        self.norm_2 = LayerNorm(weights, f"{name}.ln_2", config)
        self.up = linear(AllToShardedLinear, "mlp.c_fc", unit=1)
        self.down = linear(summed, "mlp.c_proj", unit=1)

    def new_cache(self, length):
        return np.empty((2, self.heads, length, self.head_size), np.float32)

    def __call__(self, x, states, spans):
        """`x` has a row per token of the whole batch. Only attention goes sequence by sequence."""
        qkv = wait(self.qkv(self.norm_1(x)))
        qkv = qkv.reshape(len(x), 3, self.heads, self.head_size).transpose(1, 2, 0, 3)
        attended = [
            attend(qkv[:, :, span], state.cache[self], state.start)
            for state, span in zip(states, spans, strict=True)
        ]
        x = x + wait(self.merge(np.concatenate(attended, 1).swapaxes(0, 1).reshape(len(x), -1)))
        return x + wait(self.down(gelu(wait(self.up(self.norm_2(x))))))


class Model:
    def __init__(self, folder, group, pipeline, float32):
        """It is in float32 in any case."""
        config = json.loads((folder / "config.json").read_text())
        weights, alone = map_weights(folder), nuvec.Group.single()
        if not pipeline and config["n_head"] < group.size:
            raise ValueError(
                f"the model's {config['n_head']} heads are too few for {group.size} ranks. "
                "Use fewer ranks, or --pipeline."
            )
        self.rank, self.size, self.pipeline = group.rank, group.size, pipeline
        layers = range(config["n_layer"])
        if pipeline:  # A rank may get none.
            layers = np.array_split(layers, group.size)[group.rank]
        self.blocks = [
            Block(weights, f"h.{n}", config, alone if pipeline else group) for n in layers
        ]
        self.positions = np.array(weights["wpe.weight"])
        self.norm = LayerNorm(weights, "ln_f", config)
        # In both modes each rank has a part of the vocabulary, to embed with and to score.
        self.end_tokens, self.vocabulary_size = {config["eos_token_id"]}, config["vocab_size"]
        self.words = shares(self.vocabulary_size, group.size)[group.rank]
        self.head = AllToShardedLinear.from_full(weights["wte.weight"], group=group, unit=1)

    def forward(self, states):
        tokens, positions, spans = [], [], []
        for state in states:
            if state.cache is None:
                state.cache = {block: block.new_cache(state.limit) for block in self.blocks}
            spans.append(slice(len(tokens), len(tokens) + state.end - state.start))
            tokens += state.tokens[state.start : state.end]
            positions += range(state.start, state.end)
        x = self.embed(np.array(tokens)) + self.positions[positions]
        if self.pipeline and self.rank > 0:
            x = wait(nuvec.recv_like(x, self.rank - 1))
        for block in self.blocks:
            x = block(x, states, spans)
        if self.pipeline and self.rank < self.size - 1:
            wait(nuvec.send(x, self.rank + 1))
        x = x[[span.stop - 1 for state, span in zip(states, spans, strict=True) if state.is_due]]
        if self.pipeline:
            x = wait(nuvec.broadcast(x, root=self.size - 1))
        return wait(self.head(self.norm(x)))

    def embed(self, tokens):
        is_own = (self.words.start <= tokens) & (tokens < self.words.stop)
        x = np.zeros((len(tokens), self.positions.shape[1]), np.float32)
        x[is_own] = self.head.weight[tokens[is_own] - self.words.start]
        return wait(nuvec.all_sum(x))
