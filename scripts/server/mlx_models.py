"""Any model that mlx-lm can shard, with mlx-lm's own code and caches, over `nuvec.mlx`."""

import sys

import jinja2
import mlx.core as mx
import numpy as np
from mlx_lm import utils
from mlx_lm.models.cache import make_prompt_cache

import nuvec.mlx

NO_REMOTE_CODE = {"trust_remote_code": False}
VOCABULARIES = ["tokenizer.json", "*.model", "*.tiktoken", "merges.txt"]


def read_config(folder):
    config = utils.load_config(folder)
    return config.get("text_config", {}) | config


def check_weights(folder):
    """`sharded_load` leaves a tensor that it does not find at its random start. This reads none."""
    utils.load_model(folder, lazy=True, strict=True)


class Tokenizer:
    def __init__(self, folder):
        # Without these, transformers makes up a tokenizer, which may have no words at all.
        (folder / "tokenizer_config.json").stat()
        if not any(any(folder.glob(pattern)) for pattern in VOCABULARIES):
            raise ValueError("there is no tokenizer.json")
        config = read_config(folder)
        self.context = config.get("max_position_embeddings", 4096)
        # A prompt that is too long gets a 400, so transformers need not warn of it in the log.
        any_length = {"model_max_length": sys.maxsize}
        self._tokenizer = utils.load_tokenizer(folder, NO_REMOTE_CODE | any_length)
        self.vocabulary_size = config.get("vocab_size", len(self._tokenizer))
        self.encode = self._tokenizer.encode

    def encode_chat(self, messages):
        if not self._tokenizer.has_chat_template:
            raise ValueError("this model has no chat template; use /v1/completions")
        try:
            return self._tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        except jinja2.TemplateError as error:
            raise ValueError(f"the model's chat template refuses the messages: {error}") from None

    def decode(self, tokens):
        return self._tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )


class Model:
    def __init__(self, folder, group, pipeline, float32):
        world = nuvec.mlx.init(group)
        if group.size == 1:
            self.model, tokenizer = utils.load(folder, NO_REMOTE_CODE)
        else:
            check_split(folder, group.size, pipeline)
            self.model, tokenizer = utils.sharded_load(
                folder, world if pipeline else None, tokenizer_config=NO_REMOTE_CODE
            )
        if float32:
            self.model.set_dtype(mx.float32)
        self.members, self.cache = [], []  # the rows of the batch, and its cache per layer
        # A model that cannot run on these ranks fails here, and not at the first request.
        logits = self.model(mx.array([[0]]), cache=merge([make_prompt_cache(self.model)]))
        mx.eval(logits, self.model.parameters())
        self.end_tokens, self.vocabulary_size = tokenizer.eos_token_ids, logits.shape[-1]
        self.words = range(self.vocabulary_size)

    def forward(self, states):
        for state in states:
            if state.start == 0:
                state.cache = make_prompt_cache(self.model)
            # A prompt is read alone, with no padding, up to the token that joins the batch.
            if prompt := state.tokens[state.start : state.end - state.is_due]:
                self.model(mx.array([prompt]), cache=state.cache)
                mx.eval([layer.state for layer in state.cache])
        due = [state for state in states if state.is_due]
        self.regroup(due)
        if not due:
            return None
        last = mx.array([state.tokens[-1:] for state in self.members])
        logits = self.model(last, cache=self.cache)[:, -1].astype(mx.float32)
        mx.eval(logits, [layer.state for layer in self.cache])
        return np.asarray(logits)[[self.members.index(state) for state in due]]

    def regroup(self, due):
        """Make the batch's cache hold the rows of `due`, and no others."""
        kept = [row for row, state in enumerate(self.members) if state in due]
        if len(kept) < len(self.members):
            for row, state in enumerate(self.members):
                if row not in kept:  # It may only be paused. The copy is lazy.
                    state.cache = [layer.extract(row) for layer in self.cache]
            self.members = [self.members[row] for row in kept]
            self.cache = self.cache if kept else []
            for layer in self.cache:
                layer.filter(kept)
        if joining := [state for state in due if state not in self.members]:
            added = merge([state.cache for state in joining])
            for layer, more in zip(self.cache, added, strict=bool(kept)):
                layer.extend(more)
            self.members, self.cache = self.members + joining, self.cache or added
            for state in joining:
                state.cache = None


def merge(caches):
    return [layers[0].merge(layers) for layers in zip(*caches, strict=True)]


def check_split(folder, size, pipeline):
    """mlx-lm rounds a rank's heads down without a word."""
    model, _ = utils.load_model(folder, lazy=True, strict=False)
    heads = read_config(folder).get("num_attention_heads", size)
    if hasattr(model, "shard") and not pipeline and heads % size:
        raise ValueError(
            f"mlx-lm needs equal shares, and the model's {heads} heads do not divide by {size} "
            "ranks. Use a number of ranks that divides its heads and its key-value heads."
        )
