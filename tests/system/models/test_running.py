"""A split model in use: what mlx-lm does with it, what is refused, and what a failure does."""

import tempfile
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.generate import generate_step, speculative_generate_step
from mlx_lm.models.cache import (
    BatchKVCache,
    load_prompt_cache,
    make_prompt_cache,
    save_prompt_cache,
)
from mlx_lm.sample_utils import make_sampler

import nuvec
from nuvec import testing
from nuvec.models import layers, running
from nuvec.models.shares import deal
from nuvec.models.splits import divide
from nuvec.serving import BatchService, HandlerError
from tests.system.models import tiny
from tests.system.models.compare import TOKENS, on_ranks, split_up

SPLITS = ["layers", "tensor"]
PROMPT = TOKENS[0, :20].tolist()


def _generate(model, **options):
    return [token for token, _ in generate_step(mx.array(PROMPT), model, max_tokens=6, **options)]


def _saved_and_loaded(model):
    cache = make_prompt_cache(model)
    _generate(model, prompt_cache=cache)
    with tempfile.TemporaryDirectory() as folder:
        save_prompt_cache(f"{folder}/cache.safetensors", cache)
        return _generate(model, prompt_cache=load_prompt_cache(f"{folder}/cache.safetensors"))


def _with_a_draft(model):
    draft = tiny.build("qwen2")
    steps = speculative_generate_step(mx.array(PROMPT), model, draft, max_tokens=6)
    return [token for token, _, _ in steps]


USES = {
    "max_kv_size": partial(_generate, max_kv_size=8, prefill_step_size=4),
    "kv_bits": partial(_generate, kv_bits=8, kv_group_size=32, quantized_kv_start=0),
    "embeddings": lambda model: _generate(
        model, input_embeddings=mx.sin(mx.arange(20 * 48.0)).reshape(20, 48)
    ),
    "a saved cache": _saved_and_loaded,
    "a draft model": _with_a_draft,
    "no cache": lambda model: model(mx.array([PROMPT])).argmax(-1).tolist(),
}


