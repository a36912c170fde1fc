"""GPT-2 in NumPy, split over the ranks by attention head, on a `BatchService`.

pip install huggingface_hub safetensors tokenizers
nuvec launch -n 2 scripts/examples/gpt2.py "The capital of France is" "My cat"
"""

import argparse
import asyncio
import json
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import nuvec
from nuvec import wait
from nuvec.serving import BatchService
from nuvec.sharded import AllToShardedLinear, ShardedToAllLinear

CACHE_TOKENS = 8192  # of all requests together
TOKENS_PER_STEP = 64  # of one prompt, so that a long one does not hold up the other requests


def layer_norm(weights, name, config):
    gain, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]

    def norm(x):
        spread = np.sqrt(x.var(-1, keepdims=True) + config["layer_norm_epsilon"])
        return (x - x.mean(-1, keepdims=True)) / spread * gain + bias

    return norm


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))


def attend(qkv, cache, start):
    """`qkv` is one sequence's, from position `start` on. Its keys and values join `cache`."""
    count, head_size = qkv.shape[2:]
    cache[:, :, start : start + count] = qkv[1:]
    keys, values = cache[:, :, : start + count]
    scores = qkv[0] @ keys.swapaxes(1, 2) / head_size**0.5
    scores = np.where(np.tri(count, start + count, start, dtype=bool), scores, -np.inf)
    scores = np.exp(scores - scores.max(-1, keepdims=True))
    return (scores / scores.sum(-1, keepdims=True)) @ values


class Layer:
    """This rank's heads, and its share of the feed-forward block. Each half ends in one sum."""

    def __init__(self, weights, name, config):
        def linear(kind, part, **split):
            weight, bias = weights[f"{name}.{part}.weight"], weights[f"{name}.{part}.bias"]
            return kind.from_full(weight.T, bias, **split)

        self.head_size = config["n_embd"] // config["n_head"]
        self.norm_1 = layer_norm(weights, f"{name}.ln_1", config)
        self.qkv = linear(AllToShardedLinear, "attn.c_attn", segments=3, unit=self.head_size)
        self.merge = linear(ShardedToAllLinear, "attn.c_proj", unit=self.head_size)
        self.norm_2 = layer_norm(weights, f"{name}.ln_2", config)
        self.up = linear(AllToShardedLinear, "mlp.c_fc", unit=1)
        self.down = linear(ShardedToAllLinear, "mlp.c_proj", unit=1)
        self.heads = self.merge.weight.shape[1] // self.head_size

    def __call__(self, x, states, spans):
        """`x` has a row per token of the whole batch. Only attention goes sequence by sequence."""
        qkv = wait(self.qkv(self.norm_1(x)))
        qkv = qkv.reshape(len(x), 3, self.heads, self.head_size).transpose(1, 2, 0, 3)
        attended = [
            attend(qkv[:, :, span], state.caches[self], state.read)
            for state, span in zip(states, spans, strict=True)
        ]
        x = x + wait(self.merge(np.concatenate(attended, 1).swapaxes(0, 1).reshape(len(x), -1)))
        return x + wait(self.down(gelu(wait(self.up(self.norm_2(x))))))


class State:
    """After a failure it is made again, from the prompt and the tokens that the caller has."""

    def __init__(self, sequence, layers):
        prompt, count = sequence.args
        self.tokens, self.limit, self.read = prompt + sequence.emitted, len(prompt) + count, 0
        self.caches = {
            layer: np.empty((2, layer.heads, self.limit, layer.head_size), np.float32)
            for layer in layers
        }


class Model:
    """Making it is the service's `load`, and calling it is the step."""

    def __init__(self, folder, config, group):
        tensors = load_file(folder / "model.safetensors")
        weights = {name.removeprefix("transformer."): each for name, each in tensors.items()}
        self.layers = [Layer(weights, f"h.{n}", config) for n in range(config["n_layer"])]
        self.words, self.positions = weights["wte.weight"], weights["wpe.weight"]
        self.norm, self.end = layer_norm(weights, "ln_f", config), config["eos_token_id"]
        self.rank = group.rank

    def __call__(self, batch):
        tokens, positions, spans = [], [], []
        for sequence in batch:
            state = sequence.state = sequence.state or State(sequence, self.layers)
            new = state.tokens[state.read : state.read + TOKENS_PER_STEP]
            spans.append(slice(len(tokens), len(tokens) + len(new)))
            tokens += new
            positions += range(state.read, state.read + len(new))
        x = self.words[tokens] + self.positions[positions]
        for layer in self.layers:
            x = layer(x, [sequence.state for sequence in batch], spans)
        # One rank chooses, since unlike machines could round a near tie differently.
        last = x[[span.stop - 1 for span in spans]]
        best = (self.norm(last) @ self.words.T).argmax(-1) if self.rank == 0 else None
        chosen = wait(nuvec.broadcast(best)).tolist()
        for sequence, span, token in zip(batch, spans, chosen, strict=True):
            state = sequence.state
            state.read += span.stop - span.start
            if state.read == len(state.tokens):  # Otherwise some of its prompt is still unread.
                state.tokens.append(token)
                sequence.emit(token)
                if token == self.end or len(state.tokens) == state.limit:
                    sequence.finish()


def make_service(folder):
    """`call(prompt, count)` gives up to `count` tokens that follow a list of tokens."""
    config = json.loads((folder / "config.json").read_text())

    def cost(prompt, count):  # It also checks, since a step that raises fails its whole batch.
        if not prompt or count < 1 or len(prompt) + count > config["n_positions"]:
            raise ValueError(f"a prompt and its answer need 2 to {config['n_positions']} tokens")
        return len(prompt) + count

    return BatchService(partial(Model, folder, config), resume=True, cost=cost, budget=CACHE_TOKENS)


async def main(folder, prompts, count):
    group, service = await nuvec.init_backend(), make_service(folder)
    if group.members[group.rank] > 0:
        return await service.work()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    async with service:
        calls = [service.call(tokenizer.encode(prompt).ids, count) for prompt in prompts]
        for prompt, tokens in zip(prompts, await asyncio.gather(*calls), strict=True):
            print(repr(prompt + tokenizer.decode(tokens)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Continue each prompt with GPT-2.")
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub")
    parser.add_argument("--tokens", type=int, default=20, help="how many to add to each prompt")
    args = parser.parse_args()
    files = ["config.json", "tokenizer.json", "model.safetensors"]
    folder = Path(snapshot_download(args.model, allow_patterns=files))
    asyncio.run(main(folder, args.prompts, args.tokens))
