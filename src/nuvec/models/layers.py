"""The split by layers: each rank holds a run of them, and passes the hidden state to the next.

Every rank runs the model's own loop over all the layers, with those of other ranks passing their
input on. It does so twice: as far as its own last layer, and then with the last rank's result in
place of all the layers, which gives the logits. These stay lazy, so a prompt's cost nothing.
"""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import ArraysCache, CacheList, make_prompt_cache
from mlx_lm.models.rope_utils import DynamicNTKScalingRoPE

import nuvec
from nuvec.api.group import Group
from nuvec.models.architectures import Loop
from nuvec.models.running import (
    SplitModel,
    call_model,
    hold_only,
    intercept,
    length_of,
    parameters_of,
)
from nuvec.models.shares import Share, deal
from nuvec.sharded import shares as even_shares

# A prompt goes in chunks of this many tokens. Short ones leave ranks idle for less time at its
# start and end, and long ones read the weights fewer times.
SHORTEST_CHUNK, LONGEST_CHUNK = 96, 512
_CHUNKS_PER_RANK = 8


class _LayerCall:
    """The model's loop calling one layer. The state is the arguments that a layer gives anew."""

    def __init__(
        self, loop: Loop, index: int, places: Mapping[str, int], layer: Any, args: Any, kwargs: Any
    ) -> None:
        self.index, self.args, self.kwargs = index, list(args), kwargs
        self._loop, self._layer = loop, layer
        self._places: list[tuple[Any, int | str]] = [
            (self.args, place) if place < len(args) else (kwargs, name)
            for name, place in places.items()
        ]

    def run(self, state: Sequence[Any] = ()) -> Any:
        for (holder, key), value in zip(self._places, state, strict=False):
            holder[key] = value
        return self._layer(*self.args, **self.kwargs)

    def skip(self, hidden: Any = None, shared: Any = None) -> Any:
        """What the layer would give if it did nothing, or if it made `hidden`."""
        results = [holder[key] for holder, key in self._places] + [shared] * self._loop.shared
        if hidden is not None:
            results[0] = hidden
        return results[0] if len(results) == 1 else tuple(results)

    def state_in(self, result: Any) -> list[Any]:
        return list(result[: len(self._places)]) if isinstance(result, tuple) else [result]


_visit: ContextVar[Callable[[_LayerCall], Any]] = ContextVar("visit")


