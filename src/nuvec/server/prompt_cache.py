"""Keys and values of earlier prompts. Every rank holds its part, and only rank 0 decides.

Ranks offer the same entries in the same order, so a number names an entry on all of them. Rank 0
then says which entries new sequences start from, and which are kept.
"""

import copy
import itertools
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from mlx_lm.models.cache import can_trim_prompt_cache, trim_prompt_cache

from nuvec.server.batches import Cache, evaluate, release_unused

MAX_ENTRIES = 128


class Hit(NamedTuple):
    entry: int | None
    length: int  # of the part that is used
    shared: int  # the most tokens in common with any entry, usable or not


class Decision(NamedTuple):
    hits: list[Hit]
    kept: list[int]  # from the least to the most recently used


class _Entry(NamedTuple):
    tokens: npt.NDArray[np.int32]
    cache: Cache
    can_trim: bool


class PromptCache:
    """mlx-lm's `LRUPromptCache` evicts by each rank's own bytes, which would let ranks drift."""

    def __init__(self, overhead: int) -> None:
        """`overhead` is the memory that an entry takes whatever its length, in tokens."""
        self._overhead = overhead
        self._numbers = itertools.count()
        self._entries: dict[int, _Entry] = {}
        self._offered: list[int] = []

    @property
    def has_offers(self) -> bool:
        return bool(self._offered)

    def offer(self, tokens: list[int], cache: Cache) -> None:
        self._offered.append(number := next(self._numbers))
        entry = _Entry(np.array(tokens, np.int32), cache, can_trim_prompt_cache(cache))
        self._entries[number] = entry

    def decide(self, prompts: list[list[int]], room: int) -> Decision:
        """On rank 0. `room` is how many tokens may be kept."""
        # A prompt's last token is always read, since its logits are needed.
        hits = [self._find(np.array(prompt[:-1], np.int32)) for prompt in prompts]
        useful = dict(self._entries)
        for number in reversed(self._offered):
            if (new := useful.get(number)) and self._size(new) <= room:
                useful = {
                    n: old for n, old in useful.items() if old is new or not _covers(new, old)
                }
        used = {hit.entry for hit in hits}
        kept: list[int] = []
        for number in sorted(useful, key=used.__contains__)[::-1]:
            if self._size(useful[number]) <= room and len(kept) < MAX_ENTRIES:
                room -= self._size(useful[number])
                kept.append(number)
        return Decision(hits, kept[::-1])

    def apply(self, decision: Decision) -> list[Cache | None]:
        """On every rank. Gives a cache of its own for each hit."""
        caches = [self._copy(hit) for hit in decision.hits]
        self._entries = {number: self._entries[number] for number in decision.kept}
        for number in self._entries.keys() & self._offered:
            evaluate(self._entries[number].cache)  # Until then it keeps its whole batch alive.
        self._offered = []
        return caches

    def _size(self, entry: _Entry) -> int:
        return len(entry.tokens) + self._overhead

    def _find(self, prompt: npt.NDArray[np.int32]) -> Hit:
        best, length, most_shared = None, 0, 0
        for number, entry in self._entries.items():
            shared = _in_common(entry.tokens, prompt)
            most_shared = max(most_shared, shared)
            if shared > length and (entry.can_trim or shared == len(entry.tokens)):
                best, length = number, shared
        return Hit(best, length, most_shared)

    def _copy(self, hit: Hit) -> Cache | None:
        if hit.entry is None:
            return None
        entry = self._entries[hit.entry]
        cache = copy.deepcopy(entry.cache)  # MLX copies an array only once it is written to.
        if unused := len(entry.tokens) - hit.length:
            trim_prompt_cache(cache, unused)
        return release_unused(cache) if unused > self._overhead else cache


def _in_common(a: npt.NDArray[Any], b: npt.NDArray[Any]) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


def _covers(new: _Entry, old: _Entry) -> bool:
    """Whether `new` can give all that `old` can."""
    can_reach = new.can_trim or len(new.tokens) == len(old.tokens)
    return can_reach and _in_common(new.tokens, old.tokens) == len(old.tokens)
