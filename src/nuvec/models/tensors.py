"""The split by tensor: each rank holds some heads, and some of each feed-forward block.

mlx-lm's architectures use the same few names for these parts, so the tables below serve them all.
A parameter of a block that is in none of them is refused.
"""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

import nuvec
from nuvec.api.group import Group
from nuvec.models.architectures import SUM_EACH_EXPERT
from nuvec.models.running import SplitModel, call_model, hold_only, intercept, parameters_of
from nuvec.models.shares import Cut, Share, deal

# The parts of an attention block. The first axis of each is made of segments, which have rows for
# each query head (q) or for each key-value head (k).
_SEGMENTS = {
    **dict.fromkeys(["q_proj", "q_b_proj", "kv_b_proj", "embed_q", "unembed_out", "sinks"], "q"),
    **dict.fromkeys(["g_proj", "g_b_proj", "f_b_proj", "b_proj", "A_log", "dt_bias"], "q"),
    **dict.fromkeys(["in_proj_z", "in_proj_a", "in_proj_b", "o_a_proj"], "q"),
    **dict.fromkeys(["k_proj", "v_proj", "index_q_proj"], "k"),
    **dict.fromkeys(["qkv_proj", "qkv_conv"], "qkk"),
    **dict.fromkeys(["in_proj_qkv", "conv1d"], "kkq"),
}
_OUTPUTS = ("o_proj", "out_proj", "o_b_proj")
_ON_EVERY_RANK = {
    *("q_norm", "k_norm", "query_layernorm", "key_layernorm"),
    *("q_a_proj", "q_a_layernorm", "q_a_norm", "kv_a_proj_with_mqa", "kv_a_layernorm"),
    *("kv_proj", "kv_norm", "compressor", "indexer", "index_q_norm", "index_k_proj"),
    *("index_k_norm", "f_a_proj", "g_a_proj", "norm", "o_norm"),
}
# Its attributes: the first that it has of each kind counts those heads, and all shrink with them.
_HEADS = ("o_groups", "n_heads", "num_heads", "num_attention_heads", "num_v_heads")
_KV_HEADS = ("n_kv_heads", "num_kv_heads", "num_key_value_heads", "num_k_heads")
_SHRINK = {
    "q": (*_HEADS, "value_dim", "projection_dim"),
    "k": (*_KV_HEADS, "key_dim", "index_n_heads"),
}
_QUERIES_PER_KEY = ("repeats", "num_key_value_groups")

# The parts of a feed-forward block before its output, and how many segments each has.
_WIDENING = {"gate_proj": 1, "up_proj": 1, "gate_up_proj": 2, "proj_1": 2}
_NARROWING = ("down_proj", "proj_2")
_PLAIN_PRODUCTS = {"Linear", "QuantizedLinear", "SwitchLinear", "QuantizedSwitchLinear"}

# For more rows than this, sending the logits costs more than reading the whole output head.
_MOST_SHARED_ROWS = 4

_group: ContextVar[Group] = ContextVar("group")


def _sum(x: Any) -> Any:
    mx.eval(x)
    return nuvec.wait(_group.get().all_sum(x))


