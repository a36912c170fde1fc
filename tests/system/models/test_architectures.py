"""Every split that is offered gives the whole model's logits, with the same bits on each rank.

With WRITE_DOCS=1, it writes the table of architectures in docs/models.md.
"""

import os
from pathlib import Path

import pytest

from nuvec.models.architectures import BY_LAYERS, BY_TENSOR
from tests.system.models import tiny
from tests.system.models.compare import compare, on_ranks

pytestmark = pytest.mark.timeout(400)

OFFERED = {"layers": BY_LAYERS, "tensor": BY_TENSOR}
NOT_BATCHED_BY_MLX_LM = {"deepseek_v41", "gpt_bigcode", "llama4"}


def case(name, splits=None, weights=None, **model):
    return {
        "model": {"name": name, **model},
        "splits": splits or [split for split, names in OFFERED.items() if name in names],
        "weights": weights,
        "is_batched": name not in NOT_BATCHED_BY_MLX_LM,
    }


def quantized(name, group_size=32, bits=4, mode="affine", **changes):
    sizes = {"hidden_size": 64, "head_dim": 32, "num_hidden_layers": 3, "layer_types": None}
    widths = ["intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"]
    sizes |= dict.fromkeys(widths, 4 * group_size)
    quantize = {"group_size": group_size, "bits": bits, "mode": mode}
    return case(name, quantize=quantize, **sizes | changes)


def heads(queries, keys):
    return {"num_attention_heads": queries, "num_key_value_heads": keys}


LATENT = ["deepseek_v2", "deepseek_v3", "glm4_moe_lite", "kimi_k3", "mistral4"]

# Each architecture as it comes, and with every switch of its configuration the other way.
ON_THREE = {
    **{name: case(name) for name in sorted(BY_LAYERS | BY_TENSOR)},
    **{
        f"{name} switched": case(name, weights=[1, 1, 2], flipped=True)
        for name in sorted(BY_LAYERS | BY_TENSOR)
        if tiny.config_of(name) != tiny.config_of(name, flipped=True)
    },
    **{f"{name} with plain queries": case(name, ["tensor"], q_lora_rank=None) for name in LATENT},
    "8 key-value heads": case("llama", **heads(16, 8)),
    "one key-value head": case("gemma3_text", **heads(4, 1)),
    "a norm over copies of a head": case("olmo2", **heads(4, 1)),
    "as many keys as queries": case("phi3", **heads(6, 6)),
    "no shared experts": case("exaone_moe", num_shared_experts=0),
    "normed experts": case("kimi_k3", latent_moe_use_norm=True),
    "mistral3 around llama": case("mistral3", model_type="llama"),
    "positions that stretch with the length": case(
        "llama", max_position_embeddings=8, rope_scaling={"type": "dynamic", "factor": 4.0}
    )
    | {"is_batched": False},
    "4 bits": quantized("llama", flipped=True),
    "3 bits": quantized("qwen2", bits=3, hidden_size=192),
    "6 bits, fused": quantized("phi3", bits=6, hidden_size=192),
    "quantized experts": quantized("qwen2_moe", hidden_size=192),
    "experts with biases in mxfp4": quantized(
        "gpt_oss", mode="mxfp4", layer_types=[tiny.SLIDING, tiny.FULL, tiny.FULL]
    ),
    "quantized latent attention": quantized(
        "deepseek_v3", v_head_dim=32, qk_nope_head_dim=32, kv_lora_rank=32, q_lora_rank=32
    ),
    "a group wider than a head": quantized("qwen3", group_size=64, **heads(8, 4)),
}
ON_TWO = {
    "9 heads": case("llama", **heads(9, 3)),
    "9 heads, 3 to 1": case("llama", weights=[3, 1], **heads(9, 3)),
    "1 to 100": case("mixtral", weights=[1, 100]),
    "whole groups of linear attention": case("qwen3_5"),
}
ON_FIVE = {
    "9 heads on five": case("llama", num_hidden_layers=5, layer_types=None, **heads(9, 3)),
    "recurrent layers on five": case("qwen3_5", num_hidden_layers=6),
}
JOBS = {3: ON_THREE, 2: ON_TWO, 5: ON_FIVE}


@pytest.fixture(scope="module")
def outcomes():
    found = {}
    for size, cases in JOBS.items():
        by_rank = on_ranks(size, compare, list(cases.values()))
        found.update(zip(cases, zip(*by_rank, strict=True), strict=True))
    return found


@pytest.mark.parametrize(
    ("label", "split"),
    [
        (label, split)
        for cases in JOBS.values()
        for label, details in cases.items()
        for split in details["splits"]
    ],
)
def test_a_split_gives_the_logits_of_the_whole_model(outcomes, label, split):
    assert fault_in(outcomes[label], split) is None


def fault_in(outcome, split):
    ranks = [each[split] for each in outcome]
    if raised := [rank["raised"] for rank in ranks if "raised" in rank]:
        return raised
    if len({rank["checksum"] for rank in ranks}) > 1:
        return "the ranks' logits differ"
    [error] = [rank["error"] for rank in ranks if "error" in rank]
    return None if error < 2e-4 else f"a logit is off by {error}"


def test_the_docs_list_the_splits_that_were_shown_to_be_right(outcomes):
    rows = {("layers", "tensor"): [], ("layers",): [], ("tensor",): [], (): []}
    for name in sorted(tiny.architectures(), key=str.lower):
        tried = ON_THREE[name]["splits"] if name in ON_THREE else []
        rows[tuple(each for each in tried if not fault_in(outcomes[name], each))].append(name)
    table = "| split | how many | architectures |\n|---|--:|---|\n" + "".join(
        f"| {' or '.join(splits) or 'refused'} | {len(names)} | `{'`, `'.join(names)}` |\n"
        for splits, names in rows.items()
    )
    page, mark = Path(__file__).parents[3] / "docs" / "models.md", "<!-- generated -->\n"
    text, _, written = page.read_text().partition(mark)
    if os.environ.get("WRITE_DOCS"):
        page.write_text(text + mark + (written := table))
    assert written == table, "run this test with WRITE_DOCS=1"
