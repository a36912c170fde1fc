"""What the tiny model of an architecture needs beyond the values that all get."""

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"

# Architectures with a `text_config`, and the module and class that it is for.
WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma3n": "gemma3n.TextConfig",
    "gemma4": "gemma4_text",
    "kimi_k25": "deepseek_v3",
    "kimi_k3": "kimi_k3.TextArgs",
    "kimi_vl": "kimi_vl.TextArgs",
    "lfm2-vl": "lfm2",
    "llama4": "llama4.TextArgs",
    "minimax_m3_vl": "minimax_m3_vl.TextArgs",
    "mistral3": "ministral3",
    "pixtral": "llama",
    "qwen2_vl": "qwen2",
    "qwen3_5": "qwen3_5.TextModelArgs",
    "qwen3_5_moe": "qwen3_5.TextModelArgs",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
}

_THETA = {"rope_theta": 1e4}
_ROPE_BY_KIND = {"rope_parameters": {SLIDING: _THETA, FULL: _THETA}}
_SCALED_ROPE = {
    "rope_parameters": _THETA | {"llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 8}
}
_DELTA = {
    "linear_attn_config": {
        "kda_layers": [1, 3],
        "full_attn_layers": [2, 4],
        "num_heads": 6,
        "head_dim": 8,
        "short_conv_kernel_size": 3,
    }
}
_SHARED_KEYS = {
    "num_hidden_layers": 6,
    "num_kv_shared_layers": 2,
    "layer_types": [SLIDING, FULL] * 3,
}
_CONVOLUTIONS = {"layer_types": ["conv", FULL] * 2}
_LONGCAT = {"attention_method": "MLA", "zero_expert_type": "identity"}
_ATTENDS, _FEEDS = {"n_heads_in_group": 3}, {"ffn_mult": 1.0}

OWN = {
    "afm7": {"num_kv_reuse_layers": 1},
    "baichuan_m1": {
        "sliding_window_layers": [0, 2],
        "conv_window": 2,
        "tie_word_embeddings": False,
    },
    "bailing_moe_v3": {"no_kda_lora": True, "kda_safe_gate": True, "rope_interleave": True},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8, **_THETA},
        "ffn_config": {"ffn_hidden_size": 20, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_v2": {"rope_scaling": {"type": "yarn", "factor": 2.0}},
    "deepseek_v41": {
        "head_dim": 32,
        "index_head_dim": 32,
        "o_groups": 3,
        "compress_ratios": [0, 2, 2, 1],
        "kv_source_layer_ids": [1, 3],
        "index_source_layer_ids": [1, 3],
    },
    "exaone4": {"sliding_window_pattern": "LG"},
    "exaone_moe": {"is_moe_layer": [False, True, True, True]},
    "falcon_h1": {"mamba_d_ssm": 96, "lm_head_multiplier": 1.0},
    "gear": {"use_bidirectional_attention": False},
    "gemma3n": _SHARED_KEYS
    | {
        "activation_sparsity_pattern": [0.5] + [0.0] * 5,
        "altup_num_inputs": 2,
        "altup_coef_clip": 120.0,
        "altup_active_idx": 0,
    },
    "gemma4_text": _SHARED_KEYS,
    "glm_moe_dsa": {"rope_parameters": _THETA},
    "gpt2": {"num_key_value_heads": 6},
    "gpt_neox": {"num_key_value_heads": 6},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "hunyuan": {
        "num_hidden_layers": 6,
        "rope_scaling": {"type": "dynamic", "alpha": 10.0, "factor": 1.0},
    },
    "jamba": {
        "attn_layer_offset": 1,
        "attn_layer_period": 2,
        "expert_layer_offset": 1,
        "expert_layer_period": 2,
    },
    "kimi_k3": _DELTA
    | {"routed_expert_hidden_size": 24, "attn_res_block_size": 2, "mla_use_nope": True},
    "kimi_linear": _DELTA,
    "lfm2": _CONVOLUTIONS | {"block_multiple_of": 8, "block_ffn_dim_multiplier": 1.0},
    "lfm2_moe": _CONVOLUTIONS,
    "lille-130m": {"n_embd": 72},
    "llama4": {"interleave_moe_layer_step": 2, "num_experts_per_tok": 1},
    "llama4_text": {"no_rope_layers": [1, 1, 1, 0]},
    "longcat_flash": _LONGCAT | {"mla_scale_q_lora": True, "mla_scale_kv_lora": True},
    "longcat_flash_ngram": {"mla_scale_q_lora": True, "mla_scale_kv_lora": True},
    "mamba2": {"time_step_limit": (0.001, 100.0), "head_dim": 16, "intermediate_size": 96},
    "mellum": _ROPE_BY_KIND,
    "mimo_v2_flash": {"hybrid_layer_pattern": [1, 0, 1, 0], "moe_layer_freq": [0, 1, 1, 1]},
    "minicpm3": {"rope_scaling": {"original_max_position_embeddings": 256}},
    "minimax_m3_vl": {
        "moe_layer_freq": [0, 1, 1, 1],
        "index_block_size": 4,
        "index_topk_blocks": 2,
    },
    "ministral3": _SCALED_ROPE,
    "mistral4": _SCALED_ROPE,
    "nanbeige": dict.fromkeys(
        ["enable_double_loop_split", "loop_share_kv", "enable_depth_attention"], False
    ),
    "nemotron-nas": {
        "block_configs": [
            {"attention": _ATTENDS, "ffn": _FEEDS},
            {"attention": {"no_op": True}, "ffn": _FEEDS},
            {"attention": _ATTENDS, "ffn": {"replace_with_linear": True}},
            {"attention": _ATTENDS, "ffn": {"no_op": True}},
        ]
    },
    "nemotron_h": {
        "layer_types": None,
        "hybrid_override_pattern": list("M*-E"),
        "routed_scaling_factor": 1.5,
    },
    "olmo_hybrid": {"layer_types": [LINEAR, FULL] * 2},
    "openelm": {
        "ffn_dim_divisor": 8,
        "num_query_heads": [4, 6, 6, 4],
        "num_kv_heads": [2] * 4,
        "ffn_multipliers": [1.0] * 4,
    },
    "phi": {"partial_rotary_factor": 0.5},
    "phi3small": {"dense_attention_every_n_layers": 2, "vocab_size": 100_352},
    "plamo": {"n_shared_head": 3},
    "qwen3": _THETA,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "spark2_5": _ROPE_BY_KIND | {"headwise_attn_output_gate": True},
}