def _summed(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _sum(call(*args, **kwargs))


def _summed_by_expert(call: Callable[..., Any], x: Any, experts: Any) -> Any:
    """Machines may list the experts that they chose in different orders."""
    order = mx.argsort(experts)
    total = _sum(call(x, mx.take_along_axis(experts, order, axis=-1)))
    return mx.take_along_axis(total, mx.argsort(order)[..., None], axis=-2)


def _norm_over_ranks(norm: Any, part: float, _: Any, x: Any) -> Any:
    """An RMS norm over all the heads, of which this rank's stand for `part`."""
    wide = x.astype(mx.float32)
    mean = _sum(wide.square().mean(axis=-1, keepdims=True) * part)
    return (wide * mx.rsqrt(mean + norm.eps)).astype(x.dtype) * norm.weight


def _share_head(head: Any, method: str, run: range, units: int) -> None:
    """The ranks each compute some of a token's logits. A prompt's stay lazy, and whole."""
    rows, part = _scaled(run, units, len(head.weight)), copy.copy(head)
    for key in head.keys() & {"weight", "scales", "biases", "bias"}:
        part[key] = head[key][rows.start : rows.stop]  # This shares the memory.
    mx.eval(part.parameters())

    def logits(whole: Callable[[Any], Any], x: Any) -> Any:
        if x.shape[-2] > 1 or len(x) > _MOST_SHARED_ROWS:
            return whole(x)
        mx.eval(own := getattr(part, method)(x))
        return mx.concatenate(nuvec.wait(_group.get().all_gather_list(own)), axis=-1)

    intercept(head, logits, method)


def _scaled(run: range, units: int, length: int, offset: int = 0) -> range:
    return range(offset + run.start * length // units, offset + run.stop * length // units)


class _Block:
    """Cut into units. Each rank's `output` gives a part of the result, and these are summed."""

    def __init__(self, path: str, module: Any, output: str, known: set[str]) -> None:
        self.path, self.module, self.output = path, module, output
        self.parameters = parameters_of(module)
        for name in self.parameters:
            if name.partition(".")[0] not in {*known, output}:
                raise ValueError(f"it has {path}.{name}")
        if (kind := type(module[output]).__name__) not in _PLAIN_PRODUCTS:
            raise ValueError(f"{path}.{output} is a {kind}")
        # The most pieces that the output's columns make, with quantization groups kept whole.
        columns = (module[output].get(key) for key in ("weight", "scales"))
        self.pieces = math.gcd(*(array.shape[-1] for array in columns if array is not None))
        self.units, self.columns = self.pieces, module[output].weight.shape[-1]

    def run_in(self, tensors: Mapping[str, Cut | None]) -> range:
        """The units that a rank with these tensors has."""
        cut = tensors[f"{self.path}.{self.output}.weight"]
        assert cut is not None
        return _scaled(cut.ranges[0], self.columns, self.units)

    def cuts(self, run: range) -> Iterator[tuple[str, Cut | None]]:
        for name, array in self.parameters.items():
            part, key = name.partition(".")[0], name.rpartition(".")[2]
            if key == "global_scale":
                cut = None
            elif part != self.output:
                cut = self._cut(part, key, array, run)
            elif key != "bias":
                cut = Cut(array.ndim - 1, (_scaled(run, self.units, array.shape[-1]),))
            elif run.start:  # Only the first rank adds the bias.
                continue
            else:
                cut = None
            yield f"{self.path}.{name}", cut

    def _cut(self, part: str, key: str, array: Any, run: range) -> Cut | None:
        raise NotImplementedError


class _FeedForward(_Block):
    def __init__(self, path: str, module: Any, output: str) -> None:
        super().__init__(path, module, output, {*_WIDENING, "act_fn"})

    def runs(self, weights: tuple[float, ...]) -> list[range]:
        units = self.pieces
        while units % 2 == 0 and units >= 24 * len(weights):  # Round sizes have faster kernels.
            units //= 2
        if units < len(weights):
            raise ValueError(f"{self.path} can be cut in only {units}")
        counts = [1] * len(weights)
        for _ in range(units - len(weights)):
            counts[min(range(len(weights)), key=lambda r: (counts[r] + 1) / weights[r])] += 1
        runs = [range(sum(counts[:rank]), sum(counts[: rank + 1])) for rank in range(len(counts))]
        return [_scaled(run, units, self.pieces) for run in runs]

    def _cut(self, part: str, key: str, array: Any, run: range) -> Cut | None:
        segments = _WIDENING.get(part)
        if not segments:
            return None
        axis = array.ndim - (1 if key == "bias" else 2)
        length = array.shape[axis] // segments
        offsets = range(0, array.shape[axis], length)
        return Cut(axis, tuple(_scaled(run, self.units, length, offset) for offset in offsets))


@functools.lru_cache(maxsize=64)
def _deal_heads(heads: int, group: int, pieces: int, weights: tuple[float, ...]) -> Any:
    """A rank has all the queries of some key-value heads, or some of the queries of one."""

    def allows(run: range) -> bool:
        is_even = run.start % group == run.stop % group == 0 or run[0] // group == run[-1] // group
        return is_even and run.stop * pieces % heads == 0

    return deal([1] * heads, weights, allows)


class _Attention(_Block):
    def __init__(self, path: str, module: Any, output: str) -> None:
        super().__init__(path, module, output, {*_SEGMENTS, *_ON_EVERY_RANK})
        self.units = next(getattr(module, name) for name in _HEADS if hasattr(module, name))
        counts = [getattr(module, name) for name in _KV_HEADS if hasattr(module, name)]
        self.has_keys = any(name in module for name, kinds in _SEGMENTS.items() if "k" in kinds)
        self.kv_heads = counts[0] if counts and self.has_keys else self.units
        self.group = self.units // self.kv_heads
        if "index_q_proj" in module and module.index_n_heads != self.kv_heads:
            raise ValueError("its index_n_heads is not its number of key-value heads")
        self.wide_norms = {
            f"{kind}_norm": kind
            for kind, heads in (("q", self.units), ("k", self.kv_heads))
            if "weight" in module.get(f"{kind}_norm", ()) and f"{kind}_proj" in module
            if module[f"{kind}_norm"].weight.size == len(module[f"{kind}_proj"].weight)
            if heads > 1
        }

    def runs(self, weights: tuple[float, ...]) -> list[range]:
        if not (runs := _deal_heads(self.units, self.group, self.pieces, weights)):
            detail = " in whole quantization groups" if self.units >= len(weights) else ""
            raise ValueError(f"{self.path} has only {self.units} heads to give{detail}")
        return runs  # type: ignore[no-any-return]

    def heads_in(self, run: range) -> dict[str, tuple[range, int]]:
        keys = range(run[0] // self.group, run[-1] // self.group + 1)
        return {"q": (run, self.units), "k": (keys, self.kv_heads)}

    def _cut(self, part: str, key: str, array: Any, run: range) -> Cut | None:
        if not (kinds := _SEGMENTS.get(part) or self.wide_norms.get(part)):
            return None
        heads = self.heads_in(run)
        widths = {
            "q": getattr(self.module, "value_dim", self.units),
            "k": getattr(self.module, "key_dim", self.kv_heads),
        }
        ranges, offset = [], 0
        for kind in kinds:
            length = len(array) * widths[kind] // sum(widths[other] for other in kinds)
            ranges.append(_scaled(*heads[kind], length, offset))
            offset += length
        return Cut(0, tuple(ranges))

    def shrink(self, run: range) -> None:
        """Brings the module's counts into line with the parameters that it now has."""
        module, heads = self.module, self.heads_in(run)
        for kind, (held, total) in heads.items():
            for name in _SHRINK[kind]:
                if hasattr(module, name) and (kind == "q" or self.has_keys):
                    setattr(module, name, getattr(module, name) * len(held) // total)
        for name in _QUERIES_PER_KEY:
            if hasattr(module, name):
                setattr(module, name, len(run) // len(heads["k"][0]))
        for inner in module.modules():
            if isinstance(inner, nn.Conv1d):
                inner.groups = module.conv_dim = len(inner.weight)
        if "_group_ids" in module:
            module["_group_ids"] = module["_group_ids"][:, : len(run)]
        for name in self.wide_norms:
            intercept(module[name], partial(_norm_over_ranks, module[name], len(run) / self.units))
        intercept(module[self.output], _summed)


class ByTensor:
    def __init__(self, model: Any, architecture: str) -> None:
        self._model = model
        self._attentions: list[_Attention] = []
        self._feed_forwards: list[_FeedForward] = []
        self._sums: dict[int, tuple[Any, Callable[..., Any]]] = {}
        paths = {id(module): path for path, module in model.named_modules()}
        for layer in model.layers:
            for child in _children(layer):
                if output := next((name for name in _OUTPUTS if name in child), None):
                    self._attentions.append(_Attention(paths[id(child)], child, output))
                    continue
                for inner in child.modules():
                    if output := next((name for name in _NARROWING if name in inner), None):
                        self._feed_forwards.append(_FeedForward(paths[id(inner)], inner, output))
                        if architecture not in SUM_EACH_EXPERT:
                            self._sums[id(child)] = child, _summed
                        else:
                            has_experts = inner[output].weight.ndim == 3
                            how = _summed_by_expert if has_experts else _summed
                            self._sums[id(inner)] = inner, how
        # One architecture keeps a gate for each head outside its layers.
        self._gates = getattr(getattr(model, "model", None), "gate_projections", [])
        self.sums = len(self._sums) + sum(1 + len(block.wide_norms) for block in self._attentions)

    def shares(self, weights: Sequence[float]) -> list[Share]:
        blocks: list[_Attention | _FeedForward] = [*self._attentions, *self._feed_forwards]
        try:
            runs = [block.runs(tuple(weights)) for block in blocks]
        except ValueError as error:
            raise ValueError(
                f"this model cannot be split by tensor over {len(weights)} ranks: {error}"
            ) from None
        inside = {f"{block.path}.{name}" for block in blocks for name in block.parameters}
        outside = [name for name in parameters_of(self._model) if name not in inside]
        shares = []
        for own in zip(*runs, strict=True):
            tensors: dict[str, Cut | None] = dict.fromkeys(outside)
            for block, run in zip(blocks, own, strict=True):
                tensors.update(block.cuts(run))
            for index, gate in enumerate(self._gates):
                for name in parameters_of(gate, f"model.gate_projections.{index}"):
                    tensors[name] = Cut(0, (own[index],))
            cache = [
                len(block.heads_in(run)["k"][0]) / block.kv_heads
                if block.has_keys or "kv_b_proj" in block.module
                else 1  # A latent cache serves all the heads.
                for block, run in zip(self._attentions, own, strict=False)
            ]
            summary = (
                f"{len(own[0])} of {blocks[0].units} heads, "
                f"{len(own[-1]) / blocks[-1].units:.0%} of each feed-forward block"
            )
            layers = range(len(self._model.layers))
            shares.append(Share(tensors, layers, sum(cache) / len(cache), summary))
        return shares

    def assemble(self, shares: Sequence[Share], arrays: Mapping[str, Any], group: Group) -> Any:
        tensors = shares[group.rank].tensors
        hold_only(self._model, arrays)
        for block in self._attentions:
            block.shrink(block.run_in(tensors))
        last = self._feed_forwards[-1]
        for path, module in self._model.named_modules():
            if path.endswith("lm_head") and type(module) in (nn.Linear, nn.QuantizedLinear):
                _share_head(module, "__call__", last.run_in(tensors), last.units)
            elif type(module) in (nn.Embedding, nn.QuantizedEmbedding):
                _share_head(module, "as_linear", last.run_in(tensors), last.units)
        for module, how in self._sums.values():
            intercept(module, how)
        return _Slice(self._model, group)


def _children(module: Any) -> list[Any]:
    lists = (value if isinstance(value, list) else [value] for value in module.values())
    return [child for values in lists for child in values if isinstance(child, nn.Module)]


class _Slice(SplitModel):
    def _forward(self, group: Group, given: dict[str, Any], cache: Any) -> Any:
        token = _group.set(group)
        try:
            return call_model(self.model, given, cache)
        finally:
            _group.reset(token)
