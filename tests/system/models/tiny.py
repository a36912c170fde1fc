"""A tiny model of each of mlx-lm's architectures, with random weights."""

import copy
import dataclasses
import importlib
import re
import zlib
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx_lm.models
import numpy as np
from mlx.utils import tree_flatten

from tests.system.models.configs import FULL, OWN, SLIDING, WRAPPERS

VOCABULARY, LAYERS, WINDOW = 50, 4, 8

# Every architecture gets each of these, under any of the names that its configuration has.
_VALUES = [
    (VOCABULARY, "vocab_size num_vocab embedding_size vocab_size_per_layer_input"),
    (LAYERS, "num_hidden_layers n_layer n_layers num_layers num_transformer_layers"),
    (48, "hidden_size n_embd d_model model_dim hidden_dim block_dim"),
    (6, "num_attention_heads n_head n_heads num_heads swa_num_attention_heads"),
    (6, "mamba_n_heads mamba_num_heads linear_num_value_heads"),
    (2, "num_key_value_heads num_kv_heads n_kv_heads swa_num_key_value_heads"),
    (2, "num_attention_groups linear_num_key_heads index_n_heads"),
    (8, "head_dim kv_channels v_head_dim swa_head_dim swa_v_head_dim global_head_dim"),
    (8, "hidden_size_per_head qk_nope_head_dim index_head_dim linear_key_head_dim"),
    (8, "linear_value_head_dim hidden_size_per_layer_input laurel_rank"),
    (8, "state_size ssm_state_size mamba_d_state time_step_rank"),
    (8, "a_low_rank_dim v_low_rank_dim gate_low_rank_dim decay_low_rank_dim"),
    (4, "qk_rope_head_dim rotary_dim"),
    (16, "q_lora_rank kv_lora_rank mamba_d_head mamba_head_dim o_lora_rank dim_model_base"),
    (40, "intermediate_size n_inner ffn_hidden_size ff_intermediate_size mlp_hidden_size"),
    (40, "intermediate_size_mlp dense_intermediate_size block_ff_dim"),
    (20, "moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size"),
    (20, "shared_intermediate_size moe_shared_expert_intermediate_size share_expert_dim"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k top_k_experts"),
    (1, "n_shared_experts num_shared_experts num_shared_expert moe_num_shared_experts"),
    (1, "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers"),
    (1, "decoder_sparse_step moe_layer_freq group_norm_size"),
    (WINDOW, "sliding_window sliding_window_size attention_window_size window_size"),
    (WINDOW, "attention_chunk_size loop_window_size index_topk"),
    (2, "sliding_window_pattern full_attention_interval layer_group_size mamba_expand"),
    (2, "cla_share_factor zero_expert_num no_rope_layer_interval"),
    (3, "conv_kernel mamba_d_conv linear_conv_kernel_dim conv_L_cache conv1d_width"),
    (256, "max_position_embeddings n_positions n_ctx block_size model_max_length"),
    ([SLIDING, FULL] * 2, "layer_types"),
]
# These go only where the configuration has no default.
_DEFAULTS = [
    (1e-5, "rms_norm_eps layer_norm_eps layer_norm_epsilon norm_eps layernorm_epsilon"),
    (1e4, "rope_theta swa_rope_theta rotary_emb_base rope_local_base_freq"),
    (0.5, "partial_rotary_factor rotary_pct attention_multiplier residual_multiplier"),
    (1.5, "routed_scaling_factor embedding_multiplier logits_scaling scale_depth scale_emb"),
    (30.0, "final_logit_softcapping logits_soft_cap gegelu_limit"),
    (None, "rope_scaling rope_parameters"),
    ([0], "mlp_only_layers"),
    ("silu", "hidden_act"),
    ("noaux_tc", "topk_method"),
    ("sigmoid", "scoring_func"),
]
VALUES, DEFAULTS = (
    {name: value for value, names in table for name in names.split()}
    for table in (_VALUES, _DEFAULTS)
)


def architectures():
    """Read from the source, since one of the modules exits when it is imported."""
    files = sorted(Path(mlx_lm.models.__file__).parent.glob("*.py"))
    return [file.stem for file in files if re.search(r"(?m)^class Model\b", file.read_text())]


def _module(name):
    return importlib.import_module(f"mlx_lm.models.{name}")


def _filled(kind, name, flipped):
    """With `flipped`, each switch is the other way from its default."""
    config = {"model_type": name}
    for field in dataclasses.fields(kind):
        is_required = field.default is field.default_factory is dataclasses.MISSING
        if field.name in VALUES:
            config[field.name] = VALUES[field.name]
        elif field.name in DEFAULTS and is_required:
            config[field.name] = DEFAULTS[field.name]
        elif "bool" in str(field.type) and "ist" not in str(field.type):
            config[field.name] = (field.default is True) != flipped
    return config


def config_of(name, flipped=False, **changes):
    own = OWN.get(name, {})
    if name not in WRAPPERS:
        return _filled(_module(name).ModelArgs, name, flipped) | own | changes
    inner, _, kind = WRAPPERS[name].partition(".")
    text = _filled(getattr(_module(inner), kind or "ModelArgs"), inner, flipped)
    text |= OWN.get(inner, {}) | own | changes
    return {"model_type": name, "vocab_size": VOCABULARY, "text_config": text}


def build(name, flipped=False, quantize=None, **changes):
    """The same model in every process. Norms and biases are random too, so a wrong one shows."""
    module = _module(name)
    config = copy.deepcopy(config_of(name, flipped, **changes))
    model = module.Model(module.ModelArgs.from_dict(config))
    random = np.random.default_rng(zlib.crc32(name.encode()))
    weights = []
    for key, array in tree_flatten(model.parameters()):
        if not mx.issubdtype(array.dtype, mx.floating):
            values = random.integers(0, 2, array.shape)
        elif array.ndim > 1:
            values = random.normal(0, array.shape[-1] ** -0.5, array.shape)
        else:
            values = random.normal(0 if key.endswith("bias") else 1, 0.2, array.shape)
        weights.append((key, mx.array(values).astype(array.dtype)))
    model.load_weights(weights)
    if quantize:
        nn.quantize(model, **quantize, class_predicate=lambda _, part: _fits(part, quantize))
    model.eval()
    return model


def _fits(part, quantize):
    return hasattr(part, "to_quantized") and part.weight.shape[-1] % quantize["group_size"] == 0
