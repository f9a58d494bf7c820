"""A tiny model of each family that is read from GGUF, and what llama.cpp's converter says of it."""

import torch
from transformers import ROPE_INIT_FUNCTIONS, LlamaConfig

from tests.engine.weights.models import EXPERTS, QWEN_EXPERTS

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 16}
MINISTRAL = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
}
GRANITE = {
    "head_dim": 16,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.25,
    "attention_multiplier": 0.5,
    "logits_scaling": 3.0,
}
GRANITE4 = GRANITE | {
    "shared_intermediate_size": 96,
    "mamba_n_heads": 2,
    "mamba_d_state": 16,
    "mamba_chunk_size": 8,
}
DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
QWEN35 = HYBRID | {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e5, "mrope_section": [2, 1, 1]},
}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 7,
    "global_head_dim": 64,
    "final_logit_softcapping": 30.0,
    "vocab_size_per_layer_input": 288,
}
PHI = {
    "head_dim": 16,
    "rope_parameters": LONGROPE,
    "original_max_position_embeddings": 64,
    "sliding_window": 9,
}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 96}


def llama3_divisors(rope, head_dim):
    config = LlamaConfig(head_dim=head_dim, max_position_embeddings=131072, rope_parameters=dict(rope))
    plain = rope["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim)
    return plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0]


SAYS_EXPERTS = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 96}
SAYS_YARN = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 16.0,
    "rope.scaling.original_context_length": 16,
}
SAYS_MINISTRAL = SAYS_YARN | {"rope.scaling.yarn_log_multiplier": 1.0, "attention.temperature_scale": 0.1}
SAYS_QWEN35 = {
    "full_attention_interval": 2,
    "rope.freq_base": 1e5,
    "rope.dimension_count": 8,
    "rope.dimension_sections": [2, 1, 1, 0],
    "ssm.conv_kernel": 4,
    "ssm.state_size": 16,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 6,
    "ssm.inner_size": 96,
}
SAYS_GRANITE = {"embedding_scale": 12.0, "residual_scale": 0.25, "attention.scale": 0.5, "logit_scale": 3.0}
SAYS_MAMBA = SAYS_GRANITE | {
    "attention.head_count_kv": [0, 2],
    "expert_shared_feed_forward_length": 96,
    "rope.scaling.finetuned": False,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 16,
    "ssm.group_count": 1,
    "ssm.time_step_rank": 2,
    "ssm.inner_size": 128,
}
SAYS_GEMMA = {"attention.sliding_window": 7, "rope.freq_base": 1e6}
SAYS_GEMMA4 = SAYS_GEMMA | {
    "attention.sliding_window_pattern": [True, False] * 2,
    "attention.key_length": 64,
    "attention.key_length_swa": 32,
    "final_logit_softcapping": 30.0,
    "rope_freqs.weight": torch.tensor([1.0] * 8 + [1e30] * 24),
}
SAYS_PHI = {
    "attention.sliding_window": 9,
    "rope.dimension_count": 12,
    "rope.scaling.original_context_length": 64,
    "rope_factors_long.weight": torch.tensor(LONGROPE["long_factor"]),
    "rope_factors_short.weight": torch.tensor(LONGROPE["short_factor"]),
}
FAMILIES = {
    "llama": (
        "llama",
        {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True},
        "llama",
        {"rope_freqs.weight": llama3_divisors(LLAMA3, 32)},
    ),
    "mistral": ("mistral", {"sliding_window": None, "tie_word_embeddings": True}, "llama", {}),
    "ministral3": ("ministral3", {"rope_parameters": MINISTRAL}, "mistral3", SAYS_MINISTRAL),
    "mixtral": ("mixtral", EXPERTS, "llama", SAYS_EXPERTS | {"rope.freq_base": 1e6}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}, "smollm3", {"rope.freq_base": 2e6}),
    "qwen2": ("qwen2", {"rope_parameters": YARN}, "qwen2", SAYS_YARN),
    "qwen3": ("qwen3", {}, "qwen3", {}),
    "qwen3_moe": ("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True}, "qwen3moe", SAYS_EXPERTS),
    "qwen3_5": ("qwen3_5_text", QWEN35, "qwen35", SAYS_QWEN35),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        QWEN35 | QWEN_EXPERTS | {"shared_expert_intermediate_size": 32},
        "qwen35moe",
        SAYS_QWEN35 | SAYS_EXPERTS | {"expert_shared_feed_forward_length": 32},
    ),
    "granite": ("granite", GRANITE, "granite", SAYS_GRANITE),
    "granite_moe": ("granitemoe", GRANITE | EXPERTS, "granitemoe", SAYS_GRANITE | SAYS_EXPERTS),
    "granite4_h": ("granitemoehybrid", GRANITE4 | DENSE | HYBRID, "granitehybrid", SAYS_MAMBA),
    "granite4_h_moe": (
        "granitemoehybrid",
        GRANITE4 | EXPERTS | HYBRID,
        "granitehybrid",
        SAYS_MAMBA | SAYS_EXPERTS,
    ),
    "gemma3": (
        "gemma3_text",
        {
            "num_hidden_layers": 6,
            "sliding_window": 7,
            "query_pre_attn_scalar": 32,
            "rope_parameters": GEMMA3_ROPE,
        },
        "gemma3",
        SAYS_GEMMA | {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0},
    ),
    "gemma4": (
        "gemma4_text",
        GEMMA4 | {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
        "gemma4",
        SAYS_GEMMA4
        | {"embedding_length_per_layer_input": 32, "attention.shared_kv_layers": 2}
        | {"feed_forward_length": [96, 96, 192, 192], "blk.3.attn_k.weight": torch.ones(128, 64)},
    ),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA4
        | GEMMA4_EXPERTS
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
        "gemma4",
        SAYS_GEMMA4 | SAYS_EXPERTS | {"attention.head_count_kv": [2, 1] * 2},
    ),
    "lfm2": (
        "lfm2",
        {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32, "head_dim": 16},
        "lfm2",
        {
            "attention.head_count_kv": [0, 2],
            "feed_forward_length": 64,
            "shortconv.l_cache": 3,
            "rope.freq_base": 1e6,
        },
    ),
    "phi3": ("phi3", PHI, "phi3", SAYS_PHI),
    "gpt_oss": (
        "gpt_oss",
        EXPERTS | {"sliding_window": 7, "rope_parameters": YARN | {"truncate": False}},
        "gpt-oss",
        SAYS_EXPERTS | SAYS_YARN | {"attention.sliding_window": 7},
    ),
}
"""transformers' model type and settings; then GGUF's architecture, and its further metadata and tensors."""
