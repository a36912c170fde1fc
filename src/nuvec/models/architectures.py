"""Which of mlx-lm's architectures can be split, and what a few of them need.

A name is that of a module in `mlx_lm.models`. It is listed only once `tests/system/models` shows
that the split gives the whole model's logits.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Loop:
    """How a model's loop calls its layers. Most take the hidden state first, and return it."""

    # The arguments that a layer returns anew, the hidden state first. They pass between ranks.
    state: tuple[str, ...] = ()
    # How many more results it has, for later layers. Layers that share them stay on one rank.
    shared: int = 0
    embeds_for_each_layer: bool = False
    # Its logits change with where a prompt is cut, so nuvec makes no cuts of its own.
    minds_chunks: bool = False


LOOPS = {
    "gemma3n": Loop(embeds_for_each_layer=True),
    "gemma4": Loop(shared=2, embeds_for_each_layer=True),
    "gemma4_text": Loop(shared=2, embeds_for_each_layer=True),
    "hunyuan": Loop(shared=1),
    "phi3small": Loop(minds_chunks=True),
    "plamo3": Loop(minds_chunks=True),
    "rwkv7": Loop(("x", "v_first")),
    "talkie": Loop(("x",), embeds_for_each_layer=True),
}

# These norm their experts' results or add to them, so the sum cannot wait for the block's end.
SUM_EACH_EXPERT = {"kimi_k3", "longcat_flash", "longcat_flash_ngram"}


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


BY_LAYERS = _names("""
    afmoe apertus baichuan_m1 bailing_hybrid bailing_moe bailing_moe_linear bailing_moe_v3 cohere
    cohere2 dbrx deepseek deepseek_v2 deepseek_v3 deepseek_v32 dots1 ernie4_5 ernie4_5_moe exaone
    exaone4 exaone_moe falcon_h1 gear gemma gemma2 gemma3 gemma3_text gemma3n gemma4 gemma4_text
    glm glm4 glm4_moe glm4_moe_lite glm_moe_dsa gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite
    granitemoe granitemoehybrid helium hunyuan hunyuan_v1_dense internlm2 internlm3 jamba kimi_k25
    kimi_linear kimi_vl Klear laguna lfm2 lfm2-vl lfm2_moe lille-130m llama llama4 llama4_text
    longcat_flash longcat_flash_ngram mamba mamba2 mellum mimo mimo_v2_flash minicpm minicpm3
    minimax minimax_m3_vl ministral3 mistral3 mistral4 mixtral muse_glimmer nanbeige nanochat
    nemotron nemotron-nas nemotron_h olmo2 olmo3 olmo_hybrid olmoe openelm phi phi3 phi3small
    phimoe phixtral pixtral plamo plamo2 plamo3 qwen qwen2 qwen2_moe qwen2_vl qwen3 qwen3_5
    qwen3_5_moe qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe recurrent_gemma rwkv7 seed_oss smollm3
    spark2_5 stablelm starcoder2 step3p5 talkie telechat3 youtu_llm
""")

BY_TENSOR = _names("""
    apertus cohere2 deepseek deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v41 dots1 ernie4_5
    ernie4_5_moe exaone4 exaone_moe gemma gemma2 gemma3 gemma3_text glm glm4 glm4_moe
    glm4_moe_lite glm_moe_dsa gpt_oss granite granitemoe helium hunyuan_v1_dense
    iquestloopcoder kimi_k25 kimi_k3 kimi_vl Klear laguna llama llama4 llama4_text longcat_flash
    longcat_flash_ngram mellum mimo minicpm minicpm3 minimax minimax_m3_vl ministral3 mistral3
    mistral4 mixtral nanbeige nemotron olmo2 olmo3 olmoe openelm phi3 phimoe pixtral qwen2
    qwen2_moe qwen2_vl qwen3 qwen3_5 qwen3_5_moe qwen3_moe qwen3_vl qwen3_vl_moe seed_oss smollm3
    step3p5 telechat3 youtu_llm
""")


def name_of(model: Any) -> str:
    return type(model).__module__.removeprefix("mlx_lm.models.")
