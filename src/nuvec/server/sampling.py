"""Rank 0's choice of each sequence's next token, with mlx-lm's samplers and penalties."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import msgspec
import numpy as np
from mlx_lm import sample_utils

from nuvec.server.grammars import Grammars
from nuvec.server.queries import Sampling


class Order(msgspec.Struct):
    """One choice of a request: a sequence's only argument."""

    prompt: list[int]
    max_tokens: int
    sampling: Sampling
    seed: int = 0
    alternatives: int | None = None  # how many other tokens' logprobs to give; `None` for none
    grammar: str | None = None


class Token(msgspec.Struct):
    """What a sequence emits for each token."""

    id: int
    reason: str | None = None  # why it is the last: "stop" or "length"
    is_end: bool = False  # It only ends the answer, and is no part of the text.
    logprobs: list[tuple[int, float]] = []  # its own, and then the likeliest tokens'
    error: str | None = None  # The grammar has failed, and `id` means nothing.


class Sampler:
    """It can begin in mid-answer, and then chooses as it would have."""

    def __init__(self, order: Order, made: list[int], ends: set[int], grammars: Grammars) -> None:
        self.order, options = order, order.sampling
        self._ends = ends | set(options.stop_token_ids)
        self._made = list(made)
        self._is_greedy = options.temperature < 1e-5 or not options.top_p
        bias = {int(token): value for token, value in options.logit_bias.items()}
        self._processors = sample_utils.make_logits_processors(logit_bias=bias)
        if options.repetition_penalty != 1:
            size = options.repetition_context_size
            penalize = sample_utils.make_repetition_penalty(options.repetition_penalty, size)
            before = mx.array(order.prompt[-size:])  # Only this penalty counts the prompt.
            self._processors.append(
                lambda tokens, logits: penalize(mx.concatenate([before, tokens]), logits)
            )
        self._processors += sample_utils.make_logits_processors(
            presence_penalty=options.presence_penalty,
            presence_context_size=options.presence_context_size,
            frequency_penalty=options.frequency_penalty,
            frequency_context_size=options.frequency_context_size,
        )
        self._matcher = order.grammar and grammars.matcher(order.grammar)
        if self._matcher:
            self._matcher.consume_tokens(made)

    @property
    def is_plain(self) -> bool:
        """Whether the greatest logit wins, as it is."""
        return self._is_greedy and not (self._processors or self._matcher)

    def draw(self, logits: Any) -> Any:
        options = self.order.sampling
        logits = logits[None].astype(mx.float32)
        for process in self._processors:
            logits = process(mx.array(self._made, mx.int32), logits)
        if self._matcher:
            allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
            logits = mx.where(mx.array(allowed[: logits.size]), logits, -mx.inf)
        if self._is_greedy:
            return logits.argmax()
        sample = sample_utils.make_sampler(
            options.temperature,
            options.top_p,
            options.min_p,
            top_k=options.top_k if options.top_k < logits.size else 0,
            xtc_probability=options.xtc_probability,
            xtc_threshold=options.xtc_threshold,
            xtc_special_tokens=[token for token in self._ends if token < logits.size],
        )
        # A seed for each position, so that neither the rest of the batch nor a new group matters.
        mx.random.seed(self.order.seed + len(self._made))
        return sample(logits - mx.logsumexp(logits))[0]

    def accept(self, token: int, logits: Any) -> Token:
        self._made.append(token)
        result = Token(token, is_end=token in self._ends)
        if (matcher := self._matcher) and not result.is_end:
            matcher.consume_token(token)
        if matcher and matcher.is_error():
            result.error = matcher.get_error().partition("\n")[0]
        if result.is_end or (matcher and matcher.is_stopped()):
            result.reason = "stop"
        elif len(self._made) == self.order.max_tokens:
            result.reason = "length"
        if (count := self.order.alternatives) is not None:
            logits = logits.astype(mx.float32)
            logprobs = np.asarray(mx.maximum(logits - mx.logsumexp(logits), -9999.0))
            best = np.argpartition(-logprobs, count)[:count].tolist()
            best.sort(key=lambda each: -logprobs[each])
            result.logprobs = [(each, float(logprobs[each])) for each in [token, *best]]
        return result


def choose(samplers: list[Sampler], logits: Any) -> list[Token]:
    """A token for each row of `logits`."""
    greatest = logits.argmax(axis=-1)
    with _uncompiled():
        drawn = [
            greatest[row] if sampler.is_plain else sampler.draw(logits[row])
            for row, sampler in enumerate(samplers)
        ]
    tokens = mx.stack(drawn).tolist()
    return [each.accept(tokens[row], logits[row]) for row, each in enumerate(samplers)]


@contextlib.contextmanager
def _uncompiled() -> Iterator[None]:
    """mlx-lm's samplers would compile and keep a kernel for every value that a client sends."""
    mx.disable_compile()
    try:
        yield
    finally:
        if "MLX_DISABLE_COMPILE" not in os.environ:
            mx.enable_compile()
