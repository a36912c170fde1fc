"""Runs several sequences through the model at once, with mlx-lm's batched caches."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, TypeAlias

import mlx.core as mx
from mlx.utils import tree_map
from mlx_lm.models.cache import KVCache, RotatingKVCache

Cache: TypeAlias = list[Any]  # an entry for each layer

_FREE_PADDING = 512


@dataclass(eq=False)
class Row:
    """A sequence's tokens, and the cache of the first `read` of them. The same on every rank."""

    tokens: list[int]
    read: int = 0
    cache: Cache | None = None  # `None` while a `Batch` has it


def most_padded(length: int) -> int:
    """A batch pads its rows to the longest, so rows share one only if that is at most this."""
    return 2 * length + _FREE_PADDING


class Batch:
    """Rows that each get one token in a step. A lone row keeps its plain cache, which is faster."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows, self._is_merged = rows, len(rows) > 1
        caches = _take_caches(rows)
        self._cache = _merge(caches) if self._is_merged else caches[0]

    def add(self, rows: list[Row]) -> None:
        if not self._is_merged:
            self._cache, self._is_merged = _merge([self._cache]), True
        for entry, more in zip(self._cache, _merge(_take_caches(rows)), strict=True):
            entry.extend(more)
        self.rows = self.rows + rows

    def keep(self, rows: Collection[Row]) -> None:
        """The others get their caches back."""
        kept = [n for n, row in enumerate(self.rows) if row in rows]
        for n, row in enumerate(self.rows):
            if n not in kept:
                row.cache = _extract(self._cache, n) if self._is_merged else self._cache
        if 0 < len(kept) < len(self.rows):
            for entry in self._cache:
                entry.filter(kept)
        self.rows = [self.rows[n] for n in kept]

    def advance(self, model: Any) -> Any:
        """Reads each row's last token, and gives the logits of the next."""
        logits = model(mx.array([row.tokens[-1:] for row in self.rows]), cache=self._cache)[:, -1]
        mx.eval(logits, [entry.state for entry in self._cache])
        for row in self.rows:
            row.read += 1
        return logits


def place(batches: list[Batch], rows: list[Row]) -> list[Batch]:
    """Puts each row in the first batch that would not need too much padding, or in a new one."""
    groups = [list(batch.rows) for batch in batches]
    for row in rows:
        if group := next((each for each in groups if _can_share([*each, row])), None):
            group.append(row)
        else:
            groups.append([row])
    for batch, group in zip(batches, groups, strict=False):
        if added := group[len(batch.rows) :]:
            batch.add(added)
    return batches + [Batch(group) for group in groups[len(batches) :]]


def read(model: Any, counts: dict[Row, int]) -> None:
    """Reads that many more tokens of each row's prompt. Short, like ones share a pass."""
    groups: dict[object, list[Row]] = {}
    for row, count in counts.items():
        is_short = row.read + count <= _FREE_PADDING and _can_merge(row.cache)
        longest = 1 << count.bit_length() if _can_pad(row.cache) else count
        groups.setdefault((longest, row.read > 0) if is_short else row, []).append(row)
    for rows in groups.values():
        _read_together(model, rows, [counts[row] for row in rows])


def _read_together(model: Any, rows: list[Row], counts: list[int]) -> None:
    padding = [max(counts) - count for count in counts]
    tokens = [
        row.tokens[row.read : row.read + count] + [0] * missing
        for row, count, missing in zip(rows, counts, padding, strict=True)
    ]
    caches = _take_caches(rows)
    cache = _merge(caches) if len(rows) > 1 else caches[0]
    for entry in cache if any(padding) else []:
        entry.prepare(lengths=counts, right_padding=padding)
    model(mx.array(tokens), cache=cache)  # The logits are never computed.
    evaluate(cache)
    for entry in cache if any(padding) else []:
        entry.finalize()
    for n, row in enumerate(rows):
        row.read, row.cache = row.read + counts[n], _extract(cache, n) if len(rows) > 1 else cache


def evaluate(cache: Cache) -> None:
    mx.eval([entry.state for entry in cache])


def release_unused(cache: Cache) -> Cache:
    """Trimming only moves a cache's end, and keeps the memory behind it."""
    return _extract(_merge([cache]), 0) if _can_merge(cache) else cache


def _can_merge(cache: Cache | None) -> bool:
    return all(hasattr(entry, "merge") for entry in cache or [])


def _can_pad(cache: Cache | None) -> bool:
    """Many recurrent models, such as Mamba and RWKV, would take the padding into their state."""
    return all(isinstance(entry, KVCache | RotatingKVCache) for entry in cache or [])


def _can_share(rows: list[Row]) -> bool:
    lengths = [row.read for row in rows]
    return _can_merge(rows[-1].cache) and max(lengths) <= most_padded(min(lengths))


def _take_caches(rows: list[Row]) -> list[Cache]:
    caches = [row.cache or [] for row in rows]
    for row in rows:
        row.cache = None
    return caches


def _merge(caches: list[Cache]) -> Cache:
    return [entries[0].merge(entries) for entries in zip(*caches, strict=True)]


def _extract(cache: Cache, row: int) -> Cache:
    def copied(value: object) -> object:  # A slice would keep the whole batch's memory.
        return mx.contiguous(value) if isinstance(value, mx.array) else value

    extracted = [entry.extract(row) for entry in cache]
    for entry in extracted:
        entry.state = tree_map(copied, entry.state)
    return extracted