def _raised(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _fails_once(failures, call, *args, **kwargs):
    if failures:
        raise failures.pop()
    return call(*args, **kwargs)


def _read_in_step(group, model):
    """Rank r stays in its chunk 2 - r until every rank has come to its own."""
    chunks = []

    def wait_for_all(call, x):
        if len(chunks) == group.size - 1 - group.rank:
            nuvec.wait(group.barrier(timeout=60))
        chunks.append(x.shape[1])
        return call(x)

    running.intercept(model.model.layers[model._own[-1]].mlp, wait_for_all)
    model(mx.array([PROMPT]))
    return chunks


def _observe(group):
    layers.SHORTEST_CHUNK = 4
    build = partial(tiny.build, "qwen3", head_dim=32)
    seen = {}
    for split in SPLITS:
        mx.random.seed(group.rank)
        model = split_up(build(), split, group)
        seen[split, "sampled"] = _generate(model, sampler=make_sampler(5.0))
        for name, use in USES.items():
            seen[split, name] = use(model), use(build())
        for length in (1, 9):
            seen[split, length] = _raised(model, mx.full((1, length), int(group.rank == 1)))
        seen[split, "lengths"] = _raised(model, mx.full((1, 1 + 20 * (group.rank == 1)), 1))
        failures = [MemoryError("no room")] if group.rank == 1 else []
        for layer in model.model.layers:
            running.intercept(layer.mlp, partial(_fails_once, failures))
        seen[split, "failure"] = _raised(_generate, model)
        seen[split, "training"] = _raised(_generate, model.train())
        model.eval()
        seen[split, "afterwards"] = _generate(model), _generate(build())

    seen["overlap"] = _read_in_step(group, split_up(build(), "layers", group))
    running._arithmetic = lambda: str(group.rank)
    for split in SPLITS:
        model = split_up(build(), split, group)
        running.intercept(model.model.model.norm, lambda call, x: call(x) + 1e-3 * group.rank)
        seen[split, "unlike"] = model(mx.array([[3]])).tolist()
    return seen


@pytest.fixture(scope="module")
def seen():
    by_rank = on_ranks(3, _observe)
    return {key: [rank[key] for rank in by_rank] for key in by_rank[0]}


@pytest.mark.parametrize("split", SPLITS)
class TestEitherSplit:
    @pytest.mark.parametrize("use", USES)
    def test_mlx_lm_gets_the_same_tokens(self, seen, split, use):
        for found, expected in seen[split, use]:
            assert found == expected

    @pytest.mark.parametrize("what", ["sampled", "unlike"])
    def test_ranks_agree_with_other_seeds_and_other_rounding(self, seen, split, what):
        first, *others = seen[split, what]
        assert others == [first, first]

    def test_other_tokens_on_one_rank_are_an_error_on_all(self, seen, split):
        message = "ValueError: rank 1 gave the model other tokens than rank 0 did"
        assert all(error.startswith(message) for error in seen[split, 1])
        for errors in (seen[split, 9], seen[split, "lengths"]):
            assert all(errors)
        assert any(error.startswith(message) for error in seen[split, 9])

    def test_an_error_on_one_rank_ends_the_call_on_all_and_the_next_works(self, seen, split):
        first, second, third = seen[split, "failure"]
        assert second == "MemoryError: no room"
        for error in (first, third):
            assert error.startswith("AbortedError") and "rank 1" in error
        for found, expected in seen[split, "afterwards"]:
            assert found == expected

    def test_training_is_refused(self, seen, split):
        assert all("for inference only" in error for error in seen[split, "training"])

    def test_a_killed_rank_is_named(self, split):
        first, _, third = on_ranks(3, _lose_a_rank, split)
        for error in (first, third):
            assert error.startswith("PeerLostError") and "rank 1" in error

    async def test_it_runs_in_a_service_and_outlives_a_failed_step(self, split):
        loads = []

        def load(group):
            loads.append(group.rank)
            model = split_up(tiny.build("mixtral"), split, group)

            def step(batch):
                for sequence in batch:
                    if sequence.args[0] == group.rank:
                        raise KeyError(group.rank)
                    sequence.emit(_generate(model))
                    sequence.finish()

            return step

        async with testing.serving(partial(BatchService, load), 2) as service:
            with pytest.raises(HandlerError, match="KeyError"):
                await service.call(1)
            assert await service.call(None) == [_generate(tiny.build("mixtral"))]
        assert sorted(loads) == [0, 1]


def test_all_stages_work_on_a_prompt_at_once(seen):
    assert seen["overlap"] == [[4] * 5] * 3


def _lose_a_rank(group, split):
    model = split_up(tiny.build("llama"), split, group)
    if group.rank == 1:
        for layer in model.model.layers:
            running.intercept(layer.mlp, lambda *_: testing.faults.kill(group))
    return _raised(_generate, model)


def test_gemma_2_gives_each_row_of_a_padded_batch_its_own_logits():
    model = split_up(tiny.build("gemma2"), "layers", nuvec.Group.single())
    cache = [BatchKVCache([0, 3]) for _ in model.layers]
    batched = model(mx.array([PROMPT[:5], [0, 0, 0, *PROMPT[:2]]]), cache=cache)
    alone = tiny.build("gemma2")(mx.array([PROMPT[:5]]))
    assert mx.allclose(batched[:, -1], alone[0, mx.array([4, 1])], atol=1e-4)


def test_new_weights_or_modules_are_refused_since_they_would_be_ignored_or_lose_their_sums():
    whole = tiny.build("llama", hidden_size=64, intermediate_size=64, head_dim=32)
    weights = list(running.parameters_of(whole).items())
    model = split_up(whole, "tensor", nuvec.Group.single())
    for change in (partial(nn.quantize, model), partial(model.load_weights, weights, strict=False)):
        with pytest.raises(ValueError, match="cannot be replaced"):
            change()


@pytest.mark.parametrize(
    ("name", "changes", "split", "ranks", "message"),
    [
        ("mamba", {}, "tensor", 2, "the architecture mamba cannot be split by tensor"),
        ("afm7", {}, "layers", 2, "the architecture afm7 cannot be split by layers"),
        ("nanbeige", {"num_loops": 2}, "layers", 2, "does not run each of its layers once"),
        ("llama", {}, "layers", 5, "4 layers go on at most 4 ranks, not 5"),
        ("gemma4_text", {}, "layers", 4, "6 layers go on at most 3 ranks, not 4"),
        ("llama", {}, "tensor", 7, "over 7 ranks: model.layers.0.self_attn has only 6 heads"),
        ("llama", {"intermediate_size": 2}, "tensor", 3, "mlp can be cut in only 2"),
        ("minimax_m3_vl", {"index_n_heads": 6}, "tensor", 2, "index_n_heads"),
    ],
)
def test_what_cannot_be_split_is_refused_by_name(name, changes, split, ranks, message):
    with pytest.raises(ValueError, match=message):
        divide(tiny.build(name, **changes), split).shares([1] * ranks)


def test_an_unknown_part_of_a_block_is_refused():
    model = tiny.build("llama")
    model.layers[1].mlp.sub_norm = nn.RMSNorm(40)
    with pytest.raises(ValueError, match=r"it has model\.layers\.1\.mlp\.sub_norm"):
        divide(model, "tensor")


@pytest.mark.parametrize(
    ("heads", "keys", "weights", "expected"),
    [(9, 3, [1, 1], [6, 3]), (32, 8, [1, 1, 1], [12, 12, 8]), (16, 8, [1, 3], [4, 12])],
)
def test_heads_follow_the_weights(heads, keys, weights, expected):
    model = tiny.build("llama", num_attention_heads=heads, num_key_value_heads=keys)
    shares = divide(model, "tensor").shares(weights)
    assert [int(share.summary.split()[0]) for share in shares] == expected


@pytest.mark.parametrize("is_tied", [False, True])
def test_later_ranks_hold_the_embedding_only_if_it_is_the_head(is_tied):
    first, second = divide(tiny.build("llama", tie_word_embeddings=is_tied), "layers").shares(
        [3, 1]
    )
    assert (first.layers, second.layers) == (range(3), range(3, 4))
    assert "model.embed_tokens.weight" in first.tensors
    assert ("model.embed_tokens.weight" in second.tensors) == is_tied
    assert not [name for name in second.tensors if name.startswith("model.layers.2.")]


def test_units_are_dealt_by_their_cost():
    assert deal([1, 1, 1, 1, 4], [1, 1]) == [range(4), range(4, 5)]
    assert deal([1] * 6, [1000, 1, 1]) == [range(4), range(4, 5), range(5, 6)]
    assert deal([1], [1, 1]) is None