def _intercept_layers(model: Any, loop: Loop) -> None:
    def visit(index: int, places: dict[str, int], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _visit.get()(_LayerCall(loop, index, places, layer, args, kwargs))

    for index, layer in enumerate(model.layers):
        names = list(inspect.signature(layer.__call__).parameters)
        places = {name: names.index(name) for name in loop.state or names[:1]}
        intercept(layer, partial(visit, index, places))


def _run(model: Any, given: Mapping[str, Any], cache: Any, visit: Callable[..., Any]) -> Any:
    token = _visit.set(visit)
    try:
        return call_model(model, given, cache)
    finally:
        _visit.reset(token)


def _blank(embedding: Any) -> None:
    """Later ranks need only the shape of what it gives. NaN shows if they use more."""
    row = embedding(mx.array([0]))  # It is never evaluated.
    width, dtype = row.shape[-1], row.dtype
    intercept(embedding, lambda _, tokens: mx.full((*tokens.shape, width), mx.nan, dtype))


@contextlib.contextmanager
def _restored(modules: Sequence[Any]) -> Iterator[None]:
    saved = [(module, type(module), dict(module)) for module in modules]
    try:
        yield
    finally:
        for module, kind, items in saved:
            object.__setattr__(module, "__class__", kind)
            dict.update(module, items)


class ByLayers:
    """Learns how the model's loop uses its layers, from a run in which they do nothing."""

    sums = 0

    def __init__(self, model: Any, loop: Loop) -> None:
        self._model, self._loop = model, loop
        paths = {id(module): path for path, module in model.named_modules()}
        self._layers = [parameters_of(layer, paths[id(layer)]) for layer in model.layers]
        inside = {name for layer in self._layers for name in layer}
        self._outside = [name for name in parameters_of(model) if name not in inside]
        self._embeddings = {
            path: module
            for path, module in model.named_modules()
            if isinstance(module, nn.Embedding | nn.QuantizedEmbedding)
            and f"{path}.weight" in self._outside
            and not loop.embeds_for_each_layer
        }
        try:
            self._trace()
        except (AttributeError, KeyError):  # The embedding is also the output head.
            self._embeddings = {}
            self._trace()

    def _trace(self) -> None:
        """Finds the layer that each cache belongs to, and the runs that cannot be parted."""
        model, cache = self._model, make_prompt_cache(self._model)
        self._owners: list[int | None] = [None] * len(cache)
        starts, order = set(range(len(self._layers))), []
        first_users: dict[int, int] = {}
        shared = [object() for _ in self._layers]

        def visit(call: _LayerCall) -> Any:
            order.append(call.index)
            first_users[id(shared[call.index])] = call.index
            for value in (*call.args, *call.kwargs.values()):
                for place, entry in enumerate(cache):
                    if value is entry:
                        self._owners[place] = first_users.setdefault(id(entry), call.index)
                first = first_users.get(id(value), call.index)
                starts.difference_update(range(first + 1, call.index + 1))
            return call.skip(shared=shared[call.index])

        with _restored([*model.layers, *self._embeddings.values()]):
            _intercept_layers(model, self._loop)
            for embedding in self._embeddings.values():
                _blank(embedding)
                embedding.clear()
            _run(model, {"inputs": mx.zeros((1, 2), mx.int32)}, cache, visit)
        if order != list(range(len(self._layers))):
            raise ValueError("it does not run each of its layers once, in order")
        edges = [*sorted(starts), len(self._layers)]
        self._units = [range(start, stop) for start, stop in itertools.pairwise(edges)]

    def shares(self, weights: Sequence[float]) -> list[Share]:
        sizes = [sum(array.nbytes for array in layer.values()) for layer in self._layers]
        runs = deal([sum(sizes[index] for index in unit) for unit in self._units], weights)
        if runs is None:
            raise ValueError(
                f"this model's {len(sizes)} layers go on at most {len(self._units)} ranks, "
                f"not {len(weights)}"
            )
        return [
            self._share(range(self._units[run[0]].start, self._units[run[-1]].stop)) for run in runs
        ]

    def _share(self, layers: range) -> Share:
        absent = tuple(f"{path}." for path in self._embeddings if layers.start)
        names = [name for name in self._outside if not name.startswith(absent)]
        names += [name for index in layers for name in self._layers[index]]
        cache = sum(owner in layers for owner in self._owners) / len(self._owners)
        summary = f"layers {layers[0]}-{layers[-1]}" if len(layers) > 1 else f"layer {layers[0]}"
        return Share(dict.fromkeys(names), layers, cache, summary)

    def assemble(self, shares: Sequence[Share], arrays: Mapping[str, Any], group: Group) -> Any:
        layers = shares[group.rank].layers
        _intercept_layers(self._model, self._loop)
        if layers.start:
            for embedding in self._embeddings.values():
                _blank(embedding)
        hold_only(self._model, arrays)
        caches = _Caches(make_prompt_cache(self._model), self._owners, layers)
        return _Stage(self._model, group, layers, self._loop, caches)


class _Caches:
    """A rank's list has its own layers' caches, and one stand-in for each kind that others have.

    A stand-in is a real cache that is fed zeros. Models build their masks from the cache of a
    layer that they pick, which may be another rank's, and every rank must agree on what can be
    trimmed or batched.
    """

    def __init__(self, whole: Sequence[Any], owners: Sequence[int | None], layers: range) -> None:
        places: dict[Hashable, int] = {}
        self.kept: list[int] = []
        self.places: list[int] = []
        self.stand_ins: set[int] = set()
        for index, (entry, owner) in enumerate(zip(whole, owners, strict=True)):
            is_own = owner is None or owner in layers
            place = places.setdefault(index if is_own else _kind_of(entry), len(places))
            if place == len(self.kept):
                self.kept.append(index)
            if not is_own:
                self.stand_ins.add(place)
            self.places.append(place)


def _kind_of(cache: Any) -> tuple[Any, ...]:
    if isinstance(cache, CacheList):
        return tuple(map(_kind_of, cache.caches))
    return type(cache), *(getattr(cache, name, None) for name in ("max_size", "keep", "chunk_size"))


def _is_padded_state(cache: Any) -> bool:
    """Several recurrent layers go wrong where a row of a batch ends at or before a chunk's edge."""
    if isinstance(cache, CacheList):
        return any(map(_is_padded_state, cache.caches))
    return isinstance(cache, ArraysCache) and cache.lengths is not None


def _advance(cache: Any, batch: int, length: int) -> None:
    if isinstance(cache, CacheList):
        for inner in cache.caches:
            _advance(inner, batch, length)
    elif isinstance(cache, ArraysCache):
        cache.cache = [mx.zeros((batch, 1)) for _ in cache.cache]
        cache.advance(length)
    else:
        shape = (batch, 1, length, 128)  # Wide enough for `kv_bits` to quantize.
        cache.update_and_fetch(mx.zeros(shape, mx.float16), mx.zeros(shape, mx.float16))


class _LeaveLoop(Exception):
    """Carries the state out of the model's loop, after this rank's last layer."""


class _Stage(SplitModel):
    def __init__(self, model: Any, group: Group, own: range, loop: Loop, caches: _Caches) -> None:
        super().__init__(model, group)
        self._own, self._loop, self._caches = own, loop, caches
        # This kind of position depends on where its chunk ends.
        self._minds_chunks = loop.minds_chunks or any(
            isinstance(module, DynamicNTKScalingRoPE) for module in model.modules()
        )

    @property
    def layers(self) -> Any:
        """mlx-lm counts these to learn the length of the cache."""
        layers = self.model.layers
        return [layers[min(index, len(layers) - 1)] for index in self._caches.kept]

    def _make_cache(self) -> Any:
        whole = make_prompt_cache(self.model)
        return [whole[index] for index in self._caches.kept]

    def _forward(self, group: Group, given: dict[str, Any], cache: Any) -> Any:
        cache = self._make_cache() if cache is None else cache
        if len(cache) != len(self._caches.kept):
            raise ValueError(
                f"this cache has {len(cache)} entries, and rank {group.rank}'s layers take "
                f"{len(self._caches.kept)}. Make it with make_prompt_cache(model), on this rank."
            )
        last, sends, results = group.size - 1, [], []
        length = length_of(given)
        is_whole = self._minds_chunks or any(map(_is_padded_state, cache))
        for part in [range(length)] if is_whole else _chunks(length, group.size):
            chunk = {name: array[:, part.start : part.stop] for name, array in given.items()}
            state = self._run_own_layers(group, chunk, [cache[at] for at in self._caches.places])
            mx.eval(state)
            if group.rank < last:
                sends += [group.send(array, group.rank + 1) for array in state]
            source = state[0] if group.rank == last else None
            results.append(group.broadcast(source, last, like=state[0]))
            for place in self._caches.stand_ins:
                _advance(cache[place], len(given["inputs"]), len(part))
            mx.async_eval([cache[place].state for place in self._caches.stand_ins])
        hidden = mx.concatenate([nuvec.wait(result) for result in results], axis=-2)
        for send in sends:
            nuvec.wait(send)
        return _run(self.model, given, None, lambda call: call.skip(hidden))

    def _run_own_layers(self, group: Group, chunk: dict[str, Any], cache: Any) -> Any:
        def visit(call: _LayerCall) -> Any:
            if call.index < self._own.start:
                return call.skip()
            state = []
            if call.index == self._own.start and group.rank:
                for _ in range(len(self._loop.state) or 1):
                    state.append(nuvec.wait(group.recv_array(group.rank - 1, like=chunk["inputs"])))
            result = call.run(state)
            if call.index == self._own[-1]:
                raise _LeaveLoop(call.state_in(result))
            return result

        try:
            _run(self.model, chunk, cache, visit)
        except _LeaveLoop as left:
            return left.args[0]


def _chunks(length: int, ranks: int) -> list[range]:
    size = min(max(length // (_CHUNKS_PER_RANK * ranks), SHORTEST_CHUNK), LONGEST_CHUNK)
    return even_shares(length, max(1, length // size))
