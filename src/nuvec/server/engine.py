"""The step of the server's `BatchService`. It runs on every rank, with the same sequences.

A sequence reads its prompt, a part in each step, and then joins a batch that
makes a token a step. Rank 0 samples. It emits a `Token` for each, and before the first, in each
step, the number of its prompt's tokens that were cached.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import msgspec
import numpy as np
from mlx_lm.models.cache import can_trim_prompt_cache, make_prompt_cache

from nuvec import Group, wait
from nuvec.server import batches
from nuvec.server.batches import Batch, Row
from nuvec.server.prompt_cache import Decision, PromptCache
from nuvec.server.sampling import Order, Sampler, Token, choose
from nuvec.serving import Sequence

# Prompts' tokens in a step. Ranks read them in parallel, so a step takes as long on any number.
_TOKENS_PER_RANK, _LEAST_TOKENS = 128, 256
# A template may write the end of a prompt differently in the next turn, as where thinking begins.
_UNSTABLE_TAIL = 16
_CLEAR_EVERY = 256  # tokens, as in mlx-lm


@dataclass(frozen=True)
class Memory:
    """What there is for keys and values, counted in tokens so that it is the same on every rank."""

    total: int
    overhead: int  # of a sequence of any length: room to grow in, and recurrent state
    can_trim: bool  # whether a cache of any length can be cut back to an earlier token

    @classmethod
    def of(cls, model: Any, cache: batches.Cache, group: Group, limit: int | None) -> "Memory":
        """A collective. `cache` has read one token."""
        tokens, share = model.placement.cache_tokens, model.placement.shares[group.rank]
        part = sum(entry.nbytes for entry in cache) / max(share.memory - share.bytes, 1)
        has_window = any(hasattr(entry, "max_size") for entry in cache)
        own = math.ceil(part * tokens), can_trim_prompt_cache(cache) and not has_window
        overheads, can_trim = zip(*wait(group.all_gather_object(own)), strict=True)
        # The rest is for the activations, and for copies while a batch changes.
        return cls(min(tokens * 3 // 4, limit or tokens), max(overheads), all(can_trim))

    @property
    def budget(self) -> int:
        """For running requests. The prompt cache has all of `total` that they do not need."""
        return self.total * 3 // 4

    def cost(self, order: Order) -> int:
        """One that costs the whole budget runs alone, and so has no padding."""
        length = len(order.prompt) + order.max_tokens
        return max(length, min(batches.most_padded(length) + self.overhead, self.budget))


@dataclass(eq=False, kw_only=True)
class _Generation(Row):
    sequence: Sequence
    order: Order
    sampler: Sampler | None = None  # on rank 0
    cached: int = 0
    has_waited: bool = False  # for another with its prompt
    # Where a copy of its cache goes to the prompt cache, in rising order.
    checkpoints: list[int] = field(default_factory=list)

    @property
    def unread(self) -> int:
        """The tokens before the last, which is read in a batch."""
        return len(self.tokens) - 1 - self.read


class Engine:
    def __init__(
        self,
        model: Any,
        group: Group,
        memory: Memory,
        make_sampler: Callable[[Order, list[int]], Sampler],
    ) -> None:
        self._model, self._group, self._memory = model, group, memory
        self._make_sampler = make_sampler
        self._since_clear = 0
        self._forget()

    def _forget(self) -> None:
        self._prompts = PromptCache(self._memory.overhead)
        self._reading: list[_Generation] = []
        self._batches: list[Batch] = []
        self._started: list[_Generation] = []  # in one of those two

    def step(self, sequences: list[Sequence]) -> None:
        try:
            for sequence in sequences:
                sequence.state = sequence.state or self._new_generation(sequence)
            present = [sequence.state for sequence in sequences]
            self._retire(set(present))
            self._start(present)
            self._read_prompts()
            self._make_tokens()
        except BaseException:
            self._forget()  # A cache may be half written.
            raise
        if self._since_clear >= _CLEAR_EVERY:
            self._since_clear = 0
            mx.clear_cache()

    def _new_generation(self, sequence: Sequence) -> _Generation:
        order = msgspec.convert(sequence.args[0], Order)
        made = [item["id"] for item in sequence.emitted if not isinstance(item, int)]
        sampler = self._make_sampler(order, made) if self._group.rank == 0 else None
        return _Generation(order.prompt + made, sequence=sequence, order=order, sampler=sampler)

    def _retire(self, present: set[_Generation]) -> None:
        """One that is only paused finds its cache again when it returns, or reads its tokens."""
        for batch in self._batches:
            batch.keep(present)
        self._batches = [batch for batch in self._batches if batch.rows]
        self._reading = [each for each in self._reading if each in present]
        for each in self._started:
            if each not in present:
                if each.read and each.cache is not None:
                    self._prompts.offer(each.tokens[: each.read], each.cache)
                each.read, each.cache = 0, None
        self._started = [each for each in self._started if each in present]

    def _start(self, present: list[_Generation]) -> None:
        starting: list[_Generation] = []
        # Of several with one prompt, the first reads it, and the others then find it in the cache.
        being_read = [each.tokens for each in self._reading]
        for each in present:
            if each in self._started:
                continue
            if each.tokens in being_read:
                each.has_waited = True
                continue
            starting.append(each)
            if not each.has_waited:
                being_read.append(each.tokens)
        if not (starting or self._prompts.has_offers):
            return
        decision = None
        if self._group.rank == 0:
            room = self._memory.total - sum(self._memory.cost(each.order) for each in present)
            decision = self._prompts.decide([each.tokens for each in starting], room)
        decision = wait(self._group.broadcast_object(decision, type=Decision))
        caches = self._prompts.apply(decision)
        for each, hit, cache in zip(starting, decision.hits, caches, strict=True):
            each.cache = cache or make_prompt_cache(self._model)
            each.read = each.cached = hit.length
            end = len(each.tokens) - 1
            marks = {end} if self._memory.can_trim else {hit.shared, end - _UNSTABLE_TAIL, end}
            each.checkpoints = sorted(mark for mark in marks if mark > each.read)
        self._reading += starting
        self._started += starting

    def _read_prompts(self) -> None:
        for each in self._reading:
            each.sequence.emit(each.cached)
        most = max(_LEAST_TOKENS, _TOKENS_PER_RANK * self._group.size)
        counts = share_out(most, [each.unread for each in self._reading])
        goals = {each: each.read + n for each, n in zip(self._reading, counts, strict=True)}
        while behind := [each for each, goal in goals.items() if each.read < goal]:
            batches.read(self._model, {e: min(goals[e], e.checkpoints[0]) - e.read for e in behind})
            for each in behind:
                if each.read == each.checkpoints[0] and each.cache is not None:
                    self._prompts.offer(each.tokens[: each.read], copy.deepcopy(each.cache))
                    del each.checkpoints[0]
        self._since_clear += sum(counts)
        self._batches = batches.place(self._batches, [e for e in self._reading if not e.unread])
        self._reading = [each for each in self._reading if each.unread]

    def _make_tokens(self) -> None:
        rows: list[Any] = [row for batch in self._batches for row in batch.rows]
        logits = [batch.advance(self._model) for batch in self._batches]
        chosen: list[Token] = []
        ids = np.zeros(len(rows) + 1, np.int32)
        if rows and self._group.rank == 0:
            chosen = choose([row.sampler for row in rows], mx.concatenate(logits))
            ids[:-1] = [token.id for token in chosen]
        # A sum needs every rank. So a step that raises on one raises on all, and all forget.
        ids = wait(self._group.all_sum(ids))[:-1]
        for row, token_id in zip(rows, ids.tolist(), strict=True):
            row.tokens.append(token_id)
        for row, token in zip(rows, chosen, strict=False):
            row.sequence.emit(token)
            if token.reason:
                row.sequence.finish()
        self._since_clear += 1


def share_out(total: int, unread: list[int]) -> list[int]:
    """How many tokens each prompt reads in this step. They are given from the oldest on.

    The shortest go first, so none waits behind a long one. The oldest always has a quarter.
    Of 256, [3000, 10, 500] gives [64, 10, 182].
    """
    counts = [min(n, total // 4) if place == 0 else 0 for place, n in enumerate(unread)]
    left = total - sum(counts)
    for place in sorted(range(len(unread)), key=unread.__getitem__):
        more = min(unread[place] - counts[place], left)
        counts[place] += more
        left -= more
    return counts
